"""Finds the runs of kernels that can work on a tile of channels at a time.

A convolution can make some of its outputs, or add up the terms of some of its inputs. Between two
such, depthwise convolutions, pooling, elementwise work and sums down the columns all keep each
channel to itself, in the backward pass too. So the tensors in between need never be whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from compiler.optimise.bands import BAND_SCOPES
from compiler.optimise.graph import Op, Value, needed
from compiler.optimise.kernel import Kernel
from compiler.optimise.scopes import Loop
from compiler.primitives.base import TensorType
from compiler.primitives.contraction import Convolve, ConvolveTransposed, Filter, WeightGradient
from compiler.primitives.elementwise import Elementwise, Fill
from compiler.primitives.movement import Place, Slice
from compiler.primitives.parts import PadLines
from compiler.primitives.pooling import AveragePool, AverageUnpool, MaxPool, MaxUnpool
from compiler.primitives.reduction import AxisMax, AxisSum, ColumnSum, Moments
from compiler.sizes import is_ragged, largest

Side: TypeAlias = Literal["inputs", "outputs"]  # of a filter
Home: TypeAlias = Value | str  # an arena value, or a named tensor in any of its versions
Product: TypeAlias = Convolve | ConvolveTransposed | WeightGradient

_SIDES: tuple[Side, ...] = ("outputs", "inputs")
_KEEP_CHANNELS = (
    *(PadLines, AxisSum, AxisMax, ColumnSum, Moments),
    *(MaxPool, AveragePool, MaxUnpool, AverageUnpool),
)


class Cut(NamedTuple):
    """A value is tiled along its columns, or as weights. Its channel 0 is the kernel's `at`."""

    axis: Side | Literal["columns"] = "columns"
    at: int = 0


class Tiling(NamedTuple):
    """Of one kernel."""

    side: Side | None  # of its filter, if it has one
    adds_up: bool  # its tiles are terms of a sum, so its epilogue waits for them all
    channels: int
    cuts: list[tuple[Value, Cut | None]]  # of what it loads, and then stores; None is all of it
    edges: set[int]  # where its pieces start and end


def home_of(value: Value) -> Home:
    return value.root.stored_as or value.root


def filter_of(kernel: Kernel) -> Filter | None:
    primitive = kernel.anchor and kernel.anchor.primitive
    return primitive.filter if isinstance(primitive, Product) else None


def operand_cuts(op: Op, cut: Cut, side: Side | None) -> Sequence[Cut | None] | None:
    """For the result to be tiled so. None if it cannot be."""
    result, own = op.results[0], op.primitive
    is_across = getattr(own, "axis", None) == len(result.shape) - 1
    match own:
        case Elementwise() if cut.axis != "columns":
            is_plain = all(one.shape in (result.shape, ()) for one in op.operands)
            return [cut if one.shape else None for one in op.operands] if is_plain else None
        case Elementwise():
            columns = result.type.columns
            return [cut if one.shape[-1:] == (columns,) else None for one in op.operands]
        case Fill():
            return []
        case Convolve() | ConvolveTransposed() | WeightGradient() if side:
            x_side: Side = "outputs" if isinstance(own, ConvolveTransposed) else "inputs"
            is_cut = {one: own.filter.depthwise or one == side for one in _SIDES}
            second = (Cut() if is_cut["outputs"] else None) if cut.axis == side else Cut(side)
            return [Cut() if is_cut[x_side] else None, second]
        case _ if cut.axis != "columns":
            return None
        case Slice(start=int(start)) if is_across:
            return [Cut(at=cut.at - start)]
        case Place(starts=starts) if is_across and all(isinstance(one, int) for one in starts):
            return [Cut(at=cut.at + largest(start)) for start in starts]
    return [cut] * len(op.operands) if isinstance(own, _KEEP_CHANNELS) else None


@lru_cache(maxsize=2048)
def _tiling(kernel: Kernel, side: Side | None) -> Tiling | None:
    anchor, filter = kernel.anchor, filter_of(kernel)
    values = [*kernel.reads, *kernel.computed]
    if any(is_ragged(*one.shape) or not isinstance(one.type.columns, int) for one in values):
        return None
    if not kernel.domain or (filter and (filter.groups > 1 or filter.is_spread)):
        return None
    results, cut, adds_up, channels = kernel.writes, Cut(), False, largest(kernel.domain[-1])
    if anchor and filter and side:
        channels = filter.input_channels if side == "inputs" else filter.output_channels
        if isinstance(anchor.primitive, WeightGradient):
            cut = Cut(side)
        elif (side == "inputs") == isinstance(anchor.primitive, Convolve) and not filter.depthwise:
            results, adds_up = anchor.results, True
    wanted: dict[Value, set[Cut | None]] = {value: {cut} for value in results}
    edges = {0, channels}
    for op in reversed(kernel.ops):
        for own in {one for result in op.results for one in wanted.pop(result, ())}:
            cuts = operand_cuts(op, own, side) if own else [None] * len(op.operands)
            if cuts is None or (own is None and op is anchor):
                return None
            for operand, theirs in zip(op.operands, cuts, strict=True):
                wanted.setdefault(operand, set()).add(theirs)
                if theirs and isinstance(op.primitive, Place):
                    edges |= {theirs.at, theirs.at + largest(operand.type.columns)}
    loaded = [(value, one) for value, own in wanted.items() for one in own]
    stored = [(value, None if adds_up else cut) for value in results]
    return Tiling(side, adds_up, channels, loaded + stored, edges)


@dataclass
class Run:
    """Adjacent kernels. Those without a tiling come after the loop, as do the sums' epilogues."""

    start: int
    kernels: list[Kernel] = field(default_factory=list)
    tilings: dict[Kernel, Tiling] = field(default_factory=dict)
    places: dict[Kernel, int] = field(default_factory=dict)  # of each one's channel 0
    inner: frozenset[Value] = frozenset()  # never whole

    @property
    def stop(self) -> int:
        return self.start + len(self.kernels)

    @property
    def edges(self) -> list[int]:
        """No tile crosses one."""
        return sorted(
            {self.places[k] + edge for k, own in self.tilings.items() for edge in own.edges}
        )

    @property
    def written_panels(self) -> dict[Kernel, int]:
        """A weight's gradient is written in whole panels."""
        gradients = (k for k in self.tilings if k.anchor and self.tilings[k].side == "outputs")
        return {
            kernel: kernel.anchor.primitive.filter.panel
            for kernel in gradients
            if kernel.anchor and isinstance(kernel.anchor.primitive, WeightGradient)
        }


def awaited_values(kernels: Sequence[Kernel]) -> list[frozenset[Value]]:
    """Before each kernel and after the last: the arena's values that have yet to be read."""
    awaited = [frozenset[Value]()]
    for kernel in reversed(kernels):
        read = (value for value in kernel.read_roots if not value.stored_as)
        awaited.append(awaited[-1].difference(kernel.writes).union(read))
    return awaited[::-1]


def channel_runs(kernels: Sequence[Kernel]) -> list[Run]:
    """In order: those that together leave the most bytes out of memory, and then the shortest."""
    awaited = awaited_values(kernels)
    # From each kernel on: the bytes saved, less the kernels in runs, and the runs.
    best: dict[int, tuple[tuple[int, int], list[Run]]] = {len(kernels): ((0, 0), [])}
    for start in reversed(range(len(kernels))):
        best[start] = best[start + 1]
        for run in _runs_from(kernels, start, awaited):
            (saved, brevity), later = best[run.stop]
            merit = saved + sum(value.type.bytes for value in run.inner), brevity - len(run.kernels)
            if merit > best[start][0]:
                best[start] = merit, [run, *later]
    return best[0][1]


def _runs_from(
    kernels: Sequence[Kernel], start: int, awaited: Sequence[frozenset[Value]]
) -> Iterator[Run]:
    loops = (one for one in kernels[start].scopes if isinstance(one, Loop))
    held = {value for loop in loops for value in loop.holds}
    for run, whole in _growing(kernels, start):
        tiled = (kernel for kernel, own in run.tilings.items() if own.cuts[-1][1] == Cut())
        made = {value.root for kernel in tiled for value in kernel.writes if not value.stored_as}
        if inner := made - awaited[run.stop] - held - whole:
            yield replace(run, inner=frozenset(inner))


def _growing(kernels: Sequence[Kernel], start: int) -> Iterator[tuple[Run, set[Home]]]:
    """Ever longer runs, each with what the kernels after its loop touch."""
    run, scopes = Run(start), kernels[start].scopes[:BAND_SCOPES]
    met: set[Value] = set()
    late_reads: set[Home] = set()
    late_writes: set[Home] = set()
    for kernel in kernels[start:]:
        # A replay may make again what the run has met, which is then another tensor.
        made = {value.root for value in kernel.writes if not value.stored_as}
        if kernel.scopes[:BAND_SCOPES] != scopes or not met.isdisjoint(made):
            return
        met |= made | kernel.read_roots
        longer, writes = replace(run, kernels=[*run.kernels, kernel]), map(home_of, kernel.writes)
        tilings = _tilings(kernel, run) if late_reads.isdisjoint(writes) else []
        joined = (
            _lined_up(replace(longer, tilings=run.tilings | {kernel: tiling}))
            for tiling in tilings
            if late_writes.isdisjoint(home_of(value) for value, _ in tiling.cuts)
        )
        longer = next(filter(None, joined), longer)
        if kernel not in longer.tilings and (kernel.anchor or not run.tilings):
            return
        run = longer
        if kernel not in run.tilings or run.tilings[kernel].adds_up:
            late = epilogue_of(kernel) if kernel in run.tilings else kernel
            late_reads |= {*map(home_of, late.reads)}
            late_writes |= {*map(home_of, kernel.writes)}
        yield run, late_reads | late_writes


def epilogue_of(kernel: Kernel) -> Kernel:
    """What is left to do once the anchor's result is in memory."""
    writes = tuple(value for value in kernel.writes if value.op is not kernel.anchor)
    ops = needed([op for op in kernel.ops if op is not kernel.anchor], writes)
    return replace(kernel, anchor=None, ops=tuple(ops), writes=writes)


def _tilings(kernel: Kernel, run: Run) -> list[Tiling]:
    """A product prefers the side where it meets the run's tiles, and then where it makes some."""
    made = {v.root for one, own in run.tilings.items() if not own.adds_up for v in one.writes}
    primitive, sides = kernel.anchor and kernel.anchor.primitive, list[Side | None]([None])
    if isinstance(primitive, Product):
        filter, is_gradient = primitive.filter, isinstance(primitive, WeightGradient)
        is_wider = is_gradient and filter.inputs > filter.outputs
        step = -1 if is_wider or isinstance(primitive, ConvolveTransposed) else 1
        sides = ["outputs"] if filter.depthwise else [*_SIDES[::step]]
    elif made.isdisjoint(kernel.read_roots) and not TensorType(kernel.domain).is_batched:
        return []  # such as another layer's update, whose channels would only cut up the loop
    tilings = (own for side in sides if (own := _tiling(kernel, side)))
    return sorted(tilings, key=lambda own: -sum(v.root in made for v, cut in own.cuts if cut))


def _lined_up(run: Run) -> Run | None:
    """With places at which each turn reads just the tiles that it writes, if there are such."""
    sums = {kernel for kernel, own in run.tilings.items() if own.adds_up}
    users: dict[Home, list[tuple[Kernel, Cut]]] = {
        home_of(value): []
        for kernel in run.tilings
        if kernel not in sums
        for value in kernel.writes
    }
    for kernel, tiling in run.tilings.items():
        for value, cut in tiling.cuts:
            if (home := home_of(value)) in users:
                if not cut or value.root.type.columns != value.type.columns:
                    return None
                users[home].append((kernel, cut))
    places: dict[Kernel, int] = {}
    for kernel in run.tilings:
        unvisited = [] if kernel in places else [(kernel, 0)]
        while unvisited:
            one, place = unvisited.pop()
            if one in places:
                if places[one] != place:
                    return None
                continue
            places[one] = place
            for value, cut in run.tilings[one].cuts:
                for other, theirs in users.get(home_of(value), ()):
                    if not cut or cut.axis != theirs.axis:
                        return None
                    unvisited.append((other, place + cut.at - theirs.at))
    run = replace(run, places=places)
    for kernel, panel in run.written_panels.items():
        inside = (edge - places[kernel] for edge in run.edges)
        if any(0 < edge < run.tilings[kernel].channels and edge % panel for edge in inside):
            return None
    return run
