"""What formulas, parameters, sharing and outputs elaborate to."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.workload import sized
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.layers.parameters import Constant, Normal, Uniform
from compiler.package.metadata import describe
from compiler.package.tables import layer_table
from compiler.training.losses import Huber, Mse
from tests.frontend.test_elaborate import TRAIN, network

NEW_WORDS = (
    "param target output for reuse it attend rotary exp sum where einsum pi None contrastive"
)


def train(loss, *others):
    return f"train {{ batch = 4; loss = {loss}; optimizer = adamw(lr=0.1); {'; '.join(others)} }}"


@pytest.mark.parametrize("word", NEW_WORDS.split())
def test_no_new_word_is_reserved(word):
    labelled = network(f"{word}: dense(2); dense(3); relu <- {word}")
    assert labelled.output.shape == (2,)
    assert network(f"dense({word})", rest=f"let {word} = 5").output.shape == (5,)
    called = network(f"{word}; {word}(7) <- x", rest=f"block {word}(n = 1) {{ dense(n) }}")
    assert [node.shape for node in called.nodes] == [(1,), (7,)]


def test_a_label_or_constant_with_a_losses_name_leaves_the_loss_alone():
    def loss(*arguments, **options):
        return network(*arguments, **options).objective.value.layer.loss

    assert loss("mse: dense(2)", rest=train("mse")) == Mse()
    assert loss("delta: dense(2)", rest=f"let delta = 3\n{train('huber(delta)')}") == Huber(3)


def test_formulas_take_numbers_and_parameters_do_not():
    body = (
        "dense(4); param p: f32[4] = 0; y = it * p; dense(4); g: { param q: f32[] = 1; dense(1) }"
    )
    names = "0.weight 0.bias p 2.weight 2.bias g.q g.0.weight g.0.bias"
    assert list(network(body).parameters) == names.split()


def test_starting_values():
    body = (
        "param a: f32[] = -2; param b: f32[] = normal(0.5); param c: f32[] = uniform(1 / sqrt(4))"
    )
    found = network(f"{body}; y = x * a * b * c").parameters.values()
    assert [one.initial for one in found] == [Constant(-2), Normal(0.5), Uniform(0.5)]


@pytest.mark.parametrize(
    "text",
    ["-2 ** 2", "2 ** -1", "2 ** 3 ** 2", "1 + 2 * 3 < 8", "(1 > 2) + 7 // 2", "2 * -3 ** 2"],
)
def test_precedence_is_pythons(text):
    assert network(f"param p: f32[] = {text}; y = x * p").parameters["p"].initial.value == eval(
        text
    )


def test_a_constant_and_a_label_of_one_name():
    rest = "let hidden = 2"
    assert network(
        "hidden: dense(4); y = reshape(hidden, [hidden, -1])", rest=rest
    ).output.shape == (2, 2)
    with pytest.raises(SpecError, match="both a constant and a value"):
        network("hidden: dense(4); y = hidden * 2", rest=rest)


def test_reuse_sees_the_labels_that_the_first_use_saw():
    result = network("a: relu; g: { h: { add <- it, a }; a: tanh; again: reuse(h) }")
    assert [source.path for source in result.output.sources] == ["g.a", "a"]


def test_a_shared_parameter_is_listed_and_counted_once():
    result = network(
        'a: { dense(4); batch_norm }; b: reuse(a); reuse(b); dense(4, weight="a.0.weight")'
    )
    own = "0.weight 0.bias 1.weight 1.bias 1.running_mean 1.running_var"
    assert list(result.parameters) == [*(f"a.{name}" for name in own.split()), "3.bias"]
    assert "32 parameters" in layer_table(describe(result))


def test_only_what_gets_a_gradient_is_trained():
    body = "a: { dense(4); batch_norm }; b: dense(4) <- x; c: dense(4) <- x; y = detach(a)*(b>0)+c"
    result = network(body, rest=TRAIN)
    assert result.trained == {"c.weight", "c.bias"}
    assert result.parameters["a.1.running_mean"].is_updated


def test_the_last_group_wins_for_each_value():
    groups = 'for "*.bias", "*norm*" { lr = 1; weight_decay = 0 }', 'for "1.*" { lr = 2 }'
    result = network("dense(4); dense(4)", rest=train("mse", *groups))
    assert [one.group[:2] for one in result.parameters.values()] == [
        (None, None),
        (1, 0),
        (2, None),
        (2, 0),
    ]
    assert result.notes == ('warning: "*norm*" at <spec>:2:73 matches no parameter',)


def test_what_nothing_depends_on_gets_a_warning():
    body = (
        "target t: f32[]; param p: f32[] = 0; lost: { dense(2); relu }; kl = sum(x); dense(1) <- x"
    )
    notes = network(body, rest=train("kl + it")).notes
    assert [
        note.split(" at ")[0].removeprefix("warning: nothing depends on ") for note in notes
    ] == [
        "the target `t`",
        "`p` (param)",
        "`lost.1` (relu)",
    ]


def test_a_model_that_only_predicts_has_settings():
    for result in (
        network("dense(2)", rest="train { batch = 1; precision = bf16 }"),
        network("dense(2)", batch="1", precision="bf16"),
    ):
        assert (result.training, result.batch, result.precision) == (None, 1, "bf16")


def test_what_the_loss_asks_of_its_inputs():
    body = (
        "embedding(9, 3) <- ids; scores: dense(5); rebuilt: dense(4) <- x; output scores, rebuilt"
    )
    loss = "cross_entropy(scores[:-1], ids[1:]) + bce(rebuilt, x)"
    x, ids = describe(network(body, "x: f32[4]; input ids: i32[..6]", train(loss)))["inputs"]
    assert (x["is_probability"], x["is_raw"], ids["index_limit"]) == (True, True, 5)


BOUND = st.none() | st.integers(-7, 7)
SUBSCRIPT = st.integers(-6, 6) | st.none() | st.just(...)
SUBSCRIPT |= st.builds(slice, BOUND, BOUND, st.none() | st.integers(1, 4))


def written(subscript):
    if isinstance(subscript, slice):
        bounds = subscript.start, subscript.stop, subscript.step
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return "..." if subscript is ... else str(subscript)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(SUBSCRIPT, min_size=1, max_size=3))
def test_an_index_has_numpys_shape_at_every_length_that_it_accepts(subscripts):
    def numpys(length):
        try:
            return np.empty((length, 5))[*subscripts].shape
        except IndexError:
            return (0,)

    def ours(length):
        try:
            return network(f"y = x[{', '.join(map(written, subscripts))}]", f"x: f32[{length}, 5]")
        except SpecError:
            return None

    fixed = ours(6)
    assert (fixed.output.shape if fixed else None) == (None if 0 in numpys(6) else numpys(6))
    assume(varying := ours("..6"))
    for length in range(varying.least_lengths["x_length"], 7):
        assert sized(varying.output.shape, {"x_length": length}) == numpys(length)


@pytest.mark.parametrize(
    ("loss", "warning"),
    [
        ("w * mse(z, y)", "one mean over the batch"),
        ("(1 + l1(z, y)) / w", "one mean over the batch"),
        ("(1 - exp(-mse(z, y))) ** 2 * mse(z, y)", "one mean over the batch"),
        ('w * mse(z, y, reduction="none")', None),
        ("exp(s) * mse(z, y) + w * z", None),
        ("mse(normalize(z), y)", "changes no value"),
    ],
)
def test_a_loss_that_does_not_do_what_it_seems_to_gets_a_warning(loss, warning):
    notes = read_network(f"""
        model m {{ input w: f32[1]; target y: f32[1]; param s: f32[] = 0; z: dense(1) }}
        train {{ batch = 2; optimizer = sgd; loss = {loss} }}""").notes
    found = [note for note in notes if "nothing depends" not in note]
    assert [warning in note for note in found] == [True] * bool(warning)
