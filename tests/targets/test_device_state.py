"""A device saves and restores what it has learned, and that state comes back into an artifact."""

import ctypes
import re
import subprocess
from itertools import count

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from runtime.artifact import read_learned
from runtime.errors import UserError
from tests.targets.c_program import (
    Library,
    RefusedError,
    build_example,
    build_library,
    epoch_losses,
    needs,
    run,
    write_samples,
)
from tests.targets.test_c import assert_close

pytestmark = needs("gcc")
SPEC = """
    model keeper {
      input x: f32[3]; dense(256); tanh  # so the state fits in the activations' memory
      base: dense(4); a: { dense(4); batch_norm }; dropout(0.3); b: dense(3)
    }
    train {
      batch = 4; loss = cross_entropy(weight="balanced"); optimizer = adam(lr=0.05, eps=1e-3)
      update = ["a.*", "b.*"]; accumulate = 2; ema = 0.5; schedule = cosine; frozen = int8
      for "b.weight" { channels = 0.5 }
    }"""
BATCHES = [
    draw_batch(read_network(SPEC), np.random.default_rng(n), 4 - n % 2, {}) for n in range(8)
]
_PLACE = ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
_COPY, _ERASE = (ctypes.CFUNCTYPE(ctypes.c_int, *types) for types in (_PLACE, _PLACE[:1]))
_SECTOR = 16384


class Chip:
    """Two slots of NOR flash, whose writes only clear bits, or of memory that needs no erasing."""

    def __init__(self, erases=True, slots=None):
        self.slots = np.full((2, _SECTOR), 0xFF, np.uint8) if slots is None else slots.copy()
        self.erases, self.reads_left, self.writes_left, self.torn_share = erases, np.inf, np.inf, 0
        self._calls = _COPY(self._read), _COPY(self._write), _ERASE(self._erase)
        addresses = [ctypes.cast(call, ctypes.c_void_p).value for call in self._calls]
        self._as_parameter_ = (ctypes.c_void_p * 4)(*addresses[: 2 + erases])

    def _read(self, slot, offset, address, size):
        self.reads_left -= 1
        ctypes.memmove(address, self.slots[slot, offset:].ctypes.data, size)
        return self.reads_left < 0

    def _write(self, slot, offset, address, size):
        place = self.slots[slot, offset : offset + size]
        given = np.frombuffer(ctypes.string_at(address, size), np.uint8)
        return self._change(place, place & given if self.erases else given)

    def _erase(self, slot):
        return self._change(self.slots[slot], np.full(_SECTOR, 0xFF))

    def _change(self, place, values):
        """The one that the power fails in is done in part, and no later one at all."""
        self.writes_left -= 1
        share = 1 if self.writes_left >= 0 else self.torn_share * (self.writes_left == -1)
        done = int(share * len(place))
        place[:done] = values[:done]
        return self.writes_left < 0


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keeper")
    artifact = compiler.build(SPEC, folder / "c", target="c")
    return artifact, Library(artifact, build_library(artifact, folder / "model.so"))


@pytest.fixture
def library(built):
    library = built[1]
    library["init"]()
    library.call("set_run_length", 20)
    library.set(
        next(name for name in library.state() if "class_weights" in name), np.float32([1, 2, 3])
    )
    return library


def train(library, batches):
    return [library.loss("step", batch) for batch in batches]


def everything(library):
    controls = ctypes.string_at(ctypes.addressof(library.lr), 32)
    return (
        {name: one.tobytes() for name, one in library.state().items()},
        controls[:20],
        controls[24:],
    )


def restored(library, chip):
    library["init"]()
    library.call("restore_state", Chip(slots=chip.slots))
    return everything(library)


@pytest.mark.parametrize("erases", [True, False])
@pytest.mark.parametrize("torn_share", [0, 0.05, 0.5])
def test_the_power_may_fail_in_any_write(library, erases, torn_share):
    chip, before = Chip(erases), None
    for batch in BATCHES[:3]:  # into blank slots, and then over the oldest save
        train(library, [batch])
        library.call("save_state", whole := Chip(erases, chip.slots))
        now = everything(library)
        for writes in range(
            int(np.any(whole.slots.reshape(2, -1, 256) != 0xFF, (0, 2)).sum()) + erases
        ):
            cut = Chip(erases, chip.slots)
            cut.writes_left, cut.torn_share = writes, torn_share
            with pytest.raises(RefusedError, match="WRITE_FAILED"):
                library.call("save_state", cut)
            try:
                found = restored(library, cut)
            except RefusedError as refusal:
                found = None if str(refusal) == "NO_STATE" else refusal
            assert found == before or (found == now and np.array_equal(cut.slots, whole.slots))
            assert restored(library, whole) == now
            library.call("save_state", again := Chip(erases, cut.slots))
            assert restored(library, again) == now
        assert writes >= 3
        chip, before = whole, now


def test_a_restored_run_goes_on_bit_for_bit(library):
    train(library, BATCHES[:3])
    library.lr.value = 0.01
    library.call("save_state", chip := Chip())
    losses, state = train(library, BATCHES[3:]), everything(library)
    restored(library, chip)
    assert (train(library, BATCHES[3:]), everything(library)) == (losses, state)


def refusals_as_each_read_fails(library):
    library.call("save_state", chip := Chip())
    saved, losses = everything(library), train(library, BATCHES[:2])
    before, refusals = everything(library), set()
    for chip.reads_left in count():
        try:
            library.call("restore_state", chip)
            break
        except RefusedError as refusal:
            refusals.add(status := str(refusal))
        if status == "READ_FAILED":
            assert everything(library) == before
        else:
            with pytest.raises(RefusedError, match="NOT_INITIALISED"):
                train(library, BATCHES[:1])
    assert (everything(library), train(library, BATCHES[:2])) == (saved, losses)
    return refusals


def test_a_failed_restore_changes_nothing(library):
    library.call("save_state", chip := Chip())
    train(library, BATCHES[:1])
    before = everything(library)
    for place in range(0, 600, 37):
        damaged = Chip(slots=chip.slots)
        damaged.slots[0, place] ^= 4
        with pytest.raises(RefusedError, match="NO_STATE"):
            library.call("restore_state", damaged)
    with pytest.raises(RefusedError, match="NULL_POINTER"):
        library.call("restore_state", None)
    assert everything(library) == before
    assert refusals_as_each_read_fails(library) == {"READ_FAILED"}


def test_a_large_state_that_is_half_loaded_is_never_used(tmp_path):
    text = "model m { input x: f32[3]; dense(30); dense(30); dense(3) }\n"
    text += "train { batch = 4; loss = cross_entropy; optimizer = adam }"
    artifact = compiler.build(text, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    assert refusals_as_each_read_fails(library) == {"READ_FAILED", "NOT_INITIALISED"}


def test_a_save_that_is_lost_or_diverged_leaves_the_last(library):
    library.call("save_state", chip := Chip())
    saved, worn = everything(library), Chip(slots=chip.slots)
    worn._change = lambda place, values: 0
    with pytest.raises(RefusedError, match="WRITE_FAILED"):
        library.call("save_state", worn)
    train(library, [BATCHES[0]._replace(inputs={"x": BATCHES[0].inputs["x"] * np.nan})])
    with pytest.raises(RefusedError, match="NOT_FINITE"):
        library.call("save_state", chip)
    assert restored(library, chip) == saved
    assert np.isfinite(train(library, BATCHES[:4])).all()


def test_the_state_comes_back_whole(built, library, tmp_path):
    chip = Chip()
    for batches in BATCHES[:2], BATCHES[2:4], BATCHES[4:6], BATCHES[1:2]:
        train(library, batches)
        library.call("save_state", chip)
    chip.slots[0] = 0xFF  # as a cut in the next save leaves it
    chip.slots.tofile(dump := tmp_path / "dump.bin")
    with runtime.load(compiler.build(built[0], tmp_path / "back", params=dump)) as model:
        assert_close([model.step(*batch) for batch in BATCHES[:4]], train(library, BATCHES[:4]))
        learned = read_learned(model.save())
    assert_close(library.state(), {**learned.optimizer, **learned.gradients})
    assert learned.counters.updates == 5
    base = read_learned(built[0]).parameters["base.weight"]
    np.testing.assert_equal(learned.parameters["base.weight"], base)

    dump.write_bytes(dump.read_bytes()[: _SECTOR + 500])
    with pytest.raises(UserError, match="no whole save"):
        compiler.build(built[0], tmp_path / "refused", params=dump)
    with pytest.raises(UserError, match="only the artifact whose C saved it"):
        compiler.build(SPEC, tmp_path / "refused", params=dump)


@pytest.mark.parametrize(
    "content",
    [b"\xff" * 512, bytes(512), b"", b":0800000074766D6E6574000159\n"],
    ids=["erased", "zeros", "empty", "Intel HEX"],
)
def test_a_dump_without_a_save_is_not_taken_for_weights(content, built, tmp_path):
    (dump := tmp_path / "dump").write_bytes(content)
    with pytest.raises(UserError, match=r"(?s)neither a device's save nor weights.*raw bytes"):
        compiler.build(built[0], tmp_path / "refused", params=dump)


def test_the_example_goes_on_from_its_state_and_refuses_anothers(built, library, tmp_path):
    text = "model keeper { input x: f32[3]; base: dense(4); b: dense(3) }\n"
    text += 'train { batch = 4; loss = cross_entropy; optimizer = adam; update = ["b.*"] }'
    artifact = compiler.build(text, tmp_path / "c", target="c")
    example = build_example(artifact, tmp_path / "example", "-fsanitize=undefined")
    data, state = write_samples(tmp_path / "data", BATCHES[:2]), tmp_path / "state"
    parts = [run(example, "--state", state, data, epochs) for epochs in "21"]
    assert epoch_losses("".join(parts)) == epoch_losses(run(example, data, "3"))
    assert re.match("going on after 4 updates", parts[1])

    # Its shapes are the same, but not its frozen weights.
    other = compiler.build(text, tmp_path / "other", target="c", overrides={"seed": 1})
    with pytest.raises(UserError, match="saved by another model"):
        compiler.build(other, tmp_path / "back", params=state)
    library.call("save_state", chip := Chip())
    for content, message in (chip.slots.tobytes(), "another model's"), (b"notes", "no whole save"):
        state.write_bytes(content)
        done = subprocess.run(
            [example, "--state", state, data, "1"], capture_output=True, text=True
        )
        assert (done.returncode, message in done.stderr, state.read_bytes()) == (2, True, content)
