import subprocess
import sys
from math import prod
from pathlib import Path

import pytest

from compiler.elaborate import read_network
from compiler.sizes import Varying, evaluate
from compiler.training.losses import CrossEntropy
from compiler.training.optimizers import Sgd
from compiler.training.schedules import Cosine
from compiler.training.settings import Training

ROOT = Path(__file__).parents[2]
TRAIN = "train { batch = 4; loss = mse; optimizer = sgd }"


def network(body, inputs="x: f32[4]", rest="", **overrides):
    return read_network(f"model m {{ input {inputs}; {body} }}\n{rest}", overrides=overrides)


def paths(body, **options):
    return [node.path for node in network(body, **options).nodes]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("dense(4); a: relu; dense(4)", "0 a 2"),
        ("{ relu; checkpoint { relu } }; repeat 2 { relu }; repeat 0 { relu }", "0 1 2 3"),
        (
            "g: { relu; a: relu }; r: repeat 2 { relu }; c: checkpoint { relu }",
            "g.0 g.a r.0 r.1 c.0",
        ),
        ("e: repeat 0 { relu }; relu", "1"),
        ("residual { relu } shortcut { relu }; relu", "0 1 residual#1 2"),
        ("r: residual { relu }; relu", "r.0 r.residual#1 1"),
        ("unit; u: unit; repeat 1 { unit }", "0.fc 0.1 u.fc u.1 2.fc 2.1"),
    ],
)
def test_paths(body, expected):
    assert paths(body, rest="block unit { fc: dense(4); relu }") == expected.split()


def test_sources():
    result = network(
        "{ a: relu }; g: { a: tanh <- y; mul <- a, x }; skip <- a; add <- g, a",
        inputs="x: f32[4]; input y: f32[4]",
        rest="block skip { relu; add <- in, in }",
    )
    name = {value: value.name for value in result.inputs} | {n: n.path for n in result.nodes}
    assert {node.path: [name[source] for source in node.sources] for node in result.nodes} == {
        "a": ["x"],
        "g.a": ["y"],
        "g.1": ["g.a", "x"],
        "2.0": ["a"],
        "2.1": ["a", "a"],
        "3": ["g.1", "a"],
    }
    assert result.output is result.nodes[-1]


@pytest.mark.parametrize(
    ("expression", "value"),
    [("2 + 3 * 4", 14), ("20 - 4 - 3", 13), ("-7 // 2 + 9", 5), ("12 / 4", 3), ("dim(x, -1)", 4)],
)
def test_arithmetic(expression, value):
    assert network(f"dense({expression})").output.shape == (value,)


def test_block_arguments_shadow_constants_and_defaults_see_the_input():
    rest = "let n = 100\nblock b(n, m = n * dim(in, 0)) { dense(m) }"
    assert [node.shape for node in network("b(2); b(1, m=n)", rest=rest).nodes] == [(8,), (100,)]


@pytest.mark.parametrize(
    ("body", "runs"),
    [
        ("relu; checkpoint { relu; relu }", [(1, 3)]),
        ("checkpoint(segments=1) { relu; relu }", []),
        ("checkpoint(segments=3) { repeat 6 { relu } }", [(0, 2), (2, 4)]),
        ("checkpoint(3, last=true) { r: repeat 7 { relu } }", [(0, 2), (2, 4), (4, 7)]),
        ("checkpoint(2) { { relu; relu; relu }; relu }", [(0, 3)]),
        ("checkpoint([0, 1, 3]) { relu; repeat 3 { relu; tanh } }", [(0, 1), (1, 5)]),
        ("checkpoint(9) { relu; relu; relu }", [(0, 1), (1, 2)]),
        ("checkpoint { checkpoint { relu }; relu }", [(0, 2), (0, 1)]),
        ("checkpoint { checkpoint { relu } }; checkpoint(2) { repeat 0 { relu } }", [(0, 1)]),
    ],
)
def test_checkpoints(body, runs):
    assert [(run.start, run.stop) for run in network(body).checkpoints] == runs


def test_index_limit_is_the_smallest_table():
    result = network(
        "a: embedding(9, 2); flatten <- t; b: embedding(5, 2); add <- a, b",
        inputs="t: i32[3]; input unused: i32[3]",
    )
    assert [value.index_limit for value in result.inputs] == [5, None]
    assert result.nodes[0].sources[0] is result.inputs[0]


@pytest.mark.parametrize(
    ("body", "shape_at", "least"),
    [
        ("conv1d(2, 5); max_pool1d(2)", lambda t: (2, (t - 4) // 2), 6),
        ('conv1d(2, 4, padding="same"); upsample(3)', lambda t: (2, 3 * t), 1),
        ("flatten; reshape([2, -1])", lambda t: (2, 3 * t), 1),
        ("reshape([2, 3, dim(x, 1)]); mean(0)", lambda t: (3, t), 1),
        (
            "residual { repeat 2 { max_pool1d(2) } } shortcut { avg_pool1d(4) }",
            lambda t: (6, t // 4),
            4,
        ),
        ("concat(1) <- x, x; conv1d(1, 9)", lambda t: (1, 2 * t - 8), 5),
    ],
)
def test_varying_shapes(body, shape_at, least):
    result = network(body, inputs="x: f32[6, ..16]")
    assert result.least_lengths == {"x_length": least}
    for length in range(least, 17):
        shape = tuple(evaluate(size, lambda _, t=length: t) for size in result.output.shape)
        assert shape == shape_at(length)


@pytest.mark.parametrize(
    ("body", "lengths"),
    [
        ("concat(0) <- a, b, c", "abc"),
        ("concat(1) <- a, c", "aba"),
        ("s: mul <- b, c; add <- a, s", "aaa"),
        ("residual { relu <- b } <- c", "abb"),
    ],
)
def test_joins_tie_lengths(body, lengths):
    result = network(body, inputs="a: f32[..8, 2]; input b: f32[..8, 2]; input c: f32[..8, 2]")
    expected = [Varying.of(f"{name}_length", 8, is_per_sample=True) for name in lengths]
    assert [value.shape[0] for value in result.inputs] == expected
    assert set(result.least_lengths) == {f"{name}_length" for name in lengths}


def test_an_input_can_share_a_length():
    result = network("relu", inputs="a: f32[..8]; input b: f32[3, dim(a, 0)]")
    assert result.inputs[1].shape == (3, result.inputs[0].shape[0])


def test_trained_leaves_out_statistics_frozen_and_unused_parameters():
    body = "unused: dense(4); a: dense(4) <- x; n: batch_norm"
    assert network(body, rest=TRAIN).trained == {"a.weight", "a.bias", "n.weight", "n.bias"}
    assert network(body, rest=TRAIN, update='["*.bias"]').trained == {"a.bias", "n.bias"}
    assert "unused.weight" in network(body, rest=TRAIN).parameters
    assert network(body).trained == set()


def test_settings_and_their_overrides():
    assert network("dense(2)", rest=TRAIN).training == Training(batch=4, optimizer=Sgd())
    overrides = {
        "loss": "cross_entropy(0.1)",
        "optimizer": "sgd(lr=0.1, momentum=0.9)",
        "schedule": "cosine(1e3, warmup=10)",
        "memory": "28MiB",
        "precision": "bf16",
        "update": '"0.*"',
    }
    overridden = network("dense(2)", rest=TRAIN, **overrides)
    assert overridden.objective.value.layer.loss == CrossEntropy(label_smoothing=0.1)
    assert overridden.training == Training(
        batch=4,
        optimizer=Sgd(0.1, 0.9),
        schedule=Cosine(1000, 10),
        memory=28 * 2**20,
        precision="bf16",
        update=("0.*",),
    )


def test_an_overridden_constant_reaches_those_made_from_it():
    result = network("dense(b)", rest="let a = 1; let b = 2 * a", a="3 + 1")
    assert result.output.shape == (8,)


@pytest.mark.parametrize(("setting", "batch"), [("2 * batch", 10), ("32", 5)])
def test_overriding_a_name_that_is_both_constant_and_setting(setting, batch):
    rest = f"let batch = 8; train {{ batch = {setting}; loss = mse; optimizer = sgd }}"
    result = network("dense(batch)", rest=rest, batch="5")
    assert (result.output.shape, result.training.batch) == ((5,), batch)


def test_a_setting_can_be_overridden_apart_from_its_constant():
    rest = "let batch = 8; train { batch = 32; loss = mse; optimizer = sgd }"
    result = network("dense(batch)", rest=rest, **{"train.batch": "2", "batch": "5"})
    assert (result.output.shape, result.training.batch) == ((5,), 2)


def test_resnet18_has_the_published_names_and_size():
    parameters = read_network((ROOT / "specs/resnet18.tvmnet").read_text()).parameters
    learned = [parameter.shape for parameter in parameters.values() if not parameter.is_statistic]
    assert sum(map(prod, learned)) == 11_689_512
    assert parameters["layer2.0.downsample.1.running_var"].shape == (128,)


def test_checking_a_spec_loads_no_heavy_library():
    script = (
        "import sys; from compiler.elaborate import read_network;"
        "read_network(open('specs/gpt.tvmnet').read());"
        "print(*{'numpy', 'tvm', 'tvm_ffi'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b""
