"""One array that a model is fed: its type, its shape and the values that it may hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import SampleError, UserError
from runtime.executors.base import TARGET

Array = NDArray[Any]
# A number, a length's name, or {"max": N, "size": expression}, as in meta.json.
Axis = int | str | Mapping[str, Any]

# In words, where NumPy's name for a dtype is a code such as <U5.
_KINDS = {"U": "text", "T": "text", "S": "bytes", "V": "records", "M": "dates", "m": "durations"}


@dataclass(frozen=True)
class Slot:
    """An input or a target."""

    name: str
    is_integer: bool
    shape: tuple[Axis, ...]
    limit: int | None = None  # tokens and classes lie in range(limit)
    ignored: int | None = None  # the loss's ignore_index
    is_probability: bool = False
    is_target: bool = False
    is_raw: bool = False  # the spec reads its very values, so a scale would change the model
    twin: str | None = None  # an earlier input that goes through the same weights
    column_limits: tuple[tuple[range, int], ...] = ()  # along the last axis, in place of `limit`
    is_rescaled: bool = False  # the spec gives it, or its prediction, a scale of the user's choice
    is_for_loss: bool = field(default=False, compare=False)  # an input that no output depends on

    @staticmethod
    def from_meta(described: Mapping[str, Any], is_target: bool = False) -> Slot:
        return Slot(
            described["name"],
            described["dtype"].startswith("i"),
            tuple(described["shape"]),
            described["index_limit"],
            described.get("ignore_index"),
            described.get("is_probability", False),
            is_target,
            described.get("is_raw", is_target),
            described.get("twin"),
            tuple((range(*run), limit) for *run, limit in described.get("column_limits", ())),
            described.get("is_rescaled", False),
            described.get("is_for_loss", False),
        )

    @property
    def title(self) -> str:
        if self.name == TARGET:
            return "the target"
        return f"{'target' if self.is_target else 'input'} '{self.name}'"

    @property
    def class_count(self) -> int:
        """How many classes a target chooses from: two for `bce`, and none for plain numbers."""
        return 2 if self.is_probability else self.limit or 0

    @property
    def is_uncounted(self) -> bool:
        """Whether it is whole numbers, of which the spec does not say how many there are."""
        return self.is_integer and not (self.limit or self.column_limits)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least integer allowed, and one past the greatest."""
        return (-(2**31), 2**31) if self.limit is None else (0, self.limit)

    @cached_property
    def allowed(self) -> tuple[int, int]:
        """The least and the greatest value of an integer, or of a probability."""
        return (self.bounds[0], self.bounds[1] - 1) if self.is_integer else (0, 1)

    @cached_property
    def greatest(self) -> Array:
        """The greatest value allowed, for each column if they differ."""
        if not self.column_limits:
            return np.array(self.allowed[1])
        greatest = np.full(axis_size(self.shape[-1], {}), 2**31 - 1)
        for columns, limit in sorted(self.column_limits, key=lambda one: -one[1]):
            greatest[columns] = limit - 1
        return greatest

    @property
    def is_bounded(self) -> bool:
        """As a caller gives it. An input of probabilities may come as pixels, yet to divide."""
        return self.is_integer or (self.is_probability and self.is_target)

    @property
    def is_sequence_of_tokens(self) -> bool:
        return self.is_integer and len(self.shape) == 1 and isinstance(self.shape[0], str)

    def sized(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        """One sample's shape at these lengths."""
        return tuple(axis_size(axis, lengths) for axis in self.shape)

    @cached_property
    def plain_kind(self) -> str:
        """That of the dtypes whose arrays `accept` would leave as they are, if there is one."""
        return "" if self.is_target and self.shape == (1,) else "i" if self.is_integer else "f"

    def accept(self, value: Any) -> Array:
        """A caller's array in a dtype that an executor converts as this slot needs."""
        array: Array = value
        if type(value) is not np.ndarray or value.dtype.kind != ("i" if self.is_integer else "f"):
            array = as_array(value, self.title, self.is_integer)
            if self.is_target and not self.is_integer and array.dtype == np.uint8:
                # Only inputs are pixels. An executor would divide these by 255.
                array = array.astype(np.float32)
        is_column = self.is_target and array.ndim == 1 and self.shape == (1,)
        return array[:, None] if is_column else array

    def check_range(self, array: Array) -> None:
        """Refuse integers that compiled code would read out of bounds with, or false chances."""
        low, high = self.allowed
        # On a small batch these take a fraction of the time of `min` and `max`.
        if low <= array.item(array.argmin()) and array.item(array.argmax()) <= high:
            return
        wrong = (array < low) | (array > self.greatest)
        if self.ignored is not None:
            wrong &= array != self.ignored
        if wrong.any():
            where = tuple(np.argwhere(wrong)[0])
            high = np.broadcast_to(self.greatest, array.shape)[where]
            column = f" in column {where[-1]}" if self.column_limits else ""
            kind = "label" if self.is_target else "token" if self.is_integer else "value"
            use = " for bce" if self.name == TARGET else ""
            wanted = f"probabilities{use}, from " if self.is_probability else ""
            message = (
                f"{kind} {array[where]} is out of range; "
                f"{self.title} takes {wanted}{low} to {high}{column}"
            )
            if self.is_probability and not self.is_target:
                message += (
                    ", since the loss reads it as its target\nhelp: divide the data, or divide "
                    "the input in the spec and give the loss that result"
                )
            raise SampleError(where[0], message)


def by_name(slots: Sequence[Slot], given: Any) -> Mapping[str, Any]:
    """What a caller gave for the inputs, or for the targets. A lone one needs no dict."""
    names, is_dict = (
        [slot.name for slot in slots],
        type(given) is dict or isinstance(given, Mapping),
    )
    if is_dict and given.keys() == set(names):
        return dict(given)
    if len(names) == 1 and not is_dict:
        return {names[0]: given}
    if not names:
        raise UserError("this model has no targets: its loss needs only the inputs, so give None")
    found = f"a dict of {list(given)}" if is_dict else "one array"
    if names == [TARGET]:
        raise UserError(f"the model's target has no name: give it as an array, not {found}")
    kind = "targets" if slots[0].is_target else "inputs"
    raise UserError(f"the model takes a dict of the {kind} {names}, not {found}")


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
        found = _KINDS.get(array.dtype.kind, array.dtype.name)
        raise UserError(f"{title} takes {wanted}, not {found}")
    return array
