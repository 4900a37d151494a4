"""Carries trained adapters over to another `adapter` setting, with their results unchanged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from compiler.layers.adapter import DOWN, UP
from compiler.network import Network
from compiler.package.initial import initial_streams
from compiler.package.saved import Saved
from runtime.artifact import Meta
from runtime.artifact.streams import Stream, Streamed
from runtime.executors.base import average_name

Streams = Mapping[str, Stream]


def is_adapter(name: str) -> bool:
    return name.endswith((f".{DOWN}", f".{UP}"))


def partner(name: str) -> str:
    """The other half of an adapter."""
    own, other = (DOWN, UP) if name.endswith(DOWN) else (UP, DOWN)
    return name.removesuffix(own) + other


def idle_adapters(weights: Streams) -> set[str]:
    """The tensors of those that still add nothing, and so hold nothing to lose."""
    ups = (name for name in weights if name.endswith(f".{UP}"))
    zeros = [name for name in ups if not any(block.any() for block in weights[name].blocks())]
    return {*zeros, *map(partner, zeros)}


def with_refitted_adapters(saved: Saved, network: Network) -> Saved:
    weights = refitted(saved.learned.weights, saved.meta, network)
    return replace(saved, learned=saved.learned.with_weights(weights))


def refitted(weights: Streams, meta: Meta, network: Network) -> Streams:
    """Parameters and averages of the artifact that `meta` describes, for this network.

    An adapter that has no room in it is left as it is, to be refused, unless it is idle.
    """
    before, after = meta.get("adapter"), network.settings.adapter
    if not before:
        return weights
    fitted = dict(weights)
    is_alike = after and (after.rank, after.alpha) == (before["rank"], before["alpha"])
    for path in before["layers"]:
        down, up = f"{path}.{DOWN}", f"{path}.{UP}"
        names = down, up, average_name(down), average_name(up)
        own = {name: weights[name] for name in names if name in weights}
        if is_alike and up in network.parameters:
            continue
        if own.keys() <= idle_adapters(own):
            for name in own:
                del fitted[name]
        elif after and _has_room(network, down, weights[down]):
            factor = before["alpha"] / before["rank"] / after.scale
            fresh = Streamed(initial_streams(network, [down]))[down][before["rank"] :]
            for name, tensor in Streamed(own).items():
                fitted[name] = Stream.of(
                    np.concatenate([tensor, fresh])
                    if name.endswith(DOWN)
                    else np.pad(tensor * np.float32(factor), [(0, 0), (0, len(fresh))])
                )
    return fitted


def _has_room(network: Network, down: str, trained: Stream) -> bool:
    wanted = network.parameters.get(down)
    return bool(
        wanted and wanted.shape[0] >= trained.shape[0] and wanted.shape[1] == trained.shape[1]
    )
