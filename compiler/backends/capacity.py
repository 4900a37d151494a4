"""The limits that depend on the target, and so are beyond `check`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from compiler import limits
from compiler.diagnostics import error
from compiler.kernels.frame import ScratchTooLarge
from compiler.layers.attention import Attending
from compiler.network import Network
from compiler.sizes import most_elements
from compiler.targets import Target


@contextmanager
def within_capacity(network: Network, target: Target) -> Iterator[None]:
    """Around the generation of kernels: what the target cannot hold is an error at its layer."""
    if target.backend == "cuda":
        _require_storable_scores(network)
    try:
        yield
    except ScratchTooLarge as excess:
        number = excess.kernel.layer
        node = network.nodes[-1 if number is None else number]
        raise error(
            node.span,
            f"`{node.layer.name}` needs more working memory than the limit of "
            f"{limits.SCRATCH_BYTES:,} bytes for each thread",
            "make this layer smaller, or the last axis of its input shorter",
        ) from None


def _require_storable_scores(network: Network) -> None:
    for node in network.nodes:
        if isinstance(node.layer, Attending):
            shapes = (source.shape for source in node.sources)
            scores = most_elements((network.batch, *node.layer.scores(*shapes)))
            if scores > limits.ELEMENTS:
                raise error(
                    node.span,
                    f"on a GPU, `{node.layer.name}` stores its scores: {scores:,} in a batch of "
                    f"{network.batch}, and the limit is {limits.ELEMENTS:,}",
                    "lower `batch` (`accumulate` makes up for it), or build for a CPU",
                )
