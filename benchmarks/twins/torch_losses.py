"""The PyTorch module for each call of a loss. A mean comes as a value of shape [1]."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.twins.arguments import chosen_arguments
from benchmarks.twins.axes import batched_axis
from compiler.network import Node
from compiler.training.losses import ClassLoss, Term


def _contrastive(left: Tensor, right: Tensor, scale: float = 20) -> Tensor:
    cosines = functional.normalize(left) @ functional.normalize(right).T
    return functional.cross_entropy(scale * cosines, torch.arange(len(left), device=left.device))


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "nll": functional.nll_loss,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "bce": functional.binary_cross_entropy_with_logits,
    "contrastive": _contrastive,
}

# From probabilities to scores that give them.
_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda p: p.logit(torch.finfo(p.dtype).eps),
    "softmax": lambda p: p.clamp(min=torch.finfo(p.dtype).tiny).log(),
}


class LossTerm(nn.Module):
    """With `squashed_by`, its first value is the probabilities that this activation gave."""

    weights: Tensor | None

    def __init__(self, node: Node, squashed_by: str | None = None) -> None:
        super().__init__()
        assert isinstance(node.layer, Term)
        loss = node.layer.loss
        if node.layer.reads_scores and not squashed_by:
            loss = loss.on_scores()
        self.function, self.arguments = _LOSSES[loss.name], chosen_arguments(loss)
        self.inverse = _INVERSES[squashed_by] if squashed_by else None
        self.class_axis = self.arguments.pop("axis", -1) if isinstance(loss, ClassLoss) else None
        self.weights_name = "pos_weight" if loss.name == "bce" else "weight"
        weights = self.arguments.pop(self.weights_name, None)
        if weights == "balanced":
            weights = [1.0] * (loss.classes(node.sources[0].shape) or 0)
        self.register_buffer("weights", weights and torch.tensor(weights, dtype=torch.float32))

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        output = self.inverse(output) if self.inverse else output
        if target.is_floating_point():
            target = target if target.dim() == output.dim() == 2 else target.reshape(output.shape)
        shape = list(output.shape)
        if self.class_axis is not None:
            del shape[batched_axis(self.class_axis)]
            output, target = self._with_classes_second(output, target, self.class_axis)
        weights = {} if self.weights is None else {self.weights_name: self.weights}
        loss = self.function(output, target, **self.arguments, **weights)
        return loss.reshape(shape) if loss.dim() else loss[None]

    @staticmethod
    def _with_classes_second(output: Tensor, target: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        def rows(x: Tensor) -> Tensor:
            return (
                x if axis == 0 or x.dim() == 2 else x.movedim(batched_axis(axis), -1).flatten(0, -2)
            )

        output = rows(output)
        if target.is_floating_point():
            return output, rows(target)
        return output, target.long().reshape(len(output), *output.shape[2:])
