"""`fit` and `evaluate` on a caller's own batches."""

from itertools import count, cycle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import runtime
from runtime.errors import NonFiniteError, UserError
from tests.runtime.support import bits, clusters, line, saved_state, three_targets


def cut(x, y, size=8):
    return [(x[at : at + size], y[at : at + size]) for at in range(0, len(x), size)]


def loader(*arrays, size=8):
    return DataLoader(TensorDataset(*map(torch.as_tensor, arrays)), size)


class Uncounted:
    """It has no length, and fills the same arrays for each batch."""

    def __init__(self, x, y):
        self.batches = cut(x, y)

    def __iter__(self):
        room = [one.copy() for one in self.batches[0]]
        for batch in self.batches:
            room[0][: len(batch[0])], room[1][: len(batch[0])] = batch
            yield tuple(one[: len(batch[0])] for one in room)


@pytest.mark.parametrize("kind", [cut, loader, Uncounted])
@pytest.mark.parametrize(
    ("length", "samples"), [({"epochs": 2}, [24, 24]), ({"steps": 4}, [24, 8])]
)
def test_fit_takes_the_steps_of_a_loop_over_the_batches(load, kind, length, samples):
    model, twin, valid = load("classifier"), load("classifier"), clusters(21, seed=1)
    history = model.fit(kind(*clusters(25)), valid=kind(*valid), **length)
    assert [record["samples"] for record in history] == samples  # batch_norm cannot take the 25th
    for batch in (cut(*clusters(25))[:3] * 2)[: sum(samples) // 8]:
        twin.step(*batch)
    assert bits(model.get_params()) == bits(twin.get_params())
    scores = twin.evaluate(*valid)
    assert {name: history[-1][f"valid_{name}"] for name in scores} == scores
    assert model.evaluate(iter(cut(*valid, size=20))) == pytest.approx(scores)


def test_a_generator_is_one_epoch_and_gives_up_no_batch_too_many(load, capsys):
    model, taken = load("classifier"), count()
    endless = (batch for batch in cycle(cut(*clusters(16))) if next(taken) >= 0)
    for _ in range(2):
        assert [one["samples"] for one in model.fit(endless, steps=5)] == [40]
    assert next(taken) == 10
    assert [one["samples"] for one in model.fit(iter(cut(*clusters(16))))] == [16]
    assert "so the run has one epoch" in capsys.readouterr().err
    model.fit(iter(cut(*clusters(16))), steps=7)
    assert "the batches ran out after 2 of 7" in capsys.readouterr().err


def test_the_first_batches_give_the_classes_and_scales(load):
    (x, y), model = clusters(40), load("classifier")
    x, names = x[y.argsort()] * 1000, np.take(["eel", "dog", "cat"], np.sort(y))
    model.fit([(own, list(labels)) for own, labels in cut(x, names)], epochs=9)
    assert model.description.classes == ("cat", "dog", "eel")
    assert model.description.scales["x"].mean == pytest.approx(x.mean(0), rel=1e-4)
    assert model.evaluate(x, names)["accuracy"] > 0.6


def test_batches_of_other_forms(load):
    x, y = three_targets(16)
    halves = [slice(8), slice(8, 16)]
    named = [{name: one[at] for name, one in y.items()} for at in halves]
    forms = [
        loader(x, *y.values()),
        [(x[at], own) for at, own in zip(halves, named, strict=True)],
        [{"x": x[at], **own} for at, own in zip(halves, named, strict=True)],
    ]
    losses = {load("heads").fit(form, valid=form)[0]["valid_loss"] for form in forms}
    assert len(losses) == 1

    x = x.clip(0, 1)
    forms = loader(x), loader(x, y["label"]), [x[:8], x[8:]]
    assert len({load("coder").fit(form)[0]["loss"] for form in forms}) == 1

    frame = pd.DataFrame(x, columns=list("abcdef")).assign(pet=list("pq" * 4 + "rp" * 4))
    model = load("classifier")
    assert model.fit((frame[at] for at in halves), "pet")[0]["samples"] == 16
    assert model.description.classes == ("p", "q", "r")

    tokens = [(np.ones((2, length), int),) * 2 for length in (3, 5)]
    assert load("characters").fit(tokens)[0]["samples"] == 4


def test_a_schedule_spans_counted_batches(load):
    model = load("spanning")
    assert model.fit(loader(*line(32)), epochs=3)[-1]["step"] == 6
    with pytest.raises(UserError, match="do not say how many"):
        model.fit(Uncounted(*line(32)))


def test_samples_validate_on_batches_and_stop_early(load):
    (x, y), model, twin = line(16), load("linear"), load("linear")
    model.fit(x, y, 99, loader(x, y / 2), patience=2)
    twin.fit(x, y, 99, (x, y / 2), patience=2)
    assert saved_state(model.save()) == saved_state(twin.save())


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (lambda: iter([]), {}, "no batches"),
        (lambda: iter(cut(*line(16))), {"epochs": 2}, "only once, not for 2 epochs"),
        (lambda: cut(*line(16)), {"valid_fraction": 0.5}, "valid_fraction needs all"),
        (lambda: cut(*line(16)), {"patience": 1}, "needs validation data"),
        (lambda: cut(*line(16)), {"valid": iter(cut(*line(8)))}, "give list"),
        (lambda: cut(*line(18), size=9), {}, "batch 1: 9 samples are more than"),
        (lambda: cut(*clusters(8)), {}, r"input 'x'.*\b6\b"),
        (lambda: [(*line(8), 1)], {}, "batch 1: a batch is"),
        (lambda: zip(line(8)[0], range(8), strict=True), {}, "single values"),
    ],
)
def test_a_mistake_is_refused_before_any_step(load, batches, options, message):
    model = load("linear")
    before = saved_state(model.save())
    with pytest.raises(UserError, match=message):
        model.fit(batches(), **options)
    assert saved_state(model.save()) == before


def test_a_later_failure_loses_no_step(fresh, load):
    directory, twin, batches = fresh("linear"), load("linear"), cut(*line(24))
    for model in runtime.load(directory), twin:
        model.fit(*line(8), save=True)

    def failing():
        yield from batches
        raise ConnectionError

    with pytest.raises(ConnectionError):
        runtime.load(directory).fit(failing(), save=True)
    with pytest.raises(UserError, match="batch 4: input 'x'"):
        runtime.load(directory).fit([*batches, clusters(8)], save=True)
    for batch in batches * 2:
        twin.step(*batch)
    assert bits(runtime.load(directory).get_params()) == bits(twin.get_params())


def test_a_non_finite_step_goes_back_to_the_last_snapshot(load):
    model, batches = load("linear"), cut(*line(24))
    model.fit(batches)
    good = bits(model.get_params())
    batches[1][1][0] = 1e30
    with pytest.raises(NonFiniteError, match=r"step 2 \(epoch 2, batch 2\).*the run began with"):
        model.fit(iter(batches))
    assert bits(model.get_params()) == good


def test_a_list_of_x_and_y_is_not_two_batches(load):
    x, y = line(8)
    for valid in [x, y], [list(x), list(y)], [{"x": x}, y], [x[:2].tolist(), y[:2].tolist()]:
        model = load("linear")
        assert model.fit(x, y, valid=valid)[0]["valid_loss"] == model.evaluate(*valid)["loss"]
