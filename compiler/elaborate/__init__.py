"""From a syntax tree to the layer graph. Every mistake that a spec can hold is found here."""

from collections.abc import Mapping
from contextlib import suppress

from compiler.elaborate.definitions import gather
from compiler.elaborate.expansion import Expansion
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.graph import Graph
from compiler.elaborate.lengths import LengthsTied, least_lengths
from compiler.elaborate.loss import loss_notes
from compiler.elaborate.report import Report, Stopped
from compiler.elaborate.train import check_loss, read_training, select_trained
from compiler.network import PREDICTION_BATCH, Network
from compiler.syntax import ast, parse


def read_network(
    text: str, filename: str = "<spec>", overrides: Mapping[str, str] | None = None
) -> Network:
    return elaborate(parse(text, filename), overrides)


def elaborate(
    file: ast.File, overrides: Mapping[str, str] | None = None, checks_loss: bool = True
) -> Network:
    """Expand the model and infer every shape. Raises SpecError with all the mistakes found."""
    ties: dict[str, str] = {}
    while True:
        report, network = Report(), None
        try:
            with suppress(Stopped):
                network = _attempt(file, overrides or {}, ties, report, checks_loss)
        except LengthsTied as tie:
            # Each round leaves one length fewer, and a model has only a few.
            ties[tie.replaced.name] = tie.kept.name
            continue
        report.raise_errors()
        assert network is not None
        return network


def _attempt(
    file: ast.File,
    overrides: Mapping[str, str],
    ties: Mapping[str, str],
    report: Report,
    checks_loss: bool,
) -> Network | None:
    definitions = gather(file, overrides, report)
    train = definitions.train
    training = read_training(train, Evaluator(report, definitions.constants)) if train else None
    batch = training.batch if training else 1 if train else PREDICTION_BATCH
    graph = Graph(report, batch, ties)
    expansion = Expansion(definitions, graph, report)
    output = expansion.expand_model()
    if output is None:
        return None
    inputs, nodes, output = graph.finish(output)
    scores = None
    if train and training and checks_loss:
        scores = check_loss(train, training.loss, nodes, output, report)
    if expansion.is_incomplete:
        return None
    return Network(
        name=definitions.model.name.text,
        inputs=inputs,
        nodes=nodes,
        output=output,
        checkpoints=tuple(sorted(expansion.checkpoints, key=lambda run: (run.start, -run.stop))),
        training=training,
        trained=select_trained(train, training, nodes, output, report)
        if train and training
        else frozenset(),
        least_lengths=least_lengths(size for value in inputs + nodes for size in value.shape),
        scores=scores,
        notes=loss_notes(training.loss, output, scores) if training else (),
    )
