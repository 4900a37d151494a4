"""What a newcomer meets: notes on their data, near misses, and a disk that fills."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from compiler.cli import main
from runtime.artifact import read_learned
from runtime.scores import format_scores

SPEC = """
    model plan { input x: f32[3]; dense(5) }
    train { batch = 16; loss = cross_entropy; optimizer = adam(lr=0.05); epochs = 20 }
"""


@pytest.fixture
def table(compilations):
    noise = np.random.default_rng(0).normal(size=(90, 2))
    rows = [
        f"{40 + 5 * age},{30_000 * (row % 3 + 1) + 3000 * income},0.1,plan {row % 3}"
        for row, (age, income) in enumerate(noise)
    ]
    Path("plans.csv").write_text("\n".join(["age,income,constant,plan", *rows]))
    return "plans.csv"


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_raw_table_trains_well_and_says_how_it_is_read(table, capsys):
    spec = Path("plan.tvmnet")
    spec.write_text(SPEC)
    assert main(["train", str(spec), "--data", table]) == 0
    said = capsys.readouterr().err.partition("epoch 1/")[0]
    for line in (
        "columns: 'age', 'income', 'constant'",
        "input 'x': numbers, scaled by 3 means and deviations of the training samples",
        "target 'plan': the classes 'plan 0', 'plan 1', 'plan 2'",
        "note: the data has 3 classes, but the model has outputs for 5",
    ):
        assert f"{line}\n" in said
    assert read_learned("build/plan").history[-1]["accuracy"] > 0.95

    for near_miss in ("plan", "plan.tvmnet"):
        assert main(["eval", near_miss, "--data", table]) == 2
        assert "did you mean build/plan?" in capsys.readouterr().err
    Path("plans.xlsx").write_bytes(b"PK")
    assert main(["eval", "build/plan", "--data", "plans.xlsx"]) == 2
    assert "cannot be read as a workbook" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["export -o new/model.onnx", "inspect --plot new/memory.png"])
def test_a_failed_write_leaves_the_older_file(trained, words, capsys):
    command, option, name = words.split()
    assert main([command, str(trained), option, name]) == 0
    older = Path(name).read_bytes()
    with files_of_at_most(len(older) // 2):
        assert main([command, str(trained), option, name]) == 2
    assert f"cannot write {name}" in capsys.readouterr().err
    assert [path.read_bytes() for path in Path("new").iterdir()] == [older]


def test_a_score_has_four_digits_and_no_bare_point():
    assert format_scores({"loss": 5180.2, "accuracy": 0.5}) == "loss 5180  accuracy 0.5000"
