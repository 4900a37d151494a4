"""A spec's `train` section in PyTorch: the loss, and what follows each backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.nn import functional

from benchmarks.twins.arguments import chosen_arguments
from benchmarks.twins.axes import batched_axis
from compiler.training.losses import ClassLoss
from compiler.training.settings import Training

_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "nll": functional.nll_loss,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "bce": functional.binary_cross_entropy_with_logits,
}

_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": partial(optim.SGD, fused=True),
    "adam": partial(optim.Adam, fused=True),
    "adamw": partial(optim.AdamW, fused=True),
    "adagrad": partial(optim.Adagrad, fused=True),
    "rmsprop": partial(optim.RMSprop, foreach=True),  # it has no fused form
}


# From probabilities to scores that give them.
_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda p: p.logit(torch.finfo(p.dtype).eps),
    "softmax": lambda p: p.clamp(min=torch.finfo(p.dtype).tiny).log(),
}


def loss_function(kind: Any, scores: str | None = None) -> Callable[[Tensor, Tensor], Tensor]:
    """Of the model's output, which is probabilities if the network has `scores`."""
    if scores:
        on_scores, inverse = loss_function(kind), _INVERSES[scores]
        return lambda output, target: on_scores(inverse(output), target)
    arguments = chosen_arguments(kind)
    class_axis = arguments.pop("axis", -1)
    loss = partial(_LOSSES[kind.name], **arguments)
    if not isinstance(kind, ClassLoss):
        return loss

    def class_loss(output: Tensor, target: Tensor) -> Tensor:
        if class_axis == 0:
            return loss(output, target)
        rows = output.movedim(batched_axis(class_axis), -1).flatten(0, -2)
        return loss(rows, target.flatten())

    return class_loss


class Updater:
    """Accumulates, clips, updates and follows the schedule."""

    def __init__(self, training: Training, parameters: Iterable[Tensor]) -> None:
        self.training = training
        self.parameters = list(parameters)
        self.optimizer = _OPTIMIZERS[training.optimizer.name](
            self.parameters, **chosen_arguments(training.optimizer)
        )
        self.scheduler = _scheduler(self.optimizer, training.schedule)
        self.batches = 0

    def finish_batch(self) -> None:
        """Call once a batch has added its share, 1 / accumulate, to each `grad`."""
        self.batches += 1
        if self.batches % self.training.accumulate:
            return
        if self.training.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.training.clip_norm, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()


def _scheduler(optimizer: optim.Optimizer, schedule: Any) -> optim.lr_scheduler.LRScheduler | None:
    if schedule is None:
        return None
    if schedule.name == "step":
        arguments = chosen_arguments(schedule, every="step_size", factor="gamma")
        return optim.lr_scheduler.StepLR(optimizer, **arguments)
    floor = schedule.min_lr / optimizer.defaults["lr"]

    # CosineAnnealingLR climbs again after its last step, where the language stays at `min_lr`.
    def factor(update: int) -> Any:
        if update < schedule.warmup:
            return (update + 1) / schedule.warmup
        if update >= schedule.steps:
            return floor
        progress = (update - schedule.warmup) / (schedule.steps - schedule.warmup)
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return optim.lr_scheduler.LambdaLR(optimizer, factor)
