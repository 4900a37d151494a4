"""Target c: the folder builds cleanly, matches the native build, and checks its input."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import compiler
import runtime
from benchmarks.cortex_m.firmware import TOOLS, emulate, link
from benchmarks.workload import Batch, draw_batch
from compiler.codegen.c.rendering import string_literal
from compiler.elaborate import read_network
from compiler.layers.base import Layer
from runtime.artifact import read_learned, read_meta
from runtime.data import Reading
from runtime.errors import UserError
from runtime.executors.base import TARGET
from tests.parity.harness import spec
from tests.parity.ragged import flat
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

pytestmark = needs("gcc")
SPECS_FOLDER = Path(__file__).parents[2] / "specs"

SPECS = {
    "images": """
        model images {
          input x: f32[2, 7, 6]
          normalize(mean=[1, -2], std=[2, 0.5])
          conv2d(6, 3, padding=1, groups=2); batch_norm; a: relu6
          conv2d(6, 3, padding=1, groups=6); b: sigmoid; mul <- a, b
          max_pool2d(3, stride=2); conv_transpose2d(4, 2, stride=2); group_norm(2); hardswish
          upsample(2); c: avg_pool2d(3); global_avg_pool; d: silu
          flatten <- c; e: leaky_relu(0.1); concat <- d, e
          dropout(0.2); dense(7); tanh; batch_norm; relu; dense(5); log_softmax
        }
        train {
          batch = 5; loss = nll; optimizer = sgd(lr=0.1, momentum=0.9); seed = 12345678901234
          schedule = step(every=2, factor=0.5)
        }""",
    # Its names are C's keywords, macros and types.
    "sequences": """
        model int {
          input float: i32[..9]
          input NULL: f32[..9, 2]
          word: embedding(11, 4) <- float; static: position_embedding
          residual { layer_norm; attention(2, causal=true) }
          arena: rms_norm; concat(axis=1) <- arena, NULL
          transpose([1, 0]); conv1d(5, 2); gelu; max_pool1d(2, stride=1); avg_pool1d(2)
          transpose([1, 0]); lstm(3); a: gru(2, bidirectional=true)
          b: last; mean(0) <- a; c: softmax; add <- b, c; reshape([2, 2]); dense(3)
        }
        train {
          batch = 4; loss = cross_entropy(ignore_index=7); optimizer = adam(lr=0.02, eps=1e-3)
          accumulate = 2; clip_norm = 0.5; schedule = cosine(steps=9, warmup=1)
        }""",
    "formulas": """
        model formulas {
          input x: f32[..9, 3]
          param mixing: f32[8, 4] = normal(0.4)
          h: dense(8); q: rotary(2); kv = einsum("tc,cd->td", h, mixing)
          a: attend(2, kv_heads=1, causal=true, window=3, dropout=0.1) <- q, kv, kv
          b = where(a > 0, exp(-a), sin(a) * cos(h)) + erf(a) * detach(h) + randn_like(a) / 10
          c = minimum(sqrt(softplus(b)), 1) - maximum(log(1 + abs(b)), 0.2) * rsqrt(1 + h ** 2)
          d = amax(c, 0) + logsumexp(c, 0) + sum(clamp(c, -0.5, 0.5), 0) / 9
          dense(2)
        }
        train { batch = 4; loss = huber; optimizer = sgd(lr=0.02, momentum=0.9); ema = 0.5 }""",
    "adapters": spec(
        "x: f32[..9, 3]",
        "dense(7); tanh; dense(4, bias=false, transposed=true)",
        batch=4,
        adapter="lora(2, alpha=5, dropout=0.2)",
        optimizer="sgd(lr=0.1, momentum=0.9)",
    ),
}


class Case:
    """A spec built natively and trained a little, then built again for target c."""

    def __init__(self, text, folder):
        self.network, self.rng = read_network(text), np.random.default_rng(0)
        (folder / "spec.tvmnet").write_text(text)
        self.native = compiler.build(folder / "spec.tvmnet", folder / "native")
        with runtime.load(self.native) as model:
            for _ in range(3):
                model.step(*self.draw(4, 9)[0])
            model.save()
        self.artifact = compiler.build(self.native, folder / "c", target="c")
        self.library = Library(self.artifact, build_library(self.artifact, folder / "model.so"))

    def draw(self, samples, length):
        """A batch, and the fields that give its lengths."""
        lengths = dict.fromkeys(self.network.least_lengths, length)
        fields = {f"length_{name.removesuffix('_length')}": length for name in lengths}
        return draw_batch(self.network, self.rng, samples, lengths), fields


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    built = {}

    def case(name):
        if name not in built:
            built[name] = Case(SPECS[name], tmp_path_factory.mktemp(name))
        built[name].library["init"]()
        built[name].rng = np.random.default_rng(1)
        return built[name]

    return case


def assert_close(actual, expected):
    """Sums are taken in another order than the native build's, and without fused multiply-adds."""
    if isinstance(expected, dict):
        for name, tensor in expected.items():
            np.testing.assert_allclose(
                actual[name].ravel(), tensor.ravel(), 1e-4, 1e-5, False, name
            )
    else:
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, equal_nan=False)


def test_the_specs_here_use_every_layer():
    used = {node.layer.name for text in SPECS.values() for node in read_network(text).nodes}
    assert Layer.kinds().keys() - used == {"log_mel"}  # which test_log_mel.py runs as C


@pytest.mark.parametrize("name", SPECS)
def test_a_native_run_goes_on_in_c(cases, name, tmp_path):
    case = cases(name)
    library = case.library
    with runtime.load(case.native) as model:
        # On two samples, a batch norm's gradient is little but rounding error.
        for samples, length in [(4, 9), (3, [6, 9, 4]), (3, 4), (4, [5, 7, 4, 7]), (4, 7)]:
            batch, fields = case.draw(samples, length)
            if name == "sequences":
                batch.target[0][0] = 7
            output = flat(model.predict(batch.inputs))
            assert_close(library.predict(batch, output.shape, **fields), output)
            assert_close(library.loss("evaluate", batch, **fields), model.evaluate(*batch)["loss"])
            assert_close(library.loss("step", batch, **fields), model.step(*batch))
        learned = read_learned(model.save(tmp_path / "later"))
    assert learned.optimizer
    assert_close(library.state(), {**learned.parameters, **learned.averages, **learned.optimizer})


@pytest.mark.parametrize("name", SPECS)
def test_the_example_trains_under_sanitizers_and_its_weights_come_back(cases, name, tmp_path):
    case = cases(name)
    batches = [case.draw(samples, 9)[0] for samples in (case.network.training.batch, 3)]
    data, weights = write_samples(tmp_path / "data", batches), tmp_path / "weights.safetensors"
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    example = build_example(case.artifact, tmp_path / "example", *sanitizers)
    # The leak checker needs ptrace, which containers often forbid, and there is no heap to check.
    options = {"env": {"ASAN_OPTIONS": "detect_leaks=0"}}
    losses = epoch_losses(run(example, data, "2", weights, **options))

    with runtime.load(case.native) as model:
        sizes = [len(batch.target) for batch in batches]
        epochs = [[model.step(*batch) for batch in batches] for _ in range(2)]
        assert_close(losses, np.average(epochs, axis=1, weights=sizes))
        back = compiler.build(case.artifact, tmp_path / "back", target="c", params=weights)
        assert_close(read_learned(back).parameters, model.get_params(averaged=True))
    assert (back / "c/weights.c").read_bytes() != (case.artifact / "c/weights.c").read_bytes()

    assert run(example, **options).count("loss") == 10
    (tmp_path / "short").write_bytes(data.read_bytes()[:-1])
    saved = weights.read_bytes()
    for arguments, message in [
        ((data, "1", weights), "will not replace"),
        ((tmp_path / "short", "1"), "cut short"),
        ((data, "one"), "whole number"),
    ]:
        done = subprocess.run([example, *arguments], capture_output=True, text=True, **options)
        assert (done.returncode, message in done.stderr) == (2, True)
    assert weights.read_bytes() == saved


def test_accumulated_batches_weigh_by_their_counted_targets(tmp_path):
    (tmp_path / "m.tvmnet").write_text("""
        model m { input x: f32[3]; dense(4) }
        train { batch = 8; accumulate = 3; loss = cross_entropy; optimizer = sgd(lr=0.5) }""")
    artifact = compiler.build(tmp_path / "m.tvmnet", tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    whole = {"batch": 11, "accumulate": 1}
    model = runtime.load(compiler.build(tmp_path / "m.tvmnet", tmp_path / "one", overrides=whole))
    x, y = np.random.default_rng(0).normal(size=(11, 3)), np.arange(11) % 4
    y[[2, 9, 10]] = -100
    for _ in range(2):
        for part in (slice(8), slice(8, 9), slice(9, 11)):
            library.loss("step", Batch({"x": x[part]}, y[part]))
        model.step(x, y)
        assert_close(library.state(), model.get_params())


def _with(array, value):
    changed = array.copy()
    changed.flat[-1] = value
    return changed


def test_bad_arguments_are_refused_and_change_nothing(cases):
    case = cases("sequences")
    library, (good, lengths) = case.library, case.draw(4, 9)
    before = library.state()

    def step(token=0, label=0, **fields):
        inputs = good.inputs | {"float": _with(good.inputs["float"], token)}
        library.loss("step", Batch(inputs, _with(good.target, label)), **lengths | fields)

    for status, calls in {
        "BAD_TOKEN": [lambda: step(token=11), lambda: step(token=-1)],
        "BAD_LABEL": [lambda: step(label=3), lambda: step(label=-100)],
        "BAD_SAMPLES": [lambda: step(samples=0), lambda: step(samples=5)],
        "BAD_LENGTH": [lambda n=n: step(**dict.fromkeys(lengths, n)) for n in (3, 10)],
        "NULL_POINTER": [lambda: step(target=None), lambda: step(input_NULL=None)],
        "BAD_NAME": [lambda: library.set("word", np.zeros(44))],
        "NOT_FINITE": [lambda: library.set("word.weight", _with(np.zeros(44), np.inf))],
        "WRITE_FAILED": [lambda: library.save(lambda _: True)],
        "BAD_COUNT": [
            lambda: library.set("word.weight", np.zeros(43)),
            lambda: library.predict(good, 4 * 2 * 3 - 1, **lengths),
        ],
    }.items():
        for call in calls:
            with pytest.raises(RefusedError, match=status):
                call()
    for library.lr.value in (-1, np.nan):
        with pytest.raises(RefusedError, match="BAD_RATE"):
            step()
    np.testing.assert_equal(library.state(), before)


def test_bad_ragged_arguments_are_refused_and_leave_no_lengths_behind(cases):
    case = cases("sequences")
    library, (good, lengths) = case.library, case.draw(3, [5, 9, 4])
    rectangle, fields = case.draw(4, 6)
    before, loss = library.state(), library.loss("evaluate", rectangle, **fields)
    tokens = _with(flat(good.inputs["float"]), 11)
    for status, batch, changed in [
        ("BAD_LENGTH", good, {key: [5, 9, 3] for key in lengths}),
        ("BAD_LENGTH", good, {key: [5, 10, 4] for key in lengths}),
        ("BAD_SAMPLES", good, {"samples": 5}),
        ("BAD_TOKEN", good._replace(inputs=good.inputs | {"float": tokens}), {"samples": 3}),
    ]:
        with pytest.raises(RefusedError, match=status):
            library.loss("step", batch, **lengths | changed)
    with pytest.raises(RefusedError, match="NULL_POINTER"):
        library.call("step_ragged", None, None, None)
    np.testing.assert_equal(library.state(), before)
    assert library.loss("evaluate", rectangle, **fields) == loss


def test_ragged_samples_are_scaled_and_weighed_by_their_own_lengths(tmp_path):
    body = "conv1d(4, 2); batch_norm; conv1d(2, 1)"
    text = spec("x: f32[3, ..8]", body, batch=3, accumulate=2, optimizer="sgd(lr=0.05)")
    network, rng = read_network(text), np.random.default_rng(0)

    def draw(lengths):
        inputs, y = draw_batch(network, rng, len(lengths), {"x_length": lengths})
        x = [one * np.float32([[100], [20], [500]]) + 300 for one in inputs["x"]]
        return Batch({"x": x}, [one * np.float32([[40], [900]]) - 70 for one in y])

    with runtime.load(compiler.build(text, tmp_path / "native")) as model:
        model.fit(*draw([8, 3, 5, 2, 7, 4]), epochs=1)
        artifact = compiler.build(model.save(), tmp_path / "c", target="c")
        assert Reading.of_learned(read_learned(artifact), read_meta(artifact)).scales.keys() == {
            "x",
            TARGET,
        }
        library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
        library["init"]()
        for lengths in [2, 8, 5], [3, 6]:
            batch = draw(lengths)
            output = flat(model.predict(batch.inputs))
            assert_close(library.predict(batch, output.size, length_x=lengths) / 900, output / 900)
            assert_close(library.loss("step", batch, length_x=lengths), model.step(*batch))
        assert_close(library.state(), model.get_params())
    with pytest.raises(RefusedError, match="BAD_COUNT"):
        library.predict(batch, output.size - 1, length_x=lengths)
    with pytest.raises(RefusedError, match="BAD_SAMPLES"):
        library.loss("step", draw([2]), length_x=[2])


def test_calls_before_init_are_refused(cases, tmp_path):
    case = cases("images")
    fresh = Library(case.artifact, shutil.copy(case.library.path, tmp_path))
    for call in (fresh.state, lambda: fresh.loss("step", case.draw(3, 0)[0])):
        with pytest.raises(RefusedError, match="NOT_INITIALISED"):
            call()


def test_fast_math_is_refused(cases):
    command = ["gcc", "-ffast-math", "-E", cases("images").artifact / "c/kernels.c"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "build without -ffast-math" in done.stderr


def test_batch_norm_refuses_to_train_on_one_value(cases):
    case = cases("images")
    with pytest.raises(RefusedError, match="BAD_SAMPLES"):
        case.library.loss("step", case.draw(1, 0)[0])


def test_parameters_are_set_and_saved_in_pytorchs_layout(cases):
    case, pieces = cases("images"), []
    batch = case.draw(3, 0)[0]
    with runtime.load(case.native) as model:
        weights = {name: tensor * 0.9 for name, tensor in model.get_params().items()}
        model.set_params(weights)
        for name, tensor in weights.items():
            case.library.set(name, tensor)
        assert_close(case.library.predict(batch, (3, 5)), model.predict(batch.inputs))
    case.library.save(pieces.append)
    np.testing.assert_equal(safetensors.numpy.load(b"".join(pieces)), weights)


def test_diverged_weights_are_not_saved(cases):
    case, pieces = cases("images"), []
    batch = case.draw(3, 0)[0]
    case.library.loss("step", batch._replace(inputs={"x": _with(batch.inputs["x"], np.nan)}))
    with pytest.raises(RefusedError, match="NOT_FINITE"):
        case.library.save(pieces.append)
    assert not pieces


@needs("nm")
def test_the_library_needs_no_allocator_and_exports_only_its_own_names(cases, tmp_path):
    sources = [
        cases("sequences").artifact / "c" / f"{n}.c" for n in ("model", "kernels", "weights")
    ]
    options = ["-std=c99", "-fno-stack-protector", "-fno-pic", "-nostdlib", "-r"]
    run("gcc", *options, *sources, "-o", tmp_path / "all.o")
    symbols = [line.split()[-2:] for line in run("nm", "-g", tmp_path / "all.o").splitlines()]
    libm = {
        name + suffix for name in ("sqrt", "log", "pow", "cos", "floor") for suffix in ("", "f")
    }
    needed = {name for kind, name in symbols if kind == "U"}
    assert needed <= libm | {"memcpy", "memset", "strcmp", "strlen"}
    assert all(name.startswith("tvmnet_int_") for kind, name in symbols if kind != "U")


def test_the_runtime_says_how_to_rebuild_and_that_keeps_everything(cases, tmp_path):
    case = cases("images")
    artifact = shutil.copytree(case.artifact, tmp_path / "artifact")
    with pytest.raises(UserError, match=f"python -m compiler {artifact} --target native"):
        runtime.load(artifact)
    compiler.build(artifact, artifact)
    assert not (artifact / "c/weights.c").exists()
    for name in ("params.safetensors", "state.safetensors"):
        assert (artifact / name).read_bytes() == (case.native / name).read_bytes()


@pytest.mark.parametrize("body", ["dense(3); softmax", "relu"])
def test_a_model_that_only_predicts(body, tmp_path):
    (tmp_path / "spec.tvmnet").write_text(f"model m {{ input x: f32[3]; {body} }}")
    artifact = compiler.build(tmp_path / "spec.tvmnet", tmp_path / "m", target="c")
    x = np.random.default_rng(0).standard_normal((40, 3), np.float32)
    x.tofile(tmp_path / "data")
    printed = run(build_example(artifact, tmp_path / "example"), tmp_path / "data")
    if weights := read_learned(artifact).parameters:
        weight, bias = (weights[one["name"]] for one in read_meta(artifact)["parameters"])
        x = np.exp(x @ weight.T + bias)
        x /= x.sum(1, keepdims=True)
    assert_close(np.loadtxt(printed.splitlines()), x.clip(0))


def test_any_text_stays_text_in_a_string_literal(tmp_path):
    text = 'a"; \\ ??/ */ \n é1 %s'
    program = f"#include <stdio.h>\nint main(void) {{ fputs({string_literal(text)}, stdout); }}\n"
    run("gcc", "-std=c99", "-xc", "-", "-o", tmp_path / "print", input=program)
    assert run(tmp_path / "print") == text


@needs(*TOOLS)
def test_a_cortex_m4_trains_in_256_kib(tmp_path):
    spec, settings = SPECS_FOLDER / "digits.tvmnet", {"batch": 4}
    artifact = compiler.build(spec, tmp_path / "c", target="c", overrides=settings)
    rows = np.loadtxt(SPECS_FOLDER / "digits.csv", np.float32, delimiter=",", skiprows=1)[:40]
    batches = [
        Batch({"image": part[:, :64].reshape(-1, 1, 8, 8)}, part[:, 64].astype(int))
        for part in np.split(rows, 10)
    ]
    write_samples(tmp_path / "data", batches)
    cortex = artifact / "c/cortex-m"
    sources, flags = (
        [cortex / "startup.c", *artifact.glob("c/*.c")],
        ["-O2", "--specs=rdimon.specs"],
    )
    image = link(sources, cortex / "board.ld", tmp_path / "digits.elf", "cortex-m4", flags)
    printed = emulate(image, "cortex-m4", ["-append", "data 2 weights.safetensors"])

    with runtime.load(compiler.build(spec, tmp_path / "native", overrides=settings)) as model:
        losses = [np.mean([model.step(*batch) for batch in batches]) for _ in range(2)]
        assert_close(epoch_losses(printed), losses)
        expected = model.predict(batches[0].inputs)
        model.set_params(safetensors.numpy.load_file(tmp_path / "weights.safetensors"))
        np.testing.assert_allclose(model.predict(batches[0].inputs), expected, atol=1e-3)
    ram = int(re.search(r"RAM: (\d+)", printed)[1])
    assert read_meta(artifact)["memory"]["total"] < ram <= 256 * 1024
