"""The scores of a text's next token: from the caches if the model has them, or else afresh."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from runtime.data import Reading
from runtime.data.signature import Array, Signature
from runtime.data.terms import Output
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.executors.base import COUNT, NEW_TOKENS, POSITION, Controls, next_scores_name

_log = logging.getLogger(__name__)

_NO_CONTROLS = Controls()
_FULL = (
    "warning: the text has filled the context of %d tokens, which is now computed again for each "
    "new one; a build with a longer context goes on at full speed"
)


class Decoder:
    """Follows one text as it grows. The model sees as much of its end as the input holds."""

    def __init__(self, engine: Engine, meta: Mapping[str, Any], reading: Reading) -> None:
        self._engine, signature = engine, engine.signature
        slot, *others = signature.inputs
        if others or not (slot.is_integer and len(slot.shape) == 1):
            raise UserError("this model cannot generate: its only input must be a row of tokens")
        self._output, self._class_axis = _scoring_output(reading.as_trained(signature))
        (axis,), (self.longest,) = slot.shape, slot.sized(signature.longest)
        self.shortest = signature.lengths[axis][0] if isinstance(axis, str) else self.longest
        self.vocabulary = len(reading.vocabulary) or slot.limit
        generation = meta.get("generation") or {"causal": ()}
        self.is_causal = self._output.name in generation["causal"]
        self._most_tokens = generation["most_tokens"] if self.is_causal else 0
        self._mark, self._cached = object(), 0

    def scores(self, tokens: Sequence[int]) -> Array:
        """`tokens` go on from those of the last call. The result is valid until the next."""
        scores = self._extend(tokens) if self._most_tokens else self._predict(tokens)
        if self._output.activation != "softmax":
            return scores[: self.vocabulary]
        with np.errstate(divide="ignore"):
            logarithms: Array = np.log(scores[: self.vocabulary])
        return logarithms

    def _extend(self, tokens: Sequence[int]) -> Array:
        executor = self._engine.executor
        if len(tokens) > self.longest:  # every position has moved, and sees less than it did
            if len(tokens) == self.longest + 1 and self._cached and self._engine.signature.language:
                _log.warning(_FULL, self.longest)
            tokens, self._cached = tokens[-self.longest :], 0
        if executor.cache_owner is not self._mark:
            executor.cache_owner, self._cached = self._mark, 0
        for position in range(self._cached, len(tokens), self._most_tokens):
            new = np.array([tokens[position : position + self._most_tokens]], np.int32)
            sizes = {"batch": 1, POSITION: position, COUNT: new.size}
            executor.run("decode", {NEW_TOKENS: new}, sizes, _NO_CONTROLS)
        self._cached = len(tokens)
        return executor.output(next_scores_name(self._output.name)).ravel()

    def _predict(self, tokens: Sequence[int]) -> Array:
        """Only a causal model may be given too few, since what follows them changes nothing."""
        window = tokens[-self.longest :]
        spare = max(self.shortest - len(window), 0)
        batch = self._engine.signature.check(np.array([[*window, *[0] * spare]]))
        output = next(iter(self._engine.predict(batch)[self._output.name]))
        by_position = np.moveaxis(output, self._class_axis, -1)
        scores: Array = by_position.reshape(-1, by_position.shape[-1])[-1 - spare]
        return scores


def _scoring_output(signature: Signature) -> tuple[Output, int]:
    """The one that scores the next token, and its axis of classes."""
    for output, term in signature.choices:
        return output, term.axis
    # The loss may read a part of it, as in cross_entropy(scores[:-1], tokens[1:]).
    tokens = (signature.inputs[0].limit,)
    fitting = [one for one in signature.outputs if one.shape[-1:] == tokens] or signature.outputs
    if len(fitting) > 1:
        raise UserError("the loss does not say which of the outputs scores the next token")
    if not fitting[0].shape:
        raise UserError("this model cannot generate: its output has no score for each token")
    return fitting[0], -1
