"""Images: in class folders, beside their masks or, to predict on, in any folder or one alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isqrt, prod
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.data.arrays import checked_arrays, strata
from runtime.data.dataset import Dataset
from runtime.data.readers.folders import (
    Part,
    find_part,
    folder_classes,
    has_images,
    is_image,
    subfolders,
    walk,
)
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples
from runtime.data.signature import Array, Slot
from runtime.errors import UserError

if TYPE_CHECKING:
    from runtime.data.readers.image_sets import ImageSource

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "segmentations", "ground_truth", "gt")


def read(path: Path, request: Request) -> Samples:
    target = request.lone_target("images")
    part, masks = locate(path, request) if path.is_dir() else (Part(path.parent), None)
    root = part.folder
    found = sorted(walk(root)) if path.is_dir() else [path]
    files = list(filter(is_image, found))
    if not files:
        raise UserError("found no images, IDX files or .npy files here")
    slot, labels = request.lone_input("images"), {}
    picture, reading = _picture(slot, files[0], request)
    notes = [f"as {list(picture)}, flattened"] if len(slot.shape) == 1 else []

    reconstruction = None if masks else request.reconstruction(slot)
    if target and not masks and not reconstruction:
        files = [file for file in files if file.parent != root]
        labels[target.name], names = folder_classes(files, root, request, "image")
        reading = reading.with_names(target.name, classes=names)

    paths = [file.relative_to(root).as_posix() for file in files]
    height, width = picture[-2:]
    stated = request.signature.data
    if masks and target and stated.resize:
        raise UserError(
            "masks are not cropped as their images would be; remove the spec's `resize`"
        )
    images = _source(root, paths, picture, labels, request)
    if masks and target:
        from runtime.data.readers.masks import paired

        own = paired(root, paths, masks, _mask_shape(request), request)
        images = replace(images, masks={target.name: own.read}, mask_digest=own.digest)
        reading = replace(reading, mask_codes=own.codes, mask_palette=own.palette)
        reading = reading.with_names(target.name, classes=own.classes)
    dataset, reading = _decoded(images, reading, request)
    dataset = replace(dataset, reconstruction=reconstruction, root=root)
    if path in root.parents:
        notes.insert(0, f"{root.relative_to(path)}/")
    if isinstance(stated.resize, int):
        notes.append(f"shorter side resized to {stated.resize}, then cropped to {height}x{width}")
    if masks and target:
        notes.append("with their masks")
    if len(found) > len(files):
        notes.append(f"other files skipped: {len(found) - len(files)}")
    return Samples(dataset, reading, part.held_out_role, "; ".join(notes))


def read_files(
    files: Sequence[str | PathLike[str]], y: Mapping[str, Any], request: Request
) -> Samples:
    """Those that a Python caller lists, with their targets."""
    slot, signature = request.lone_input("images"), request.signature
    if len(slot.shape) < 2 and not is_image(Path(files[0])):
        raise UserError(f"{slot.title} takes real numbers, not text")
    picture, reading = _picture(slot, Path(files[0]), request)
    labels = {name: np.asarray(signature.slots[name].accept(own)) for name, own in y.items()}
    # The targets are checked beside images that take no memory.
    blank = np.broadcast_to(np.uint8(0), (len(files), *slot.sized(signature.longest)))
    checked_arrays(signature, {slot.name: blank, **labels})
    images = _source(Path(), [fspath(file) for file in files], picture, labels, request)
    dataset, reading = _decoded(images, reading, request)
    return Samples(replace(dataset, summary="image files"), reading)


def _picture(slot: Slot, first: Path, request: Request) -> tuple[tuple[int, ...], Reading]:
    """The shape that images are decoded to, which the reading keeps for a flat input."""
    reading, picture = request.reading, slot.sized(request.signature.longest)
    if len(slot.shape) == 1 and isinstance(slot.shape[0], int) and not slot.is_integer:
        picture = reading.picture or _flat_picture(slot, first)
        reading = replace(reading, picture=picture)
    _require_picture(slot, picture)
    return picture, reading


def _source(
    root: Path,
    paths: Sequence[str],
    picture: tuple[int, ...],
    labels: Mapping[str, Array],
    request: Request,
) -> ImageSource:
    from runtime.data.readers.decoding import Decoder
    from runtime.data.readers.image_sets import ImageSource

    slot, reading, stated = request.lone_input("images"), request.reading, request.signature.data
    channels, height, width = (1, *picture)[-3:]
    decoder = Decoder(
        channels, height, width, reading.is_of_first_release, stated.resize, stated.resample
    )
    lengths = request.signature.longest
    images = ImageSource(root, paths, slot.name, slot.sized(lengths), decoder, lengths, labels)
    is_unscaled = reading.units.get(slot.name) == "numbers"
    return replace(images, deep_brightest=65535) if is_unscaled else images


def _decoded(images: ImageSource, reading: Reading, request: Request) -> tuple[Dataset, Reading]:
    source, hashes, is_deep = images.prepared()
    if not reading.is_of_first_release and images.input not in reading.units:
        reading = replace(reading, units={images.input: "16-bit" if is_deep else "8-bit"})
    by_class = strata(request.signature, images.labels)
    return replace(Dataset.of(source), names=images.names, hashes=hashes, strata=by_class), reading


def locate(path: Path, request: Request) -> tuple[Part, Path | None]:
    """The images to read, and the folder of their masks."""
    if pair := _beside_masks(path, request):
        # The parts may be inside, as in images/train and masks/train.
        images, masks = pair
        part = find_part(images, request)
        return part, masks / part.folder.relative_to(images)
    part = find_part(path, request)
    pair = _beside_masks(part.folder, request)
    held_out = part.held_out
    if pair:
        is_labelled = bool(held_out and _beside_masks(held_out, request))
    else:
        is_labelled = bool(held_out and (subfolders(held_out) or not request.takes_one_class))
    part = part if is_labelled else Part(part.folder)
    return (part._replace(folder=pair[0]), pair[1]) if pair else (part, None)


def _beside_masks(folder: Path, request: Request) -> tuple[Path, Path] | None:
    """The folders of images and of masks, for a model whose output could be a mask."""
    signature = request.signature
    target = signature.lone_target or signature.output_slot
    has_plane = sum(size > 1 for size in target.sized(signature.longest)) >= 2
    if not (has_plane or _flat_mask_shape(target, request)):
        return None
    folders = subfolders(folder)
    by_name = {one.name.lower(): one for one in folders}
    images = next((by_name[name] for name in _IMAGE_FOLDERS if name in by_name), None)
    candidates = (by_name[name] for name in _MASK_FOLDERS if name in by_name)
    if images and (masks := next(filter(has_images, candidates), None)):
        return images, masks
    is_wrapped = len(folders) == 1 and not folders[0].is_symlink()
    return _beside_masks(folders[0], request) if is_wrapped else None


def _mask_shape(request: Request) -> tuple[int, ...]:
    target = request.target
    shape = target.sized(request.signature.longest)
    return (1, *(shape if len(shape) > 1 else _flat_mask_shape(target, request)))[-3:]


def _flat_mask_shape(target: Slot, request: Request) -> tuple[int, ...]:
    """For a model that ends with a dense layer, and has an output for each pixel."""
    image = request.signature.inputs[0].sized(request.signature.longest)
    count = request.elements(target)
    return next((one for one in (image, image[-2:]) if prod(one) == count > 1), ())


def _flat_picture(slot: Slot, first: Path) -> tuple[int, ...]:
    """The first image's own shape if that fills the input, or else a square."""
    from runtime.data.readers.decoding import upright_size

    (count,) = slot.sized({})
    width, height = upright_size(first.parent, first.name)
    shapes = [(channels, height, width) for channels in (1, 3)]
    shapes += [
        (channels, isqrt(count // channels), isqrt(count // channels)) for channels in (1, 3)
    ]
    return next((shape for shape in shapes if prod(shape) == count), (count,))


def _require_picture(slot: Slot, shape: tuple[int, ...]) -> None:
    if slot.is_integer or not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3, 4))):
        raise UserError(
            "images need an f32 input of shape [channels, height, width] with 1, 3 or 4 channels, "
            f"and {slot.title} is {'i32' if slot.is_integer else 'f32'}{list(shape)}"
        )
