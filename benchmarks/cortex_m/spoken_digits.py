"""Recognises spoken digits under QEMU, and tunes the model there for a speaker that it never heard.

DATA is the Free Spoken Digit Dataset by its official split, as train/7/7_theo_5.wav and
test/7/7_theo_0.wav. A new speaker's 50 test recordings tune the model, and the other 450 judge it.
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile

import tvmnet
from benchmarks.command import print_table
from benchmarks.contest import ROOT
from benchmarks.cortex_m.firmware import Firmware, Run
from runtime import cli

SPEC = ROOT / "specs/spoken_digits.tvmnet"
ON_DEVICE = {"frozen": "int8", "sounds": "int16"}
TUNING = {
    "batch": 1,
    "update": ["first.conv.weight", "*.norm.bias", "head.*"],
    "optimizer": "sgd(lr=3e-3)",
    "schedule": "linear(steps=500)",
}
_EPOCHS, _LONGEST = 10, 8000
_RECOGNISE, _RESTART = -1, -2  # in place of a label

_PROGRAM = f"""
#include <string.h>
#include "model.h"
#include "probe.h"

#ifdef TVMNET_WORDS_SLOT_BYTES
/* In the board's flash, beyond the program. QEMU lets that be written like RAM. */
#define SLOT(slot) ((char *)0x00300000 + (slot) * TVMNET_WORDS_SLOT_BYTES)
static int read_slot(unsigned slot, size_t at, void *bytes, size_t size, void *context) {{
    return (void)context, !memcpy(bytes, SLOT(slot) + at, size);
}}
static int write_slot(unsigned slot, size_t at, const void *bytes, size_t size, void *context) {{
    return (void)context, !memcpy(SLOT(slot) + at, bytes, size);
}}
static const tvmnet_storage storage = {{read_slot, write_slot, NULL, NULL}};
#endif

int main(void) {{
    static int16_t sound[TVMNET_WORDS_SIZE_input_sound];
    tvmnet_words_batch batch = {{.samples = 1, .input_sound = sound}};
    tvmnet_words_init();
    for (int32_t label; probe_read(&label, 4) && probe_read(&batch.length_sound, 4);) {{
        float scores[TVMNET_WORDS_SIZE_output];
        probe_read(sound, sizeof *sound * batch.length_sound);
        probe_start();
        if (label == {_RECOGNISE}) {{
            probe_require(tvmnet_words_predict(&batch, scores, TVMNET_WORDS_SIZE_output));
            probe_write(scores, sizeof scores);
#ifdef TVMNET_WORDS_SLOT_BYTES
        }} else if (label == {_RESTART}) {{
            probe_require(tvmnet_words_save_state(&storage));
            tvmnet_words_init();
            probe_require(tvmnet_words_restore_state(&storage));
            continue;
        }} else {{
            batch.target = &label;
            probe_require(tvmnet_words_step(&batch, NULL));
#endif
        }}
        probe_stop();
    }}
    return 0;
}}
"""


def request(label: int, samples: np.ndarray) -> bytes:
    return np.int32([label, len(samples)]).tobytes() + samples.tobytes()


def run_on_device(artifact: Path, requests: Iterable[bytes]) -> tuple[Run, np.ndarray]:
    """Also gives the scores of each sound that it was asked to recognise."""
    firmware = Firmware(artifact, _PROGRAM, artifact.with_name("firmware"))
    run = firmware.run(b"".join(requests), timeout=1800)
    return run, np.frombuffer(run.output, "<f4").reshape(-1, 10)


def _speaker(path: Path) -> str:
    return path.stem.split("_")[1]


def _digits(paths: Sequence[Path]) -> list[int]:
    return [int(path.parent.name) for path in paths]


def _requests(paths: Sequence[Path], are_labelled: bool = False) -> list[bytes]:
    labels = _digits(paths) if are_labelled else [_RECOGNISE] * len(paths)
    sounds = (soundfile.read(path, _LONGEST, dtype="int16")[0] for path in paths)
    return [*map(request, labels, sounds)]


def _errors(scores: np.ndarray, paths: Sequence[Path]) -> int:
    return int((scores.argmax(1) != _digits(paths)).sum())


def _train(paths: Sequence[Path], folder: Path) -> Path:
    with tvmnet.load(tvmnet.build(SPEC, folder / "trained"), threads=1) as model:
        model.fit([*map(str, paths)], [*map(str, _digits(paths))], progress=False)
        return model.save()


def _predict_only(train: Sequence[Path], test: Sequence[Path], folder: Path) -> dict[str, str]:
    trained = _train(train, folder)
    with tvmnet.load(trained, threads=1) as model:
        exact = _errors(model.predict([*map(str, test)]), test)
    built = tvmnet.build(trained, folder / "c", target="c", overrides=ON_DEVICE, predict_only=True)
    run, scores = run_on_device(built, _requests(test))
    errors = {"errors in float32": f"{exact}", "on the device": f"{_errors(scores, test)}"}
    return {"recordings": f"{len(test)}", **errors, **run.figures}


def _tune(
    speaker: str, train: Sequence[Path], test: Sequence[Path], folder: Path
) -> dict[str, str]:
    trained = _train([path for path in train if _speaker(path) != speaker], folder)
    built = tvmnet.build(trained, folder / "c", target="c", overrides=ON_DEVICE | TUNING)
    taught, others = ([one for one in part if _speaker(one) == speaker] for part in (test, train))
    lessons, exam, rng = _requests(taught, True), _requests(others), np.random.default_rng(0)
    steps = [lessons[n] for _ in range(_EPOCHS) for n in rng.permutation(len(lessons))]
    run, scores = run_on_device(built, [*exam, *steps, request(_RESTART, np.int16([])), *exam])
    before, after = (_errors(half, others) for half in np.split(scores, 2))
    errors = {"errors before": f"{before}", "after": f"{after}"}
    return {"new speaker": speaker, "recordings": f"{len(others)}", **errors, **run.figures}


def measure(options: Namespace) -> None:
    train, test = (sorted(options.data.glob(f"{part}/*/*.wav")) for part in ("train", "test"))
    speakers = sorted({*map(_speaker, train)} & {*map(_speaker, test)})
    if not speakers:
        raise tvmnet.UserError(f"{options.data} has no wav files in train/DIGIT and test/DIGIT")
    if unknown := set(options.only or ()) - {"predict", *speakers}:
        raise tvmnet.UserError(f"--only takes predict, {', '.join(speakers)}; not {min(unknown)}")
    chosen = options.only or ["predict", *speakers]
    with TemporaryDirectory() as name:
        if "predict" in chosen:
            print_table([_predict_only(train, test, Path(name))])
        if rows := [_tune(one, train, test, Path(name, one)) for one in speakers if one in chosen]:
            print_table(rows)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", metavar="PART", help="`predict`, or speakers' names")
    options = parser.parse_args()
    sys.exit(cli.run(lambda: measure(options)))
