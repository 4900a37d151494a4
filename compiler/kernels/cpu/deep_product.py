"""A transposed dense product whose sums are too long for L2 to hold one panel's weights.

The sums of a block of rows and outputs stay at hand instead, while chunks of the terms go by.
"""

from __future__ import annotations

from collections.abc import Sequence

from compiler.kernels.cpu.epilogue import SHORT_BLOCK_ROWS, Epilogue
from compiler.kernels.cpu.prefetch import BlockPrefetch
from compiler.kernels.cpu.products import form_for
from compiler.kernels.cpu.stage import Band, ChannelPairs, Reading, Stage
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.tile import Form, Rows, block_sizes, multiply
from compiler.kernels.cpu.weights import Panels
from compiler.kernels.geometry import Factors, Images
from compiler.kernels.point import Point
from compiler.kernels.tiling import FLOAT_BYTES, even_block, row_tile
from compiler.optimise.graph import Op
from compiler.primitives.contraction import ConvolveTransposed
from compiler.sizes import most_elements
from compiler.targets import Target
from compiler.tir import bfloat
from compiler.tir.builder import (
    Index,
    Interval,
    between,
    blocks,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
    minimum,
)
from compiler.tir.memory import Lanes, Pointer, cover

_LEAST_ROWS = 48  # fewer make one band in any case, and so read each weight once
_LEAST_OUTPUTS = 32  # of a panel that keeps the multipliers busy
_WORDS_IN_CHUNK = 128  # the quickest of 128, 192 and 256 on a Zen 5
_MOST_ROWS = 512  # whose products take 50 times as long as transposing their weights
# In multiplications, for one vector.
_STAGING_COST, _TRANSPOSING_COST = 12, 16


def is_deep(op: Op, target: Target) -> bool:
    if not isinstance(op.primitive, ConvolveTransposed) or target.backend != "cpu":
        return False
    filter = op.primitive.filter
    is_dense = not filter.window and filter.groups == 1 and filter.inputs >= _LEAST_OUTPUTS
    words = filter.outputs // form_for(target, filter.inputs).terms_in_word
    is_long = words * _LEAST_OUTPUTS * FLOAT_BYTES > target.l2
    return is_dense and is_long and most_elements(op.results[0].shape[:-1]) >= _LEAST_ROWS


def deep_product(team: Team) -> None:
    with team.subroutine() as worker:
        _DeepProduct(worker).run()


class _DeepProduct:
    """source [rows, terms] by weights [terms, outputs], which are stored the other way."""

    def __init__(self, worker: Worker) -> None:
        self.worker, target = worker, worker.target
        ((self.source, weights, filter, _),) = Factors.of(worker.team.anchor)
        self.terms, self.outputs = filter.outputs, filter.inputs
        self.form = form_for(target, self.outputs)
        most = _WORDS_IN_CHUNK * self.form.terms_in_word
        self.chunk = even_block(self.terms, most, 2 * bfloat.WIDTH)
        self.panels = panels = Panels(worker, weights, filter, True, self.form, chunk=self.chunk)
        rows = most_elements(self.source.shape[:-1])
        (self.tile,) = row_tile(target, len(panels.columns), (rows,), (rows,))
        fitting = target.l2 // 4 // (_WORDS_IN_CHUNK * FLOAT_BYTES)
        self.band = even_block(rows, min(_MOST_ROWS, fitting), self.tile)
        self.panel_sums = self.band * panels.outputs
        self.held = even_block(panels.count, target.l2 // 2 // (self.panel_sums * FLOAT_BYTES))
        self.sums = worker.scratch("sums", self.held * self.panel_sums)
        reading = Reading((1, self.band, 1), self.chunk, (self.tile - 1, 0, 0), is_scattered=True)
        kind = ChannelPairs if self.form is Form.PAIRS else Stage
        self.stage = kind(worker, "source", Images.of(self.source, filter), reading)
        self.epilogue = Epilogue(worker)

    def run(self) -> None:
        worker, panels = self.worker, self.panels
        rows = let(worker.count(self.source.shape[:-1]), "rows")
        setup = _STAGING_COST / panels.outputs, _TRANSPOSING_COST / self.tile
        tiles, my_panels = worker.threads_grid(ceil_divide(rows, self.tile), panels.count, setup)
        # Tasks take whole blocks if they can, which repeats no work.
        my_blocks = Interval(0, ceil_divide(my_panels.last - my_panels.first, self.held))
        my_blocks, tiles = worker.cut(my_blocks, tiles, -(-self.band // (2 * self.tile)))
        edges = (minimum(my_panels.first + edge * self.held, my_panels.last) for edge in my_blocks)
        start, stop = (let(minimum(edge * self.tile, rows)) for edge in tiles)
        for first, count in blocks(*Interval(*map(let, edges)), self.held):
            for row, steps in blocks(start, stop, self.band):
                self._run_block(Band(0, 1, row, steps), Interval(first, first + count))

    def _run_block(self, band: Band, own: Interval) -> None:
        panels = self.panels
        for term, terms in blocks(0, self.terms, self.chunk):
            number = divide(term, self.chunk)[0]
            source = self.stage.fill_block(band, number, self.chunk, self.terms)
            words = let(ceil_divide(terms, self.form.terms_in_word), "words")
            for panel in between(*own, "panel"):
                is_last = equal(panel + 1, own.last)
                ahead = self._prefetch_weights(
                    choose(is_last, own.first, panel + 1), term + choose(is_last, self.chunk, 0)
                )
                multiply(
                    source,
                    panels.prepare_chunk(panel, term, words),
                    self._sums_of(panel - own.first),
                    [Rows(band.steps, self.tile, self.stage.step_down, panels.outputs)],
                    [panels.depth._replace(extent=words, most=panels.depth.extent)],
                    panels.columns,
                    accumulate=term > 0,
                    whole_sum=self.terms,
                    form=self.form,
                    before_tile=[ahead],
                )
        for panel in between(*own, "panel"):
            for width in block_sizes(panel, panels.outputs, self.outputs):
                self._finish(band, self._sums_of(panel - own.first), panel, width)

    def _prefetch_weights(self, panel: Index, term: Index) -> BlockPrefetch:
        """A chunk has a run of words in each of a few stored panels."""
        panels, filter = self.panels, self.panels.filter
        pitch = filter.words.count(filter.depth) * filter.panel
        word = filter.words.word_of(panel * panels.outputs)
        corner = divide(term, filter.panel)[0], word * filter.panel
        size = -(-self.chunk // filter.panel) + 1, filter.words.count(panels.outputs) * filter.panel
        return BlockPrefetch(self.worker, panels.value, corner, size, self.band // self.tile, pitch)

    def _sums_of(self, place: Index) -> Pointer:
        return (self.sums + place * self.panel_sums).shared()

    def _finish(self, band: Band, sums: Pointer, panel: Index, width: int) -> None:
        worker, outputs = self.worker, self.panels.outputs
        column, (result,) = let(panel * outputs, "column"), worker.team.anchor.results
        for first, count in blocks(0, band.steps, SHORT_BLOCK_ROWS):

            def locate(place: Sequence[Index], lanes: Lanes, first: Index = first) -> Point:
                own = sums + (first + place[0]) * outputs - column
                known = {result: own.load(Lanes(lanes.start, lanes.width))}
                row = let(band.step + first + place[0], "row")
                return Point(worker, worker.kernel.domain, row, lanes, known)

            self.epilogue.finish(cover(width, worker.lanes, column), [count], locate)
