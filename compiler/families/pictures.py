"""How a published model's image processor resizes, crops and normalises a picture."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from compiler.families.family import Family, definition
from compiler.families.files import Files, Json, encode_json, setting, unhonoured
from compiler.layers.arguments import Refusal, any_number, expected, one_or_more, positive, whole
from compiler.training.sections import RESAMPLING

PROCESSOR = "preprocessor_config.json"

_USUAL_SIDE = 224
_LEAST_UNCROPPED = 384  # from this size on, a processor with `crop_pct` squashes and does not crop


class Pictures(NamedTuple):
    size: tuple[int, ...]  # the input's height and width
    resize: int | tuple[int, ...] | None = None  # as in the `data` section
    resample: str | None = None
    mean: tuple[float, ...] = (0.0,)  # of pixels from 0 to 1
    std: tuple[float, ...] = (1.0,)

    def files(self, channels: int) -> dict[str, bytes]:
        resize = self.resize or self.size
        is_cropped = resize != self.size
        settings = {
            "image_processor_type": "BitImageProcessor" if is_cropped else "ViTImageProcessor",
            "do_convert_rgb": channels == 3,
            "do_resize": True,
            "size": {"shortest_edge": resize} if isinstance(resize, int) else _by_name(resize),
            "resample": RESAMPLING.index(self.resample or "bilinear"),
            **({"do_center_crop": True, "crop_size": _by_name(self.size)} if is_cropped else {}),
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": self.mean * (channels // len(self.mean)),
            "image_std": self.std * (channels // len(self.std)),
        }
        return {PROCESSOR: encode_json(settings)}


def read_pictures(files: Files, family: Family, constants: Json) -> Pictures:
    """A model without a processor takes its pixels as they are."""
    side = constants.get("image_size")
    required = None if side is None else (side, side) if isinstance(side, int) else side
    given = files.json(PROCESSOR) or files.json("processor_config.json").get("image_processor")
    if not given:
        size = required or (_USUAL_SIDE, _USUAL_SIDE)
        return Pictures(size, size, "bilinear")
    table = definition("processors")
    named = given.get("image_processor_type") or given.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(named or family.processor))
    if kind not in table["kinds"]:
        fault = f"{setting('image_processor_type', named)}: it must be that of "
        files.refuse(PROCESSOR, [fault + ", ".join(table["kinds"])])
    defaults = table["defaults"] | table["kinds"][kind]
    files.refuse(PROCESSOR, unhonoured(given, table["fixed"], defaults, table["irrelevant"]))
    settings = defaults | {key: one for key, one in given.items() if key in defaults}
    try:
        pictures = _interpret(settings, required)
    except Refusal as refusal:
        key = str(refusal.argument)
        files.refuse(PROCESSOR, [f"{setting(key, settings[key])}: it {refusal.message}"])
    if required and pictures.size != required:
        fault = f"size: it gives {list(pictures.size)}, but the model takes {list(required)}"
        files.refuse(PROCESSOR, [fault])
    return pictures


def _interpret(settings: Json, required: tuple[int, ...] | None) -> Pictures:
    def read(key: str, reader: Any) -> Any:
        value = settings[key]
        try:
            return reader(tuple(value) if isinstance(value, list) else value)
        except Refusal as refusal:
            raise Refusal(refusal.message, argument=key) from None

    resize = size = None
    if settings["do_resize"]:
        resize = read("size", lambda value: _read_size(value, settings["default_to_square"]))
        size = (resize, resize) if isinstance(resize, int) else resize
        if "crop_pct" in settings and isinstance(resize, int):
            is_cropped = resize < _LEAST_UNCROPPED
            resize = int(resize / read("crop_pct", positive)) if is_cropped else size
        elif isinstance(resize, int) and not settings["do_center_crop"]:
            raise Refusal("gives pictures of many shapes, unless they are cropped", argument="size")
    if settings["do_center_crop"]:
        size = read("crop_size", lambda value: _read_size(value, True))
    factor = 255 * read("rescale_factor", positive) if settings["do_rescale"] else 255
    mean, std = (0.0,), (1.0,)
    if settings["do_normalize"]:
        mean = read("image_mean", one_or_more(any_number))
        std = read("image_std", one_or_more(positive))
    return Pictures(
        size or required or (_USUAL_SIDE, _USUAL_SIDE),
        resize,
        RESAMPLING[read("resample", whole(0, len(RESAMPLING) - 1))] if resize else None,
        *(tuple(float(f"{one / factor:.9g}") for one in numbers) for numbers in (mean, std)),
    )


def _read_size(value: Any, is_square: bool) -> int | tuple[int, ...]:
    """The shorter side, or the height and width."""
    if isinstance(value, dict):
        value = {key: side for key, side in value.items() if side is not None}
    match value:
        case {"shortest_edge": side} if len(value) == 1:
            return whole(1)(side)
        case {"height": height, "width": width} | (height, width) if len(value) == 2:
            return whole(1)(height), whole(1)(width)
        case int():
            return (whole(1)(value),) * 2 if is_square else whole(1)(value)
    raise expected("a shortest_edge, or a height and a width", value)


def _by_name(size: tuple[int, ...]) -> Json:
    return dict(zip(("height", "width"), size, strict=True))
