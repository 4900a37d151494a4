"""Sums that several blocks split: each leaves a copy of the result, for a second launch to add."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from compiler.kernels.gpu.block import Block, Grids
from compiler.kernels.gpu.epilogue import Element
from compiler.kernels.gpu.product import Products, Terms
from compiler.kernels.gpu.sweep import sweep_sums
from compiler.kernels.gpu.tiling import Tile
from compiler.sizes import largest
from compiler.tir.builder import Index, ceil_divide, minimum
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec


class Splits(NamedTuple):
    grids: Grids
    ways: int

    def terms(self, split: Index, extent: Index, tile: Tile) -> Terms:
        """One split's part of a product's terms."""
        all_turns = ceil_divide(extent, tile.depth)
        each = ceil_divide(all_turns, self.ways)
        return Terms(split * each * tile.depth, minimum(each, all_turns - split * each), extent)

    def place(self, block: Block, split: Index, row: Index, column: Index) -> Pointer:
        """Where one split leaves its sum for one element of the anchor's result."""
        result = self.grids.anchor.results[0].type
        copies = block.scratch("copies", self.ways * result.elements)
        return copies + (split * result.elements + row * largest(result.columns) + column)

    def finish_tile(
        self,
        products: Products,
        split: Index,
        relocate: Callable[[Element], Element],
        band: Index,
        bands: int,
    ) -> None:
        """Leave the tile in its split's copy, or run the epilogue on it if the sums are whole."""
        if self.ways > 1:
            products.store(lambda *place: self.place(products.block, split, *place), relocate)
        else:
            products.finish(relocate, band, bands)

    def add_up(self) -> None:
        """The launch that adds the copies, and runs the epilogue."""

        def term(block: Block, element: Element, split: Index) -> Vec:
            return self.place(block, split, element.row, element.column).load()

        sweep_sums(self.grids, (self.ways,), term)
