import errno
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import runtime
from runtime.artifact import ArtifactWriter, Learned, read_artifact, read_learned, read_meta
from runtime.errors import ArtifactError, NonFiniteError
from tests.runtime.support import bits, clusters, line, saved_state

DISK_OPERATIONS = ("fsync", "link", "mkdir", "rename", "replace", "rmdir", "unlink")


def test_a_saved_model_goes_on_exactly_as_the_one_in_memory(load, tmp_path):
    model = load("classifier")
    for seed in range(3):
        model.step(*clusters(8, seed))
    reloaded = runtime.load(model.save(tmp_path / "new" / "copy"))
    for seed in range(3):
        assert reloaded.step(*clusters(8, seed)) == model.step(*clusters(8, seed))
    assert saved_state(reloaded.save()) == saved_state(model.save())


def test_pytorch_reads_the_parameters(load):
    model = load("classifier")
    model.step(*clusters(8))
    tensors = safetensors.torch.load_file(model.save() / "params.safetensors")
    assert bits({name: tensor.numpy() for name, tensor in tensors.items()}) == bits(
        model.get_params()
    )


def test_a_model_saves_after_its_directory_is_deleted_or_left(fresh, monkeypatch, tmp_path):
    directory = fresh("linear")
    monkeypatch.chdir(directory.parent)
    model = runtime.load(directory.name)
    model.step(*line(8))
    shutil.rmtree(directory)
    monkeypatch.chdir(tmp_path.parent)
    model.save()
    assert bits(runtime.load(directory).get_params()) == bits(model.get_params())


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x07"),
        Path.unlink,
    ],
    ids=["truncated", "altered", "missing"],
)
def test_each_damaged_file_is_named(fresh, damage):
    directory = fresh("linear")
    for name in ["meta.json", *read_meta(directory)["checksums"]]:
        sound = (directory / name).read_bytes()
        damage(directory / name)
        with pytest.raises(ArtifactError, match=str(directory / name)):
            runtime.load(directory)
        (directory / name).write_bytes(sound)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda meta: meta.update(batch=64), "meta.json has been altered"),
        (
            lambda meta: meta.update(format_version=3, inputs=None),
            "format_version 3, which is newer",
        ),
        (lambda meta: meta.pop("memory"), "'memory' is a required property"),
        (lambda meta: meta["checksums"].update({"../x": "0" * 64}), r"not valid at \$.checksums"),
        (lambda meta: meta["checksums"].update({"/x": "0" * 64}), r"not valid at \$.checksums"),
    ],
)
def test_an_edited_meta_is_refused(fresh, edit, message):
    path = fresh("linear") / "meta.json"
    meta = json.loads(path.read_text())
    edit(meta)
    path.write_text(json.dumps(meta))
    with pytest.raises(ArtifactError, match=message):
        runtime.load(path.parent)


def test_weights_can_be_read_from_an_artifact_whose_code_is_lost(load):
    model = load("linear")
    directory = model.save()
    for name in read_artifact(directory).files.keys() - {"model.tvmnet"}:
        (directory / name).unlink()
    assert bits(read_learned(directory).parameters) == bits(model.get_params())


@pytest.mark.parametrize("names", [["notes.txt"], ["meta.json"], ["meta.json", "model.tvmnet"]])
def test_a_directory_that_is_not_an_artifact_is_left_alone(load, tmp_path, names):
    folder = tmp_path / "mine"
    folder.mkdir()
    for name in names:
        (folder / name).write_text("{}")
    with pytest.raises(ArtifactError, match="not an artifact"):
        load("linear").save(folder, force=True)
    assert {path.name: path.read_text() for path in folder.iterdir()} == dict.fromkeys(names, "{}")


def test_replacing_an_artifact_removes_its_old_files_and_no_others(fresh):
    directory = fresh("linear")
    old = read_artifact(directory)
    (directory / "ir" / "notes.txt").write_text("mine")
    with ArtifactWriter(directory) as writer:
        writer.write(old.meta, {"model.tvmnet": b""}, old.learned)
    assert [name for name in old.files if (directory / name).exists()] == ["model.tvmnet"]
    assert (directory / "ir" / "notes.txt").read_text() == "mine"


def test_a_save_does_not_follow_a_link_out_of_the_artifact(fresh, tmp_path):
    directory = fresh("linear")
    model = runtime.load(directory)
    (directory / "ir").rename(tmp_path / "outside")
    (directory / "ir").symlink_to(tmp_path / "outside")
    with pytest.raises(ArtifactError, match="ir should be a plain directory"):
        model.save()


def test_a_second_writer_is_refused_but_a_reader_is_not(fresh):
    directory = fresh("linear")
    with ArtifactWriter(directory):
        model = runtime.load(directory)
        with pytest.raises(ArtifactError, match="another writer"):
            model.save(force=True)
    model.save()


def test_a_stale_model_does_not_save_over_a_newer_save(fresh):
    directory = fresh("linear")
    stale, newer = runtime.load(directory), runtime.load(directory)
    newer.step(*line(8))
    newer.save()
    with pytest.raises(ArtifactError, match="since this model was loaded"):
        stale.save()
    assert bits(read_learned(directory).parameters) == bits(newer.get_params())
    stale.save(force=True)
    assert bits(read_learned(directory).parameters) == bits(stale.get_params())


def test_saving_elsewhere_replaces_only_its_own_saves_and_untrained_artifacts(fresh, load):
    model, other, elsewhere = load("linear"), load("linear"), fresh("classifier")
    for _ in range(2):
        model.step(*line(8))
        model.save(elsewhere)
    with pytest.raises(ArtifactError, match="another trained model"):
        other.save(elsewhere)
    assert bits(runtime.load(elsewhere).get_params()) == bits(model.get_params())


def test_weights_that_are_set_count_as_learned(load):
    model = load("linear")
    assert not read_learned(model.save()).is_trained
    model.set_params({"0.bias": [1, 2]})
    assert read_learned(model.save()).is_trained


def test_non_finite_weights_are_not_saved(load):
    model, (x, y) = load("linear"), line(8)
    before = saved_state(directory := model.save())
    assert np.isnan(model.step(x * np.nan, y))
    with pytest.raises(NonFiniteError, match=r"'0\.weight' holds a NaN"):
        model.save()
    assert saved_state(directory) == before


def test_a_reader_never_sees_half_a_save(load):
    model = load("linear")
    directory, seen = model.save(), [0]

    def keep_saving():
        for _ in range(30):
            model.step(*line(8))
            model.save()

    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(keep_saving)
        while not saving.done():
            seen.append(read_learned(directory).counters.updates)
        saving.result()
    assert seen == sorted(seen)
    assert read_learned(directory).counters.updates == 30


def before_each_disk_operation(monkeypatch, action):
    def preceded(operation):
        return lambda *args, **options: (action(), operation(*args, **options))[1]

    for name in DISK_OPERATIONS:
        monkeypatch.setattr(os, name, preceded(getattr(os, name)))


def rebuild(directory, old):
    """Changes, adds and removes files, as a build does."""
    files = {"model.tvmnet": b"new", "ir/new/forward.txt": b"new"}
    with ArtifactWriter(directory) as writer:
        writer.write(old.meta, files, Learned({"new": np.ones(3)}))


@pytest.mark.parametrize("exists", [True, False], ids=["replacing", "creating"])
def test_a_crash_at_any_point_of_a_save_leaves_the_old_artifact_or_the_new(fresh, tmp_path, exists):
    original = fresh("linear")
    old, directory = read_artifact(original), original if exists else tmp_path / "new"
    crashes, copying = [], False

    def keep_what_a_crash_would_leave():
        nonlocal copying
        if not copying and directory.exists():
            copying = True
            crashes.append(shutil.copytree(directory, tmp_path / f"crash{len(crashes)}"))
            copying = False

    with pytest.MonkeyPatch.context() as monkeypatch:
        before_each_disk_operation(monkeypatch, keep_what_a_crash_would_leave)
        rebuild(directory, old)

    def revision(crash):
        try:
            return read_artifact(crash).meta["revision"]
        except ArtifactError as error:
            return "none" if "is not an artifact" in str(error) else str(error)

    outcomes = [revision(shutil.copytree(crash, f"{crash}-read")) for crash in crashes]
    before, after = old.meta["revision"] if exists else "none", revision(directory)
    assert outcomes == [before] * outcomes.count(before) + [after] * outcomes.count(after)
    assert min(outcomes.count(before), outcomes.count(after)) > 5
    for crash, outcome in zip(crashes, outcomes, strict=True):
        kept = (
            revision(Path(f"{crash}-read", ".previous")) if exists and outcome == after else before
        )
        assert kept == before
    for crash in crashes:
        rebuild(crash, old)
        assert revision(crash) == after
        assert sorted(os.listdir(crash)) == sorted(os.listdir(directory))


@pytest.mark.parametrize("lacking", ["links", "flushing a directory"])
def test_a_plain_file_system_can_hold_an_artifact(load, monkeypatch, lacking):
    def refuse(*arguments):
        raise OSError(errno.EPERM if lacking == "links" else errno.EINVAL, "unsupported")

    def flush_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refuse()

    monkeypatch.setattr(
        os, *(("link", refuse) if lacking == "links" else ("fsync", flush_files_only))
    )
    model = load("linear")
    before = bits(model.get_params())
    model.step(*line(8))
    directory = model.save()
    assert bits(read_learned(directory).parameters) == bits(model.get_params())
    with ArtifactWriter(directory) as writer:
        writer.revert()
    assert bits(read_learned(directory).parameters) == before


def test_a_full_disk_at_any_point_of_a_save_loses_nothing(fresh):
    directory = fresh("linear")
    model, refusals = runtime.load(directory), 0
    for failing in count():
        old, operations = bits(read_learned(directory).parameters), count()
        model.step(*line(8))

        def fill_up(operations=operations, failing=failing):
            if next(operations) == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with pytest.MonkeyPatch.context() as monkeypatch:
            before_each_disk_operation(monkeypatch, fill_up)
            try:
                model.save()
            except ArtifactError as error:
                refusals += "No space left on device" in str(error)
        assert bits(read_artifact(directory).learned.parameters) in (old, bits(model.get_params()))
        model.save()
        if next(operations) <= failing:
            break
    assert refusals > 5
