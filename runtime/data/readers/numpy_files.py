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
from runtime.data.readers.folders import has_samples
from runtime.data.readers.labels import assigned, remedy
from runtime.data.request import Request, Samples, listed
from runtime.data.signature import Array, Slot
from runtime.errors import UserError
from runtime.executors.base import TARGET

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
    return bool(files.keys() & {*inputs, "x", "X"} or (files and not has_samples(folder)))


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
    """One input's samples. Its targets lie beside it, each with its name or a y for the x."""
    name = request.lone_input("a .npy file").name
    x, y = {name: _mapped(path)}, {}
    beside = {stem.lower(): file for stem, file in _files(path.parent).items()}
    for slot in request.targets:
        marks = _usual_names(slot, request)
        stems = [mark if path.stem == name else _INPUT_MARK.sub(mark, path.stem) for mark in marks]
        found = [stem.lower() for stem in stems if stem != path.stem and stem.lower() in beside]
        if not found:
            raise UserError(
                f"found no targets beside it; name the two files like x.npy and {marks[0]}.npy, "
                f"or x_train.npy and {marks[0]}_train.npy"
            )
        y[slot.name] = _mapped(beside[found[0]])
    return _samples(x, y, request)


def _read_named(names: Collection[str], load: Callable[[str], Array], request: Request) -> Samples:
    def find(slot: Slot, *choices: str) -> Array:
        for choice in choices:
            if choice in names:
                return load(choice)
        wanted = " or ".join(repr(choice) for choice in dict.fromkeys(choices))
        advice = remedy(slot, "ARRAY") if slot.is_target else ""
        raise UserError(
            f"no array named {wanted}, for {slot.title}; it has {listed(names)}{advice}"
        )

    inputs = request.signature.inputs
    also = ("x", "X") if len(inputs) == 1 else ()
    x, y = {slot.name: find(slot, slot.name, *also) for slot in inputs}, {}
    sizes = {slot.name: 1 for slot in request.targets}
    stated = request.signature.data.label
    label = request.options.label or (stated if stated in names else None)
    chosen = assigned(label, sizes, names) if sizes else {}
    for slot in request.targets:
        if len(chosen.get(slot.name, ())) > 1:
            raise UserError(f"{slot.title} takes one array, not {listed(chosen[slot.name])}")
        choices = chosen.get(slot.name) or _usual_names(slot, request)
        if not (others := [name for name in choices if name not in x]):
            raise UserError(f"{choices[0]!r} is an input; name the target's array with --label")
        y[slot.name] = find(slot, *others)
    return _samples(x, y, request)


def _usual_names(target: Slot, request: Request) -> list[str]:
    return [target.name] * (target.name != TARGET) + ["y"] * (len(request.targets) == 1)


def _samples(x: dict[str, Array], y: dict[str, Array], request: Request) -> Samples:
    signature = request.signature
    y = {
        name: _as_classes(one) if signature.slots[name].is_integer else one
        for name, one in y.items()
    }
    feeds = fitted_feeds(signature, x, y or None)
    return Samples(checked_arrays(signature, feeds), request.reading)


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
