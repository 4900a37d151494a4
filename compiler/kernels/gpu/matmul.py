"""Batched products of two activations. A block takes one tile of one matrix.

When the tiles are too few to occupy the device, blocks split the terms and a second launch adds
their sums up in order.
"""

from __future__ import annotations

from compiler.kernels.gpu.bands import own_sample
from compiler.kernels.gpu.block import Block, Grids, clamped, tiles
from compiler.kernels.gpu.epilogue import Element
from compiler.kernels.gpu.matrix import Matrix
from compiler.kernels.gpu.product import Terms, multiply
from compiler.kernels.gpu.run import run_length
from compiler.kernels.gpu.splits import Splits
from compiler.kernels.gpu.tiling import Layout, Problem, choose_tile
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Value
from compiler.primitives.matmul import BatchedProduct, ProductSizes
from compiler.sizes import Shape, is_ragged, largest, most_elements
from compiler.tir.builder import Condition, Index, both, choose, divide, let
from compiler.tir.cursor import Sizes
from compiler.tir.summation import LONGEST_UNCUT_PRODUCT


def batched_product(grids: Grids) -> None:
    primitive: BatchedProduct = grids.primitive
    left, right = grids.anchor.operands
    sizes = primitive.sizes(left.shape, right.shape)
    # As factors, both have their terms for columns.
    sides = (left, primitive.transposes_left), (right, not primitive.transposes_right)
    down, across = (Layout(not turned, run_length(value.type.columns)) for value, turned in sides)
    copies = most_elements(sizes.batch)
    most_rows, most_terms, most_columns = map(largest, sizes[1:])
    problem = Problem(copies, most_rows, most_columns, most_terms, down, across, may_split=True)
    tile, ways = choose_tile(grids.target, problem)
    splits, bands = Splits(grids, ways), tiles(most_rows, tile.rows)
    with grids.subroutine([ways, copies, bands, tiles(most_columns, tile.columns)]) as block:
        split, copy, band, strip = block.place
        own = _Matrices(block, sizes, copy)
        rows, terms, columns = (let(own.sizes.size(size)) for size in sizes[1:])
        by_row, by_column = (own.matrix(value, turned) for value, turned in sides)
        first_row, first_column = band * tile.rows, strip * tile.columns
        first, turns, _, _ = splits.terms(split, terms, tile)
        # A block with nothing to multiply must still leave its part of any column sums.
        has_columns = isinstance(columns, int) or first_column < columns
        has_work = both(own.is_real, first_row < rows, has_columns)
        is_long = most_terms > ways * LONGEST_UNCUT_PRODUCT
        for _ in block.unless_idle(has_work):
            products = multiply(
                block,
                tile,
                by_row.rows(first_row, rows),
                by_column.rows(first_column, columns),
                Terms(first, choose(has_work, turns, 0), terms, is_long),
                run_length(sizes.columns),
            )
            splits.finish_tile(products, split, own.relocate, copy * bands + band, copies * bands)
    if ways > 1:
        splits.add_up()


class _Matrices:
    """A block's own in each tensor, or if the call has fewer, ones that stand in for them."""

    def __init__(self, block: Block, sizes: ProductSizes, copy: Index) -> None:
        self._block, self._axes, batch = block, len(sizes.batch), sizes.batch
        self._sample: Sample | None = None
        is_own_sample: Condition = True
        if is_ragged(*batch, *sizes[1:]):
            sample, copy = divide(copy, most_elements(batch[1:]))
            self._sample, is_own_sample = own_sample(block, batch[:1], sample)
            batch = batch[1:]
        self.sizes: Sizes = self._sample or block
        self._number, is_own = clamped(copy, let(self.sizes.count(batch)), most_elements(batch))
        self.is_real = both(is_own_sample, is_own)

    def matrix(self, value: Value, is_transposed: bool) -> Matrix:
        start = (self._block.pointer(value) + self._start(value.shape)).shared()
        columns = value.type.columns
        return Matrix(start, let(self.sizes.size(columns)), run_length(columns), is_transposed)

    def relocate(self, element: Element) -> Element:
        row = self._start(self._block.kernel.domain[:-1]) + element.row
        return element._replace(row=row, is_real=self.is_real, sample=self._sample)

    def _start(self, shape: Shape) -> Index:
        """The elements before it, in a tensor whose first axes count matrices."""
        start = self._number * self.sizes.count(shape[self._axes :])
        return self._sample.start(shape) + start if self._sample else start
