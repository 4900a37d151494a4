"""docs/c.md: its commands and its C, on tones in place of words."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from runtime.artifact import read_learned
from tests.gpu.cases import thorough
from tests.targets.c_program import STRICT, needs, run

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/c.md").read_text()
SOURCES = "model.c", "kernels.c", "weights.c"

# What the guide leaves to the board. Its owner says "3" to each recording, which is a tone.
BOARD = """
#include <math.h>
#include <stdio.h>
#include <string.h>

static char slots[2][TVMNET_WORDS_SLOT_BYTES];
int read_slot(unsigned slot, size_t offset, void *bytes, size_t size, void *context) {
    return context || !memcpy(bytes, slots[slot] + offset, size);
}
int write_slot(unsigned slot, size_t offset, const void *bytes, size_t size, void *context) {
    return context || !memcpy(slots[slot] + offset, bytes, size);
}
int erase_slot(unsigned slot, void *context) {
    return context || !memset(slots[slot], 255, sizeof *slots);
}
int32_t load_recording(int number, int16_t *samples, int32_t *word) {
    for (int i = 0; i < 900 + number; i++) samples[i] = (int16_t)(9000 * sin(2.2 * i));
    return *word = 3, 900 + number;
}

int main(void) {
    static int16_t samples[8000];
    int32_t word;
    if (wake() != TVMNET_NO_STATE) return 1;
    if (recognise(samples, load_recording(0, samples, &word)) == word) return 2;
    if (learn_and_keep(samples)) return 3;
    tvmnet_words_init();
    if (wake() || recognise(samples, load_recording(0, samples, &word)) != word) return 4;
    FILE *const file = fopen("slots.bin", "wb");
    return !fwrite(slots, sizeof slots, 1, file) || fclose(file);
}
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def commands():
    lines = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("tvmnet ")]


def tvmnet(arguments, folder):
    main = "import sys, compiler.cli; sys.exit(compiler.cli.main())"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return run(sys.executable, "-c", main, *arguments, cwd=folder, env=environment)


def compile_board(folder, *options):
    c, program = folder / "build/tuning-c/c", "".join(blocks("c")) + BOARD
    run("gcc", *STRICT, "-I", c, "-xc", "-", *options, input=program, cwd=folder)


@needs("gcc")
def test_its_c_suits_the_folder_that_it_builds(tmp_path):
    _, _, (build, _, *options), *_ = commands()
    tvmnet([build, ROOT / "specs/spoken_digits.tvmnet", *options], tmp_path)
    compile_board(tmp_path, "-fsyntax-only")


@needs("gcc")
@pytest.mark.parametrize("_", thorough(["whole"]))
def test_it_runs_from_start_to_end(_, tmp_path):
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    for part, word, take in np.ndindex(2, 10, 4):
        path = tmp_path / "clips" / ("train", "test")[part] / str(word) / f"{take}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        times = np.arange(900 + take + 9 * part)
        soundfile.write(path, np.sin(0.28 * (1 + word) * times) / 3, 8000)
    *before, bring_back, evaluate = commands()
    for arguments in before:
        tvmnet(arguments, tmp_path)
    compile_board(tmp_path, *(f"build/tuning-c/c/{name}" for name in SOURCES), "-O2", "-lm")
    run(tmp_path / "a.out", cwd=tmp_path)
    tvmnet(bring_back, tmp_path)
    assert "samples 40" in tvmnet(evaluate, tmp_path)
    trained, tuned = (read_learned(tmp_path / "build" / n).parameters for n in ("words", "tuned"))
    assert tuned["head.bias"][3] > trained["head.bias"][3]
