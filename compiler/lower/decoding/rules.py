"""For each primitive: how to make only some positions of its result, if that can be done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any, NamedTuple

from compiler.lower.decoding.recording import for_one_sample
from compiler.primitives.attention import Attend, Rotate
from compiler.primitives.base import Primitive, Tensor, TensorType
from compiler.primitives.cached import AttendCached, RecurCached
from compiler.primitives.contraction import Convolve, ConvolveTransposed
from compiler.primitives.elementwise import Coordinate, Count, Elementwise, Fill, Formula
from compiler.primitives.matmul import BatchedProduct
from compiler.primitives.movement import (
    Place,
    Reshape,
    Slice,
    TakeRows,
    Transpose,
    concatenate,
    crop,
)
from compiler.primitives.panels import TakePanelRows
from compiler.primitives.recurrence import Recur
from compiler.primitives.reduction import AxisMax, AxisSum, RowReduction
from compiler.scalar.expression import Scalar, where
from compiler.sizes import Shape, Size, Varying, largest, most_elements, with_axis


class Time(NamedTuple):
    length: Size  # of the text, as the spec has it
    position: Varying  # of a call's first token
    tokens: Varying  # in a call


@dataclass(frozen=True)
class Span:
    """The part of a tensor that belongs to a call's tokens, or to the last of them."""

    time: Time
    axis: int
    stride: int = 1  # indices for each position, as where heads are merged with time
    is_last: bool = False

    @property
    def start(self) -> Size:
        position, count = self.time.position, self.time.tokens
        return (position + count - 1 if self.is_last else position) * self.stride

    @property
    def size(self) -> Size:
        return self.stride if self.is_last else self.time.tokens * self.stride

    @property
    def of_all_tokens(self) -> Span:
        return replace(self, is_last=False)

    def on(self, axis: int) -> Span:
        return replace(self, axis=axis)

    def cut(self, shape: Shape) -> Shape:
        return with_axis(shape, self.axis, self.size)

    def last_of(self, x: Tensor) -> Tensor:
        """Given the span of all the call's tokens."""
        return Slice(self.axis, self.of_all_tokens.size - self.stride, self.stride)(x)

    def fits(self, size: Size, delay: int = 0) -> bool:
        """Whether an axis of this size has every position, but for the last `delay`."""
        needed = self.time.length * self.stride
        spare = size - (needed if isinstance(size, Varying) else largest(needed))  # type: ignore[operator]
        return isinstance(spare, int) and spare + delay >= 0


class Rewrite(NamedTuple):
    """`make` takes the operands' spans and then the caches, and gives the new caches last."""

    make: Primitive | Callable[..., Sequence[Tensor]]
    spans: Sequence[Span | None]  # None for a whole operand, as are those left off
    caches: Sequence[TensorType] = ()


@singledispatch
def rewrite(primitive: Primitive, span: Span, result: Shape, *operands: Shape) -> Rewrite | None:
    """None if the span may depend on later positions."""
    return None


def _rule(*kinds: type[Primitive]) -> Callable[[Any], None]:
    def register(function: Any) -> None:
        for kind in kinds:
            rewrite.register(kind, function)

    return register


@_rule(Elementwise)
def _broadcasting(primitive: Primitive, span: Span, result: Shape, *operands: Shape) -> Rewrite:
    def own(shape: Shape) -> Span | None:
        axis = span.axis + len(shape) - len(result)
        return span.on(axis) if axis >= 0 and shape[axis] != 1 else None

    return Rewrite(primitive, [*map(own, operands)])


@_rule(RowReduction, AxisSum, AxisMax)
def _reducing(primitive: Primitive, span: Span, result: Shape, x: Shape) -> Rewrite:
    """No span lies along an axis of size 1, and so along one that is reduced."""
    return Rewrite(primitive, [span])


@_rule(Fill)
def _fill(fill: Fill, span: Span, result: Shape) -> Rewrite:
    return Rewrite(replace(fill, shape=span.cut(result)), [])


@_rule(Coordinate)
def _coordinate(own: Coordinate, span: Span, result: Shape) -> Rewrite:
    offset = span.start * own.step if span.axis == own.axis % len(result) else 0
    return Rewrite(replace(own, shape=span.cut(result), start=own.start + offset), [])


@_rule(Reshape)
def _reshape(_: Reshape, span: Span, result: Shape, x: Shape) -> Rewrite | None:
    """Time must stay outermost among the axes that are merged or split."""
    step = span.stride * most_elements(result[span.axis + 1 :])
    for axis, size in enumerate(x):
        stride, rest = divmod(step, most_elements(x[axis + 1 :]))
        is_aligned = most_elements(x[:axis]) == most_elements(result[: span.axis])
        if is_aligned and largest(size) > 1 and not rest:
            return Rewrite(Reshape(span.cut(result)), [replace(span, axis=axis, stride=stride)])
    return None


@_rule(Transpose)
def _transpose(transpose: Transpose, span: Span, result: Shape, x: Shape) -> Rewrite:
    return Rewrite(transpose, [span.on(transpose.axes[span.axis])])


@_rule(Slice)
def _slice(cut: Slice, span: Span, result: Shape, x: Shape) -> Rewrite | None:
    if cut.axis != span.axis:
        return Rewrite(cut, [span])
    return Rewrite(lambda kept: [kept], [span]) if cut.start == 0 else None


@_rule(Place)
def _place(place: Place, span: Span, result: Shape, *pieces: Shape) -> Rewrite | None:
    """Along time, a first piece of fixed size delays the second."""
    if place.axis != span.axis:
        return Rewrite(place, [span] * len(pieces))
    delay = pieces[0][span.axis]
    if span.stride > 1 or place.starts != (0, delay) or not isinstance(delay, int):
        return None
    if not span.fits(pieces[1][span.axis], delay):
        return None

    def make(first: Tensor, x: Tensor, history: Tensor) -> Sequence[Tensor]:
        extended, history = _after(history, first, x, span)
        return crop(extended, span.axis, 0, span.size), history

    return Rewrite(make, [None, span], [TensorType(pieces[0], "float32")])


@_rule(TakeRows, TakePanelRows)
def _take(take: Primitive, span: Span, result: Shape, _: Shape, indices: Shape) -> Rewrite | None:
    return Rewrite(take, [None, span]) if span.axis < len(indices) else None


@_rule(Rotate)
def _rotate(rotate: Rotate, span: Span, result: Shape, *operands: Shape) -> Rewrite | None:
    return Rewrite(rotate, [span, span.on(0), span.on(0)]) if span.axis == 1 else None


@_rule(BatchedProduct)
def _product(product: BatchedProduct, span: Span, result: Shape, *operands: Shape) -> Rewrite:
    rows = len(result) - 2
    if span.axis < rows:
        return Rewrite(product, [span, span])
    if span.axis == rows:
        return Rewrite(product, [span.on(rows + product.transposes_left), None])
    return Rewrite(product, [None, span.on(rows + (not product.transposes_right))])


@_rule(ConvolveTransposed)
def _transposed(own: ConvolveTransposed, span: Span, result: Shape, *_: Shape) -> Rewrite | None:
    if own.filter.window or span.axis == len(result) - 1:
        return None
    return _by_weights(for_one_sample(replace(own, rows=span.cut(own.rows))), span)


@_rule(Convolve)
def _convolve(own: Convolve, span: Span, result: Shape, x: Shape, _: Shape) -> Rewrite | None:
    """A causal window keeps the rows that stand where its padding did."""
    window, axis = own.filter.window, span.axis
    if axis == len(result) - 1:
        return None
    if not window:
        return _by_weights(own, span)
    slide = window[axis - 1]
    reach = slide.dilation * (slide.taps - 1)
    delay = slide.before - reach
    if slide.stride > 1 or span.stride > 1 or delay < 0 or not span.fits(x[axis], delay):
        return None
    unpadded = with_axis(window, axis - 1, replace(slide, before=0, after=0))
    product = Convolve(replace(own.filter, window=unpadded))
    if not slide.before:
        return _by_weights(product, span)

    def make(x: Tensor, weights: Tensor, history: Tensor) -> Sequence[Tensor]:
        extended, history = _after(history, x.beside(Fill((), 0)), x, span)
        return product(crop(extended, axis, 0, span.size + reach), weights), history

    return Rewrite(make, [span], [TensorType(with_axis(x, axis, slide.before))])


def _by_weights(product: Primitive, span: Span) -> Rewrite:
    """Ahead of the head, few rows would save little, and need kernels of their own."""
    if not span.is_last:
        return Rewrite(product, [span])
    return Rewrite(lambda x, weights: [product(span.last_of(x), weights)], [span.of_all_tokens])


@Formula
def _resumed(position: Scalar, initial: Scalar, history: Scalar) -> Scalar:
    return where(position > 0, history, initial)


def _after(history: Tensor, initial: Tensor, x: Tensor, span: Span) -> tuple[Tensor, Tensor]:
    """The history followed by x, and the end of that as the next history."""
    earlier = _resumed(x.beside(Count((span.time.position,))), initial, history)
    extended = concatenate([earlier, x], span.axis)
    return extended, Slice(span.axis, span.size, history.shape[span.axis])(extended)


@_rule(Attend)
def _attend(attend: Attend, span: Span, result: Shape, *operands: Shape) -> Rewrite | None:
    if span.axis != 1 or span.stride > 1:
        return None
    if not attend.causal:  # as over learned keys, which are whole
        return None if attend.is_packed else Rewrite(attend, [span])
    if not span.fits(operands[-1][1]):
        return None
    cache = TensorType((1, largest(span.time.length), attend.kv_heads * attend.head_size))
    cached = AttendCached(**vars(attend), position=span.time.position)
    return Rewrite(cached, [span] * len(operands), [cache, cache])


@_rule(Recur)
def _recur(recur: Recur, span: Span, result: Shape, *operands: Shape) -> Rewrite | None:
    if recur.reverse or span.axis != 1 or span.stride > 1:
        return None
    cached = RecurCached(**vars(recur), position=span.time.position)
    return Rewrite(cached, [span], [TensorType((2, recur.filter.inputs))])
