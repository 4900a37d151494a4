"""No single command loses what was learned, and none keeps it by mistake."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import compiler
import runtime
from compiler.cli import main
from runtime.artifact import read_learned, read_meta
from tests.driver.support import ROOT, SPEC, contents, same, samples, train_a_little, weights
from tests.runtime.support import write_npz


@pytest.fixture(autouse=True)
def data(in_temporary_directory):
    write_npz("data.npz", samples())
    write_npz("other.npz", [array[:50] for array in samples()])


def tvmnet(command):
    return main(command.split())


def process(command, **options):
    program = [sys.executable, "-c", "import sys, compiler.cli; sys.exit(compiler.cli.main())"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen([*program, *command.split()], env=environment, text=True, **options)


@pytest.mark.parametrize(
    "command",
    [
        "train trained --data data.npz --lr 2 --save-every 0",
        "train tiny.tvmnet -o trained --data data.npz --reinit * --set classes=4",
        "build tiny.tvmnet -o trained --set classes=2 --force",
        "build trained -o trained --target x86-64-v2",
    ],
)
def test_revert_undoes_one_command_and_then_itself(spec, trained, command):
    def revision():
        runtime.load(trained).close()
        return read_meta(trained)["revision"]

    before = revision()
    assert tvmnet(command) == 0
    after = revision()
    assert after != before
    for expected in (before, after, before):
        assert tvmnet("revert trained") == 0
        assert revision() == expected


def test_a_command_that_changes_nothing_leaves_the_earlier_state_in_place(spec, trained):
    before = weights(trained)
    assert tvmnet("train trained --data data.npz") == 0
    runtime.load(trained).save()
    assert tvmnet("build tiny.tvmnet -o trained") == 0
    assert tvmnet("revert trained") == 0
    assert same(weights(trained), before)


def test_revert_mends_a_damaged_artifact(trained):
    before = weights(trained)
    train_a_little(trained)
    for name in ("params.safetensors", "meta.json"):
        (trained / name).write_bytes(b"lost")
    assert tvmnet("revert trained") == 0
    assert same(runtime.load(trained).get_params(), before)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("revert build/tiny", "no earlier state"),
        ("revert absent", "absent does not exist"),
        ("revert trained", r".previous/params.safetensors is truncated or altered"),
        ("train tiny.tvmnet -o trained --reinit * --data typo.csv", "typo.csv"),
        ("train tiny.tvmnet -o trained --reinit * --data data.npz --set classes=2", "range"),
        ("train tiny.tvmnet -o trained --reinit * --data data.npz --valid typo.npz", "typo.npz"),
        ("train tiny.tvmnet -o trained --reinit * --data data.npz --patience 2", "validation"),
        ("train tiny.tvmnet -o trained --reinit * --data data.npz --epochs 0", "epochs"),
        ("train tiny.tvmnet -o trained --reinit * --data data.npz --threads 0", "threads"),
        ("train tiny.tvmnet -o trained --reinit * --data data.npz --set accumulate=9", "no update"),
    ],
)
def test_a_refused_command_changes_nothing(spec, trained, capsys, command, message):
    compiler.build(spec)
    kept = trained / ".previous" / "params.safetensors"
    kept.write_bytes(kept.read_bytes()[:-1] + b"\x07")
    before = contents(".")
    assert tvmnet(command) == 2
    assert message in capsys.readouterr().err
    assert contents(".") == before


def test_the_same_build_again_keeps_the_head_that_was_trained(spec, trained):
    def build(**options):
        settings = {"update": ["head.*"]}
        return compiler.build(spec, overrides=settings, params=trained, reinit="head.*", **options)

    first = weights(build())
    train_a_little("build/tiny")
    learned = weights("build/tiny")
    assert not same(learned, first)
    assert same(weights(build()), learned)
    assert same(weights(build(force=True)), first)


@pytest.mark.parametrize(
    "change",
    [
        "--set seed=2",
        "--set optimizer=sgd(lr=0.1)",
        "--set batch=4",
        "--lr 0.01",
        "--data other.npz",
    ],
)
def test_each_trial_of_a_sweep_starts_afresh(spec, change):
    command = "train tiny.tvmnet --reinit * --threads 1"
    changed = f"{command} {change}" + ("" if "--data" in change else " --data data.npz")
    assert tvmnet(f"{command} --data data.npz") == tvmnet(changed) == 0
    assert tvmnet(f"{changed} -o alone") == 0
    assert same(weights("build/tiny"), weights("alone"))


def test_a_comment_a_budget_or_more_epochs_are_the_same_trial(spec):
    command = "train tiny.tvmnet --reinit * --data data.npz"
    assert tvmnet(command) == 0
    spec.write_text(f"# a note\n{SPEC}")
    assert tvmnet(f"{command} --memory 1MiB --epochs 2") == 0
    assert len(read_learned("build/tiny").history) == 3


def test_data_that_has_moved_and_the_specs_own_rate_are_the_same_trial(spec):
    assert tvmnet("train tiny.tvmnet --reinit * --data data.npz") == 0
    os.rename("data.npz", "moved.npz")
    assert tvmnet("train tiny.tvmnet --reinit * --data moved.npz --lr 0.05") == 0
    assert len(read_learned("build/tiny").history) == 2


@pytest.mark.parametrize("overrides", [{}, {"batch": 4}])
def test_python_is_told_that_a_build_kept_weights(spec, trained, caplog, overrides):
    with caplog.at_level("WARNING", "compiler"):  # which Python prints unless told not to
        compiler.build(spec, trained, overrides=overrides)
    assert "trained weights" in caplog.text


def test_scales_travel_with_a_copy_of_the_weights(spec):
    model, (x, y) = runtime.load(compiler.build(spec)), samples()
    model.fit(1000 * x + 5000, y)
    Path("copy.safetensors").write_bytes((model.save() / "params.safetensors").read_bytes())
    other = runtime.load(compiler.build(spec, "other", params="copy.safetensors"))
    assert np.array_equal(other.predict(1000 * x + 5000), model.predict(1000 * x + 5000))


def test_a_run_whose_reader_has_gone_saves_and_can_be_finished(trained):
    command = "train trained --data data.npz --epochs 1000000"
    with process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as running:
        running.stdout.close()
    assert running.returncode == 141
    learned = read_learned(trained)
    assert len(learned.history) == 2
    assert learned.run["done"] > 8


@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_closed_stream_does_not_disturb_a_run(trained, descriptor):
    options = {"preexec_fn": lambda: os.close(descriptor), "stdout": subprocess.DEVNULL}
    with process("train trained --data data.npz --epochs 2", **options) as running:
        assert running.wait() == 0
    assert len(read_learned(trained).history) == 3


def test_the_process_that_trains_a_spec_never_loads_tvm(spec):
    with process(
        "train tiny.tvmnet --data data.npz --epochs 1000000", stderr=subprocess.PIPE
    ) as running:
        try:
            next(line for line in running.stderr if line.startswith("epoch"))
            assert "libtvm" not in Path(f"/proc/{running.pid}/maps").read_text()
        finally:
            running.kill()
    with process(
        "train tiny.tvmnet --data data.npz --memory 64", stderr=subprocess.PIPE
    ) as refused:
        assert "error: a training step cannot fit" in refused.stderr.read()
    assert refused.returncode == 2


@pytest.mark.parametrize("params", ["build/tiny", "build/tiny/params.safetensors"])
def test_weights_from_an_artifact_are_not_validated_on_what_they_were_trained_on(
    spec, capsys, params
):
    assert tvmnet("train tiny.tvmnet --data data.npz") == 0
    command = f"train tiny.tvmnet -o new --params {params} --data data.npz --valid-fraction 0.2"
    assert tvmnet(command) == 2
    assert "trained on all of these samples" in capsys.readouterr().err


def test_weights_from_an_artifacts_directory_keep_their_class_names(spec):
    model, (x, y) = runtime.load(compiler.build(spec)), samples()
    model.fit(x, np.take(["ash", "elm", "oak"], y))
    other = runtime.load(compiler.build(spec, "other", params=model.save()))
    assert other.description.classes == ("ash", "elm", "oak")
