"""Where the answers lie in the text that any chat template makes of a conversation.

A template may trim an answer, write its tool calls, or rewrite a turn once others follow it, so
neither an answer's own text nor a shorter conversation's can be looked for. Instead it is given the
conversation again with a placeholder for each answer. What lies between the placeholders also
stands in the real text, and the answers are the gaps that it leaves there.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from runtime.data.language.examples import ASSISTANT, Conversation, is_answer, message
from runtime.errors import UserError

if TYPE_CHECKING:
    from runtime.data.language.template import ChatTemplate

Span = tuple[int, int]  # of characters

# No filter changes digits.
_QUESTION, _ANSWER = "80417365092718453620", "59260148377205931846"
_UNPLACED = "the answers cannot be found in what the chat template writes"


class Frame(NamedTuple):
    """What a template writes around an answer, and the model therefore has to write too."""

    opening: str  # after the cue for its turn, such as Qwen3's empty thoughts
    closing: str  # up to and with the end-of-turn token, if there is one

    @staticmethod
    def of(template: ChatTemplate, through_end_token: Callable[[str], str]) -> Frame:
        def after_question(answers: list[str], asks: bool) -> str:
            turns = [message("user", _QUESTION), *(message(ASSISTANT, one) for one in answers)]
            try:
                text = template.render(Conversation(turns), asks, datetime.now())
            except UserError:  # some insist on a system turn
                turns.insert(0, message("system", "Answer."))
                text = template.render(Conversation(turns), asks, datetime.now())
            return text.rpartition(_QUESTION)[2]

        before, _, after = after_question([_ANSWER], False).partition(_ANSWER)
        cue = after_question([], True)
        has_cue = cue != after_question([], False)
        opening = before[_alike(cue, before) :] if has_cue else ""
        return Frame(opening, through_end_token(after))


def answers_in(
    text: str, conversation: Conversation, render: Callable[[Conversation], str], frame: Frame
) -> list[Span]:
    """`text` is what `render` makes of the conversation."""
    turns = conversation.messages
    blanked = [message(ASSISTANT, _ANSWER) if is_answer(turn) else turn for turn in turns]
    *pieces, last = render(conversation._replace(messages=blanked)).split(_ANSWER)
    if len(pieces) != sum(map(is_answer, turns)):
        raise UserError(f"{_UNPLACED}: it does not write each of them once")
    if not pieces:
        return []
    first, *between = (piece.removesuffix(frame.opening) for piece in pieces)
    spans, start = [], len(first)
    for number, piece in enumerate([*between, last]):
        is_last = number == len(between)
        end = text.find(piece, max(start, len(text) - len(last)) if is_last else start)
        if end < 0 or not (number or text.startswith(first)):
            raise UserError(f"{_UNPLACED}: what it writes around them depends on their words")
        spans.append((start, end + _alike(piece, frame.closing)))
        start = end + len(piece)
    return spans


def _alike(one: str, other: str) -> int:
    """How many characters both start with."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
