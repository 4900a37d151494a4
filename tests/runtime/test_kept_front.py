"""A run that keeps its frozen front's results has the bits of one that computes them each time."""

import errno
import os
import re
import shutil
from collections import Counter
from functools import cache
from itertools import count

import numpy as np
import pytest
from PIL import Image

import compiler
import runtime
from compiler.elaborate import read_network
from compiler.pipeline import Pipeline
from compiler.targets import resolve
from runtime.data.readers import image_sets
from runtime.data.readers.decoding import Decoder
from runtime.errors import NonFiniteError, UserError
from runtime.executors.planned import PlannedExecutor
from tests.runtime.support import saved_state, signal_at_call

SPECS = {
    # Two towers, of which the second follows trained layers, and a skip out of the first.
    "towers": """
        model towers {
          input image: f32[1, 6, 6]; input row: f32[5]; input extra: f32[3]
          early: { conv2d(4, 3, padding=1); batch_norm; relu } <- image
          conv2d(4, 3, padding=1); tanh
          own: { conv2d(4, 1); batch_norm }
          add <- own, early; left: flatten
          right: { dense(7); gelu; dense(4) } <- row
          concat <- left, right, extra; dropout(0.2); head: dense(2)
        }
        train {
          batch = 4; loss = mse; optimizer = sgd(lr=0.01, momentum=0.5); ema = 0.5
          update = ["own.*", "head.*"]; frozen = bf16
        }
    """,
    "pictures": """
        model pictures {
          input image: f32[1, 6, 6]
          body: conv2d(8, 3); norm: batch_norm; relu; global_avg_pool; head: dense(2)
        }
        train { batch = 4; loss = cross_entropy; optimizer = adam(lr=0.05); update = ["head.*"] }
    """,
    # What is kept has no lengths, and only validation gets past the dropout.
    "encoder": """
        model encoder {
          input tokens: i32[..9]
          embedding(11, 8); attention(2); gru(8); last
          dense(16); dropout(0.1); dense(8); head: dense(3)
        }
        train {
          batch = 4; accumulate = 2; loss = cross_entropy; optimizer = adam; update = ["head.*"]
        }
    """,
    "tagger in pieces": """
        model tagger {
          input tokens: i32[..64]
          embedding(11, 32); dense(512); relu; dense(16); head: dense(3)
        }
        train { batch = 4; loss = cross_entropy; optimizer = adam; update = ["head.*"] }
    """,
}


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    @cache
    def build(name):
        folder = tmp_path_factory.mktemp("front")
        (spec := folder / "spec.tvmnet").write_text(SPECS[name])
        with pytest.MonkeyPatch.context() as patch:  # these are too small to be worth it
            patch.setattr("compiler.plan.front._FLOPS_FOR_BYTE_IN_MEMORY", 0)
            patch.setattr("compiler.plan.front._FLOPS_FOR_BYTE_ON_DISK", 0)
            if "pieces" not in name:
                return compiler.build(spec, out=folder / "model")
            total = Pipeline(read_network(SPECS[name]), resolve("native")).program.memory["total"]
            return compiler.build(spec, out=folder / "model", memory=total - 300_000)

    return build


@pytest.fixture
def fresh(built_once, tmp_path):
    numbers = count()
    return lambda name: shutil.copytree(built_once(name), tmp_path / f"model{next(numbers)}")


@pytest.fixture
def samples_in(monkeypatch):
    """How many each entry has been given."""
    counts, run = Counter(), PlannedExecutor.run

    def counting(executor, entry, feeds, sizes, controls):
        counts[entry] += sizes["batch"]
        return run(executor, entry, feeds, sizes, controls)

    monkeypatch.setattr(PlannedExecutor, "run", counting)
    return counts


def samples(name, count, seed=0):
    random = np.random.default_rng(seed)
    if name == "pictures":
        return random.integers(256, size=(count, 1, 6, 6), dtype=np.uint8), np.arange(count) % 2
    if name == "towers":
        shapes = {"image": (1, 6, 6), "row": (5,), "extra": (3,)}
        x = {name: 50 * random.normal(size=(count, *shape)) for name, shape in shapes.items()}
        return x, 100 * random.normal(size=(count, 2))
    x = [
        random.integers(11, size=n)
        for n in random.integers(1, 10 if name == "encoder" else 65, count)
    ]
    if name == "encoder":
        return x, np.arange(count) % 3
    return x, [one % 3 if number % 3 else np.full(len(one), -100) for number, one in enumerate(x)]


def trained(directory, name, **options):
    """With a last batch of one sample."""
    options = {"epochs": 3, "valid": samples(name, 9, seed=1), "save": True, **options}
    with runtime.load(directory) as model:
        callbacks = [lambda _, act=act: act(model) for act in options.pop("acts", ())]
        model.fit(*samples(name, 41), callbacks=callbacks, **options)
    return saved_state(directory)


def computed(fresh, name, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runtime.training.keeping.Keeping._choose", lambda _, entry, given: given)
        return trained(fresh(name), name, **options)


def in_fronts(samples_in):
    return sum(count for entry, count in samples_in.items() if entry.startswith("front."))


@pytest.mark.parametrize("name", SPECS)
def test_each_sample_goes_through_the_front_once(fresh, samples_in, capsys, name):
    kept = trained(directory := fresh(name), name)
    assert in_fronts(samples_in) == 41 + 9
    assert not samples_in.keys() & {"step", "backward", "evaluate"}
    said = [line for line in capsys.readouterr().err.splitlines() if "front" in line]
    assert len(said) == 1
    assert "results for 41 training and 9 validation samples: " in said[0]
    assert kept == computed(fresh, name)
    with runtime.load(directory) as model:
        assert bool(model.meta["program"]["pieces"]) == ("pieces" in name)
    assert ("on disk" in said[0]) == ("pieces" in name)  # whose budget leaves too little


def test_one_epoch_keeps_nothing(fresh, samples_in, capsys):
    trained(fresh("pictures"), "pictures", epochs=1)
    assert not in_fronts(samples_in)
    assert "front" not in capsys.readouterr().err


def test_augmented_samples_are_not_kept(fresh, samples_in, capsys):
    kept = trained(fresh("pictures"), "pictures", flip=True)
    assert in_fronts(samples_in) == 9
    assert "since the training samples are altered at random" in capsys.readouterr().err
    assert kept == computed(fresh, "pictures", flip=True)


def test_a_front_that_saves_too_little_is_not_cut_off():
    assert (
        "front.step"
        not in Pipeline(read_network(SPECS["pictures"]), resolve("native")).program.entries
    )


@pytest.mark.parametrize("name", ["body.weight", "norm.running_mean", "head.weight"])
def test_weights_that_a_callback_replaces_take_effect(fresh, samples_in, name):
    def change(model):
        if len(model.history) == 2:
            model.set_params({name: model.get_params()[name] + 0.25})

    kept = trained(fresh("pictures"), "pictures", epochs=4, acts=[change])
    assert in_fronts(samples_in) == (50 if name == "head.weight" else 100)
    assert kept == computed(fresh, "pictures", epochs=4, acts=[change])


def test_an_interrupted_run_goes_on(fresh, monkeypatch):
    directory = fresh("towers")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_at_call(patch, "learn", 5)
        trained(directory, "towers", patience=5)
    assert trained(directory, "towers", patience=5) == computed(fresh, "towers", patience=5)


def test_a_rollback_finds_the_same_step(fresh):
    with pytest.raises(NonFiniteError) as kept:
        trained(fresh("towers"), "towers", lr=3.0)
    with pytest.raises(NonFiniteError) as plain:
        computed(fresh, "towers", lr=3.0)
    assert str(kept.value) == str(plain.value)


def test_what_memory_has_no_room_for_goes_to_a_nameless_file(
    fresh, samples_in, monkeypatch, capsys
):
    monkeypatch.setattr("runtime.training.shelves.available_memory", lambda: 4 * 1024)
    directory, listings = fresh("pictures"), []
    before = set(os.listdir(directory))
    look = [lambda _: listings.append(set(os.listdir(directory)) - before)]
    trained(directory, "pictures", save=False, acts=look)
    assert listings == [set()] * 3
    assert in_fronts(samples_in) == 50
    assert "samples: 1.0 KiB in memory, 1.0 KiB on disk in " in capsys.readouterr().err
    assert trained(directory, "pictures") == computed(fresh, "pictures")


@pytest.mark.parametrize("writes", [0, 30, 45])
def test_a_full_disk_is_given_back_and_the_front_is_computed(fresh, monkeypatch, capsys, writes):
    numbers, write = count(), os.pwritev

    def filling(*arguments):
        if next(numbers) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr("runtime.training.shelves.available_memory", lambda: 0)
    monkeypatch.setattr(os, "pwritev", filling)
    kept = trained(fresh("pictures"), "pictures")
    assert capsys.readouterr().err.count(": no space left on device") == 1
    assert kept == computed(fresh, "pictures")


def test_with_too_little_room_some_are_kept(fresh, samples_in, monkeypatch, capsys):
    monkeypatch.setattr("runtime.training.shelves.available_memory", lambda: 4 * 30 * 40)
    monkeypatch.setattr("runtime.training.shelves._SHARE_OF_DISK", 0)
    kept = trained(fresh("pictures"), "pictures")
    assert in_fronts(samples_in) == 30 + 3 * 20
    assert "note: for the others, the frozen front runs in every epoch" in capsys.readouterr().err
    assert kept == computed(fresh, "pictures")


def test_a_kept_image_is_not_decoded_again(fresh, monkeypatch, tmp_path):
    x, y = samples("pictures", 10)
    paths = [tmp_path / f"{number}.png" for number in range(10)]
    for path, pixels in zip(paths, x, strict=True):
        Image.fromarray(pixels[0]).save(path)
    decoded, so_far, decode = [], [], Decoder.pixels
    monkeypatch.setattr(image_sets, "KEPT_BYTES", 0)
    monkeypatch.setattr(Decoder, "pixels", lambda *own: decoded.append(own) or decode(*own))
    with runtime.load(fresh("pictures")) as model:
        model.fit(paths, y, epochs=3, callbacks=[lambda _: so_far.append(len(decoded))])
    assert so_far == [so_far[0]] * 3
    assert so_far[0] >= 20  # to check them, and in the first epoch


def test_a_budget_that_keeps_the_front_from_being_kept_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("compiler.plan.front._FLOPS_FOR_BYTE_IN_MEMORY", 0)
    spec = SPECS["pictures"].replace("conv2d(8, 3)", "{ conv2d(256, 3, padding=5); max_pool2d(7) }")
    with pytest.raises(UserError) as refusal:
        compiler.build(spec, out=tmp_path / "model", memory=1)
    least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    trained(compiler.build(spec, out=tmp_path / "model", memory=least), "pictures")
    note = "note: the frozen front runs in every epoch, since the memory budget is too tight"
    assert capsys.readouterr().err.count(note) == 1
