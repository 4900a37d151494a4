"""Reads the `pretrained` and `data` sections."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from compiler import limits
from compiler.diagnostics import suggest
from compiler.elaborate.calls import Kind, signature_of
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.report import AlreadyReported, Report
from compiler.elaborate.train import matching, report_unmatched, written_setting
from compiler.layers.dense import Dense
from compiler.layers.embedding import Embedding
from compiler.layers.parameters import Constant, Normal
from compiler.network import Network
from compiler.syntax import ast
from compiler.training.sections import Pretrained
from runtime.errors import UserError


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


def check_columns(section: ast.Section, network: Network, report: Report) -> None:
    """A described table's columns must fill the model's inputs."""
    if not network.data.describes_columns:
        return
    # These load NumPy, which other specs need not wait for.
    from runtime.data.slots import Slot
    from runtime.data.tables.layout import Layout

    layout = Layout.of(vars(network.data))
    inputs = [
        Slot(
            one.name,
            one.dtype == "int32",
            tuple(size if isinstance(size, int) else str(size) for size in one.shape),
            None if any(one.limits) else one.index_limit,
        )
        for one in network.inputs
    ]
    try:
        layout.roles(inputs)
    except UserError as error:
        message, _, help = str(error).partition("\nhelp: ")
        report.add(section.span, message, help or None)


def prepare_redrawing(
    section: ast.Section, pretrained: Pretrained, network: Network, report: Report
) -> None:
    """Check `reinit`, and give the parameters that may be drawn afresh Transformers' start."""
    span = written_setting(section, "reinit").span
    if not network.parameters:
        report.stop(section.span, "the model has no parameters to take from a source")
    if len(pretrained.reinit) > limits.PATTERNS:
        report.stop(span, f"`reinit` has at most {limits.PATTERNS} patterns")
    for pattern in pretrained.reinit:
        if not matching(pattern, network.parameters):
            report_unmatched(pattern, span, network.parameters, report)
    if pretrained.init_std is None:
        return
    for node in network.nodes:
        if isinstance(node.layer, Dense | Embedding) and node.layer.weight is None:
            for name, parameter in node.parameters.items():
                if not parameter.is_adapter:
                    parameter.initial = (
                        Constant(0) if name == "bias" else Normal(pretrained.init_std)
                    )
