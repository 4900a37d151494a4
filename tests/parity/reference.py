"""What float64 PyTorch computes, and how far rounding may carry a correct result from it.

No one tolerance suits every tensor: the gradient of a bias before a batch norm is all rounding
error, and a ReLU input near 0 may land on either side. So each tolerance is measured. The twin
runs again in float32, with every value and gradient nudged by a little more than rounding would.
A result may differ from the reference by a few times the spread of those runs: typically by 3e-5
of a tensor's largest element.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.twins.torch_formulas import Noise
from benchmarks.twins.torch_layers import BatchNorm
from benchmarks.twins.torch_model import TorchTwin, is_chosen
from benchmarks.workload import Batch
from compiler.network import Network
from runtime.executors.base import output_name
from tests.parity import ragged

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


class NotFinite(AssertionError):
    """The reference overflowed or left a function's domain, so it can vouch for nothing."""


class _VisitedTwin(TorchTwin):
    """Passes each value through `visit`, and takes its masks and noise from the model's results."""

    def __init__(self, network: Network, is_rounded: bool) -> None:
        super().__init__(network, inverts=True)
        self.is_rounded = is_rounded
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(is_chosen(network, name))
        self.visit: Callable[[Tensor], Tensor] = lambda value: value
        self.drawn: Mapping[int, NDArray[Any]] = {}

    def apply_layer(self, number: int, sources: list[Any]) -> Tensor:
        layer = self.layers[number]
        if isinstance(layer, BatchNorm) and layer.training and self.is_rounded:
            sources = [_with_rounded_mean(sources[0])]
        if number not in self.drawn:
            result = layer(*sources)
        elif isinstance(layer, Noise):
            result = torch.tensor(self.drawn[number], dtype=sources[0].dtype)
        else:
            # Where the source is 0 the mask cannot be seen, but then no parameter moves the source.
            result = sources[0] * torch.from_numpy(self.drawn[number] != 0) / (1 - layer.p)
        return _Contiguous.apply(self.visit(result)) if result.is_floating_point() else result


class Reference:
    """Runs single passes from given parameters."""

    def __init__(self, network: Network) -> None:
        self.exact = _VisitedTwin(network, is_rounded=False).double()
        self.rounded = _VisitedTwin(network, is_rounded=True)
        self.network, self.trained = network, network.trained
        self.nudge = NUDGES[network.precision]

    def expect(
        self,
        state: Arrays,
        batch: Batch,
        training: bool,
        drawn: Mapping[int, NDArray[Any]] | None = None,
        actual: Arrays | None = None,
    ) -> dict[str, Expected]:
        """The outputs and loss; in training, the gradients and the new statistics too.

        `drawn` holds what the model's random layers gave, by their numbers. Each nudged run can
        only widen a tolerance, so no more are made once `actual` is well within them all.
        """
        clean: list[Tensor] = []

        def record(value: Tensor) -> Tensor:
            clean.append(value.detach().clone())
            return value

        self.exact.drawn = self.rounded.drawn = drawn or {}
        exact = self._run(self.exact, state, batch, training, record)
        peaks = {name: peak(value) for name, value in exact.items()}
        gradients = [name for name in exact if name.startswith("gradient of ")]
        # A gradient that cancels inside one layer is left with the rounding of the terms.
        residue = ULP * max(map(peaks.get, gradients), default=0.0)
        least = {
            name: SUMMATION_ERROR * peaks[name] + residue * (name in gradients) for name in exact
        }
        tolerances = dict(least)
        errors = {
            name: peak(value - exact[name]) if np.shape(value) == exact[name].shape else np.inf
            for name, value in (actual or {}).items()
            if name in exact
        }
        # Opposite nudges: one of the two takes a value that lies by a kink across it.
        for seed, size in product(range(3), (self.nudge, -self.nudge)):
            if errors and all(2 * error <= tolerances[name] for name, error in errors.items()):
                break
            nudged = self._run(self.rounded, state, batch, training, _nudger(clean, size, seed))
            for name, value in nudged.items():
                own = least[name] + SPREAD_MARGIN * peak(value - exact[name])
                tolerances[name] = max(tolerances[name], own)
        return {name: Expected(value, tolerances[name]) for name, value in exact.items()}

    def _run(
        self,
        twin: _VisitedTwin,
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
        twin.train(training).visit = visit
        with torch.set_grad_enabled(training):
            if batch.is_ragged:
                fed = [[tensor(one[None]) for one in samples] for samples in batch.feeds.values()]
                outputs, loss = ragged.outputs_and_loss(twin, self.network, fed)
            else:
                outputs, loss = twin.outputs_and_loss(*map(tensor, batch.feeds.values()))
        results = {output_name(name): value for name, value in outputs.items()} | {"loss": loss}
        if training:
            trained = twin.trained_parameters()
            # A loss may depend on no parameter at all.
            loss = loss if loss.requires_grad else loss.clone().requires_grad_()
            gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
            for name, gradient in zip(trained, gradients, strict=True):
                if name in self.trained:
                    results[f"gradient of {name}"] = gradient
                else:
                    assert not gradient.any(), f"{name} has a gradient, but is not trained"
            results |= dict(twin.named_buffers())
        arrays = {
            name: value.detach().numpy().astype(np.float64) for name, value in results.items()
        }
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise NotFinite(f"{name} is not finite in the reference")
        return arrays


def _nudger(clean: list[Tensor], size: float, seed: int) -> Callable[[Tensor], Tensor]:
    """Nudges the values of a run, visited in the order of `clean`, and their gradients."""
    generator = torch.Generator().manual_seed(seed)
    remaining = iter(clean)

    def nudge_gradient(gradient: Tensor) -> Tensor:
        direction = 2 * torch.rand(gradient.shape, generator=generator) - 1
        return gradient + size * direction * (gradient.abs() + _rms(gradient))

    def nudge(value: Tensor) -> Tensor:
        original = next(remaining).nan_to_num(0, 0, 0)  # a mask of -inf stays as it is
        rms = _rms(original)
        # The direction is a hash of the value, so ties stay ties. Whole numbers are not rounding's
        # work, and stay as they are: a ReLU at exactly 0 has one right answer.
        frequency = 1e9 * (1 + float(torch.rand((), generator=generator))) / (rms or 1)
        direction = torch.sin(original.float().double() * frequency) * (original.frac() != 0)
        nudged = value + (size * direction * (original.abs() + rms)).float()
        if nudged.requires_grad:
            nudged.register_hook(nudge_gradient)  # type: ignore[no-untyped-call]
        return nudged

    return nudge


def _with_rounded_mean(x: Tensor) -> Tensor:
    """A batch norm takes one float32 mean off a whole channel's gradient.

    That mean's rounding adds up over the elements, where independent nudges mostly cancel.
    """
    if x.requires_grad:
        x = x.clone()
        x.register_hook(lambda gradient: gradient + ULP / 2 * _rms(gradient))
    return x


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) / tensor.numel() ** 0.5


def peak(array: NDArray[Any]) -> float:
    return float(np.abs(array).max())
