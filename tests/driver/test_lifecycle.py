"""Random sequences of commands on one artifact, beside a record of what the docs promise.

TVMNET_LIFECYCLES=200 runs more of them, and TVMNET_SEED others.
"""

import csv
import os
import shutil
import signal
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image

import runtime
from compiler.cli import main
from compiler.elaborate import read_network
from compiler.package.initial import initial_parameters
from runtime.artifact import read_learned, read_meta
from runtime.engine import Engine
from tests.driver.support import same, weights
from tests.runtime.support import saved_state

SIZES = st.sampled_from([2, 3])
NAMES = {2: ("no", "yes"), 3: ("ash", "elm", "oak")}
ALPHABETS = {2: "xy", 3: "abc"}
MODELS = {
    "table": "input x: f32[2]; body: dense(6); norm: batch_norm; relu; head: dense(size)",
    "images": "input x: f32[1, 4, 4]; body: conv2d(3, 3); relu; flatten; head: dense(size)",
    "text": "input x: i32[..4]; ends: embedding(size, 4); body: dense(4); tanh; head: dense(size)",
}
TRAIN = "train { batch = 8; loss = cross_entropy; optimizer = adam(lr=0.03); epochs = 2 }"


def write_data(kind, size):
    random = np.random.default_rng(size)
    classes = np.arange(24) % size
    if kind == "table":
        rows = [
            f"{c + random.random():.3f},{random.random():.3f},{NAMES[size][c]}" for c in classes
        ]
        Path(f"{size}.csv").write_text("\n".join(["first,second,kind", *rows]))
        return f"{size}.csv"
    if kind == "text":
        Path(f"{size}.txt").write_text("".join(random.choice(list(ALPHABETS[size]), 110)))
        return f"{size}.txt"
    for number, one in enumerate(classes):
        Path(str(size), NAMES[size][one]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(80, size=(4, 4), dtype=np.uint8) + np.uint8(80 * one)
        Image.fromarray(pixels).save(Path(str(size), NAMES[size][one], f"{number}.png"))
    return str(size)


def tvmnet(*arguments):
    return main([str(argument) for argument in arguments])


class Promised(NamedTuple):
    """What the artifact should be."""

    size: int
    weights: dict
    is_trained: bool = False
    has_names: bool = False  # of its classes, or its vocabulary
    undisturbed: object = None  # the state that finishing an interrupted run must give


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, kind, data):
        super().__init__()
        self.kind, self.data = kind, data
        self.sized = ["ends.*", "head.*"] if kind == "text" else ["head.*"]
        shutil.rmtree("model", ignore_errors=True)
        assert self.build(2) == 0
        self.now, self.before = Promised(2, self.initial(2)), None
        self.revision = self.previous_revision = read_meta("model")["revision"]

    def initial(self, size):
        text = Path("m.tvmnet").read_text()
        return initial_parameters(read_network(text, overrides={"size": str(size)}))

    def build(self, size, *options):
        return tvmnet("build", "m.tvmnet", "-o", "model", "--set", f"size={size}", *options)

    def train(self, directory):
        return tvmnet("train", directory, "--data", self.data[self.now.size], "--threads", 1)

    def becomes(self, promised, goes_on=False):
        revision = read_meta("model")["revision"]
        if revision != self.revision and not goes_on:
            self.before, self.previous_revision = self.now, self.revision
        self.now, self.revision = promised, revision

    def redrawn(self, size, prefixes):
        drawn = self.initial(size).items()
        return self.now.weights | {name: one for name, one in drawn if name.startswith(prefixes)}

    @rule(interrupted_at=st.none() | st.integers(1, 5))
    def train_or_resume(self, interrupted_at):
        resumes, undisturbed = self.now.undisturbed is not None, self.now.undisturbed
        if not resumes:
            shutil.rmtree("copy", ignore_errors=True)
            assert self.train(shutil.copytree("model", "copy")) == 0
            undisturbed = saved_state("copy")
        calls, original = count(1), Engine.train

        def interrupting(*arguments):
            if next(calls) == interrupted_at:
                signal.raise_signal(signal.SIGINT)
            return original(*arguments)

        with patch.object(Engine, "train", interrupting):
            status = self.train("model")
        assert status in (0, 130)
        assert resumes or not same(weights("model"), self.now.weights)
        if status == 0:
            assert saved_state("model") == undisturbed
        waiting = undisturbed if status else None
        self.becomes(Promised(self.now.size, weights("model"), True, True, waiting), resumes)

    @rule(size=SIZES, force=st.booleans())
    def rebuild(self, size, force):
        status = self.build(size, *["--force"] * force)
        is_resized = size != self.now.size
        assert status == (2 if is_resized and self.now.is_trained and not force else 0)
        if status == 0:
            self.becomes(Promised(size, self.initial(size)) if is_resized else self.now)

    @rule(size=SIZES)
    def draw_a_new_head(self, size):
        assert self.build(size, *(f"--reinit={pattern}" for pattern in self.sized)) == 0
        self.becomes(Promised(size, self.redrawn(size, ("ends.", "head.")), self.now.is_trained))

    @rule(size=SIZES)
    def draw_everything(self, size):
        assert self.build(size, "--reinit", "*") == 0
        self.becomes(Promised(size, self.initial(size)))

    @rule(size=SIZES, number=st.integers(0, 1000), force=st.booleans())
    def import_weights(self, size, number, force):
        random = np.random.default_rng(number)
        tensors = {n: random.random(one.shape, np.float32) for n, one in self.initial(size).items()}
        np.savez("weights.npz", **tensors)
        status = self.build(size, "--params", "weights.npz", *["--force"] * force)
        discards = self.now.is_trained and not same(tensors, self.now.weights)
        assert status == (2 if discards and not force else 0)
        if status == 0:
            is_own = self.now.is_trained and not discards
            self.becomes(self.now if is_own else Promised(size, tensors, True))

    @rule(size=SIZES, fault=st.sampled_from(["absent", "unfit"]))
    def start_afresh_on_bad_data(self, size, fault):
        data = "absent.csv" if fault == "absent" else self.data[3]
        options = ["--set", f"size={size if fault == 'absent' else 2}", "--reinit", "*"]
        assert tvmnet("train", "m.tvmnet", "-o", "model", *options, "--data", data) == 2

    @precondition(lambda self: self.before is not None)
    @rule()
    def revert(self):
        assert tvmnet("revert", "model") == 0
        assert read_meta("model")["revision"] == self.previous_revision
        self.becomes(self.before)

    @invariant()
    def it_opens_with_the_promised_weights(self):
        assert read_meta("model")["revision"] == self.revision
        assert read_learned("model").is_trained == self.now.is_trained
        with runtime.load("model", threads=1) as model:
            assert same(model.get_params(), self.now.weights)
            names = model.description.vocabulary or model.description.classes
        expected = (ALPHABETS if self.kind == "text" else NAMES)[self.now.size]
        assert names == (expected if self.now.has_names else ())

    @precondition(lambda self: self.now.has_names)
    @invariant()
    def it_predicts_by_its_own_names(self):
        assert tvmnet("predict", "model", "--data", self.data[self.now.size], "-o", "p.csv") == 0
        rows = csv.DictReader(Path("p.csv").read_text().splitlines())
        predicted = {row["prediction"] for row in rows}
        assert predicted <= set((ALPHABETS if self.kind == "text" else NAMES)[self.now.size])


@pytest.mark.parametrize("kind", MODELS)
def test_no_sequence_of_commands_breaks_a_promise(kind, compilations):
    Path("m.tvmnet").write_text(f"let size = 2\nmodel m {{ {MODELS[kind]} }}\n{TRAIN}\n")
    data = {size: write_data(kind, size) for size in NAMES}
    run_state_machine_as_test(
        seed(int(os.environ.get("TVMNET_SEED", 0)))(lambda: Lifecycle(kind, data)),
        settings=settings(
            max_examples=int(os.environ.get("TVMNET_LIFECYCLES", 10)),
            stateful_step_count=12,
            phases=[Phase.generate],  # shrinking takes many minutes
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
