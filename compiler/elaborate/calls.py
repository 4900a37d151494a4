"""Matches a call's arguments to what it calls."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import partial
from typing import NoReturn, TypeVar

from compiler.diagnostics import suggest
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported, Report
from compiler.layers.arguments import Configured, Refusal
from compiler.layers.attention import Attend
from compiler.syntax import ast

Kind = TypeVar("Kind", bound=Configured)
Signature = Mapping[str, bool]  # each argument in order, and whether it is required

# What PyTorch calls the arguments that have other names here.
_PYTORCH_NAMES = {
    "kernel_size": "kernel",
    "out_channels": "out",
    "out_features": "out",
    "hidden_size": "hidden",
    "num_layers": "layers",
    "num_heads": "heads",
    "num_groups": "groups",
    "scale_factor": "scale",
    "negative_slope": "slope",
    "learning_rate": "lr",
    "dim": "axis",
    "keepdims": "keepdim",
    "is_causal": "causal",
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "on",
}


def signature_of(callee: type[Configured] | ast.Block) -> Signature:
    if isinstance(callee, ast.Block):
        return {parameter.name.text: parameter.default is None for parameter in callee.parameters}
    return {field.name: field.default is MISSING for field in fields(callee)}


def as_call(value: ast.Expression) -> ast.Call | None:
    if isinstance(value, ast.Name):
        return ast.Call(value.span, value, ())
    return value if isinstance(value, ast.Call) else None


def bind(call: ast.Call, signature: Signature, report: Report) -> dict[str, ast.Expression]:
    """The given arguments by name."""
    callee, names = call.callee.text, list(signature)
    usage = f"the call is {callee}({', '.join(names)})" if names else None
    report.spend(call.span, len(names))
    bound: dict[str, ast.Expression] = {}
    for position, argument in enumerate(call.arguments):
        if argument.name:
            name = argument.name.text
            if name not in signature:
                help = suggest(_PYTORCH_NAMES.get(name, name), names, "arguments")
                if callee == "attention" and name in signature_of(Attend):
                    help = f"`attend` has `{name}`: make q, k and v with `dense`, and give it those"
                report.fail(argument.name.span, f"`{callee}` has no argument `{name}`", help)
            if name in bound:
                report.fail(argument.span, f"`{name}` is given twice", usage)
        elif position and call.arguments[position - 1].name:
            report.fail(argument.span, "an argument without a name follows a named one", usage)
        elif position >= len(names):
            most = f"at most {len(names)}" if names else "no"
            report.fail(
                argument.span, f"`{callee}` takes {most} argument{'s' * (len(names) != 1)}", usage
            )
        else:
            name = names[position]
        bound[name] = argument.value
    if missing := [f"`{name}`" for name in names if signature[name] and name not in bound]:
        report.fail(call.span, f"`{callee}` needs {' and '.join(missing)}", usage)
    return bound


def construct(kind: type[Kind], call: ast.Call, evaluator: Evaluator) -> Kind:
    """Make a layer, loss, optimizer or schedule from its call."""
    bound = bind(call, signature_of(kind), evaluator.report)
    arguments = {}
    for name, value in bound.items():
        with suppress(AlreadyReported):
            arguments[name] = evaluator.read(value, f"`{name}`", partial(kind.read_argument, name))
    if len(arguments) < len(bound):
        raise AlreadyReported
    try:
        return kind(**arguments)
    except Refusal as refusal:
        blame(refusal, kind, call, evaluator.report)


def blame(
    refusal: Refusal, kind: type[Configured], call: ast.Call, report: Report, *notes: str
) -> NoReturn:
    """Report a refusal at the argument that it names, or else at the whole call."""
    culprit = bind(call, signature_of(kind), report).get(refusal.argument or "", call)
    report.fail(culprit.span, refusal.message, refusal.help, *notes)
