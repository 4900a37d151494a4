"""Writes a network's evaluation graph, with its weights, as ONNX."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

import onnx

from compiler.export.graph import OnnxGraph
from compiler.export.layers import translate
from compiler.layers.joining import Concat
from compiler.network import Network, Source, ancestors
from compiler.package.source import Location, read_source
from runtime.artifact import read_learned, read_meta
from runtime.artifact.encoding import as_stored
from runtime.artifact.streams import Streamed, Tensors, streams_of
from runtime.data import Reading, Signature
from runtime.data.scaling import Scale
from runtime.data.tables.legend import legend
from runtime.errors import UserError
from runtime.files import replacing

_log = logging.getLogger(__name__)

_MOST_BYTES = 2**31 - 2**24  # protobuf's limit on a message, less room for the graph


def to_onnx(
    network: Network,
    parameters: Tensors,
    scales: Mapping[str, Scale] = MappingProxyType({}),
    output_scales: Mapping[str, Scale] = MappingProxyType({}),
) -> onnx.ModelProto:
    """A model that takes the network's inputs by name, at any batch size and length."""
    if sum(tensor.nbytes for tensor in parameters.values()) > _MOST_BYTES:
        raise UserError(f"the weights of {network.name} exceed the 2 GiB that an ONNX file holds")
    graph = OnnxGraph(network)
    values: dict[Source, str] = {one: one.name for one in network.inputs}
    for one in network.inputs:
        if one.name in scales:
            graph.scope = one.name
            values[one] = graph.scaled(one.name, scales[one.name], len(one.shape))
    needed = ancestors(network.outputs.values(), network.nodes)
    for node in filter(needed.__contains__, network.nodes):
        graph.scope = node.path
        weights = {name: parameters[one.name] for name, one in node.parameters.items()}
        stays_shared = node.layer.is_shareable and not (
            node.is_batched and isinstance(node.layer, Concat)
        )
        sources = [
            values[one] if stays_shared else graph.for_each_sample(values[one], one)
            for one in node.sources
        ]
        values[node] = translate(node, graph, sources, weights)
    outputs = {
        name: graph.for_each_sample(values[one], one) for name, one in network.outputs.items()
    }
    for name, scale in output_scales.items():
        outputs[name] = graph.unscaled(outputs[name], scale, len(network.outputs[name].shape))
    return graph.finish(outputs)


def export_onnx(artifact: Location, out: Location | None) -> Path:
    learned, meta = read_learned(artifact), read_meta(artifact)
    reading = Reading.of_learned(learned, meta)
    weights = Streamed(as_stored(streams_of(learned.for_prediction), meta))
    network = read_source(artifact).elaborate()
    path = Path(f"{network.name}.onnx" if out is None else out)
    # Also keeps a slip of the hand from overwriting a spec or a file of weights.
    if path.suffix.lower() != ".onnx":
        raise UserError(f"cannot export to {path}: end its name with .onnx, or give --format")
    note = "; it replaced an earlier file" if path.exists() else ""
    with replacing(path) as file:
        model = to_onnx(network, weights, reading.scales, reading.output_scales)
        if meanings := legend(reading, Signature.from_meta(meta)):
            onnx.helper.set_model_props(model, {"legend": json.dumps(meanings)})
        file.write(model.SerializeToString())
    _log.info("exported %s to %s%s", network.name, path, note)
    return path
