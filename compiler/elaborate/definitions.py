"""Gathers a file's top-level items, with the command line's overrides applied."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from compiler.diagnostics import Source, Span, did_you_mean, suggest
from compiler.elaborate.calls import bind, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported, Report
from compiler.layers import LAYERS
from compiler.layers.arguments import Value
from compiler.syntax import ast, parse_override
from compiler.training.settings import Training

Named = TypeVar("Named", ast.Binding, ast.Block, ast.BlockParameter)

SETTING_PREFIX = "train."  # in an override's name: the setting, even if a constant shares its name

_KEYWORDS = ("input", "repeat", "residual", "checkpoint")
_PYTORCH_LAYERS = {"linear": "dense", "multiheadattention": "attention", "permute": "transpose"}


@dataclass(frozen=True)
class Definitions:
    constants: dict[str, Value | None]
    blocks: Mapping[str, ast.Block]
    model: ast.Model
    train: ast.Train | None


def gather(file: ast.File, overrides: Mapping[str, str], report: Report) -> Definitions:
    lets = _by_name((item for item in file.items if isinstance(item, ast.Binding)), report)
    blocks = _by_name((item for item in file.items if isinstance(item, ast.Block)), report)
    models = [item for item in file.items if isinstance(item, ast.Model)]
    trains = [item for item in file.items if isinstance(item, ast.Train)]
    for extra in models[1:]:
        report.add(extra.name.span, "a file has only one model", "make the other one a block")
    for second in trains[1:]:
        report.add(second.span, "a file has only one `train` section")
    settings = _by_name(trains[0].settings if trains else (), report)
    _override(lets, settings, overrides, bool(trains), report)
    constants = _evaluate_constants(lets.values(), report)
    for block in blocks.values():
        _by_name(block.parameters, report)
        if block.name.text in LAYERS or block.name.text in _KEYWORDS:
            report.add(block.name.span, f"`{block.name.text}` is built in", "rename the block")
    if not models:
        help = "add one: model NAME { input x: f32[...]; ... }"
        report.stop(Span(file.span.source, 0, 0), "the file has no model", help)
    for body in (models[0].body, *(block.body for block in blocks.values())):
        _check_calls(body, blocks, report, may_declare_inputs=body is models[0].body)
    train = ast.Train(trains[0].span, tuple(settings.values())) if trains else None
    return Definitions(constants, blocks, models[0], train)


def _by_name(items: Iterable[Named], report: Report) -> dict[str, Named]:
    found: dict[str, Named] = {}
    for item in items:
        name = item.name
        first = found.setdefault(name.text, item)
        if first is not item:
            note = f"the first is at {first.name.span}"
            report.add(name.span, f"`{name.text}` is defined twice", None, note)
        elif name.text in ("true", "false"):
            report.add(name.span, f"`{name.text}` is a value, and cannot be a name")
    return found


def _override(
    lets: dict[str, ast.Binding],
    settings: dict[str, ast.Binding],
    overrides: Mapping[str, str],
    trains: bool,
    report: Report,
) -> None:
    known_settings = signature_of(Training)
    for key in sorted(overrides, key=lambda key: key.startswith(SETTING_PREFIX)):
        text, written = key.removeprefix(SETTING_PREFIX), overrides[key]
        name = ast.Name(Span(Source("--set", f"{key}={written}"), 0, len(key)), text)
        is_constant = key in lets
        if not is_constant and text not in known_settings:
            help = did_you_mean(text, [*lets, *known_settings]) or suggest(text, lets, "constants")
            report.add(name.span, f"`{key}` is neither a constant nor a `train` setting", help)
        elif not is_constant and not trains:
            report.add(name.span, f"cannot set `{text}`: the spec has no `train` section")
        else:
            binding = ast.Binding(name.span, name, parse_override(text, written))
            # With `let batch = 8` and `batch = 2 * batch`, the setting follows the constant.
            if is_constant:
                lets[text] = binding
            if not is_constant or (text in settings and text not in _names(settings[text].value)):
                settings[text] = binding


def _names(node: ast.Expression) -> Iterator[str]:
    """The constants that an expression mentions."""
    parts: Iterable[ast.Expression] = ()
    match node:
        case ast.Name():
            yield node.text
        case ast.List():
            parts = node.items
        case ast.Arithmetic():
            parts = (node.first, *(operand for _, operand in node.rest))
        case ast.Call():
            parts = (argument.value for argument in node.arguments)
    for part in parts:
        yield from _names(part)


def _evaluate_constants(lets: Iterable[ast.Binding], report: Report) -> dict[str, Value | None]:
    constants: dict[str, Value | None] = {}
    for let in lets:
        value = None
        with suppress(AlreadyReported):
            value = Evaluator(report, constants).evaluate(let.value)
        constants[let.name.text] = value
    return constants


def _check_calls(
    group: ast.Group, blocks: Mapping[str, ast.Block], report: Report, may_declare_inputs: bool
) -> None:
    """Find what is wrong without expanding, so in unused blocks and in `repeat 0` too."""
    allowed = {entry.span for entry in group.entries if may_declare_inputs}
    for entry in group.walk():
        match entry:
            case ast.Input() if entry.span not in allowed:
                report.add(
                    entry.span, "an input belongs directly in the model, not in a group or a block"
                )
            case ast.Statement(thing=ast.Call() as call):
                _check_call(call, blocks, report)


def _check_call(call: ast.Call, blocks: Mapping[str, ast.Block], report: Report) -> None:
    name = call.callee.text
    if callee := LAYERS.get(name) or blocks.get(name):
        with suppress(AlreadyReported):
            bind(call, signature_of(callee), report)
    else:
        help = did_you_mean(_PYTORCH_LAYERS.get(name.lower(), name), [*LAYERS, *blocks])
        report.add(call.callee.span, f"unknown layer or block `{name}`", help)
