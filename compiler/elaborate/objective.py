"""Reads the `loss` setting: a formula over the model's values, in which losses are functions."""

from contextlib import suppress
from dataclasses import replace

from compiler.diagnostics import did_you_mean, suggest
from compiler.elaborate.calls import blame, construct
from compiler.elaborate.formulas import Formula, Operand
from compiler.elaborate.graph import NetworkDraft
from compiler.elaborate.loss import Scores, find_scores, loss_notes, weighted_mean_warnings
from compiler.elaborate.report import AlreadyReported
from compiler.elaborate.scopes import Path, Scope
from compiler.layers import LAYERS
from compiler.layers.arguments import Refusal, show
from compiler.layers.functions import Where
from compiler.layers.values import Numbers
from compiler.network import Input, Node, Objective, Source, ancestors
from compiler.sizes import most_elements
from compiler.syntax import ast
from compiler.training.losses import Bce, ClassLoss, ElementLoss, Loss, Term
from runtime.executors.base import TARGET

_LOSSES = Loss.kinds()


class LossFormula(Formula):
    def __init__(
        self, graph: NetworkDraft, scope: Scope, output: Source | None, checks: bool
    ) -> None:
        """`output` is what a loss with no values reads, unless the model has several."""
        super().__init__(graph, scope, Path("<loss>", "<loss>"))
        self.notes: list[str] = []
        self._output, self._checks = output, checks
        self._terms: dict[Node, tuple[Source, str | None]] = {}

    def objective(self, written: ast.Expression) -> Objective:
        if isinstance(written, ast.Literal):
            self.report.fail(
                written.span, f"`loss` must be one of {', '.join(_LOSSES)}, or a formula"
            )
        first = len(self.graph.nodes)
        value = self.read(written)
        if value.dtype != "float32":
            self.report.fail(written.span, "the loss must be f32, but this is i32")
        nodes = tuple(self.graph.nodes[first:])
        self.notes += weighted_mean_warnings(nodes)
        return Objective(nodes, value, self._terms)

    def _named(self, name: ast.Name) -> Operand:
        label = self.scope.find(name.text)
        is_formula = label and label.template and isinstance(label.template.thing, ast.Formula)
        is_shadowed = label or name.text in self.scope.constants
        if name.text in _LOSSES and not (is_formula if self._depth == 1 else is_shadowed):
            return self._call(ast.Call(name.span, name, ()))
        if self._depth == 1 and not is_shadowed and name.text != "it" and "." not in name.text:
            help = did_you_mean(name.text, self.scope.labels) or suggest(
                name.text, _LOSSES, "choices"
            )
            self.report.fail(name.span, f"unknown loss `{name.text}`", help)
        return super()._named(name)

    def _call(self, call: ast.Call) -> Operand:
        name = call.callee.text
        if name not in _LOSSES:
            if name not in (*LAYERS, "dim") and not self._has_values(call):
                help = suggest(name, _LOSSES, "choices")
                self.report.fail(call.callee.span, f"unknown loss `{name}`", help)
            return super()._call(call)
        if not self._has_values(call):
            loss = construct(_LOSSES[name], call, self.scope.evaluator)
            return self._term(loss, *self._implicit_values(loss, call), call)
        values, rest = call.arguments[:2], replace(call, arguments=call.arguments[2:])
        if len(values) < 2 or values[0].name or values[1].name:
            help = f"write {name}(prediction, target)"
            self.report.fail(call.span, f"`{name}` takes two values, or none", help)
        loss = construct(_LOSSES[name], rest, self.scope.evaluator)
        output, target = (self.source(value.value) for value in values)
        is_number = isinstance(target, Node) and isinstance(target.layer, Numbers)
        if is_number and not target.shape and isinstance(loss, ElementLoss):
            never = self.as_source(0, call.span)
            target = self.add_operand(Where(), [never, output, target], call.span)  # stretches it
        if isinstance(loss, Bce | ClassLoss):
            self._refuse_swapped(output, target, call)
        if isinstance(loss, Bce) and target.dtype == "int32" and (own := self.graph.origin(target)):
            message = f"`bce` takes f32 probabilities, but `{own.fed.name}` is i32"
            help = "declare it as f32: labels such as 0 and 1, or two names, still feed it"
            self.report.fail(values[1].span, message, help)
        return self._term(loss, output, target, rest)

    def _refuse_swapped(self, first: Source, second: Source, call: ast.Call) -> None:
        def has_parameters(value: Source) -> bool:
            needed = ancestors([value], self.graph.nodes)
            return any(isinstance(one, Node) and one.parameters for one in needed)

        if not has_parameters(first) and has_parameters(second):
            name = call.callee.text
            message = f"the first value of `{name}` depends on no parameter, but the second does"
            help = f"the prediction comes first: {name}(prediction, target)"
            self.report.fail(call.arguments[0].span, message, help)

    def _has_values(self, call: ast.Call) -> bool:
        """A lone constant is an argument, even if a label has its name."""
        unnamed = [one.value for one in call.arguments[:2] if not one.name]
        names = [name.text for one in unnamed for name in ast.names_in(one, skipped="dim")]
        if len(unnamed) < 2 and all(name in self.scope.constants for name in names):
            return False
        is_misspelled = len(unnamed) == 2 and not self.scope.constants.keys() >= set(names)
        return is_misspelled or any(map(self.mentions_tensor, unnamed))

    def _implicit_values(self, loss: Loss, call: ast.Call) -> tuple[Source, Input]:
        output, targets = self._output, self.graph.targets
        if output is None or (targets and targets[0].name != TARGET):
            reason = "declares its targets" if output else "has several outputs"
            example = f"{loss.name}(prediction, {targets[0].name if targets else 'target'})"
            message = f"`{loss.name}` must name its two values, since the model {reason}"
            self.report.fail(call.span, message, f"write {example}")
        try:
            dtype, shape = loss.target(output.shape)
        except Refusal as refusal:
            note = f"the model's output is {show(output.shape)}"
            blame(refusal, type(loss), call, self.report, note)
        if not targets:
            targets.append(Input(TARGET, dtype, shape, call.span))
        if (targets[0].dtype, targets[0].shape) != (dtype, shape):
            help = "declare a `target` for each, and name both values of each loss"
            self.report.fail(call.span, f"`{loss.name}` needs a target of another kind", help)
        return output, targets[0]

    def _term(self, loss: Loss, output: Source, target: Source, call: ast.Call) -> Node:
        number, origin = len(self._terms), self.graph.origin(target)
        term = Term(loss, target.dtype)
        if isinstance(loss, ClassLoss):
            if loss.weight == "balanced":
                if not (isinstance(target, Input) and target.dtype == "int32"):
                    message = '"balanced" counts the classes of a target that is declared as i32'
                    self.report.fail(call.span, message, "give the weights as a list")
                term = replace(term, class_weights=f"given/class_weights/{number}")
            if target.dtype == "int32" and self._depth > 1 and loss.is_mean:
                term = replace(term, divisor=f"given/divisor/{number}")
        self.graph.check(term, [output, target], call)
        scores = None
        if self._checks:
            with suppress(AlreadyReported):
                scores = find_scores(loss, call.span, self.graph.nodes, output, self.report)
            self.notes += loss_notes(loss, output, scores, is_output=output is self._output)
        read = self._without_activations(scores, output) if scores else output
        node = self.add(replace(term, reads_scores=bool(scores)), [read, target], call)
        if origin and target.dtype == "int32" and isinstance(loss, ClassLoss):
            origin.limit(loss.classes(output.shape), loss.ignore_index)
        elif origin and most_elements(origin.fed.shape) == most_elements(target.shape):
            # Beside a slice, a target may hold anything.
            origin.fed.is_probability |= loss.takes_probabilities
        self._terms[node] = output, scores and scores.activation
        return node

    def _without_activations(self, scores: Scores, output: Source) -> Source:
        """Apply the last layers again, to the values from before the activations."""
        unsquashed: dict[Source, Source] = {node: node.sources[0] for node in scores.activations}
        for node in scores.later:
            sources = [unsquashed[source] for source in node.sources]
            unsquashed[node] = self.add_operand(node.layer, sources, node.span)
        return unsquashed[output]
