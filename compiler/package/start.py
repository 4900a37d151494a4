"""What a model was asked to start from, and whether a command has asked for that before."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from compiler.network import Network
from compiler.package.metadata import describe
from compiler.package.recipe import Recipe
from compiler.package.source import Location, read_source
from compiler.package.weight_files import artifact_of
from runtime.artifact import PARAMS, Meta, read_meta
from runtime.artifact.learned import FROZEN
from runtime.artifact.meta import checksum
from runtime.errors import UserError

# These change a step's memory and speed, but not what it is meant to learn.
INCIDENTAL_SETTINGS = dict.fromkeys(("memory", "flash", "precision", "frozen", "pixels", "sounds"))


class Trial(NamedTuple):
    """Digests of what `train` was given besides the model."""

    options: str
    paths: str  # of the data
    contents: str

    @staticmethod
    def of(options: object, data: Sequence[Path]) -> Trial:
        parts = options, [str(path.resolve()) for path in data], list(map(_contents, data))
        return Trial(*(checksum(json.dumps(part, sort_keys=True).encode()) for part in parts))

    def repeats(self, earlier: Trial) -> bool:
        """Data may move or grow, and is other data only if both its place and contents differ."""
        is_same_data = self.paths == earlier.paths or self.contents == earlier.contents
        return is_same_data and self.options == earlier.options


def _contents(path: Path) -> object:
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = filter(Path.is_file, sorted(path.rglob("[!.]*")))
    return [(str(file.relative_to(path)), file.stat().st_size) for file in files]


@dataclass(frozen=True)
class Start:
    params: Path | None = None
    reinit: Sequence[str] = ()  # patterns of names to draw afresh
    trial: Trial | None = None  # that will follow

    @staticmethod
    def of(params: Location | None, reinit: str | Sequence[str]) -> Start:
        patterns = [reinit] if isinstance(reinit, str) else reinit
        return Start(None if params is None else Path(params), patterns)

    def __bool__(self) -> bool:
        return self.params is not None or bool(self.reinit)

    def describe(self) -> dict[str, object]:
        """For meta.json."""
        return {"start": self.digest if self else None, "trial": self.trial and list(self.trial)}

    def has_trial_of(self, meta: Meta) -> bool:
        """A build has none, and agrees with any."""
        return not (self.trial and meta.get("trial")) or self.trial.repeats(Trial(*meta["trial"]))

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(sorted(self.reinit)).encode())
        if self.params is None:
            return digest.hexdigest()
        artifact = artifact_of(self.params)
        if artifact and FROZEN in (checksums := read_meta(artifact)["checksums"]):
            digest.update(checksums[FROZEN].encode())
        with (artifact / PARAMS if artifact else self.params).open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest()


def is_same_experiment(recipe: Recipe, directory: Path, meta: Meta) -> bool:
    """Whether an artifact's spec, however it is worded, trains the same model in the same way."""
    if meta.get("fingerprint") == recipe.fingerprint:
        return True
    try:
        stored = read_source(directory).elaborate()
    except UserError:
        return False
    return _experiment(stored) == _experiment(recipe.network)


def _experiment(network: Network) -> object:
    described = describe(network)
    values = (*network.inputs, *network.targets, *network.all_nodes)
    numbers = {one: number for number, one in enumerate(values)}
    layers = [
        (
            node.path,
            node.layer,
            [numbers[source] for source in node.sources],
            [(one.name, one.shape, one.initial) for one in node.parameters.values()],
        )
        for node in network.all_nodes
    ]
    settings = {**(described["training"] or {}), **INCIDENTAL_SETTINGS, "epochs": None}
    return (
        described["inputs"],
        described["targets"],
        layers,
        settings,
        network.pretrained,
        network.data,
    )
