"""From a syntax tree to the layer graph. Every mistake that a spec can hold is found here."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from compiler.elaborate.adapters import Adapting, WeightsTied
from compiler.elaborate.definitions import gather
from compiler.elaborate.expansion import Expansion
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.graph import NetworkDraft
from compiler.elaborate.lengths import Findings, LengthsShared, LengthsTied, least_lengths
from compiler.elaborate.objective import LossFormula
from compiler.elaborate.one_hot import count_compared_classes
from compiler.elaborate.outputs import check_outputs, idle_warnings, unused_warnings
from compiler.elaborate.report import AlreadyReported, Report, Stopped
from compiler.elaborate.sections import check_columns, prepare_redrawing, read_section
from compiler.elaborate.train import assign_groups, read_settings, select_updated, written_setting
from compiler.network import Network
from compiler.syntax import ast, parse
from compiler.training.sections import Data, Pretrained
from compiler.training.settings import Settings
from runtime.executors.base import OUTPUT


def read_network(
    text: str, filename: str = "<spec>", overrides: Mapping[str, str] | None = None
) -> Network:
    return elaborate(parse(text, filename), overrides)


def elaborate(
    file: ast.File, overrides: Mapping[str, str] | None = None, checks_loss: bool = True
) -> Network:
    """Expand the model and infer every shape. Raises SpecError with all the mistakes found."""
    findings = Findings()
    while True:
        report, network = Report(), None
        try:
            with suppress(Stopped):
                network = _attempt(file, overrides or {}, findings, report, checks_loss)
        except LengthsTied as tie:
            # Each round leaves one length fewer, and a model has only a few.
            findings.ties[tie.replaced.name] = tie.kept.name
            continue
        except LengthsShared as shared:
            findings.shared |= shared.names
            continue
        except WeightsTied as tied:
            findings.tied_weights |= tied.names
            continue
        report.raise_errors()
        assert network is not None
        return network


def _attempt(
    file: ast.File,
    overrides: Mapping[str, str],
    findings: Findings,
    report: Report,
    checks_loss: bool,
) -> Network | None:
    definitions = gather(file, overrides, report)
    train, evaluator = definitions.train, Evaluator(report, definitions.constants)
    settings = read_settings(train, evaluator) if train else Settings()
    pretrained = read_section(Pretrained, definitions.sections, evaluator)
    data = read_section(Data, definitions.sections, evaluator) or Data()
    adapting = Adapting(settings.adapter if settings else None, findings.tied_weights)
    graph = NetworkDraft(report, settings.batch if settings else 1, findings, adapting)
    expansion = Expansion(definitions, graph, report)
    outputs = expansion.expand_model()
    nodes = tuple(graph.nodes)
    if not outputs or not check_outputs(outputs, graph):
        return None
    objective, loss = None, LossFormula(graph, expansion.scope, outputs.get(OUTPUT), checks_loss)
    sets_loss_aside = bool(settings and settings.predict_only)
    if train and not sets_loss_aside and (written := written_setting(train, "loss")) is not train:
        with suppress(AlreadyReported):
            objective = loss.objective(written)
    if expansion.is_incomplete or not settings:
        return None
    if train and settings.adapter:
        adapting.check(written_setting(train, "adapter"), report)
    count_compared_classes(graph)
    fed = (*graph.inputs, *(graph.targets if objective else ()))
    needed = (
        node.shape + node.layer.positive_sizes(*(source.shape for source in node.sources))
        for node in graph.nodes
    )
    least = least_lengths(
        size for shape in (*(one.shape for one in fed), *needed) for size in shape
    )
    network = Network(
        name=definitions.model.name.text,
        inputs=tuple(graph.inputs),
        targets=fed[len(graph.inputs) :],
        nodes=nodes,
        outputs=outputs,
        checkpoints=tuple(sorted(expansion.checkpoints, key=lambda run: (run.start, -run.stop))),
        settings=settings,
        objective=objective,
        constants=definitions.constants,
        pretrained=pretrained,
        data=data,
        least_lengths={
            name: least[name] for name in least_lengths(size for one in fed for size in one.shape)
        },
    )
    if pretrained:
        prepare_redrawing(definitions.sections["pretrained"], pretrained, network, report)
    if "data" in definitions.sections:
        check_columns(definitions.sections["data"], network, report)
    notes = (
        loss.notes + ([] if sets_loss_aside else unused_warnings(network)) + idle_warnings(network)
    )
    if train and network.training:
        select_updated(train, network, report)
        notes += assign_groups(train, network, evaluator)
    if train and settings.pixels and not network.byte_images:
        message = "`pixels` needs an image: an f32 input of a fixed [channels, height, width]"
        report.stop(written_setting(train, "pixels").span, message)
    if train and settings.sounds == "int16" and not network.int16_sounds:
        message = "`sounds` needs a sound: an input that `log_mel` reads, or a `sample_rate`"
        report.stop(written_setting(train, "sounds").span, message)
    if settings.frozen not in (None, "f32") and not network.frozen_matrices:
        notes.append(f"warning: `frozen = {settings.frozen}` changes nothing: no matrix is frozen")
    return replace(network, notes=tuple(notes))
