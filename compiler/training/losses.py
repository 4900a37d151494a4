"""Losses: layers that give a mean over the whole batch, or else a value for each element."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Annotated, ClassVar, Literal

from compiler.layers.arguments import (
    Configured,
    Fraction,
    Integer,
    Number,
    Positive,
    Refusal,
    Value,
    expected,
    one_or_more,
    real,
    show,
)
from compiler.layers.base import Layer, axis_within, common_size, fixed_size
from compiler.layers.site import Arranged, Site
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import (
    Count,
    Elementwise,
    Formula,
    Position,
    affine,
    divide,
    multiply,
)
from compiler.primitives.losses import negative_log_likelihood
from compiler.primitives.matmul import BatchedProduct
from compiler.primitives.movement import reshape
from compiler.primitives.normalization import softmax
from compiler.primitives.reduction import RowSum, Total, mean_to, sum_to
from compiler.scalar.expression import Scalar, variable, where
from compiler.scalar.functions import clamp, rsqrt, softplus
from compiler.sizes import Shape, Size

Target = tuple[Literal["float32", "int32"], Shape]

_read_weights = one_or_more(real("at least 0", lambda number: number >= 0))


def _read_reduction(value: Value) -> Value:
    if value not in ("mean", "none"):
        raise expected('"mean" or "none"', value, 'to add up, write sum(...) around a "none"')
    return value


Reduction = Annotated[Literal["mean", "none"], _read_reduction]


@dataclass(frozen=True)
class Loss(Configured, ABC):
    takes_probabilities: ClassVar[bool] = False  # as an f32 target

    @property
    def is_mean(self) -> bool:
        return getattr(self, "reduction", "mean") == "mean"

    def target(self, output: Shape, dtype: str | None = None) -> Target:
        """The type and shape of one sample's target. Raises Refusal for an unfit output."""
        return "float32", output

    def classes(self, output: Shape) -> int | None:
        """How many classes there are, where targets are classes."""
        return None

    def on_scores(self) -> "Loss":
        """The same loss, given the scores before the model's last `sigmoid` or `softmax`."""
        return self

    @abstractmethod
    def lower(self, term: "Term", site: Site, output: Arranged, target: Arranged) -> Arranged: ...


def _for_all_samples(mean: Tensor) -> Arranged:
    return Arranged.plain(reshape(mean, [1]))


@dataclass(frozen=True)
class Term(Layer):
    """A loss applied to an output and a target."""

    arity = 2
    loss: Loss
    target_type: str
    reads_scores: bool = False  # from before a `sigmoid` or `softmax`
    # The tensors that the runtime gives it, if any.
    class_weights: str | None = None
    divisor: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.loss.name)

    def takes_indices(self, source: int) -> bool:
        return source == 1 and isinstance(self.loss, ClassLoss)

    def infer(self, *sources: Shape) -> Shape:
        """Axes of size 1 come and go, but no other is stretched."""
        output, given = sources
        _, wanted = self.loss.target(output, self.target_type)
        failure = f"`{self.name}` cannot compare {show(output)} with {show(given)}"
        rule = f"as {self.target_type[0]}32, its second value must be {show(wanted)}"
        sizes = [[size for size in shape if size != 1] for shape in (wanted, given)]
        if len(sizes[0]) != len(sizes[1]):
            raise Refusal(failure, help=rule)
        for pair in zip(*sizes, strict=True):
            common_size(pair, failure, rule)
        return () if self.loss.is_mean else self.loss.target(output)[1]

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        output, target = sources
        loss = self.loss.on_scores() if self.reads_scores else self.loss
        return loss.lower(self, site, output, self.fitted(output.shape, target))

    def fitted(self, output: Shape, target: Arranged) -> Arranged:
        _, shape = self.loss.target(output, self.target_type)
        if target.shape == shape:
            return target
        rows = target.row_major().tensor
        return Arranged.plain(reshape(rows, [rows.shape[0], *shape]))


def _read_class_weights(value: Value) -> Value:
    if isinstance(value, tuple):
        return _read_weights(value)
    if value != "balanced":
        raise expected('a list with a number for each class, or "balanced"', value)
    return value


ClassWeights = Annotated[tuple[float, ...] | Literal["balanced"] | None, _read_class_weights]


@Formula
def _given_or_own(given: Scalar, own: Scalar) -> Scalar:
    return where(given > 0, given, own)


class ClassLoss(Loss):
    ignore_index: int
    axis: int
    weight: ClassWeights
    reduction: Reduction

    def target(self, output: Shape, dtype: str | None = None) -> Target:
        classes, axis = self.classes(output), self.axis % len(output or [1])
        if isinstance(self.weight, tuple) and len(self.weight) != classes:
            message = f"`weight` has {len(self.weight)} numbers, but there are {classes} classes"
            raise Refusal(message, argument="weight")
        if dtype != "float32":
            return "int32", output[:axis] + output[axis + 1 :]
        if not self.takes_probabilities:
            help = "declare it as i32, or use `cross_entropy` for probabilities"
            raise Refusal(f"`{self.name}` takes classes, but its target is f32", help=help)
        return "float32", output

    def classes(self, output: Shape) -> int:
        return fixed_size(self.name, output, axis_within(output, self.axis))

    def class_weights(self, term: Term, site: Site, classes: Size) -> Tensor | None:
        if term.class_weights:
            return site.storage.given(term.class_weights, (classes,))
        return site.storage.constant(self.weight) if isinstance(self.weight, tuple) else None

    def _of_classes(
        self, term: Term, site: Site, logs: Arranged, target: Arranged, smoothing: float = 0
    ) -> Arranged:
        """The classes are on the last axis of the logarithms' tensor."""
        labels = self.labels(logs, target)
        weights = self.class_weights(term, site, logs.tensor.type.columns)
        parts, divisor = negative_log_likelihood(
            logs.tensor, labels, self.ignore_index, smoothing, weights
        )
        return self.combined(term, site, logs.holding(parts), divisor)

    def labels(self, rows: Arranged, target: Arranged) -> Tensor:
        """One for each of those rows."""
        return target.in_order([own - (own > rows.order[-1]) for own in rows.order[:-1]]).tensor

    def combined(self, term: Term, site: Site, parts: Arranged, divisor: Tensor) -> Arranged:
        """Each row of the parts adds up to its loss."""
        if not self.is_mean:
            return parts.reduced(parts.order[-1:], sum_to)
        total = Total()(parts.tensor)
        if term.divisor:
            divisor = _given_or_own(site.storage.given(term.divisor, ()), divisor)
        return _for_all_samples(divide(total, divisor))


@dataclass(frozen=True)
class CrossEntropy(ClassLoss):
    name = "cross_entropy"
    takes_probabilities = True
    label_smoothing: Fraction = 0.0
    ignore_index: Integer = -100
    axis: Integer = -1
    weight: ClassWeights = None
    reduction: Reduction = "mean"

    def lower(self, term: Term, site: Site, output: Arranged, target: Arranged) -> Arranged:
        scores, smoothing = output.with_last(self.axis), self.label_smoothing
        logs = scores.holding(softmax(scores.tensor, logarithm=True))
        if term.target_type == "int32":
            return self._of_classes(term, site, logs, target, smoothing)
        even = smoothing / self.classes(output.shape)
        shares = affine(target.in_order(logs.order).tensor, factor=smoothing - 1, offset=-even)
        if weights := self.class_weights(term, site, logs.tensor.type.columns):
            shares = multiply(shares, weights)
        if not self.is_mean:
            return logs.holding(multiply(logs.tensor, shares)).reduced(logs.order[-1:], sum_to)
        rows = shares.beside(Count(shares.shape[:-1]))
        return _for_all_samples(divide(Total()(multiply(logs.tensor, shares)), rows))


@dataclass(frozen=True)
class Nll(ClassLoss):
    name = "nll"
    ignore_index: Integer = -100
    axis: Integer = -1
    weight: ClassWeights = None
    reduction: Reduction = "mean"

    def on_scores(self) -> Loss:
        return CrossEntropy(0.0, self.ignore_index, self.axis, self.weight, self.reduction)

    def lower(self, term: Term, site: Site, output: Arranged, target: Arranged) -> Arranged:
        return self._of_classes(term, site, output.with_last(self.axis), target)


class ElementLoss(Loss):
    """A formula of each element and its target."""

    formula: ClassVar[Callable[..., Scalar]]

    def lower(self, term: Term, site: Site, output: Arranged, target: Arranged) -> Arranged:
        operands = output.tensor, target.in_order(output.order).tensor, *self._extra(site, output)
        expression = self.formula(*map(variable, range(len(operands))))
        arguments = tuple(pair for pair in vars(self).items() if pair[0] != "reduction")
        each = Elementwise(expression, self.name, arguments)(*operands)
        return _for_all_samples(mean_to(each, ())) if self.is_mean else output.holding(each)

    def _extra(self, site: Site, output: Arranged) -> tuple[Tensor, ...]:
        return ()


@dataclass(frozen=True)
class Mse(ElementLoss):
    name = "mse"
    reduction: Reduction = "mean"

    def formula(self, x: Scalar, target: Scalar) -> Scalar:
        return (x - target) * (x - target)


@dataclass(frozen=True)
class L1(ElementLoss):
    name = "l1"
    reduction: Reduction = "mean"

    def formula(self, x: Scalar, target: Scalar) -> Scalar:
        return abs(x - target)


@dataclass(frozen=True)
class Huber(ElementLoss):
    name = "huber"
    delta: Positive = 1.0
    reduction: Reduction = "mean"

    def formula(self, x: Scalar, target: Scalar) -> Scalar:
        error, delta = abs(x - target), self.delta
        return where(error < delta, error * error * 0.5, (error - delta / 2) * delta)


@dataclass(frozen=True)
class Bce(ElementLoss):
    """Takes logits. `pos_weight` is one number, or one for each entry of the last axis."""

    name = "bce"
    takes_probabilities = True
    pos_weight: Annotated[tuple[float, ...], _read_weights] = ()
    reduction: Reduction = "mean"

    def target(self, output: Shape, dtype: str | None = None) -> Target:
        if len(self.pos_weight) > 1 and output[-1:] != (len(self.pos_weight),):
            raise Refusal(
                f"`pos_weight` has {len(self.pos_weight)} numbers, for scores of {show(output)}",
                argument="pos_weight",
                help="give one number, or one for each entry of the last axis",
            )
        return "float32", output

    def formula(self, x: Scalar, target: Scalar, weight: Scalar | None = None) -> Scalar:
        positive = target * (weight or self.pos_weight[0]) if self.pos_weight else target
        return (1 - target) * softplus(x) + positive * softplus(-x)

    def _extra(self, site: Site, output: Arranged) -> tuple[Tensor, ...]:
        if len(self.pos_weight) <= 1:
            return ()
        later_axes = len(output.order) - output.place(-1)
        weights = site.storage.constant(self.pos_weight)
        return (reshape(weights, [len(self.pos_weight), *[1] * later_axes]),)


@Formula
def _inverse_norm(squares: Scalar) -> Scalar:
    """As `functional.normalize`, which divides by at least 1e-12."""
    return rsqrt(clamp(squares, 1e-24, inf))


@dataclass(frozen=True)
class Contrastive(Loss):
    name = "contrastive"
    scale: Number = 20.0

    def target(self, output: Shape, dtype: str | None = None) -> Target:
        if dtype is None:
            raise Refusal("`contrastive` needs two values", help="write contrastive(left, right)")
        if len(output) != 1:
            help = "pool it first, as with mean(x, 0)"
            raise Refusal(f"`contrastive` takes vectors, not {show(output)}", help=help)
        return "float32", output

    def lower(self, term: Term, site: Site, output: Arranged, target: Arranged) -> Arranged:
        left, right = (
            multiply(x, _inverse_norm(RowSum()(multiply(x, x))))
            for x in (output.tensor, target.tensor)
        )
        scores = affine(BatchedProduct(False, True)(left, right), factor=self.scale)
        own = scores.beside(Position(scores.shape[:1]))
        parts, count = negative_log_likelihood(softmax(scores, logarithm=True), own, -1, 0, None)
        return _for_all_samples(divide(Total()(parts), count))
