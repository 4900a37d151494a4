"""Gathers a file's top-level items, with the command line's overrides applied."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from compiler.diagnostics import Source, Span, did_you_mean, suggest
from compiler.elaborate.calls import bind, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported, Report
from compiler.elaborate.train import SETTINGS
from compiler.layers import LAYERS
from compiler.layers.arguments import Value
from compiler.syntax import ast, parse_override
from compiler.training.sections import SECTIONS
from compiler.training.settings import Settings

Named = TypeVar("Named", ast.Binding, ast.Block, ast.BlockParameter)

SETTING_PREFIX = "train."  # in an override's name: the setting, even if a constant shares its name

# The names that no block may have. A block takes the place of any other built-in.
_RESERVED = """
    input repeat residual checkpoint dense conv1d conv2d conv_transpose2d max_pool1d max_pool2d
    avg_pool1d avg_pool2d global_avg_pool upsample batch_norm layer_norm rms_norm group_norm
    normalize dropout embedding position_embedding lstm gru attention relu relu6 leaky_relu gelu
    silu tanh sigmoid hardswish softmax log_softmax flatten reshape transpose mean last add mul
    concat
"""
_PYTORCH_LAYERS = {"linear": "dense", "multiheadattention": "attention", "permute": "transpose"}


@dataclass(frozen=True)
class Definitions:
    constants: dict[str, Value | None]
    blocks: Mapping[str, ast.Block]
    model: ast.Model
    train: ast.Train | None
    sections: Mapping[str, ast.Section]  # the others, by name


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
    others = {key: text for key, text in overrides.items() if not _section_of(key)}
    _override(lets, settings, others, bool(trains), report)
    sections = _gather_sections(file, overrides, report)
    constants = _evaluate_constants(lets.values(), report)
    for block in blocks.values():
        _by_name(block.parameters, report)
        if block.name.text in _RESERVED.split():
            report.add(block.name.span, f"`{block.name.text}` is built in", "rename the block")
    if not models:
        help = "add one: model NAME { input x: f32[...]; ... }"
        report.stop(Span(file.span.source, 0, 0), "the file has no model", help)
    for body in (models[0].body, *(block.body for block in blocks.values())):
        _check_calls(body, blocks, report, may_declare_inputs=body is models[0].body)
    train = replace(trains[0], settings=tuple(settings.values())) if trains else None
    if settings and not train:
        train = ast.Train(models[0].name.span, tuple(settings.values()))
    return Definitions(constants, blocks, models[0], train, sections)


def _section_of(key: str) -> str | None:
    """The section that an override such as `data.label` is for."""
    section, dot, _ = key.partition(".")
    return section if dot and section in SECTIONS else None


def _override_name(key: str, written: str, name: str) -> ast.Name:
    return ast.Name(Span(Source("--set", f"{key}={written}"), 0, len(key)), name)


def _gather_sections(
    file: ast.File, overrides: Mapping[str, str], report: Report
) -> dict[str, ast.Section]:
    sections: dict[str, ast.Section] = {}
    for item in file.items:
        if isinstance(item, ast.Section) and sections.setdefault(item.name, item) is not item:
            report.add(item.span, f"a file has only one `{item.name}` section")
    settings = {title: _by_name(section.settings, report) for title, section in sections.items()}
    for key, written in overrides.items():
        if title := _section_of(key):
            name = _override_name(key, written, key.partition(".")[2])
            sections.setdefault(title, ast.Section(name.span, title, ()))
            binding = ast.Binding(name.span, name, parse_override(key, written))
            settings.setdefault(title, {})[name.text] = binding
    return {
        title: replace(section, settings=tuple(settings[title].values()))
        for title, section in sections.items()
    }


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
    for key in sorted(overrides, key=lambda key: key.startswith(SETTING_PREFIX)):
        text, written = key.removeprefix(SETTING_PREFIX), overrides[key]
        name = _override_name(key, written, text)
        is_constant = key in lets
        if not is_constant and text not in SETTINGS:
            help = _group_advice(text) or did_you_mean(text, [*lets, *SETTINGS])
            help = help or suggest(text, lets, "constants")
            report.add(name.span, f"`{key}` is neither a constant nor a `train` setting", help)
        elif not is_constant and not trains and text not in signature_of(Settings):
            report.add(name.span, f"cannot set `{text}`: the spec has no `train` section")
        else:
            binding = ast.Binding(name.span, name, parse_override(text, written))
            # With `let batch = 8` and `batch = 2 * batch`, the setting follows the constant.
            if is_constant:
                lets[text] = binding
            uses = ast.names_in(settings[text].value) if text in settings else ()
            if not is_constant or (text in settings and all(one.text != text for one in uses)):
                settings[text] = binding


def _group_advice(name: str) -> str | None:
    """No override reaches a parameter group."""
    if name != "channels" and not name.startswith("for "):
        return None
    return (
        'write `for "PATTERN" { channels = 0.25 }` in a spec\'s `train` section, and build that '
        "with `--params ARTIFACT` to keep trained weights"
    )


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
            case ast.Input() | ast.Output() if entry.span not in allowed:
                kind = entry.keyword if isinstance(entry, ast.Input) else "output"
                title = f"{'a' if kind == 'target' else 'an'} {kind}"
                message = f"{title} belongs directly in the model, not in a group or a block"
                report.add(entry.span, message)
            case ast.Statement(thing=ast.Call() as call):
                _check_call(call, blocks, report)


def _check_call(call: ast.Call, blocks: Mapping[str, ast.Block], report: Report) -> None:
    name = call.callee.text
    if callee := blocks.get(name) or LAYERS.get(name):
        with suppress(AlreadyReported):
            bind(call, signature_of(callee), report)
    elif name == "reuse":
        match call.arguments:
            case [ast.Argument(name=None, value=ast.Name())]:
                return
        report.add(call.span, "`reuse` takes one label", "write reuse(encoder) <- other_input")
    else:
        help = did_you_mean(_PYTORCH_LAYERS.get(name.lower(), name), [*LAYERS, *blocks, "reuse"])
        report.add(call.callee.span, f"unknown layer or block `{name}`", help)
