"""Chooses the weights of a new artifact, so that nothing learned is lost by accident.

They come from the first of these that there is: a weights file, the artifact being built again,
the trained artifact being built over, the seed.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from compiler.network import Network
from compiler.package.initial import initial_parameters
from compiler.package.metadata import describe
from compiler.package.progress import carry_progress
from compiler.package.weight_files import read_weights
from runtime.artifact import Learned, Meta, read_learned, read_meta
from runtime.artifact.learned import Tensors
from runtime.errors import UserError

_log = logging.getLogger(__name__)

_REINIT_ADVICE = "--reinit 'PATTERN' draws the tensors that match afresh, as for a new head"


@dataclass(frozen=True)
class Saved:
    """An artifact, without its code."""

    directory: Path
    meta: Meta
    learned: Learned

    @staticmethod
    def read(directory: Path) -> Saved:
        return Saved(directory, read_meta(directory), read_learned(directory))


@dataclass(frozen=True)
class Start:
    """What the user asked a model to start from."""

    params: Path | None = None
    reinit: Sequence[str] = ()  # patterns of names to draw afresh

    @property
    def digest(self) -> str | None:
        """Lets a repeated command see that it has already been applied."""
        if self.params is None and not self.reinit:
            return None
        digest = hashlib.sha256(repr(sorted(self.reinit)).encode())
        if self.params is not None:
            digest.update(self.params.read_bytes())
        return digest.hexdigest()


def choose_weights(
    network: Network, start: Start, source: Saved | None, existing: Saved | None, force: bool
) -> Learned:
    """`source` is the artifact being built again, and `existing` the one being built over."""
    source, existing = (
        one if one and one.learned.is_trained else None for one in (source, existing)
    )
    if start.params is not None:
        offered = read_weights(start.params)
        learned = _import(network, offered, start.params, start.reinit)
        learned = _with_records(network, learned, offered, start.reinit, source, existing)
    elif source is not None:
        offered = dict(source.learned.parameters)
        learned = _inherit(network, source, start.reinit, force)
    elif existing is not None:
        return _inherit(network, existing, start.reinit, force)
    else:
        _matching(start.reinit, network.parameters)
        return Learned(initial_parameters(network))

    if existing is not None and not force and _would_discard(existing, offered, start.reinit):
        raise UserError(
            f"{existing.directory} holds other trained weights that this build would discard\n"
            "help: choose another directory with -o, or discard them with --force"
        )
    return learned


def _import(network: Network, offered: Tensors, path: Path, reinit: Sequence[str]) -> Learned:
    redrawn = _matching(reinit, {*network.parameters, *offered})
    kept = {name: tensor for name, tensor in offered.items() if name not in redrawn}
    faults = [
        *(
            f"missing: {name}"
            for name in network.parameters
            if not (name in kept or name in redrawn)
        ),
        *_misfits(network, kept),
        *(f"not finite: {name}" for name in sorted(kept) if not np.isfinite(kept[name]).all()),
    ]
    if faults:
        raise _listing(f"{path} does not fit model {network.name}", faults, _REINIT_ADVICE)
    _log.info("imported %d tensors from %s", len(kept), path)
    return Learned(_completed(network, kept), is_trained=bool(kept))


def _with_records(
    network: Network,
    imported: Learned,
    offered: Tensors,
    reinit: Sequence[str],
    source: Saved | None,
    existing: Saved | None,
) -> Learned:
    """Add what an artifact knows about imported weights, which a weights file cannot hold."""
    kept = offered.keys() - _matching(reinit, {*network.parameters, *offered})
    shared = kept & existing.learned.parameters.keys() if existing else set()
    if existing and shared and not _would_discard(existing, offered, reinit):
        earlier, kept = existing, shared
        records = replace(existing.learned, parameters=imported.parameters)
    elif kept and source:
        # They are this artifact's model, trained further elsewhere, so they read data as it does.
        data, data_files = source.learned.data, source.learned.data_files
        earlier, records = source, replace(imported, data=data, data_files=data_files)
    else:
        return imported
    return carry_progress(records, earlier.meta, describe(network), kept)


def _inherit(network: Network, earlier: Saved, reinit: Sequence[str], force: bool) -> Learned:
    tensors = earlier.learned.parameters
    redrawn = _matching(reinit, {*network.parameters, *tensors})
    kept = {name: tensor for name, tensor in tensors.items() if name not in redrawn}
    faults = _misfits(network, kept)
    if faults and not force:
        raise _listing(
            f"{earlier.directory} holds trained weights that do not fit model {network.name}",
            faults,
            f"{_REINIT_ADVICE}; --force starts again from untrained weights",
        )
    if faults or not kept:
        _log.info("starting from untrained weights, not from those of %s", earlier.directory)
        return Learned(initial_parameters(network))
    _log.info("kept the trained weights of %s", earlier.directory)
    learned = replace(earlier.learned, parameters=_completed(network, kept))
    return carry_progress(learned, earlier.meta, describe(network), kept.keys())


def _would_discard(existing: Saved, offered: Tensors, reinit: Sequence[str]) -> bool:
    return not all(
        (name in offered and np.array_equal(tensor, offered[name], equal_nan=True))
        or any(fnmatchcase(name, pattern) for pattern in reinit)
        for name, tensor in existing.learned.parameters.items()
    )


def _completed(network: Network, kept: Tensors) -> Tensors:
    drawn = initial_parameters(network, [name for name in network.parameters if name not in kept])
    if drawn:
        _log.info("drew afresh: %s", ", ".join(drawn))
    return {**kept, **drawn}


def _misfits(network: Network, tensors: Tensors) -> list[str]:
    shapes = {name: parameter.shape for name, parameter in network.parameters.items()}
    extra = [f"extra: {name}" for name in sorted(tensors) if name not in shapes]
    return extra + [
        f"misshapen: {name} is {list(tensors[name].shape)}, but the model takes {list(shape)}"
        for name, shape in shapes.items()
        if name in tensors and tensors[name].shape != shape
    ]


def _matching(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            is_scope = any(fnmatchcase(name, f"{pattern}.*") for name in names)
            advice = f"write '{pattern}.*'" if is_scope else "`tvmnet check` lists the layers"
            raise UserError(f"--reinit '{pattern}' matches no parameter\nhelp: {advice}")
        matched |= found
    return matched


def _listing(headline: str, faults: Sequence[str], advice: str) -> UserError:
    return UserError("\n".join([headline, *(f"  {fault}" for fault in faults), f"help: {advice}"]))
