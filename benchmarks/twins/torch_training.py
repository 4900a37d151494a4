"""What follows each backward pass, in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import partial
from typing import Any

from torch import Tensor, nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.job import RUN_LENGTH
from benchmarks.twins.arguments import chosen_arguments
from benchmarks.twins.torch_model import frozen_channels
from benchmarks.workload import training_of
from compiler.layers.parameters import Group
from compiler.network import Network
from compiler.training.settings import Training

_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": partial(optim.SGD, fused=True),
    "adam": partial(optim.Adam, fused=True),
    "adamw": partial(optim.AdamW, fused=True),
    "adagrad": partial(optim.Adagrad, fused=True),
    "rmsprop": partial(optim.RMSprop, foreach=True),  # it has no fused form
}


class Updater:
    """Accumulates, clips, updates, follows the schedule and keeps the moving average."""

    def __init__(
        self,
        training: Training,
        groups: Mapping[Group, list[Tensor]],
        run_length: int = RUN_LENGTH,
        frozen: Iterable[Tensor] = (),
    ) -> None:
        """`frozen` are views of the parameters, which even weight decay must leave alone."""
        self.training, self.frozen = training, [*frozen]
        self.parameters = [tensor for tensors in groups.values() for tensor in tensors]
        param_groups = [
            {"params": tensors} | {k: v for k, v in group._asdict().items() if v is not None}
            for group, tensors in groups.items()
        ]
        self.optimizer = _OPTIMIZERS[training.optimizer.name](
            param_groups, **chosen_arguments(training.optimizer)
        )
        self.scheduler = _scheduler(self.optimizer, training.schedule, run_length)
        self.average = None if training.ema is None else Average(self.parameters, training.ema)
        self.batches = 0

    @staticmethod
    def of(
        network: Network, trained: Mapping[str, Tensor], run_length: int = RUN_LENGTH
    ) -> Updater:
        groups: dict[Group, list[Tensor]] = {}
        for name, tensor in trained.items():
            groups.setdefault(network.parameters[name].group, []).append(tensor)
        splits = {name: split for name in trained if (split := network.parameters[name].split)}
        frozen = (frozen_channels(trained[name].detach(), split) for name, split in splits.items())
        return Updater(training_of(network), groups, run_length, frozen)

    def finish_batch(self) -> None:
        """Call once a batch has added its share, 1 / accumulate, to each `grad`."""
        self.batches += 1
        if self.batches % self.training.accumulate:
            return
        if self.training.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.training.clip_norm, foreach=True)
        kept = [view.clone() for view in self.frozen]
        self.optimizer.step()
        for view, values in zip(self.frozen, kept, strict=True):
            view.copy_(values)
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        if self.average:
            self.average.update()


class Average:
    def __init__(self, parameters: Iterable[Tensor], decay: float) -> None:
        self.followed = nn.ParameterList(parameters)
        blend = get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
        self.model = AveragedModel(self.followed, multi_avg_fn=blend)

    def update(self) -> None:
        self.model.update_parameters(self.followed)


def _scheduler(
    optimizer: optim.Optimizer, schedule: Any, run_length: int
) -> optim.lr_scheduler.LRScheduler | None:
    if schedule is None:
        return None
    if schedule.name == "step":
        arguments = chosen_arguments(schedule, every="step_size", factor="gamma")
        return optim.lr_scheduler.StepLR(optimizer, **arguments)
    floor = schedule.min_lr / optimizer.defaults["lr"]
    steps, warmup = schedule.steps or run_length, schedule.warmup
    if warmup < 1:
        warmup = math.ceil(Fraction(str(warmup)) * steps)

    # CosineAnnealingLR climbs again after its last step, where the language stays at `min_lr`.
    def factor(update: int) -> Any:
        if update < warmup:
            return (update + 1) / warmup
        if update >= steps:
            return floor
        progress = (update - warmup) / (steps - warmup)
        left = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return floor + (1 - floor) * left

    return optim.lr_scheduler.LambdaLR(optimizer, factor)
