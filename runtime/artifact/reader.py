"""Reads an artifact, checking each file against its checksum."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from runtime.artifact.encoding import encodings_of
from runtime.artifact.journal import COMMITTED, steady
from runtime.artifact.learned import QUANTISED, TENSOR_FILES, TRAINING, Learned, is_learned
from runtime.artifact.meta import META, PARAMS, SPEC, Meta, checksum, mismatch, parse_meta
from runtime.artifact.streams import Stream, streams_of
from runtime.artifact.tensor_file import TensorFile
from runtime.errors import ArtifactError


@dataclass(frozen=True)
class Artifact:
    """One complete save. Its tensors are read, and their files checked, when they are used."""

    meta: Meta
    files: Mapping[str, bytes]  # what the build made: the spec, ir/ and the compiled code
    learned: Learned


def is_artifact(directory: str | os.PathLike[str]) -> bool:
    """Whether this is an artifact's directory, sound or damaged."""
    present = {name for name in (META, SPEC, PARAMS, TRAINING) if Path(directory, name).is_file()}
    # Any one may be lost; other tools' folders have one or two files of these names.
    return len(present) >= 3 or Path(directory, COMMITTED, META).is_file()


@contextmanager
def reading(directory: str | os.PathLike[str]) -> Iterator[Meta]:
    """Give an artifact's meta, and make saves wait until the block ends."""
    path = Path(directory)
    require_artifact(path)
    with steady(path):
        yield parse_meta(path / META)


def require_artifact(path: Path) -> None:
    if not path.exists():
        raise ArtifactError(f"{path} does not exist{_built_namesake(path)}")
    if not is_artifact(path) and not (path / META).exists():
        raise ArtifactError(
            f"{path} is not an artifact: that is a directory with a {META}, as `tvmnet build` makes"
            f"{_built_namesake(path)}"
        )


def _built_namesake(path: Path) -> str:
    """For a user who gave a spec, or a model's name, in place of what was built from it."""
    built = Path("build", path.stem)
    return f"\nhelp: did you mean {built}?" if is_artifact(built) else ""


def read_meta(directory: str | os.PathLike[str]) -> Meta:
    with reading(directory) as meta:
        return meta


def read_learned(directory: str | os.PathLike[str]) -> Learned:
    """What an artifact has learned, which can be rescued even if its code is damaged."""
    with reading(directory) as meta:
        return open_learned(directory, meta).loaded()


def read_artifact(directory: str | os.PathLike[str]) -> Artifact:
    with reading(directory) as meta:
        return read_contents(directory, meta)


def read_contents(directory: str | os.PathLike[str], meta: Meta) -> Artifact:
    """Every file that `meta` lists. Call it within `reading`."""
    built = (name for name in meta["checksums"] if not is_learned(name))
    files = {name: read_file(directory, meta, name) for name in built}
    learned = open_learned(directory, meta)
    open_stand_ins(directory, meta, learned)
    return Artifact(meta, files, learned)


def open_learned(directory: str | os.PathLike[str], meta: Meta) -> Learned:
    """With no tensor read yet. Call it within `reading`; the result outlasts later saves."""
    names = [name for name in meta["checksums"] if is_learned(name) and name != QUANTISED]
    return Learned.decode(
        {name: read_file(directory, meta, name) for name in names if name not in TENSOR_FILES},
        {name: _open_tensors(directory, meta, name) for name in names if name in TENSOR_FILES},
    )


def open_stand_ins(directory: str | os.PathLike[str], meta: Meta, learned: Learned) -> None:
    """Tell the frozen parameters of their quantised forms, if the artifact has any."""
    if QUANTISED in meta["checksums"]:
        parameters, encodings = streams_of(learned.parameters), encodings_of(meta)
        for name, stand_in in _open_tensors(directory, meta, QUANTISED).items():
            parameters[name].stand_in = stand_in
            parameters[name].stand_in_encoding = encodings.get(name)


def verify_tensors(learned: Learned) -> None:
    """Hold their files against the checksums now, and not only when they are used."""
    _verify(learned.streams.values())


def verify_loaded(learned: Learned) -> None:
    """Likewise, for the files that a model loads."""
    _verify(stream.stand_in or stream for stream in learned.streams.values())


def _verify(streams: Iterable[Stream]) -> None:
    for file in {stream.home[0] for stream in streams if stream.home}:
        file.verify()


def read_file(directory: str | os.PathLike[str], meta: Meta, name: str) -> bytes:
    """One file that `meta` lists."""
    with _listed_file(directory, name) as path:
        content = path.read_bytes()
    if checksum(content) != meta["checksums"][name]:
        raise mismatch(path)
    return content


def _open_tensors(directory: str | os.PathLike[str], meta: Meta, name: str) -> dict[str, Stream]:
    with _listed_file(directory, name) as path:
        try:
            file = TensorFile.open(path, meta["checksums"][name])
        except ValueError as error:
            raise mismatch(path) from error
    if not file.entries:  # no use of a tensor will ever check it
        file.verify()
    streams = {tensor: file.stream(tensor) for tensor in file.entries}
    for stream in streams.values():
        stream.is_known_finite = True  # or it would not have been saved
    return streams


@contextmanager
def _listed_file(directory: str | os.PathLike[str], name: str) -> Iterator[Path]:
    path = Path(directory, name)
    if not path.is_file():
        raise ArtifactError(f"{path} is missing")
    try:
        yield path
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from error
