"""Chooses which forward kernels run in bands, and how high those are: a shortest path over cuts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from math import inf
from typing import NamedTuple

from compiler.optimise.bands import Bands, LineUses, line_uses
from compiler.optimise.channel_runs import awaited_values, filter_of
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.plan.room import Room, bytes_of
from compiler.plan.tiles import Unit
from compiler.sizes import Size, largest, most_elements

# What a call costs beside its arithmetic, in flops. Both are guesses that only break near ties.
_CALL_COST = 2000
_WEIGHT_COST = 4  # to fetch and widen one


class _Option(NamedTuple):
    peak: int
    cost: float
    bands: Bands


class _Path(NamedTuple):
    excess: float  # over the limit, added up over its units
    cost: float
    steps: list[Kernel | Bands]


class Banding:
    def __init__(self, units: Sequence[Unit], batch: Size, room: Room | None) -> None:
        self.units, self._room = units, room
        self.kernels = kernels = [kernel for unit in units for kernel in unit.run.kernels]
        self._awaited = awaited_values(kernels)
        self._uses = {k: line_uses(k, batch) for k in kernels if k.phase == "forward"}
        self._shares = {  # of their channels, in the narrowest tiles
            value: min((unit.leanest.width or inf) / largest(value.type.columns), 1)
            for unit in units
            for value in unit.run.inner
        }
        self._peaks = [unit.leanest.peak for unit in units]
        self._repeatable = [k for n, k in enumerate(kernels[:-1]) if self._may_repeat(n)]
        self._ladder = cache(self._measure_ladder)

    @cached_property
    def least(self) -> int:
        """The live bytes of the leanest plan."""
        peaks = [0]
        for stop, whole in enumerate(self._peaks, 1):
            best = max(peaks[-1], whole)
            for start in self._starts(stop):
                if max(peaks[start], self._ends(start, stop)) < best:
                    leanest = min(option.peak for option in self._ladder(start, stop, 1))
                    best = min(best, max(peaks[start], leanest))
            peaks.append(best)
        return peaks[-1]

    def within(self, limit: int) -> list[Kernel | Bands]:
        """The cheapest plan whose channels can be tiled to fit, or else one that comes nearest."""
        highest = max(limit, self.least)
        paths = [_Path(0, 0, [])]
        for stop, (unit, whole) in enumerate(zip(self.units, self._peaks, strict=True), 1):
            excess, cost, steps = paths[-1]
            excess += max(whole - limit, 0) if whole <= highest else inf
            best = _Path(excess, cost, [*steps, *unit.run.kernels])
            for start in self._starts(stop):
                excess, cost, steps = paths[start]
                if (excess, cost) >= best[:2] or self._ends(start, stop) > highest:
                    continue
                for option in self._options(start, stop, limit):
                    over = excess + max(option.peak - limit, 0) * (stop - start)
                    if option.peak <= highest and (over, cost + option.cost) < best[:2]:
                        best = _Path(over, cost + option.cost, [*steps, option.bands])
            paths.append(best)
        return paths[-1].steps

    def _options(self, start: int, stop: int, limit: int) -> Iterator[_Option]:
        """The leanest, and for each height the one that fits with the least repeated."""
        yield min(self._ladder(start, stop, 1), key=lambda option: option.peak)
        for power in range(largest(self.units[start].run.kernels[0].domain[1]).bit_length()):
            ladder = self._ladder(start, stop, 1 << power)
            if not (option := next((one for one in ladder if one.peak <= limit), None)):
                return
            yield option

    def _starts(self, stop: int) -> Iterator[int]:
        """Of the runs that can be in bands, where no kernel needs all that another makes."""
        needed_whole: set[Value] = set()
        for start in reversed(range(stop)):
            for kernel in reversed(self.units[start].run.kernels):
                uses = self._uses.get(kernel)
                if uses is None or not needed_whole.isdisjoint(kernel.writes):
                    return
                needed_whole.update(v.root for v, window in uses if v.viewed or not window)
            yield start

    def _run(self, start: int, stop: int) -> tuple[dict[Kernel, LineUses], set[Value]]:
        first, last = self.units[start].run.start, self.units[stop - 1].run.stop
        uses = {kernel: self._uses[kernel] or [] for kernel in self.kernels[first:last]}
        made = (value for kernel in uses for value in kernel.writes)
        return uses, {value for value in made if value.stored_as or value in self._awaited[last]}

    def _ends(self, start: int, stop: int) -> int:
        """The bytes that are whole throughout."""
        values = (
            self._awaited[self.units[start].run.start]
            | self._awaited[self.units[stop - 1].run.stop]
        )
        return sum(bytes_of(value.type, self._room) for value in values)

    def _may_repeat(self, number: int) -> bool:
        kernel, reader = self.kernels[number : number + 2]
        windows = {w for value, w in self._uses.get(reader) or () if value in kernel.writes}
        return (
            len(windows) == 1
            and self._uses.get(kernel) is not None
            and all(window and window.reach > window.stride for window in windows)
            and all(value in self._shares for value in kernel.writes)
            and self._awaited[number + 2].isdisjoint(kernel.writes)
        )

    def _measure_ladder(self, start: int, stop: int, height: int) -> list[_Option]:
        """With ever more kernels repeated, first those that save the most for their cost."""
        (uses, wholes), ends = self._run(start, stop), self._ends(start, stop)
        plain = Bands(uses, wholes, height)
        inside = [kernel for kernel in self._repeatable if kernel in plain.readers]

        def price(kernel: Kernel) -> float:
            extra = Bands(uses, wholes, height, [kernel]).repeated_flops
            return extra / sum(plain.held[value].bytes for value in kernel.writes)

        ladder = [plain]
        for kernel in sorted(inside, key=price):
            repeated = ladder[-1].repeated
            if all(
                kernel is not plain.readers[k] and k is not plain.readers[kernel] for k in repeated
            ):
                ladder.append(Bands(uses, wholes, height, [*repeated, kernel]))
        return [_Option(ends + self._inner_bytes(bands), _cost(bands), bands) for bands in ladder]

    def _inner_bytes(self, bands: Bands) -> int:
        brief = {
            value: type.bytes * self._shares.get(value, 1)
            for value, type in bands.held.items()
            if value not in bands.rings
        }

        runs = (unit.run.kernels for unit in self.units if unit.run.kernels[0] in bands.uses)
        together = ({value for one in run for value in (*one.reads, *one.writes)} for run in runs)
        busiest = max(sum(brief.get(value, 0) for value in values) for values in together)
        return int(busiest) + sum(bands.held[value].bytes for value in bands.rings)


def _cost(bands: Bands) -> float:
    def overhead(kernel: Kernel) -> int:
        filter = filter_of(kernel)
        weights = most_elements(filter.shape) if filter else 0
        return bands.calls(kernel) * (_CALL_COST + _WEIGHT_COST * weights)

    return bands.repeated_flops + largest(bands.run[0].domain[0]) * sum(map(overhead, bands.run))
