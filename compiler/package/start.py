"""What a model was asked to start from, and whether a command has asked for that before."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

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
INCIDENTAL_SETTINGS = {"memory": None, "precision": None}


@dataclass(frozen=True)
class Start:
    params: Path | None = None
    reinit: Sequence[str] = ()  # patterns of names to draw afresh
    run: str | None = None  # a digest of the options with which `train` will follow

    @staticmethod
    def of(params: Location | None, reinit: str | Sequence[str], run: object = None) -> Start:
        patterns = [reinit] if isinstance(reinit, str) else reinit
        digest = None if run is None else checksum(json.dumps(run, sort_keys=True).encode())
        return Start(None if params is None else Path(params), patterns, digest)

    def __bool__(self) -> bool:
        return self.params is not None or bool(self.reinit)

    def describe(self) -> dict[str, str | None]:
        """For meta.json."""
        return {"start": self.digest if self else None, "start_run": self.run}

    def is_that_of(self, meta: Meta) -> bool:
        """A build has no run, and agrees with any."""
        runs = {self.run, meta.get("start_run")} - {None}
        return meta.get("start") == self.digest and len(runs) <= 1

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
    numbers = {one: number for number, one in enumerate((*network.inputs, *network.nodes))}
    layers = [(n.path, n.layer, [numbers[source] for source in n.sources]) for n in network.nodes]
    settings = {**(described["training"] or {}), **INCIDENTAL_SETTINGS, "epochs": None}
    return described["inputs"], layers, settings
