"""The Relax functions of a network, each traced when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from compiler.lower.checkpoints import take_checkpoints
from compiler.lower.decoding.derivation import Derivation, scores_tokens
from compiler.lower.differentiate import differentiate
from compiler.lower.forward import Mode, trace_forward
from compiler.lower.function import Lowering, narrow_parameters
from compiler.lower.head import WideHead
from compiler.lower.narrowing import narrowed
from compiler.lower.portable import portable_module
from compiler.lower.update import trace_apply, trace_backward, trace_step, trained_layers
from compiler.network import Checkpoint, Network
from compiler.primitives.contraction import Filter


class Lowered:
    def __init__(
        self,
        network: Network,
        laid_out: Callable[[Filter], Filter],
        heads: tuple[WideHead, ...],
        has_caches: bool,
        is_for_device: bool = False,
    ) -> None:
        """`has_caches` says whether the back end can run an entry that keeps them.

        On a device frozen parameters are constants, and no runtime asks for gradients.
        """
        self._is_for_device = is_for_device
        self.network, self._heads, self.has_caches = network, heads, has_caches
        self.lowering = Lowering(
            laid_out,
            narrow_parameters(network),
            folds_norms=is_for_device,
            reads_bytes=is_for_device,
        )

    @cached_property
    def forward(self) -> dict[str, Any]:
        trains = bool(self.network.training)
        modes = {"predict": Mode(is_training=False, has_loss=False)}
        if trains:
            modes |= {
                "evaluate": Mode(False, True, self._heads),
                "forward": Mode(True, True, self._heads),
            }
        trace = partial(trace_forward, network=self.network)
        self.lowering.survey(partial(trace, mode=Mode(False, trains)))
        return {
            name: self.lowering.function(name, partial(trace, mode=mode))
            for name, mode in modes.items()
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
        forward = narrowed(self.lowering.dialect, self._unmarked[0])
        adjoint = differentiate(self.lowering, forward, list(trained_layers(network)))
        bodies = {
            "step": partial(trace_step, network=network, adjoint=adjoint),
            "backward": partial(trace_backward, network=network, adjoint=adjoint),
            "apply": partial(trace_apply, network=network),
        }
        if network.training.accumulate > 1:
            del bodies["step"]
        elif self._is_for_device:
            del bodies["backward"], bodies["apply"]
        return {name: self.lowering.function(name, body) for name, body in bodies.items()}

    @cached_property
    def decoding(self) -> Derivation | None:
        """It must come after `forward`, which chooses the layouts."""
        return Derivation(self.lowering, self.network) if scores_tokens(self.network) else None

    @cached_property
    def entries(self) -> dict[str, Any]:
        """The functions that the runtime calls."""
        names = (name for name in self.forward if name != "forward")
        inference = {name: narrowed(self.lowering.dialect, self.forward[name]) for name in names}
        entries = inference | self.training
        if self.has_caches and self.decoding and self.decoding.outputs:
            entries["decode"] = self.lowering.function("decode", self.decoding.trace)
        return entries

    @property
    def forward_module(self) -> Any:
        return portable_module(self.lowering, self.forward)
