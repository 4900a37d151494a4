"""The reference for samples of different lengths: PyTorch, on each sample alone.

Only batch norms and the losses' means see the samples together, as all of their real positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.twins.axes import batched_axis
from benchmarks.twins.torch_layers import BatchNorm
from benchmarks.twins.torch_losses import LossTerm
from compiler.network import Network, Node
from compiler.sizes import is_ragged

Samples = list[Tensor]  # each as a batch of one


def flat(value: Any) -> np.ndarray:
    """A list of samples or an array of them, end to end."""
    return np.concatenate([np.ravel(sample) for sample in value])


def outputs_and_loss(
    twin: Any, network: Network, fed: Sequence[Samples]
) -> tuple[dict[str, Tensor], Tensor]:
    """Each output is `flat`."""
    lives = [twin.starting_values(own) for own in zip(*fed, strict=True)]
    drawn = twin.drawn
    for number, step in sorted(twin.everything.items()):
        node, layer = network.all_nodes[number], twin.layers[number]
        sources = [[live[slot] for slot in step.sources] for live in lives]
        if isinstance(layer, BatchNorm):
            results = _normalise_together(twin, number, [x for (x,) in sources])
        elif isinstance(layer, LossTerm) and node.layer.loss.is_mean:
            rows = zip(*(_as_rows(node, layer, *pair) for pair in sources), strict=True)
            results = [twin.apply_layer(number, [*map(torch.cat, rows)])] * len(lives)
        else:
            results, first = [], 0
            for own in sources:
                if number in drawn:
                    mask = drawn[number].ravel()[first:][: own[0].numel()]
                    twin.drawn, first = {number: mask.reshape(own[0].shape)}, first + mask.size
                results.append(twin.apply_layer(number, own))
        twin.drawn = drawn
        for live, result in zip(lives, results, strict=True):
            live[twin.first_slot + number] = result

    def joined(slot: int) -> Tensor:
        return torch.cat([live[slot].flatten() for live in lives])

    outputs = {name: joined(slot) for name, slot in twin.output_slots.items()}
    return outputs, joined(twin.loss_slots[0]).mean()


def _normalise_together(twin: Any, number: int, samples: Samples) -> Samples:
    positions = [x.reshape(*x.shape[:2], -1) for x in samples]
    together = twin.apply_layer(number, [torch.cat(positions, 2)])
    parts = together.split([x.shape[2] for x in positions], 2)
    return [part.reshape(x.shape).clone() for part, x in zip(parts, samples, strict=True)]


def _as_rows(node: Node, loss: LossTerm, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """With each position as a sample, whole along the classes or else the last axis."""
    shape = node.sources[0].shape
    if not is_ragged(*shape):
        return output, target

    axis = batched_axis(-1 if loss.class_axis is None else loss.class_axis)
    kept = 1 if is_ragged((0, *shape)[axis]) else output.shape[axis]

    def rows(x: Tensor) -> Tensor:
        return x.movedim(axis, -1).reshape(-1, *[1] * len(shape[1:]), kept).movedim(-1, axis)

    is_soft = target.is_floating_point()
    return rows(output), rows(target.reshape(output.shape)) if is_soft else target.flatten()
