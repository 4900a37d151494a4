"""The vm and debug executors give the static one's results, and plain TVM runs the vm's library."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import compiler
import runtime
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from runtime.artifact import read_learned
from runtime.errors import NonFiniteError
from tests.parity.harness import assert_matches_pytorch, loaded, spec
from tests.parity.ragged import flat

ROOT = Path(__file__).parents[2]
# Large enough for two threads to share, with every kind of argument and state.
SPEC = """
model mixed {
  input tokens: i32[..12]
  table: embedding(11, 40); transpose([1, 0])
  conv: conv1d(70, 3); normalize(0.5, 2); norm: batch_norm; relu; dropout(0.2)
  transpose([1, 0]); head: dense(5)
}
train { batch = 8; loss = cross_entropy; optimizer = adam(lr=0.01); seed = 3 }
"""


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("executors")
    (folder / "spec.tvmnet").write_text(SPEC)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "")  # so no C compiler can be found
        return {
            executor: compiler.build(folder / "spec.tvmnet", folder / executor, executor=executor)
            for executor in ("static", "vm", "debug")
        }


def batches():
    network, rng = read_network(SPEC), np.random.default_rng(0)
    sizes = [(8, 12), (3, 5), (2, 3), (8, 9)]
    return [draw_batch(network, rng, samples, {"tokens_length": n}) for samples, n in sizes]


def results(artifact, threads):
    with loaded(artifact, threads) as model:
        calls = [
            (model.predict(x), model.evaluate(x, y), model.gradients(x, y), model.step(x, y))
            for x, y in batches()
        ]
        return calls, model.get_params()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_results_are_the_static_executors_bit_for_bit(artifacts, executor, threads):
    expected = results(artifacts["static"], threads)
    assert all(np.isfinite(tensor).all() for tensor in expected[1].values())
    np.testing.assert_equal(results(artifacts[executor], threads), expected)


def test_adapters_match_pytorch():
    body = "dense(7); tanh; dense(4, bias=false, transposed=true)"
    assert_matches_pytorch(spec("x: f32[..5, 3]", body, adapter="lora(2, alpha=5)"), executor="vm")


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


# tvm_ffi imports PyTorch wherever it can, which takes seconds.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def test_the_documented_program_runs_with_only_tvm(artifacts, tmp_path):
    page = (ROOT / "docs/executors.md").read_text()
    script = re.search(r"```python\n(import glob.*?)```", page, re.S)[1]
    (tmp_path / "build").mkdir()
    (tmp_path / "build/model").symlink_to(artifacts["vm"])
    inputs, y = batches()[0]
    np.savez(tmp_path / "batch.npz", x=inputs["tokens"].astype(np.int32), y=y.astype(np.int32))
    check = "\nassert not {'compiler', 'runtime'} & sys.modules.keys(); np.save('output', output)"
    printed = python(WITHOUT_TORCH + script + check, cwd=tmp_path)

    with runtime.load(artifacts["static"], threads=1) as model:
        np.testing.assert_equal(np.float32(printed.split()), [model.step(inputs, y) for _ in "123"])
        np.testing.assert_equal(np.load(tmp_path / "output.npy"), model.predict(inputs))


def test_the_executor_loads_no_compiler_and_survives_a_fork(artifacts):
    script = """
import os, numpy as np, runtime
model, x = runtime.load(sys.argv[1], threads=2), np.ones((8, 12), int)
before = model.predict(x)
assert "tvm" not in sys.modules and "libtvm_compiler" not in open("/proc/self/maps").read()
if os.fork() == 0:
    os._exit(not np.array_equal(model.predict(x), before))
assert os.wait()[1] == 0
"""
    python(WITHOUT_TORCH + script, artifacts["vm"], env=os.environ | {"PYTHONPATH": str(ROOT)})


@pytest.fixture
def machine(artifacts):
    (library,) = artifacts["vm"].glob("*.so")
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
    memory = vm["create"]()

    def call(name, *arguments):
        tensors = (tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments)
        return vm[name](memory, *tensors)

    for name, tensor in read_learned(artifacts["vm"]).parameters.items():
        call(f"set/{name}", tensor)
    return call


def test_plain_tvm_accumulates_gradients_and_reads_state(artifacts, machine):
    inputs, y = batches()[1]
    y[0, 0] = -100
    feeds = inputs["tokens"].astype(np.int32), y.astype(np.int32)
    with runtime.load(artifacts["static"], threads=1) as model:
        loss = model.evaluate(inputs, y)["loss"]
        assert machine("evaluate", *feeds).numpy() == pytest.approx(loss, rel=1e-6)
        machine("backward", *feeds, 0, 3, 1.0)
        for name, gradient in model.gradients(inputs, y).items():
            np.testing.assert_equal(machine(f"get/gradient/{name}").numpy(), gradient)
        machine("apply", 0.01, 0)
        model.step(inputs, y)
        for name in ("table.weight", "head.weight"):
            actual = machine(f"get/{name}").numpy()
            np.testing.assert_allclose(actual, model.get_params()[name], atol=1e-6)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.full((2, 4), 11), np.zeros((2, 2)), "input_tokens takes 0 to 10"),
        (np.zeros((2, 4)), np.full((2, 2), -1), "target takes 0 to 4"),
        (np.zeros((9, 4)), np.zeros((9, 2)), "batch must be 1 to 8"),
        (np.zeros((2, 13)), np.zeros((2, 11)), "tokens_length must be 3 to 12"),
        (np.zeros((2, 4)), np.zeros((2, 3)), "param=target"),
        (np.zeros((1, 3)), np.zeros((1, 1)), "batch norm needs more than 1 value"),
    ],
)
def test_plain_tvm_refuses_bad_arguments(machine, x, y, message):
    before = machine("get/head.weight").numpy()
    with pytest.raises((ValueError, RuntimeError), match=message):
        machine("step", x.astype(np.int32), y.astype(np.int32), 0.1, 0, 0, 0)
    np.testing.assert_equal(machine("get/head.weight").numpy(), before)


def test_plain_tvm_takes_samples_of_different_lengths_and_then_a_rectangle(artifacts, machine):
    lengths = np.int32([5, 12, 3])
    rng, sizes = np.random.default_rng(0), {"tokens_length": lengths.tolist()}
    inputs, y = draw_batch(read_network(SPEC), rng, 3, sizes)
    feeds = [flat(one).astype(np.int32) for one in (inputs["tokens"], y)]
    with runtime.load(artifacts["static"], threads=1) as model:
        assert machine("ragged/step", lengths, *feeds, 0.01, 0, 0, 3).numpy() == model.step(
            inputs, y
        )
        output = machine("ragged/predict", lengths, feeds[0]).numpy()
        np.testing.assert_equal(output, flat(model.predict(inputs)))
        rectangle = batches()[3].inputs["tokens"].astype(np.int32)
        np.testing.assert_equal(machine("predict", rectangle).numpy(), model.predict(rectangle))


@pytest.mark.parametrize(
    ("lengths", "x", "y", "message"),
    [
        ([4, 2], [0] * 6, [0] * 2, "tokens_length must be 3 to 12"),
        ([4, 13], [0] * 17, [0] * 13, "tokens_length must be 3 to 12"),
        ([3] * 9, [0] * 27, [0] * 9, "batch must be 1 to 8"),
        ([4, 3], [0] * 8, [0] * 3, "input_tokens must hold as many elements as the lengths"),
        ([4, 3], [0] * 7, [0] * 2, "target must hold as many elements as the lengths"),
        ([4, 3], [0] * 6 + [11], [0] * 3, "input_tokens takes 0 to 10"),
        ([3], [0] * 3, [0], "batch norm needs more than 1 value"),
    ],
)
def test_plain_tvm_refuses_bad_ragged_arguments(machine, lengths, x, y, message):
    with pytest.raises(ValueError, match=message):
        machine("ragged/step", *map(np.int32, (lengths, x, y)), 0.1, 0, 0, 0)


def test_plain_tvm_refuses_threads_that_have_no_memory(machine):
    with pytest.raises(ValueError, match="too small"):
        machine("run/predict", 2)


def test_the_debug_executor_reports_each_layers_time(artifacts, capsys):
    with runtime.load(artifacts["debug"]) as model:
        for batch in batches():
            model.step(*batch)
    report = capsys.readouterr().err
    assert re.match(r"step: [\d.]+ ms, mean of 4 calls\n", report)
    shares = dict(re.findall(r"^  (.+?) +[\d.]+ ms +([\d.]+)%$", report, re.M))
    assert {"layer table (embedding)", "layer conv (conv1d)", "layer head (dense)"} <= shares.keys()
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("name", "value", "layer"),
    # The convolution only overflows. Its infinities first cancel in the head.
    [("norm.running_var", -1, "norm"), ("conv.weight", 3e38, "head")],
)
def test_the_debug_executor_names_the_first_layer_that_yields_a_nan(artifacts, name, value, layer):
    with runtime.load(artifacts["debug"]) as model:
        model.set_params({name: np.full_like(model.get_params()[name], value)})
        with pytest.raises(NonFiniteError, match=f"first NaN came from .* layer {layer} "):
            model.predict(batches()[0].inputs)
