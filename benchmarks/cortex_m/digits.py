"""Counts the instructions of a training step of specs/digits.tvmnet, at batch 4, under QEMU."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import compiler
from benchmarks.command import print_table
from benchmarks.contest import ROOT
from benchmarks.cortex_m.firmware import CORES, Firmware, Run

BATCH = 4
_PROGRAM = """
#include "model.h"
#include "probe.h"

static float pixels[TVMNET_DIGITS_BATCH * TVMNET_DIGITS_SIZE_input_image];
static int32_t labels[TVMNET_DIGITS_BATCH];

int main(void) {
    const tvmnet_digits_batch batch = {TVMNET_DIGITS_BATCH, pixels, labels};
    tvmnet_digits_init();
    while (probe_read(pixels, sizeof pixels) && probe_read(labels, sizeof labels)) {
        float loss;
        probe_start();
        probe_require(tvmnet_digits_step(&batch, &loss));
        probe_stop();
        probe_write(&loss, sizeof loss);
    }
    return 0;
}
"""


def build(folder: Path) -> Path:
    spec = ROOT / "specs/digits.tvmnet"
    return compiler.build(spec, folder / "digits", target="c", overrides={"batch": BATCH})


def train(artifact: Path, folder: Path, core: str, steps: int = 5) -> Run:
    rows = np.loadtxt(ROOT / "specs/digits.csv", "<f4", delimiter=",", skiprows=1)
    batches = np.split(rows[: steps * BATCH], steps)
    data = b"".join(one[:, :-1].tobytes() + one[:, -1].astype("<i4").tobytes() for one in batches)
    return Firmware(artifact, _PROGRAM, folder, core).run(data)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, help="that another version has built")
    with TemporaryDirectory() as name:
        artifact = parser.parse_args().artifact or build(Path(name))
        runs = {core: train(artifact, Path(name), core) for core in CORES}
    print_table([{"core": core, **run.figures} for core, run in runs.items()])
