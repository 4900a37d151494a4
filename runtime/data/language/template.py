"""A chat template in Jinja's sandbox, with the options and helpers that Transformers gives it.

A template is a stranger's program. It reaches no file and none of Python's internals, and is
stopped if it loops for too long.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from runtime.data.language.examples import Conversation
from runtime.errors import UserError

# A step is a turn of a loop, a call, or an item that `*` makes. Published templates take some tens
# for each message, and a few compare every message with every other.
_STEPS, _STEPS_PER_PAIR = 500_000, 10


class ChatTemplate:
    """For one thread at a time."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._sandbox = _Sandbox()
        try:
            tree = self._sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None)
            tree.set_environment(self._sandbox)
            self._template = self._sandbox.from_string(tree, dict(special_tokens))
        except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
            cause = getattr(error, "message", error)
            raise UserError(f"the model's chat template cannot be read: {line}{cause}") from error

    def render(self, conversation: Conversation, asks: bool, now: datetime) -> str:
        """If it `asks`, the text ends with the cue for the assistant's turn."""
        self._sandbox.steps_left = _STEPS + _STEPS_PER_PAIR * len(conversation.messages) ** 2
        try:
            return self._template.render(
                messages=conversation.messages,
                tools=conversation.tools,
                documents=None,
                add_generation_prompt=asks,
                strftime_now=lambda format: now.strftime(format),
            )
        except _Refusal as refusal:
            raise UserError(f"the chat template refuses it: {refusal!s:.300}") from refusal
        except Exception as error:  # a template can raise whatever Python's operators do
            cause = f"{type(error).__name__}: {error!s:.300}"
            raise UserError(f"the chat template fails: {cause}") from error


class _Refusal(Exception):
    pass


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})
    steps_left = _STEPS

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        # A filter that takes the context is never run while the template is compiled.
        counted = pass_context(lambda _, items: self._counted(items))
        self.filters.update(tojson=_to_json, counted=counted)
        self.globals.update(raise_exception=_refuse, dict=_Dict(), namespace=_Namespace)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._spend(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(times, int):
                self._spend(len(repeated) * times)
        if isinstance(left, int) and isinstance(right, int):
            self._spend(left.bit_length() * (right if operator == "**" else 1) // 8)
        return super().call_binop(context, operator, left, right)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._spend(1)
            yield item

    def _spend(self, steps: int) -> None:
        self.steps_left -= max(steps, 0)
        if self.steps_left < 0:
            raise SecurityError("it takes far more work than a conversation needs")


class _Generation(Extension):
    """Some templates put `generation` tags around the answers, which are found without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Dict:
    """The type itself would lend a template its unbound methods."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(Namespace):
    """Without the names by which an object could take part in Python's protocols."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


def _refuse(message: Any) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
