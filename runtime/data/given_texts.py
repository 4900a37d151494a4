"""Texts that a Python caller gives: strings, pairs of them, or the columns of a data frame."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.data.request import Request
from runtime.data.texts import Texts
from runtime.data.tokens import TYPE_IDS, Text
from runtime.errors import SampleError, UserError


def are_texts(given: Any) -> bool:
    """Judged by the first sample. Each is looked at later."""
    if isinstance(given, Mapping):
        return any(map(are_texts, given.values()))
    if isinstance(given, list | tuple):
        first = next((one for one in given if one is not None), None)
        return isinstance(first, str) or _is_pair(first)
    if getattr(getattr(given, "dtype", None), "kind", None) in ("O", "U", "T"):
        return any(isinstance(one, str) or _is_pair(one) for one in np.ravel(given)[:100].tolist())
    return isinstance(given, str)


def texts_of(x: Any, partners: Any, request: Request, needs_partners: bool) -> Texts:
    """`partners` are the texts for the target that is one, unless `x` has them in its pairs."""
    signature = request.signature
    if not signature.tokenizer:
        raise UserError(
            f"{signature.inputs[0].title} takes numbers, not texts: the artifact has no tokenizer"
        )
    inputs = listed_texts(x)
    if not signature.partner:
        columns = request.reading.texts or signature.data.columns
        if len(columns) == 2:
            _require(inputs, tuple, "the model reads pairs of texts, and this is one text")
        elif columns and TYPE_IDS not in signature.slots:
            _require(inputs, str, "the model reads single texts, and this is a pair")
        return Texts(inputs)
    firsts = [text if isinstance(text, str) else text[0] for text in inputs]
    if partners is not None:
        _require(inputs, str, "with y given, x takes single texts")
        return Texts(firsts, single_texts(partners))
    if not needs_partners:
        return Texts(firsts)
    _require(inputs, tuple, "the model learns from pairs of texts, and this is one text")
    return Texts(firsts, [text[1] for text in inputs])


def single_texts(given: Any) -> list[str]:
    texts = listed_texts(given)
    _require(texts, str, "the target takes one text, not a pair")
    return [str(text) for text in texts]


def listed_texts(given: Any) -> list[Text]:
    if isinstance(given, str):
        raise UserError(f"give texts in a list, even one alone: [{given[:40]!r}]")
    if isinstance(given, tuple) and _is_pair(given) and len(given) == 2:
        raise UserError("a tuple of two texts could be one pair: give [(a, b)], or else [a, b]")
    if hasattr(given, "isna"):
        # pandas reads an empty cell as a missing one.
        given = np.where(given.isna(), "", np.asarray(given, object))
    if not (isinstance(given, list | tuple) or np.ndim(given)):
        raise UserError(f"{given!r:.60} is not a list of texts")
    texts: list[Text] = []
    for sample, one in enumerate(given.tolist() if isinstance(given, np.ndarray) else given):
        if isinstance(one, str):
            texts.append(one)
        elif _is_pair(one) and len(one) == 2 and isinstance(one[1], str):
            texts.append((one[0], one[1]))
        else:
            raise SampleError(sample, f"{one!r:.60} is neither a text nor a pair of texts")
    return texts


def _is_pair(sample: Any) -> bool:
    return isinstance(sample, list | tuple) and bool(sample) and isinstance(sample[0], str)


def _require(texts: list[Text], kind: type, problem: str) -> None:
    for sample, text in enumerate(texts):
        if not isinstance(text, kind):
            raise SampleError(sample, problem)
