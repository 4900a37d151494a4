"""Runs the front of a frozen backbone on a few samples at a time.

Nothing there is kept for the backward pass, yet its first activations are usually the largest in
the network, so they alone would set the size of the arena.
"""

from __future__ import annotations

from itertools import accumulate, takewhile

from compiler.network import Network, Node
from compiler.sizes import Size, most_elements

_SLICES = 4
_LEAST_ELEMENTS = 2**19  # below this there is too little to save
_NODES_FOR_KEPT_VALUE = 3  # about one value is kept of a product, a norm and an activation


def sliced_nodes(network: Network) -> int:
    """How many of the first nodes to run slice by slice."""
    if not network.training or network.batch < _SLICES or network.per_sample_lengths:
        return 0

    def treats_samples_alike(node: Node) -> bool:
        is_updated = any(parameter.is_updated for parameter in node.parameters.values())
        is_plain = node.role == "layer" and node.is_batched
        return is_plain and not is_updated and not node.layer.is_random

    sizes = [most_elements(node.shape) * network.training.batch for node in network.nodes]
    front = sizes[: len(list(takewhile(treats_samples_alike, network.nodes)))]
    peak, kept = max(front, default=0), sum(sizes[len(front) :]) // _NODES_FOR_KEPT_VALUE
    if peak < max(kept, _LEAST_ELEMENTS):
        return 0
    # Go on until the values are small, so that joining the slices is cheap.
    last_large = max(number for number, size in enumerate(front) if size * 2 * _SLICES > peak)
    return last_large + 2 if last_large + 1 < len(front) else 0


def batch_slices(batch: Size) -> list[tuple[Size, Size]]:
    """Each slice's first sample and size. In a short batch, some are empty."""
    sizes = [(batch + spare) // _SLICES for spare in range(_SLICES)]
    return list(zip(accumulate(sizes, initial=0), sizes, strict=False))
