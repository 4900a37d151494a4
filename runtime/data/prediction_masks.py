"""A model's outputs as PNG masks: at each image's own size, coded as the training masks were."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from math import prod
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, PngImagePlugin

from runtime.data.dataset import Dataset
from runtime.data.ragged import Feed
from runtime.data.readers.decoding import opened, upright_size
from runtime.data.readers.folders import is_image, walk
from runtime.data.readers.masks import COLOUR, WHITE
from runtime.data.reading import Reading
from runtime.data.signature import Array, Signature
from runtime.data.slots import axis_size
from runtime.data.terms import Output, Term
from runtime.errors import UserError
from runtime.files import replacing

# Each file has a checksum of its pixels under this key, which a mask corrected by hand fails.
_MARK = "tvmnet prediction"


def write_masks(
    batches: Iterable[Mapping[str, Feed]],
    dataset: Dataset,
    signature: Signature,
    reading: Reading,
    destination: Path,
) -> None:
    """Into a folder, under the images' names, or for a lone image into a .png file."""
    output, term, plane = _planar_output(signature, destination)
    assert dataset.root
    names = [dataset.names[index] for index in dataset.indices]
    files = _files(dataset.root, names, destination)
    samples = chain.from_iterable(cast(Array, outputs[output.name]) for outputs in batches)
    for name, file, values in zip(names, files, samples, strict=True):
        size = upright_size(dataset.root, name)
        if term.chooses_class:
            image = _mask(np.moveaxis(values, term.axis, 0).reshape(-1, *plane), size, reading)
        elif term.loss == "bce":
            threshold = np.full(plane, 0.5 if output.activation == "sigmoid" else 0, np.float32)
            image = _mask(np.stack([threshold, values.reshape(plane)]), size, reading)
        else:
            image = _picture(values.reshape(-1, *plane), size)
        marks = PngImagePlugin.PngInfo()
        marks.add_text(_MARK, _checksum(image))
        with replacing(file) as stream:
            image.save(stream, "PNG", pnginfo=marks)


def _planar_output(signature: Signature, destination: Path) -> tuple[Output, Term, tuple[int, ...]]:
    """The first output that has a class or a colour for each pixel, with its height and width."""
    image = signature.inputs[0].sized(signature.longest)[-2:]
    for output in signature.outputs:
        if (term := signature.term_of(output)) is None:
            continue
        shape = [axis_size(axis, signature.longest) for axis in output.shape]
        if term.chooses_class:
            del shape[term.axis]
        plane = image if shape == [prod(image)] else tuple(shape[-2:])
        channels = (1,) if term.chooses_class or term.loss == "bce" else (1, 3, 4)
        if len(plane) == 2 and prod(shape[:-2]) in channels:
            if signature.data.resize:
                raise UserError("a mask would cover only the part that the spec's `resize` keeps")
            return output, term, plane
    raise UserError(
        f"{destination}: predictions are written as .csv, .tsv, .npy or .npz, or .jsonl; "
        "only a model with a class for each pixel writes masks"
    )


def _files(root: Path, names: list[str], destination: Path) -> list[Path]:
    """Where each image's mask goes. Nothing but earlier predictions may be there."""
    if destination.suffix.lower() == ".png" and not destination.is_dir():
        if len(names) > 1:
            raise UserError(f"{destination} is one file for {len(names):,} images; give a folder")
        files = [destination]
    elif destination.is_file():
        raise UserError(f"{destination} is a file; give a folder for the masks")
    else:
        files = [(destination / name).with_suffix(".png") for name in names]
    if len(names) > 1 and destination.resolve().is_relative_to(root.resolve()):
        raise UserError(
            f"{destination} is within {root}, where the masks would be taken for images; "
            "give a folder outside it"
        )
    first_for: dict[str, str] = {}
    for name, file in zip(names, files, strict=True):
        if (other := first_for.setdefault(str(file), name)) != name:
            raise UserError(f"{other} and {name} would both have the mask {file}; rename one")
        if file.exists() and file.samefile(root / name):
            raise UserError(f"{file} is the data itself; write the masks elsewhere")
    present = walk(destination) if destination.is_dir() else filter(Path.exists, files)
    if foreign := next((one for one in present if is_image(one) and not _is_own(one)), None):
        raise UserError(
            f"{foreign} is no earlier prediction, and could be replaced or mixed up with these; "
            "write the masks to a folder of their own"
        )
    return files


def _is_own(file: Path) -> bool:
    with suppress(UserError), opened(file.parent, file.name) as image:
        return _MARK in image.info and image.info[_MARK] == _checksum(image)
    return False


def _checksum(image: Image.Image) -> str:
    return f"{zlib.crc32(image.tobytes()):08x}"


def _mask(scores: Array, size: tuple[int, int], reading: Reading) -> Image.Image:
    """`scores` is [classes, height, width]. Resizing them, and not the classes, smooths edges."""
    codes, palette = reading.mask_codes, reading.mask_palette
    if not 0 < len(codes) <= len(scores):
        codes, palette = (0, WHITE) if len(scores) == 2 else tuple(range(len(scores))), ()
    best = _resized(scores[0], size)
    found = np.full(best.shape, codes[0], np.uint32)
    for code, plane in zip(codes[1:], scores[1:], strict=False):
        own = _resized(plane, size)
        found[own > best] = code
        best = np.maximum(best, own)
    if max(codes) >= COLOUR:
        return Image.fromarray(np.dstack([(found >> bits).astype(np.uint8) for bits in (16, 8, 0)]))
    image = Image.fromarray(found.astype(np.uint8 if max(codes) <= WHITE else np.uint16))
    if palette:
        image.putpalette(palette)
    return image


def _picture(fractions: Array, size: tuple[int, int]) -> Image.Image:
    """`fractions` is [channels, height, width]."""
    planes = [np.rint(_resized(one, size).clip(0, 1) * WHITE).astype(np.uint8) for one in fractions]
    return Image.fromarray(np.dstack(planes) if len(planes) > 1 else planes[0])


def _resized(plane: Array, size: tuple[int, int]) -> Array:
    return np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))
