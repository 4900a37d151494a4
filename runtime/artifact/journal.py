"""Replaces several files of a directory as one change.

New files are written and flushed under STAGING. Renaming that to COMMITTED is the moment the
change happens. The files are then moved to their places, which needs no disk space, and which the
next reader or writer finishes if this process dies first.

A change can keep the artifact that it replaces, whole, under PREVIOUS. That is made of hard links,
so the files that did not change take no more space.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from runtime.artifact.meta import META, parse_meta
from runtime.errors import ArtifactError

STAGING = ".staging"
COMMITTED = ".committed"
PREVIOUS = ".previous"


@contextmanager
def steady(directory: Path) -> Iterator[None]:
    """Keep the directory's files as one complete save left them, for as long as they are read."""
    while True:
        with _locked(directory, fcntl.LOCK_SH):
            if not (directory / COMMITTED).exists():
                yield
                return
        finish_interrupted_save(directory)


def finish_interrupted_save(directory: Path) -> None:
    try:
        with _locked(directory, fcntl.LOCK_EX):
            if (directory / COMMITTED).exists():
                _move_into_place(directory)
    except OSError as error:
        raise ArtifactError(
            f"cannot finish an interrupted save in {directory}: {error.strerror}"
        ) from error


class Change:
    """Files, meta.json among them, that arrive all or none. Its maker must be the only writer."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._staging = directory, directory / STAGING
        self._folders: set[Path] = set()

    def __enter__(self) -> Self:
        shutil.rmtree(self._staging, ignore_errors=True)
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def write(self, name: str, pieces: Iterable[bytes | memoryview]) -> str:
        """Gives the file's checksum."""
        digest = hashlib.sha256()
        with self._place(name).open("wb") as file:
            for piece in pieces:
                digest.update(piece)
                file.write(piece)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()

    def take(self, name: str, original: Path) -> None:
        """Files are replaced and never written into, so a link is as good as a copy."""
        path = self._place(name)
        try:
            os.link(original, path)
        except OSError:  # FAT and many shared folders have no links
            shutil.copyfile(original, path)
            _flush(path)

    def keep_previous(self) -> None:
        """An artifact whose meta.json is lost cannot be brought back, so an older one stays."""
        listed = _listed_files(self._directory)
        for name in (*listed, META) if listed else ():
            if (self._directory / name).is_file() and _stays_within(self._directory, name):
                self.take(f"{PREVIOUS}/{name}", self._directory / name)

    def commit(self) -> None:
        for folder in self._folders:
            _flush(folder)
        with _locked(self._directory, fcntl.LOCK_EX):
            self._staging.rename(self._directory / COMMITTED)
            _flush(self._directory)
            _move_into_place(self._directory)

    def _place(self, name: str) -> Path:
        path = self._staging / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._folders.add(path.parent)
        return path


def _move_into_place(directory: Path) -> None:
    committed = directory / COMMITTED
    # meta.json moves last, so while it is here there may be more to do.
    if (committed / META).exists():
        if (committed / PREVIOUS).exists():
            _remove(directory / PREVIOUS)
            (committed / PREVIOUS).rename(directory / PREVIOUS)
        listed = parse_meta(committed / META)["checksums"]
        for name in _listed_files(directory) - listed.keys():
            if _stays_within(directory, name):
                (directory / name).unlink(missing_ok=True)
        moving = [name for name in listed if (committed / name).exists()]
        for name in moving:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (committed / name).replace(directory / name)
        for folder in {(directory / name).parent for name in moving}:
            _flush(folder)
        (committed / META).replace(directory / META)
        _flush(directory)
    shutil.rmtree(committed)


def _listed_files(directory: Path) -> set[str]:
    """The files of the save being replaced. Any others are the user's, and are left alone."""
    with suppress(ArtifactError):
        return set(parse_meta(directory / META)["checksums"])
    return set()


def _stays_within(directory: Path, name: str) -> bool:
    return (directory / name).parent.resolve().is_relative_to(directory.resolve())


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems, such as VirtualBox's shared folders, have no way to flush a directory.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _locked(directory: Path, kind: int) -> Iterator[None]:
    # Locking the directory itself lets readers work on a read-only file system.
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        # Closing is not enough: a process forked meanwhile shares the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
