"""What a spec shows of the units of its inputs, targets and outputs."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property

from compiler.layers.activation import Activation, Dropout
from compiler.layers.functions import Comparison, Log, Operator
from compiler.layers.joining import Concat
from compiler.layers.normalization import Normalize
from compiler.layers.pointwise import Pointwise
from compiler.layers.values import Numbers
from compiler.network import Input, Network, Node, Source, ancestors
from compiler.sizes import most_elements
from compiler.training.losses import L1, Huber, Mse, Term

_FAR_FROM_ONE = 10  # a factor
_NORMS = ("normalize", "batch_norm", "layer_norm", "rms_norm", "group_norm")


class Units:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._readers: dict[Source, list[Node]] = defaultdict(list)
        for node in network.all_nodes:
            for source in node.sources:
                self._readers[source].append(node)

    def is_raw(self, fed: Input) -> bool:
        """Whether a scale would change what the spec computes."""
        if fed in self._network.inputs:
            return fed in self._raw_values
        terms = self._readers[fed]
        if not terms or not all(_is_regression(one) and one.sources[1] is fed for one in terms):
            return True
        output = terms[0].sources[0]
        is_alike = output.shape == fed.shape or most_elements(fed.shape) == 1
        is_output = [*self._network.outputs.values()].count(output) == 1
        return not (is_output and is_alike and self._readers[output] == terms)

    def is_rescaled(self, fed: Input) -> bool:
        """Whether the spec gives it a scale, or gives one to what a target is set against."""
        is_target = fed in self._network.targets
        return all(
            node in self._rescaling or (is_target and any(map(_ends_rescaled, node.sources)))
            for node in self._readers[fed]
        )

    def normalizer(self, fed: Input) -> Normalize | None:
        """The `normalize` layer that reads an input and changes its values, if any."""
        waiting = list(self._readers[fed])
        for node in waiting:
            if isinstance(node.layer, Normalize) and node.layer != Normalize():
                return node.layer
            waiting += self._readers[node] if node.layer.only_rearranges else ()
        return None

    def first_with_weights(self, fed: Input) -> set[Node]:
        reached: set[Source] = {fed}
        readers: set[Node] = set()
        for node in self._network.nodes:
            if not reached.isdisjoint(node.sources):
                (readers if node.parameters else reached).add(node)
        return readers

    def after_weights(self, output: Source) -> set[Source]:
        """The output, and what it is computed from, back to the last layers with parameters."""
        return ancestors([output], self._network.nodes, lambda node, _: not node.parameters)

    def heads(self, *outputs: Source) -> set[Node]:
        """Their last layers with parameters."""
        values = (one for output in outputs for one in self.after_weights(output))
        return {one for one in values if isinstance(one, Node) and one.parameters}

    def origin(self, output: Source) -> str:
        """A digest of the paths of its last layers with parameters, and of what follows them.

        While the weights are kept, values of one origin mean the same, whatever their labels.
        """
        digests: dict[Source, str] = {}
        for node in filter(self.after_weights(output).__contains__, self._network.nodes):
            sources = [digests.get(source, "input") for source in node.sources]
            if isinstance(node.layer, Dropout) or node.layer.name in ("flatten", "reshape"):
                digests[node] = sources[0]
                continue
            parts = node.path if node.parameters else (node.layer.name, _chosen(node), sources)
            digests[node] = hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
        return digests.get(output, "input")

    @cached_property
    def _raw_values(self) -> set[Source]:
        """Those whose scale matters to a formula or a loss that reads them."""
        raw: set[Source] = set()
        for node in reversed(self._network.all_nodes):
            layer = node.layer
            if layer.only_rearranges or isinstance(layer, Concat):
                is_raw = node in raw
            else:
                is_function = isinstance(layer, Pointwise) and not isinstance(layer, Activation)
                is_raw = node.role != "layer" or is_function
            raw.update(node.sources if is_raw else ())
        return raw

    @cached_property
    def _rescaling(self) -> set[Node]:
        """The nodes that take the size out of what they read, or whose readers all do."""
        found: set[Node] = set()
        for node in reversed(self._network.all_nodes):
            layer, readers = node.layer, self._readers[node]
            passes_on = layer.only_rearranges or _constants(node) or isinstance(layer, Concat)
            if (
                isinstance(layer, Log | Comparison)
                or layer.name in _NORMS
                or any(map(_is_far_from_one, _constants(node)))
                or (passes_on and readers and found.issuperset(readers))
            ):
                found.add(node)
        return found


def ending(output: Source) -> Iterator[str]:
    """The kinds of its layers, from the last back to one that has a matrix or a kernel."""
    while isinstance(output, Node):
        yield output.title
        if not output.sources or any(len(one.shape) > 1 for one in output.parameters.values()):
            return
        output = output.sources[-1]


def _is_regression(node: Node) -> bool:
    return isinstance(node.layer, Term) and isinstance(node.layer.loss, Mse | L1 | Huber)


def _ends_rescaled(value: Source) -> bool:
    while isinstance(value, Node) and (value.layer.only_rearranges or _constants(value)):
        if any(map(_is_far_from_one, _constants(value))):
            return True
        value = next((one for one in value.sources if one.is_batched), value.sources[0])
    return isinstance(value, Node) and value.layer.name == "normalize"


def _constants(node: Node) -> Sequence[float]:
    """Those that it shifts or stretches a value by."""
    if type(node.layer) is Operator and node.layer.symbol != "**":
        for source in node.sources:
            if isinstance(source, Node) and isinstance(source.layer, Numbers):
                value = source.layer.value
                return value if isinstance(value, tuple) else (value,)
    return ()


def _is_far_from_one(number: float) -> bool:
    return bool(number) and not 1 / _FAR_FROM_ONE < abs(number) < _FAR_FROM_ONE


def _chosen(node: Node) -> Mapping[str, object]:
    """Arguments at their defaults are left out, so that a layer can gain new ones."""
    values = ((one, getattr(node.layer, one.name)) for one in fields(node.layer))
    return {one.name: value for one, value in values if value != one.default}
