"""A text file, as windows for predicting each next character."""

from __future__ import annotations

import hashlib
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from numpy.lib.stride_tricks import sliding_window_view

from runtime.data.arrays import ArraySource
from runtime.data.dataset import Dataset
from runtime.data.holdout import has_passages_of, with_passages
from runtime.data.readers.text_files import open_text
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples
from runtime.data.signature import Array, Slot
from runtime.errors import UserError

_VALID_FRACTION = 0.1
_MARKING_CHARACTERS = 200


class Stretch(NamedTuple):
    """The characters of a text that a request is for."""

    start: int
    stop: int
    title: str  # empty if they are all of it
    digest: str  # of the whole text
    reading: Reading
    held_out: Literal["valid"] | None  # if the rest is to be validated on


def read(path: Path, request: Request) -> Samples:
    slot = _token_input(request)
    with open_text(path, request.options.encoding) as file:
        text = unicodedata.normalize("NFC", file.read())
    reading = replace(request.reading, vocabulary=_vocabulary(text, slot, request))
    if not text:
        raise UserError("the file is empty")
    tokens = reading.encode(text)
    for checked in (slot, *request.targets):
        checked.check_range(tokens[None])
    own = stretch(text, replace(request, reading=reading))
    identity = f"{own.digest}:{own.start}:{own.stop}"
    dataset = _windows(tokens[own.start : own.stop], slot, request, own.title, identity)
    return Samples(dataset, own.reading, own.held_out, own.title, True)


def stretch(text: str, request: Request) -> Stretch:
    """A training leaves out the end, and only that is scored later."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    reading, start, stop = request.reading, 0, len(text)
    trained_on, _, cut = reading.corpus.partition(":")
    if request.purpose == "train":
        stop = _end_of_training(text, digest, request)
        end = text[max(0, stop - _MARKING_CHARACTERS) : stop]
        reading = replace(reading, corpus=f"{digest}:{stop}", corpus_end=end)
        reading = with_passages(reading, text[:stop])
    elif request.purpose == "eval" and trained_on == digest and int(cut) < stop:
        start = int(cut)
    title = ""
    if stop - start < len(text):
        title = f"the {'last' if start else 'first'} {stop - start:,} characters"
    return Stretch(start, stop, title, digest, reading, "valid" if stop < len(text) else None)


def _end_of_training(text: str, digest: str, request: Request) -> int:
    """Where the held-out part starts: never within what has been trained on."""
    reading, fraction = request.reading, request.options.valid_fraction
    trained_on, _, cut = reading.corpus.partition(":")
    is_as_first_released = reading.is_of_first_release and trained_on == digest
    usual = 0.0 if request.has_valid and not is_as_first_released else _usual_share(request)
    stop = int(len(text) * (1 - (usual if fraction is None else fraction)))
    if trained_on == digest:
        trained = int(cut)
    else:
        found = text.find(reading.corpus_end)
        trained = found + len(reading.corpus_end) if found >= 0 else 0
    if trained_on != digest and has_passages_of(reading, text[max(stop, trained) :]):
        trained = len(text)
    if fraction and trained == len(text):
        raise UserError(
            "the model has been trained on the end of this text, so none can be held out to "
            "validate on; give another with --valid, or start afresh with --reinit '*'"
        )
    return max(stop, trained)


def _usual_share(request: Request) -> float:
    stated = request.signature.data.holdout
    return _VALID_FRACTION if stated is None else stated


def _token_input(request: Request) -> Slot:
    slot, target = request.lone_input("text"), request.lone_target("text")
    longest = request.signature.longest
    fits = slot.is_integer and len(slot.shape) == 1
    if target:
        fits &= target.is_integer and target.sized(longest) in ((), slot.sized(longest))
    if not fits:
        raise UserError(
            "text trains next-character prediction, which needs an input i32[T] and a class for "
            "each position or for the last; if this is a table, name it .csv or .tsv"
        )
    return slot


def _vocabulary(text: str, slot: Slot, request: Request) -> str:
    if request.reading.vocabulary:
        return request.reading.vocabulary
    vocabulary = "".join(sorted(set(text)))
    room = request.signature.vocabulary_room or len(vocabulary)
    if len(vocabulary) > room:
        raise UserError(
            f"the text has {len(vocabulary)} different characters, and the model has room for "
            f"{room}; build it with a vocabulary of {len(vocabulary)}, in its embedding and its "
            f"last layer (with --set vocabulary={len(vocabulary)}, if the spec has that constant)"
        )
    if request.purpose != "train" and len(vocabulary) < room:
        raise UserError("the model has no vocabulary yet; train it on a text first")
    return vocabulary


def _windows(tokens: Array, slot: Slot, request: Request, part: str, identity: str) -> Dataset:
    target, (axis,) = request.lone_target("text"), slot.shape
    inputs = tokens[:-1] if target else tokens
    (longest,) = slot.sized(request.signature.longest)
    shortest = request.signature.lengths[axis][0] if isinstance(axis, str) else longest
    if len(inputs) < shortest:
        advice = "; use a longer text, or another --valid-fraction (0 for none)" if part else ""
        raise UserError(
            f"{part or f'its {len(tokens)} characters'} are too few for a window of "
            f"{shortest + bool(target)}{advice}"
        )
    length = min(longest, len(inputs))
    feeds = {slot.name: sliding_window_view(inputs, length)}
    stride = length
    if target and target.shape:
        feeds[target.name] = sliding_window_view(tokens[1:], length)
    elif target:
        feeds[target.name], stride = tokens[length:], 1
    # A target's length is the window's, even where it has a name of its own.
    source = ArraySource(feeds, dict.fromkeys(request.signature.lengths, length), identity.encode())

    count = len(source)
    if request.purpose == "train":
        # Each epoch shifts the windows, so that every character is seen with every context length.
        starts = range(0, max(1, count - stride + 1), stride)
        return Dataset(source, starts, jitter=min(stride, count - starts[-1]))
    # A prediction's last window ends with the text, and so says what would come next.
    return Dataset(source, range(0 if target else (count - 1) % stride, count, stride))
