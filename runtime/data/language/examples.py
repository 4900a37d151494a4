"""What a language model learns from: a text, a prompt with its answer, or a conversation."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import UserError

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "ipython", "function")
_SHARE_GPT_ROLES = {"human": "user", "gpt": ASSISTANT}
_SHARE_GPT_FIELDS = {"from": "role", "value": "content"}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_WANTED = 'a conversation is a list such as [{"role": "user", "content": "Hello"}, ...]'


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None


class Answered(NamedTuple):
    system: str
    prompt: str
    answer: str

    def as_conversation(self) -> Conversation:
        turns = [message("user", self.prompt), message(ASSISTANT, self.answer)]
        return Conversation(with_system(turns, self.system))


Example = str | Answered | Conversation


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_system(messages: list[Message], system: str) -> list[Message]:
    has_own = bool(messages) and messages[0]["role"] == "system"
    return [message("system", system), *messages] if system and not has_own else messages


def is_answer(turn: Message) -> bool:
    """One to learn. An empty one would teach silence, and OpenAI's files mark others by weight."""
    return bool(turn["role"] == ASSISTANT and turn.get("weight", 1)) and not _is_empty(turn)


def has_answer(example: Example) -> bool:
    """A plain text is its own."""
    if isinstance(example, Conversation):
        return any(map(is_answer, example.messages))
    return bool((example if isinstance(example, str) else example.answer).strip())


def _is_empty(turn: Message) -> bool:
    return not (turn.get("tool_calls") or turn.get("content", "").strip())


def words_of(example: Example) -> str:
    """All that its author wrote, whichever form it has."""
    if isinstance(example, str):
        return example
    if isinstance(example, Answered):
        return "\0".join(filter(None, example))
    return "\0".join(filter(None, (turn.get("content") for turn in example.messages)))


def has_empty_turn(example: Example) -> bool:
    if isinstance(example, Conversation):
        asked = (m for m in example.messages if m["role"] in ("user", ASSISTANT))
        return any(map(_is_empty, asked))
    return isinstance(example, Answered) and not example.prompt.strip()


def is_conversation(cell: Any) -> bool:
    return _is_list(cell) and len(cell) > 0 and isinstance(cell[0], Mapping)


def messages_of(cell: Any) -> list[Message]:
    """As a chat template takes them, from OpenAI's or ShareGPT's form."""
    turns = list_of(cell)
    return [_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]


def list_of(cell: Any) -> list[Any]:
    """Of plain values, since a template may call any method of what it is given."""
    try:
        written = cell if isinstance(cell, str) else json.dumps(cell, default=_plain)
        values = json.loads(written.strip() or "null")
    except (RecursionError, TypeError, ValueError) as error:
        raise UserError(
            f"{cell!r:.60} is not a list in JSON ({getattr(error, 'msg', error)})\n"
            'help: pandas writes lists with to_json(path, orient="records", lines=True)'
        ) from error
    if values is not None and not isinstance(values, list):
        raise UserError(f"{cell!r:.60} is not a list")
    return values or []


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _message(given: Any, title: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"{title} is {given!r:.60}; {_WANTED}")
    names = {} if "role" in given else _SHARE_GPT_FIELDS
    turn: Message = {
        str(names.get(key, key)): value for key, value in given.items() if value is not None
    }
    if "tool_calls" not in turn and "content" in (names.get(key, key) for key in given):
        turn.setdefault("content", "")  # it is null
    if "role" not in turn or not ("content" in turn or "tool_calls" in turn):
        lacking = "content" if "role" in turn else "role"
        raise UserError(f"{title} has no {lacking!r}, only {list(turn)}; {_WANTED}")
    role = str(turn["role"]).strip().lower()
    turn["role"] = _SHARE_GPT_ROLES.get(role, role)
    if turn["role"] not in _ROLES:
        raise UserError(
            f"{title} has the role {role!r}, which is not {', '.join(_ROLES[:-1])} or {_ROLES[-1]}"
        )
    if "content" in turn:
        turn["content"] = _text(turn["content"], title)
    # Transformers gives a template the reasoning under each name that templates use for it.
    if reasonings := [turn[name] for name in _REASONING if name in turn]:
        turn.setdefault("thinking", reasonings[0])
        turn["reasoning_content"] = reasonings[0]
    return turn


def _text(content: Any, title: str) -> str:
    if not isinstance(content, list | dict):
        return str(content)
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{title} holds something other than text: {content!r:.60}")
    return "".join(map(str, texts))
