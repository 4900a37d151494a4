"""Reads the `pretrained` and `data` sections."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from compiler.diagnostics import suggest
from compiler.elaborate.calls import Kind, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported
from compiler.syntax import ast


def read_section(
    kind: type[Kind], sections: Mapping[str, ast.Section], evaluator: Evaluator
) -> Kind | None:
    """None if the spec has no such section, or it has errors."""
    if (section := sections.get(kind.name)) is None:
        return None
    report, signature, values = evaluator.report, signature_of(kind), {}
    for setting in section.settings:
        name = setting.name.text
        with suppress(AlreadyReported):
            if name not in signature:
                help = suggest(name, signature, "settings")
                report.fail(setting.name.span, f"`{kind.name}` has no setting `{name}`", help)
            reader = partial(kind.read_argument, name)
            values[name] = evaluator.read(setting.value, f"`{name}`", reader)
    if len(values) < len(section.settings):
        return None
    if missing := [name for name in signature if signature[name] and name not in values]:
        report.add(section.span, f"`{kind.name}` needs `{missing[0]}`")
        return None
    return kind(**values)
