"""The texts, prompts and conversations that a Python caller gives a language model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.data.dataset import Feeds
from runtime.data.given_frames import is_frame
from runtime.data.given_texts import single_texts
from runtime.data.language import samples
from runtime.data.language.examples import (
    Answered,
    Conversation,
    Example,
    is_conversation,
    messages_of,
)
from runtime.data.readers import frames, language_tables
from runtime.data.readers.records import Records
from runtime.data.request import Request, Samples
from runtime.data.signature import Signature
from runtime.data.texts import warn_of
from runtime.errors import UserError, each_sample


def read(x: Any, y: Any, request: Request) -> Samples:
    """`y` is the answers, the name of their column, or empty."""
    x = _unwrapped(x, request.signature)
    if (table := _table(x)) is not None:
        if not isinstance(y, str):
            table, y = frames.with_column(table, y)
        request = replace(request, options=replace(request.options, label=y or None))
        with frames.advising_python():
            found = language_tables.read(table, request)
        return found._replace(dataset=replace(found.dataset, summary="a data frame"))
    examples = _examples(x, y)
    title = "the texts" if isinstance(next(iter(examples), ""), str) else "the turns"
    found = samples.of_examples(examples, request, "sample {}".format, title)
    return found._replace(dataset=replace(found.dataset, summary="a list"))


def feeds(x: Any, y: Any, request: Request) -> tuple[Any, Feeds | None]:
    """The inputs and the targets of one call. With no `y`, texts are as prompts are."""
    signature = request.signature
    name = signature.inputs[0].name
    if y is not None:
        dataset = read(x, y, request).dataset
        warn_of(dataset.notes, signature)
        (both,) = dataset.source.read(iter([np.arange(len(dataset))]))
        return {name: both.pop(name)}, both
    language, (context,) = signature.language, signature.inputs[0].sized(signature.longest)
    assert language
    x = _unwrapped(x, signature)
    if _table(x) is not None:
        raise UserError("a language model predicts on a list of texts or of conversations")
    prompts = list(each_sample(lambda one: language.prompt_ids(one, chat=False), _listed(x)))
    if cut := sum(len(ids) > context for ids in prompts):
        count = f"{cut:,} of {len(prompts):,} texts {'were' if cut > 1 else 'was'}"
        warn_of([f"{count} cut at the model's context of {context:,} tokens"], signature)
    return {name: [ids[:context] for ids in prompts]}, None


def _unwrapped(x: Any, signature: Signature) -> Any:
    name = signature.inputs[0].name
    return x[name] if isinstance(x, Mapping) and x.keys() == {name} else x


def _table(x: Any) -> Records | None:
    """Of a data frame, a dict of columns or a list of rows."""
    if is_frame(x) or isinstance(x, Mapping):
        return frames.as_records(x)
    rows = _listed(x)
    if not (rows and all(isinstance(row, Mapping) for row in rows)):
        return None
    if "role" in rows[0]:
        raise UserError("give conversations in a list, even one alone: [messages]")
    names = dict.fromkeys(name for row in rows for name in row)
    return frames.as_records({name: [row.get(name) for row in rows] for name in names})


def _examples(x: Any, y: Any) -> Sequence[Example]:
    given = _listed(x)
    if isinstance(y, str) and y:
        raise UserError(f"y names the column {y!r}, but x is not a data frame")
    if given and is_conversation(given[0]):
        if not isinstance(y, str):
            raise UserError("a conversation holds its own answers, so it takes no y")
        return list(each_sample(lambda one: Conversation(messages_of(one)), given))
    if isinstance(y, str) and given and isinstance(given[0], list | tuple):
        raise UserError("give the prompts as x, and their answers as y")
    texts = single_texts(x)
    if isinstance(y, str):
        return texts
    if len(answers := single_texts(y)) != len(texts):
        raise UserError(f"there are {len(texts):,} prompts, but {len(answers):,} answers")
    return [Answered("", prompt, answer) for prompt, answer in zip(texts, answers, strict=True)]


def _listed(x: Any) -> list[Any]:
    return list(single_texts(x) if isinstance(x, str) else x)
