"""A spectrogram's frames, from the signal to the filters' sums without leaving fast memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compiler.kernels.fourier import Crew, Transform, whole_number
from compiler.kernels.frame import Draft, Frame
from compiler.kernels.point import Operand, Point
from compiler.kernels.samples import Sample
from compiler.primitives.spectrum import Framed, SpectrogramBack, Tables
from compiler.tir.builder import Index, between, choose, equal, let, maximum, minimum, when
from compiler.tir.memory import SCALAR, Lanes, Pointer, Variable
from compiler.tir.vector import Vec, shuffle, transpose


class Frames:
    """Some rows of the result, one in each lane. Lanes may repeat a row."""

    def __init__(self, draft: Draft, frame: Frame, crew: Crew, rows: Sequence[Index]) -> None:
        self.op, self.frame, self.crew, self.rows = draft.anchor, frame, crew, rows
        self.framed: Framed = draft.primitive
        self.tables = Tables(*map(frame.pointer, self.op.operands[1 : 1 + len(Tables._fields)]))

    def compute(self) -> None:
        spectrum = self._transform("spectrum")
        self._read_signal(spectrum)
        spectrum.run()
        (self._go_back if isinstance(self.framed, SpectrogramBack) else self._filter)(spectrum)

    def _read_signal(self, spectrum: Transform) -> None:
        """A run of taps from each frame is transposed, to lay the frames side by side."""
        taps, width = self.framed.slide.taps, self.crew.width
        spans = [*map(self._span, self.rows)]
        for run in self.crew.each(-(-taps // width)):
            by_frame = []
            for signal, row, start, stop in spans:
                lanes = Lanes(let(start + run * width), width)
                lanes = lanes.only((lanes.columns >= 0) & (lanes.columns < Vec.index(stop)))
                by_frame.append(lanes.filled(signal.row(row, lanes), 0).shared())
            for tap, values in enumerate(transpose(by_frame)):
                tap = let(run * width + tap, "tap")
                for _ in when(taps % width == 0 or tap < taps):
                    spectrum.put(tap, values * (self.tables.taper + tap).load())
        for spare in self.crew.each(self.framed.size - taps):
            spectrum.put(taps + spare, 0)

    def _span(self, row: Index) -> tuple[Operand, Index, Index, Index]:
        """A frame's signal, its row there, its first column, and the end of those that exist."""
        domain, slide = self.frame.kernel.domain, self.framed.slide
        sample = Sample.holding(self.frame, domain[:-1], row)
        *leading, number = Point(self.frame, domain, row, SCALAR, sample=sample).position
        signal = Operand(self.frame, self.op.operands[0], sample)
        start = let(number * slide.stride - slide.before, "start")
        stop = let(minimum(start + slide.taps, signal.extents[-1]), "stop")
        return signal, let(signal.row_at(leading)), start, stop

    def _filter(self, spectrum: Transform) -> None:
        for filter in self.crew.each(self.framed.filters):
            total = Variable(Vec.constant(0, width=self.crew.width), "total")
            for side in range(2):
                for bin, slopes in self._bins(filter + side):
                    total.add(spectrum.frequency(bin).power * (slopes + side).load())
            self._store(filter, self.framed.filters, total.current)

    def _go_back(self, spectrum: Transform) -> None:
        """The transpose of a transform is, by Hartley's identity, the same transform again.

        It takes the sum and the difference of each frequency's two parts, and gives them likewise.
        """
        size, filters, back = self.framed.size, self.framed.filters, self._transform("adjoint")
        for run in self.crew.each(filters + 1):
            rising, falling = map(self._adjoint, (minimum(run, filters - 1), maximum(run - 1, 0)))
            for bin, slopes in self._bins(run):
                weight = (rising * slopes.load() + falling * (slopes + 1).load()).shared()
                own, mirror = spectrum.frequency(bin), let(choose(equal(bin, 0), 0, size - bin))
                back.put(mirror, weight * (own.real - own.imaginary))
                sides = Vec.index(choose(equal(bin, mirror), 2, 1)).astype("float32")
                back.put(bin, weight * (own.real + own.imaginary) * sides)
        back.run()
        for tap in self.crew.each(taps := self.framed.slide.taps):
            own = back.frequency(let(minimum(tap, size - tap)))
            sign = Vec.index(choose(2 * tap > size, -1, 1)).astype("float32")
            taper = (self.tables.taper + tap).load()
            self._store(tap, taps, (own.real + own.imaginary * sign) * taper)

    def _bins(self, run: Index) -> Iterator[tuple[Index, Pointer]]:
        first, last = (whole_number(self.tables.runs + (run + edge)) for edge in range(2))
        for bin in between(first, last, "bin"):
            yield bin, self.tables.slopes + 2 * bin

    def _transform(self, name: str) -> Transform:
        return Transform(self.crew, name, self.framed.size, self.tables.places, self.tables.roots)

    def _adjoint(self, filter: Index) -> Vec:
        column = self.frame.pointer(self.op.operands[-1]) + let(filter)
        by_frame = [(column + row * self.framed.filters).load() for row in self.rows]
        return shuffle(by_frame, range(self.crew.width)).shared()

    def _store(self, column: Index, columns: int, values: Vec) -> None:
        values, first = values.shared(), self.frame.pointer(self.op.results[0]) + column
        for lane, row in enumerate(self.rows):
            (first + row * columns).store(shuffle([values], [lane]))
