"""Batches that a Python caller has made: one for `step`, or any iterable of them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, islice
from math import prod
from typing import Any

import numpy as np

from runtime.data import Batch, Given, Options, Reading, Signature
from runtime.data.conversion import Conversion
from runtime.data.given import as_arrays, targets_for
from runtime.data.given_frames import is_frame
from runtime.data.given_texts import are_texts
from runtime.data.request import Request
from runtime.data.slots import as_array
from runtime.errors import UserError
from runtime.familiar import Familiar

# How far an iterable is read ahead, for the classes and scales of a first training.
_SAMPLES_AHEAD, _NUMBERS_AHEAD = 10_000, 1 << 24


def checked_batch(x: Any, y: Any, request: Request, familiar: Familiar) -> tuple[Batch, Reading]:
    """As compiled code takes it, but of any size. The reading has the names that it adds."""
    signature, reading = request.signature, request.reading
    if (batch := familiar.batch(x, y)) is None:
        *arrays, reading = as_arrays(x, targets_for(x, signature) if y is None else y, request)
        batch = signature.check(*arrays)
        if reading is request.reading:
            familiar.learn(x, y, batch)
    if reading.units or reading.scales:
        batch = Conversion.of(batch.feeds, signature, reading).batch(batch)
    if signature.probability_inputs:
        signature.check_probabilities(batch.samples)
    return batch, reading


def too_large(samples: int, signature: Signature, remedy: str) -> UserError:
    return UserError(
        f"{samples} samples are more than this model's batch of {signature.batch}: "
        f"{remedy}, or build with --set batch={samples}"
    )


class Batches:
    """An iterable of them. Each pass goes over it anew, and takes no batch before it is needed."""

    def __init__(self, source: Iterable[Any], label: str | None, signature: Signature) -> None:
        """`label` names the targets' columns, if the batches are data frames."""
        self._source, self._label, self._signature = source, label, signature
        self.is_one_pass = isinstance(source, Iterator)
        self._begun: Iterator[Any] | None = None

    @staticmethod
    def of(x: Any, y: Any, signature: Signature) -> Batches | None:
        """None if `x` is the samples themselves."""
        if not isinstance(x, Iterable) or not isinstance(y, str | None) or _is_whole(x):
            return None
        if isinstance(x, Sequence) and not (x and _is_batch(x[0], signature)):
            return None
        signature.require_loss()
        return Batches(x, y, signature)

    @property
    def count(self) -> int | None:
        try:
            return len(self._source)  # type: ignore[arg-type]
        except TypeError:  # which a DataLoader with a `__len__` may raise too
            return None

    def read_ahead(self, most: int | None, is_training: bool = False) -> Given:
        """The first batches as one. The next pass starts with them all the same."""
        signature, rest = self._signature, iter(self._source)
        numbers = sum(prod(slot.sized(signature.longest)) for slot in signature.slots.values())
        wanted, first = min(_SAMPLES_AHEAD, _NUMBERS_AHEAD // numbers), []
        for number, batch in enumerate(islice(rest, most), 1):
            with _naming(f"batch {number}"):
                # An iterable may fill the same arrays for each batch.
                first.append(deepcopy(self._parted(batch)))
            wanted -= (samples := _length(first[-1].x))
            if is_training:
                self._refuse_large(number, samples)
            if wanted <= 0:
                break
        if not first:
            raise UserError("there are no batches")
        self._begun = chain(first, rest)
        with _naming(f"the first {len(first)} batches"):
            x, y = map(_joined, zip(*first, strict=True))
            return Given.for_loss(x, y, signature)

    def for_training(self, reading: Reading) -> Iterator[Batch]:
        for number, batch in self._checked(reading, "batch"):
            self._refuse_large(number, batch.sizes["batch"])
            yield batch

    def for_scoring(self, reading: Reading, title: str = "batch") -> Iterator[Batch]:
        """A large batch is cut."""
        most = self._signature.batch
        for _, batch in self._checked(reading, title):
            starts = range(0, batch.sizes["batch"], most)
            yield from (batch.part(slice(at, at + most)) if starts[1:] else batch for at in starts)

    def _refuse_large(self, number: int, samples: int) -> None:
        if samples > self._signature.batch:
            with _naming(f"batch {number}"):
                raise too_large(samples, self._signature, "make the batches smaller")

    def _checked(self, reading: Reading, title: str) -> Iterator[tuple[int, Batch]]:
        request, number = Request(self._signature, reading, Options(), "eval"), 0
        batches, self._begun = self._begun or self._source, None
        familiar = Familiar(request)
        for number, given in enumerate(batches, 1):
            try:
                batch, _ = checked_batch(*self._parted(given), request, familiar)
            except UserError as mistake:
                raise UserError(f"{title} {number}: {mistake}") from None
            yield number, batch
        if not number:
            raise UserError("there are no batches, or none are left for another pass")

    def _parted(self, batch: Any) -> Given:
        if type(batch) is Given:
            return batch
        signature = self._signature
        inputs, targets = (
            [slot.name for slot in one] for one in (signature.inputs, signature.targets)
        )
        if isinstance(batch, Mapping) and targets and batch.keys() >= {*inputs, *targets}:
            x = {name: one for name, one in batch.items() if name not in targets}
            return Given(x, {name: batch[name] for name in targets})
        if not (isinstance(batch, tuple | list) and batch and _is_group(batch[0], signature)):
            return Given(batch, self._label)
        if len(batch) == len(inputs) + len(targets) and not isinstance(batch[0], Mapping):
            parts = batch[: len(inputs)], batch[len(inputs) :]
            return Given(*map(_by_name, (inputs, targets), parts))
        if len(batch) > 2:
            raise UserError(
                f"a batch is (x, y), or a part for each input and target, not {len(batch)}"
            )
        # A model with no target passes over labels, as it does in files.
        return Given(batch[0], batch[1] if batch[1:] and targets else self._label)


def are_two_batches(two: Sequence[Any], signature: Signature) -> bool:
    """And so no pair (x, y)."""
    if type(two[0]) is not type(two[1]) or (signature.targets and hasattr(two[0], "shape")):
        return False
    firsts = (one[0] if isinstance(one, tuple | list) and one else one for one in two)
    return all(_holds_samples(one, signature) for one in firsts)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as mistake:
        raise UserError(f"{place}: {mistake}") from None


def _by_name(names: Sequence[str], parts: Sequence[Any]) -> Any:
    return dict(zip(names, parts, strict=True)) if names[1:] else next(iter(parts), None)


def _is_whole(given: Any) -> bool:
    """Whether it is iterable without being a collection of batches or of parts."""
    is_array = any(hasattr(given, name) for name in ("shape", "__array__", "__dlpack__"))
    return is_array or isinstance(given, str | bytes | Mapping) or is_frame(given)


def _is_batch(item: Any, signature: Signature) -> bool:
    """Of a list's first item, which may be a sample instead."""
    if isinstance(item, tuple | list) and item and _is_group(item[0], signature):
        return True
    return not isinstance(item, tuple | list) and _holds_samples(item, signature)


def _is_group(part: Any, signature: Signature) -> bool:
    """Whether it is the first part of a batch, and not of a sample or a list of texts."""
    needs_y = bool(signature.targets) and not (signature.language or signature.partner)
    return _holds_samples(part, signature) or (needs_y and _is_whole(part) and not are_texts(part))


def _holds_samples(given: Any, signature: Signature) -> bool:
    first = signature.inputs[0]
    if isinstance(given, Mapping):
        given = given.get(first.name, given.get("input_ids"))
    if is_frame(given) or (not isinstance(given, str) and are_texts(given)):
        return True
    return _depth(given) == len(first.shape) + 1


def _depth(given: Any) -> int:
    if isinstance(given, tuple | list):
        return 1 + (_depth(given[0]) if given else 0)
    return len(getattr(given, "shape", ()))


def _length(x: Any) -> int:
    first = next(iter(x.values()), ()) if isinstance(x, Mapping) else x
    return max(len(first), 1) if _depth(first) else 1


def _joined(parts: Sequence[Any]) -> Any:
    """One of the same place in each batch."""
    first = parts[0]
    if first is None or isinstance(first, str):
        return first
    if isinstance(first, Mapping):
        if any(not isinstance(one, Mapping) or one.keys() != first.keys() for one in parts):
            raise UserError(f"not all have the keys {list(first)}")
        return {name: _joined([one[name] for one in parts]) for name in first}
    if not all(map(_depth, parts)):
        raise UserError("a batch has an axis that counts its samples, and these are single values")
    if isinstance(first, tuple | list):
        return [sample for one in parts for sample in one]
    if not parts[1:]:
        return first
    if hasattr(first, "to_numpy"):  # frames and columns keep their names, by their own library
        libraries = (sys.modules[one.__module__.partition(".")[0]] for one in type(first).__mro__)
        if concat := next((one.concat for one in libraries if hasattr(one, "concat")), None):
            return concat(parts)
    arrays = [np.asarray(one) if are_texts(one) else as_array(one, "a batch") for one in parts]
    if len({one.shape[1:] for one in arrays}) == 1:
        return np.concatenate(arrays)
    return [sample for one in arrays for sample in one]
