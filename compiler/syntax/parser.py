"""Reads a spec's text with lark."""

import codecs
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from lark import Lark, Token, UnexpectedInput

import grammar
from compiler import limits
from compiler.diagnostics import Diagnostic, Source, Span, SpecError, error
from compiler.syntax import ast
from compiler.syntax.builder import build
from compiler.syntax.mistakes import explain, without_line

_REREAD_SIZE = 2**16  # a longer file gets only its first syntax error, to keep the answer quick
# Near enough to the grammar's tokens to count them, which is a hundred times quicker than parsing.
_TOKEN = re.compile(r"""(?:#.*)?\n|#.*|"[^"\n]*"|\w[\w.]*|\S""")
_SHORTEN = "shorten it with blocks and `repeat`"


class _TooDeep(Exception):
    def __init__(self, position: int) -> None:
        self.position = position


class _Layout:
    """Drops the newlines that end no statement, and refuses deep nesting."""

    always_accept = ("_NEWLINE",)

    def process(self, tokens: Iterator[Token]) -> Iterator[Token]:
        opened = ["{"]
        previous = "\n"
        for token in tokens:
            if token.value in ("(", "[", "{"):
                opened.append(token.value)
                if len(opened) - 1 > limits.NESTING:
                    raise _TooDeep(token.start_pos or 0)
            elif token.value in (")", "]", "}") and len(opened) > 1:
                opened.pop()
            elif token.value == "\n" and (opened[-1] != "{" or previous == "\n"):
                continue
            previous = token.value
            yield token


@cache
def _parser() -> Lark:
    return Lark(
        grammar.PATH.read_text(encoding="utf-8"),
        parser="lalr",
        start=["file", "override"],
        postlex=_Layout(),
        propagate_positions=True,
    )


def decode(content: bytes, filename: str = "<spec>") -> str:
    """A spec file's text, from UTF-8 or from the encodings that Windows editors save."""
    _check_size(len(content), filename)
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # An old code page garbles only comments, and names in strings, which then match nothing.
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def parse(text: str, filename: str = "<spec>") -> ast.File:
    file: ast.File = _parse(text, filename, "file")
    return file


def parse_override(name: str, text: str) -> ast.Expression:
    """The value of `--set name=text`."""
    value: ast.Expression = _parse(text.strip(), f"--set {name}", "override")
    return value


def _check_size(size: int, filename: str) -> None:
    if size > limits.FILE_SIZE:
        message = f"the spec is larger than the limit of {limits.FILE_SIZE // 2**20} MiB"
        raise error(Span(Source(filename, ""), 0, 0), message, _SHORTEN)


def _check_tokens(source: Source) -> None:
    if excess := next(islice(_TOKEN.finditer(source.text), limits.TOKENS, None), None):
        message = f"the spec has more than the limit of {limits.TOKENS:,} tokens"
        raise error(Span(source, *excess.span()), message, _SHORTEN)


def _parse(text: str, filename: str, start: str) -> Any:
    _check_size(len(text), filename)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    source = Source(filename, text)
    _check_tokens(source)
    found: list[Diagnostic] = []
    remaining: str | None = text
    # To find further mistakes, blank the faulty line and read the text again.
    while remaining is not None and len(found) < limits.SYNTAX_ERRORS:
        try:
            tree = _parser().parse(remaining, start)
        except UnexpectedInput as mistake:
            found.append(explain(mistake, source, is_override=start == "override"))
            reads_again = start == "file" and len(text) <= _REREAD_SIZE
            remaining = without_line(remaining, found[-1].span) if reads_again else None
        except _TooDeep as excess:
            span = Span(source, excess.position, excess.position + 1)
            found.append(
                Diagnostic(span, f"brackets nest deeper than the limit of {limits.NESTING}")
            )
            break
        else:
            if not found:
                return build(tree, source)
            break
    raise SpecError(found)
