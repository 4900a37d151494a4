"""Losses. Each is a mean over its targets."""

from dataclasses import dataclass
from typing import Literal

from compiler.layers.arguments import Configured, Fraction, Integer, Positive
from compiler.layers.base import axis_within, fixed_size
from compiler.layers.site import Arranged
from compiler.primitives import losses
from compiler.primitives.base import Tensor
from compiler.primitives.elementwise import Elementwise, divide
from compiler.primitives.normalization import softmax
from compiler.primitives.reduction import mean_to
from compiler.scalar.expression import Scalar, variable, where
from compiler.scalar.functions import softplus
from compiler.sizes import Shape

Target = tuple[Literal["float32", "int32"], Shape]


class Loss(Configured):
    def target(self, output: Shape) -> Target:
        """The type and shape of one sample's target. Raises Refusal for an unfit output."""
        return "float32", output

    def classes(self, output: Shape) -> int | None:
        """How many classes there are, where targets are classes."""
        return None

    def on_scores(self) -> "Loss":
        """The same loss, given the scores before the model's last `sigmoid` or `softmax`."""
        return self

    def element(self, x: Scalar, target: Scalar) -> Scalar:
        raise NotImplementedError

    def lower(self, output: Arranged, target: Arranged) -> Tensor:
        formula = Elementwise(self.element(variable(0), variable(1)), self.name, ())
        return mean_to(formula(output.tensor, target.in_order(output.order).tensor), ())


class ClassLoss(Loss):
    ignore_index: int
    axis: int

    def target(self, output: Shape) -> Target:
        self.classes(output)
        axis = self.axis % len(output)
        return "int32", output[:axis] + output[axis + 1 :]

    def classes(self, output: Shape) -> int:
        return fixed_size(self.name, output, axis_within(output, self.axis))

    def lower(self, output: Arranged, target: Arranged) -> Tensor:
        scores = output.with_last(self.axis)
        axis = scores.order[-1]
        labels = target.in_order([own - (own > axis) for own in scores.order[:-1]]).tensor
        return self._lower_rows(scores.tensor, labels)

    def _lower_rows(self, scores: Tensor, labels: Tensor) -> Tensor:
        return divide(*losses.negative_log_likelihood(scores, labels, self.ignore_index, 0, None))


@dataclass(frozen=True)
class CrossEntropy(ClassLoss):
    name = "cross_entropy"
    label_smoothing: Fraction = 0.0
    ignore_index: Integer = -100
    axis: Integer = -1

    def _lower_rows(self, scores: Tensor, labels: Tensor) -> Tensor:
        logs = softmax(scores, logarithm=True)
        return divide(
            *losses.negative_log_likelihood(
                logs, labels, self.ignore_index, self.label_smoothing, None
            )
        )


@dataclass(frozen=True)
class Nll(ClassLoss):
    name = "nll"
    ignore_index: Integer = -100
    axis: Integer = -1

    def on_scores(self) -> Loss:
        return CrossEntropy(ignore_index=self.ignore_index, axis=self.axis)


class Mse(Loss):
    name = "mse"

    def element(self, x: Scalar, target: Scalar) -> Scalar:
        return (x - target) * (x - target)


class L1(Loss):
    name = "l1"

    def element(self, x: Scalar, target: Scalar) -> Scalar:
        return abs(x - target)


@dataclass(frozen=True)
class Huber(Loss):
    name = "huber"
    delta: Positive = 1.0

    def element(self, x: Scalar, target: Scalar) -> Scalar:
        error, delta = abs(x - target), self.delta
        return where(error < delta, error * error * 0.5, (error - delta / 2) * delta)


class Bce(Loss):
    """Takes logits."""

    name = "bce"

    def element(self, x: Scalar, target: Scalar) -> Scalar:
        return (1 - target) * softplus(x) + target * softplus(-x)
