"""Walks a model's statements, expanding blocks and repeats into the layer graph."""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeGuard

from compiler import limits
from compiler.elaborate.calls import bind, blame, construct, signature_of
from compiler.elaborate.checkpoints import Segmentation
from compiler.elaborate.declarations import declare_parameter, read_outputs
from compiler.elaborate.definitions import Definitions
from compiler.elaborate.formulas import Formula
from compiler.elaborate.graph import NetworkDraft
from compiler.elaborate.lengths import reconcile
from compiler.elaborate.report import AlreadyReported, Report
from compiler.elaborate.scopes import Path, Scope, Template, Tensor
from compiler.layers import LAYERS
from compiler.layers.arguments import Refusal, Value, show, whole
from compiler.layers.joining import Add
from compiler.network import Checkpoint, Source
from compiler.syntax import ast

_STEPS_PER_CALL = 5  # opening a block's scope takes about as long as this many operands


class Expansion:
    """A statement that fails gives None, and those that take its value check what they can."""

    def __init__(self, definitions: Definitions, graph: NetworkDraft, report: Report) -> None:
        self.checkpoints: set[Checkpoint] = set()
        self.is_incomplete = False  # a statement failed, so some parameters may be missing
        self.scope = Scope(report, Path(), definitions.constants)  # the model's
        self._definitions = definitions
        self._graph = graph
        self._report = report
        self._depth = 0

    def expand_model(self) -> dict[str, Source] | None:
        """The outputs."""
        model, scope = self._definitions.model, self.scope
        declarations = [entry for entry in model.body.entries if isinstance(entry, ast.Input)]
        inputs = [declared for declared in declarations if declared.keyword == "input"]
        # Inputs go first, so that a target can take any of their lengths.
        for declared in sorted(declarations, key=lambda declared: declared.keyword):
            tensor = None
            with suppress(AlreadyReported):
                tensor = self._graph.add_input(declared, scope.evaluator)
            scope.define(declared.name, tensor)
        if not inputs:
            help = "declare one: input image: f32[3, 32, 32]"
            self._report.add(model.name.span, "the model has no input", help)
        elif not any(isinstance(entry, ast.Statement) for entry in model.body.entries):
            self._report.add(model.name.span, "the model has no layers")
        first = scope.lookup(inputs[0].name) if inputs else None
        scope.current = self._group(model.body, first, scope)
        return read_outputs(model, scope)

    def _group(
        self, group: ast.Group, value: Tensor, scope: Scope, starts: list[int] | None = None
    ) -> Tensor:
        """`starts` receives the first node of each statement, or of each copy of a repeat."""
        self._report.spend(group.span, 1 + len(group.entries))
        self._depth += 1
        if self._depth > limits.NESTING:
            message = f"groups and block calls nest deeper than the limit of {limits.NESTING}"
            self._report.stop(group.span, message)
        for entry in group.entries:
            scope.current = value
            if isinstance(entry, ast.Statement):
                value = self._statement(entry, value, scope, starts)
            elif isinstance(entry, ast.Param):
                parameter = None
                with suppress(AlreadyReported):
                    parameter = declare_parameter(entry, scope, self._graph)
                self.is_incomplete |= parameter is None
                scope.define(entry.name, parameter)
        self._depth -= 1
        return value

    def _statement(
        self, statement: ast.Statement, previous: Tensor, scope: Scope, starts: list[int] | None
    ) -> Tensor:
        thing, label = statement.thing, statement.label
        self._report.spend(statement.span, len(statement.sources))
        sources = [scope.lookup(name) for name in statement.sources] or [previous]
        if starts is not None and not isinstance(thing, ast.Repeat):
            starts.append(len(self._graph.nodes))
        value = template = None
        with suppress(AlreadyReported):
            path = scope.next_path(label) if label or isinstance(thing, ast.Call) else None
            template = Template(thing, scope, len(scope.labels), path.parameters if path else "")
            if path and self._is_reuse(thing):
                template = self._reused(thing, scope)
                value = self._apply_again(template, statement, sources, path)
            else:
                self._check_source_count(thing, statement)
                value = self._apply(thing, sources, scope, path, starts)
        self.is_incomplete |= value is None
        if label:
            scope.define(label, value, template)
        return value

    def _apply(
        self,
        thing: ast.Thing,
        sources: Sequence[Tensor],
        scope: Scope,
        path: Path | None,
        starts: list[int] | None = None,
    ) -> Tensor:
        """Only an unlabelled group has no path of its own."""
        if not isinstance(thing, ast.Call | ast.Formula):
            inner = scope.nested(path) if path else scope
            inner.current = scope.current
            return self._compound(thing, sources[0], inner, starts)
        assert path
        if isinstance(thing, ast.Formula):
            return Formula(self._graph, scope, path, self._definitions.blocks).read(thing.value)
        if block := self._definitions.blocks.get(thing.callee.text):
            return self._block(block, thing, sources, scope, path)
        if thing.callee.text not in LAYERS:
            return None  # reported with the definitions
        layer = construct(LAYERS[thing.callee.text], thing, scope.evaluator)
        known = list(filter(None, sources))
        return self._graph.apply(path, layer, known, thing) if len(known) == len(sources) else None

    def _is_reuse(self, thing: ast.Thing) -> TypeGuard[ast.Call]:
        is_called = isinstance(thing, ast.Call) and thing.callee.text == "reuse"
        return is_called and "reuse" not in self._definitions.blocks

    def _reused(self, call: ast.Call, scope: Scope) -> Template:
        match call.arguments:
            case [ast.Argument(name=None, value=ast.Name() as name)]:
                label = scope.find(name.text)
            case _:
                raise AlreadyReported  # with the definitions
        if label is None:
            scope.report_unknown(name)
        elif label.tensor and not label.template:
            help = "it applies a statement again: give it the label of one"
            self._report.add(name.span, f"`reuse` cannot apply `{name.text}`", help)
        if not (label and label.tensor and label.template):
            raise AlreadyReported
        return label.template

    def _apply_again(
        self, template: Template, statement: ast.Statement, sources: Sequence[Tensor], own: Path
    ) -> Tensor:
        """It sees the labels that it saw the first time, and finds its parameters made."""
        self._check_source_count(template.thing, statement)
        scope = template.scope.nested(template.scope.path, template.visible)
        scope.current = sources[0]
        self._report.reuses.append(statement.thing.span)
        try:
            return self._apply(template.thing, sources, scope, Path(own.layer, template.parameters))
        finally:
            self._report.reuses.pop()

    def _check_source_count(self, thing: ast.Thing, statement: ast.Statement) -> None:
        sources, title, arity = statement.sources, "a group", 1
        if isinstance(thing, ast.Call):
            name, title = thing.callee.text, f"`{thing.callee.text}`"
            if block := self._definitions.blocks.get(name):
                arity = max(len(block.sources), 1)
            elif name in LAYERS:
                arity = LAYERS[name].arity or 0
            else:
                return
        span = sources[0].span.to(sources[-1].span) if len(sources) > 1 else statement.thing.span
        if not arity and len(sources) < 2:
            help = f"label them, then write: {name} <- first, second"
            self._report.fail(span, f"{title} needs two or more sources", help)
        if arity == 1 and len(sources) > 1:
            help = "join them first with `add`, `mul` or `concat`"
            self._report.fail(span, f"{title} takes one source, not {len(sources)}", help)
        if arity > 1 and len(sources) != arity:
            help = "name them after `<-`; `it` is the value before"
            self._report.fail(span, f"{title} takes {arity} sources, not {len(sources) or 1}", help)

    def _compound(
        self,
        thing: ast.Group | ast.Repeat | ast.Residual | ast.Checkpoint,
        value: Tensor,
        scope: Scope,
        starts: list[int] | None,
    ) -> Tensor:
        match thing:
            case ast.Group():
                return self._group(thing, value, scope)
            case ast.Residual():
                return self._residual(thing, value, scope)
            case ast.Checkpoint():
                return self._checkpoint(thing, value, scope)
            case ast.Repeat():
                reader = whole(0, limits.LAYERS)
                for copy in range(
                    scope.evaluator.read(thing.count, "the count of `repeat`", reader)
                ):
                    if starts is not None:
                        starts.append(len(self._graph.nodes))
                    value = self._group(thing.body, value, scope)
                    if copy and value is None:
                        break  # further copies would only repeat the errors
                return value

    def _residual(self, residual: ast.Residual, value: Tensor, scope: Scope) -> Tensor:
        body = self._group(residual.body, value, scope)
        other = self._group(residual.shortcut, value, scope) if residual.shortcut else value
        if body is None or other is None:
            return None
        if body.shape != other.shape:
            # No broadcasting here: a body that changes one channel to many is a mistake.
            pairs = zip(body.shape, other.shape, strict=False)
            notes = [note for sizes in pairs for note in reconcile(*sizes)]
            self._report.fail(
                residual.span,
                f"the residual's body gives {show(body.shape)}, but its "
                f"{'shortcut gives' if residual.shortcut else 'input is'} {show(other.shape)}",
                "make both give one shape"
                if residual.shortcut
                else "keep the shape in the body, or add `shortcut { ... }` to change the input's",
                *notes,
            )
        return self._graph.apply(scope.next_residual_path(), Add(), (body, other), residual.span)

    def _checkpoint(self, checkpoint: ast.Checkpoint, value: Tensor, scope: Scope) -> Tensor:
        segmentation = None
        with suppress(AlreadyReported):
            segmentation = construct(Segmentation, checkpoint.options, scope.evaluator)
        starts: list[int] = []
        value = self._group(checkpoint.body, value, scope, starts)
        if segmentation and not self.is_incomplete:
            try:
                self.checkpoints.update(segmentation.cut(starts, len(self._graph.nodes)))
            except Refusal as refusal:
                blame(refusal, Segmentation, checkpoint.options, self._report)
        return value

    def _block(
        self, block: ast.Block, call: ast.Call, sources: Sequence[Tensor], caller: Scope, path: Path
    ) -> Tensor:
        name = block.name.text
        if any(outer.callee.text == name for outer in self._report.calls):
            help = "a block cannot be recursive: use `repeat`"
            self._report.fail(call.span, f"block `{name}` calls itself", help)
        self._report.spend(call.span, _STEPS_PER_CALL)
        given = bind(call, signature_of(block), self._report)
        arguments: dict[str, Value | None] = dict.fromkeys(given)
        for argument, expression in given.items():
            with suppress(AlreadyReported):
                arguments[argument] = caller.evaluator.evaluate(expression)
        constants = ChainMap(arguments, self._definitions.constants)
        scope = Scope(self._report, path, constants, current=sources[0])
        scope.bind(ast.Name(call.span, "in"), sources[0])
        self._report.calls.append(call)
        try:
            for source, tensor in zip(block.sources, sources, strict=False):
                scope.define(source, tensor)
            for parameter in block.parameters:
                if parameter.default and parameter.name.text not in given:
                    arguments[parameter.name.text] = scope.evaluator.evaluate(parameter.default)
            return self._group(block.body, sources[0], scope)
        finally:
            self._report.calls.pop()
