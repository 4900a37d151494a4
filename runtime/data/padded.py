"""Token ids as Transformers' tokenizers give them: padded, and with a mask that says where."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.data.lengths import require_own_lengths
from runtime.data.ragged import Feed, Ragged, flat
from runtime.data.signature import Signature
from runtime.data.slots import Array, Slot, by_name
from runtime.data.tokens import TYPE_IDS
from runtime.errors import SampleError, UserError

_MASK = "attention_mask"
_IDS = "input_ids"


def unpadded(x: Any, y: Any, signature: Signature) -> tuple[Any, Any]:
    """For a model that has a tokenizer, and would read padding as a part of the text."""
    first = signature.inputs[0]
    if not first.is_sequence_of_tokens or _MASK in signature.slots:
        return x, y
    if signature.partner and y is not None:
        if isinstance(y, Mapping) and _IDS in y:
            y = {signature.partner: y}
        y, slot = dict(by_name(signature.targets, y)), signature.slots[signature.partner]
        y[slot.name] = by_name([slot], _without_padding(y[slot.name], slot, signature))[slot.name]
    return _without_padding(x, first, signature), y


def _without_padding(given: Any, slot: Slot, signature: Signature) -> Any:
    feeds = dict(given) if isinstance(given, Mapping) else {slot.name: given}
    if slot.name not in feeds and _IDS in feeds:
        feeds[slot.name] = feeds.pop(_IDS)
    if slot.name not in feeds:
        return given
    tokens = {
        name: signature.accept(slot, feeds.pop(name))
        for name in (slot.name, TYPE_IDS, _MASK)
        if name in feeds
    }
    is_unread = slot.is_target or TYPE_IDS not in signature.slots
    if is_unread and TYPE_IDS in tokens and not flat(tokens[TYPE_IDS]).any():
        del tokens[TYPE_IDS]
    mask, ids = tokens.pop(_MASK, None), tokens[slot.name]
    # The signature's own check refuses any other shape.
    if len(_shapes(ids)) and _shapes(ids).shape[1] == 1:
        if mask is None:
            _refuse_padding(ids, slot, signature)
        else:
            tokens = {name: _masked(one, mask, slot, signature) for name, one in tokens.items()}
    feeds |= tokens
    return feeds if isinstance(given, Mapping) else feeds[slot.name]


def _shapes(feed: Feed) -> Array:
    return (
        feed if isinstance(feed, Ragged) else Ragged.of_rectangle(np.atleast_1d(feed), ())
    ).shapes


def _masked(feed: Feed, mask: Feed, slot: Slot, signature: Signature) -> Feed:
    if not np.array_equal(_shapes(feed), _shapes(mask)):
        raise UserError(f"'{_MASK}' has another shape than the tokens that it is for")
    is_real, sizes = flat(mask) != 0, _shapes(mask)[:, 0]
    samples = np.repeat(np.arange(len(sizes)), sizes)
    lengths = np.bincount(samples[is_real], minlength=len(sizes)).astype(np.int32)
    if not lengths.all():
        raise SampleError(int(lengths.argmin()), f"'{_MASK}' leaves no tokens")
    real = Ragged(flat(feed)[is_real], slot.shape, lengths[:, None]).compact()
    if isinstance(real, Ragged):
        require_own_lengths(slot, int((lengths != lengths[0]).argmax()), signature)
    return real


def _refuse_padding(ids: Feed, slot: Slot, signature: Signature) -> None:
    assert signature.tokenizer
    padding, values = signature.tokenizer.padding, flat(ids)
    if padding is None or padding not in values:
        return
    sizes = _shapes(ids)[:, 0]
    ends = np.cumsum(sizes)
    for sample in np.flatnonzero((values[ends - 1] == padding) | (values[ends - sizes] == padding)):
        raise SampleError(
            int(sample),
            f"{slot.title} is padded with token {padding}, which would be read as text\n"
            f"help: give the tokenizer's whole result, with its '{_MASK}', or unpadded lists",
        )
