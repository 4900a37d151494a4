"""Collects the errors of one run, so that a mistake does not hide the others."""

from typing import NoReturn

from compiler import limits
from compiler.diagnostics import Diagnostic, Span, SpecError
from compiler.syntax import ast

_SHOWN_CALLS = 8


class AlreadyReported(Exception):
    """Something needs a value that an earlier error left unknown."""


class Stopped(Exception):
    """A limit was passed, so nothing more is expanded."""


class Report:
    def __init__(self) -> None:
        self.calls: list[ast.Call] = []  # the block calls being expanded, outermost first
        self.reuses: list[Span] = []  # likewise
        # One error per place, however often a block or a repeat brings it round.
        self._found: dict[Span, Diagnostic] = {}
        self._steps = 0

    def add(self, span: Span, message: str, help: str | None = None, *notes: str) -> None:
        if span in self._found:
            return
        chain = [f"in block `{call.callee.text}`, called at {call.span}" for call in self.calls]
        if len(chain) > _SHOWN_CALLS:
            chain[1 : 2 - _SHOWN_CALLS] = [f"in {len(chain) - _SHOWN_CALLS + 1} more blocks"]
        again = [f"applied again by `reuse` at {place}" for place in self.reuses[-1:]]
        self._found[span] = Diagnostic(span, message, help, (*notes, *reversed(chain), *again))
        if len(self._found) == limits.ERRORS:
            raise Stopped

    def fail(self, span: Span, message: str, help: str | None = None, *notes: str) -> NoReturn:
        """Add an error, and give up as far as the nearest `suppress(AlreadyReported)`."""
        self.add(span, message, help, *notes)
        raise AlreadyReported

    def stop(self, span: Span, message: str, help: str | None = None) -> NoReturn:
        self.add(span, message, help)
        raise Stopped

    def has_error_at(self, span: Span) -> bool:
        return span in self._found

    def spend(self, span: Span, steps: int = 1) -> None:
        """Count work, because a short spec can expand without end and never add a layer."""
        self._steps += steps
        if self._steps > limits.EXPANSION_STEPS:
            self.stop(
                span, f"expanding takes more than the limit of {limits.EXPANSION_STEPS:,} steps"
            )

    def raise_errors(self) -> None:
        if self._found:
            found = sorted(self._found.values(), key=lambda d: (d.span.source.name, d.span.start))
            raise SpecError(found) from None
