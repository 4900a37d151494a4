"""The Relax functions of a network, each traced when it is first asked for."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

from compiler.lower.checkpoints import take_checkpoints
from compiler.lower.differentiate import differentiate
from compiler.lower.forward import trace_forward
from compiler.lower.function import Lowering
from compiler.lower.portable import portable_module
from compiler.lower.update import trace_apply, trace_backward, trace_step, trained_layers
from compiler.network import Checkpoint, Network
from compiler.targets import Target


class Lowered:
    def __init__(self, network: Network, target: Target) -> None:
        self.network = network
        self.lowering = Lowering(target, network.trained)

    @cached_property
    def forward(self) -> dict[str, Any]:
        modes = {"predict": (False, False)}
        if self.network.training:
            modes |= {"evaluate": (False, True), "forward": (True, True)}
        return {
            name: self.lowering.function(
                name,
                partial(trace_forward, network=self.network, is_training=trains, with_loss=loss),
            )
            for name, (trains, loss) in modes.items()
        }

    @cached_property
    def _unmarked(self) -> tuple[Any, list[Checkpoint]]:
        return take_checkpoints(self.lowering.dialect, self.forward["forward"])

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self._unmarked[1]

    @cached_property
    def training(self) -> dict[str, Any]:
        network = self.network
        if not network.training:
            return {}
        adjoint = differentiate(self.lowering, self._unmarked[0], list(trained_layers(network)))
        bodies = {
            "step": partial(trace_step, network=network, adjoint=adjoint),
            "backward": partial(trace_backward, network=network, adjoint=adjoint),
            "apply": partial(trace_apply, network=network),
        }
        if network.training.accumulate > 1:
            del bodies["step"]
        return {name: self.lowering.function(name, body) for name, body in bodies.items()}

    @property
    def entries(self) -> dict[str, Any]:
        """The functions that the runtime calls."""
        inference = {name: self.forward[name] for name in self.forward if name != "forward"}
        return inference | self.training

    @property
    def forward_module(self) -> Any:
        return portable_module(self.lowering, self.forward)

    @property
    def training_module(self) -> Any:
        """The function that a training step runs, with the update if that is a call of its own."""
        names = ["step"] if "step" in self.training else list(self.training)
        return portable_module(self.lowering, {name: self.training[name] for name in names})
