"""Builds a spec into an artifact directory."""

from __future__ import annotations

import logging
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler.codegen.c.weights import weight_sources
from compiler.elaborate.definitions import SETTING_PREFIX
from compiler.package.flash import require_flash
from compiler.package.metadata import storage_of
from compiler.package.migration import from_format_1
from compiler.package.pretrained import FOLDER, Origin
from compiler.package.recipe import Recipe
from compiler.package.saved import Saved
from compiler.package.source import Location, read_source
from compiler.package.start import Start, is_same_experiment
from compiler.package.tables import parts_summary
from compiler.package.weight_files import artifact_of
from compiler.package.weights import choose_weights
from runtime.artifact import Artifact, ArtifactWriter, Learned, Meta, read_artifact
from runtime.artifact.encoding import encodings_of
from runtime.artifact.parts import in_parts
from runtime.artifact.reader import verify_loaded, verify_tensors
from runtime.artifact.streams import Streamed, streams_of
from runtime.errors import ArtifactError, UserError
from runtime.executors.split import splits_of

Compile = Callable[[Recipe], tuple[dict[str, Any], dict[str, bytes]]]

_log = logging.getLogger(__name__)


def build(
    spec: Location,
    out: Location | None = None,
    *,
    target: str = "native",
    overrides: Mapping[str, object] | None = None,
    params: Location | None = None,
    reinit: str | Sequence[str] = (),
    memory: int | str | None = None,
    flash: int | str | None = None,
    predict_only: bool = False,
    executor: str = "static",
    force: bool = False,
    resume: bool = False,
) -> Path:
    """Build a spec, or an artifact with what it has learned, and return the directory.

    spec          a path, or the text of a spec
    out           defaults to build/<model name>, with -predict after it under `predict_only`
    overrides     values for `let` constants and `train` settings
    params        a safetensors or npz file, an artifact, or a device's state, to start from
    reinit        patterns of parameter names to draw afresh
    memory        the most that a step may hold: bytes, or a size such as "28 MiB"
    flash         the most that target c's code and constants may take
    predict_only  leave out training's code and state; for target c, `batch` is then 1 unless given
    force         compile even if nothing changed, and discard trained weights that cannot be kept
    resume        leave out `params` and `reinit` if `out` was started from them, and go on
    """
    recipe = Recipe.read(
        spec, target, executor, overrides, predict_only, memory=memory, flash=flash
    )
    with ArtifactWriter(destination(recipe, out)) as writer:
        Build(writer, recipe, Start.of(params, reinit), force, resume).write()
    return writer.directory


def destination(recipe: Recipe, out: Location | None) -> Path:
    name = recipe.network.name + "-predict" * recipe.network.settings.predict_only
    return Path("build", name) if out is None else Path(out)


class Build:
    """Making one decides what the directory will hold, or refuses. Only `write` changes it."""

    def __init__(
        self, writer: ArtifactWriter, recipe: Recipe, start: Start, force: bool, resume: bool
    ) -> None:
        self._began, self._writer, directory = time.perf_counter(), writer, writer.directory
        existing = _read_existing(directory, force) if writer.holds_artifact else None
        if existing:
            _note_dropped_overrides(existing, recipe)
        trained = existing if existing and existing.learned.is_trained else None
        if (
            trained
            and trained.meta["training"]
            and recipe.network.settings.predict_only
            and not force
        ):
            raise UserError(
                f"{directory} holds a training, which a build that only predicts would discard\n"
                "help: choose another directory with -o"
            )
        self.recipe = recipe if force or not trained else _as_stored(recipe, directory)
        source = Saved.read(recipe.source.artifact) if recipe.source.artifact else None

        origin = _origin(self.recipe, start, source, existing)
        is_other_source = bool(origin and existing and not origin.started(existing))

        # Weights to import with a head to draw are a recipe, not an order to give up that head.
        may_repeat = resume or bool(start.params and start.reinit and not force)
        if may_repeat and trained and not is_other_source and self._repeats(start, trained):
            start = Start(trial=start.trial)
        self._replaces_weights = bool(trained and (start or is_other_source))

        self._current = None if force or not existing else _with_current_code(existing, self.recipe)
        if self._current and not start and not is_other_source:
            self.learned = self._current.learned
            self.recipe = self.recipe.with_exact(storage_of(self._current.meta))
        else:
            self.learned = choose_weights(
                self.recipe.network, start, source, existing, force, origin
            )
            self.recipe = self.recipe.for_weights(self.learned)
            if self._current and not self.recipe.suits(self._current.meta):
                self._current = None
        self.source_files = origin.files if origin else {}
        self._origin = {"source": origin.describe()} if origin else {}

        self._start, earlier = start.describe(), source or existing
        was_started = bool(earlier and earlier.meta.get("start")) and self.learned.is_trained
        if not start and earlier and was_started and self._is_like(earlier):
            trial = earlier.meta.get("trial") or self._start["trial"]
            self._start = {"start": earlier.meta["start"], "trial": trial}
        stored_trial = self._current and self._current.meta.get("trial")
        is_recorded = self._start["trial"] in (None, stored_trial)
        self._is_up_to_date = bool(
            self._current and is_recorded and not start and not is_other_source
        )

    def write(self, compile_recipe: Compile | None = None) -> None:
        directory, current = self._writer.directory, self._current
        if self._is_up_to_date:
            if self.learned.is_trained:
                _log.warning("%s is up to date, and keeps its trained weights", directory)
            else:
                _log.info("%s is up to date", directory)
            return
        meta: Meta
        files: Mapping[str, bytes]
        if current:
            meta = current.meta
            files = {n: one for n, one in current.files.items() if not n.startswith(FOLDER)}
        else:
            meta, files = (compile_recipe or Recipe.compile)(self.recipe)
        meta, files = {**meta, **self._start, **self._origin}, {**files, **self.source_files}
        slots = streams_of(self.learned.optimizer)
        slots = {name: slots[name] for name in meta["optimizer_state"] if name in slots}
        learned = replace(self.learned, optimizer=Streamed(slots))
        _prepare_to_store(learned, meta)
        files = {**files, **weight_sources(meta, learned)}
        require_flash(self.recipe.network.settings.flash, Artifact(meta, files, learned))
        self._writer.write(meta, files, learned)
        seconds = time.perf_counter() - self._began
        _log.info("built %s for %s in %.1f s", directory, meta["target"]["name"], seconds)
        if self.recipe.network.settings.predict_only and not learned.is_trained:
            _log.warning(
                "its weights are untrained: build from a trained artifact, or give --params"
            )
        for line in parts_summary(meta):
            _log.info("%s", line)
        if self._replaces_weights:
            _log.info("`tvmnet revert` brings back the weights that it held")

    def _repeats(self, start: Start, trained: Saved) -> bool:
        if not start or trained.meta.get("start") != start.digest:
            return False
        is_same = start.has_trial_of(trained.meta) and self._is_like(trained)
        verdict = "so it goes on" if is_same else "but the model, settings or data have changed"
        _log.warning("%s was started in the same way before, %s", trained.directory, verdict)
        return is_same

    def _is_like(self, saved: Saved) -> bool:
        return is_same_experiment(self.recipe, saved.directory, saved.meta)


def as_built(recipe: Recipe) -> Recipe:
    """With the code that a build into a new directory would choose for its weights."""
    if not recipe.awaits_weights:
        return recipe
    if recipe.source.artifact:
        return recipe.for_weights(Saved.read(recipe.source.artifact).learned)
    origin = _origin(recipe, Start())
    return recipe.for_weights(origin.weights(())) if origin else recipe


def build_in_memory(recipe: Recipe) -> Artifact:
    """What a build into a new directory would write there. Only target c needs weights."""
    if recipe.target.backend != "c":
        return Artifact(*as_built(recipe).compile(), Learned({}))
    source = Saved.read(recipe.source.artifact) if recipe.source.artifact else None
    origin = _origin(recipe, Start(), source)
    learned = choose_weights(recipe.network, Start(), source, None, True, origin)
    meta, files = recipe.for_weights(learned).compile()
    return Artifact(meta, files | weight_sources(meta, learned), learned)


def _note_dropped_overrides(existing: Saved, recipe: Recipe) -> None:
    """A build from a spec has only its own, which is easy to forget."""
    given = {name.removeprefix(SETTING_PREFIX) for name in recipe.source.overrides}
    budget = None if "memory" in recipe.network.constants else "memory"
    dropped = [
        shlex.join(["--memory", value] if name == budget else ["--set", f"{name}={value}"])
        for name, value in existing.meta["overrides"].items()
        if name.removeprefix(SETTING_PREFIX) not in given
    ]
    if dropped:
        message = "note: no longer set: %s. %s was built with that; give it again to keep it"
        _log.warning(message, " ".join(dropped), existing.directory)


def _prepare_to_store(learned: Learned, meta: Meta) -> None:
    """Refuse weights that are damaged or cannot be stored. Damaged words are only made anew."""
    verify_tensors(learned)
    parameters = streams_of(learned.parameters)
    try:
        verify_loaded(learned)
    except ArtifactError:
        for stream in parameters.values():
            stream.stand_in = None
    held = in_parts(parameters, splits_of(meta))
    for name, encoding in encodings_of(meta).items():
        encoding.require_storable(name, held[name])


def _origin(recipe: Recipe, start: Start, *artifacts: Saved | None) -> Origin | None:
    if (section := recipe.network.pretrained) is None:
        return None
    given = artifact_of(start.params) if start.params else None
    at_hand = [one for one in (*artifacts, given and Saved.read(given)) if one]
    return Origin(section, recipe.network, recipe.source, at_hand)


def _as_stored(recipe: Recipe, directory: Path) -> Recipe:
    """The spec that an artifact of format 1 was trained with goes on meaning what it meant."""
    source = recipe.source
    migrated = from_format_1(source.text, source.filename) if "rms_norm" in source.text else None
    if migrated in (None, source.text):
        return recipe
    with suppress(ArtifactError):
        if read_source(directory).text == migrated:
            _log.warning("%s was trained with rms_norm(eps=1e-5); only --force drops it", directory)
            pinned = replace(source, text=migrated)
            return replace(recipe, source=pinned, network=pinned.elaborate())
    return recipe


def _read_existing(directory: Path, force: bool) -> Saved | None:
    try:
        saved = Saved.read(directory)
        if force:  # any other build reads only the tensors that it needs
            verify_tensors(saved.learned)
    except ArtifactError as error:
        if force:
            return None
        raise ArtifactError(
            f"{error}\nhelp: {directory} may hold trained weights; --force builds over them"
        ) from error
    return saved


def _with_current_code(existing: Saved, recipe: Recipe) -> Artifact | None:
    """The existing artifact, if its code is sound and is what the recipe would compile to."""
    # Building from an artifact is the way to replace code that one has no reason to trust.
    if recipe.source.artifact is None and existing.meta.get("fingerprint") == recipe.fingerprint:
        with suppress(ArtifactError):
            return read_artifact(existing.directory)
    return None
