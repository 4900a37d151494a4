"""Checks the loss against the layers that feed it.

`bce` and `cross_entropy` squash their scores themselves. Where the model has done so already, the
loss reads the scores from before that layer, which is exact however large they are.
"""

from collections.abc import Mapping, Sequence
from itertools import islice, permutations
from typing import NamedTuple, NoReturn

from compiler.diagnostics import Span
from compiler.elaborate.probabilities import Probabilities, find_probabilities
from compiler.elaborate.report import Report
from compiler.layers.activation import LogSoftmax, Relu, Relu6, Sigmoid, Softmax
from compiler.layers.arguments import show
from compiler.layers.functions import Log
from compiler.network import Node, Source
from compiler.training.losses import Bce, ClassLoss, Contrastive, Loss, Nll, Term


class Scores(NamedTuple):
    """What a loss reads in place of probabilities: their value, with some layers left out."""

    activations: Sequence[Node]  # those left out: all `sigmoid`, or all `softmax`
    later: Sequence[Node]  # between them and the value, in order; these only move elements

    @property
    def activation(self) -> str:
        return self.activations[0].layer.name


def find_scores(
    loss: Loss, written: Span, nodes: Sequence[Node], output: Source, report: Report
) -> Scores | None:
    """None if the loss reads the output itself. `written` is where the spec names the loss."""
    if not isinstance(loss, Bce | ClassLoss):
        return None
    return _Check(loss, written, nodes, output, report).scores()


def loss_notes(
    loss: Loss, output: Source, scores: Scores | None, is_output: bool
) -> tuple[str, ...]:
    if scores:
        value = "the model's output" if is_output else "its value"
        return (
            f"note: `{loss.name}` reads the scores before the last `{scores.activation}`; "
            f"{value} is probabilities",
        )
    if isinstance(loss, Bce) and isinstance(output, Node) and type(output.layer) in (Relu, Relu6):
        return (
            f"warning: `bce` reads logits, so after the `{output.layer.name}` at {output.span} "
            "no probability can fall below 0.5: remove it, or write `sigmoid`",
        )
    return ()


def weighted_mean_warnings(nodes: Sequence[Node]) -> list[str]:
    """For the first product in a loss formula that looks like a weight for each sample."""
    means: dict[Source, Node] = {}  # a batch mean that each value is made from
    for node in nodes:
        layer = node.layer
        if isinstance(layer, Term) and layer.loss.is_mean and type(layer.loss) is not Contrastive:
            means[node] = node
        elif mean := next(filter(None, map(means.get, node.sources)), None):
            means[node] = mean
        if layer.name not in ("*", "/", "mul"):
            continue
        for value, factor in islice(permutations(node.sources, 2), 1 if layer.name == "/" else 2):
            mean, other = means.get(value), means.get(factor) if layer.name != "/" else None
            # A focal loss makes its factor from the loss itself.
            if mean and (factor.is_batched or (other and other.sources == mean.sources)):
                return [
                    f"warning: `{mean.layer.name}` is one mean over the batch, so the "
                    f"`{layer.name}` at {node.span} does not weigh each sample's own loss\n"
                    'help: give it reduction="none", for a value for each element'
                ]
    return []


class _Check:
    def __init__(
        self,
        loss: Bce | ClassLoss,
        written: Span,
        nodes: Sequence[Node],
        output: Source,
        report: Report,
    ) -> None:
        self.loss, self.written, self.report = loss, written, report
        self.nodes, self.output = nodes, output
        self.found: Mapping[Source, Probabilities] = find_probabilities(nodes)
        self.wanted = Sigmoid.name if isinstance(loss, Bce) else Softmax.name

    def scores(self) -> Scores | None:
        loss, last = self.loss, self.found.get(self.output)
        if isinstance(loss, ClassLoss) and loss.classes(self.output.shape) == 1:
            self.report.fail(
                self.written,
                f"`{loss.name}` over one class is always 0, so nothing would be learned",
                "give one score for each class, or use `bce` for yes or no, or `mse` for a number",
                f"the model's output is {show(self.output.shape)}",
            )
        if last is None:
            if isinstance(loss, Nll) and not self._is_computed_by_formula():
                self.report.fail(
                    self.written,
                    "`nll` takes log-probabilities, but the model gives raw scores",
                    "use `cross_entropy`, or end the model with `log_softmax`",
                )
            return None
        if isinstance(loss, ClassLoss) and last.activation == LogSoftmax.name:
            self._check_logarithms(loss, last)
            return None
        if last.activation != self.wanted:
            other = "bce" if last.activation == Sigmoid.name else "cross_entropy"
            help = f"write `{self.wanted}` here, or use `loss = {other}`"
            self._refuse(last.origin, f"`{loss.name}` cannot follow `{last.activation}`", help)
        if last.changed_by:
            self._refuse_change(last.changed_by, last)
        if isinstance(loss, ClassLoss):
            self._check_axis(loss, last)
        activations, later = self._last_layers()
        return Scores([*map(self._squashing_once, activations)], later[::-1])

    def _is_computed_by_formula(self) -> bool:
        """Then it may be log-probabilities, as log(p) and x - logsumexp(x) are."""
        value = self.output
        while isinstance(value, Node) and value.layer.only_rearranges:
            value = value.sources[0]
        return isinstance(value, Node) and (value.role != "layer" or isinstance(value.layer, Log))

    def _check_logarithms(self, loss: ClassLoss, last: Probabilities) -> None:
        """To `cross_entropy`, any logarithms are as good as other scores."""
        if isinstance(loss, Nll):
            if last.changed_by and not last.are_only_summed:
                self._refuse_change(last.changed_by, last)
            self._check_axis(loss, last)
        for activation in self._last_layers()[0]:
            self._squashing_once(activation)

    def _check_axis(self, loss: ClassLoss, last: Probabilities) -> None:
        axis, shape = loss.axis % len(self.output.shape), self.output.shape
        if last.axis != axis:
            self._refuse(
                last.origin,
                f"`{last.activation}` is not over the classes of `{loss.name}`, "
                f"which are on axis {axis} of {show(shape)}",
                f"give it axis={axis}, or remove it and use `cross_entropy`",
            )

    def _last_layers(self) -> tuple[list[Node], list[Node]]:
        """The activations that make the output, and the layers after them."""
        activations, later, reached = [], [], {self.output}
        for node in reversed(self.nodes):
            if node in reached and node in self.found:
                if self.found[node].origin is node:
                    activations.append(node)
                else:
                    later.append(node)
                    reached.update(node.sources)
        return activations, later

    def _squashing_once(self, activation: Node) -> Node:
        earlier = self.found.get(activation.sources[0])
        if earlier and (earlier.activation != LogSoftmax.name or isinstance(self.loss, Bce)):
            message = f"`{activation.layer.name}` takes scores, but follows `{earlier.activation}`"
            self._refuse(activation, message, f"remove the `{earlier.activation}`")
        return activation

    def _refuse_change(self, culprit: Node, last: Probabilities) -> NoReturn:
        self._refuse(
            culprit,
            f"`{culprit.layer.name}` changes the result of `{last.activation}`, "
            f"so `{self.loss.name}` cannot read it",
            f"make `{last.activation}` the last layer",
        )

    def _refuse(self, node: Node, message: str, help: str) -> NoReturn:
        self.report.fail(node.span, message, help, f"the loss is set at {self.written}")
