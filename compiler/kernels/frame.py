"""A generated function's view of its kernel: pointers and sizes, as arguments made on demand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, prod
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

from compiler.kernels.samples import start_of
from compiler.optimise.graph import Op, Value
from compiler.optimise.kernel import Kernel
from compiler.primitives.base import BFLOAT16, BIT
from compiler.primitives.starts import Starts
from compiler.sizes import Shape, Size, evaluate, is_ragged
from compiler.targets import Target
from compiler.tir.bfloat import RoundingPointer
from compiler.tir.bits import BitPointer
from compiler.tir.builder import Function, Index, round_up
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec


class Argument(NamedTuple):
    """What a caller passes: a tensor by slot, a length by name, memory by offset, or the task."""

    kind: Literal[
        "tensor", "length", "scratch", "partial",
        "thread", "threads", "thread_stride", "task", "tasks", "task_stride", "round",
    ]  # fmt: skip
    key: int | str = 0


class CallSizes(Protocol):
    """What is known of a call outside its kernels, as well as in them."""

    @property
    def threads(self) -> Index: ...

    def longest(self, size: Size) -> Index: ...


Rounds: TypeAlias = Callable[[CallSizes], Index]


@dataclass(frozen=True, eq=False)
class Subroutine:
    """One function of a routine. All of its tasks end before the next subroutine's begin."""

    function: Any
    arguments: tuple[Argument, ...]
    is_solo: bool = False  # it is one task
    rounds: Rounds | None = None  # how often it runs, each time to its end


@dataclass(frozen=True, eq=False)
class Routine:
    """The code of a kernel."""

    name: str
    subroutines: tuple[Subroutine, ...]
    scratch: int = 0  # bytes for each thread, which end with its tasks' partial results
    overread: int = 0  # bytes past a tensor's end that it may load and then ignore
    tasks: int = 0  # how many its work is worth, among all threads
    most_tasks: int = 1  # for each thread
    task_bytes: int = 0  # of one task's partial results
    overreads_operands: bool = False  # its anchor's, and not only its scratch


class ScratchTooLarge(Exception):
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


class Draft:
    """A routine under construction: its subroutines so far, and their shared scratch memory."""

    most_scratch_bytes: ClassVar[float] = inf

    def __init__(self, kernel: Kernel, slots: Mapping[Value, int], target: Target) -> None:
        self.kernel, self.slots, self.target = kernel, slots, target
        self.subroutines: list[Subroutine] = []
        self.scratch_bytes = 0
        self._scratch_offsets: dict[str, int] = {}

    @property
    def anchor(self) -> Op:
        assert self.kernel.anchor
        return self.kernel.anchor

    @property
    def primitive(self) -> Any:
        return self.anchor.primitive

    def reserve(self, name: str, size: int, alignment: int) -> Argument:
        """The same name gives the same memory in every subroutine."""
        if name not in self._scratch_offsets:
            self._scratch_offsets[name] = self.scratch_bytes
            self.scratch_bytes += round_up(size, alignment)
            self.require_room(self.scratch_bytes)
        return Argument("scratch", self._scratch_offsets[name])

    def require_room(self, scratch_bytes: int) -> None:
        if scratch_bytes > self.most_scratch_bytes:
            raise ScratchTooLarge(self.kernel)


class Frame(Function):
    def __init__(self, kernel: Kernel, slots: Mapping[Value, int], target: Target) -> None:
        super().__init__()
        self.kernel, self.slots, self.target = kernel, slots, target
        self.arguments: dict[Argument, Any] = {}

    def pointer(self, value: Value) -> Pointer:
        assert not value.is_scattered, f"{self.kernel.name} needs whole rows in order"
        root, part = self.root_pointer(value), value.part
        return root + self.size(part.row * part.pitch + part.column) if part else root

    def root_pointer(self, value: Value) -> Pointer:
        slot = self.slots[value]
        argument, name = Argument("tensor", slot), f"tensor{slot}"
        if value.type.dtype == BIT:
            return BitPointer(self.memory(argument, name, "int32").buffer, "int32")
        if value.type.dtype == BFLOAT16:
            return RoundingPointer(self.memory(argument, name, "int16").buffer, "float32")
        return self.memory(argument, name, value.type.dtype)

    def words_of(self, value: Value) -> Pointer:
        """A tensor of bfloat16 numbers, as pairs of neighbours."""
        return Pointer.to(self.pointer(value).address(), "float32")

    def memory(self, argument: Argument, name: str, dtype: str) -> Pointer:
        if argument not in self.arguments:
            self.arguments[argument] = Pointer.to(self.address(name, dtype), dtype)
        return self.arguments[argument]

    def number(self, argument: Argument) -> Index:
        if argument not in self.arguments:
            self.arguments[argument] = self.integer(str(argument.key or argument.kind))
        return self.arguments[argument]

    def rounded(self, value: Vec) -> Vec:
        """An op's result, with the bits that it would have in memory."""
        return value

    def size(self, size: Size) -> Index:
        """Its value in the current call. A ragged one must be asked of a `Sample`."""
        assert not is_ragged(size), f"{self.kernel.name} needs one value for {size}"
        return self.longest(size)

    def longest(self, size: Size) -> Index:
        return evaluate(size, lambda length: self.number(Argument("length", length.name)))

    def count(self, shape: Shape) -> Index:
        """Its elements in the current call. A ragged shape starts with the batch axis."""
        return start_of(self, shape, None) if is_ragged(*shape) else prod(map(self.size, shape))

    def starts(self) -> tuple[Pointer, Starts]:
        table = self.kernel.starts
        assert table and table.op and isinstance(table.op.primitive, Starts)
        return self.pointer(table), table.op.primitive
