"""Images paired by name with masks, which give each pixel its target."""

from __future__ import annotations

import hashlib
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from runtime.data import classes
from runtime.data.readers.decoding import Decoder, opened, upright, upright_size
from runtime.data.readers.file_sets import each_file
from runtime.data.readers.folders import is_image, walk
from runtime.data.request import Request, listed
from runtime.data.signature import Array
from runtime.errors import UserError

_MARK = re.compile(r"[\W_](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_WHITE = 255
_MOST_GREYS = 16  # that are classes, in a mask that could be black and white
_COLOUR = 1 << 24  # added to a colour's code, to tell it from a grey level


class Masks(NamedTuple):
    read: Callable[[int], Array]  # one sample's target
    digest: bytes
    classes: tuple[str, ...] = ()


def paired(
    image_root: Path, images: Sequence[str], folder: Path, size: Sequence[int], request: Request
) -> Masks:
    """`size` is the target's channels, height and width."""
    names = _partners(images, folder)
    root, target = folder.parent, request.target
    _refuse_turned(image_root, images, root, names)
    shape = target.sized(request.signature.longest)
    channels, height, width = size
    sizes = [(name, (root / name).stat().st_size) for name in names]
    digest = hashlib.sha256(ascii(sizes).encode()).digest()
    if not (target.class_count or target.is_integer):
        if channels not in (1, 3, 4):
            raise UserError(f"a mask cannot give a target of shape {list(shape)}")
        decoder = Decoder(channels, height, width)

        def picture(index: int) -> Array:
            pixels = decoder.pixels(root, names[index])
            fractions = pixels / np.float32(255 if pixels.dtype == np.uint8 else 1)
            return np.broadcast_to(fractions, decoder[:3]).reshape(shape)

        return Masks(picture, digest)
    if channels != 1:
        raise UserError(f"a mask gives one class a pixel, not a target of shape {list(shape)}")

    def survey(index: int) -> set[tuple[int, int]]:
        levels, colours = _codes(root, names[index], (width, height))
        pairs = np.unique(levels << 32 | colours).tolist()
        return {divmod(pair, 1 << 32) for pair in pairs}

    first_with: dict[tuple[int, int], str] = {}
    for index, pairs in each_file(survey, len(names)):
        for pair in pairs:
            first_with.setdefault(pair, names[index])
    by_colour = _goes_by_colour(list(first_with), request)
    places = {pair[by_colour]: name for pair, name in reversed(first_with.items())}
    codes = sorted(places)
    number = _uncounted_numbering if target.is_uncounted else _numbering
    numbers, class_names = number(codes, [places[code] for code in codes], request)
    lookup = np.array(numbers, np.int32 if target.is_integer else np.float32)

    def mask(index: int) -> Array:
        found = _codes(root, names[index], (width, height))[by_colour]
        targets: Array = lookup.take(np.searchsorted(codes, found), mode="clip")
        return targets.reshape(shape)

    return Masks(mask, digest, class_names)


def _partners(images: Sequence[str], folder: Path) -> list[str]:
    """Each image's mask, by its path from the folder's parent."""
    by_stem: dict[str, list[str]] = {}
    for file in sorted(filter(is_image, walk(folder))):
        stem = file.relative_to(folder).with_suffix("").as_posix()
        by_stem.setdefault(stem, []).append(file.relative_to(folder.parent).as_posix())
    unmarked = {_MARK.sub("", stem): files for stem, files in by_stem.items()}
    stems = [Path(name).with_suffix("").as_posix() for name in images]
    found = [by_stem.get(stem) or unmarked.get(stem, []) for stem in stems]
    if lone := [name for name, files in zip(images, found, strict=True) if not files]:
        raise UserError(f"{folder.name}/ has no mask with the name of {listed(lone)}")
    if several := next((files for files in found if len(files) > 1), None):
        raise UserError(f"{listed(several)} are masks for the same image; keep one")
    return [files[0] for files in found]


def _refuse_turned(image_root: Path, images: Sequence[str], root: Path, masks: list[str]) -> None:
    """Some labelling tools ignore the EXIF tag that turns a phone's photo."""

    def check(index: int) -> None:
        width, height = upright_size(image_root, images[index])
        across, down = upright_size(root, masks[index])
        if (width - height) * (across - down) < 0:
            raise UserError(
                f"{images[index]} is {width}x{height} as a viewer shows it, and {masks[index]} is "
                f"{across}x{down}; turn the mask to match"
            )

    deque(each_file(check, len(masks)), maxlen=0)


def _codes(root: Path, name: str, size: tuple[int, int]) -> tuple[Array, Array]:
    """Each pixel's palette index, if it has one, and its grey level or colour."""
    with opened(root, name) as file:
        image = upright(file).resize(size, Image.Resampling.NEAREST)
        if image.mode.startswith("I"):
            levels = np.asarray(image).astype(np.int64).clip(0, 65535)
            levels[levels == 65535] = _WHITE
            return levels, levels
        if image.mode != "P" and image.has_transparency_data:
            black = Image.new("RGBA", size, "black")
            image = Image.alpha_composite(black, image.convert("RGBA"))
        red, green, blue = np.asarray(image.convert("RGBA"), np.int64).transpose(2, 0, 1)[:3]
    is_grey = (red == green) & (green == blue)
    colours = np.where(is_grey, red, _COLOUR | red << 16 | green << 8 | blue)
    return np.asarray(image, np.int64) if image.mode == "P" else colours, colours


def _goes_by_colour(pairs: Sequence[tuple[int, int]], request: Request) -> bool:
    """A palette's indices are the classes, unless each file has a palette of its own."""
    indices, colours = ({*one} for one in zip(*pairs, strict=True))
    if any(name.startswith("#") for name in request.stored.classes):
        return True
    return len(pairs) > len(indices) or colours == {0, _WHITE}


def _uncounted_numbering(
    codes: list[int], files: list[str], request: Request
) -> tuple[list[int], tuple[str, ...]]:
    """For a target that only formulas read, whose classes the masks alone must show."""
    stored, others = request.stored.classes, [code for code in codes if code != _WHITE]
    is_smoothed = len(codes) > _MOST_GREYS and _WHITE // 2 < others[-1] < _WHITE
    room = len(stored) or (2 if is_smoothed or others in ([], [0]) else len(codes))
    is_known = request.reading.stage == "made" and not request.reading.is_open(request.target)
    if not stored and others not in ([], [0]) and not is_smoothed:
        if codes[-1] < _COLOUR and (is_known or codes[:2] == [0, 1]):
            return codes, ()
        if is_known:
            raise UserError(f"{files[-1]} is in colour, and the training masks held class numbers")
    return _numbering(codes, files, request.about(replace(request.target, limit=room)))


def _numbering(
    codes: list[int], files: list[str], request: Request
) -> tuple[list[int], tuple[str, ...]]:
    room, stored = request.target.class_count, request.stored.classes
    ignored = request.target.ignored
    is_grey, others = codes[-1] <= _WHITE, [code for code in codes if code != _WHITE]
    # With whatever greys JPEG or smoothing has put between the two.
    is_black_and_white = codes[-1] > _WHITE // 2 and (
        others in ([], [0]) or len(codes) > _MOST_GREYS
    )
    if not stored and is_grey and room == 2 and is_black_and_white:
        return [int(code > _WHITE // 2) for code in codes], ()
    if not stored and is_grey and room == 2 and len(others) > 2:
        raise UserError(
            f"the masks have {len(codes)} grey levels, and the model two classes; "
            "if their edges are smoothed, threshold them to black and white"
        )
    has_void = ignored is not None and codes[-1] == _WHITE and "255" not in stored
    if has_void and room <= _WHITE and all(code < room or str(code) in stored for code in others):
        # As in Pascal VOC, 255 beside class numbers marks the pixels that have no class.
        if others == [0] and not stored and request.reading.stage != "made":
            raise UserError(
                f"the masks are black and white, which is two classes, and the model has {room}"
            )
        numbers, names = _numbering(others, files, request) if others else ([], stored)
        return [*numbers, ignored or 0], names
    is_coloured = codes[-1] >= _COLOUR or any(name.startswith("#") for name in stored)
    labels = [
        f"#{code - _COLOUR if code >= _COLOUR else code * 0x010101:06x}"
        if is_coloured
        else str(code)
        for code in codes
    ]
    request = replace(request, options=replace(request.options, class_order=None))
    index, names = classes.numbering(labels, request, files.__getitem__)
    return [index[label] for label in labels], names
