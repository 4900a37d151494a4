"""The settings of a `train` section."""

from dataclasses import dataclass
from typing import Annotated, Literal

from compiler.layers.adapter import Lora
from compiler.layers.arguments import (
    Configured,
    Count,
    Flag,
    Patterns,
    Value,
    below_one,
    expected,
    positive,
    whole,
)
from compiler.training.optimizers import Optimizer
from compiler.training.schedules import Schedule
from runtime.executors.words import BITS, Storage
from runtime.scores import KINDS, is_score

PRECISIONS = ("f32", "bf16")
NO_BUDGET = "none"
_INT64_MAX = 2**63 - 1


def _read_budget(value: Value) -> int | None:
    return None if value == NO_BUDGET else whole(1, _INT64_MAX)(value)


def _read_precision(value: Value) -> Value:
    if value not in PRECISIONS:
        raise expected(" or ".join(PRECISIONS), value)
    return value


def _read_storage(value: Value) -> Value:
    if value not in tuple(BITS):
        raise expected("f32, bf16, int8 or int4", value)
    return value


def _read_order(value: Value) -> Value:
    if value not in ("chw", "hwc"):
        raise expected("chw or hwc", value)
    return value


def _read_depth(value: Value) -> Value:
    if value not in ("f32", "int16"):
        raise expected("f32 or int16", value)
    return value


def _read_score(value: Value) -> Value:
    if not (isinstance(value, str) and is_score(value)):
        raise expected(f"one of {', '.join(KINDS)}", value)
    return value


@dataclass(frozen=True, kw_only=True)
class Settings(Configured):
    """Those that also apply to a model that only predicts."""

    name = "train"
    batch: Count = 32
    memory: Annotated[int | None, _read_budget] = None  # in bytes
    flash: Annotated[int | None, _read_budget] = None  # in bytes, for target c
    precision: Annotated[Literal["f32", "bf16"], _read_precision] = "f32"
    frozen: Annotated[Storage | None, _read_storage] = None  # or else whatever loses nothing
    pixels: Annotated[Literal["chw", "hwc"] | None, _read_order] = None  # C takes images as bytes
    sounds: Annotated[Literal["f32", "int16"], _read_depth] = "f32"  # as C takes them
    seed: Annotated[int, whole(0, _INT64_MAX)] = 0
    adapter: Lora | None = None
    predict_only: Flag = False  # sets aside the loss, and whatever else only training needs


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """The loss is part of the network, and the groups are with its parameters."""

    optimizer: Optimizer
    schedule: Schedule | None = None
    clip_norm: Annotated[float | None, positive] = None
    accumulate: Count = 1
    update: Patterns = ("*",)  # with an adapter, none unless the spec lists some
    ema: Annotated[float | None, below_one] = None
    epochs: Count = 1
    monitor: Annotated[str | None, _read_score] = None
    patience: Annotated[int | None, whole(1)] = None
