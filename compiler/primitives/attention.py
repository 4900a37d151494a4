"""Scaled dot-product attention, and the rotation that gives its queries and keys positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from compiler.primitives.base import Gather, Partials, Primitive, Tensor, TensorType
from compiler.primitives.elementwise import Coordinate, Formula
from compiler.primitives.movement import reshape
from compiler.scalar import functions
from compiler.scalar.expression import Scalar
from compiler.sizes import Size, largest, longest

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec


class Columns(NamedTuple):
    """Where the heads of q, k or v lie side by side."""

    tensor: int
    first: int = 0


@dataclass(frozen=True)
class Attention(Primitive):
    """Of q [batch, T, heads * D], and k and v [batch, S, kv_heads * D].

    They are three operands, or if `is_packed` the columns of one. With dropout, the four
    `Site.random_keys` follow them.
    """

    heads: int
    kv_heads: int  # each serves a group of adjacent heads
    head_size: int
    scale: float
    causal: bool = False  # query t sees no key after key t
    window: int = 0  # unless 0: nor any before key t - window + 1
    is_packed: bool = False
    dropout: float = 0

    @property
    def tensors(self) -> int:
        return 1 if self.is_packed else 3

    @property
    def columns(self) -> tuple[Columns, Columns, Columns]:
        if not self.is_packed:
            return Columns(0), Columns(1), Columns(2)
        keys = self.heads * self.head_size
        return Columns(0), Columns(0, keys), Columns(0, keys + self.kv_heads * self.head_size)

    @property
    def first_query(self) -> Size:
        """Its position among the keys."""
        return 0

    def lengths(self, tensors: Sequence[TensorType]) -> tuple[Size, Size]:
        """T and S."""
        return tensors[0].shape[1], tensors[self.columns[1].tensor].shape[1]

    def _products(self, tensors: Sequence[TensorType]) -> int:
        """The multiplications of q by k."""
        queries, keys = map(largest, self.lengths(tensors))
        rows = largest(tensors[0].shape[0]) * self.heads * queries
        return rows * min(keys, self.window or keys) * self.head_size


@dataclass(frozen=True)
class Attend(Attention):
    """Gives [batch, T, heads * D], and what the gradient needs of the softmax.

    That is [batch, heads, 2, T]: each query's highest score, in the back end's own unit, and one
    over the sum of its weights relative to that.
    """

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        batch, queries, _ = operands[0].shape
        mixed = TensorType((batch, queries, self.heads * self.head_size))
        return mixed, TensorType((batch, self.heads, 2, queries))

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        mixed, softmax = results
        return AttendBack(**vars(self)).results(*operands, softmax, mixed, adjoint)

    def flops(self, *operands: TensorType) -> int:
        return 4 * self._products(operands)


@dataclass(frozen=True)
class AttendBack(Attention):
    """Also takes `Attend`'s second result, its first, and that one's adjoint.

    Gives the adjoint of each tensor. It computes the probabilities again, so none are kept.
    """

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[: self.tensors]

    def flops(self, *operands: TensorType) -> int:
        return 10 * self._products(operands)


@dataclass(frozen=True)
class Rotate(Gather):
    """Turns the pairs of x [batch, T, heads, 2, D / 2], given cosines and sines [T, D / 2]."""

    backwards: bool = False

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (operands[0],)

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        return (Rotate(not self.backwards)(adjoint, *operands[1:]),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        x, cosines, sines = operands
        _, time, _, half = at.position
        partner = x.row(at.row + 1 - 2 * half, at.lanes)
        sign = at.number(1 - 2 * half if self.backwards else 2 * half - 1).astype("float32")
        turned = partner * (sines.row(time, at.lanes) * sign)
        return (x.row(at.row, at.lanes) * cosines.row(time, at.lanes) + turned,)


@Formula
def _cosine(time: Scalar, frequency: Scalar) -> Scalar:
    return functions.cos(time.astype("float32") * frequency)


@Formula
def _sine(time: Scalar, frequency: Scalar) -> Scalar:
    return functions.sin(time.astype("float32") * frequency)


def rotate(x: Tensor, frequencies: Tensor) -> Tensor:
    """x is [batch, T, heads * D], and the frequencies [D / 2] are radians for each position.

    Layers with equal lengths and frequencies share one table of angles, made once in a call.
    """
    batch, length, width = x.shape
    pairs = frequencies.type.elements
    time = x.beside(Coordinate((longest(length), 1), axis=-2))
    paired = reshape(x, [batch, length, width // (2 * pairs), 2, pairs])
    return reshape(Rotate()(paired, _cosine(time, frequencies), _sine(time, frequencies)), x.shape)
