"""Loading an engine from an artifact, and saving it without destroying anyone else's work."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from runtime.artifact import Artifact, ArtifactWriter, Learned, Meta
from runtime.artifact.reader import open_learned, read_contents, reading, verify_loaded
from runtime.data.tokens import Tokenizer
from runtime.data.vocabulary import tokenizer_of
from runtime.engine import Engine
from runtime.errors import ArtifactError, NonFiniteError, require_count
from runtime.executors import open_executor
from runtime.executors.base import Executor

# The flag says that the state only goes on with the run that the directory holds unfinished.
Save = Callable[[Learned, bool], None]
MakeEngine = Callable[[Executor, Meta, Learned, Path, Tokenizer | None], Engine]


def open_engine(
    directory: str | PathLike[str], threads: int | None, make: MakeEngine = Engine
) -> tuple[Engine, Store]:
    if threads is not None:
        require_count("threads", threads)
    path = Path(directory).absolute()
    with reading(directory) as meta:
        artifact = read_contents(directory, meta)
        executor = open_executor(path, meta, threads)
    verify_loaded(artifact.learned)
    tokenizer = tokenizer_of(meta, artifact.files, threads)
    return make(executor, meta, artifact.learned, path, tokenizer), Store(path, artifact)


class Store:
    """Where a model came from. It keeps the built files, so a save works even if they are gone."""

    def __init__(self, directory: Path, artifact: Artifact) -> None:
        self.directory = directory
        self.meta = artifact.meta
        self.files = artifact.files
        # The saves that this model descends from, and so may replace.
        self._ancestors = {artifact.meta["revision"]}

    @contextmanager
    def writing(
        self, directory: str | PathLike[str] | None = None, force: bool = False
    ) -> Iterator[Save]:
        """Become a directory's only writer, and give the function that saves there."""
        with ArtifactWriter(self.directory if directory is None else directory) as writer:
            if writer.holds_artifact and not force:
                self._refuse_to_replace_others(writer.directory)
            yield self.saving_with(writer)

    def saving_with(self, writer: ArtifactWriter) -> Save:
        def save(learned: Learned, is_resumed: bool) -> None:
            if name := learned.first_non_finite():
                raise NonFiniteError(
                    f"'{name}' holds a NaN or an infinity, so the model was not saved; "
                    "load the artifact again to go back to its last save"
                )
            if is_resumed:
                writer.go_on()
            try:
                writer.write(self.meta, self.files, learned)
            finally:
                self._ancestors.add(writer.revision)

        return save

    def _refuse_to_replace_others(self, directory: Path) -> None:
        with reading(directory) as meta:
            if meta["revision"] in self._ancestors:
                return
            is_trained = open_learned(directory, meta).is_trained
        advice = "save to another directory, or pass force=True to replace it"
        if directory.resolve() == self.directory.resolve():
            raise ArtifactError(
                f"another writer has saved {directory} since this model was loaded: {advice}"
            )
        if is_trained:
            raise ArtifactError(f"{directory} holds another trained model: {advice}")
