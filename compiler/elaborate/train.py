"""Reads the `train` section, and checks it against the model."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate
from functools import partial
from typing import Any

from compiler import limits
from compiler.diagnostics import Span, did_you_mean, suggest
from compiler.elaborate.calls import as_call, construct, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported, Report
from compiler.layers.adapter import Lora
from compiler.layers.arguments import Configured, real, show
from compiler.layers.parameters import Group, Parameter
from compiler.layers.values import Param
from compiler.network import Network, Node, ancestors
from compiler.sizes import most_elements
from compiler.syntax import ast
from compiler.training.optimizers import Optimizer, Sgd
from compiler.training.schedules import Schedule
from compiler.training.settings import NO_BUDGET, Settings, Training

SETTINGS = ("batch", "loss", *(name for name in signature_of(Training) if name != "batch"))

_FAMILIES: dict[str, type[Configured]] = {
    "optimizer": Optimizer,
    "schedule": Schedule,
    "adapter": Lora,
}
_REQUIRED = {"batch": "32", "loss": "cross_entropy", "optimizer": "adam(lr=1e-3)"}
_read_share = real("above 0 and at most 1", lambda share: 0 < share <= 1)


def read_settings(train: ast.Train, evaluator: Evaluator) -> Settings | None:
    """All but the loss and the groups, which need the model. None if the section has errors."""
    report, values = evaluator.report, {}
    given = {setting.name.text for setting in train.settings}
    for setting in train.settings:
        name = setting.name.text
        if name not in SETTINGS:
            help = suggest(name, SETTINGS, "settings")
            if name in ("lr", "learning_rate"):
                help = "the optimizer takes it: optimizer = adam(lr=1e-3)"
            report.add(setting.name.span, f"unknown setting `{name}`", help)
        elif name != "loss":
            with suppress(AlreadyReported):
                values[name] = _read_setting(name, setting.value, evaluator)
    only_predicts = given and given <= signature_of(Settings).keys() and not train.groups
    missing = [] if only_predicts else [name for name in _REQUIRED if name not in given]
    if missing and given <= set(SETTINGS):  # else it is likely misspelled, and reported
        message = f"`train` needs {' and '.join(f'`{name}`' for name in missing)}"
        help = "add " + "; ".join(f"{name} = {_REQUIRED[name]}" for name in missing)
        report.add(train.span, message, help)
    if missing or len(values) < len(given - {"loss"}):
        return None
    if only_predicts or values.get("predict_only"):
        return Settings(**{name: values[name] for name in signature_of(Settings) if name in values})
    return Training(**{"update": (), **values} if "adapter" in values else values)


def _read_setting(name: str, value: ast.Expression, evaluator: Evaluator) -> Any:
    if name in _FAMILIES:
        kinds = _FAMILIES[name].kinds()
        call = as_call(value)
        if call is None:
            evaluator.report.fail(value.span, f"`{name}` must be one of {', '.join(kinds)}")
        if call.callee.text not in kinds:
            help = suggest(call.callee.text, kinds, "choices")
            evaluator.report.fail(call.callee.span, f"unknown {name} `{call.callee.text}`", help)
        return construct(kinds[call.callee.text], call, evaluator)
    if isinstance(value, ast.Name) and value.text not in evaluator.constants:
        lifts_budget = name in ("memory", "flash") and value.text == NO_BUDGET
        if lifts_budget or name in ("precision", "frozen", "pixels", "sounds", "monitor"):
            value = ast.Literal(value.span, value.text)
    return evaluator.read(value, f"`{name}`", partial(Training.read_argument, name))


def written_setting(train: ast.Train | ast.Section, name: str) -> Any:
    """A setting's expression, or the section itself where the setting is left out."""
    return next((setting.value for setting in train.settings if setting.name.text == name), train)


def select_updated(train: ast.Train, network: Network, report: Report) -> None:
    """Mark the adapters and the parameters that `update` names, if the loss has their gradients."""
    training, objective, nodes = network.training, network.objective, network.all_nodes
    assert training
    written, learnable = written_setting(train, "update"), _learnable(network)
    if len(training.update) > limits.PATTERNS:
        report.stop(written.span, f"`update` has at most {limits.PATTERNS} patterns")
    if not learnable:
        report.stop(
            train.span, "the model has no parameters to train", "remove the `train` section"
        )
    matched = {parameter for parameter in learnable.values() if parameter.is_adapter}
    for index, pattern in enumerate(training.update):
        matched.update(matches := matching(pattern, learnable))
        if not matches:
            place = written.items[index] if isinstance(written, ast.List) else written
            report_unmatched(pattern, place.span, learnable, report)
    outputs = list(network.outputs.values())
    roots = [objective.value] if objective else outputs  # the loss may have had an error
    reached = ancestors(roots, nodes, lambda node, source: node.layer.passes_gradient(source))
    live = ancestors(roots + outputs, nodes)
    for node in nodes:
        for parameter in node.parameters.values():
            if parameter.is_statistic:
                parameter.is_updated |= node in live and node.parameters["weight"] in matched
            else:
                parameter.is_updated |= node in reached and parameter in matched
    if objective and matched and not any(parameter.is_trained for parameter in matched):
        message = "the loss depends on none of the parameters to train"
        help = "check the `<-` sources that lead to it, and any `detach` or comparison"
        chosen_by = written if training.update else written_setting(train, "adapter")
        report.add(chosen_by.span, message, help)
    _check_batch_statistics(nodes, training.batch, report)


def assign_groups(train: ast.Train, network: Network, evaluator: Evaluator) -> list[str]:
    """Give each parameter the values of the groups that match it. Returns the warnings."""
    report, learnable, warnings = evaluator.report, _learnable(network), []
    read_patterns, count = partial(Training.read_argument, "update"), 0
    causes: dict[Parameter, Span] = {}  # the pattern that gave each its share of channels
    for group in train.groups:
        with suppress(AlreadyReported):
            patterns = {
                pattern: written.span
                for written in group.patterns
                for pattern in evaluator.read(written, "a group's pattern", read_patterns)
            }
            if (count := count + len(patterns)) > limits.PATTERNS:
                report.stop(group.span, f"groups have at most {limits.PATTERNS} patterns in all")
            values = _group_values(group, network, evaluator)
            matches = {pattern: matching(pattern, learnable) for pattern in patterns}
            for pattern, span in patterns.items():
                for parameter in matches[pattern]:
                    parameter.group = parameter.group._replace(**values)
                    if "channels" in values:
                        causes[parameter] = span
                if not any(matches.values()):
                    report_unmatched(pattern, span, learnable, report)
                elif not matches[pattern]:
                    warnings.append(f"warning: {show(pattern)} at {span} matches no parameter")
    return warnings + _check_shares(causes, network, report)


def _check_shares(causes: Mapping[Parameter, Span], network: Network, report: Report) -> list[str]:
    """Returns a warning for each pattern whose share meets nothing that trains."""
    layers = (node.layer for node in network.all_nodes)
    declared = {layer.parameter for layer in layers if isinstance(layer, Param)}
    declared -= {one for node in network.nodes for own, one in node.parameters.items() if own}
    for one, span in causes.items():
        if one in declared and one.is_trained and len(one.shape) > 1 and one.group.channels != 1:
            message = f"`{one.name}` belongs to no layer, so none of its axes is known as channels"
            help = f"train all of it with a later `for {show(one.name)} {{ channels = 1 }}`"
            report.add(span, message, help)
    useful = {span for one, span in causes.items() if one.is_trained}
    return [
        f"warning: `channels` changes nothing at {span}: no parameter that matches is trained"
        for span in dict.fromkeys(causes.values())
        if span not in useful
    ]


def _group_values(
    group: ast.ParameterGroup, network: Network, evaluator: Evaluator
) -> dict[str, float]:
    report, values = evaluator.report, dict[str, float]()
    for setting in group.settings:
        name, span = setting.name.text, setting.name.span
        if name not in Group._fields:
            help = suggest(name, Group._fields, "choices")
            report.fail(span, f"a parameter group cannot set `{name}`", help)
        if name in values:
            report.fail(span, f"`{name}` is defined twice")
        if name == "lr" and network.training and not network.training.optimizer.lr:
            message = "a group's rate is scaled as the optimizer's is, which must then be above 0"
            report.fail(span, message, "to train only some parameters, list them in `update`")
        read = _read_share if name == "channels" else partial(Sgd.read_argument, name)
        values[name] = evaluator.read(setting.value, f"`{name}`", read)
    return values


def _learnable(network: Network) -> dict[str, Parameter]:
    return {name: one for name, one in network.parameters.items() if not one.is_statistic}


def matching(pattern: str, parameters: Mapping[str, Parameter]) -> list[Parameter]:
    return [parameters[name] for name in filter(re.compile(translate(pattern)).match, parameters)]


def report_unmatched(pattern: str, span: Span, known: Collection[str], report: Report) -> None:
    names = list(known)
    scopes = dict.fromkeys(f"{name.partition('.')[0]}.*" for name in names)
    help = did_you_mean(pattern, [*scopes, *names]) or f"names run from {names[0]} to {names[-1]}"
    if any(name.startswith(f"{pattern}.") for name in names):
        help = f"did you mean `{pattern}.*`?"
    report.add(span, f"the pattern {show(pattern)} matches no trainable parameter", help)


def _check_batch_statistics(nodes: Sequence[Node], batch: int, report: Report) -> None:
    for node in nodes:
        if node.uses_batch_statistics and batch * most_elements(node.shape[1:]) == 1:
            report.add(
                node.span,
                f"`batch_norm` cannot train on {show(node.shape)} at batch 1: one value a channel",
                "raise `batch`, use `layer_norm` or `group_norm`, or leave it out of `update`",
            )
