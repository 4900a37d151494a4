"""Arguments of a form that has been checked before. Checking takes as long as a tiny step does."""

from __future__ import annotations

from typing import Any

import numpy as np

from runtime.data import Batch
from runtime.data.request import Request
from runtime.data.slots import Array, Slot

_MOST_FORMS = 256


class Familiar:
    """A form is the arrays' names, shapes and dtypes. Only their values need another look."""

    def __init__(self, request: Request) -> None:
        self._signature, self._has_names = request.signature, bool(request.reading.classes)
        # For each: the feeds in the arrays' order, their sizes, and those that have a range.
        self._known: dict[tuple[Any, ...], tuple[list[str], Any, list[Slot]]] = {}

    def batch(self, x: Any, y: Any) -> Batch | None:
        """What `Signature.check` would give, if the form is known."""
        arrays: list[Array] = []
        if not (known := self._known.get((_form(x, arrays), _form(y, arrays)))):
            return None
        names, sizes, bounded = known
        feeds = dict(zip(names, arrays))  # noqa: B905, since the keyword is slow
        for slot in bounded:
            slot.check_range(feeds[slot.name])
        return Batch(feeds, sizes)

    def learn(self, x: Any, y: Any, checked: Batch) -> None:
        """If the arrays went into the batch as they are, whatever their values."""
        signature, arrays = self._signature, list[Array]()
        form = _form(x, arrays), _form(y, arrays)
        # Values tell whether tokens are padded, and whether numbers are the names of classes.
        if signature.tokenizer or (self._has_names and y is not None) or False in form:
            return
        names = {id(feed): name for name, feed in checked.feeds.items()}
        if len(arrays) == len(checked.feeds) == len(names) and names.keys() == set(map(id, arrays)):
            if len(self._known) >= _MOST_FORMS:
                self._known.clear()
            slots = [signature.slots[name] for name in checked.feeds]
            bounded = [slot for slot in slots if slot.is_bounded]
            self._known[form] = [names[id(array)] for array in arrays], checked.sizes, bounded


def _form(given: Any, arrays: list[Array]) -> Any:
    """It adds the arrays to the list. Whatever is not arrays has the form False."""
    if type(given) is np.ndarray:
        arrays.append(given)
        return given.shape, given.dtype
    if type(given) is not dict:
        return None if given is None else False
    form: tuple[Any, ...] = ()
    for name, array in given.items():
        if type(array) is not np.ndarray:
            return False
        arrays.append(array)
        form += name, array.shape, array.dtype
    return form
