"""A .npz archive, which is read into memory, and .npy files, which are mapped."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np

from runtime.data.arrays import checked_arrays, fitted_feeds
from runtime.data.readers.folders import has_images
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Array
from runtime.errors import UserError

# The x in x.npy, X_train.npy or train-x.npy.
_INPUT_MARK = re.compile(r"(?<![^\W_])x(?![^\W_])", re.IGNORECASE)
# What unzipping, and parsing an array's header as a Python literal, can raise.
_DAMAGE = (
    BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


def is_in(folder: Path, request: Request) -> bool:
    """A stray file, such as a mean image, does not make a folder of images one of arrays."""
    files, inputs = _files(folder), {slot.name for slot in request.signature.inputs}
    return bool(files.keys() & {*inputs, "x", "X"} or (files and not has_images(folder)))


def read_archive(path: Path, request: Request) -> Samples:
    with path.open("rb") as file:
        with _decoding("the file"):
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)

        def load(name: str) -> Array:
            with _decoding(f"the array {name!r}"):
                return np.asarray(archive[name])

        return _read_named(archive.files, load, request)


def read_folder(folder: Path, request: Request) -> Samples:
    files = _files(folder)
    return _read_named(files, lambda name: _mapped(files[name]), request)


def read_array(path: Path, request: Request) -> Samples:
    """One input's samples. Their targets lie beside them, with a y for the x in the name."""
    name = request.lone_input("a .npy file").name
    x = {name: _mapped(path)}
    if request.target is None:
        return _samples(x, None, request)
    wanted = "y" if path.stem == name else _INPUT_MARK.sub("y", path.stem)
    beside = {stem.lower(): file for stem, file in _files(path.parent).items()}
    if wanted == path.stem or wanted.lower() not in beside:
        raise UserError(
            "found no targets beside it; name the two files like x.npy and y.npy, "
            "or x_train.npy and y_train.npy"
        )
    return _samples(x, _mapped(beside[wanted.lower()]), request)


def _read_named(names: Collection[str], load: Callable[[str], Array], request: Request) -> Samples:
    def find(role: str, *choices: str) -> Array:
        for choice in choices:
            if choice in names:
                return load(choice)
        wanted = " or ".join(repr(choice) for choice in dict.fromkeys(choices))
        raise UserError(f"no array named {wanted}, for {role}; it has {listed(names)}")

    inputs = request.signature.inputs
    also = ("x", "X") if len(inputs) == 1 else ()
    x = {slot.name: find(slot.title, slot.name, *also) for slot in inputs}
    if request.target is None:
        return _samples(x, None, request)
    label = request.options.label or "y"
    if label in x:
        raise UserError(f"{label!r} is an input; name the target's array with --label")
    return _samples(x, find("the target", label), request)


def _samples(x: dict[str, Array], y: Array | None, request: Request) -> Samples:
    signature = request.signature
    if y is not None and signature.require_target().is_integer:
        y = _as_classes(y)
    return Samples(checked_arrays(signature, fitted_feeds(signature, x, y)), request.reading)


def _as_classes(y: Array) -> Array:
    """`np.loadtxt` gives a column of labels as floats. Any but whole ones are left to refuse."""
    if y.dtype.kind != "f" or y.squeeze().ndim > 1:
        return y
    with np.errstate(invalid="ignore"):
        whole = y.astype(np.int64)
    return whole if np.array_equal(whole, y) else y


def _files(folder: Path) -> dict[str, Path]:
    return {
        file.stem: file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() == ".npy" and not file.name.startswith(".")
    }


def _mapped(path: Path) -> Array:
    with _decoding(path.name):
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


@contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise UserError(f"{what} does not fit in memory; .npy files stream") from error
    except _DAMAGE as error:
        raise UserError(f"{what} is damaged, or is not an array of numbers: {error}") from error
