"""The named tensors of a program, and those that each entry takes, gives and changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from compiler.lower.function import Stored
from compiler.network import Input, Network
from compiler.optimise.kernel import Kernel
from compiler.optimise.starts import lengths_tensors
from compiler.primitives.base import TensorType
from runtime.executors.base import (
    LOSS,
    NEW_TOKENS,
    average_name,
    best_name,
    gradient_name,
    input_name,
    is_for_decoding,
    next_scores_name,
    output_name,
)


class EntryTensors(NamedTuple):
    """All that a caller needs to know of an entry."""

    feeds: tuple[str, ...]  # inputs and then targets, by the names that they are fed under
    results: tuple[str, ...]  # the tensors of the outputs, and then the loss
    changes: tuple[str, ...]  # state that it writes

    @staticmethod
    def of(network: Network, kernels: Iterable[Kernel]) -> EntryTensors:
        """Feeds that no kernel reads are listed too, so a call's arguments follow from the spec."""
        names = (value.stored_as for kernel in kernels for value in kernel.writes)
        written = dict.fromkeys(filter(None, names))
        forms = (str, best_name, next_scores_name)
        outputs = (output_name(form(name)) for name in network.outputs for form in forms)
        results = tuple(filter(written.__contains__, (*outputs, LOSS)))
        feeds = fed(network) if LOSS in results else network.inputs if results else ()
        changes = tuple(name for name in written if name not in results)
        if any(map(is_for_decoding, results)):
            return EntryTensors((NEW_TOKENS,), results, changes)
        return EntryTensors(tuple(one.name for one in feeds), results, changes)


def fed(network: Network) -> tuple[Input, ...]:
    """What any entry takes."""
    return (*network.inputs, *(network.targets if network.training else ()))


def with_unread(
    network: Network, traced: Mapping[str, Stored], has_gradients: bool
) -> dict[str, Stored]:
    """Whatever a caller may feed, read or write has a place, even if no function mentions it."""
    batch, gradients = network.samples.size, gradient_name("")
    stored = {n: one for n, one in traced.items() if has_gradients or not n.startswith(gradients)}
    for one in fed(network):
        stored.setdefault(input_name(one.name), Stored(TensorType((batch, *one.shape), one.dtype)))
    for name, type in lengths_tensors(network.samples, network.per_sample_lengths).items():
        stored[name] = Stored(type)
    for name, shape in network.given.items():
        stored.setdefault(name, Stored(TensorType(shape)))
    for name, parameter in network.held.items():
        layout = stored.setdefault(name, Stored(TensorType(parameter.shape)))
        if has_gradients and name in network.trained:
            stored.setdefault(gradient_name(name), layout)
    for name in network.averaged:
        stored.setdefault(average_name(name), stored[name])
    return stored
