"""Random formulas. Each function's argument is within its domain for any finite values."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap

from compiler.sizes import Size, largest
from tests.parity.generator.draft import CHANNELS, Draft

# fmt: off
_OF_ONE = (
    "-{a}", "exp(-abs({a}))", "exp(clamp({a}, -3, 1.5))", "log(1.5 + sin({a}))", "sin({a})",
    "log(abs({a}) + 0.3)", "sqrt({a} ** 2 + 0.2)", "rsqrt(softplus({a}) + 0.4)", "abs({a})",
    "cos(2 * {a})", "erf({a})", "softplus({a})", "tanh({a}) ** 3", "(abs({a}) + 0.5) ** -2",
    "(abs({a}) + 0.1) ** 0.7", "1.5 ** tanh({a})", "clamp({a}, low=-0.2)", "sigmoid({a})",
    "relu({a})", "gelu({a})", "0.7 * {a} - 0.2", "{a} / 3", "maximum({a}, 0.15)",
    "{a} * detach(cos({a}))", "{a} * (({a} > 0.35) == ({a} < 0.9))",
)
_OF_TWO = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}") * 3,
    "{a} / (1 + {b} ** 2)", "minimum({a}, {b})", "maximum({a}, {b})", "{a} + detach({b})",
    "(1.2 + tanh({a})) ** sin({b})", "where({a} > 0.25, {a}, {b})",
    "{a} * ({b} >= -0.15)", "{a} - ({a} + 0.05 < {b})", "{a} * (({b} > 0.45) != 1)",
    "clamp({a}, {b} - 0.4, {b} + 0.6)", "where({a} <= {b} + 0.1, 1, {b})",
)
# fmt: on
_REDUCTIONS = "sum", "mean", "amax", "logsumexp"


class Formulas:
    """Writes the formulas of one statement, and gathers the parameters that they need."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.pick, self.shape = draft, draft.pick, draft.shape
        self.declarations: list[str] = []

    def statements(self) -> list[str]:
        kinds = *[self.elementwise] * 4, self._index, self._reduction, self._matmul, self._einsum
        formula = self.pick(kinds if self.shape else kinds[:1])()
        return [*self.declarations, f"{self.draft.name('f')} = {formula}"]

    def elementwise(self, values: Sequence[str] = ("it",), depth: int = 2) -> str:
        """Of the first of `values`, which have the current shape, and of what broadcasts to it."""
        if not depth:
            return values[0]
        inner = self.elementwise(values, self.draft.random.randrange(depth))
        if self.draft.chance(0.4):
            return self.pick(_OF_ONE).format(a=_grouped(inner))
        other = self.elementwise([self._operand(values)], self.draft.random.randrange(depth))
        a, b = self.draft.random.sample([_grouped(inner), _grouped(other)], 2)
        return self.pick(_OF_TWO).format(a=a, b=b)

    def parameter(self, shape: Sequence[Size], spread: float = 0.7) -> str:
        name = self.draft.name("p")
        initial = self.pick([f"normal({spread:.2})", f"uniform({spread:.2})", "0.1"])
        self.declarations.append(f"param {name}: f32{[*map(largest, shape)]} = {initial}")
        return name

    def _operand(self, values: Sequence[str]) -> str:
        shape, value = self.shape, self.pick(values)
        alike = [label for label, own in self.draft.labels.items() if own == shape]
        match self.pick(["value", "value", "param", "param", "reduced", "part", "constant"]):
            case "param":
                kept = shape[self.draft.random.randint(0, len(shape)) :]
                fits = (isinstance(size, int) and self.draft.chance(0.75) for size in kept)
                return self.parameter([a if b else 1 for a, b in zip(kept, fits, strict=True)])
            case "reduced" if shape:
                return f"{self.pick(_REDUCTIONS[1:])}({value}, {self._axes()}, keepdim=true)"
            case "part" if shape:
                return f"{value}[{self.pick(['0', '-1', '..., :1', '-1:', '..., -1, None'])}]"
            case "constant" if shape and isinstance(shape[-1], int) and shape[-1] <= 8:
                return f"sin({[self.pick([-2, -0.5, 0.8, 1]) for _ in range(shape[-1])]})"
            case "constant" if shape:
                return f"{value} / dim({value}, -1)" if value.isalnum() else value
        return self.pick([*values[1:] * 4, *alike, value])

    def _axes(self) -> list[int]:
        rank, random = len(self.shape), self.draft.random
        axes = random.sample(range(rank), min(rank, self.pick([1, 1, 2])))
        return [axis - rank * self.draft.chance(0.3) for axis in axes]

    def _reduction(self) -> str:
        name, axes = self.pick(_REDUCTIONS), f", {self._axes()}" * self.draft.chance(0.9)
        value = self.elementwise(depth=self.pick([0, 1]))
        return f"{name}({value}{axes}, keepdim={self.draft.flag(0.4)})" + " / 8" * (name == "sum")

    def _index(self) -> str:
        def subscript(axis: int, size: Size) -> str:
            def bound() -> int:
                most = size if isinstance(size, int) else min(largest(size), 3)
                return self.draft.random.randrange(-most, most)

            step = self.pick(["", "", ":2", ":3"])
            spans = f"{bound()}:{step}", f":{bound()}{step}", f"{bound()}:{bound()}{step}"
            half = f"dim(it, {axis}) // 2"
            halves = self.pick([f":{half}{step}", f"{half}:{step}"])
            return self.pick([":", f":{step}", str(bound()), halves, *spans])

        subscripts = [*starmap(subscript, enumerate(self.shape))]
        cut = self.draft.random.randint(1, len(subscripts))
        subscripts = self.pick([subscripts, subscripts[:cut], ["...", *subscripts[-cut:]]])
        if len(self.shape) < 3 and self.draft.chance(0.2):
            subscripts.insert(self.draft.random.randint(0, len(subscripts)), "None")
        return f"{_grouped(self.elementwise(depth=self.pick([0, 0, 1])))}[{', '.join(subscripts)}]"

    def _matmul(self) -> str:
        shape, width = self.shape, self.pick(CHANNELS)
        last, rows = largest(shape[-1]), largest(shape[-2:][0])
        swap = [*range(len(shape) - 2), -1, -2]
        match self.pick(["right", "right", "transposed", "left", "vector", "stack", "own", "own"]):
            case "transposed":
                return f"it @ transpose({self.parameter([width, last], last**-0.5)}, [1, 0])"
            case "left":
                return f"{self.parameter([width, rows][self.draft.chance(0.2) :], rows**-0.5)} @ it"
            case "vector":
                return f"it @ {self.parameter([last], last**-0.5)}"
            case "stack":
                leading = shape[:-2] or [self.pick([1, 2])]
                return f"it @ {self.parameter([*leading, last, width], last**-0.5)}"
            case "own" if len(shape) > 1:
                sides = self.draft.random.sample(["it", f"transpose(sin(it), {swap})"], 2)
                return f"{' @ '.join(sides)} / 8"
        return f"it @ {self.parameter([last, width], last**-0.5)}"

    def _einsum(self) -> str:
        random = self.draft.random
        sizes = dict(zip("abcdefgh", self.shape, strict=False))
        own = "".join(sizes)
        if self.draft.chance(0.4):
            other = "tanh(it)"
            letters = [self.pick([letter, letter, letter.upper()]) for letter in own]
        else:
            sizes["n"] = self.pick(CHANNELS[:10])
            fixed = [letter for letter, size in sizes.items() if isinstance(size, int)]
            letters = random.choices(fixed, k=self.pick([1, 2, 2, 3]))
            other = self.parameter(
                [1 if self.draft.chance(0.1) else sizes[a] for a in letters], 0.3
            )
        every = sorted({*own, *letters})
        result = random.sample(every, random.randint(min(len(every), 1), min(len(every), 3)))
        sides = random.sample([(own, "it"), ("".join(letters), other)], 2)
        terms, values = (",".join(column) for column in zip(*sides, strict=True))
        return f'einsum("{terms}->{"".join(result)}", {values}) / 4'


def _grouped(formula: str) -> str:
    return formula if formula.isalnum() else f"({formula})"
