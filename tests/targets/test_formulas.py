"""A spec that uses the whole language gives the static executor's results wherever it runs."""

import ctypes
import re
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tvm

import compiler
import runtime
from benchmarks.workload import Batch
from runtime.artifact import read_learned, read_meta
from runtime.errors import UserError
from tests.gpu.opencl import emulated_gpu
from tests.targets.c_program import (
    STRICT,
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

# Some of its labels are C's keywords. Nothing reads `spare` or `unused`, and only a target has
# the length of `marks`.
SPEC = """
model heads {
  input tokens: i32[..6]
  input spare: f32[2]
  target label: i32[]
  target marks: f32[..3]
  param w: f32[5, 100] = normal(0.3)
  param unused: f32[3] = 1
  param gain: f32[] = 0.9

  table: embedding(7, 5) <- tokens
  pooled = mean(table * sin(table), 0) * gain
  hidden = softplus(pooled @ w) ** 1.5 - log(1 + abs(pooled @ w))
  narrow: dense(5)
  int: dense(7, weight="table.weight")
  default = where(narrow > 0, exp(-narrow), erf(narrow))[:2]

  output int, default
}
train {
  batch = 4
  loss = cross_entropy(int, label, weight="balanced") + 0.3 * (default[0] - mean(marks)) ** 2
  optimizer = sgd(lr=0.1, momentum=0.9)
  schedule = cosine(warmup=0.2, min_lr=0.05)
  ema = 0.8
}
"""
SHAPES = [(4, 6, 3), (3, 2, 1), (1, 5, 2)]  # samples, tokens and marks


def draw(samples, tokens, marks):
    rng = np.random.default_rng(samples)
    return Batch(
        {
            "tokens": rng.integers(7, size=(samples, tokens), dtype=np.int32),
            "spare": rng.random((samples, 2), np.float32),
        },
        {
            "label": rng.integers(7, size=samples, dtype=np.int32),
            "marks": rng.random((samples, marks), np.float32),
        },
    )


def lengths(batch):
    tokens, marks = batch.inputs["tokens"], batch.target["marks"]
    return {"length_tokens": tokens.shape[1], "length_marks": marks.shape[1]}


def fitted(folder, text=SPEC, **overrides):
    """A run has given it averages, class weights and a run's length. More steps still learn."""
    artifact = compiler.build(text, folder / "static", overrides=overrides)
    with runtime.load(artifact) as model:
        model.fit(*draw(24, 6, 3), epochs=2)
        model.save()
    return artifact


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("formulas"))


@pytest.fixture(scope="module")
def in_c(trained):
    artifact = compiler.build(trained, trained.with_name("c"), target="c")
    return artifact, Library(artifact, build_library(artifact, trained.with_name("model.so")))


def results(artifact):
    found = {}
    with runtime.load(artifact, threads=1) as model:
        for number, (x, y) in enumerate(draw(*shape) for shape in SHAPES):
            tensors = model.predict(x) | {f"d {n}": g for n, g in model.gradients(x, y).items()}
            tensors["losses"] = np.array([model.evaluate(x, y)["loss"], model.step(x, y)])
            found |= {f"{name} {number}": tensor for name, tensor in tensors.items()}
        return found | state_of(model, artifact.with_name(f"{artifact.name}-later"))


def state_of(model, folder):
    learned = read_learned(model.save(folder, force=True))
    return {**learned.parameters, **learned.averages, **learned.optimizer}


def test_the_spec_has_what_it_is_meant_to_test(trained):
    meta, learned = read_meta(trained), read_learned(trained)
    assert meta["program"]["tensors"]["w"]["transposed"]
    assert meta["program"]["tensors"]["w"]["shape"][0] > 1
    assert not np.array_equal(learned.averages["average/w"], learned.parameters["w"])
    assert not np.array_equal(results(trained)["w"], learned.parameters["w"])


@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_other_executors_give_the_same_bits(trained, executor):
    other = compiler.build(trained, trained.with_name(executor), executor=executor)
    np.testing.assert_equal(results(other), results(trained))


def test_an_emulated_gpu(trained):
    with emulated_gpu():
        on_gpu = results(compiler.build(trained, trained.with_name("cuda"), target="cuda"))
    assert_close(on_gpu, results(trained))


def test_plain_tvm(trained, tmp_path):
    (library,) = compiler.build(trained, tmp_path / "vm", executor="vm").glob("*.so")
    vm = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
    memory, learned = vm["create"](), read_learned(trained)

    def call(name, *arguments):
        tensors = (tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments)
        return vm[name](memory, *tensors)

    x, y = draw(*SHAPES[1])
    step = "step", *x.values(), *y.values(), 0.1, learned.counters.updates, 0, 0
    for name, tensor in safetensors.numpy.load_file(trained / "params.safetensors").items():
        call(f"set/{name}", tensor)
    with runtime.load(trained, threads=1) as model:
        outputs = [output.numpy() for output in call("predict", *x.values())]
        np.testing.assert_equal(outputs, list(model.predict(x).values()))

        given = {
            read_meta(trained)["training"]["terms"][0]["class_weights"]: np.array(
                learned.data["class_weights"]["label"], np.float32
            ),
            "given/run_length": np.array(learned.counters.run_length, np.float32),
        }
        for name, tensor in given.items():
            with pytest.raises(ValueError, match=f"call set/{name} first"):
                call(*step)
            call(f"set/{name}", tensor)
        for name, tensor in {**learned.parameters, **learned.averages, **learned.optimizer}.items():
            call(f"set/{name}", tensor)
        assert call(*step).numpy() == model.step(x, y)
        for name, tensor in state_of(model, tmp_path / "later").items():
            np.testing.assert_equal(call(f"get/{name}").numpy(), tensor, name)
    with pytest.raises(ValueError, match="target_label takes 0 to 6"):
        call("evaluate", *x.values(), y["label"] + 7, y["marks"])


def assert_c_goes_on(library, artifact, folder):
    library["init"]()
    with runtime.load(artifact) as model:
        for batch in (draw(*shape) for shape in SHAPES * 2):
            outputs, fields = model.predict(batch.inputs), lengths(batch)
            shapes = {name: output.shape for name, output in outputs.items()}
            alone = Batch(batch.inputs, None)
            tokens = fields["length_tokens"]
            assert_close(library.predict_several(alone, shapes, length_tokens=tokens), outputs)
            assert_close(library.loss("evaluate", batch, **fields), model.evaluate(*batch)["loss"])
            assert_close(library.loss("step", batch, **fields), model.step(*batch))
        assert_close(library.state(), state_of(model, folder / "later"))


@needs("gcc")
def test_c(trained, in_c, tmp_path):
    assert_c_goes_on(in_c[1], trained, tmp_path)


@needs("gcc")
@pytest.mark.parametrize(
    "loss",
    [
        'cross_entropy(int, label, weight="balanced")',
        "cross_entropy(int, label, weight=[1, 2, 3, 4, 5, 6, 7], ignore_index=4)",
        "cross_entropy(int, label) + mean(marks * default[1])",
    ],
)
def test_c_weighs_accumulated_batches_as_the_runtime_does(loss, tmp_path):
    native = fitted(tmp_path, re.sub("loss = .*", f"loss = {loss}", SPEC), accumulate=2)
    artifact = compiler.build(native, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    assert_c_goes_on(library, native, tmp_path)


@needs("gcc")
def test_c_checks_each_output_and_target(in_c):
    library, batch = in_c[1], draw(*SHAPES[0])
    library["init"]()
    fields, before = lengths(batch), library.state()
    assert library.predict_several(batch, {"int": None, "default": (4, 2)}, **fields)
    with pytest.raises(RefusedError, match="BAD_COUNT"):
        library.predict_several(batch, {"int": (4, 7), "default": (7,)}, **fields)
    for status, (target, wrong) in {
        "BAD_LABEL": ({"label": np.full(4, 7)}, {}),
        "BAD_LENGTH": ({}, {"length_marks": 4}),
        "NULL_POINTER": ({}, {"target_marks": None}),
    }.items():
        with pytest.raises(RefusedError, match=status):
            library.loss("step", Batch(batch.inputs, batch.target | target), **fields | wrong)
    np.testing.assert_equal(library.state(), before)


@needs("gcc")
def test_c_says_what_an_untrained_artifact_lacks(tmp_path):
    artifact = compiler.build(SPEC, tmp_path / "c", target="c")
    library, batch = Library(artifact, build_library(artifact, tmp_path / "m.so")), draw(*SHAPES[0])
    library["init"]()
    state = library.state()
    np.testing.assert_equal(state["average/w"], state["w"])
    with pytest.raises(RefusedError, match="NO_CLASS_WEIGHTS"):
        library.loss("step", batch, **lengths(batch))
    library.set(read_meta(artifact)["training"]["terms"][0]["class_weights"], np.ones(7))
    with pytest.raises(RefusedError, match="NO_RUN_LENGTH"):
        library.loss("step", batch, **lengths(batch))
    library.call("set_run_length", ctypes.c_uint32(10))
    assert np.isfinite(library.loss("step", batch, **lengths(batch)))
    library.set("w", np.ones(500))
    assert (library.state()["average/w"] == 1).all()


@needs("gcc")
def test_the_c_examples_averages_come_back(in_c, tmp_path):
    (artifact, library), batch = in_c, draw(*SHAPES[0])
    data, weights = write_samples(tmp_path / "data", [batch]), tmp_path / "weights.safetensors"
    checked = ["-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    losses = epoch_losses(
        run(build_example(artifact, tmp_path / "e", *checked), data, "3", weights)
    )

    library["init"]()
    library.call("set_run_length", ctypes.c_uint32(read_learned(artifact).counters.updates + 3))
    assert_close(losses, [library.loss("step", batch, **lengths(batch)) for _ in range(3)])
    back = compiler.build(artifact, tmp_path / "back", target="native", params=weights)
    with runtime.load(back) as model:
        expected = library.predict_several(
            batch, {"int": (4, 7), "default": (4, 2)}, **lengths(batch)
        )
        assert_close(model.predict(batch.inputs), expected)


@pytest.mark.parametrize("where", ["static", "vm", "cuda", pytest.param("c", marks=needs("gcc"))])
def test_outputs_may_be_an_input_and_one_another(where, tmp_path):
    text = "model m { input x: f32[3]; twice = x * 2; same = twice; output x, twice, same }"
    x = np.random.default_rng(0).random((5, 3), np.float32)
    expected = {"x": x, "twice": x * 2, "same": x * 2}
    if where == "c":
        example = build_example(compiler.build(text, tmp_path / "m", target="c"), tmp_path / "e")
        x.tofile(tmp_path / "data")
        printed = np.loadtxt(run(example, tmp_path / "data").splitlines(), np.float32)
        np.testing.assert_equal(printed, np.hstack(list(expected.values())))
        return
    with emulated_gpu() if where == "cuda" else nullcontext():
        options = {"target" if where == "cuda" else "executor": where}
        with runtime.load(compiler.build(text, tmp_path / "m", **options)) as model:
            np.testing.assert_equal(model.predict({"x": x}), expected)


@needs("gcc")
def test_the_documented_c_for_several_outputs_compiles(tmp_path):
    text = """
        model heads {
          input x: f32[3]; target label: i32[]; target width: f32[1]
          kind: dense(4); size: dense(1) <- x; output kind, size
        }
        train { loss = cross_entropy(kind, label) + mse(size, width); batch = 4; optimizer = sgd }
    """
    artifact = compiler.build(text, tmp_path / "c", target="c")
    page = (Path(__file__).parents[2] / "docs/c-api.md").read_text()
    lines = re.search(r"```c\n(tvmnet_heads.*?)```", page, re.S)[1]
    signature = "void use(const float *x, const int32_t *labels, const float *widths)"
    program = f'#include "model.h"\n{signature} {{\n{lines}}}\n'
    run("gcc", *STRICT, "-fsyntax-only", "-I", artifact / "c", "-xc", "-", input=program)


@needs("gcc")
@pytest.mark.parametrize("loss", ["bce(decoded, x) + mean(mu ** 2)", "contrastive(mu, z)"])
def test_c_trains_on_a_loss_that_has_no_target(loss, tmp_path):
    text = f"""
        model m {{ input x: f32[6]; mu: dense(3); z = mu + randn_like(mu); decoded: dense(6) }}
        train {{ batch = 4; accumulate = 2; loss = {loss}; optimizer = sgd }}
    """
    artifact = compiler.build(text, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    x = np.random.default_rng(0).random((4, 6), np.float32)
    with runtime.load(compiler.build(text, tmp_path / "native")) as model:
        for part in (x, x[:3], x[1:], x[2:]):
            assert_close(library.loss("step", Batch({"x": part}, None)), model.step(part, None))
        assert_close(library.state(), model.get_params())
    # Only the loss needs probabilities.
    library.predict(Batch({"x": x + 1}, None), (4, 6))
    if loss.startswith("bce"):
        with pytest.raises(RefusedError, match="BAD_LABEL"):
            library.loss("evaluate", Batch({"x": x + 1}, None))


@needs("nvcc")
def test_it_builds_for_a_gpu_and_for_arm(tmp_path):
    for target in ("cuda-sm90", "aarch64"):
        assert read_meta(compiler.build(SPEC, tmp_path / target, target=target))["averages"]


COLUMNS = """
model columns {
  input ids: i32[2, 5]
  small = ids[:, 0]
  large = transpose(ids, [1, 0])[1:][::2]
  a: embedding(3, 2) <- small
  b: embedding(50, 2) <- large
  total = a + b + (ids[0, 2] == 1000)
}
"""


def test_each_column_of_indices_has_its_own_limit(tmp_path):
    good = np.array([[[2, 49, 1000, 49, 7]] * 2], np.int32)
    source = compiler.build(COLUMNS, tmp_path / "c", target="c")
    library = Library(source, build_library(source, tmp_path / "model.so"))
    library["init"]()
    with runtime.load(compiler.build(COLUMNS, tmp_path / "native")) as model:
        expected = model.predict(good)
        assert_close(library.predict(Batch({"ids": good}, None), expected.shape), expected)
        for column, limit in (0, 3), (1, 50), (3, 50):
            bad = good.copy()
            bad[0, 1, column] = limit
            with pytest.raises(UserError, match=f"takes 0 to {limit - 1} in column {column}"):
                model.predict(bad)
            with pytest.raises(RefusedError, match="BAD_TOKEN"):
                library.predict(Batch({"ids": bad}, None), expected.shape)
