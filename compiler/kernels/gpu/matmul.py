"""Batched products of two activations. A block takes one tile of one matrix.

When the tiles are too few to occupy the device, blocks split the terms and a second launch adds
their sums up in order.
"""

from __future__ import annotations

from compiler.kernels.gpu.block import Block, Grids, clamped, tiles
from compiler.kernels.gpu.epilogue import Element
from compiler.kernels.gpu.matrix import Matrix
from compiler.kernels.gpu.product import Terms, multiply
from compiler.kernels.gpu.run import run_length
from compiler.kernels.gpu.splits import Splits
from compiler.kernels.gpu.tiling import Layout, Problem, choose_tile
from compiler.optimise.graph import Value
from compiler.primitives.matmul import BatchedProduct
from compiler.sizes import largest, most_elements
from compiler.tir.builder import Index, choose, let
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
        rows, terms, columns = (let(block.size(size)) for size in sizes[1:])
        matrix, is_own = clamped(copy, let(block.count(sizes.batch)), copies)
        by_row, by_column = (_matrix(block, value, matrix, turned) for value, turned in sides)
        first_row, first_column = band * tile.rows, strip * tile.columns
        first, turns, _, _ = splits.terms(split, terms, tile)
        # A block with nothing to multiply must still leave its part of any column sums.
        turns = choose(is_own, choose(first_row < rows, turns, 0), 0)
        products = multiply(
            block,
            tile,
            by_row.rows(first_row, rows),
            by_column.rows(first_column, columns),
            Terms(first, turns, terms, is_long=most_terms > ways * LONGEST_UNCUT_PRODUCT),
            run_length(sizes.columns),
        )

        def relocate(element: Element) -> Element:
            return element._replace(row=matrix * rows + element.row, is_real=is_own)

        splits.finish_tile(products, split, relocate, copy * bands + band, copies * bands)
    if ways > 1:
        splits.add_up()


def _matrix(block: Block, value: Value, number: Index, is_transposed: bool) -> Matrix:
    rows, columns = (let(block.size(size)) for size in value.shape[-2:])
    start = (block.pointer(value) + number * rows * columns).shared()
    return Matrix(start, columns, run_length(value.type.columns), is_transposed)
