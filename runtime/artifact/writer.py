"""Writes an artifact, as its only writer."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from runtime.artifact import journal
from runtime.artifact.learned import FROZEN, Learned
from runtime.artifact.meta import META, Meta, checksum, parse_meta, seal
from runtime.artifact.reader import (
    Artifact,
    is_artifact,
    read_artifact,
    verify_loaded,
    verify_tensors,
)
from runtime.artifact.streams import Stream
from runtime.artifact.tensor_file import TensorFile, encode, sole_home
from runtime.errors import ArtifactError

LOCK = ".lock"


class ArtifactWriter:
    """Holds a directory against other writers for the length of a `with` block. Readers may go on.

    The directory must be an artifact, empty or absent. The lock ends with the process. However
    often it writes, what the directory held before is kept for `revert`.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        # Of the last write that was tried: one that raised may still have taken effect.
        self.revision: str | None = None
        self._keeps_previous = True

    def __enter__(self) -> Self:
        try:
            self._refuse_foreign_directory()
            self._created = not self.directory.exists()
            self.directory.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.directory / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ArtifactError(f"cannot write to {self.directory}: {error.strerror}") from error
        self._owner = os.getpid()
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise ArtifactError(
                f"{self.directory} is locked: another writer is training, building or saving it"
            ) from None
        return self

    def __exit__(self, *exception: object) -> None:
        # A forked child shares its parent's lock, and must not end it.
        if os.getpid() == self._owner:
            if self.directory.is_dir() and os.listdir(self.directory) == [LOCK]:
                (self.directory / LOCK).unlink()
                if self._created:
                    self.directory.rmdir()
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)

    @property
    def holds_artifact(self) -> bool:
        return is_artifact(self.directory)

    def write(self, meta: Meta, files: Mapping[str, bytes], learned: Learned) -> Meta:
        """Replace the whole artifact in one atomic change, and return its completed meta.

        `files` are the spec, ir/ and the compiled code, by relative path. `meta` needs no
        format_version, checksums or revision.
        """
        plain, tensor_files = {**files, **learned.plain_files()}, learned.tensor_files(meta)
        checksums = {name: checksum(content) for name, content in plain.items()}
        written = {}
        with self._changing(plain) as change:
            for name, content in plain.items():
                if not self._has(name, content):
                    change.write(name, [content])
            for name, streams in tensor_files.items():
                metadata = learned.metadata(name)
                if unchanged := self._checksum_if_in_place(name, streams, metadata):
                    checksums[name] = unchanged
                else:
                    checksums[name] = change.write(name, encode(streams, metadata, name == FROZEN))
                    written[name] = streams
            sealed = seal(meta, checksums)
            self._commit(change, sealed)
            for name, streams in written.items():
                TensorFile.open(self.directory / name, checksums[name]).adopt(streams)
        return sealed

    def go_on(self) -> None:
        """The writes to come only finish what an earlier writer began, so what that kept stays."""
        self._keeps_previous &= not (self.directory / journal.PREVIOUS).exists()

    def revert(self) -> Artifact:
        """Swap the artifact with the one that it replaced, and give that."""
        journal.finish_interrupted_save(self.directory)
        kept = self.directory / journal.PREVIOUS
        if not kept.exists():
            raise ArtifactError(f"{self.directory} holds no earlier state to go back to")
        previous = read_artifact(kept)
        verify_tensors(previous.learned)
        verify_loaded(previous.learned)
        with self._changing(previous.meta["checksums"]) as change:
            for name in previous.meta["checksums"]:
                change.take(name, kept / name)
            self._commit(change, previous.meta)
        return previous

    @contextmanager
    def _changing(self, names: Iterable[str]) -> Iterator[journal.Change]:
        self._refuse_linked_folders(names)
        journal.finish_interrupted_save(self.directory)
        try:
            with journal.Change(self.directory) as change:
                yield change
        except (OSError, MemoryError) as error:
            cause = error.strerror if isinstance(error, OSError) else f"out of memory. {error}"
            raise ArtifactError(
                f"cannot save to {self.directory}: {cause}. No earlier save was harmed"
            ) from error

    def _commit(self, change: journal.Change, sealed: Meta) -> None:
        self.revision = sealed["revision"]
        change.write(META, [json.dumps(sealed, indent=1).encode()])
        keeps = self._keeps_previous and self._present_revision() not in (None, self.revision)
        if keeps:
            change.keep_previous()
        change.commit()
        self._keeps_previous &= not keeps

    def _present_revision(self) -> str | None:
        with suppress(ArtifactError):
            return str(parse_meta(self.directory / META)["revision"])
        return None

    def _checksum_if_in_place(
        self, name: str, streams: Mapping[str, Stream], metadata: Mapping[str, str]
    ) -> str | None:
        home = sole_home(streams)
        if home is None or home.metadata != metadata or not home.is_at(self.directory / name):
            return None
        if not home.is_untouched:
            home.verify()
        return home.checksum

    def _has(self, name: str, content: bytes) -> bool:
        path = self.directory / name
        return path.is_file() and path.read_bytes() == content

    def _refuse_foreign_directory(self) -> None:
        if not self.directory.exists() or self.holds_artifact:
            return
        if not self.directory.is_dir() or set(os.listdir(self.directory)) - {LOCK, journal.STAGING}:
            raise ArtifactError(
                f"{self.directory} exists and is not an artifact, so it was left alone: "
                "choose a new or empty directory"
            )

    def _refuse_linked_folders(self, names: Iterable[str]) -> None:
        for folder in {parent for name in names for parent in Path(name).parents[:-1]}:
            path = self.directory / folder
            if path.is_symlink() or path.is_file():
                raise ArtifactError(f"cannot save: {path} should be a plain directory")
