"""What a build writes, when it compiles, and what it keeps."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import compiler
import runtime
from compiler.package import recipe
from runtime.artifact import ArtifactWriter, read_artifact, read_learned, read_meta
from runtime.errors import UserError
from tests.driver.support import SPEC, contents, same, samples, train_a_little, weights
from tests.runtime.support import saved_state


def test_builds_into_a_directory_named_for_the_model(spec):
    artifact = compiler.build(spec)
    assert artifact == Path("build/tiny")
    assert (artifact / "model.tvmnet").read_text() == SPEC
    assert not read_learned(artifact).is_trained
    assert runtime.load(artifact).predict(samples()[0]).shape == (64, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_builds_and_builds_again(spec, encoding):
    spec.write_text(SPEC, encoding=encoding, newline="\r\n")
    assert read_meta(compiler.build(compiler.build(spec, "first"), "second"))["name"] == "tiny"


def test_an_unchanged_spec_is_not_built_again(spec, trained, compilations):
    before = contents(trained)
    compiler.build(spec, trained)
    assert compilations == []
    assert contents(trained) == before


@pytest.mark.parametrize("change", ["spec", "override", "compiler", "damage", "force"])
def test_a_change_compiles_again_and_keeps_all_progress(
    spec, trained, compilations, monkeypatch, change
):
    before = read_learned(trained)
    if change == "spec":
        spec.write_text(SPEC.replace("relu", "checkpoint { relu }"))
    elif change == "compiler":
        monkeypatch.setattr(recipe, "_compiler_digest", lambda: "edited")
    elif change == "damage":
        shutil.rmtree(trained / "ir")
    overrides = {"classes": 3} if change == "override" else {}
    compiler.build(spec, trained, overrides=overrides, force=change == "force")

    after = read_learned(trained)
    assert len(compilations) == 1
    assert same(after.parameters, before.parameters)
    assert before.optimizer
    assert same(after.optimizer, before.optimizer)
    assert (after.counters, after.history) == (before.counters, before.history)


def test_trained_weights_that_do_not_fit_are_refused(spec, trained, compilations):
    before = contents(trained)
    with pytest.raises(UserError, match=r"(?s)head.weight is \[3, 5\].*\[2, 5\].*--force"):
        compiler.build(spec, trained, overrides={"classes": 2})
    assert contents(trained) == before
    assert compilations == []


def test_force_starts_from_what_a_first_build_gives(spec, trained):
    compiler.build(spec, trained, overrides={"classes": 2}, force=True)
    assert same(weights(trained), weights(compiler.build(spec, overrides={"classes": 2})))
    assert read_learned(trained).history == ()


def test_reinit_gives_a_trained_model_a_new_head(spec, trained):
    before = weights(trained)
    compiler.build(spec, trained, overrides={"classes": 2}, reinit="head.*")
    after = read_learned(trained)
    assert np.array_equal(after.parameters["body.weight"], before["body.weight"])
    assert after.parameters["head.weight"].shape == (2, 5)
    assert (after.optimizer, after.counters.updates) == ({}, 0)


def test_an_untrained_artifact_is_simply_replaced(spec):
    compiler.build(spec)
    assert weights(compiler.build(spec, overrides={"classes": 2}))["head.bias"].shape == (2,)


def test_damaged_weights_are_built_over_only_by_force(spec, trained):
    (trained / "params.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"(?s)params.safetensors.*--force"):
        compiler.build(spec, trained)
    assert not read_learned(compiler.build(spec, trained, force=True)).is_trained


@pytest.mark.parametrize("force", [False, True])
def test_a_directory_that_is_no_artifact_is_left_alone(spec, tmp_path, force):
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not an artifact"):
        compiler.build(spec, tmp_path, force=force)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused(spec, trained):
    with ArtifactWriter(trained), pytest.raises(UserError, match="locked"):
        compiler.build(spec, trained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "pentium"}, "native"),
        ({"executor": "jit"}, "static, vm, debug"),
        ({"memory": 16}, "memory"),
        ({"reinit": ["head"]}, r"write 'head\.\*'"),
        ({"params": "absent.npz"}, "absent.npz"),
    ],
)
def test_a_refused_build_leaves_no_directory(spec, options, message):
    with pytest.raises(UserError, match=message):
        compiler.build(spec, "out", **options)
    assert not Path("out").exists()


def test_an_artifact_built_again_goes_on_as_the_original_does(trained):
    copy = compiler.build(trained, "copy")
    for artifact in (trained, copy):
        train_a_little(artifact)
    assert same(weights(copy), weights(trained))


def test_an_unfinished_run_survives_a_build_for_another_target(trained):
    saved = read_artifact(trained)
    with ArtifactWriter(trained) as writer:
        writer.write(saved.meta, saved.files, replace(saved.learned, run={"done": 3}))
    moved = read_artifact(compiler.build(trained, "arm", target="aarch64"))
    assert moved.meta["target"]["name"] == "aarch64"
    assert saved_state("arm") == saved_state(trained)


def test_an_artifact_keeps_its_overrides_and_needs_none_of_its_code(spec, compilations):
    artifact = compiler.build(spec, overrides={"classes": 2})
    for name in read_meta(artifact)["checksums"]:
        if not name.endswith((".tvmnet", ".safetensors", "training.json")):
            (artifact / name).unlink()
    assert runtime.load(compiler.build(artifact, "again")).predict(samples()[0]).shape == (64, 2)


def test_a_rebuild_says_what_is_no_longer_set(spec, caplog):
    artifact = compiler.build(spec, overrides={"seed": 1, "batch": 2}, memory="40 MiB")
    compiler.build(artifact, artifact)
    assert "no longer set" not in caplog.text
    compiler.build(spec, overrides={"batch": 3})
    dropped = caplog.text.partition("no longer set: ")[2]
    assert "--memory '40 MiB'" in dropped and "--set seed=1" in dropped and "batch" not in dropped


def test_an_artifacts_code_is_never_reused(trained, compilations):
    before = weights(trained)
    compiler.build(trained, trained)
    assert len(compilations) == 1
    assert same(weights(trained), before)


@pytest.mark.parametrize("through", ["artifact", "params"])
def test_other_trained_weights_are_replaced_only_by_force(spec, trained, through):
    def build(**options):
        if through == "artifact":
            return compiler.build(trained, "other", **options)
        return compiler.build(spec, "other", params=trained / "params.safetensors", **options)

    build()
    train_a_little(build())  # the same weights again discard nothing
    further = weights("other")
    with pytest.raises(UserError, match="would discard"):
        build()
    assert same(weights("other"), further)
    assert same(weights(build(force=True)), weights(trained))
