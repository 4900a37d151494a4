"""One image file to pixels."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageStat, UnidentifiedImageError

from runtime.data.signature import Array
from runtime.errors import UserError

# Naming the formats keeps out those that Pillow hands to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DAMAGE = (EOFError, OSError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIGHT = 200  # strokes of this mean brightness would not show on white

# Phones take photos of 200 megapixels. Pillow warns above this, and refuses twice as many.
_MOST_PIXELS = 1 << 28
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, _MOST_PIXELS)
warnings.filterwarnings("ignore", ".*(EXIF|Metadata Warning)", module=r"PIL\.")


class Decoder(NamedTuple):
    channels: int
    height: int
    width: int
    is_of_first_release: bool = False  # which kept 8 bits, and had every ground white
    # With either of these, the pixels are those that Transformers' image processors give.
    resize: int | Sequence[int] | None = None  # the shorter side, or both, before a centre crop
    resample: str | None = None

    def pixels(self, root: Path, name: str) -> Array:
        """[channels, height, width], with one channel where grey stands for all three.

        They are uint8, or for a 16-bit image float32 from 0 to 1.
        """
        with opened(root, name) as file:
            if not self._follows_source:
                # JPEG can decode at a fraction of its size; twice the need leaves room to filter.
                file.draft(None, (2 * max(self.width, self.height),) * 2)
            is_deep_colour = file.format == "PNG" and file.tile[0].args == "RGB;16B"
            image = upright(file)
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range; save them as .npy")
            if image.mode.startswith("I"):
                grey = np.asarray(image).clip(0, 65535)
                if not self.is_of_first_release:
                    return self._from_16_bits(grey[..., None])
                image = Image.fromarray((grey >> 8).astype(np.uint8))
            elif is_deep_colour and not self.is_of_first_release:
                high = np.asarray(image).astype(np.uint16) << 8
                return self._from_16_bits(high | _low_bytes(root, name))
            pixels = np.asarray(self._fitted(self._in_mode(image)))
        return np.atleast_3d(pixels).transpose(2, 0, 1)

    @property
    def _follows_source(self) -> bool:
        return bool(self.resize or self.resample)

    def _fitted(self, image: Image.Image) -> Image.Image:
        if isinstance(self.resize, int):
            width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        else:
            height, width = self.resize or (self.height, self.width)
        if width * height > _MOST_PIXELS:
            raise ValueError(f"at {image.width}x{image.height}, it is too narrow to be resized")
        image = image.resize(
            (width, height), Image.Resampling[(self.resample or "bilinear").upper()]
        )
        if image.size == (self.width, self.height):
            return image
        left, top = (width - self.width) // 2, (height - self.height) // 2
        return image.crop((left, top, left + self.width, top + self.height))

    def _in_mode(self, image: Image.Image) -> Image.Image:
        mode = "L" if image.mode in ("1", "L") and self.channels == 3 else _MODES[self.channels]
        if image.has_transparency_data and self._follows_source:
            image = image.convert("RGBA")  # or Pillow warns of a palette
        elif image.has_transparency_data and mode != "RGBA":
            # What lies under a transparent pixel is arbitrary, so show what a viewer would.
            image = image.convert("RGBA")
            is_light = not self.is_of_first_release and _has_light_strokes(image)
            ground = Image.new("RGBA", image.size, "black" if is_light else "white")
            image = Image.alpha_composite(ground, image)
        return image if image.mode == mode else image.convert(mode)

    def _from_16_bits(self, levels: Array) -> Array:
        images = (Image.fromarray(one.astype(np.float32)) for one in np.moveaxis(levels, -1, 0))
        planes: Array = np.array([self._fitted(one) for one in images]) / 65535
        if self.channels == 1 and len(planes) == 3:
            planes = np.tensordot(np.array([[0.299, 0.587, 0.114]], np.float32), planes, 1)
        if self.channels == 4:
            opaque = np.ones_like(planes[:1])
            planes = np.concatenate([np.broadcast_to(planes, (3, *planes.shape[1:])), opaque])
        return planes


@contextmanager
def opened(root: Path, name: str) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(root / name, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError as error:
        raise UserError(f"{name} is not an image in {', '.join(_FORMATS)} format") from error
    except _DAMAGE as error:
        raise UserError(f"cannot read the image {name}: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    """Pillow's own `exif_transpose` also rewrites the other tags, and fails on an odd one."""
    image.load()
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def upright_size(root: Path, name: str) -> tuple[int, int]:
    with opened(root, name) as file:
        is_sideways = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (file.height, file.width) if is_sideways else file.size


def _has_light_strokes(image: Image.Image) -> bool:
    is_visible = image.getchannel("A").point(lambda alpha: 255 * (alpha > 127))
    strokes = ImageStat.Stat(image.convert("L"), is_visible)
    return bool(strokes.count[0]) and strokes.mean[0] > _LIGHT


def _low_bytes(root: Path, name: str) -> Array:
    """Pillow keeps only the high byte of 16-bit colour, so it is told the other byte order."""
    with opened(root, name) as file:
        file.tile = [tile._replace(args="RGB;16L") for tile in file.tile]
        return np.asarray(upright(file))
