"""Holds a file of weights against a model: which tensors it offers, and what does not fit."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from compiler.layers.adapter import DOWN
from compiler.network import Network
from compiler.package.adapters import is_adapter, partner, refitted
from compiler.package.initial import initial_streams
from compiler.package.weight_files import artifact_of, read_weights, wrong_type
from runtime.artifact import read_meta
from runtime.artifact.streams import Stream, Streamed
from runtime.errors import UserError

_log = logging.getLogger(__name__)

_MOST_NAMED = 12  # tensors in a message
REINIT_ADVICE = "--reinit 'PATTERN' draws the tensors that match afresh, as for a new head"


class Imported(NamedTuple):
    offered: Mapping[str, Stream]  # by the model's names
    kept: Mapping[str, Stream]  # those that are not to be drawn afresh
    reading: Mapping[str, Any] | None


def import_weights(network: Network, path: Path, reinit: Sequence[str]) -> Imported:
    wanted, aliases = network.parameters, aliases_of(network)
    known = {*wanted, *aliases}
    file = read_weights(path).named_for(known)
    ties = {name: stored for name, stored in file.ties.items() if name in known}
    offered = {
        name: stream
        for name, stream in file.streams.items()
        if name in known or name not in ties.values()
    } | {name: file.streams[stored] for name, stored in ties.items()}
    if artifact := artifact_of(path):
        offered = dict(refitted(offered, read_meta(artifact), network))

    redrawn = matching(reinit, {*wanted, *file.streams, *file.integers})
    unequal = []
    for alias, name in aliases.items():
        stream = offered.pop(alias, None)
        if stream is None or alias in redrawn:
            continue
        first = offered.setdefault(name, stream)
        if name not in redrawn and first is not stream and not first.equals(stream):
            unequal.append(f"not tied: {alias} differs from {name}, and the model shares them")
    kept = {name: stream for name, stream in offered.items() if name not in redrawn}
    absent = [
        name
        for name, one in wanted.items()
        if not (name in kept or name in redrawn or (one.is_adapter and partner(name) not in kept))
    ]
    faults = [
        *(
            wrong_type(name, file.integers[name]) if name in file.integers else f"missing: {name}"
            for name in absent
        ),
        *misfits(network, kept),
        *unequal,
        *(f"not finite: {name}" for name in sorted(kept) if not kept[name].is_finite()),
    ]
    if faults:
        advice = _prefix_advice(absent, kept.keys() - wanted.keys()) or REINIT_ADVICE
        raise listing(f"{path} does not fit model {network.name}", faults, advice)

    _log.info("imported %d tensors from %s", len(kept), path)
    for name in sorted(ties.keys() & kept.keys()):
        if aliases.get(ties[name]) != name:
            _log.warning("%s is tied to %s in that file; here it is a copy", name, ties[name])
    if passed := [name for name in file.integers if not name.endswith("num_batches_tracked")]:
        _log.info("passed over the integer buffers %s", ", ".join(passed))
    return Imported(offered, kept, file.reading)


def aliases_of(network: Network) -> dict[str, str]:
    """The name that each later user of a shared parameter has for it in PyTorch's state_dict."""
    names = {
        f"{node.path}.{own}": parameter.name
        for node in network.nodes
        for own, parameter in node.parameters.items()
    }
    return {alias: name for alias, name in names.items() if alias not in network.parameters}


def _prefix_advice(missing: Sequence[str], extra: Collection[str]) -> str | None:
    """Drawing every tensor afresh is no remedy for names that only start differently."""
    for longer, shorter in ((extra, missing), (missing, extra)):
        prefixes = {
            n.removesuffix(end)
            for end in sorted(shorter)[:1]
            for n in longer
            if n.endswith(f".{end}")
        }
        for prefix in sorted(prefixes):
            if all(prefix + name in longer for name in shorter):
                if longer is extra:
                    scope = prefix.removesuffix(".").replace(".", ": { ")
                    return (
                        f"the file's names start with '{prefix}': put those layers in a group, "
                        f"as in `{scope}: {{ ...{' }' * prefix.count('.')}`"
                    )
                return f"the file's names lack '{prefix}': take those layers out of that group"
    return None


def misfits(network: Network, tensors: Mapping[str, Stream]) -> list[str]:
    shapes = {name: parameter.shape for name, parameter in network.parameters.items()}
    unfit = {name for name, tensor in tensors.items() if tensor.shape != shapes.get(name)}
    adapters = set(filter(is_adapter, unfit))
    unfit -= adapters
    faults = [f"extra: {name}" for name in sorted(unfit) if name not in shapes] + [
        f"misshapen: {name} is {list(tensors[name].shape)}, but the model takes {list(shape)}"
        for name, shape in shapes.items()
        if name in unfit
    ]
    if layers := sorted({name.rsplit(".", 2)[0] for name in adapters}):
        ranks = {rank for n in adapters if n.endswith(DOWN) for rank in tensors[n].shape[:1]}
        cause, adapter = "no place of their size", network.settings.adapter
        if adapter and len(ranks) == 1 and (rank := ranks.pop()) != adapter.rank:
            cause = f"the trained rank {rank}, where the spec's is {adapter.rank}"
        faults.append(
            f"adapters with {cause}, on {named(layers)}: keep `adapter` as it was, "
            "or discard them with --reinit '*.lora_*'"
        )
    return faults


def matching(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            is_scope = any(fnmatchcase(name, f"{pattern}.*") for name in names)
            advice = f"write '{pattern}.*'" if is_scope else "`tvmnet check` lists the layers"
            raise UserError(f"--reinit '{pattern}' matches no parameter\nhelp: {advice}")
        matched |= found
    return matched


def completed(network: Network, kept: Mapping[str, Stream]) -> Streamed:
    if names := [name for name in network.parameters if name not in kept]:
        added = {n for n in names if is_adapter(n) and partner(n) not in kept}
        if drawn := [name for name in names if name not in added]:
            _log.warning("drew afresh: %s", named(drawn))
        if added:
            _log.info("new adapters: %d", len(added) // 2)
    return Streamed({**kept, **initial_streams(network, names)})


def named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def listing(headline: str, faults: Sequence[str], advice: str) -> UserError:
    return UserError("\n".join([headline, *(f"  {fault}" for fault in faults), f"help: {advice}"]))
