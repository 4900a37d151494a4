"""A language model's tokenizer, with its chat template and its end tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from runtime.data.language.answers import Frame, Span, answers_in
from runtime.data.language.examples import (
    ASSISTANT,
    Answered,
    Conversation,
    Example,
    message,
    messages_of,
)
from runtime.data.tokens import Tokenizer, require_whole
from runtime.errors import UserError

if TYPE_CHECKING:
    from runtime.data.language.template import ChatTemplate

_HALF_A_CHARACTER = "\ufffd"


class Written(NamedTuple):
    """An example as the model sees it."""

    text: str
    answers: Sequence[Span]  # what the loss covers
    before: Sequence[int] = ()  # tokens, which the text does not spell out
    after: Sequence[int] = ()


class Language:
    """`settings` are those of source/text.json. Nothing is parsed until it is needed."""

    def __init__(self, tokenizer: Tokenizer, settings: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._source: str = settings["chat_template"] or ""
        self._roles: Mapping[str, Any] = settings["special_tokens"]
        self._stated_ends: Sequence[int] = settings["end_tokens"]
        self.end_tokens = frozenset(self._stated_ends)

    @property
    def has_template(self) -> bool:
        return bool(self._source)

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in self._source

    @cached_property
    def turn_end_tokens(self) -> frozenset[int]:
        """Those that end an answer in a chat. A base model's do not include its template's."""
        with suppress(UserError):
            return self.end_tokens.union(self._turn_end)
        return self.end_tokens

    def prompt_ids(self, prompt: str | Sequence[Mapping[str, Any]], chat: bool) -> list[int]:
        """The tokens to go on from: at least one. With `chat`, a text is a user's turn."""
        if isinstance(prompt, str) and not chat:
            first = self._named("bos_token") or self._end
            ids = [*self.first_tokens, *self.ids(prompt)] or first
        else:
            turns = [message("user", prompt)] if isinstance(prompt, str) else messages_of(prompt)
            if not turns:
                raise UserError("there are no messages")
            template, asks = self._template, turns[-1]["role"] != ASSISTANT
            ids = self.ids(template.render(Conversation(turns), asks, datetime.now()))
        if not ids:
            raise UserError("the prompt has no tokens")
        return ids

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of tokens as they come, in whole characters and without special tokens.

        A token's text can depend on those before it, which are `after`.
        """
        decode = self.tokenizer.library.decode
        window, known = list(after), len(after)
        said = decode(window)
        for token in tokens:
            window.append(int(token))
            text = decode(window)
            if len(text) > len(said) and not text.endswith(_HALF_A_CHARACTER):
                yield text[len(said) :]
                window = window[known:]
                known, said = len(window), decode(window)
        if rest := decode(window)[len(said) :]:
            yield rest

    def ids(self, text: str) -> list[int]:
        """Of the text alone."""
        require_whole(text)
        (encoding,) = self.tokenizer.library.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def write(self, example: Example, now: datetime) -> Written:
        if isinstance(example, str):
            return self._ended(example, [(0, len(example))])
        if isinstance(example, Answered):
            if not self.has_template:
                return self._joined(example)
            example = example.as_conversation()
        self.require_template()
        if "tool_calls" not in self._source and any(m.get("tool_calls") for m in example.messages):
            raise UserError("it has tool calls, which the model's chat template would leave out")
        render = partial(self._template.render, asks=False, now=now)
        text = render(example)
        answers = answers_in(text, example, render, self._frame)
        lacks_end = not self._turn_end and answers and answers[-1][1] == len(text)
        return Written(text, answers, after=self._end if lacks_end else ())

    def require_template(self) -> None:
        _ = self._template

    def special_token_in(self, text: str) -> str | None:
        found = self._special.search(text)
        return found[0] if found else None

    @cached_property
    def first_tokens(self) -> list[int]:
        """Those that the tokenizer puts before any text."""
        encoding = self.tokenizer.library.encode("a")
        parts = encoding.sequence_ids
        return list(encoding.ids[: parts.index(0) if 0 in parts else None])

    def _joined(self, example: Answered) -> Written:
        """The line break belongs to the answer, so that the bare prompt brings it forth."""
        prompt, answer = "\n\n".join(filter(None, (example.system, example.prompt))), example.answer
        is_apart = not prompt[-1:].strip() or answer[:1].isspace()
        text = prompt + ("" if is_apart else "\n") + answer
        return self._ended(text, [(len(prompt), len(text))])

    def _ended(self, text: str, answers: Sequence[Span]) -> Written:
        is_ended = text.rstrip().endswith(self._spelled(self.end_tokens))
        return Written(text, answers, self.first_tokens, () if is_ended else self._end)

    @cached_property
    def _end(self) -> list[int]:
        return self._named("eos_token") or list(self._stated_ends[:1])

    def _named(self, role: str) -> list[int]:
        token = self.tokenizer.library.token_to_id(self._roles.get(role) or "")
        return [] if token is None else [token]

    def _spelled(self, tokens: Iterable[int]) -> tuple[str, ...]:
        return tuple(self._added[token].content for token in tokens if token in self._added)

    @cached_property
    def _added(self) -> Mapping[int, Any]:
        """The tokens that are never split."""
        return dict(self.tokenizer.library.get_added_tokens_decoder())

    @cached_property
    def _special(self) -> re.Pattern[str]:
        special = self.end_tokens.union(token for token, one in self._added.items() if one.special)
        longest_first = sorted(self._spelled(special), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.has_template:
            raise UserError(
                "the model has no chat template, so it takes no conversation\n"
                "help: give it plain text or prompts, or start from a model for chat, whose name "
                "often ends in -Instruct"
            )
        try:
            from runtime.data.language.template import ChatTemplate
        except ModuleNotFoundError as error:
            raise UserError(
                "a chat template needs Jinja, which is not installed\nhelp: pip install jinja2"
            ) from error
        return ChatTemplate(self._source, self._roles)

    @cached_property
    def _frame(self) -> Frame:
        def through_end_token(text: str) -> str:
            found = self._special.search(text)
            return text[: found.end()] if found else text

        return Frame.of(self._template, through_end_token)

    @cached_property
    def _turn_end(self) -> list[int]:
        """The template's end-of-turn token, if it has one."""
        return self.ids(self.special_token_in(self._frame.closing) or "")[-1:]
