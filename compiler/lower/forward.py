"""The forward pass: every layer in turn, then the loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import relax

from compiler.layers.site import Arranged, Site
from compiler.lower.function import Trace
from compiler.lower.slicing import batch_slices, sliced_nodes
from compiler.network import Input, Network, Node, Scores
from compiler.primitives.base import TensorType
from compiler.primitives.movement import Place, Slice
from compiler.sizes import Varying
from runtime.executors.base import LOSS, OUTPUT, TARGET, input_name

Values = dict[Input | Node, Arranged]


def trace_forward(trace: Trace, network: Network, is_training: bool, with_loss: bool) -> None:
    forward = _Forward(trace, network, is_training)
    values = forward.values()
    output = values[network.output]
    trace.tracer.layer = None
    trace.write(OUTPUT, output.row_major().tensor)
    if with_loss and network.training:
        loss = network.training.loss
        dtype, shape = loss.target(network.output.shape)
        target = trace.read(TARGET, TensorType((forward.batch, *shape), dtype))
        if network.scores:
            loss, output = loss.on_scores(), forward.scores(network.scores, values)
        trace.write(LOSS, loss.lower(output, Arranged.plain(target)))


class _Forward:
    def __init__(self, trace: Trace, network: Network, is_training: bool) -> None:
        self.trace, self.network, self.is_training = trace, network, is_training
        self.batch = Varying.of("batch", network.batch)

    def values(self) -> Values:
        network, values = self.network, Values()
        for input in network.inputs:
            type = TensorType((self.batch, *input.shape), input.dtype)
            values[input] = Arranged.plain(self.trace.read(input_name(input.name), type))
        if first := sliced_nodes(network):
            values |= self._lower_in_slices(first, values)
        checkpoints = [
            c for c in network.checkpoints if self.is_training and max(c.start, first) < c.stop
        ]
        starts = Counter(max(checkpoint.start, first) for checkpoint in checkpoints)
        stops = Counter(checkpoint.stop for checkpoint in checkpoints)
        for number, node in enumerate(network.nodes[first:], first):
            for _ in range(starts[number]):
                self._mark(values, node.sources[0], relax.op.grad.start_checkpoint)
            self._lower(number, values)
            for _ in range(stops[number + 1]):
                self._mark(values, node, relax.op.grad.end_checkpoint)
        return values

    def scores(self, scores: Scores, values: Values) -> Arranged:
        """Lower the last layers again, without their activations."""
        unsquashed: Values = {node: values[node.sources[0]] for node in scores.activations}
        for number, node in enumerate(self.network.nodes):
            if node in scores.later:
                self._apply(number, unsquashed)
        return unsquashed[self.network.output]

    def _lower(self, number: int, values: Values) -> None:
        self.trace.tracer.layer = number
        self._apply(number, values)

    def _apply(self, number: int, values: Values) -> None:
        node = self.network.nodes[number]
        site = Site(node, number, self.is_training, self.network.trained, self.trace)
        values[node] = node.layer.lower(site, *(values[source] for source in node.sources))
        assert values[node].shape == node.shape, f"{node.layer.name} breaks its own shape rule"

    def _lower_in_slices(self, count: int, inputs: Values) -> Values:
        """Lower the first nodes, and join those of their values that later ones use."""
        starts, slices = [], []
        for start, size in batch_slices(self.batch):
            self.trace.tracer.layer = 0
            values = {key: x.holding(Slice(0, start, size)(x.tensor)) for key, x in inputs.items()}
            for number in range(count):
                self._lower(number, values)
            starts.append(start)
            slices.append(values)
        join = Place(0, tuple(starts), self.batch)
        front, rest = self.network.nodes[:count], self.network.nodes[count:]
        readers = (*rest, *(self.network.scores.activations if self.network.scores else ()))
        used = {self.network.output, *(source for node in readers for source in node.sources)}
        return {
            node: slices[0][node].holding(join(*(values[node].tensor for values in slices)))
            for node in front
            if node in used
        }

    def _mark(self, values: Values, source: Input | Node, marker: Callable[[Any], Any]) -> None:
        tensor = values[source].tensor
        marked = self.trace.tracer.builder.emit(marker(tensor.handle))
        values[source] = values[source].holding(replace(tensor, handle=marked))
