"""Finds out whether a spec, however it was edited, still computes a model of its family."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from compiler.diagnostics import SpecError
from compiler.families.design import TYPE_IDS, Design, literal
from compiler.families.family import Family
from compiler.families.files import Json
from compiler.families.pictures import Pictures
from compiler.families.pooling import MODES, Pooling
from compiler.layers.arguments import show
from compiler.network import Input, Network, Node, Source, ancestors
from compiler.sizes import largest

_ONLY_IN_TRAINING = ("dropout", "padding_idx", "adapter")  # layers' arguments


class Unlike(Exception):
    """Says where a spec departs from its family's model."""


def has_head(network: Network, family: Family) -> bool:
    return family.generates or f"{family.last_layer}.weight" in network.parameters


def recognise(network: Network, family: Family, constants: Json) -> Design:
    """The design with these constants that predicts just as the network does."""
    if len(network.outputs) > 1:
        raise Unlike(f"it has {len(network.outputs)} outputs, and {family.title} has one")
    first: Unlike | None = None
    for design in _candidates(network, family, constants):
        try:
            _compare(network, design.network(), family)
        except SpecError as error:
            raise Unlike(f"with its constants, {error.diagnostics[0].message}") from error
        except Unlike as difference:
            first = first or difference
        else:
            return design
    assert first
    raise first


def _candidates(network: Network, family: Family, constants: Json) -> Iterator[Design]:
    fed, last = network.inputs[0], network.parameters.get(f"{family.last_layer}.weight")
    design = Design(
        family=family, constants=constants, input=fed.name, outputs=last.shape[0] if last else None
    )
    if len(fed.shape) != (1 if family.reads == "text" else 3):
        raise Unlike(f"its input is {show(fed.shape)}, which {family.title} does not take")
    if family.reads == "images":
        pictures = Pictures(tuple(map(largest, fed.shape[1:])), network.data.resize)
        layer: Any = next((node.layer for node in network.nodes if fed in node.sources), None)
        if layer and layer.name == "normalize":
            pictures = pictures._replace(mean=layer.mean, std=layer.std)
        yield replace(design, pictures=pictures._replace(resample=network.data.resample))
        return
    reads_pairs = any(one.name == TYPE_IDS for one in network.inputs)
    design = replace(design, context=largest(fed.shape[0]), reads_pairs=reads_pairs)
    if family.generates:
        yield replace(design, outputs=None)
        return
    needed = ancestors([network.output], network.nodes)
    normalises = any(node.layer.name == "sqrt" for node in network.nodes if node in needed)
    for mode in ["mean"] if last else MODES:
        yield replace(design, pooling=Pooling(mode, normalises))


def _compare(own: Network, model: Network, family: Family) -> None:
    """Equal computations get equal numbers, whatever their labels and their order in the spec."""
    numbers: dict[object, int] = {}
    wanted, found = _numbered(model, numbers), _numbered(own, numbers)
    if found[own.output] == wanted[model.output]:
        return
    known, present = set(wanted.values()), set(found.values())
    extra = next((one for one, number in found.items() if number not in known), None)
    absent = next((one for one, number in wanted.items() if number not in present), None)
    if extra is None:
        raise Unlike(f"it ends before {family.title}'s {_described(absent or model.output)}")
    if absent is None:
        raise Unlike(f"{_described(extra)} at {extra.span} is not part of {family.title}")
    place = f"{_described(extra)} at {extra.span}"
    if _described(extra) == _described(absent):
        raise Unlike(f"{place} has other sources or sizes than in {family.title}")
    raise Unlike(f"it has {place}, where {family.title} has {_described(absent)}")


def _numbered(network: Network, numbers: dict[object, int]) -> dict[Source, int]:
    """For each value that the output depends on, in order."""
    needed = ancestors([network.output], network.nodes)
    found: dict[Source, int] = {}
    values: list[Source] = [*network.inputs, *network.nodes]
    for one in filter(needed.__contains__, values):
        if isinstance(one, Input):
            found[one] = numbers.setdefault((one.name, one.dtype), len(numbers))
        elif one.layer.name == "dropout":
            found[one] = found[one.sources[0]]
        else:
            bases = (own for own in one.parameters.values() if not own.is_adapter)
            parameters = tuple((own.name, own.shape) for own in bases)
            sources = tuple(found[source] for source in one.sources)
            key = one.layer.name, tuple(_arguments(one).items()), parameters, sources
            found[one] = numbers.setdefault(key, len(numbers))
    return found


def _arguments(node: Node) -> Json:
    given = {} if node.layer.name == "param" else vars(node.layer)
    return {name: one for name, one in given.items() if name not in _ONLY_IN_TRAINING}


def _described(value: Source) -> str:
    if isinstance(value, Input):
        return f"the input `{value.name}`"
    given = _arguments(value).items() if value.role == "layer" else ()
    listed = ", ".join(f"{name}={literal(one)}" for name, one in given if one is not None)
    return f"`{value.path.partition('#')[0]}: {value.title}{f'({listed})' * bool(listed)}`"
