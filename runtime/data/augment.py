"""Random flips and crops of training images."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.data.signature import Array, Signature
from runtime.errors import UserError, require_count


@dataclass(frozen=True)
class Augmentation:
    feeds: tuple[str, ...]  # the image inputs, and per-pixel targets, which all move together
    flip: bool
    crop: int
    fills: Mapping[str, int]  # by target, for pixels that a crop brings in from outside the image

    def __repr__(self) -> str:
        """An unfinished run is known by a digest of this text, so it must stay as it is."""
        fill = next(iter(self.fills.values()), 0)
        choices = f"feeds={self.feeds}, flip={self.flip}, crop={self.crop}"
        return f"Augmentation({choices}, target_fill={fill})"

    @staticmethod
    def of(signature: Signature, flip: bool | None, crop: int | None) -> Augmentation | None:
        """None stands for what the spec says."""
        flip = signature.data.flip if flip is None else flip
        crop = signature.data.crop if crop is None else crop
        if not flip and not crop:
            return None
        crop = crop and require_count("--crop", crop)
        images = [slot for slot in signature.inputs if len(slot.shape) == 3 and not slot.is_integer]
        planes = {slot.sized(signature.longest)[1:] for slot in images}
        if len(planes) != 1:
            raise UserError(
                "--flip and --crop need f32 inputs of shape [channels, height, width], "
                "all of one height and width"
            )
        plane = planes.pop()
        if crop >= min(plane):
            raise UserError(f"--crop {crop} would move a {plane[0]}x{plane[1]} image out of view")
        fills = {}
        for target in signature.targets:
            shape = target.sized(signature.longest)
            if len(shape) < 2:
                continue
            if shape[-2:] != plane:
                raise UserError(
                    f"--flip and --crop cannot move a target of shape {list(shape)} "
                    f"along with a {plane[0]}x{plane[1]} image"
                )
            fills[target.name] = target.ignored or 0
        return Augmentation((*(slot.name for slot in images), *fills), flip, crop, fills)

    def draw(
        self, random: np.random.Generator, count: int
    ) -> Callable[[dict[str, Array], Array], None]:
        """Decide a whole epoch. The result alters the samples at some positions in it."""
        mirrored = random.integers(2, size=count, dtype=np.bool_)
        corners = random.integers(2 * self.crop + 1, size=(count, 2), dtype=np.int32)

        def apply(feeds: dict[str, Array], here: Array) -> None:
            for name in feeds.keys() & self.feeds:
                images = feeds[name]
                if self.crop:
                    fill = self.fills.get(name, 0)
                    images = feeds[name] = _crop(images, self.crop, corners[here], fill)
                if self.flip:
                    images[mirrored[here]] = images[mirrored[here], ..., ::-1]

        return apply


def _crop(images: Array, margin: int, corners: Array, fill: int) -> Array:
    *leading, height, width = images.shape
    dtype = np.int32 if fill else images.dtype
    padded = np.full((*leading, height + 2 * margin, width + 2 * margin), fill, dtype)
    padded[..., margin:-margin, margin:-margin] = images
    windows = sliding_window_view(padded, (height, width), axis=(-2, -1))
    cropped: Array = windows[np.arange(len(images)), ..., corners[:, 0], corners[:, 1], :, :]
    return cropped
