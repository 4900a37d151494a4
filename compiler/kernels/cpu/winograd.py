"""Winograd's minimal filtering, applied down the lines of a convolution and not along them.

`outputs` result lines of a filter `taps` high take `outputs + taps - 1` products of lines instead
of `outputs * taps`: half as many for three taps. With one axis the transforms stay cheap enough to
pay for 16 channels, and rounding errors stay close to those of the plain sum.

    y           = output_matrix^T [(weight_matrix w) * (source_matrix x)]
    w's adjoint = weight_matrix^T [(output_matrix y's adjoint) * (source_matrix x)]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod

from numpy.polynomial.polynomial import polyfromroots

from compiler.kernels.geometry import Direction, Images, slides
from compiler.kernels.tiling import FLOAT_BYTES
from compiler.primitives.contraction import Filter
from compiler.primitives.window import Phase, Walk
from compiler.sizes import most_elements
from compiler.targets import Target
from compiler.tir.builder import Index
from compiler.tir.memory import Pointer, vectors
from compiler.tir.vector import Vec

# One row for each interpolation point: zero, pairs of opposites, and infinity.
Matrix = Sequence[Sequence[float]]

# By the number of products. These are exact in binary and err far less than the usual 1 and 2.
_POSITIVE_POINTS = {4: (1.0,), 6: (0.6875, 1.5)}

# Empirical, and no measurement of them is on record. Costs are counted in multiplications.
_TRANSFORM_COST = 4  # to load, combine and store one vector of a source or result line
_PACKING_COST = 8  # the same for a vector of weights, which comes from further away
_MARGIN = 0.85  # of the plain sum's cost, which a variant must stay under since these are rough

# That one panel of transformed weights may take. A tile reads only one product's part of it at a
# time: at 1.15 of a Zen 3's L2, 512 channels of 7x7 take 0.7 of the plain sum's time.
_MOST_OF_L2 = 1.25
_MOST_OF_MICROCONTROLLERS_ROOM = 0.6


@dataclass(frozen=True)
class Winograd:
    outputs: int
    taps: int

    @staticmethod
    def choose(
        target: Target, filter: Filter, channels: Direction, result: Images
    ) -> Winograd | None:
        """The variant that clearly saves time, if any does."""
        down, along = slides(filter)
        if down.stride > 1 or down.dilation > 1 or filter.spanned:
            return None
        height = most_elements(result.height)
        pixels = most_elements(result.count + result.width)
        sources, results = (-(-count // target.lanes) for count in channels[1:])
        line = along.taps * channels.inputs * results  # vector instructions for one pixel

        def panel_bytes(products: int) -> int:
            outputs = min(channels.outputs, filter.panel)
            return products * along.taps * channels.inputs * outputs * FLOAT_BYTES

        def cost(variant: Winograd) -> float:
            # A source line is transformed again for each set of panels that is at hand together.
            at_hand = max(target.l2 // 3 // panel_bytes(variant.products), 1) * filter.panel
            turns = -(-channels.outputs // at_hand) if target.is_microcontroller else 1
            transforms = _TRANSFORM_COST * (along.stride * sources * turns + results)
            packing = _PACKING_COST * line / pixels
            return variant.products * (
                -(-height // variant.outputs) * (line + transforms) + packing
            )

        def fits(products: int) -> bool:
            panel = panel_bytes(products)
            width = most_elements(result.width) * along.stride
            step = products * width * channels.inputs * FLOAT_BYTES
            if target.is_microcontroller and panel + step > target.l2:
                return False  # scratch memory comes out of its RAM
            most = _MOST_OF_MICROCONTROLLERS_ROOM if target.is_microcontroller else _MOST_OF_L2
            return products > down.taps and panel <= target.l2 * most

        variants = [Winograd(n - down.taps + 1, down.taps) for n in _POSITIVE_POINTS if fits(n)]
        best = min(variants, key=cost, default=None)
        return best if best and cost(best) < _MARGIN * height * down.taps * line else None

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def walk(self) -> Walk:
        """Over transformed lines, each of which meets just its own line of transformed weights."""
        phases = tuple(Phase(line, 1, line) for line in range(self.products))
        return Walk(self.products, 1, 1, phases, leaves_source=True)

    @cached_property
    def _points(self) -> list[float]:
        return [0, *(sign * p for p in _POSITIVE_POINTS[self.products] for sign in (1, -1))]

    def _others(self, point: float) -> list[float]:
        return [other for other in self._points if other != point]

    def _powers(self, count: int) -> list[list[float]]:
        finite = [[point**power for power in range(count)] for point in self._points]
        return [*finite, [*[0.0] * (count - 1), 1.0]]

    @property
    def source_matrix(self) -> Matrix:
        finite = ([*polyfromroots(self._others(point)).tolist(), 0] for point in self._points)
        return [*finite, polyfromroots(self._points).tolist()]

    @property
    def weight_matrix(self) -> Matrix:
        scales = [*(prod(p - other for other in self._others(p)) for p in self._points), 1]
        rows = zip(self._powers(self.taps), scales, strict=True)
        return [[term / scale for term in row] for row, scale in rows]

    @property
    def output_matrix(self) -> Matrix:
        return self._powers(self.outputs)


def spread(matrix: Matrix, lines: Sequence[Vec]) -> list[Vec]:
    """matrix @ lines. Opposite points have the same even part, and opposite odd parts."""
    pairs = []
    for row in matrix[1:-1:2]:
        even, odd = (_combination(row[half::2], lines[half::2]) for half in range(2))
        pairs += [even + odd, even - odd]
    return [_combination(matrix[0], lines), *pairs, _combination(matrix[-1], lines)]


def collect(matrix: Matrix, products: Sequence[Vec]) -> list[Vec]:
    """matrix^T @ products."""
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    by_parity = [(a + b).shared() for a, b in pairs], [(a - b).shared() for a, b in pairs]
    rows = [matrix[0], *matrix[1:-1:2], matrix[-1]]
    return [
        _combination(column, [products[0], *by_parity[number % 2], products[-1]])
        for number, column in enumerate(zip(*rows, strict=True))
    ]


def _combination(factors: Sequence[float], vectors: Sequence[Vec]) -> Vec:
    pairs = sorted(zip(factors, vectors, strict=True), key=lambda pair: pair[0] != 1)
    terms = (vector if factor == 1 else vector * factor for factor, vector in pairs if factor)
    return reduce(lambda total, term: term + total, terms).shared()


def collect_lines(matrix: Matrix, source: Pointer, out: Pointer, line: Index, widest: int) -> None:
    """Apply `collect` to lines that lie end to end. They may be overwritten."""
    for lanes in vectors(line, widest):
        products = [(source + number * line).load(lanes) for number in range(len(matrix))]
        for number, vector in enumerate(collect(matrix, products)):
            (out + number * line).store(vector, lanes)
