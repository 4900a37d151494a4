"""Reads the `train` section, and checks it against the model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import translate
from functools import partial
from typing import Any

from compiler import limits
from compiler.diagnostics import did_you_mean, suggest
from compiler.elaborate.calls import blame, construct, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.graph import ancestors
from compiler.elaborate.loss import find_scores
from compiler.elaborate.report import AlreadyReported, Report
from compiler.layers.arguments import Configured, Refusal, show
from compiler.layers.normalization import BatchNorm
from compiler.network import Input, Node, Scores
from compiler.sizes import most_elements
from compiler.syntax import ast
from compiler.training.losses import Loss
from compiler.training.optimizers import Optimizer
from compiler.training.schedules import Schedule
from compiler.training.settings import Training

_FAMILIES: dict[str, type[Configured]] = {
    "loss": Loss,
    "optimizer": Optimizer,
    "schedule": Schedule,
}
_EXAMPLES = {"batch": "32", "loss": "cross_entropy", "optimizer": "adam(lr=1e-3)"}


def read_training(train: ast.Train, evaluator: Evaluator) -> Training | None:
    """None if the section has errors."""
    report, signature = evaluator.report, signature_of(Training)
    values = {}
    for setting in train.settings:
        name = setting.name.text
        if name not in signature:
            help = suggest(name, signature, "settings")
            if name in ("lr", "learning_rate"):
                help = "the optimizer takes it: optimizer = adam(lr=1e-3)"
            report.add(setting.name.span, f"unknown setting `{name}`", help)
            continue
        with suppress(AlreadyReported):
            values[name] = _read_setting(name, setting.value, evaluator)
    given = {setting.name.text for setting in train.settings}
    missing = [name for name, is_required in signature.items() if is_required and name not in given]
    if missing and given <= signature.keys():  # else it is likely misspelled, and reported
        message = f"`train` needs {' and '.join(f'`{name}`' for name in missing)}"
        help = "add " + "; ".join(f"{name} = {_EXAMPLES[name]}" for name in missing)
        report.add(train.span, message, help)
    return None if missing or len(values) < len(given) else Training(**values)


def _read_setting(name: str, value: ast.Expression, evaluator: Evaluator) -> Any:
    if name in _FAMILIES:
        kinds = _FAMILIES[name].kinds()
        call = _as_call(value)
        if call is None:
            evaluator.report.fail(value.span, f"`{name}` must be one of {', '.join(kinds)}")
        if call.callee.text not in kinds:
            help = suggest(call.callee.text, kinds, "choices")
            evaluator.report.fail(call.callee.span, f"unknown {name} `{call.callee.text}`", help)
        return construct(kinds[call.callee.text], call, evaluator)
    if (
        name == "precision"
        and isinstance(value, ast.Name)
        and value.text not in evaluator.constants
    ):
        value = ast.Literal(value.span, value.text)
    return evaluator.read(value, f"`{name}`", partial(Training.read_argument, name))


def _as_call(value: ast.Expression) -> ast.Call | None:
    if isinstance(value, ast.Name):
        return ast.Call(value.span, value, ())
    return value if isinstance(value, ast.Call) else None


def check_loss(
    train: ast.Train, loss: Loss, nodes: Sequence[Node], output: Input | Node, report: Report
) -> Scores | None:
    """What the loss reads, unless that is the output."""
    call = _as_call(_setting(train, "loss"))
    assert call is not None
    with suppress(AlreadyReported):
        try:
            loss.target(output.shape)
        except Refusal as refusal:
            blame(refusal, type(loss), call, report, f"the model's output is {show(output.shape)}")
        return find_scores(loss, call.span, nodes, output, report)
    return None


def select_trained(
    train: ast.Train,
    training: Training,
    nodes: Sequence[Node],
    output: Input | Node,
    report: Report,
) -> frozenset[str]:
    """The parameters that `update` names and that the output depends on."""
    written = _setting(train, "update")
    if len(training.update) > limits.UPDATE_PATTERNS:
        report.stop(written.span, f"`update` has at most {limits.UPDATE_PATTERNS} patterns")
    owners = {
        f"{node.path}.{name}": node
        for node in nodes
        for name, parameter in node.parameters.items()
        if not parameter.is_statistic
    }
    if not owners:
        report.stop(
            train.span, "the model has no parameters to train", "remove the `train` section"
        )
    matched: set[str] = set()
    for index, pattern in enumerate(training.update):
        matches = list(filter(re.compile(translate(pattern)).match, owners))
        matched.update(matches)
        if not matches:
            place = written.items[index] if isinstance(written, ast.List) else written
            message = f"the pattern {show(pattern)} matches no trainable parameter"
            report.add(place.span, message, _better_pattern(pattern, list(owners)))
    live = ancestors(output, nodes)
    trained = frozenset(name for name in matched if owners[name] in live)
    if matched and not trained:
        message = "the output depends on none of the parameters to train"
        report.add(written.span, message, "check the `<-` sources that lead to the last statement")
    _check_batch_statistics(nodes, trained, training.batch, report)
    return trained


def _setting(train: ast.Train, name: str) -> Any:
    """A setting's expression, or the section itself where the setting is left out."""
    return next((setting.value for setting in train.settings if setting.name.text == name), train)


def _better_pattern(pattern: str, names: Sequence[str]) -> str:
    scopes = dict.fromkeys(f"{name.partition('.')[0]}.*" for name in names)
    if any(name.startswith(f"{pattern}.") for name in names):
        return f"did you mean `{pattern}.*`?"
    return did_you_mean(pattern, [*scopes, *names]) or f"names run from {names[0]} to {names[-1]}"


def _check_batch_statistics(
    nodes: Sequence[Node], trained: frozenset[str], batch: int, report: Report
) -> None:
    for node in nodes:
        is_trained_norm = isinstance(node.layer, BatchNorm) and f"{node.path}.weight" in trained
        if is_trained_norm and batch * most_elements(node.shape[1:]) == 1:
            report.add(
                node.span,
                f"`batch_norm` cannot train on {show(node.shape)} at batch 1: one value a channel",
                "raise `batch`, use `layer_norm` or `group_norm`, or leave it out of `update`",
            )
