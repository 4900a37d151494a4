"""What a folder of images holds, for choosing a network before there is one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low

import numpy as np

from runtime.data.options import Options
from runtime.data.readers import blaming, folders, images, masks
from runtime.data.readers.decoding import Decoder, upright_size
from runtime.data.readers.file_sets import each_file
from runtime.data.reading import Reading
from runtime.data.request import Request
from runtime.data.signature import Array, Signature, Slot
from runtime.data.terms import Output
from runtime.executors.base import OUTPUT, TARGET

_JUDGED_IMAGES = 400
_THUMBNAIL = 32
_GREY_SPREAD = 8  # between the channels of a pixel, which JPEG may leave in a grey image
_CLEAR = 4  # standard errors


@dataclass(frozen=True)
class PictureSurvey:
    root: Path
    names: Sequence[str]  # of the training images, from `root`
    mask_folder: Path | None
    has_validation_part: bool
    size: tuple[int, int]  # the usual height and width
    channels: int
    has_sides: bool  # whether some folder's images differ from their mirror images as a rule

    def mask_classes(self, height: int, width: int) -> int:
        """How many the masks have at this size. What `train` would refuse is refused."""
        assert self.mask_folder
        with blaming(self.mask_folder.parent):
            request = _to_segment(height, width)
            return masks.count_classes(self.names, self.mask_folder, (width, height), request)


def survey_pictures(path: Path, root: Path | None = None) -> PictureSurvey:
    """Of the images beside masks, or those in `root`."""
    with blaming(path):
        part, mask_folder = (folders.Part(root), None) if root else _locate(path)
        files = sorted(filter(folders.is_image, folders.walk(part.folder)))
        names = [file.relative_to(part.folder).as_posix() for file in files]
        some = names[:: len(names) // _JUDGED_IMAGES + 1]
        decoder = Decoder(3, _THUMBNAIL, _THUMBNAIL)

        def look(index: int) -> tuple[int, int, Array]:
            pixels = decoder.pixels(part.folder, some[index])
            levels = pixels * np.float32(1 if pixels.dtype == np.uint8 else 255)
            return *upright_size(part.folder, some[index]), levels

        widths, heights, thumbnails = zip(
            *(one for _, one in each_file(look, len(some))), strict=True
        )
    is_grey = all(np.ptp(one, axis=0).max() <= _GREY_SPREAD for one in thumbnails)
    greys = np.array([one.mean(axis=0) for one in thumbnails])
    groups = np.array([name.partition("/")[0] if root else "" for name in some])
    return PictureSurvey(
        part.folder,
        names,
        mask_folder,
        bool(part.held_out),
        (median_low(heights), median_low(widths)),
        1 if is_grey else 3,
        any(_lean(greys[groups == group]) for group in set(groups)),
    )


def has_masks(path: Path) -> bool:
    with blaming(path):
        part, mask_folder = _locate(path)
        return bool(mask_folder) and folders.has_images(part.folder)


def _locate(path: Path) -> tuple[folders.Part, Path | None]:
    return images.locate(path, _to_segment(2, 2))


def _lean(greys: Array) -> bool:
    """Whether edges slant, or light lies, one way. Mirroring negates each of these measures."""
    down, across = np.gradient(greys, axis=(1, 2))
    ramp = np.linspace(-1, 1, greys.shape[1])
    centred = greys - greys.mean(axis=(1, 2), keepdims=True)
    measures = np.mean(
        [down * across, across**3, centred * ramp, centred * np.outer(ramp, ramp)], (2, 3)
    )
    errors = measures.std(axis=1) / np.sqrt(len(greys)) + 1e-3
    return bool((np.abs(measures.mean(axis=1)) > _CLEAR * errors).any())


def _to_segment(height: int, width: int) -> Request:
    """What `train` asks of the data for any model that gives each pixel a class."""
    signature = Signature(
        inputs=(Slot("image", False, (3, height, width)),),
        targets=(Slot(TARGET, True, (height, width), 2, ignored=-100, is_target=True),),
        outputs=(Output(OUTPUT, ()),),
        lengths={},
        batch=1,
        layers=(),
    )
    return Request(signature, Reading(), Options(), "train")
