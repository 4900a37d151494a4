"""The units of work that threads share, in images that need not all be of one size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from compiler.kernels.frame import Frame
from compiler.kernels.samples import Sample
from compiler.sizes import Shape, is_ragged
from compiler.tir.builder import (
    Condition,
    Index,
    Interval,
    ceil_divide,
    divide,
    let,
    maximum,
    minimum,
    when,
    while_loop,
)
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec


class Run(NamedTuple):
    """Adjacent units of one image."""

    sample: Sample
    image: Index  # within the sample
    first: Index
    count: Index
    is_last: Condition = False  # of its share


class Units:
    """Each of `images`, whose first axis is the batch's, has `lines`, of which `size` are a unit.

    A unit is all of an image if `size` is None.
    """

    def __init__(self, frame: Frame, images: Shape, lines: Shape, size: int | None = 1) -> None:
        self.frame, self.images, self.lines, self.size = frame, images, lines, size
        self.is_ragged = bool(images) and is_ragged(*images, *lines)
        # What threads share. Ragged, that is lines, and a unit goes with its first.
        self.count: Index
        if self.is_ragged:
            self.count = frame.count(images + lines)
        else:
            self._in_image = let(ceil_divide(frame.count(lines), size), "units") if size else 1
            self.count = frame.count(images) * self._in_image

    def runs(self, share: Interval, most: int) -> Iterator[Run]:
        """Walk a share of `count`, up to `most` units at a time."""
        cursor = Variable(Vec.index(share.first), "unit")
        for _ in while_loop(cursor.current.expr < share.last):
            at = let(cursor.current.expr, "unit")
            run, passed = (self._ragged_run if self.is_ragged else self._run)(at, share.last, most)
            for _ in when(run.count > 0 if self.is_ragged else True):
                yield run._replace(is_last=at + passed >= share.last)
            cursor.add(Vec.index(passed))

    def _run(self, unit: Index, last: Index, most: int) -> tuple[Run, Index]:
        image, first = divide(unit, self._in_image)
        count = let(minimum(most, self._in_image - first, last - unit), "count")
        sample, image = divide(image, self.frame.count(self.images[1:]))
        return Run(Sample(self.frame, sample), image, let(first, "first"), count), count

    def _ragged_run(self, line: Index, last: Index, most: int) -> tuple[Run, Index]:
        shape = self.images + self.lines
        sample = Sample.holding(self.frame, shape, line)
        lines = let(sample.count(self.lines), "lines")
        image, own = divide(line - sample.start(shape), lines)
        own, size = let(own, "line"), self.size or lines
        first, stop = (ceil_divide(edge, size) for edge in (own, minimum(lines, own + last - line)))
        count = let(maximum(minimum(most, stop - first), 0), "count")
        return Run(sample, image, first, count), minimum((first + count) * size, lines) - own
