"""Turns a run of kernels into loops over tiles of channels. No arithmetic is repeated."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from math import lcm

from compiler.optimise.bands import BAND_SCOPES
from compiler.optimise.channel_runs import (
    Cut,
    Product,
    Run,
    Tiling,
    epilogue_of,
    filter_of,
    operand_cuts,
)
from compiler.optimise.graph import ADD, COPY, Op, Part, Value
from compiler.optimise.kernel import Kernel
from compiler.optimise.scopes import Loop, Rewrite, part_of, view, write_to
from compiler.primitives.contraction import Filter
from compiler.primitives.elementwise import Fill
from compiler.primitives.movement import Place, Slice
from compiler.primitives.parts import TakeFilter
from compiler.primitives.pooling import AverageUnpool, MaxUnpool
from compiler.sizes import Length, Shape, Size, largest

TILE = Length("tile", 1)
_NARROWEST = 4  # channels. Fewer would save little, and leave most of a register tile idle

PanelWidth = Callable[[int, int], int]  # of the outputs, and the terms in each one's sum


def tile_widths(run: Run, lanes: int) -> list[int]:
    """From the widest. Whole panels come first, since other tiles must copy their weights."""
    filters = (filter_of(kernel) for kernel, own in run.tilings.items() if own.side == "outputs")
    panels = lcm(lanes, *(filter.panel for filter in filters if filter))
    needed, channels = lcm(lanes, *run.written_panels.values()), run.edges[-1] - run.edges[0]
    doubled = [
        width
        for unit, limit in ((needed, panels), (panels, channels))
        for width in (unit << step for step in range(channels.bit_length()))
        if _NARROWEST <= width < min(limit, channels)
    ]
    return doubled[::-1]


def in_tiles(run: Run, width: int, panel_width: PanelWidth) -> list[Kernel]:
    outer = run.kernels[0].scopes[:BAND_SCOPES]
    sums = [kernel for kernel, tiling in run.tilings.items() if tiling.adds_up]
    held = {value for loop in outer if isinstance(loop, Loop) for value in loop.holds}
    made = (value.root for kernel in run.tilings if kernel not in sums for value in kernel.writes)
    wholes = [one for one in made if not (one.stored_as or one in run.inner or one in held)]
    kernels = [*map(_clearing, sums)]
    for first, size, turns in _stretches(run, width):
        loop, wholes = Loop(TILE, turns, tuple(wholes)), []
        memory = {one: Value(replace(one.type, shape=_tile(one.shape, size))) for one in run.inner}
        for kernel, tiling in run.tilings.items():
            if 0 <= (start := first - run.places[kernel]) < tiling.channels:
                tile = _TileOfKernel(kernel, tiling, memory, start, size, panel_width)
                scopes = (*outer, loop, *kernel.scopes[BAND_SCOPES:])
                kernels += (replace(one, scopes=scopes) for one in tile.kernels())
    late = (k for k in run.kernels if k in sums or k not in run.tilings)
    return kernels + [k for k in (epilogue_of(k) if k in sums else k for k in late) if k.writes]


def _stretches(run: Run, width: int) -> Iterator[tuple[int, int, int]]:
    """Each loop's first channel, width and turns."""
    for start, stop in pairwise(run.edges):
        turns, rest = divmod(stop - start, width)
        yield from [(start, width, turns)] * bool(turns) + [(stop - rest, rest, 1)] * bool(rest)


def _tile(shape: Shape, width: int) -> Shape:
    return (*shape[:-1], width)


def _clearing(kernel: Kernel) -> Kernel:
    """Sets the sum that the anchor's tiles add to."""
    assert kernel.anchor
    draft, (total,) = Rewrite(), kernel.anchor.results
    zeros = draft.add(kernel.anchor, Fill(total.shape, 0), [])
    (result,) = draft.add(kernel.anchor, COPY, zeros.results).results
    return replace(kernel, anchor=None, ops=(*draft.ops,), writes=(write_to(result, total),))


class _TileOfKernel(Rewrite):
    def __init__(
        self,
        whole: Kernel,
        tiling: Tiling,
        memory: dict[Value, Value],
        start: int,
        width: int,
        panel_width: PanelWidth,
    ) -> None:
        """`start` is the kernel's own channel at which the first turn's tile starts."""
        super().__init__()
        self.whole, self.tiling, self.memory = whole, tiling, memory
        self.start, self.width, self.panel_width = start, width, panel_width
        self.known: dict[tuple[Op, Cut | None], Op] = {}
        self.copies: list[Kernel] = []  # of weights

    def kernels(self) -> list[Kernel]:
        whole, anchor = self.whole, self.whole.anchor
        cut = self.tiling.cuts[-1][1] or Cut()
        if anchor and self.tiling.adds_up:
            (total,) = anchor.results
            terms = self._value(total, cut), view(total, total.shape, total.part)
            writes = [write_to(self.add(anchor, ADD, terms).results[0], total)]
        else:
            writes = [write_to(self._value(v, cut), self._view(v, cut)) for v in whole.writes]
        anchor = self.known[anchor, cut] if anchor else None
        domain = anchor.results[0].shape if anchor else _tile(whole.domain, self.width)
        anchor = None if anchor and anchor.primitive is COPY else anchor
        own = replace(whole, domain=domain, anchor=anchor, ops=(*self.ops,), writes=(*writes,))
        return [*self.copies, own]

    def _value(self, value: Value, cut: Cut | None) -> Value:
        op = value.op
        if not op or value not in self.whole.computed:
            return self._view(value, cut) if cut else value
        if (op, cut) not in self.known:
            self.known[op, cut] = (
                self._op_on_tile(op, cut)
                if cut
                else self.add(op, op.primitive, [self._value(one, None) for one in op.operands])
            )
        return self.known[op, cut].results[op.results.index(value)]

    def _op_on_tile(self, op: Op, cut: Cut) -> Op:
        own, shape = op.primitive, self._shape(op.results[0], cut)
        pairs = list(zip(op.operands, operand_cuts(op, cut, self.tiling.side) or (), strict=True))
        if isinstance(own, Place | Slice):
            pieces = (
                self._value(piece, theirs)
                for piece, theirs in pairs
                if theirs and 0 <= self.start - theirs.at < largest(piece.type.columns)
            )
            return self.add(
                op, COPY, [next(pieces, None) or self.add(op, Fill(shape, 0), []).results[0]]
            )
        if isinstance(own, Fill | MaxUnpool | AverageUnpool):
            own = replace(own, shape=shape)
        if isinstance(own, Product) and cut.axis == "columns":
            (x, x_cut), (weights, _) = pairs
            filter, weights = self._weights(op, weights)
            source = self.through_prologue(op, self._value(x, x_cut))
            return self.add(op, replace(own, filter=filter), [source, weights])
        operands = [self._value(*pair) for pair in pairs]
        if isinstance(own, Product):
            own = replace(own, filter=self._filter)
            operands = [self.through_prologue(op, one) for one in operands]
        return self.add(op, own, operands)

    @property
    def _filter(self) -> Filter:
        whole = filter_of(self.whole)
        assert whole
        if self.tiling.side == "inputs":
            return replace(whole, inputs=self.width)
        return replace(whole, outputs=self.width, spanned=self.width * whole.depthwise)

    def _weights(self, op: Op, weights: Value) -> tuple[Filter, Value]:
        """Whole panels are read where they lie, and anything else is copied as float32."""
        whole, filter, first = filter_of(self.whole), self._filter, self._first(Cut())
        assert whole
        if self.tiling.side == "inputs":
            take = TakeFilter(whole, replace(filter, storage="f32"), first, 0)
        else:
            is_last = self.start + self.width == whole.outputs
            if not self.start % whole.panel and (is_last or not self.width % whole.panel):
                return filter, self._view(weights, Cut("outputs"))
            panel = self.panel_width(self.width, filter.depth)
            take = TakeFilter(whole, replace(filter, storage="f32", panel=panel), 0, first)
        copy = Op(take, [weights], op.layer, op.phase)
        self.copies.append(
            Kernel(take.taken.shape, copy, (copy,), copy.results, op.layer, op.phase)
        )
        return take.taken, copy.results[0]

    def _first(self, cut: Cut) -> Size:
        return TILE.size * self.width + (self.start - cut.at)

    def _shape(self, value: Value, cut: Cut) -> Shape:
        if cut.axis == "columns":
            return _tile(value.shape, self.width)
        return (
            self._filter.shape if cut.axis == "inputs" else (self._filter.panels, *value.shape[1:])
        )

    def _view(self, value: Value, cut: Cut) -> Value:
        part, shape, first = part_of(value), self._shape(value, cut), self._first(cut)
        if cut.axis == "columns":
            if value.root in self.memory:
                return view(self.memory[value.root], shape, part._replace(pitch=self.width))
            return view(value, shape, part._replace(column=first))
        whole = filter_of(self.whole)
        assert whole
        if cut.axis == "inputs":
            return view(value, shape, Part(part.pitch, first, run=(self.width, whole.inputs)))
        return view(value, shape, Part(part.pitch, first // whole.panel * largest(shape[1])))
