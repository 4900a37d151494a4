"""The fast Fourier transform of real numbers, in place.

Each lane of a vector holds another signal, so no step shuffles, and the same code serves a scalar
processor. A GPU's threads share each step's butterflies instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import cos, sin, tau
from typing import NamedTuple

from compiler.primitives.spectrum import radices
from compiler.tir.builder import Index, choose, divide, equal, let
from compiler.tir.memory import Lanes, Pointer
from compiler.tir.vector import Number, Vec


class Crew(NamedTuple):
    """Whatever works on `width` signals at once: a CPU's thread, or a GPU's block."""

    width: int
    each: Callable[[Index], Iterator[Index]]  # a loop of independent turns, all done at its end
    memory: Callable[[str, int], Pointer]


@dataclass(frozen=True)
class Complex:
    real: Vec
    imaginary: Vec

    def __add__(self, other: Complex) -> Complex:
        return _shared(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return _shared(self.real - other.real, self.imaginary - other.imaginary)

    @property
    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    @property
    def power(self) -> Vec:
        return self.real * self.real + self.imaginary * self.imaginary

    def times(self, real: Number, imaginary: Number) -> Complex:
        return _shared(
            self.real * real - self.imaginary * imaginary,
            self.real * imaginary + self.imaginary * real,
        )

    def halved(self) -> Complex:
        return _shared(self.real * 0.5, self.imaginary * 0.5)

    def turned(self, steps: int, whole_turn: int) -> Complex:
        """Clockwise."""
        if steps % whole_turn == 0:
            return self
        if 4 * steps == whole_turn:
            return Complex(self.imaginary, -self.real)
        angle = -tau * steps / whole_turn
        return self.times(cos(angle), sin(angle))


class Transform:
    """Room for a signal of `size` numbers, which becomes its `size / 2 + 1` frequencies."""

    def __init__(self, crew: Crew, name: str, size: int, places: Pointer, roots: Pointer) -> None:
        self.crew, self.size, self._places, self._roots = crew, size, places, roots
        self._memory, self._lanes = crew.memory(name, (size + 2) * crew.width), Lanes(0, crew.width)

    def put(self, time: Index, value: Vec | float) -> None:
        self._number(whole_number(self._places + time)).store(value, self._lanes)

    def frequency(self, bin: Index) -> Complex:
        return Complex(*(self._number(2 * bin + part).load(self._lanes) for part in range(2)))

    def run(self) -> None:
        """Even and odd numbers are taken as the two parts of half as many complex ones."""
        span = 1
        for radix in radices(self.size) or ():
            self._merge(span, radix)
            span *= radix
        self._part_even_from_odd()

    def _merge(self, span: int, radix: int) -> None:
        """Cooley and Tukey's step: each `radix` transforms of `span` points become one."""
        for butterfly in self.crew.each(self.size // 2 // radix):
            group, bin = divide(butterfly, span)
            bins = [let(group * (span * radix) + bin + part * span) for part in range(radix)]
            points = [*map(self.frequency, bins)]
            for part in range(1, radix) if span > 1 else ():
                points[part] = self._turned(points[part], bin * (part * self.size // span // radix))
            for place, point in zip(bins, _small_transform(points), strict=True):
                self._set(place, point)

    def _part_even_from_odd(self) -> None:
        """The transform of real numbers has a symmetry, by which the two can be told apart."""
        half = self.size // 2
        for bin in self.crew.each(half // 2 + 1):
            own = self.frequency(bin)
            mirrored = self.frequency(let(choose(equal(bin, 0), 0, half - bin))).conjugate
            even = (own + mirrored).halved()
            odd = self._turned((own - mirrored).halved().turned(1, 4), bin)
            self._set(half - bin, (even - odd).conjugate)
            self._set(bin, even + odd)

    def _turned(self, point: Complex, steps: Index) -> Complex:
        root = (self._roots + 2 * steps).shared()
        return point.times(root.load(), (root + 1).load())

    def _set(self, bin: Index, point: Complex) -> None:
        self._number(2 * bin).store(point.real, self._lanes)
        self._number(2 * bin + 1).store(point.imaginary, self._lanes)

    def _number(self, place: Index) -> Pointer:
        return self._memory + place * self.crew.width


def whole_number(constant: Pointer) -> Index:
    """Constants are stored as floats."""
    return let(constant.load().astype("int32").expr)


def _small_transform(points: Sequence[Complex]) -> list[Complex]:
    """In registers."""
    count = len(points)
    if count % 2:
        turned = ((p.turned(n * bin, count) for n, p in enumerate(points)) for bin in range(count))
        return [reduce(Complex.__add__, terms) for terms in turned]
    evens, odds = _small_transform(points[::2]), _small_transform(points[1::2])
    pairs = [(even, odds[bin].turned(bin, count)) for bin, even in enumerate(evens)]
    return [even + odd for even, odd in pairs] + [even - odd for even, odd in pairs]


def _shared(real: Vec, imaginary: Vec) -> Complex:
    return Complex(real.shared(), imaginary.shared())
