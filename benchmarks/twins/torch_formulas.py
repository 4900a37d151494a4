"""The PyTorch module for each operation of a formula.

Every value has a leading axis: the samples, or 1 if it is the same for all of them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.twins.axes import batched_axis
from compiler.layers.indexing import Index, Span
from compiler.layers.values import Dim, Numbers
from compiler.network import Node, Source
from compiler.sizes import Varying, evaluate

Lengths = Mapping[str, int]

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class Function(nn.Module):
    """A layer that PyTorch offers only as a function."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *sources: Any) -> Tensor:
        return self.function(*sources)


class Typed(Function):
    """Makes a value of the twin's own floating type, on its device."""

    one: Tensor

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.register_buffer("one", torch.ones(1), persistent=False)

    def forward(self, *sources: Any) -> Tensor:
        return self.function(*sources) * self.one


class Held(nn.Module):
    """A parameter or a constant."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.value = value if isinstance(value, nn.Parameter) else nn.Buffer(value)

    def forward(self) -> Tensor:
        return self.value[None]


class Noise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.randn_like(x) if self.training else torch.zeros_like(x)


def plain_numbers(node: Node) -> dict[int, float]:
    """The sources that a user would write as Python's numbers, by their place."""
    layers = {place: getattr(source, "layer", None) for place, source in enumerate(node.sources)}
    numbers = {
        place: layer.value
        for place, layer in layers.items()
        if isinstance(layer, Numbers) and not isinstance(layer.value, tuple)
    }
    if node.layer.name == "clamp":
        return numbers if numbers.keys() == {1, 2} else {}
    return numbers if node.layer.name in _ARITHMETIC | _COMPARISONS and len(numbers) == 1 else {}


def tensor_sources(node: Node) -> list[Source]:
    numbers = plain_numbers(node)
    return [source for place, source in enumerate(node.sources) if place not in numbers]


def takes_lengths(node: Node) -> bool:
    """Then they follow its sources."""
    if isinstance(node.layer, Index):
        spans = (one for one in node.layer.subscripts if isinstance(one, Span))
        return any(isinstance(bound, Varying) for span in spans for bound in span)
    return isinstance(node.layer, Dim)


def _at_rank(rank: int, x: Tensor) -> Tensor:
    return x if x.dim() >= rank else _at_rank(rank, x.unsqueeze(1))


def _broadcasting(function: Callable[..., Tensor], node: Node) -> Callable[..., Tensor]:
    rank, numbers = len(node.shape) + 1, plain_numbers(node)
    if node.sources[0].dtype == "int32" or node.sources[-1].dtype == "int32":
        numbers = {place: int(x) if x.is_integer() else x for place, x in numbers.items()}

    def apply(*tensors: Tensor) -> Tensor:
        operands: list[Any] = [_at_rank(rank, x) for x in tensors]
        for place, number in numbers.items():
            operands.insert(place, number)
        return function(*operands)

    return apply


def _pointwise(function: Callable[..., Tensor], node: Node, **_: Any) -> nn.Module:
    return Function(_broadcasting(function, node))


def _comparison(node: Node, symbol: str) -> nn.Module:
    return Typed(_broadcasting(_COMPARISONS[symbol], node))


def _reduction(
    function: Callable[..., Tensor],
    node: Node,
    axis: Sequence[int] | None = None,
    keepdim: bool = False,
) -> nn.Module:
    axes = [*map(batched_axis, range(len(node.sources[0].shape)) if axis is None else axis)]
    return Function(lambda x: function(x, axes, keepdim) if axes else x)


def _at(size: Any, lengths: Lengths) -> Any:
    return evaluate(size, lambda one: lengths[one.name]) if isinstance(size, Varying) else size


def _index(node: Node, subscripts: Sequence[Any]) -> nn.Module:
    def take(x: Tensor, lengths: Any = None) -> Tensor:
        own = [
            slice(*[_at(bound, lengths) for bound in one]) if isinstance(one, Span) else one
            for one in subscripts
        ]
        return x[(slice(None), *own)]

    return Function(take)


def _matmul(node: Node) -> nn.Module:
    first, second = node.sources
    if not second.is_batched and len(second.shape) <= 2:
        return Function(lambda a, b: a @ b.squeeze(0))
    rank = max(len(first.shape), len(second.shape), 2) + 1

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        product = _at_rank(rank, a) @ _at_rank(rank, b[..., None] if b.dim() == 2 else b)
        product = product.squeeze(-2) if a.dim() == 2 else product
        return product.squeeze(-1) if b.dim() == 2 else product

    return Function(multiply)


def _einsum(node: Node, equation: str) -> nn.Module:
    terms, arrow, result = equation.partition("->")
    if not arrow:
        result = "..." + "".join(sorted(a for a in terms if a.isalpha() and terms.count(a) == 1))
    samples = next(letter for letter in ascii_letters if letter not in equation)
    left, right = terms.split(",")
    batched = f"{samples}{left},{samples}{right}->{samples}{result}"
    return Function(lambda a, b: torch.einsum(batched, a, b))


def _concat(node: Node, axis: int = 0) -> nn.Module:
    def join(*parts: Tensor) -> Tensor:
        samples = max([len(part) for part in parts])
        return torch.cat([for_each(part, samples) for part in parts], batched_axis(axis))

    return Function(join)


def for_each(x: Tensor, samples: int) -> Tensor:
    return x if len(x) == samples else x.expand(samples, *x.shape[1:])


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **_ARITHMETIC,
    **{name: getattr(torch, name) for name in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf")},
    **{name: getattr(torch, name) for name in ("abs", "minimum", "maximum", "clamp", "detach")},
    "softplus": functional.softplus,
    "where": lambda condition, then, otherwise: torch.where(condition != 0, then, otherwise),
    "add": lambda *terms: reduce(torch.add, terms),
    "mul": lambda *factors: reduce(torch.mul, factors),
}

FORMULA_BUILDERS: dict[str, Callable[..., nn.Module]] = {
    **{name: partial(_pointwise, function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(_COMPARISONS, _comparison),
    **{
        name: partial(_reduction, getattr(torch, name))
        for name in ("sum", "mean", "amax", "logsumexp")
    },
    "index": _index,
    "@": _matmul,
    "einsum": _einsum,
    "concat": _concat,
    "randn_like": lambda node: Noise(),
    "param": lambda node, parameter: Held(nn.Parameter(torch.randn(node.shape))),
    "numbers": lambda node, value: Held(torch.tensor(value)),
    "dim": lambda node, size: Typed(partial(_at, size)),
}
