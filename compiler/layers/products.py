"""Products of two values: `@` and `einsum`."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

from compiler.layers.arguments import Refusal, Value, expected, show, text
from compiler.layers.base import Layer, common_size, listed
from compiler.layers.contracting import Labelled, contract
from compiler.layers.site import Arranged, Site
from compiler.sizes import Shape, Size

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
_EQUATION = re.compile(rf"({_TERM}),({_TERM})(?:->({_TERM}))?")
_MOST_LETTERS = 40


class Equation(NamedTuple):
    """A label for each axis of a sample. Those of `...` are digits, counted from its end."""

    left: str
    right: str
    result: str


class Product(Layer):
    arity = 2
    is_shareable = True

    @abstractmethod
    def equation_for(self, left: Shape, right: Shape) -> Equation: ...

    def _failure(self, *sources: Shape) -> str:
        return f"`{self.name}` cannot multiply {listed(sources)}"

    def infer(self, *sources: Shape) -> Shape:
        left, right, result = self.equation_for(*sources)
        for labels, shape in zip((left, right), sources, strict=True):
            for label, size in zip(labels, shape, strict=True):
                rule = f"`{label}` comes twice in one operand, so those axes must have one size"
                common_size([shape[labels.index(label)], size], self._failure(*sources), rule)
        sizes: dict[str, list[Size]] = {}
        for label, size in zip(left + right, sources[0] + sources[1], strict=True):
            sizes.setdefault(label, []).append(size)
        common = {}
        for label, own in sizes.items():
            axes = f"the axes of `{label}`" if label.isalpha() else "the leading axes"
            stretched = [size for size in own if size != 1] or [1]
            common[label] = common_size(
                stretched, self._failure(*sources), f"{axes} must have one size, or size 1"
            )
        return tuple(common[label] for label in result)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        *operands, result = self.equation_for(*(source.shape for source in sources))
        left, right = map(Labelled.of, sources, operands)
        return contract(site, left, right, result).arranged(result, site.node.shape)


@dataclass(frozen=True)
class MatMul(Product):
    def __post_init__(self) -> None:
        object.__setattr__(self, "name", "@")

    def equation_for(self, left: Shape, right: Shape) -> Equation:
        if not (left and right):
            raise Refusal(self._failure(left, right), help="to scale by a number, write `*`")
        inner = "first" if len(right) <= 2 else "last but one"
        rule = f"the left's last axis must be as long as the right's {inner}"
        common_size([left[-1], right[-2:][0]], self._failure(left, right), rule)
        rows, columns = "m" * (len(left) > 1), "n" * (len(right) > 1)
        leading = _unnamed(len(left) - 2), _unnamed(len(right) - 2)
        return Equation(
            f"{leading[0]}{rows}k",
            f"{leading[1]}k{columns}",
            max(leading, key=len) + rows + columns,
        )


def _read_equation(value: Value) -> str:
    equation = text(value).replace(" ", "")
    if len(equation) > _MOST_LETTERS or not _EQUATION.fullmatch(equation):
        raise expected('an equation of two operands, such as "td,sd->ts"', value)
    return equation


@dataclass(frozen=True)
class Einsum(Product):
    name = "einsum"
    equation: Annotated[str, _read_equation]

    def equation_for(self, left: Shape, right: Shape) -> Equation:
        terms, is_explicit, result = self.equation.partition("->")
        failure = self._failure(left, right)
        first, second = map(partial(_labels, failure), terms.split(","), (left, right))
        labels = first + second
        unnamed = _unnamed(len(set(filter(str.isdigit, labels))))
        if not is_explicit:
            once = (label for label in labels if label.isalpha() and labels.count(label) == 1)
            result = "..." + "".join(sorted(once))
        result = result.replace("...", unnamed)
        for label in result:
            if label not in labels or result.count(label) > 1:
                fault = "comes twice in the result" if label in labels else "is in neither operand"
                raise Refusal(f"`{label}` {fault}", argument="equation")
        return Equation(first, second, result)


def _labels(failure: str, term: str, shape: Shape) -> str:
    letters = term.replace("...", "")
    spare = len(shape) - len(letters)
    if spare < 0 or (spare and letters == term):
        help = "the equation is for one sample, without the batch axis"
        message = f"{failure}: `{term}` does not name each axis of {show(shape)} once"
        raise Refusal(message, argument="equation", help=help)
    return term.replace("...", _unnamed(spare))


def _unnamed(count: int) -> str:
    return "".join(map(str, reversed(range(count))))
