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
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from runtime.data import classes
from runtime.data.readers.decoding import Decoder, opened, upright, upright_size
from runtime.data.readers.file_sets import each_file
from runtime.data.readers.folders import is_image, walk
from runtime.data.request import Request, listed
from runtime.data.signature import Array
from runtime.errors import UserError

_ROLE = r"(masks?|seg|segmentation|labels?|gt|images?|img)"
# What may differ between the names of a pair, as in img_7.jpg and mask_7.png, or 7.jpg.png.
_MARKS = re.compile(rf"(?<![^/]){_ROLE}([ _.-]|(?=\d))|([ _.-]{_ROLE}|\.(jpe?g|png|bmp|tiff?))+$")
WHITE = 255
_MOST_GREYS = 16  # that are classes, in a mask that could be black and white
COLOUR = 1 << 24  # added to a colour's code, to tell it from a grey level
_MOST_CLASSES = 255
_JUDGED_MASKS = 32
_EDGE = 5  # pixels, wider than smoothing makes one
_USUAL_INDICES = 32  # beside levels below this, 255 is no class of its own


class Masks(NamedTuple):
    read: Callable[[int], Array]  # one sample's target
    digest: bytes
    classes: tuple[str, ...] = ()
    codes: tuple[int, ...] = ()  # this and the next as in `Reading`
    palette: tuple[int, ...] = ()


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

    codes, places, by_colour = _survey(root, names, (width, height), request)
    number = _uncounted_numbering if target.is_uncounted else _numbering
    numbers, class_names = number(codes, places, request)
    lookup = np.array(numbers, np.int32 if target.is_integer else np.float32)

    def mask(index: int) -> Array:
        found = _codes(root, names[index], (width, height))[by_colour]
        targets: Array = lookup.take(np.searchsorted(codes, found), mode="clip")
        return targets.reshape(shape)

    with opened(root, names[0]) as first:
        has_palette = first.mode == "P" and not by_colour
        palette = tuple(first.getpalette() or ()) if has_palette else ()
    own = _codes_by_class(codes, numbers, class_names, target.class_count or max(numbers) + 1)
    return Masks(mask, digest, class_names, own, palette if 3 * max(own) < len(palette) else ())


def count_classes(
    images: Sequence[str], folder: Path, size: tuple[int, int], request: Request
) -> int:
    """How many a model needs, for masks that are resized to this width and height."""
    names = _partners(images, folder)
    codes, places, _ = _survey(folder.parent, names, size, request)
    for name in names[:: len(names) // _JUDGED_MASKS + 1] if _is_smoothed(codes) else ():
        if _has_grey_areas(_codes(folder.parent, name, size)[1]):
            raise UserError(
                f"{name} has grey areas, and the masks have {len(codes)} levels, so JPEG or "
                "smoothing seems to have blended their classes; export them again as PNG"
            )
    if len(codes) == 1:
        raise UserError(f"every pixel of every mask in {folder.name}/ has the same class")
    others = [code for code in codes if code != WHITE]
    are_indices = others[-1] < max(_USUAL_INDICES, 2 * len(others))
    count = others[-1] + 1 if are_indices and codes[-1] == WHITE else len(codes)
    count = 2 if _is_smoothed(codes) else max(count, 2)
    if count > _MOST_CLASSES:
        raise UserError(
            f"the masks have {count:,} colours, too many for classes; if JPEG or smoothing has "
            "blended them, export them again as PNG"
        )
    _numbering(codes, places, request.about(replace(request.target, limit=count)))
    return count


def _survey(
    root: Path, names: Sequence[str], size: tuple[int, int], request: Request
) -> tuple[list[int], list[str], bool]:
    """The masks' codes in order, the first file with each, and whether they are colours."""

    def survey(index: int) -> set[tuple[int, int]]:
        levels, colours = _codes(root, names[index], size)
        pairs = np.unique(levels << 32 | colours).tolist()
        return {divmod(pair, 1 << 32) for pair in pairs}

    first_with: dict[tuple[int, int], str] = {}
    for index, pairs in each_file(survey, len(names)):
        for pair in pairs:
            first_with.setdefault(pair, names[index])
    by_colour = _goes_by_colour(list(first_with), request)
    places = {pair[by_colour]: name for pair, name in reversed(first_with.items())}
    codes = sorted(places)
    return codes, [places[code] for code in codes], by_colour


def _codes_by_class(
    codes: list[int], numbers: list[int], names: tuple[str, ...], count: int
) -> tuple[int, ...]:
    """Also for the classes that these masks lack."""
    if names and all(re.fullmatch(r"#[0-9a-f]{6}|[0-9]{1,5}", name) for name in names):
        return tuple(COLOUR | int(name[1:], 16) if "#" in name else int(name) for name in names)
    is_thresholded = count == 2 and numbers[-1] == 1 < codes[-1]
    return (0, WHITE) if is_thresholded else tuple(range(count))


def _has_grey_areas(levels: Array) -> bool:
    """And not only grey edges."""
    is_grey = np.abs(levels - WHITE // 2) < WHITE // 3
    return bool(sliding_window_view(is_grey, (_EDGE, _EDGE)).all(axis=(2, 3)).mean() > 0.01)


def _is_smoothed(codes: list[int]) -> bool:
    """Whether these are black and white, with the greys that JPEG or a filter puts between."""
    return len(codes) > _MOST_GREYS and codes[-2] > WHITE // 2 and codes[-1] <= WHITE


def _partners(images: Sequence[str], folder: Path) -> list[str]:
    """Each image's mask, by its path from the folder's parent."""
    by_stem: dict[str, list[str]] = {}
    for file in sorted(filter(is_image, walk(folder))):
        stem = file.relative_to(folder).with_suffix("").as_posix()
        by_stem.setdefault(stem, []).append(file.relative_to(folder.parent).as_posix())
    unmarked: dict[str, list[str]] = {}
    for stem, files in by_stem.items():
        unmarked.setdefault(_unmarked(stem), []).extend(files)
    stems = [Path(name).with_suffix("").as_posix() for name in images]
    found = [by_stem.get(stem) or unmarked.get(_unmarked(stem), []) for stem in stems]
    if lone := [name for name, files in zip(images, found, strict=True) if not files]:
        raise UserError(f"{folder.name}/ has no mask with the name of {listed(lone)}")
    if several := next((files for files in found if len(files) > 1), None):
        raise UserError(f"{listed(several)} are masks for the same image; keep one")
    return [files[0] for files in found]


def _unmarked(stem: str) -> str:
    return _MARKS.sub("", classes.tidy(stem).casefold())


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
            levels[levels == 65535] = WHITE
            return levels, levels
        if image.mode != "P" and image.has_transparency_data:
            layer = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", size, "black"), layer)
            # Painted in black on a clear layer, a mask is all in its opacity.
            if not image.convert("RGB").getbbox() and not np.asarray(layer)[..., 3].all():
                image = layer.getchannel("A")
        red, green, blue = np.asarray(image.convert("RGBA"), np.int64).transpose(2, 0, 1)[:3]
    is_grey = (red == green) & (green == blue)
    colours = np.where(is_grey, red, COLOUR | red << 16 | green << 8 | blue)
    return np.asarray(image, np.int64) if image.mode == "P" else colours, colours


def _goes_by_colour(pairs: Sequence[tuple[int, int]], request: Request) -> bool:
    """A palette's indices are the classes, unless each file has a palette of its own."""
    indices, colours = ({*one} for one in zip(*pairs, strict=True))
    if any(name.startswith("#") for name in request.stored.classes):
        return True
    return len(pairs) > len(indices) or colours == {0, WHITE}


def _uncounted_numbering(
    codes: list[int], files: list[str], request: Request
) -> tuple[list[int], tuple[str, ...]]:
    """For a target that only formulas read, whose classes the masks alone must show."""
    stored, others = request.stored.classes, [code for code in codes if code != WHITE]
    is_smoothed = _is_smoothed(codes)
    room = len(stored) or (2 if is_smoothed or others in ([], [0]) else len(codes))
    is_known = request.reading.stage == "made" and not request.reading.is_open(request.target)
    if not stored and others not in ([], [0]) and not is_smoothed:
        if codes[-1] < COLOUR and (is_known or codes[:2] == [0, 1]):
            return codes, ()
        if is_known:
            raise UserError(f"{files[-1]} is in colour, and the training masks held class numbers")
    return _numbering(codes, files, request.about(replace(request.target, limit=room)))


def _numbering(
    codes: list[int], files: list[str], request: Request
) -> tuple[list[int], tuple[str, ...]]:
    room, stored = request.target.class_count, request.stored.classes
    ignored = request.target.ignored
    is_grey, others = codes[-1] <= WHITE, [code for code in codes if code != WHITE]
    # With whatever greys JPEG or smoothing has put between the two.
    is_black_and_white = codes[-1] > WHITE // 2 and (
        others in ([], [0]) or len(codes) > _MOST_GREYS
    )
    if not stored and is_grey and room == 2 and is_black_and_white:
        return [int(code > WHITE // 2) for code in codes], ()
    if not stored and is_grey and room == 2 and len(others) > 2:
        raise UserError(
            f"the masks have {len(codes)} grey levels, and the model two classes; "
            "if their edges are smoothed, threshold them to black and white"
        )
    has_void = ignored is not None and codes[-1] == WHITE and "255" not in stored
    if has_void and room <= WHITE and all(code < room or str(code) in stored for code in others):
        # As in Pascal VOC, 255 beside class numbers marks the pixels that have no class.
        if others == [0] and not stored and request.reading.stage != "made":
            raise UserError(
                f"the masks are black and white, which is two classes, and the model has {room}"
            )
        numbers, names = _numbering(others, files, request) if others else ([], stored)
        return [*numbers, ignored or 0], names
    is_coloured = codes[-1] >= COLOUR or any(name.startswith("#") for name in stored)
    labels = [
        f"#{code - COLOUR if code >= COLOUR else code * 0x010101:06x}" if is_coloured else str(code)
        for code in codes
    ]
    request = replace(request, options=replace(request.options, class_order=None))
    index, names = classes.numbering(labels, request, files.__getitem__)
    return [index[label] for label in labels], names
