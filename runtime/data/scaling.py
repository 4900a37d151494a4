"""Bringing numbers that would train poorly to a mean of 0 and a deviation of 1, and back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from runtime.data.signature import FORMULA, Array, Signature, Slot

# Initial weights and learning rates are meant for numbers of about 1.
_LARGE = 10.0  # a column's root mean square
_NARROW = 0.01  # from a column's least to its greatest
_NARROW_PIXELS = 0.25  # of a 16-bit image, whose camera may have used only the low bits

_REARRANGING = (
    *("flatten", "reshape", "transpose", "dropout", "upsample", "last", "concat"),
    *("detach", "param"),
)
_NEVER_NEGATIVE = (  # or hardly
    *("relu", "leaky_relu", "gelu", "silu", "hardswish"),
    *("softplus", "exp", "abs", "sqrt", "rsqrt"),
)
_OF_FIXED_RANGE = (
    *("normalize", "sigmoid", "tanh", "relu6", "softmax", "log_softmax"),
    *("sin", "cos", "erf", "clamp", "minimum", "maximum", "where"),
)


@dataclass(frozen=True)
class Scale:
    """The model sees (value - mean) / std. Each has one number, or one for each entry of `axis`."""

    axis: int  # of a sample
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def fits(self, slot: Slot) -> bool:
        return len(self.mean) == 1 or slot.shape[self.axis : self.axis + 1] == (len(self.mean),)

    def apply(self, samples: Array) -> Array:
        """In float64, so that a timestamp loses nothing before its mean is taken off."""
        mean, std = self.along(samples.ndim - 1)
        scaled: Array = ((samples - mean) / std).astype(np.float32)
        return scaled

    def undo(self, samples: Array) -> Array:
        mean, std = self.along(samples.ndim - 1)
        restored: Array = samples * std + mean
        return restored

    def along(self, rank: int) -> Array:
        """The mean and the deviation, each shaped to broadcast over samples of this rank."""
        later_axes = [1] * (rank - 1 - self.axis)
        return self._numbers.reshape(2, -1, *later_axes)

    def in_float32(self, rank: int) -> Array:
        """The mean's nearest float32, what that leaves of the mean, and the deviation."""
        mean, std = self.along(rank)
        nearest = mean.astype(np.float32)
        return np.array([nearest, mean - nearest, std], np.float32)

    @cached_property
    def _numbers(self) -> Array:
        return np.array([self.mean, self.std])


def is_scalable(slot: Slot, signature: Signature) -> bool:
    """Tokens, classes and probabilities have no scale, and a spec may see to it itself."""
    if slot.is_integer or slot.is_probability or is_in_formula(slot, signature):
        return False
    if slot.is_target:
        return _last_layer(slot, signature) not in _OF_FIXED_RANGE
    layers = [name for name in signature.layers if name not in _REARRANGING]
    return "normalize" not in layers[:-1] and layers[:1] not in (["batch_norm"], ["normalize"])


def is_in_formula(slot: Slot, signature: Signature) -> bool:
    """Whether the spec computes with these very values, or computes what is to match them."""
    return slot.is_raw or (slot.is_target and _last_layer(slot, signature) == FORMULA)


def trains_poorly(slot: Slot, signature: Signature, samples: Array, are_pixels: bool) -> bool:
    columns = _by_column(samples, _axis(slot, signature))
    spans = np.ptp(columns, axis=0)
    is_narrow = (spans > 0) & (spans < (_NARROW_PIXELS if are_pixels else _NARROW))
    return bool(is_narrow.any() or np.square(columns).mean(axis=0).max() > _LARGE**2)


def measure(slot: Slot, signature: Signature, some: Array, blocks: Iterable[Array]) -> Scale:
    """The scale of the samples in `blocks`, of which `some` are typical."""
    axis = _axis(slot, signature)
    if _are_flat_pixels(_by_column(some, axis)):
        axis = None
    # Sums of distances from one of the values keep their digits, and are 0 for a constant column.
    origin = _by_column(some, axis)[0]
    count, total, squares = 0, np.zeros_like(origin), np.zeros_like(origin)
    for block in blocks:
        distances = _by_column(block, axis) - origin
        count += len(distances)
        total += np.einsum("ij->j", distances)
        squares += np.einsum("ij,ij->j", distances, distances)
    mean = origin + total / count
    std = np.sqrt(np.maximum(squares / count - np.square(total / count), 0))
    if slot.is_target and _last_layer(slot, signature) in _NEVER_NEGATIVE:
        mean, std = np.zeros_like(mean), np.hypot(mean, std)
    std = np.where(std > np.finfo(np.float32).tiny, std, np.maximum(np.abs(mean), 1))
    return Scale(axis or 0, tuple(mean.tolist()), tuple(std.tolist()))


def _ending(target: Slot, signature: Signature) -> Sequence[str]:
    """The layers that make a target's prediction, from the last one back."""
    held = {term.output for term in signature.terms if term.target == target.name}
    endings = (one.ending for one in signature.outputs if one.name in held)
    return next(endings, ()) or signature.layers[::-1]


def _last_layer(target: Slot, signature: Signature) -> str:
    return next((name for name in _ending(target, signature) if name not in _REARRANGING), "")


def _axis(slot: Slot, signature: Signature) -> int | None:
    """The axis of columns or channels. Along the others, layers share their weights."""
    if not slot.shape:
        return None
    ends = _ending(slot, signature) if slot.is_target else signature.layers
    outer = [*takewhile(lambda name: name not in ("dense", "gru", "lstm", "transpose"), ends)]
    if "log_mel" in outer and not slot.is_target:
        return None
    has_channels = len(slot.shape) > 2 or "conv1d" in outer
    axis = 0 if has_channels else len(slot.shape) - 1
    return axis if isinstance(slot.shape[axis], int) else None


def _by_column(samples: Array, axis: int | None) -> Array:
    values = samples.astype(np.float64, copy=False)
    if axis is None:
        return values.reshape(-1, 1)
    return np.moveaxis(values, axis + 1, -1).reshape(-1, values.shape[axis + 1])


def _are_flat_pixels(columns: Array) -> bool:
    """On a scale of its own, a corner that is nearly always black would outweigh the picture."""
    are_bytes = columns.min() >= 0 and columns.max() <= 255
    return bool(columns.shape[1] >= 64 and are_bytes and np.median(columns.max(axis=0)) > 127)
