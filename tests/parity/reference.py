"""What float64 PyTorch computes, and how far rounding may carry a correct result from it.

No one tolerance suits every tensor: the gradient of a bias before a batch norm is all rounding
error, and a ReLU input near 0 may land on either side. So each tolerance is measured. The twin
runs again in float32, with every value and gradient nudged by a little more than rounding would.
A result may differ from the reference by a few times the spread of those runs: typically by 3e-5
of a tensor's largest element.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.twins.torch_model import TorchTwin
from benchmarks.twins.torch_training import Updater, loss_function
from benchmarks.workload import Batch, sole_loss, training_of
from compiler.network import Network

Arrays = Mapping[str, NDArray[Any]]

ULP = 2.0**-23
NUDGES = {"f32": 8 * ULP, "bf16": 2.0**-8}
SPREAD_MARGIN = 4
# Of a tensor's largest element: what a float32 sum of tens of thousands of terms may lose.
SUMMATION_ERROR = 1e-5


class Expected(NamedTuple):
    value: NDArray[np.float64]
    tolerance: float | NDArray[np.float64]


class _Contiguous(torch.autograd.Function):
    """PyTorch's batch norm gives wrong gradients for some transposed inputs with axes of size 1."""

    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return value.clone(memory_format=torch.contiguous_format)

    backward = forward


class Reference:
    """Runs single passes from given parameters."""

    def __init__(self, network: Network) -> None:
        training = training_of(network)
        self.exact, self.rounded = TorchTwin(network).double(), TorchTwin(network)
        self.loss = loss_function(*sole_loss(network))
        self.nudge = NUDGES[training.precision]
        self.statistics = [name for name, it in network.parameters.items() if it.is_statistic]

    def expect(self, state: Arrays, batch: Batch, training: bool) -> dict[str, Expected]:
        """The output and loss; in training, the gradients and the new statistics too."""
        clean: list[Tensor] = []

        def record(value: Tensor) -> Tensor:
            clean.append(value.detach().clone())
            return value

        exact = self._run(self.exact, state, batch, training, record)
        others = [
            self._run(self.rounded, state, batch, training, _nudger(clean, size, seed))
            for seed in range(3)
            # Opposite nudges: one of the two takes a value that lies by a kink across it.
            for size in (self.nudge, -self.nudge)
        ]

        gradients = [name for name in exact if name.startswith("gradient of ")]
        # A gradient that cancels inside one layer is left with the rounding of the terms.
        residue = ULP * max((_peak(exact[name]) for name in gradients), default=0.0)
        return {
            name: Expected(
                value,
                SPREAD_MARGIN * max(_peak(other[name] - value) for other in others)
                + SUMMATION_ERROR * _peak(value)
                + residue * (name in gradients),
            )
            for name, value in exact.items()
        }

    def _run(
        self,
        twin: TorchTwin,
        state: Arrays,
        batch: Batch,
        training: bool,
        visit: Callable[[Tensor], Tensor],
    ) -> dict[str, NDArray[np.float64]]:
        dtype = torch.float64 if twin is self.exact else torch.float32

        def tensor(array: NDArray[Any]) -> Tensor:
            if array.dtype.kind != "f":
                return torch.tensor(array)
            return visit(torch.tensor(array, dtype=dtype))

        twin.load(state)
        twin.train(training)
        hooks = [
            layer.register_forward_hook(lambda _, __, y: _Contiguous.apply(visit(y)))
            for layer in twin.layers
        ]
        with torch.set_grad_enabled(training):
            output = twin(*map(tensor, batch.inputs.values()))
            results = {"output": output, "loss": self.loss(output, tensor(batch.target))}
        for hook in hooks:
            hook.remove()
        if training:
            trained = twin.trained_parameters()
            gradients = torch.autograd.grad(
                results["loss"], list(trained.values()), materialize_grads=True
            )
            results |= {f"gradient of {n}": g for n, g in zip(trained, gradients, strict=True)}
            results |= {name: twin.state_dict()[name] for name in self.statistics}
        return {name: value.detach().numpy().astype(np.float64) for name, value in results.items()}


class UpdateReference:
    """Follows a run with PyTorch's optimizer, and with copies whose gradients are at tolerance.

    Adam makes a whole step of either sign from a gradient that is zero up to rounding. The copies
    allow that for exactly those elements, and leave the tolerance of all others tight.
    """

    # How each copy's gradients err at successive updates: not at all, upwards, downwards, or
    # towards zero, after which an adaptive optimizer overreacts most. The first is the reference.
    ERRORS = "====", "++++", "----", "+-+-", "-+-+", "0+++", "0---", "00++", "00--", "000+", "000-"

    def __init__(self, network: Network) -> None:
        training = training_of(network)
        shapes = {name: network.parameters[name].shape for name in sorted(network.trained)}
        self.copies = [
            {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
            for _ in self.ERRORS
        ]
        self.updaters = [Updater(replace(training, accumulate=1), c.values()) for c in self.copies]
        self.accumulate = training.accumulate
        self.ignored = getattr(sole_loss(network)[0], "ignore_index", None)
        self.pending: list[tuple[Mapping[str, Expected], int]] = []

    def expect(
        self, state: Arrays, gradients: Mapping[str, Expected], target: NDArray[Any]
    ) -> dict[str, Expected]:
        """The parameters that one more batch changes, starting from `state`."""
        self.pending.append((gradients, np.count_nonzero(target != self.ignored)))
        if len(self.pending) < self.accumulate:
            return {}
        total = max(sum(count for _, count in self.pending), 1)
        means = {
            name: sum(np.array(it[name]) * (count / total) for it, count in self.pending)
            for name in gradients
        }
        self.pending.clear()

        for errors, copy, updater in zip(self.ERRORS, self.copies, self.updaters, strict=True):
            for name, (value, tolerance) in means.items():
                shrunk = -value.clip(-tolerance, tolerance)
                error = {"=": 0, "+": tolerance, "-": -tolerance, "0": shrunk}
                copy[name].copy_(torch.from_numpy(state[name]))
                copy[name].grad = torch.from_numpy(value + error[errors[updater.batches]])
            updater.finish_batch()

        expected = {}
        for name in gradients:
            value, *others = (copy[name].numpy().copy() for copy in self.copies)
            spread = np.max([np.abs(other - value) for other in others], axis=0)
            rounding = 2 * ULP * np.abs(state[name]) + SUMMATION_ERROR * _peak(value - state[name])
            expected[name] = Expected(value, 2 * spread + rounding)
        return expected


def _nudger(clean: list[Tensor], size: float, seed: int) -> Callable[[Tensor], Tensor]:
    """Nudges the values of a run, visited in the order of `clean`, and their gradients."""
    generator = torch.Generator().manual_seed(seed)
    remaining = iter(clean)

    def nudge_gradient(gradient: Tensor) -> Tensor:
        direction = 2 * torch.rand(gradient.shape, generator=generator) - 1
        return gradient + size * direction * (gradient.abs() + _rms(gradient))

    def nudge(value: Tensor) -> Tensor:
        original = next(remaining)
        # The direction is a hash of the value, so ties stay ties. Whole numbers are not rounding's
        # work, and stay as they are: a ReLU at exactly 0 has one right answer.
        frequency = 1e9 * (1 + float(torch.rand((), generator=generator))) / (_rms(original) or 1)
        direction = torch.sin(original.float().double() * frequency) * (original.frac() != 0)
        nudged = value + (size * direction * (original.abs() + _rms(original))).float()
        if nudged.requires_grad:
            nudged.register_hook(nudge_gradient)  # type: ignore[no-untyped-call]
        return nudged

    return nudge


def _rms(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())


def _peak(array: NDArray[Any]) -> float:
    return float(np.abs(array).max())
