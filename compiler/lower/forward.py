"""The forward pass: every layer in turn, then the loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import relax

from compiler.layers.pointwise import apply_pointwise
from compiler.layers.site import Arranged, Site
from compiler.lower.function import Trace
from compiler.lower.head import WideHead
from compiler.lower.merging import merge_formulas
from compiler.lower.slicing import batch_slices, sliced_nodes
from compiler.network import Input, Network, Node, Source, ancestors
from compiler.primitives.base import TensorType
from compiler.primitives.elementwise import Elementwise
from compiler.primitives.movement import Place, Slice, reshape
from compiler.primitives.pixels import ReadPixels, widen_samples
from compiler.primitives.reduction import mean_to
from runtime.executors.base import LOSS, best_name, input_name, output_name

Values = dict[Source, Arranged]


class Mode(NamedTuple):
    is_training: bool
    has_loss: bool
    heads: tuple[WideHead, ...] = ()  # that are lowered with their terms of the loss


def trace_forward(trace: Trace, network: Network, mode: Mode) -> None:
    trace.reads_averages = not mode.is_training and bool(network.averaged)
    forward = _Forward(trace, network, mode)
    values = forward.values()
    trace.tracer.layer = None
    for name, output in network.outputs.items():
        if output not in forward.unstored:
            value = values[output].for_each(forward.batch)
            trace.write(output_name(name), value.row_major().tensor)
    if mode.has_loss and network.objective:
        for number in range(len(network.nodes), len(network.all_nodes)):
            forward.apply(number, values)
        loss = values[network.objective.value].tensor
        trace.write(LOSS, reshape(loss, ()) if loss.shape == (1,) else mean_to(loss, ()))


class _Forward:
    def __init__(self, trace: Trace, network: Network, mode: Mode) -> None:
        self.trace, self.network, self.mode = trace, network, mode
        self._heads = {head.term: head for head in mode.heads}
        self.unstored = {node for head in mode.heads for node in head.nodes}
        self.batch = network.samples.size
        outputs = set(network.outputs.values())
        self._results = outputs | ({network.objective.value} if network.objective else set())
        self._merged = merge_formulas(network, self._results)
        self._needed = None if mode.has_loss else ancestors(outputs, network.nodes)

    def values(self) -> Values:
        network, values = self.network, Values()
        for fed in network.inputs + (network.targets if self.mode.has_loss else ()):
            values[fed] = self._read(fed)
        if first := sliced_nodes(network):
            values |= self._lower_in_slices(first, values)
        checkpoints = [
            c for c in network.checkpoints if self.mode.is_training and max(c.start, first) < c.stop
        ]
        starts = Counter(max(checkpoint.start, first) for checkpoint in checkpoints)
        stops = Counter(checkpoint.stop for checkpoint in checkpoints)
        for number, node in enumerate(network.nodes[first:], first):
            for _ in range(starts[number]):
                source = (*node.sources, network.inputs[0])[0]
                self._mark(values, source, relax.op.grad.start_checkpoint)
            self._lower(number, values)
            for _ in range(stops[number + 1]):
                self._mark(values, node, relax.op.grad.end_checkpoint)
        return values

    def _read(self, fed: Input) -> Arranged:
        trace, name = self.trace, input_name(fed.name)
        if trace.lowering.reads_bytes and fed in self.network.int16_sounds:
            samples = trace.read(name, TensorType((self.batch, *fed.shape), "int16"))
            return Arranged.plain(widen_samples(samples))
        if not (trace.lowering.reads_bytes and fed in self.network.byte_images):
            return Arranged.plain(trace.read(name, TensorType((self.batch, *fed.shape), fed.dtype)))
        (channels, *plane), has_planes = fed.shape, self.network.settings.pixels == "chw"
        shape = fed.shape if has_planes else (*plane, channels)
        pixels = trace.read(name, TensorType((self.batch, *shape), "uint8"))
        floats = ReadPixels(has_planes)(pixels, trace.pixel_scale(fed.name, channels))
        return Arranged(floats, (1, 2, 0))

    def _lower(self, number: int, values: Values) -> None:
        self.trace.tracer.layer = number
        self.apply(number, values)

    def apply(self, number: int, values: Values) -> None:
        node = self.network.all_nodes[number]
        merged = self._merged.get(node)
        if (node in self._merged and not merged) or (self._needed and node not in self._needed):
            return
        if node in self.unstored:  # so the head's own source is what reaches its term
            values[node] = values[node.sources[0]]
            return
        if node in self._heads:
            values[node] = self._lower_head(node, values)
        elif merged and merged.sources != node.sources:
            sources = [values[source] for source in merged.sources]
            values[node] = apply_pointwise(Elementwise(merged.expression), sources)
        else:
            site = Site(node, number, self.batch, self.mode.is_training, self.trace)
            values[node] = node.layer.lower(site, *self._sources(node, values))
        assert values[node].shape == node.shape, f"{node.layer.name} breaks its own shape rule"

    def _lower_head(self, term: Node, values: Values) -> Arranged:
        head, tracer = self._heads[term], self.trace.tracer
        tracer.layer = number = self.network.nodes.index(head.nodes[0])
        site = Site(head.nodes[0], number, self.batch, self.mode.is_training, self.trace)
        loss, best = head.lower(site, *self._sources(term, values))
        for name, output in self.network.outputs.items():
            if output in head.nodes:
                self.trace.write(output_name(best_name(name)), best.row_major().tensor)
        tracer.layer = None
        return loss

    def _sources(self, node: Node, values: Values) -> list[Arranged]:
        stays_shared = node.layer.is_shareable
        return [
            values[one] if one.is_batched or stays_shared else values[one].for_each(self.batch)
            for one in node.sources
        ]

    def _lower_in_slices(self, count: int, fed: Values) -> Values:
        """Lower the first nodes, and join those of their values that later ones use."""
        starts, slices = [], []
        for start, size in batch_slices(self.batch):
            self.trace.tracer.layer = 0
            values = {key: x.holding(Slice(0, start, size)(x.tensor)) for key, x in fed.items()}
            for number in range(count):
                self._lower(number, values)
            starts.append(start)
            slices.append(values)
        join = Place(0, tuple(starts), self.batch)
        front, rest = self.network.nodes[:count], self.network.all_nodes[count:]
        used = self._results | {source for node in rest for source in node.sources}
        return {
            node: slices[0][node].holding(join(*(values[node].tensor for values in slices)))
            for node in front
            if node in used and node in slices[0]
        }

    def _mark(self, values: Values, source: Source, marker: Callable[[Any], Any]) -> None:
        tensor = values[source].tensor
        marked = replace(tensor, handle=self.trace.tracer.builder.emit(marker(tensor.handle)))
        values[source] = replace(values[source], tensor=marked)
