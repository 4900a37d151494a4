"""Runs kernels on a few lines of one sample at a time. Lines lie along the axis after the batch.

In each *tick* the first kernel makes some more lines, and each later one makes all those whose
sources are then ready. The lines that a window will read again wait in a ring, so nothing is
computed twice. A *repeated* kernel instead makes all that its reader's window covers, each time:
then only its own source needs a ring, which in an inverted residual is far narrower.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import gcd, inf, prod
from typing import NamedTuple

from compiler.optimise.graph import Op, Part, Value
from compiler.optimise.kernel import Kernel
from compiler.optimise.scopes import Loop, Rewrite, Span, view, write_to
from compiler.primitives.base import Primitive, TensorType, padded_to
from compiler.primitives.contraction import Convolve
from compiler.primitives.elementwise import Elementwise, Fill
from compiler.primitives.movement import Place, Slice, Transpose
from compiler.primitives.parts import PadLines, TakeLines
from compiler.primitives.pixels import ReadPixels
from compiler.primitives.pooling import AveragePool, MaxPool
from compiler.primitives.reduction import RowReduction
from compiler.primitives.window import Slide, Window
from compiler.sizes import Length, Size, largest, with_axis

SAMPLE, TICK = Length("sample", 1), Length("tick", 1)
BAND_SCOPES = 3  # the loops over samples and ticks, and the span

# The values that a kernel loads, each with the window through which it meets their lines, or with
# None if it may read any of them.
LineUses = list[tuple[Value, Slide | None]]


def line_uses(kernel: Kernel, batch: Size) -> LineUses | None:
    """None if the kernel cannot run in bands."""
    domain = kernel.domain
    if len(domain) < 3 or any(one.shape[:2] != (batch, domain[1]) for one in kernel.writes):
        return None
    windows: dict[Value, set[Slide | None]] = {value: {Slide()} for value in kernel.writes}
    for op in reversed(kernel.ops):
        own = {window for result in op.results for window in windows.pop(result, ())}
        if not (_is_local(op) or _reads_anywhere(op) or own == {None}):
            return None
        if any(size != batch for one in op.results for size in one.shape if not _is_fixed(size)):
            return None
        for number, operand in enumerate(op.operands):
            through = {_slide(op)} if op is kernel.anchor and own == {Slide()} else own
            windows.setdefault(operand, set()).update(through if _follows(op, number) else {None})
    return [(value, window) for value, own in windows.items() for window in own]


def _is_fixed(size: Size) -> bool:
    return isinstance(size, int)


def _is_local(op: Op) -> bool:
    match op.primitive:
        case Place(axis=axis) | Slice(axis=axis):
            return axis > 1
    kinds = Elementwise | Fill | RowReduction | Convolve | MaxPool | AveragePool
    return isinstance(op.primitive, kinds)


def _reads_anywhere(op: Op) -> bool:
    own = op.primitive
    return isinstance(own, ReadPixels) or (isinstance(own, Transpose) and own.axes[0] == 0)


def _follows(op: Op, operand: int) -> bool:
    """Whether the operand has lines that the result's are made from."""
    if isinstance(op.primitive, Elementwise):
        shape = op.results[0].shape
        return len(shape) > 2 and padded_to(op.operands[operand].shape, len(shape))[1] == shape[1]
    return _is_local(op) and not (isinstance(op.primitive, Convolve) and operand)


def _slide(op: Op) -> Slide:
    match op.primitive:
        case Convolve(filter=filter):
            return (*filter.window, Slide())[0]
        case MaxPool(window=window) | AveragePool(window=window):
            return window[0]
    return Slide()


def _unpadded(primitive: Primitive) -> Primitive:
    """Down the lines, where the band's source has its padding already."""

    def unpadded(window: Window) -> Window:
        return replace(window[0], before=0, after=0), *window[1:]

    if isinstance(primitive, Convolve):
        return Convolve(replace(primitive.filter, window=unpadded(primitive.filter.window)))
    assert isinstance(primitive, MaxPool | AveragePool)
    return replace(primitive, window=unpadded(primitive.window))


class Pace(NamedTuple):
    """Line j of a kernel is made along with line `j * step + lag` of the first."""

    step: int
    lag: int

    def made(self, progress: Size) -> Size:
        """Its lines that are made once the first kernel has made so many."""
        return (progress + (self.step - 1 - self.lag)) // self.step


@lru_cache(maxsize=4096)
def _ring_lines(maker: Pace, reader: Pace, window: Slide, height: int) -> float:
    """From the oldest line that a tick reads to the newest that it makes."""
    if reader.step != maker.step * window.stride:
        return inf
    ticks = range(0, reader.step * height // gcd(reader.step, height), height)
    return max(
        largest(maker.made(at + height)) - largest(window.start(reader.made(at))) for at in ticks
    )


class Bands:
    """A run of kernels, of which the first makes `height` lines in a tick."""

    def __init__(
        self,
        uses: dict[Kernel, LineUses],
        wholes: Collection[Value],
        height: int,
        repeated: Collection[Kernel] = (),
    ) -> None:
        """`wholes` are needed after the run. The next kernel alone reads a repeated one."""
        self.uses, self.wholes, self.height, self.repeated = uses, wholes, height, repeated
        self.run = run = list(uses)
        self.makers = {value: kernel for kernel in run for value in kernel.writes}
        self.readers = dict(pairwise(run))
        self.paces: dict[Kernel, Pace] = {}
        for kernel in run:
            sources = [(self.paces[self.makers[v]], w) for v, w in self._inner_uses(kernel)]
            shrinking = largest(run[0].domain[1]) // largest(kernel.domain[1])
            steps = (pace.step * window.stride for pace, window in sources)
            lags = (pace.lag + pace.step * (w.reach - 1 - w.before) for pace, w in sources)
            self.paces[kernel] = Pace(max(steps, default=shrinking or 1), max([0, *lags]))

    def _inner_uses(self, kernel: Kernel) -> list[tuple[Value, Slide]]:
        return [(v, window) for v, window in self.uses[kernel] if window and v in self.makers]

    @property
    def ticks(self) -> int:
        lasts = (p.step * (largest(k.domain[1]) - 1) + p.lag for k, p in self.paces.items())
        return max(lasts) // self.height + 1

    def lines(self, kernel: Kernel) -> int:
        """The most that it makes in a tick."""
        if kernel in self.repeated:
            reader = self.readers[kernel]
            return largest(self._window(kernel).sources(self.lines(reader)))
        return min(-(-self.height // self.paces[kernel].step), largest(kernel.domain[1]))

    def calls(self, kernel: Kernel) -> int:
        """For each sample."""
        own = self.readers[kernel] if kernel in self.repeated else kernel
        return -(-largest(own.domain[1]) // self.lines(own))

    @property
    def repeated_flops(self) -> float:
        times = ((k, self.calls(k) * self.lines(k) / largest(k.domain[1])) for k in self.repeated)
        return sum(kernel.flops * max(count - 1, 0) for kernel, count in times)

    def _window(self, repeated: Kernel) -> Slide:
        uses = self._inner_uses(self.readers[repeated])
        return next(window for value, window in uses if value in repeated.writes)

    @cached_property
    def rings(self) -> dict[Value, int]:
        """The lines in each. The run's other values are whole, or last for one tick."""
        rings: dict[Value, int] = {}
        for kernel in self.run:
            for value, window in self._inner_uses(kernel):
                maker, reader = self.makers[value], kernel
                if kernel in self.repeated:
                    reader, outer = self.readers[kernel], self._window(kernel)
                    before = window.before + window.stride * outer.before
                    window = Slide(2, window.stride * outer.stride, before)
                paces = self.paces[maker], self.paces[reader]
                is_in_step = window == Slide() and paces[0] == paces[1]
                if not (is_in_step or value in self.wholes or maker in self.repeated):
                    needs = _ring_lines(*paces, window, self.height), rings.get(value, 0)
                    rings[value] = int(min(max(*needs, self.lines(maker)), largest(value.shape[1])))
        return rings

    @cached_property
    def held(self) -> dict[Value, TensorType]:
        """What memory has of each value that is not whole."""
        inner = (value for value in self.makers if value not in self.wholes)
        lines = {value: self.rings.get(value) or self.lines(self.makers[value]) for value in inner}
        return {v: replace(v.type, shape=(1, n, *v.shape[2:])) for v, n in lines.items()}

    def kernels(self) -> list[Kernel]:
        memory = {value: Value(type) for value, type in self.held.items()}
        whole = (value for value in self.makers if value not in memory and not value.stored_as)
        samples = Loop(
            SAMPLE, self.run[0].domain[0], (*whole, *map(memory.__getitem__, self.rings))
        )
        loops = samples, Loop(TICK, self.ticks)
        banded = []
        for kernel in self.run:
            spans = [self._span(self.readers[kernel] if kernel in self.repeated else kernel)]
            # Where each value that lasts for one tick starts.
            firsts: dict[Value, Size] = dict.fromkeys(
                memory.keys() - self.rings.keys(), spans[0].first.size
            )
            for one in self.repeated:
                firsts |= dict.fromkeys(one.writes, self._window(one).start(spans[0].first.size))
            if kernel in self.repeated:
                start, lines = (
                    firsts[kernel.writes[0]],
                    self._window(kernel).sources(spans[0].lines),
                )
                names = Length("window_line", 1), Length("window_lines", self.lines(kernel))
                spans.append(Span(*names, start, start + lines, largest(kernel.domain[1])))
            own = _BandOfKernel(kernel, memory, firsts).kernel(spans[-1])
            banded.append(replace(own, scopes=(*loops, *spans)))
        return banded

    def _span(self, kernel: Kernel) -> Span:
        start, stop = (self.paces[kernel].made((TICK.size + n) * self.height) for n in range(2))
        names = Length("line", 1), Length("lines", self.lines(kernel))
        return Span(*names, start, stop, largest(kernel.domain[1]))


class _BandOfKernel(Rewrite):
    def __init__(
        self, whole: Kernel, memory: dict[Value, Value], firsts: dict[Value, Size]
    ) -> None:
        super().__init__()
        self.whole, self.memory, self.firsts = whole, memory, firsts
        self.known: dict[tuple[Op, Size, Size] | Op, Op] = {}

    def kernel(self, span: Span) -> Kernel:
        whole, first, count = self.whole, span.first.size, span.lines
        writes = [self._lines(value, first, count) for value in whole.writes]
        for result, value in zip(writes, whole.writes, strict=True):
            write_to(result, self._view(value, first, count))
        anchor = self.known[whole.anchor, first, count] if whole.anchor else None
        if anchor and anchor.results[0] not in writes and anchor.results[0].type == writes[0].type:
            write_to(anchor.results[0], writes[0])  # where tiles of channels would add it up
        domain = (1, count, *whole.domain[2:])
        return replace(whole, domain=domain, anchor=anchor, ops=(*self.ops,), writes=(*writes,))

    def _lines(self, value: Value, first: Size, count: Size) -> Value:
        op = value.op
        if not op or value not in self.whole.computed:
            return self._view(value, first, count)
        if (op, first, count) not in self.known:
            self.known[op, first, count] = self._op_on_lines(op, first, count)
        return self.known[op, first, count].results[op.results.index(value)]

    def _op_on_lines(self, op: Op, first: Size, count: Size) -> Op:
        primitive, window = op.primitive, _slide(op)
        if _reads_anywhere(op):
            return self.add(op, TakeLines(first, count), [self._sample(op.results[0])])
        if isinstance(primitive, Fill):
            shape = primitive.shape
            lines = (1, count, *shape[2:]) if shape[:1] == self.whole.domain[:1] else shape
            return self.add(op, replace(primitive, shape=lines), [])
        first, count = window.start(first), window.sources(count)
        operands = [
            self._lines(one, first, count) if _follows(op, number) else self._sample(one)
            for number, one in enumerate(op.operands)
        ]
        if window.before or window.after:
            height, is_max = largest(op.operands[0].shape[1]), isinstance(primitive, MaxPool)
            padding = PadLines(first, height, -inf if is_max else 0)
            operands[0] = self.add(op, padding, operands[:1]).results[0]
            primitive = _unpadded(primitive)
        if op is self.whole.anchor:
            operands = [self.through_prologue(op, one) for one in operands]
        return self.add(op, primitive, operands)

    def _sample(self, value: Value) -> Value:
        """All that the sample has of it."""
        op = value.op
        if not op or value not in self.whole.computed:
            return self._view(value, 0, None) if value.type.is_batched else value
        if op not in self.known:
            own = op.primitive
            if isinstance(own, Fill) and value.type.is_batched:
                own = replace(own, shape=with_axis(own.shape, 0, 1))
            self.known[op] = self.add(op, own, [*map(self._sample, op.operands)])
        return self.known[op].results[op.results.index(value)]

    def _view(self, value: Value, first: Size, count: Size | None) -> Value:
        shape = value.shape if count is None else padded_to(value.shape, len(self.whole.domain))
        *rows, columns = map(largest, shape)
        in_line, wrap = prod(rows[2:]), 0
        home = self.memory.get(value, value)
        if home is value:
            start = SAMPLE.size * (prod(rows[1:]) * value.type.is_batched) + first * in_line
        elif value in self.firsts:
            start = (first - self.firsts[value]) * in_line  # type: ignore[operator]
        else:
            start, wrap = first * in_line, largest(home.shape[1]) * in_line
        own = (1, *shape[1:]) if count is None else (1, count, *shape[2:])
        return view(home, own, Part(columns, start, wrap=wrap))
