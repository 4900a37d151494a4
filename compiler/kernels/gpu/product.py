"""One block's tile of a matrix product: operands staged in shared memory, sums in registers.

While a block multiplies one turn's terms, the loads of the next turn's are in flight. The sums end
in shared memory, from where any thread can take any of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.kernels.gpu import tensor_cores
from compiler.kernels.gpu.block import THREADS, Block, add_pairwise, clamped, or_zero, unrolled
from compiler.kernels.gpu.epilogue import Element, Portion, finish
from compiler.kernels.gpu.run import LONGEST_RUN, Fetched, load_run, run_length, store_run
from compiler.kernels.gpu.tiling import Layout, Tile
from compiler.optimise.graph import Value, needed
from compiler.optimise.kernel import Kernel
from compiler.tir.builder import (
    Condition,
    Index,
    choose,
    divide,
    let,
    loop,
    minimum,
    unravel,
    when,
)
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec


class Factor(NamedTuple):
    """One side of a product: its places are the result's rows, or else its columns."""

    fetch: Callable[[Any, Index, int], Fetched]  # a place and a term within range, and a length
    first: Index  # the tile's first place
    extent: Index
    layout: Layout
    find: Callable[[Index], Any] | None = None  # what `fetch` takes for a place, found only once


class Terms(NamedTuple):
    """Which terms to sum: whole turns from `first`, ignoring any from `extent` on."""

    first: Index
    turns: Index
    extent: Index
    is_long: bool = False  # then each turn is summed from zero, to keep rounding errors small


def layout_of(kernel: Kernel, value: Value, runs_along_terms: bool, channels: int) -> Layout:
    """Of an operand with a prologue, whose rows are cut into groups of so many channels."""
    tensors = {source for source in kernel.sources([value]) if source.shape == value.shape}
    operations = len(needed(kernel.ops, [value]))
    return Layout(runs_along_terms, run_length(channels), max(len(tensors), 1), operations)


class _Stage:
    """A factor's way from device memory, through registers and shared memory, to the products."""

    def __init__(
        self, block: Block, tile: Tile, factor: Factor, memory: Pointer, places: int
    ) -> None:
        self.factor, self.memory, self.places, self.depth = factor, memory, places, tile.depth
        self.along_terms = factor.layout.runs_along_terms
        self.lines, columns, self.pitch = tile.staged_shape(places, factor.layout)
        self.length = min(factor.layout.length, places * tile.depth // THREADS)
        self.down = THREADS * self.length // columns
        self.line, run = divide(block.thread, columns // self.length)
        self.offset = let(run * self.length)
        self.in_flight: list[tuple[Fetched, Condition]] = []
        lines = [first + self.line for first in range(0, self.lines, self.down)]
        order = 1 if self.along_terms else -1
        self.runs = [(line, self.offset)[::order] for line in lines]  # by place and term
        self.lengths = (1, self.length)[::order]
        self.found = [factor.find(self._clamped(place)) for place, _ in self.runs if factor.find]

    def fetch(self, first_term: Index, terms: Index) -> None:
        self.in_flight = []
        for number, (place, term) in enumerate(self.runs):
            place = self.found[number] if self.found else self._clamped(place)
            term, is_real = clamped(first_term + term, terms, self.depth, self.lengths[1])
            self.in_flight.append((self.factor.fetch(place, term, self.length), is_real))

    def _clamped(self, place: Index) -> Index:
        factor = self.factor
        return clamped(factor.first + place, factor.extent, self.places, self.lengths[0])[0]

    def publish(self) -> None:
        start = (self.memory + (self.line * self.pitch + self.offset)).shared()
        for number, (fetched, is_real) in enumerate(self.in_flight):
            elements = [or_zero(is_real, element) for element in fetched()]
            store_run(start + number * self.down * self.pitch, elements)

    def place(self, thread: Index, own: int, number: Index) -> Index:
        """Of one of a thread's own, such that a warp's loads are wide and use different banks."""
        length = 1 if self.along_terms else min(own, LONGEST_RUN)
        run, within = divide(number, length)
        return (run * (self.places // own) + thread) * length + within

    def fragment(self, thread: Index, own: int, first_term: Index, terms: int) -> Pointer:
        """Load [a thread's own places, adjacent terms] into registers."""
        registers = Pointer.allocate(own * terms, "float32", "fragment")
        length = terms if self.along_terms else min(own, LONGEST_RUN)
        for number in unrolled(own if self.along_terms else own // length):
            number = number if self.along_terms else number * length
            for term in unrolled(1 if self.along_terms else terms):
                where = self.place(thread, own, number), first_term + term
                line, offset = where if self.along_terms else where[::-1]
                loaded = load_run(self.memory + (line * self.pitch + offset), length)
                for lane, element in enumerate(loaded):
                    apart = lane if self.along_terms else lane * terms
                    (registers + (number * terms + term + apart)).store(element)
        return registers


class _ThreadSums:
    """A thread's sums on the ordinary cores: each of its own rows by each of its own columns."""

    def __init__(self, block: Block, tile: Tile, left: _Stage, right: _Stage) -> None:
        self.tile, self.left, self.right = tile, left, right
        self.rows, self.columns = tile.thread_rows, tile.thread_columns
        self.part, self.down, self.across = self._locate(block.thread)
        self.sums = self._zeros("sums")

    def _locate(self, thread: Index) -> Sequence[Index]:
        tile = self.tile
        return unravel(thread, [tile.slices, tile.rows // self.rows, tile.columns // self.columns])

    def _zeros(self, name: str) -> Pointer:
        registers = Pointer.allocate(self.tile.sums, "float32", name)
        for number in unrolled(self.tile.sums):
            (registers + number).store(0)
        return registers

    def _fragments(self, offset: Index, terms: int) -> Iterator[tuple[Pointer, Pointer]]:
        tile = self.tile
        for step in unrolled(tile.depth // tile.slices // tile.step):
            first = let((step * tile.slices + self.part) * tile.step + offset)
            yield (
                self.left.fragment(self.down, self.rows, first, terms),
                self.right.fragment(self.across, self.columns, first, terms),
            )

    def multiply(self, starts_anew: bool) -> None:
        """Add one turn's products, either one by one or as a sum of their own."""
        turn_sums = self._zeros("turn_sums") if starts_anew else self.sums
        self._add_products(turn_sums)
        for number in unrolled(self.tile.sums if starts_anew else 0):
            (self.sums + number).add((turn_sums + number).load())

    def _add_products(self, sums: Pointer) -> None:
        terms = self.tile.step
        for lefts, rights in self._fragments(0, terms):
            for term in unrolled(terms):
                for row, column in self._pairs():
                    factor = (lefts + (row * terms + term)).load()
                    product = factor * (rights + (column * terms + term)).load()
                    (sums + (row * self.columns + column)).add(product)

    def _pairs(self) -> Iterator[tuple[Index, Index]]:
        for row in unrolled(self.rows):
            for column in unrolled(self.columns):
                yield row, column

    def store(self, memory: Pointer) -> None:
        """As [slice, row, column]."""
        for row, column in self._pairs():
            line = self.part * self.tile.rows + self.left.place(self.down, self.rows, row)
            start = memory + line * (self.tile.columns + LONGEST_RUN)
            for across, total in self._held(row * self.columns + column):
                (start + self.right.place(across, self.columns, column)).store(total.load())

    def _held(self, number: Index) -> list[tuple[Index, Pointer]]:
        """For one of its rows and columns: each sum, and the thread that loads that column."""
        return [(self.across, self.sums + number)]


class _WarpSums(_ThreadSums):
    """On tensor cores, where a quad of threads takes the place of one."""

    def _locate(self, thread: Index) -> Sequence[Index]:
        tile, places = self.tile, tensor_cores.PLACES
        warps = tile.rows // self.rows // places, tile.columns // self.columns // places
        part, down, across, quad, self.member = unravel(
            thread, [tile.slices, *warps, places, tensor_cores.QUAD]
        )
        self.first_across = let(across * places)
        return part, let(down * places + quad), let(self.first_across + quad)

    def _add_products(self, sums: Pointer) -> None:
        for lefts, rights in self._fragments(self.member * 2, 2):
            tensor_cores.add_products(sums, lefts, rights, self.rows, self.columns)

    def _held(self, number: Index) -> list[tuple[Index, Pointer]]:
        first = self.first_across + self.member * 2
        return [(first + half, self.sums + (number * 2 + half)) for half in (0, 1)]


@dataclass(frozen=True)
class Products:
    """A finished tile, dealt out to the threads so that a warp's runs are adjacent."""

    block: Block
    tile: Tile
    memory: Pointer
    left: Factor
    right: Factor
    length: int  # of a run

    @property
    def width(self) -> int:
        return self.tile.columns // self.length

    @property
    def count(self) -> int:
        return self.tile.rows * self.width // THREADS

    def locate(self, number: Index) -> Element:
        row, column = self._place(number)
        left, right, tile = self.left, self.right, self.tile
        row, is_own_row = clamped(left.first + row, left.extent, tile.rows)
        column, is_own = clamped(right.first + column, right.extent, tile.columns, self.length)
        return Element(row, column, is_own_row, is_own)

    def totals(self, number: Index) -> list[Vec]:
        row, column = self._place(number)
        pitch = self.tile.columns + LONGEST_RUN
        first = (self.memory + (row * pitch + column)).shared()
        starts = range(0, self.tile.slices * self.tile.rows * pitch, self.tile.rows * pitch)
        parts = [load_run(first + start, self.length) for start in starts]
        return [add_pairwise(lane) for lane in zip(*parts, strict=True)]

    def finish(self, relocate: Callable[[Element], Element], band: Index, bands: int) -> None:
        """Run the epilogue, given the way from the matrix to the kernel's domain."""
        result = self.block.grids.anchor.results[0]
        portion = Portion(
            self.count,
            self.length,
            self.width,
            lambda number: relocate(self.locate(number)),
            lambda number, _: {result: self.totals(number)},
        )
        finish(self.block, lambda _: portion, band, bands)

    def store(
        self,
        place: Callable[[Index, Index], Pointer],
        relocate: Callable[[Element], Element] = lambda element: element,
    ) -> None:
        """Write what lies within the matrix, given where each row and column goes."""
        for number in unrolled(self.count):
            element = relocate(self.locate(number))
            for _ in when(element.counts):
                store_run(place(element.row, element.column), self.totals(number))

    def _place(self, number: Index) -> tuple[Index, Index]:
        lane, run = divide(self.block.thread, self.width)
        return number * (THREADS // self.width) + lane, run * self.length


def multiply(
    block: Block, tile: Tile, left: Factor, right: Factor, terms: Terms, length: int
) -> Products:
    """`length` is of the result's runs. A block's second product needs at least one turn."""
    memory = block.shared("tile", tile.shared_floats(left.layout, right.layout))
    rows = _Stage(block, tile, left, memory, tile.rows)
    columns = _Stage(block, tile, right, memory + rows.lines * rows.pitch, tile.columns)
    sums = (_WarpSums if tile.on_tensor_cores else _ThreadSums)(block, tile, rows, columns)
    # Tensor cores truncate as they add, which would bias even a sum of moderate length.
    starts_anew = terms.is_long or tile.on_tensor_cores

    def fetch(turn: Index) -> None:
        for stage in (rows, columns):
            stage.fetch(let(terms.first + turn * tile.depth), terms.extent)

    def publish(is_wanted: Condition = True) -> None:
        block.barrier()
        for _ in when(is_wanted):
            rows.publish()
            columns.publish()
        block.barrier()

    if isinstance(terms.extent, int) and terms.extent <= tile.depth:
        fetch(0)
        publish()
        sums.multiply(starts_anew)
        block.barrier()
    else:
        turns = let(terms.turns, "turns")
        # Each round multiplies what the one before it staged, so that no code is written twice.
        for turn in loop(choose(turns > 0, turns + 1, 0), "turn"):
            # The last fetches in vain: a branch would make the products wait for the loads.
            fetch(minimum(turn, turns - 1))
            for _ in when(turn > 0):
                sums.multiply(starts_anew)
            publish(turn < turns)
    sums.store(memory)
    block.barrier()
    length = min(length, tile.rows * tile.columns // THREADS)
    return Products(block, tile, memory, left, right, length)
