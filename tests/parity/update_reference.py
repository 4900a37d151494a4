"""What PyTorch's optimizers, schedulers and moving average make of the reference's gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from math import prod

import numpy as np
import torch

from benchmarks.twins.torch_training import Average, Updater
from benchmarks.workload import Batch, training_of
from compiler.network import Input, Network
from compiler.package.metadata import input_lengths
from compiler.sizes import Length, evaluate
from runtime.executors.base import TARGET
from tests.parity.ragged import flat
from tests.parity.reference import SUMMATION_ERROR, ULP, Arrays, Expected, peak

RUN_LENGTH = 3  # so that the last of the harness's four updates is past a schedule's end


class UpdateReference:
    """Follows a run with PyTorch's optimizer, and with copies whose gradients are at tolerance.

    Adam makes a whole step of either sign from a gradient that is zero up to rounding. The copies
    allow that for exactly those elements, and leave the tolerance of all others tight.
    """

    # How each copy's gradients err at successive updates: not at all, upwards, downwards, or
    # towards zero, after which an adaptive optimizer overreacts most. The first is the reference.
    ERRORS = "====", "++++", "----", "+-+-", "-+-+", "0+++", "0---", "00++", "00--", "000+", "000-"

    def __init__(self, network: Network) -> None:
        self.network, self.training = network, training_of(network)
        members = {}
        for name in sorted(network.trained):
            members.setdefault(network.parameters[name].group, []).append(name)
        # A copy is one row of all the parameters, group by group.
        self.names = [name for names in members.values() for name in names]
        sizes = {name: prod(network.parameters[name].shape) for name in self.names}
        self.stops = [*accumulate(sizes.values())]
        self.group_sizes = [sum(map(sizes.get, names)) for names in members.values()]
        self.copies = torch.zeros(len(self.ERRORS), self.stops[-1], dtype=torch.float64)
        alone = replace(self.training, accumulate=1, ema=None)
        self.updaters = [
            Updater(
                alone,
                {g: [part] for g, part in zip(members, copy.split(self.group_sizes), strict=True)},
                RUN_LENGTH,
            )
            for copy in self.copies
        ]
        self.pending: list[tuple[np.ndarray, float]] = []

    def expect(
        self, state: Arrays, gradients: Mapping[str, Expected], batch: Batch
    ) -> dict[str, Expected]:
        """The parameters that one more batch changes, starting from `state`."""
        parts = [np.stack(gradients[name]).reshape(2, -1) for name in self.names]
        self.pending.append((np.concatenate(parts, axis=1), _weight(self.network, batch)))
        if len(self.pending) < self.training.accumulate:
            return {}
        total = sum(weight for _, weight in self.pending) or 1
        value, tolerance = sum(both * (weight / total) for both, weight in self.pending)
        self.pending.clear()

        start = np.concatenate([state[name] for name in self.names], axis=None)
        self.copies[:] = torch.from_numpy(start)
        error = {"=": 0, "+": tolerance, "-": -tolerance, "0": -value.clip(-tolerance, tolerance)}
        for errors, updater in zip(self.ERRORS, self.updaters, strict=True):
            gradient = torch.from_numpy(value + error[errors[updater.batches]])
            for group, own in zip(
                updater.parameters, gradient.split(self.group_sizes), strict=True
            ):
                group.grad = own
            updater.finish_batch()

        copies = self.copies.numpy()
        spreads = np.maximum(copies.max(0) - copies[0], copies[0] - copies.min(0))
        both = np.split(np.stack([copies[0], spreads]), self.stops[:-1], axis=1)
        expected = {}
        for name, (value, spread) in zip(self.names, both, strict=True):
            value, spread = value.reshape(state[name].shape), spread.reshape(state[name].shape)
            rounding = 2 * ULP * np.abs(state[name]) + SUMMATION_ERROR * peak(value - state[name])
            tolerance = 2 * spread + rounding
            if split := self.network.parameters[name].split:
                frozen = (slice(None),) * split.axis + (slice(split.trained, None),)
                value[frozen], tolerance[frozen] = state[name][frozen], 0
            expected[name] = Expected(value, tolerance)
        return expected


class AverageReference:
    """Follows the model's own parameters with `AveragedModel`."""

    def __init__(self, network: Network) -> None:
        self.names = network.averaged
        shapes = (network.parameters[name].shape for name in self.names)
        zeros = [torch.zeros(shape, dtype=torch.float64) for shape in shapes]
        self.average = Average(zeros, training_of(network).ema or 0)

    @torch.no_grad()
    def expect(self, averages: Arrays, updated: Arrays) -> dict[str, Expected]:
        """What the averages become after an update."""
        own = dict(zip(self.names, self.average.model.module, strict=True))
        for name, followed in zip(self.names, self.average.followed, strict=True):
            followed.copy_(torch.from_numpy(updated[name]))
            own[name].copy_(torch.from_numpy(averages[name]))
        self.average.update()
        return {
            name: Expected(own[name].numpy(), 2 * ULP * (abs(averages[name]) + abs(updated[name])))
            for name in self.names
        }


def _positions(network: Network, batch: Batch) -> int:
    givers = input_lengths(one for one in network.inputs + network.targets if one.name != TARGET)

    def of_each_sample(length: Length) -> np.ndarray:
        fed, axis = givers[length]
        return np.array([sample.shape[axis] for sample in batch.feeds[fed.name]])

    each = prod(evaluate(size, of_each_sample) for size in network.objective.positions)
    return int(np.broadcast_to(each, len(next(iter(batch.inputs.values())))).sum())


def _weight(network: Network, batch: Batch) -> float:
    """A loss of one call weighs what its mean divides by, and a formula by its positions."""
    term = network.objective.value
    is_mean = term in network.objective.terms and term.layer.loss.is_mean
    if not is_mean or not isinstance(term.sources[1], Input):
        return _positions(network, batch)
    loss, target = term.layer.loss, flat(batch.feeds[term.sources[1].name])
    if target.dtype.kind == "f":
        return target.size
    counted = target[target != loss.ignore_index]
    return np.take(loss.weight, counted).sum() if loss.weight else counted.size
