"""Rows of an embedding that a step leaves out get exactly what a dense update would give them."""

from contextlib import contextmanager

import numpy as np
import pytest

from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from compiler.optimise.resting import Rest, rest_of
from compiler.primitives.sorted_rows import AddSortedRows
from tests.backend.support import pipeline
from tests.parity.harness import assert_matches_pytorch, built, loaded, spec

ROWS = 1500  # two digits for the sort
SINGLE = "x: i32[..7]", f"table: embedding({ROWS}, 37); mean(0)"
SHARED = (
    "x: i32[..7]; y: i32[3]; z: i32[..2]",
    f"table: embedding({ROWS}, 6) <- x; a: mean(0); reuse(table) <- y; b: mean(0); "
    "reuse(table) <- z; c: mean(0); d = a * b + c",
)
MOMENTS = ["exp_avg", "exp_avg_sq"]
# The settings, the state that shows whether a row rests, and what a resting row still changes.
UPDATES = {
    "sgd": ({"optimizer": "sgd(lr=0.1)"}, [], []),
    "adagrad": ({"optimizer": "adagrad", "clip_norm": 1000}, [], []),
    "momentum": ({"optimizer": "sgd(momentum=0.9, nesterov=true)"}, ["momentum_buffer"], []),
    "rmsprop": ({"optimizer": "rmsprop"}, ["square_avg"], []),
    "adam": ({"optimizer": "adamw(weight_decay=0)", "clip_norm": 1000}, MOMENTS, []),
    "decay": ({"optimizer": "adamw(lr=0.01)"}, MOMENTS, ["table.weight"]),
    "ema": ({"optimizer": "adagrad", "ema": 0.9}, [], ["average/table.weight"]),
}


@contextmanager
def built_dense(text):
    """With an update that treats every row alike."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("compiler.kernels.cpu.sorted_rows.rest_of", lambda kernel, slots: None)
        with built(text) as artifact:
            yield artifact


def batches(text, count):
    network, rng = read_network(text), np.random.default_rng(0)
    for step in range(count):
        inputs, targets = draw_batch(network, rng, 5 - step % 3, {})
        # Few distinct rows, from both ends of the table, so that some repeat and some return.
        yield {name: ids % 12 * (ROWS - 1) // 11 for name, ids in inputs.items()}, targets


def state_of(model):
    streams = model._engine.snapshot().streams
    return {name: np.concatenate(list(stream.blocks())) for name, stream in streams.items()}


def trained(artifact, text, threads=None):
    with loaded(artifact, threads) as model:
        for batch in batches(text, 4):
            model.step(*batch)
        return state_of(model)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)


@pytest.mark.parametrize("name", UPDATES)
def test_what_resting_rows_need_follows_from_the_update(name):
    settings, watched, changed = UPDATES[name]
    launches = pipeline(spec(*SHARED, **settings)).program.entries["step"].launches
    tables = [one for one in launches if one.kernel.domain == (ROWS, 6)]
    *norms, update = (rest_of(one.kernel, one.slots) for one in tables)
    assert norms == [Rest((), ())] * ("clip_norm" in settings)
    assert [value.stored_as.split("/")[1] for value in update.watched] == watched
    assert [value.stored_as for value in update.changed] == changed
    for kernel in (one.kernel for one in tables):
        assert isinstance(kernel.anchor.primitive, AddSortedRows)
        assert all(value.stored_as for value in kernel.element_writes)


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "decay", "ema"])
def test_results_are_the_dense_updates_on_any_threads(name):
    text = spec(*SINGLE, **UPDATES[name][0])
    with built(text) as sparse, built_dense(text) as dense:
        expected = trained(dense, text)
        for threads in (1, 2, 7):
            assert_same(trained(sparse, text, threads), expected)


@pytest.mark.parametrize(
    ("model", "settings", "threads"),
    [
        (SHARED, {"optimizer": "adam(lr=0.01)", "clip_norm": 0.01}, 3),
        (SHARED, {"optimizer": "adagrad(weight_decay=0.1)"}, 2),
        (SINGLE, {"optimizer": "sgd(lr=0.1)", "accumulate": 2}, 2),
    ],
)
def test_results_are_pytorchs(model, settings, threads):
    assert_matches_pytorch(spec(*model, **settings), threads=threads, executor="debug")


def test_many_indices_are_added_in_the_batchs_order():
    inputs = "x: i32[..2000]; target factor: f32[dim(x, 0), 2]"
    text = spec(inputs, f"table: embedding({ROWS}, 2)", loss="table * factor")
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.2, (4, 1024)) % ROWS
    factors = rng.standard_normal((*ids.shape, 2), np.float32)
    with built(text) as artifact:
        for threads, length in ((1, 1024), (3, 1024), (16, 2)):
            own_ids, own_factors = ids[:, :length], factors[:, :length]
            expected = np.zeros((ROWS, 2), np.float32)
            np.add.at(expected, own_ids, own_factors / own_factors.size)
            with loaded(artifact, threads) as model:
                gradients = model.gradients(own_ids, {"factor": own_factors})
            np.testing.assert_array_equal(gradients["table.weight"], expected)


def test_state_from_outside_sets_rows_moving(tmp_path):
    text = spec(*SINGLE, **UPDATES["adam"][0])
    with built(text) as artifact:
        expected, steps = trained(artifact, text), list(batches(text, 4))
        with loaded(artifact) as model:
            for batch in steps[:2]:
                model.step(*batch)
            model.save(tmp_path / "half")
        with loaded(tmp_path / "half") as model:
            half = model._engine.snapshot()
            for _ in range(2):  # resumed, and then rolled back
                model._engine.restore(half)
                for batch in steps[2:]:
                    model.step(*batch)
                assert_same(state_of(model), expected)


@pytest.mark.parametrize(
    ("settings", "target"),
    [({"optimizer": "adam(eps=0)"}, 1.0), ({"optimizer": "sgd", "clip_norm": 1}, 3e38)],
)
def test_a_nan_reaches_the_rows_that_it_would_in_pytorch(settings, target):
    """Zero is divided by zero, or multiplied by the factor for a norm that is NaN."""
    text = spec("x: i32[2]", f"table: embedding({ROWS}, 3); z = it * 1e20", **settings)
    with built(text) as artifact, loaded(artifact, 2) as model:
        model.step(np.array([[700, 700]]), np.array([[[target] * 3, [-target] * 3]]))
        assert np.isnan(np.delete(model.get_params()["table.weight"], 700, 0)).all()
