"""Scopes: what labels are visible, and what layers and parameters are called."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from compiler.diagnostics import Span, suggest
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported, Report
from compiler.layers.arguments import Value
from compiler.network import Source
from compiler.sizes import Shape
from compiler.syntax import ast

Tensor = Source | None  # None where an error left it unknown


class Path(NamedTuple):
    """The two differ within a statement that `reuse` applies again."""

    layer: str = ""
    parameters: str = ""

    def child(self, name: str) -> Path:
        return Path(*(f"{own}.{name}" if own else name for own in self))


class Template(NamedTuple):
    """A labelled statement, with all that it takes to apply it again."""

    thing: ast.Thing
    scope: Scope
    visible: int  # how many of the scope's labels came before it
    parameters: str


class Label(NamedTuple):
    span: Span
    number: int
    tensor: Tensor
    template: Template | None


@dataclass(eq=False)
class Scope:
    report: Report
    path: Path
    constants: Mapping[str, Value | None]
    outer: tuple[Scope, int] | None = None  # the scope around it, and how many of its labels show
    current: Tensor = None  # what `it` names
    labels: dict[str, Label] = field(default_factory=dict)
    _members: int = 0
    _residuals: int = 0

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.report, self.constants, self._shape_of, self.has_tensor)

    def nested(self, path: Path, visible: int | None = None) -> Scope:
        """One that sees this one's labels."""
        shown = len(self.labels) if visible is None else visible
        return Scope(self.report, path, self.constants, (self, shown))

    def next_path(self, label: ast.Name | None) -> Path:
        """Count a layer call, block call, formula or labelled group, and name it."""
        self._members += 1
        return self.path.child(label.text if label else str(self._members - 1))

    def next_residual_path(self) -> Path:
        """A path for a residual's sum, which takes no number and which no label can spell."""
        self._residuals += 1
        return self.path.child(f"residual#{self._residuals}")

    def define(self, name: ast.Name, tensor: Tensor, template: Template | None = None) -> None:
        first = self.labels.get(name.text)
        if name.text == "in":
            self.report.add(name.span, "`in` is a block's input, and cannot name anything else")
        elif first and first.span == name.span:
            message = f"`repeat` uses the label `{name.text}` more than once in one scope"
            self.report.add(name.span, message, "move the repeated statements into a block")
        elif first and not self.report.has_error_at(name.span):
            message = f"the name `{name.text}` is already used in this scope"
            self.report.add(name.span, message, None, f"the first is at {first.span}")
        self.bind(name, tensor, template)

    def bind(self, name: ast.Name, tensor: Tensor, template: Template | None = None) -> None:
        first = self.labels.get(name.text) or Label(name.span, len(self.labels), None, None)
        self.labels[name.text] = first._replace(tensor=tensor, template=template)

    def find(self, name: str) -> Label | None:
        for scope, visible in self._chain():
            if (label := scope.labels.get(name)) and label.number < visible:
                return label
        return None

    def has_tensor(self, name: str) -> bool:
        return bool(self.find(name)) or (name == "it" and name not in self.constants)

    def lookup(self, name: ast.Name) -> Tensor:
        if label := self.find(name.text):
            return label.tensor
        if name.text == "it":
            return self.current
        self.report_unknown(name)
        return None

    def report_unknown(self, name: ast.Name, *others: str) -> None:
        if self.report.has_error_at(name.span):
            return
        rule = (
            "a block sees only `in` and its own earlier labels"
            if self.report.calls
            else "a label is visible after its statement, within its scope"
        )
        outwards = [[*islice(scope.labels, visible)] for scope, visible in self._chain()]
        known = dict.fromkeys(one for names in (*reversed(outwards), others) for one in names)
        help = suggest(name.text, known, "names here")
        self.report.add(name.span, f"no value is named `{name.text}` here", help, rule)

    def _chain(self) -> Iterator[tuple[Scope, int]]:
        link: tuple[Scope, int] | None = self, len(self.labels)
        while link:
            yield link
            link = link[0].outer

    def _shape_of(self, name: ast.Name) -> Shape:
        if tensor := self.lookup(name):
            return tensor.shape
        raise AlreadyReported
