"""From lists of samples to feeds, and the checks of each sample's shape."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.data.ragged import Feed, Ragged, shaped, varying_axes
from runtime.data.slots import Array, Slot, as_array, axis_size
from runtime.errors import SampleError, UserError

if TYPE_CHECKING:
    from runtime.data.signature import Signature


def is_list(value: Any) -> bool:
    """Whether it holds its samples as objects, as a column of a data frame may too."""
    if isinstance(value, list | tuple):
        return True
    return getattr(getattr(value, "dtype", None), "kind", None) == "O" and value.ndim == 1


def from_list(slot: Slot, samples: Any, signature: Signature) -> Feed:
    """A rectangle wherever the samples make one."""
    samples = list(samples)
    if not samples:
        return np.zeros((0, *slot.sized(signature.longest)), np.int32)
    with suppress(UserError):
        return slot.accept(samples)
    arrays = [_sample(slot, index, one, signature) for index, one in enumerate(samples)]
    shapes = np.array([array.shape for array in arrays], np.int32)
    if not (unlike := np.flatnonzero((shapes != shapes[0]).any(axis=1))).size:
        return slot.accept(np.stack(arrays))
    require_own_lengths(slot, int(unlike[0]), signature)
    values = np.concatenate([array.reshape(-1) for array in arrays if array.size])
    return Ragged(slot.accept(values), slot.shape, shapes)


def takes_own_lengths(slot: Slot, signature: Signature) -> bool:
    """Whether the samples of one batch may differ in length."""
    own = {
        name: np.ones(1, np.int32) if name in signature.per_sample else 1
        for name in signature.lengths
    }
    return isinstance(shaped(np.zeros(0), slot.shape, {**own, "batch": 1}), Ragged)


def require_own_lengths(slot: Slot, sample: int, signature: Signature) -> None:
    """`sample` is the first whose length is not that of those before it."""
    if takes_own_lengths(slot, signature):
        return
    reason = (
        "which takes an input or target with no other varying axis"
        if any(len(varying_axes(one.shape)) > 1 for one in signature.slots.values())
        else "and this artifact was built for batches of one length\nhelp: build it again, "
        "which keeps what it has learned: tvmnet build ARTIFACT -o ARTIFACT"
    )
    raise SampleError(sample, f"{slot.title} has another length than before it, {reason}")


def measured(
    feeds: Mapping[str, Feed], signature: Signature
) -> tuple[dict[str, Feed], dict[str, Any]]:
    """Check the shapes of feeds of which some are ragged, and give the sizes that they make.

    A rectangle becomes ragged too if its length is tied to one that is.
    """
    first = signature.inputs[0]
    for name, feed in feeds.items():
        slot = signature.slots[name]
        if not isinstance(feed, Ragged) and feed.ndim != len(slot.shape) + 1:
            raise misshapen(slot, feed.shape, {}, signature)
    sizes: dict[str, Any] = {"batch": len(feeds[first.name])}
    sources: dict[str, Slot] = {}  # of each length
    # An executor takes a length as an array if any feed has it so.
    for name, feed in sorted(feeds.items(), key=lambda one: not isinstance(one[1], Ragged)):
        slot = signature.slots[name]
        if len(feed) != sizes["batch"]:
            count = f"{first.title} has {sizes['batch']}"
            raise UserError(f"{slot.title} has {len(feed)} samples, but {count}")
        for index, axis in enumerate(slot.shape):
            if isinstance(axis, str) and axis not in sizes:
                sizes[axis], sources[axis] = _size(feed, index), slot
                _check_limits(slot, sizes[axis], *signature.lengths[axis])
    sizes = {name: least for name, (least, _) in signature.lengths.items()} | sizes
    alike = {}
    for name, feed in feeds.items():
        slot = signature.slots[name]
        _check_ties(slot, feed, sizes, sources, signature)
        alike[name] = feed if isinstance(feed, Ragged) else shaped(feed, slot.shape, sizes)
    return alike, sizes


def _axis_titles(slot: Slot, sizes: Mapping[str, int], signature: Signature) -> list[str]:
    """The size of each axis, or its range where it has a length that `sizes` leaves open."""
    shortest = {name: least for name, (least, _) in signature.lengths.items()}
    ends = (slot.sized({**lengths, **sizes}) for lengths in (shortest, signature.longest))
    return [str(low) if low == high else f"{low}..{high}" for low, high in zip(*ends, strict=True)]


def misshapen(
    slot: Slot, shape: tuple[int, ...], sizes: Mapping[str, int], signature: Signature
) -> UserError:
    wanted, found = _axis_titles(slot, sizes, signature), [str(size) for size in shape]
    message = (
        f"{slot.title} has shape [{', '.join(found)}], "
        f"but the model takes [{', '.join(['samples', *wanted])}]"
    )
    if found == wanted:
        message += "; add a leading axis for the samples"
    elif len(found) > 2 and found[-1:] + found[1:-1] == wanted:
        message += "; channels come first, so use np.moveaxis(array, -1, 1)"
    return UserError(message)


def _sample(slot: Slot, index: int, given: Any, signature: Signature) -> Array:
    is_empty = isinstance(given, list | tuple) and not given
    if is_empty or getattr(given, "shape", None) == (0,):
        raise SampleError(index, f"{slot.title} is empty")
    try:
        array = as_array(given, slot.title, slot.is_integer)
    except UserError as error:
        raise SampleError(index, str(error)) from error
    pairs = zip(slot.shape, array.shape, strict=False)
    is_fitting = all(size == axis or (size and not isinstance(axis, int)) for axis, size in pairs)
    if array.ndim != len(slot.shape) or not is_fitting:
        wanted = ", ".join(_axis_titles(slot, {}, signature))
        problem = f"{slot.title} has shape {list(array.shape)}, but the model takes [{wanted}]"
        raise SampleError(index, problem)
    return array


def _size(feed: Feed, axis: int) -> Any:
    return feed.shapes[:, axis] if isinstance(feed, Ragged) else feed.shape[axis + 1]


def _check_limits(slot: Slot, lengths: Array | int, least: int, most: int) -> None:
    for sample in np.flatnonzero((lengths < least) | (lengths > most))[:1]:
        length = np.ravel(lengths)[sample]
        raise SampleError(
            sample,
            f"{slot.title} is too {'short' if length < least else 'long'}: its length is "
            f"{length}, and the model takes {least} to {most}",
        )


def _check_ties(
    slot: Slot,
    feed: Feed,
    sizes: Mapping[str, Any],
    sources: Mapping[str, Slot],
    signature: Signature,
) -> None:
    for index, axis in enumerate(slot.shape):
        found, wanted = np.broadcast_arrays(np.ravel(_size(feed, index)), axis_size(axis, sizes))
        for sample in np.flatnonzero(found != wanted)[:1]:
            if isinstance(axis, int) and not isinstance(feed, Ragged):
                raise misshapen(slot, feed.shape, {}, signature)
            other = f"{sources[axis].title} has" if isinstance(axis, str) else "its input makes it"
            problem = f"{slot.title} has length {found[sample]}, but {other} {wanted[sample]}"
            raise SampleError(sample, problem)
