"""Grids of thread blocks, and what the threads of a block can do together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from tvm import ir, tirx

from compiler.kernels.frame import Argument, Draft, Frame, Routine, Subroutine
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import ITEM_BYTES
from compiler.targets import Target
from compiler.tir.builder import (
    Condition,
    Index,
    allocate,
    ceil_divide,
    declare,
    divide,
    emit,
    expression,
    let,
    loop,
    minimum,
    scope,
    unravel,
    when,
)
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec

THREADS = 256  # in a block, unless a kernel asks otherwise
WARP = 32
SHARED_FLOATS = 48 * 1024 // 4  # that a block may declare
SCRATCH_ALIGNMENT = 256
GRAPH_SIZES = ("batch",)  # passed by value, so that each value needs a graph of its own
_MOST_SPARE_SCRATCH = 8 * 2**20
_WHOLE_WARP = -1  # as a mask of threads
_MOST_FOLDED = 8  # values that share a pair of barriers


@dataclass(frozen=True, eq=False, kw_only=True)
class GridSubroutine(Subroutine):
    """The grid suits the largest sizes. On smaller ones, some blocks find nothing to do."""

    blocks: int
    threads: int
    scratch: int  # how many bytes of its routine's it may touch


class Partials(NamedTuple):
    """Where blocks leave their float64 sums for one reduction, as [power, band, column]."""

    scratch: Argument
    bands: int
    columns: int

    def at(self, block: Block, power: int, band: Index, column: Index) -> Pointer:
        start = block.memory(self.scratch, "partials", "float64")
        return start + ((power * self.bands + band) * self.columns + column)


@dataclass(frozen=True, eq=False, kw_only=True)
class GridRoutine(Routine):
    subroutines: tuple[GridSubroutine, ...]
    partials: Mapping[int, Partials]  # that its last subroutine combines, by the reduction's number
    inherits_scratch: bool = False  # from the routine before it


class Grids(Draft):
    """The subroutines of one kernel, and the scratch memory through which they pass results."""

    def __init__(self, kernel: Kernel, slots: Mapping[Value, int], target: Target) -> None:
        super().__init__(kernel, slots, target)
        self.partials: dict[int, Partials] = {}

    @contextmanager
    def subroutine(self, extents: Sequence[int], threads: int = THREADS) -> Iterator[Block]:
        with Block(self, extents, threads) as block:
            place = unravel(block.index, extents)
            block.place = [
                own if extent > 1 else 0 for own, extent in zip(place, extents, strict=True)
            ]
            yield block
        self.subroutines.append(
            GridSubroutine(
                block.finish(),
                tuple(block.arguments),
                blocks=block.blocks,
                threads=threads,
                scratch=self.scratch_bytes,
            )
        )

    def routine(self) -> GridRoutine:
        # With room for a few kernels' scratch, those that are independent can run side by side.
        spare = min(3 * self.scratch_bytes, _MOST_SPARE_SCRATCH)
        subroutines = tuple(
            subroutine for subroutine in self.subroutines if isinstance(subroutine, GridSubroutine)
        )
        scratch = self.scratch_bytes + spare
        return GridRoutine(
            self.kernel.name, scratch=scratch, subroutines=subroutines, partials=self.partials
        )


class Block(Frame):
    """The code of one thread. Every thread of a block must reach each `barrier` and `fold`."""

    place: list[Index]  # of the block in its grid

    def __init__(self, grids: Grids, extents: Sequence[int], threads: int) -> None:
        super().__init__(grids.kernel, grids.slots, grids.target)
        self.grids, self.blocks, self.threads = grids, prod(extents), threads
        self.index, self.thread = grid_variables()
        self._shared: dict[str, Pointer] = {}
        self._lengths: dict[Argument, Index] = {}

    def finish(self) -> Any:
        return as_grid(super().finish(), (self.index, self.blocks), (self.thread, self.threads))

    def number(self, argument: Argument) -> Index:
        """A length is loaded as the thread starts, so that one graph serves every length."""
        if argument.key in GRAPH_SIZES:
            return super().number(argument)
        if argument not in self._lengths:
            name = str(argument.key)
            word, own = self.memory(argument, name, "int32").buffer, allocate(1, "int32", name)
            declare(tirx.BufferStore(own, tirx.BufferLoad(word, [0]), [0]))
            self._lengths[argument] = tirx.BufferLoad(own, [0])
        return self._lengths[argument]

    def unless_idle(self, has_work: Condition) -> Iterator[None]:
        """In a ragged kernel, a block with no work leaves, unless it owes zeros to a column sum."""
        return when(has_work if self.kernel.starts and not self.kernel.column_reductions else True)

    def rounded(self, value: Vec) -> Vec:
        """Left alone, nvcc would fuse its last product with a reader's sum, in some kernels."""
        if not isinstance(value.expr, tirx.Mul) or value.dtype != "float32":
            return value
        product = tirx.call_pure_extern("float32", "__fmul_rn", value.expr.a, value.expr.b)
        return Vec(product, "float32", 1)

    def shared(self, name: str, count: int, dtype: str = "float32") -> Pointer:
        """The same name gives the same memory."""
        if name not in self._shared:
            self._shared[name] = Pointer.allocate(count, dtype, name, "shared")
        return self._shared[name]

    def scratch(self, name: str, count: int, dtype: str = "float32") -> Pointer:
        """Device memory that all blocks and subroutines of the kernel see."""
        return self.memory(self.reserve(name, count, dtype), name, dtype)

    def reserve(self, name: str, count: int, dtype: str) -> Argument:
        return self.grids.reserve(name, count * ITEM_BYTES[dtype], SCRATCH_ALIGNMENT)

    @staticmethod
    def barrier() -> None:
        emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))

    def strided(self, count: Index, lanes: int) -> Iterator[Index]:
        """Loop over this thread's part of a range, which each run of `lanes` threads covers."""
        lane = divide(self.thread, lanes)[1]
        is_even = isinstance(count, int) and count % lanes == 0
        for turn in loop(ceil_divide(count, lanes), "turn"):
            index = let(turn * lanes + lane)
            for _ in when(is_even or index < count):
                yield index

    def fold(
        self,
        value: Vec,
        lanes: int,
        stride: int = 1,
        combine: Callable[[Vec, Vec], Vec] = Vec.__add__,
    ) -> Vec:
        """Combine the values of `lanes` threads that lie `stride` apart, for each of them."""
        return self.fold_each([value], lanes, stride, combine)[0]

    def fold_each(
        self,
        values: Sequence[Vec],
        lanes: int,
        stride: int = 1,
        combine: Callable[[Vec, Vec], Vec] = Vec.__add__,
    ) -> list[Vec]:
        """Within a warp by shuffles, and from there on through shared memory."""
        values = [value.shared() for value in values]
        while lanes > 1 and stride < WARP:
            values = [combine(value, _from_neighbour(value, stride)).shared() for value in values]
            lanes, stride = lanes // 2, stride * 2
        if lanes == 1:
            return values
        group, within = divide(self.thread, stride * lanes)
        start = let(group * (stride * lanes) + divide(within, stride)[1])
        dtype, size, folded = values[0].dtype, min(len(values), _MOST_FOLDED), []
        exchange = self.shared(f"exchange{size}_{dtype}", size * self.threads, dtype)
        for first in range(0, len(values), size):
            batch = values[first : first + size]
            arrays = [exchange + number * self.threads for number in range(len(batch))]
            self.barrier()
            for array, value in zip(arrays, batch, strict=True):
                (array + self.thread).store(value)
            self.barrier()
            for array in arrays:
                parts = [(array + (start + lane * stride)).load() for lane in range(lanes)]
                folded.append(add_pairwise(parts, combine))
        return folded


def _from_neighbour(value: Vec, distance: int) -> Vec:
    """The value of the thread whose number differs in one bit."""
    arguments = expression(_WHOLE_WARP), value.expr, expression(distance)
    return Vec(
        tirx.call_extern(value.dtype, "__shfl_xor_sync", *arguments), value.dtype, 1
    ).shared()


def add_pairwise(terms: Sequence[Vec], add: Callable[[Vec, Vec], Vec] = Vec.__add__) -> Vec:
    if len(terms) == 1:
        return terms[0].shared()
    half = len(terms) // 2
    return add(add_pairwise(terms[:half], add), add_pairwise(terms[half:], add)).shared()


def grid_variables() -> tuple[Index, Index]:
    return tirx.Var("block", "int32"), tirx.Var("thread", "int32")


def as_grid(function: Any, blocks: tuple[Index, int], threads: tuple[Index, int]) -> Any:
    """Bind each of the two variables to the hardware's, with its extent."""
    body = function.body
    for (variable, extent), tag in ((threads, "threadIdx.x"), (blocks, "blockIdx.x")):
        axis = tirx.IterVar(ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(axis, "thread_extent", tirx.IntImm("int32", extent), body)
    return function.with_body(body)


def unrolled(count: int, name: str = "u") -> Iterator[Index]:
    """A loop that the CUDA compiler writes out, so the arrays that it indexes become registers."""
    if count <= 1:
        yield from range(count)
        return
    variable = tirx.Var(name, "int32")
    with scope(lambda body: tirx.For(variable, 0, count, tirx.ForKind.UNROLLED, body)):
        yield variable


def clamped(index: Index, extent: Index, tile: int, run: int = 1) -> tuple[Index, Condition]:
    """An index of whole tiles that cover the extent: the nearest real one, and whether it is that.

    Reading a neighbour and ignoring it needs no branch, so many loads can be in flight at once.
    An index that starts a run of several elements stays a multiple of that.
    """
    if isinstance(extent, int) and extent % tile == 0:
        return let(index), True
    index = let(index)
    return let(minimum(index, extent - run)), index < extent


def or_zero(condition: Condition, value: Vec) -> Vec:
    if isinstance(condition, bool):
        return value if condition else Vec.constant(0, value.dtype)
    return Vec(condition, "bool", 1).select(value, 0)


def power_of_two(count: int, most: int) -> int:
    """The least that holds the count, up to `most`."""
    return min(1 << (max(count, 1) - 1).bit_length(), most)


def tiles(extent: int, size: int) -> int:
    return -(-extent // size)
