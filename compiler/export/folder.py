"""Puts an exported folder in place, whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from runtime.artifact.streams import Stream
from runtime.artifact.tensor_file import TensorFile, encode
from runtime.errors import UserError

_OWN_FILES = "tvmnet.files"  # in the header of the weights: the files that the export wrote


def write_folder(
    path: Path, files: Mapping[str, bytes], weights_name: str, weights: Mapping[str, Stream]
) -> bool:
    """Whether it replaced an earlier export. Any files that were added to that stay."""
    metadata = {"format": "pt", _OWN_FILES: json.dumps(sorted([*files, weights_name]))}
    contents: dict[str, Iterable[bytes | memoryview]] = {n: [one] for n, one in files.items()}
    contents[weights_name] = encode(weights, metadata)
    try:
        place = path.resolve()
        replaced = _earlier_files(path, weights_name, contents)
        place.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", f".{place.name}.", place.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            if place.exists():
                shutil.copytree(
                    place,
                    new,
                    symlinks=True,
                    ignore=lambda folder, names: _among(replaced, place, Path(folder), names),
                )
                _remove_emptied(new, replaced)
            for name, pieces in contents.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                with (new / name).open("xb") as file:
                    file.writelines(pieces)
                    file.flush()
                    os.fsync(file.fileno())
            _swap(place, new, old)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    return bool(replaced)


def _remove_emptied(root: Path, removed: Collection[str]) -> None:
    for folder in sorted(root.rglob("*"), reverse=True):
        prefix = f"{folder.relative_to(root).as_posix()}/"
        if any(name.startswith(prefix) for name in removed):
            with suppress(OSError):  # it still holds something
                folder.rmdir()


def _among(files: Collection[str], root: Path, folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if (folder / name).relative_to(root).as_posix() in files]


def _swap(place: Path, new: Path, old: Path) -> None:
    try:
        if place.exists():
            place.rename(old)
        new.rename(place)
    finally:
        if old.exists() and not place.exists():
            old.rename(place)


def _earlier_files(path: Path, weights_name: str, names: Collection[str]) -> Collection[str]:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return ()
    own: list[str] = []
    with suppress(OSError, ValueError, KeyError):
        own = json.loads(TensorFile.open(path / weights_name).metadata[_OWN_FILES])
    help = "help: choose a new or empty folder"
    if not own:
        raise UserError(f"{path} exists and is not an earlier export, so it was left alone\n{help}")
    if added := [name for name in names if name not in own and (path / name).exists()]:
        raise UserError(f"{path / added[0]} is not from an export, so it was left alone\n{help}")
    return own
