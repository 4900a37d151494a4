"""A network as a PyTorch module, whose `state_dict` has the artifact's names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.twins.torch_formulas import for_each, takes_lengths, tensor_sources
from benchmarks.twins.torch_layers import module_for
from benchmarks.twins.torch_losses import LossTerm
from compiler.network import Checkpoint, Network, Node, Source
from compiler.sizes import Varying
from runtime.executors.base import OUTPUT
from runtime.executors.split import Split

# Their backward passes do not read their results, so a ReLU may overwrite those.
_OVERWRITABLE = frozenset({"conv1d", "conv2d", "conv_transpose2d", "batch_norm", "add"})
_LENGTHS = -1  # the slot that holds the call's lengths, by name

Live = dict[int, Any]  # values by slot


class Step(NamedTuple):
    """Applies one node."""

    sources: list[int]
    expanded: list[int]  # the places of shared sources that it needs for each sample
    dropped: list[int]  # the slots that nothing later reads


Plan = dict[int, Step]  # by the node's number


def is_chosen(network: Network, name: str) -> bool:
    """By `update`, or as an adapter. Such a parameter is trained if any gradient reaches it."""
    patterns = (*network.training.update, "*.lora_[AB].weight") if network.training else ()
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class TorchTwin(nn.Module):
    """Takes one batched tensor per input, in the spec's order. `loss` takes the targets next.

    With `recompute`, the spec's checkpoints become `torch.utils.checkpoint`. That updates running
    statistics twice a step, so it suits measurements and not comparisons.

    With `inverts`, a loss after `sigmoid` or `softmax` recovers its scores from the probabilities.
    That is slower, but does not rely on the compiler to have found them.
    """

    def __init__(self, network: Network, recompute: bool = False, inverts: bool = False) -> None:
        super().__init__()
        fed, nodes = (*network.inputs, *network.targets), network.all_nodes
        self._slots: dict[Source, int] = {one: slot for slot, one in enumerate((*fed, *nodes))}
        self.first_slot = len(fed)  # a node's slot is this plus its number
        self.length_axes = [
            (slot, axis, str(size))
            for slot, one in enumerate(fed)
            for axis, size in enumerate(one.shape, 1)
            if isinstance(size, Varying)
        ]
        self.checkpoints = network.checkpoints if recompute else ()
        self._sources = {node: tensor_sources(node) for node in nodes}
        self._tensors: dict[str, Tensor] = {}
        self._shared: dict[object, nn.Module] = {}
        terms = network.objective.terms if network.objective else {}
        self.layers = []
        for node in nodes:
            if node in terms and inverts:
                self._sources[node][0], activation = terms[node]
                self.layers.append(LossTerm(node, activation))
            else:
                self.layers.append(LossTerm(node) if node in terms else self._module(node))
        self.frozen_norms = [
            layer
            for node, layer in zip(nodes, self.layers, strict=True)
            if node.layer.name == "batch_norm"
            and not is_chosen(network, node.parameters["weight"].name)
        ]

        outputs = list(network.outputs.values())
        scored = [network.objective.value] if network.objective else []
        with_statistics = [node for node in nodes if node.uses_batch_statistics]
        self.output_slots = {name: self._slots[one] for name, one in network.outputs.items()}
        self.loss_slots = [self._slots[one] for one in scored]
        self.predicting = self._plan(outputs)
        self.learning = self._plan(scored, with_statistics)
        self.everything = self._plan([*outputs, *scored], with_statistics)
        for number, (node, layer) in enumerate(zip(nodes, self.layers, strict=True)):
            if isinstance(layer, nn.ReLU):
                layer.inplace = self._may_overwrite_source(number, node)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in network.trained)
            if split := network.parameters[name].split:
                parameter.register_hook(partial(_masked, split))  # type: ignore[no-untyped-call]
        del self._slots, self._sources, self._tensors, self._shared
        self.train()

    def forward(self, *inputs: Tensor) -> Any:
        """Several outputs come as a dict."""
        outputs = self._outputs(self._evaluate(self.predicting, inputs), len(inputs[0]))
        return outputs.get(OUTPUT, outputs)

    def loss(self, *fed: Tensor) -> Tensor:
        return self._mean_loss(self._evaluate(self.learning, fed))

    def outputs_and_loss(self, *fed: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        live = self._evaluate(self.everything, fed)
        return self._outputs(live, len(fed[0])), self._mean_loss(live)

    def apply_layer(self, number: int, sources: list[Any]) -> Tensor:
        result: Tensor = self.layers[number](*sources)
        return result

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.layers:
            layer.train(mode and layer not in self.frozen_norms)
        return self

    def load(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Take every parameter and statistic from `arrays`, which must hold exactly those."""
        state = self.state_dict()
        if unmatched := state.keys() ^ arrays.keys():
            raise KeyError(f"missing or unknown: {sorted(unmatched)}")
        for name, tensor in state.items():
            tensor.copy_(torch.from_numpy(arrays[name]).view(tensor.shape))

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Let `to` and `double` reach the layers without parameters, which have no name."""
        for layer in self.layers:
            layer._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _module(self, node: Node) -> nn.Module:
        """A parameter is registered once, under its first name, however many modules use it."""
        if not node.parameters:
            return module_for(node)
        identity = node.layer, *node.parameters.values()
        if identity in self._shared:
            return self._shared[identity]
        module = self._shared[identity] = module_for(node)
        names = {own or "value": one.name for own, one in node.parameters.items()}
        is_whole = all(name == f"{node.path}.{own}" for own, name in names.items())
        if is_whole:
            self._register(node.path, module)
        for own, name in names.items():
            if name in self._tensors:
                setattr(module, own, self._tensors[name])
                continue
            self._tensors[name] = module.state_dict(keep_vars=True)[own]
            if not is_whole:
                self._register(name, self._tensors[name])
        return module

    def _register(self, path: str, thing: nn.Module | Tensor) -> None:
        # `add_module` would refuse labels that are also attributes of a module, such as "type".
        *scopes, name = path.split(".")
        owner: Any = self
        for scope in scopes:
            owner = owner._modules.setdefault(scope, nn.Module())
        (owner._modules if isinstance(thing, nn.Module) else owner._parameters)[name] = thing

    def _plan(self, results: Sequence[Source], effects: Sequence[Node] = ()) -> Plan:
        """`effects` run even if nothing reads them, but their values are not kept."""
        needed, plan = set(results), {}
        for node, sources in reversed(self._sources.items()):
            if node in needed or node in effects:
                slots = [self._slots[source] for source in sources]
                shared = [place for place, source in enumerate(sources) if not source.is_batched]
                plan[self._slots[node] - self.first_slot] = Step(
                    slots + [_LENGTHS] * takes_lengths(node),
                    [] if node.layer.is_shareable else shared,
                    [self._slots[one] for one in dict.fromkeys(sources) if one not in needed],
                )
                needed.update(sources)
        return plan

    def _may_overwrite_source(self, number: int, node: Node) -> bool:
        (source,), slot = node.sources, self.first_slot + number - 1
        return (
            isinstance(source, Node)
            and source.layer.name in _OVERWRITABLE
            and number in self.everything
            and self.everything[number].dropped == [slot]
            and all(number not in (segment.start, segment.stop) for segment in self.checkpoints)
        )

    def _outputs(self, live: Live, samples: int) -> dict[str, Tensor]:
        return {name: for_each(live[slot], samples) for name, slot in self.output_slots.items()}

    def _mean_loss(self, live: Live) -> Tensor:
        value: Tensor = live[self.loss_slots[0]]
        return value.squeeze(0) if value.shape == (1,) else value.mean()

    def starting_values(self, fed: Sequence[Tensor]) -> Live:
        lengths = {
            name: fed[at].shape[axis] for at, axis, name in self.length_axes if at < len(fed)
        }
        return {_LENGTHS: lengths | {"batch": len(fed[0])}, **dict(enumerate(fed))}

    def _evaluate(self, plan: Plan, fed: Sequence[Tensor]) -> Live:
        return self._run(plan, 0, len(self.layers), self.checkpoints, self.starting_values(fed))

    def _run(
        self, plan: Plan, start: int, stop: int, segments: Sequence[Checkpoint], live: Live
    ) -> Live:
        """Run a range of nodes, dropping each value after its last reader."""
        live, number = dict(live), start
        while number < stop:
            if segments and segments[0].start == number:
                end = segments[0].stop
                inner = [segment for segment in segments[1:] if segment.start < end]
                body = partial(self._run, plan, number, end, inner)
                live = checkpoint(body, live, use_reentrant=False)
                number, segments = end, segments[1 + len(inner) :]
                continue
            if number in plan:
                step = plan[number]
                sources = [live[slot] for slot in step.sources]
                for place in step.expanded:
                    sources[place] = for_each(sources[place], live[_LENGTHS]["batch"])
                live[self.first_slot + number] = self.apply_layer(number, sources)
                for slot in step.dropped:
                    del live[slot]
            number += 1
        return live


def frozen_channels(tensor: Tensor, split: Split) -> Tensor:
    """A view."""
    return tensor.narrow(split.axis, split.trained, tensor.shape[split.axis] - split.trained)


def _masked(split: Split, gradient: Tensor) -> Tensor:
    masked = gradient.clone()
    frozen_channels(masked, split).zero_()
    return masked
