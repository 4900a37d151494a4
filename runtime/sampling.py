"""Text from a trained character model."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from runtime.data import Reading
from runtime.data.signature import Array, Signature
from runtime.data.terms import Output
from runtime.engine import Engine
from runtime.errors import UserError


def sample(
    engine: Engine,
    reading: Reading,
    prompt: str,
    temperature: float,
    top_k: int | None,
    seed: int | None,
) -> Iterator[str]:
    """The characters that follow `prompt`, without end. Mistakes are found before it returns."""
    vocabulary = reading.vocabulary
    if not vocabulary:
        raise UserError("this model has no vocabulary: train it on a .txt file first")
    signature = engine.signature
    (slot,) = signature.inputs
    (axis,) = slot.shape
    scores, class_axis = _next_scores(reading.as_trained(signature))
    (longest,) = slot.sized(signature.longest)
    shortest = signature.lengths[axis][0] if isinstance(axis, str) else longest

    # Text that the model needs before the prompt is blank, as at the start of a paragraph.
    blank = next((vocabulary.index(space) for space in "\n " if space in vocabulary), 0)
    tokens = reading.encode(prompt, "the prompt").tolist()
    tokens = [blank] * (shortest - len(tokens)) + tokens
    random = np.random.default_rng(None if seed is None else seed % 2**64)

    def characters(context: list[int]) -> Iterator[str]:
        while True:
            context = context[-longest:]
            output = next(iter(engine.predict(signature.check(np.array([context])))[scores.name]))
            by_position = np.moveaxis(output, class_axis, -1)
            logits = by_position.reshape(-1, by_position.shape[-1])[-1, : len(vocabulary)]
            if scores.activation == "softmax":
                with np.errstate(divide="ignore"):
                    logits = np.log(logits)
            context.append(draw(logits, temperature, top_k, random))
            yield vocabulary[context[-1]]

    return characters(tokens)


def _next_scores(signature: Signature) -> tuple[Output, int]:
    """The output that scores the next character, and its axis of classes."""
    for output, term in signature.choices:
        return output, term.axis
    # The loss may read a part of it, as in cross_entropy(scores[:-1], tokens[1:]).
    tokens = (signature.inputs[0].limit,)
    fitting = [one for one in signature.outputs if one.shape[-1:] == tokens] or signature.outputs
    if len(fitting) > 1:
        raise UserError("the loss does not say which of the outputs scores the next character")
    return fitting[0], -1


def draw(logits: Array, temperature: float, top_k: int | None, random: np.random.Generator) -> int:
    """A token from softmax(logits / temperature), among the `top_k` likeliest."""
    likeliest = np.argsort(-logits, kind="stable")[:top_k]
    # The Gumbel-max trick, which neither overflows nor divides by a temperature of 0.
    noisy = logits[likeliest] + temperature * random.gumbel(size=len(likeliest))
    return int(likeliest[noisy.argmax()])
