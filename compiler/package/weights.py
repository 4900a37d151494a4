"""Chooses the weights of a new artifact, so that nothing learned is lost by accident.

They come from the first of these that there is: a weights file, the artifact being built again,
the trained artifact being built over, the spec's `pretrained` source, the seed.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from compiler.network import Network
from compiler.package.adapters import idle_adapters, with_refitted_adapters
from compiler.package.device_state import is_device_state, with_device_state
from compiler.package.importing import (
    REINIT_ADVICE,
    completed,
    import_weights,
    listing,
    matching,
    misfits,
)
from compiler.package.initial import initial_streams
from compiler.package.metadata import describe
from compiler.package.pretrained import Origin, is_as_imported
from compiler.package.progress import carry_progress
from compiler.package.saved import Saved
from compiler.package.scales import MisfitError
from compiler.package.start import Start
from compiler.package.weight_files import artifact_of
from runtime.artifact import Learned
from runtime.artifact.encoding import encodings_of
from runtime.artifact.parts import in_parts, in_wholes
from runtime.artifact.streams import Stream, Streamed, streams_of
from runtime.errors import UserError
from runtime.executors.split import splits_of

_log = logging.getLogger(__name__)


def choose_weights(
    network: Network,
    start: Start,
    source: Saved | None,
    existing: Saved | None,
    force: bool,
    origin: Origin | None = None,
) -> Learned:
    """`source` is the artifact being built again, and `existing` the one being built over."""
    if start.params and is_device_state(start.params, source):
        source, start = with_device_state(source, start.params), replace(start, params=None)
    source, existing = (
        with_refitted_adapters(one, network) if one and one.learned.is_trained else None
        for one in (source, existing)
    )
    if origin and start.params is None and _starts_anew(origin, source or existing, start, force):
        if existing and not force and not is_as_imported(existing):
            raise _in_the_way(origin, existing)
        return origin.weights(start.reinit)
    if start.params is not None:
        offered, kept, reading = import_weights(network, start.params, start.reinit)
        offered = _unrounded(offered, source or existing)
        kept = {name: offered[name] for name in kept}
    elif source is not None:
        offered = streams_of(source.learned.parameters)
    elif existing is not None:
        return _inherit(network, existing, start.reinit, force)
    else:
        matching(start.reinit, network.parameters)
        return _untrained(network)

    discards = existing is not None and _would_discard(existing, offered, start.reinit)
    if existing and discards and not force and not is_as_imported(existing):
        remedy = "leave out --params to go on from them, " * (start.params is not None)
        raise UserError(
            f"{existing.directory} holds other trained weights that this build would discard\n"
            f"help: {remedy}choose another directory with -o, or discard them with --force"
        )
    if source and start.params is None:
        return _inherit(network, source, start.reinit, force)
    imported = Learned(completed(network, kept), is_trained=bool(kept))
    if kept and start.params and (holder := artifact_of(start.params)):
        # Even a model for other data must not be validated on what these weights have seen.
        saved = Saved.read(holder)
        imported = replace(imported, data_files=saved.learned.data_files)
        source = source or (saved if holder == start.params or reading else None)
    elif kept:
        imported = replace(imported, data=reading)
    return _with_records(network, imported, kept.keys(), source, None if discards else existing)


def _unrounded(offered: Mapping[str, Stream], saved: Saved | None) -> Mapping[str, Stream]:
    """A weight that is just the artifact's own, as its storage rounds it, stands for that one."""
    if saved is None:
        return offered
    whole = streams_of(saved.learned.parameters)
    alike = {
        name for name, one in offered.items() if name in whole and one.shape == whole[name].shape
    }
    splits = {name: split for name, split in splits_of(saved.meta).items() if name in alike}
    own, given = in_parts(whole, splits), in_parts(offered, splits)
    for name, encoding in encodings_of(saved.meta).items():
        if name in given and given[name].equals(encoding.rounded(own[name])):
            given[name] = own[name]
    return in_wholes(given, splits)


def _starts_anew(origin: Origin, earlier: Saved | None, start: Start, force: bool) -> bool:
    if earlier is None or not origin.started(earlier):
        return True
    faults = origin.lacking_in(earlier, start.reinit)
    if faults and not force and not is_as_imported(earlier):
        raise listing(
            f"{earlier.directory} holds trained weights that do not fit the spec",
            faults,
            f"{REINIT_ADVICE}; --force starts again from {origin}",
        )
    return bool(faults)


def _in_the_way(origin: Origin, existing: Saved) -> UserError:
    before = existing.meta.get("source")
    name = before["name"] if before else "no published model"
    began = "another revision, contents or `reinit`" if name == str(origin) else name
    return UserError(
        f"{existing.directory} holds weights trained from {began}, and starting from {origin} "
        "would discard them\nhelp: choose another directory with -o, or discard them with --force"
    )


def _with_records(
    network: Network,
    imported: Learned,
    kept: Collection[str],
    source: Saved | None,
    existing: Saved | None,
) -> Learned:
    """Add what an artifact knows about imported weights, which a weights file cannot hold."""
    if existing and (shared := {name for name in kept if name in existing.learned.parameters}):
        earlier, kept = existing, shared
        # What was imported may be their averages.
        own = {n: one for n, one in streams_of(existing.learned.parameters).items() if n in shared}
        parameters = Streamed(streams_of(imported.parameters) | own)
        records = replace(existing.learned, parameters=parameters)
    elif kept and source:
        # They are this artifact's model, trained further elsewhere, so they read data as it does.
        data, data_files = source.learned.data, source.learned.data_files
        earlier, records = source, replace(imported, data=data, data_files=data_files)
    else:
        return carry_progress(imported, describe(network), network, kept) if kept else imported
    return carry_progress(records, earlier.meta, network, kept)


def _inherit(network: Network, earlier: Saved, reinit: Sequence[str], force: bool) -> Learned:
    tensors = streams_of(earlier.learned.parameters)
    redrawn = matching(reinit, {*network.parameters, *tensors})
    kept = {name: tensor for name, tensor in tensors.items() if name not in redrawn}
    faults = misfits(network, kept)
    if faults and not force:
        raise listing(
            f"{earlier.directory} holds trained weights that do not fit model {network.name}",
            faults,
            f"{_renumbering(network, kept)}{REINIT_ADVICE}; "
            "--force starts again from untrained weights",
        )
    if faults or not kept:
        return _start_again(network, earlier)
    learned = replace(earlier.learned, parameters=completed(network, kept))
    try:
        learned = carry_progress(learned, earlier.meta, network, kept.keys())
    except MisfitError:
        if not force:
            raise
        return _start_again(network, earlier)
    _log.warning("kept the trained weights of %s", earlier.directory)
    return learned


def _renumbering(network: Network, kept: Mapping[str, Stream]) -> str:
    """Advice, if a tensor that the model has no place for would fit under another number."""

    def kind(name: str, shape: Sequence[int]) -> object:
        return re.sub(r"\b\d+\b", "", name), tuple(shape)

    wanted = network.parameters
    lacking = {kind(name, one.shape): name for name, one in wanted.items() if name not in kept}
    for name, tensor in kept.items():
        if name not in wanted and (new := lacking.get(kind(name, tensor.shape))):
            return (
                f"{name} may have become {new}: layers without labels are numbered, so adding or "
                "removing one renumbers those after it. Labels such as `head: dense(3)`, given "
                "before training, prevent that\nhelp: "
            )
    return ""


def _start_again(network: Network, earlier: Saved) -> Learned:
    _log.warning("starting from untrained weights, not from those of %s", earlier.directory)
    return _untrained(network)


def _would_discard(existing: Saved, offered: Mapping[str, Stream], reinit: Sequence[str]) -> bool:
    averaged = streams_of(existing.learned.for_prediction)
    idle = idle_adapters(existing.learned.weights)
    return not all(
        any(fnmatchcase(name, pattern) for pattern in reinit)
        or (name in offered and any(map(offered[name].equals, {tensor, averaged[name]})))
        for name, tensor in streams_of(existing.learned.parameters).items()
        if name not in idle
    )


def _untrained(network: Network) -> Learned:
    return Learned(Streamed(initial_streams(network, network.parameters)))
