"""Images: in class folders, beside their masks or, to predict on, in any folder or one alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt, prod
from pathlib import Path

from runtime.data import classes
from runtime.data.arrays import strata
from runtime.data.dataset import Dataset
from runtime.data.readers.folders import Part, find_part, has_images, is_image, subfolders, walk
from runtime.data.request import Request, Samples
from runtime.data.signature import Array, Slot
from runtime.errors import UserError

_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "segmentations", "ground_truth", "gt")


def read(path: Path, request: Request) -> Samples:
    from runtime.data.readers.decoding import Decoder
    from runtime.data.readers.image_sets import ImageSource

    target = request.lone_target("images")
    part, masks = _locate(path, request) if path.is_dir() else (Part(path.parent), None)
    root = part.folder
    found = sorted(walk(root)) if path.is_dir() else [path]
    files = list(filter(is_image, found))
    if not files:
        raise UserError("found no images, IDX files or .npy files here")
    slot = request.lone_input("images")
    reading, labels, notes = request.reading, {}, []
    shape = picture = slot.sized(request.signature.longest)
    if len(slot.shape) == 1 and isinstance(slot.shape[0], int) and not slot.is_integer:
        picture = reading.picture or _flat_picture(slot, files[0])
        reading = replace(reading, picture=picture)
        notes.append(f"as {list(picture)}, flattened")
    _require_picture(slot, picture)

    reconstruction = None if masks else request.reconstruction(slot)
    if target and not masks and not reconstruction:
        files = [file for file in files if file.parent != root]
        labels[target.name], names = _folder_classes(files, root, request)
        reading = reading.with_names(target.name, classes=names)

    paths = [file.relative_to(root).as_posix() for file in files]
    channels, height, width = (1, *picture)[-3:]
    stated = request.signature.data
    if masks and target and stated.resize:
        raise UserError(
            "masks are not cropped as their images would be; remove the spec's `resize`"
        )
    decoder = Decoder(
        channels, height, width, reading.is_of_first_release, stated.resize, stated.resample
    )
    images = ImageSource(root, paths, slot.name, shape, decoder, request.signature.longest, labels)
    if reading.units.get(slot.name) == "numbers":
        images = replace(images, deep_brightest=65535)
    if masks and target:
        from runtime.data.readers.masks import paired

        mask, digest, names = paired(root, paths, masks, _mask_shape(request), request)
        images = replace(images, masks={target.name: mask}, mask_digest=digest)
        reading = reading.with_names(target.name, classes=names)
    source, hashes, is_deep = images.prepared()
    if not reading.is_of_first_release and slot.name not in reading.units:
        reading = replace(reading, units={slot.name: "16-bit" if is_deep else "8-bit"})

    dataset = replace(
        Dataset.of(source),
        names=paths,
        hashes=hashes,
        strata=strata(request.signature, labels),
        reconstruction=reconstruction,
    )
    if path in root.parents:
        notes.insert(0, f"{root.relative_to(path)}/")
    if isinstance(stated.resize, int):
        notes.append(f"shorter side resized to {stated.resize}, then cropped to {height}x{width}")
    if masks and target:
        notes.append("with their masks")
    if len(found) > len(files):
        notes.append(f"other files skipped: {len(found) - len(files)}")
    return Samples(dataset, reading, part.held_out_role, "; ".join(notes))


def _locate(path: Path, request: Request) -> tuple[Part, Path | None]:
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


def _folder_classes(
    files: Sequence[Path], root: Path, request: Request
) -> tuple[Array, tuple[str, ...]]:
    if not request.takes_one_class:
        raise UserError(
            "folders give each image one class, which is not this model's target; "
            "for a target at each pixel, give a folder that holds images/ and masks/"
        )
    if not files:
        raise UserError("these images have no labels; put them in a folder for each class")
    folders = [file.relative_to(root).parts[0] for file in files]
    classes.refuse_doubtful_order(set(folders), request)
    targets, names = classes.encode(folders, request, lambda i: f"folder {folders[i]!r}")
    if len(names) == 1:
        raise UserError(f"all images are in {names[0]!r}; put them in a folder for each class")
    return targets, names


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
