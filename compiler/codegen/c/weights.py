"""What an artifact has learned, as the C source that a device starts from. It needs no TVM."""

from __future__ import annotations

import json

from runtime.artifact import Learned, Meta
from runtime.artifact.encoding import encodings_of
from runtime.artifact.parts import in_parts
from runtime.artifact.streams import Streamed, streams_of
from runtime.data import Reading, Signature
from runtime.data.tables.legend import legend
from runtime.executors.base import average_name
from runtime.executors.split import splits_of
from runtime.weighing import given_tensors, most_targets


def weight_sources(meta: Meta, learned: Learned) -> dict[str, bytes]:
    """The files that change with the weights. Only target c has any."""
    if meta["target"]["backend"] != "c":
        return {}
    # This loads Jinja, which other targets never wait for.
    from compiler.codegen.c.rendering import FOLDER, render

    streams = streams_of(learned.parameters, learned.averages, learned.optimizer, learned.gradients)
    streams = in_parts(streams, splits_of(meta))
    streams |= {name: own.encode(streams[name]) for name, own in encodings_of(meta).items()}
    tensors = {**Streamed(streams), **given_tensors(meta, learned)}
    # A parameter that has no average yet is its own, and a tensor of zeros takes no flash.
    sources = [
        name if name in tensors else name.removeprefix(average_name(""))
        for name in meta["program"]["state"]
    ]
    tensors = {name: tensors[name] for name in sources if name in tensors and tensors[name].any()}
    numbers = {name: number for number, name in enumerate(tensors)}
    reading, signature = Reading.of_learned(learned, meta), Signature.from_meta(meta)
    scales = [reading.scales.get(name) for name in signature.slots]
    scales += [reading.output_scales.get(output.name) for output in signature.outputs]
    meanings = legend(reading, signature)
    files = {f"{FOLDER}/legend.json": json.dumps(meanings, indent=1).encode()} if meanings else {}
    return files | render(
        "weights.c",
        meta["name"],
        tensors=tensors,
        state=[numbers.get(name) for name in sources],
        scales=scales,
        counters=learned.counters,
        waiting_targets=_waiting_targets(meta, learned),
    )


def _waiting_targets(meta: Meta, learned: Learned) -> float:
    """How many targets the accumulated gradients stand for."""
    counters = learned.counters
    if not counters.accumulated:
        return 0
    return counters.accumulated * most_targets(Signature.from_meta(meta)) - counters.targets_lacking
