"""Formulas at kinks, ties, infinities and NaN, and over the whole range of float32.

PyTorch evaluates the same text, so nothing here relies on our parser or on the twin.
"""

from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from math import inf, nan

import numpy as np
import pytest
import torch
from torch.nn import functional

from compiler import targets
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from tests.parity.harness import built, loaded, spec
from tests.parity.reference import ULP

PYTORCH = vars(torch) | {
    "softplus": functional.softplus,
    "where": lambda condition, *arms: torch.where(condition != 0, *arms),
}
NUMBERS = [-inf, -3, -1, -0.5, 0, 0.5, 1, 2, 2.5, inf, nan]
A, B = np.float32([*product(NUMBERS, NUMBERS)]).T.reshape(2, len(NUMBERS), -1)
# fmt: off
FORMULAS = [
    "a + b", "a - b", "a * b", "a / b", "a ** b", "2 ** a", "0 ** a", "a ** 0", "a ** 1", "a ** 2",
    "a ** 3", "a ** -1", "a ** -2", "a ** 0.5", "a ** -0.5", "a ** 1.5", "a ** 17",
    "-a ** 2 + 2 ** -b * 3 / 2 - 1", "2 ** 2 ** a",
    "(a < b) * 1", "(a <= b) * 1", "(a > b) * 1", "(a >= b) * 1", "(a == b) * 1", "(a != b) * 1",
    "abs(a)", "exp(a)", "log(a)", "sqrt(a)", "rsqrt(a)", "sin(a)", "cos(a)", "erf(a)",
    "softplus(a)", "minimum(a, b)", "maximum(a, b)", "maximum(a, a)", "clamp(a, -1, 2)",
    "clamp(a, 2, -1)", "clamp(a, b, b + 1)", "clamp(a, b, 1 - b)", "clamp(a, b, b)",
    "where(a > 0, a, b)", "where(a, b, 2)", "where(a > 0, log(a), b)", "detach(a) * b",
    *(f"{name}(a, {axis})" for name in ("amax", "logsumexp") for axis in (0, 1)),
    "amax(clamp(a[:-1], -1, 1))", "amax(minimum(a, b)[:-1, :-1], 1)",
    "logsumexp(minimum(a, b)[:-1, :-1], 1)", "logsumexp(maximum(a, b)[:-1, :-1], 0)",
]
# fmt: on
# Where the value is not finite, and PyTorch's gradient is an accident of how it is computed.
NO_GRADIENT_AT = {"a ** -0.5": -inf, "a ** 1.5": -inf} | {
    formula: inf for formula in FORMULAS if formula.startswith("logsumexp")
}
TINY = np.finfo(np.float32).tiny  # what is smaller is flushed to 0


@contextmanager
def running(text, lanes):
    with pytest.MonkeyPatch.context() as patch:
        native = targets.resolve("native")
        shaped = replace(native, name="shaped", lanes=lanes or native.lanes)
        patch.setitem(targets.TARGETS, "shaped", shaped)
        with built(text, target="shaped") as artifact, loaded(artifact) as model:
            yield model


@pytest.fixture(scope="module", params=[None, 1], ids=["vectors", "scalars"])
def edge_results(request):
    """Each formula's value, and the gradients of its sum."""
    declarations = "; ".join(f"param {name}: f32{[*A.shape]} = 0" for name in "ab")
    body = "; ".join(f"f{n}: {{ {declarations}; y = {text} }}" for n, text in enumerate(FORMULAS))
    labels = [f"f{number}" for number in range(len(FORMULAS))]
    loss = " + ".join(f"sum({label})" for label in labels)
    text = spec("x: f32[1]", f"{body}; output {', '.join(labels)}", loss=loss, batch=1)
    with running(text, request.param) as model:
        model.set_params({f"{f}.{name}": x for f in labels for name, x in (("a", A), ("b", B))})
        x = np.zeros((1, 1), np.float32)
        values, gradients = model.predict(x), model.gradients(x)
    return {
        formula: (
            values[label][0],
            *(gradients.get(f"{label}.{name}", np.zeros_like(A)) for name in "ab"),
        )
        for formula, label in zip(FORMULAS, labels, strict=True)
    }


@pytest.mark.parametrize("formula", FORMULAS)
def test_edge_values(formula, edge_results):
    a, b = (torch.tensor(x, requires_grad=True) for x in (A, B))
    value = eval(formula, PYTORCH | {"a": a, "b": b})
    total = value.sum() + (0 * a[1, 1])
    expected = value, *torch.autograd.grad(total, (a, b), materialize_grads=True)
    for what, ours, theirs in zip(
        ("value", "d/da", "d/db"), edge_results[formula], expected, strict=True
    ):
        theirs = theirs.detach().numpy()
        is_wrong = ~np.isclose(ours, theirs, rtol=8 * ULP, atol=TINY, equal_nan=True)
        if what != "value" and formula in NO_GRADIENT_AT:
            is_wrong &= (NO_GRADIENT_AT[formula] != A) & (NO_GRADIENT_AT[formula] != B)
        columns = (A, B, ours, theirs) if ours.shape == A.shape else (ours, theirs)
        assert not is_wrong.any(), f"{what}\n{np.stack([x[is_wrong] for x in columns], 1)}"


# The greatest relative error, in units of 2^-23.
ACCURACY = {"exp": 2, "log": 3, "rsqrt": 2, "erf": 5, "softplus": 3, "sin": 3, "cos": 3, "tanh": 2}
LARGEST_ANGLE = 1e9


@pytest.fixture(scope="module", params=[None, 1], ids=["vectors", "scalars"])
def swept(request):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    ends = [88.72, 88.73, -87.33, 3.4e38, -3.4e38, TINY]
    near_one, turns = 1 + rng.normal(0, 1e-3, 1000), np.arange(-1000, 1000) * np.pi / 2
    x = np.concatenate(
        [
            anywhere[abs(anywhere) >= TINY],
            ends,
            near_one,
            turns,
            rng.normal(0, 1, 50_000),
            rng.uniform(-110, 110, 50_000),
        ],
        dtype=np.float32,
    )
    body = "; ".join(f"of_{name} = {name}(x)" for name in ACCURACY)
    outputs = ", ".join(f"of_{name}" for name in ACCURACY)
    with running(
        f"model m {{ input x: f32[{x.size}]; {body}; output {outputs} }}\ntrain {{ batch = 1 }}",
        request.param,
    ) as model:
        return x, model.predict(x[None])


@pytest.mark.parametrize("name", ACCURACY)
def test_accuracy_over_the_whole_range(name, swept):
    x, results = swept
    ours, exact = results[f"of_{name}"][0], PYTORCH[name](torch.tensor(x).double())
    is_finite = exact.float().isfinite().numpy()
    np.testing.assert_array_equal(ours[~is_finite], exact.float()[~is_finite])
    x, ours, exact = x[is_finite], ours[is_finite], exact.numpy()[is_finite]
    allowed = ACCURACY[name] * ULP * abs(exact) + 4 * TINY  # where a step on the way is flushed
    if name in ("sin", "cos"):  # whole turns are taken off in float64
        allowed += np.where(abs(x) <= LARGEST_ANGLE, 2.0**-51 * abs(x), 2)
    excess = np.nan_to_num(abs(ours - exact) / allowed, nan=inf)
    worst = excess.argmax()
    assert excess[worst] <= 1, f"{name}({x[worst]}) is {ours[worst]}, not {exact[worst]}"


def test_a_diagonal_does_not_broadcast():
    with pytest.raises(SpecError, match="`i` comes twice in one operand"):
        read_network('model m { input x: f32[3, 1]; y = einsum("ii,ij->j", x, x) }')


def test_saturated_tanh_is_rounded_as_well_as_it_can_be(swept):
    """Its derivative is 1 - y * y, which has few digits to spare there."""
    x, results = swept
    is_saturated = (abs(x) > 3) & (abs(x) < 12)
    error = results["of_tanh"][0][is_saturated] - np.tanh(x[is_saturated].astype(np.float64))
    assert is_saturated.sum() > 500
    assert abs(error).max() <= 0.26 * ULP
