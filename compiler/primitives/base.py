"""Tensors, and the kinds of primitive that the optimiser tells apart.

Every tensor is dense and row-major. Its last axis is its *columns*, along which kernels vectorise;
the other axes together are its *rows*.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeVar

from compiler.sizes import Shape, Size, Varying, most_elements

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec

BFLOAT16 = "bfloat16"  # only in memory: kernels load and store it as float32
ITEM_BYTES = {
    "uint8": 1,
    "int16": 2,
    BFLOAT16: 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "float64": 8,
}
BIT = "uint1"  # 32 elements share a word


def bytes_for(elements: int, dtype: str) -> int:
    if dtype == BIT:
        return -(-elements // 32) * ITEM_BYTES["int32"]
    return elements * ITEM_BYTES[dtype]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: str = "float32"

    @property
    def columns(self) -> Size:
        return self.shape[-1] if self.shape else 1

    @cached_property
    def elements(self) -> int:
        return most_elements(self.shape)

    @property
    def bytes(self) -> int:
        return bytes_for(self.elements, self.dtype)

    @property
    def is_batched(self) -> bool:
        return any(isinstance(size, Varying) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Tracer(Protocol):
    """Records the primitives that are applied to its tensors."""

    def apply(self, primitive: Primitive, operands: Sequence[Tensor]) -> tuple[Tensor, ...]: ...


@dataclass(frozen=True, eq=False)
class Tensor:
    type: TensorType
    tracer: Tracer
    handle: Any  # the tracer's own name for it
    needs_gradient: bool = False  # it may depend on a trained parameter

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def beside(self, leaf: Leaf) -> Tensor:
        """A tensor made from nothing, in the same trace as this one."""
        return self.tracer.apply(leaf, ())[0]


Partials: TypeAlias = Sequence[Tensor | None]
Operand = TypeVar("Operand")  # a tensor, or whatever stands for one in a later stage


@dataclass(frozen=True)
class Primitive(ABC):
    """An operation. One with a kernel of its own derives from this class directly."""

    @property
    def name(self) -> str:
        return "".join(f"_{c.lower()}" if c.isupper() else c for c in type(self).__name__)[1:]

    @abstractmethod
    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        """The types of the results. Only the first is differentiated."""

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        """The operands' adjoints, in order. Those that are None or left off have none.

        Each is then summed over the axes along which its operand was broadcast.
        """
        raise NotImplementedError(f"`{self.name}` has no gradient rule")

    def flops(self, *operands: TensorType) -> int:
        return self.infer(*operands)[0].elements

    def attributes(self) -> dict[str, object]:
        return dict(vars(self))

    @property
    def constants_text(self) -> str:
        def show(value: object) -> str:
            return f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else str(value)

        return ", ".join(f"{name}={show(value)}" for name, value in self.attributes().items())

    # How many leading operands its kernel can compute as it reads them, instead of loading them.
    fused_operands: ClassVar[int] = 0
    # Those of them that it computes only about once for each element.
    operands_read_once: ClassVar[tuple[int, ...]] = ()
    # Whether its kernel can hand each result on to elementwise work, instead of storing it.
    takes_epilogue: ClassVar[bool] = False

    # How many of its last operands it changes in part, to give them back as its last results.
    caches: ClassVar[int] = 0

    # Whether its elements differ by their position, even when its operands' do not.
    depends_on_place: ClassVar[bool] = False

    def read_in_place(self, operands: Sequence[Operand]) -> Sequence[Operand]:
        """Those whose elements its kernel has done with by the time that it writes their places."""
        return ()

    def results(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return operands[0].tracer.apply(self, operands)

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.results(*operands)[0]


@dataclass(frozen=True)
class Leaf(Primitive):
    """A tensor that follows from its shape alone. It is computed wherever it is needed."""

    shape: Shape

    @abstractmethod
    def element(self, at: Cursor) -> Vec: ...


@dataclass(frozen=True)
class Gather(Primitive):
    """Each element of the results is a small computation on any elements of the operands."""

    fused_operands: ClassVar[int] = 1
    takes_epilogue: ClassVar[bool] = True

    @abstractmethod
    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]: ...


def broadcast_shape(*shapes: Shape) -> Shape:
    """NumPy's rule, for shapes that are known to agree."""
    rank = max(map(len, shapes))
    padded = [padded_to(shape, rank) for shape in shapes]
    return tuple(next((s for s in sizes if s != 1), 1) for sizes in zip(*padded, strict=True))


def padded_to(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
