"""The arrays that a model takes, and the checks that make them safe for compiled code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.errors import UserError
from runtime.executors.base import TARGET

if TYPE_CHECKING:
    from runtime.data.scaling import Scale

Array = NDArray[Any]
# A number, a length's name, or {"max": N, "size": expression}, as in meta.json.
Axis = int | str | Mapping[str, Any]

_REMEMBERED_SHAPES = 4096


class Batch(NamedTuple):
    """An executor's arguments. They may be shared with other batches, so change neither."""

    feeds: Mapping[str, Array]  # by input name, and the targets under TARGET
    sizes: Mapping[str, int]  # "batch", and every length
    target_scale: Scale | None = None  # that the targets have been through


@dataclass(frozen=True)
class Slot:
    """One input, or the target."""

    name: str
    is_integer: bool
    shape: tuple[Axis, ...]
    limit: int | None = None  # tokens and classes lie in range(limit)
    ignored: int | None = None  # the loss's ignore_index
    is_probability: bool = False

    @property
    def title(self) -> str:
        return "the target" if self.name == TARGET else f"input '{self.name}'"

    @property
    def bounds(self) -> tuple[int, int]:
        """The least integer allowed, and one past the greatest."""
        return (-(2**31), 2**31) if self.limit is None else (0, self.limit)

    @cached_property
    def _range(self) -> tuple[int, int] | None:
        if self.is_integer:
            return self.bounds[0], self.bounds[1] - 1
        return (0, 1) if self.is_probability else None

    def sized(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        """One sample's shape at these lengths."""
        return tuple(axis_size(axis, lengths) for axis in self.shape)

    def accept(self, value: Any) -> Array:
        """A caller's array in a dtype that an executor converts as this slot needs."""
        if type(value) is np.ndarray and value.dtype.kind == ("i" if self.is_integer else "f"):
            return value
        array = as_array(value, self.title, self.is_integer)
        if self.name == TARGET and not self.is_integer and array.dtype == np.uint8:
            # Only inputs are pixels. An executor would divide these by 255.
            return array.astype(np.float32)
        return array

    def check_range(self, array: Array, first_sample: int = 0) -> None:
        """Refuse what compiled code would read out of bounds with, or make no sense of."""
        if self._range is None:
            return
        low, high = self._range
        # On a small batch these take a fraction of the time of `min` and `max`.
        if low <= array.item(array.argmin()) and array.item(array.argmax()) <= high:
            return
        wrong = (array < low) | (array > high)
        if self.ignored is not None:
            wrong &= array != self.ignored
        if wrong.any():
            where = tuple(np.argwhere(wrong)[0])
            kind = "label" if self.name == TARGET else "token"
            wanted = "probabilities for bce, from " if self.is_probability else ""
            raise UserError(
                f"sample {first_sample + where[0]}: {kind} {array[where]} is out of range; "
                f"{self.title} takes {wanted}{low} to {high}"
            )


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Slot, ...]
    target: Slot | None  # None for a model that only predicts
    lengths: Mapping[str, tuple[int, int]]  # the least and the most
    output: tuple[Axis, ...]
    batch: int
    layers: tuple[str, ...]  # their kinds, in order
    activation: str | None = None  # "sigmoid" or "softmax", if the output is probabilities
    loss: str | None = None
    class_axis: int = -1  # of one sample's output
    huber_delta: float = 1.0
    _known_sizes: dict[Any, dict[str, int]] = field(default_factory=dict, compare=False, repr=False)

    @staticmethod
    def from_meta(meta: Mapping[str, Any]) -> Signature:
        inputs = tuple(
            Slot(one["name"], _is_integer(one["dtype"]), tuple(one["shape"]), one["index_limit"])
            for one in meta["inputs"]
        )
        lengths = {name: (span["min"], span["max"]) for name, span in meta["lengths"].items()}
        output = meta["outputs"][0]
        layers = tuple(one["layer"] for one in meta["layers"])
        model = (lengths, tuple(output["shape"]), meta["batch"], layers, output.get("activation"))
        if meta["training"] is None:
            return Signature(inputs, None, *model)
        loss, wanted = meta["training"]["loss"], meta["training"]["target"]
        target = Slot(
            TARGET,
            _is_integer(wanted["dtype"]),
            tuple(wanted["shape"]),
            wanted["classes"],
            loss.get("ignore_index"),
            loss["name"] == "bce",
        )
        return Signature(
            inputs, target, *model, loss["name"], loss.get("axis", -1), loss.get("delta", 1.0)
        )

    @property
    def longest(self) -> dict[str, int]:
        return {name: most for name, (_, most) in self.lengths.items()}

    @property
    def output_slot(self) -> Slot:
        """The output, as the real-valued target that it would be held against."""
        return Slot(TARGET, False, self.output)

    @property
    def class_count(self) -> int:
        """How many classes each target chooses from: two for `bce`, and none for a regression."""
        target = self.target
        return 0 if target is None else 2 if target.is_probability else target.limit or 0

    @property
    def vocabulary_room(self) -> int | None:
        """The most tokens that both the first input and the target can take."""
        limits = [one.limit for one in (self.inputs[0], self.target) if one and one.limit]
        return min(limits, default=None)

    def lengths_for(self, slots: Sequence[Slot], count: int) -> dict[str, int] | None:
        """The lengths at which the slots take `count` numbers. Only a lone one can be inferred."""
        choices: Iterable[dict[str, int]] = [self.longest]
        if len(self.lengths) == 1:
            ((name, (least, most)),) = self.lengths.items()
            choices = ({name: length} for length in range(least, min(most, count) + 1))
        return next((c for c in choices if sum(prod(s.sized(c)) for s in slots) == count), None)

    def require_target(self) -> Slot:
        if self.target is None:
            raise UserError("this model only predicts: its spec has no train section")
        return self.target

    def check(self, x: Any, y: Any = None) -> Batch:
        """Check arrays of one sample or more. `x` is an array, or a dict by input name."""
        feeds = self.feeds(x, y)
        sizes = self.sizes(feeds)
        for slot in self.slots(feeds):
            if slot.is_integer or slot.is_probability:
                slot.check_range(feeds[slot.name])
        return Batch(feeds, sizes)

    def slots(self, feeds: Mapping[str, Any]) -> tuple[Slot, ...]:
        return (*self.inputs, self.require_target()) if TARGET in feeds else self.inputs

    def feeds(self, x: Any, y: Any = None) -> dict[str, Array]:
        """NumPy views of a caller's arrays, by feed name, each of a dtype that its slot takes."""
        if len(self.inputs) == 1 and (type(x) is np.ndarray or not isinstance(x, Mapping)):
            feeds = {self.inputs[0].name: self.inputs[0].accept(x)}
        else:
            names = [slot.name for slot in self.inputs]
            if not isinstance(x, Mapping) or set(x) != set(names):
                given = f"a dict of {list(x)}" if isinstance(x, Mapping) else "one array"
                raise UserError(f"the model takes a dict of the inputs {names}, not {given}")
            feeds = {slot.name: slot.accept(x[slot.name]) for slot in self.inputs}
        if y is not None:
            target = self.require_target()
            y = target.accept(y)
            feeds[TARGET] = y[:, None] if y.ndim == 1 and target.shape == (1,) else y
        return feeds

    def sizes(self, feeds: Mapping[str, Array]) -> dict[str, int]:
        """Check the feeds' shapes, and return the sample count and lengths that they give."""
        shapes = tuple([array.shape for array in feeds.values()])
        sizes = self._known_sizes.get(shapes)
        if sizes is None:
            if len(self._known_sizes) >= _REMEMBERED_SHAPES:
                self._known_sizes.clear()
            sizes = self._known_sizes[shapes] = self._measure(feeds)
        return sizes

    def _measure(self, feeds: Mapping[str, Array]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for slot in self.slots(feeds):
            shape = feeds[slot.name].shape
            if len(shape) != len(slot.shape) + 1:
                raise self._misshapen(slot, shape, sizes)
            for axis, size in zip(slot.shape, shape[1:], strict=True):
                if isinstance(axis, str) and self.lengths[axis][0] <= size <= self.lengths[axis][1]:
                    sizes.setdefault(axis, size)
            bound = all(axis in sizes for axis in slot.shape if isinstance(axis, str))
            if not bound or slot.sized(sizes) != shape[1:]:
                raise self._misshapen(slot, shape, sizes)
            if sizes.setdefault("batch", shape[0]) != shape[0]:
                raise UserError(
                    f"{slot.title} has {shape[0]} samples, "
                    f"but {self.inputs[0].title} has {sizes['batch']}"
                )
        if sizes["batch"] == 0:
            raise UserError("there are no samples")
        return sizes

    def _misshapen(self, slot: Slot, shape: tuple[int, ...], sizes: Mapping[str, int]) -> UserError:
        wanted = [
            "{}..{}".format(*self.lengths[axis])
            if isinstance(axis, str) and axis not in sizes
            else str(axis_size(axis, sizes))
            for axis in slot.shape
        ]
        found = [str(size) for size in shape]
        message = (
            f"{slot.title} has shape [{', '.join(found)}], "
            f"but the model takes [{', '.join(['samples', *wanted])}]"
        )
        if found == wanted:
            message += "; add a leading axis for the samples"
        elif len(found) > 2 and found[-1:] + found[1:-1] == wanted:
            message += "; channels come first, so use np.moveaxis(array, -1, 1)"
        return UserError(message)


def _is_integer(dtype: str) -> bool:
    return dtype.startswith("i")


def axis_size(axis: Axis, lengths: Mapping[str, int]) -> int:
    if isinstance(axis, int):
        return axis
    return lengths[axis] if isinstance(axis, str) else _evaluate(axis["size"], lengths)


def _evaluate(expression: Mapping[str, Any], lengths: Mapping[str, int]) -> int:
    total: int = expression["constant"]
    for weight, term in expression["terms"]:
        if isinstance(term, str):
            total += weight * lengths[term]
        else:
            total += weight * (_evaluate(term["dividend"], lengths) // term["divisor"])
    return total


def as_array(value: Any, title: str, is_integer: bool = False) -> Array:
    """A NumPy view of a caller's numbers. `title` names them in an error."""
    # DLPack cannot describe every NumPy array, and NumPy's subclasses need no help.
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    try:
        array = np.from_dlpack(value) if is_foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = f" ({value.dtype})" if hasattr(value, "dtype") else ""
        raise UserError(f"{title}{kind} is not an array that NumPy can read: {error}") from error
    if array.dtype.kind not in ("iub" if is_integer else "fiub"):
        wanted = "integers" if is_integer else "real numbers"
        raise UserError(f"{title} takes {wanted}, not {array.dtype}")
    return array
