"""Everything that decides an artifact's compiled code, and the compiling of it."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import compiler
import grammar
from compiler.elaborate.calls import signature_of
from compiler.elaborate.definitions import SETTING_PREFIX
from compiler.elaborate.train import SETTINGS
from compiler.network import Network
from compiler.package import EXECUTORS
from compiler.package.metadata import describe, storage_of
from compiler.package.source import Location, Source, read_source
from compiler.targets import Target, resolve
from compiler.training.settings import NO_BUDGET, Settings
from compiler.units import show_bytes
from runtime.artifact import SPEC, Learned, Meta
from runtime.artifact.parts import in_parts
from runtime.artifact.streams import Stream, streams_of
from runtime.errors import UserError
from runtime.executors.split import splits_of


@dataclass(frozen=True)
class Recipe:
    source: Source
    network: Network
    target: Target
    executor: str

    @staticmethod
    def read(
        spec: Location,
        target: str = "native",
        executor: str = "static",
        overrides: Mapping[str, object] | None = None,
        predict_only: bool = False,
        **budgets: int | str | None,
    ) -> Recipe:
        """From the options of `compiler.build`."""
        source = read_source(spec, overrides, predict_only=predict_only or None, **budgets)
        given = {name.removeprefix(SETTING_PREFIX) for name in overrides or ()}
        is_for_device = resolve(target).backend == "c"
        # A device's memory is static, and it meets one sample at a time.
        if is_for_device and predict_only and "batch" not in given:
            kept = {n: one for n, one in source.overrides.items() if n != f"{SETTING_PREFIX}batch"}
            source = replace(source, overrides=kept | {"batch": "1"})
        has_new_budget = "memory" in given or budgets.get("memory") is not None
        if source.is_for_device and not is_for_device and not has_new_budget:
            source = _without_device_budget(source)
        recipe = Recipe.of(source, target, executor)
        _warn_of_idle_settings(given, recipe.network)
        return recipe

    @staticmethod
    def of(source: Source, target: str, executor: str = "static") -> Recipe:
        if executor not in EXECUTORS:
            raise UserError(f"unknown executor '{executor}': choose from {', '.join(EXECUTORS)}")
        network = source.elaborate_to_build()
        for note in network.notes:
            print(note, file=sys.stderr)
        recipe = Recipe(source, network, _for_precision(resolve(target), network), executor)
        if network.storage and recipe.target.backend == "cuda":
            raise UserError(
                f"target {recipe.target.name} cannot read weights that are stored as "
                f"{network.settings.frozen}\nhelp: build with --set frozen=f32, or for a CPU"
            )
        return recipe

    @property
    def awaits_weights(self) -> bool:
        """Whether the code depends on them."""
        return self._awaits_storage or self.target.backend == "c"

    @property
    def _awaits_storage(self) -> bool:
        """Whether they decide their own storage. Plain TVM is handed float32 unless it is asked."""
        may_narrow = self.target.backend != "cuda" and self.executor != "vm"
        return (
            may_narrow and bool(self.network.frozen_matrices) and not self.network.settings.frozen
        )

    def for_weights(self, learned: Learned) -> Recipe:
        return self._with_storage_for(learned)._with_scales_of(learned)

    def suits(self, meta: Meta) -> bool:
        """Whether code from a recipe with the same fingerprint is also for such weights."""
        scaled = frozenset(meta["program"].get("scaled_inputs", ()))
        return storage_of(meta) == self.network.storage and scaled == self.network.scaled_inputs

    def _with_scales_of(self, learned: Learned) -> Recipe:
        """C copies an input in order to scale it."""
        if self.target.backend != "c":
            return self
        scales = (learned.data or {}).get("scales", ())
        units = (learned.data or {}).get("units", {})
        for sound in self.network.int16_sounds:
            if sound.name in scales or units.get(sound.name, "sound") not in ("sound", "fractions"):
                raise UserError(
                    f"input {sound.name} was not trained on sounds from -1 to 1, which is what "
                    "int16 stands for\nhelp: build with --set sounds=f32"
                )
        floats = (one for one in self.network.inputs if one not in self.network.byte_images)
        scaled = frozenset(one.name for one in floats if one.name in scales)
        return replace(self, network=replace(self.network, scaled_inputs=scaled))

    def _with_storage_for(self, learned: Learned) -> Recipe:
        """That which loses nothing of them, where the spec leaves it open."""
        if not (self._awaits_storage and learned.is_trained):
            return self
        streams = in_parts(streams_of(learned.parameters), splits_of(describe(self.network)))
        names = streams.keys() & self.network.frozen_matrices
        return self.with_exact(name for name in names if _is_bfloat16(streams[name]))

    def with_exact(self, exact_in_bfloat16: Iterable[str]) -> Recipe:
        network = replace(self.network, exact_in_bfloat16=frozenset(exact_in_bfloat16))
        return replace(self, network=network)

    @property
    def fingerprint(self) -> str:
        """Equal for two recipes that compile to the same code, given the same weights."""
        ingredients = [self.source.text, self._options(), _compiler_digest()]
        return hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()

    def compile(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """An artifact's meta and files, without its weights."""
        # This loads TVM, which an unchanged spec never waits for.
        from compiler.pipeline import compile_network

        description = describe(self.network)
        compiled = compile_network(self.network, description, self.target, self.executor)
        meta = {
            **description,
            **self._options(),
            "fingerprint": self.fingerprint,
            "optimizer_state": compiled.optimizer_state,
            "memory": compiled.memory,
            "report": compiled.report,
            "generation": compiled.generation,
            "program": compiled.program,
        }
        return meta, {SPEC: self.source.text.encode(), **compiled.files}

    def emit(self, stage: str) -> str:
        if stage == "grad" and self.network.training is None:
            raise UserError(
                "there are no gradients to emit: the spec has no `train` section with a `loss`"
            )
        from compiler.pipeline import emit

        return emit(self.network, self.target, stage)

    def _options(self) -> dict[str, Any]:
        return {
            "executor": self.executor,
            "target": self.target.describe(),
            "overrides": dict(self.source.overrides),
            "versions": _versions(),
        }


def _without_device_budget(source: Source) -> Source:
    """It counts neither frozen weights nor inputs, so no other target could keep to it."""
    if not (budget := source.elaborate().memory):
        return source
    note = f"note: the memory budget of {show_bytes(budget)} was the device's, and is now lifted"
    print(note, file=sys.stderr)
    return source.with_setting("memory", NO_BUDGET)


def _warn_of_idle_settings(given: Set[str], network: Network) -> None:
    """An artifact hands `predict_only` on to what is built from it, which is easy to miss."""
    idle = (given & set(SETTINGS)) - signature_of(Settings).keys() - network.constants.keys()
    if idle and network.settings.predict_only:
        names = ", ".join(f"`{name}`" for name in sorted(idle))
        print(
            f"warning: this build only predicts, so it has no use for {names}\n"
            "help: to train, build from the trained artifact, without --predict-only",
            file=sys.stderr,
        )


def _is_bfloat16(weights: Stream) -> bool:
    """One number throughout, as an untrained layer may have, says nothing of the values to come."""
    if not weights.fits_bfloat16:
        return False
    first = next(weights.blocks()).flat[0]
    return any((block != first).any() for block in weights.blocks())


def _for_precision(target: Target, network: Network) -> Target:
    if network.precision != "bf16":
        return target
    if not (capable := target.with_bfloat16()):
        note = f"note: target {target.name} has no bfloat16 instructions, so this build is float32"
        print(note, file=sys.stderr)
    return capable or target


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    return {"tvmnet": compiler.__version__, **libraries}


@cache
def _compiler_digest() -> str:
    """Changes with any edit to the compiler, which its version number does not."""
    digest = hashlib.sha256()
    for root in map(Path, (*compiler.__path__, *grammar.__path__)):
        for path in sorted(root.rglob("*")):
            if path.is_file() and path.parent.name != "__pycache__":
                digest.update(path.relative_to(root).as_posix().encode() + b"\0")
                digest.update(path.read_bytes())
    return digest.hexdigest()
