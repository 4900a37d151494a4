"""Specs for folders of images: a small convolutional network, or a U-Net where there are masks."""

from __future__ import annotations

import re
from math import ceil, sqrt
from typing import TYPE_CHECKING

from compiler.starter.network import Course, Written, usual_holdout, write_network
from compiler.starter.request import Request
from runtime.data.request import listed
from runtime.errors import UserError

if TYPE_CHECKING:
    from runtime.data.picture_survey import PictureSurvey

# The constants are empirical, for a training of a minute or two on a few cores.
_CLASS_SIDE, _MASK_SIDE = 64, 128  # of a square with the most pixels that an input gets
_LAST_SIDE = 4  # below which a classifier halves its planes no further
_MASK_STRIDE = 8  # the U-Net halves its planes three times
_CLASS_UPDATES, _MASK_UPDATES = 1200, 600
_LEAST_EPOCHS, _MOST_EPOCHS = 4, 100
_CROP_SHARE = 1 / 12
_WIDE_FROM = 5000  # images
_SIDED_NAME = re.compile(r"(?i).*(left|right|east|west|clockwise).*|.|\d+")


def write_pictures(request: Request) -> Written:
    from runtime.data.picture_survey import has_masks

    assert request.data
    if request.task != "classify" and has_masks(request.data):
        return _segmenter(request)
    if request.task == "segment":
        raise UserError(
            f"{request.data} has no masks to segment by\n"
            "help: give a folder that holds images/ and masks/, with files of the same names"
        )
    return _classifier(request)


def _classifier(request: Request) -> Written:
    from runtime.data.picture_survey import survey_pictures
    from runtime.data.survey import survey

    assert request.data
    found = survey(request.data)
    if len(found.classes) < 2:
        raise UserError(
            f"{request.data} has {'one class' if found.classes else 'no classes'} to learn\n"
            "help: give a folder for each class, or images/ beside masks/"
        )
    pictures = survey_pictures(request.data, found.folder)
    height, width = _fitted(pictures.size, _CLASS_SIDE, 1)
    is_sided = pictures.has_sides or any(map(_SIDED_NAME.fullmatch, found.classes))
    flip, crop = not is_sided, int(min(height, width) * _CROP_SHARE)
    halvings = max(0, (min(height, width) // _LAST_SIDE).bit_length() - 1)
    filters = 32 if found.samples >= _WIDE_FROM and halvings < 4 else 16
    holdout = usual_holdout(found.samples, found.has_validation_part)
    batch = 64 if found.samples >= _WIDE_FROM else 32 if found.samples >= 320 else 16
    course = Course(batch, _epochs(found.samples, batch, _CLASS_UPDATES), 3e-3, holdout, 0.05)
    classes = f"{len(found.classes)} classes: {listed(found.classes)}"
    choices = {
        "task": f"classify: {'as asked' if request.task else 'the images lie in folders'}",
        "data": f"{found.samples:,} images in {classes}",
        "images": _treatment(pictures, (height, width), flip, crop),
        "network": f"{2 * halvings + 1} convolutions; for few photos, --from does better",
    }
    shape = {"channels": pictures.channels, "height": height, "width": width, "filters": filters}
    return write_network(
        "pictures",
        request,
        choices,
        course,
        "cross_entropy(label_smoothing=0.1)",
        **shape,
        classes=len(found.classes),
        halvings=halvings,
        flip=flip,
        crop=crop,
    )


def _segmenter(request: Request) -> Written:
    from runtime.data.picture_survey import survey_pictures

    assert request.data
    pictures = survey_pictures(request.data)
    count = len(pictures.names)
    height, width = _fitted(pictures.size, _MASK_SIDE, _MASK_STRIDE)
    classes = pictures.mask_classes(height, width)
    # Of more classes, two could be a left and a right.
    flip, crop = classes == 2 and not pictures.has_sides, int(min(height, width) * _CROP_SHARE)
    holdout = usual_holdout(count, pictures.has_validation_part)
    course = Course(8, _epochs(count, 8, _MASK_UPDATES), 5e-3, holdout)
    choices = {
        "task": f"segment: {'as asked' if request.task else 'the images have masks'}",
        "data": f"{count:,} images, with masks of {classes} classes",
        "images": _treatment(pictures, (height, width), flip, crop),
        "network": "a U-Net of four levels",
    }
    shape = {"channels": pictures.channels, "height": height, "width": width, "filters": 16}
    loss = "cross_entropy(axis=0)"
    return write_network(
        "masks", request, choices, course, loss, **shape, classes=classes, flip=flip, crop=crop
    )


def _fitted(size: tuple[int, int], side: int, multiple: int) -> tuple[int, int]:
    """Shrunk in proportion to the area of a square. Batch norm needs more than one pixel."""
    scale = min(1, side / sqrt(size[0] * size[1]))
    height, width = (max(2, round(one * scale / multiple)) * multiple for one in size)
    return height, width


def _epochs(samples: int, batch: int, updates: int) -> int:
    return min(max(ceil(updates / ceil(samples / batch)), _LEAST_EPOCHS), _MOST_EPOCHS)


def _treatment(pictures: PictureSurvey, size: tuple[int, int], flip: bool, crop: int) -> str:
    (height, width), (down, across) = pictures.size, size
    return (
        f"{'grey' if pictures.channels == 1 else 'colour'}, typically {width}x{height}"
        + f", resized to {across}x{down}" * (size != pictures.size)
        + f"; shifted by up to {crop} pixels" * bool(crop)
        + ("; mirrored at random" if flip else "; never mirrored, since left and right may matter")
    )
