"""The growing layer graph, and the checks that each input and node must pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Literal

from compiler import limits
from compiler.diagnostics import Span, did_you_mean
from compiler.elaborate.adapters import Adapting
from compiler.elaborate.calls import blame
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.lengths import (
    Findings,
    is_too_intricate,
    reconcile,
    require_shared_if_several,
)
from compiler.elaborate.origins import Origin
from compiler.elaborate.report import Report
from compiler.elaborate.scopes import Path
from compiler.layers.arguments import Configured, Refusal, Value, show, whole
from compiler.layers.base import Layer, Mismatch
from compiler.layers.embedding import Embedding
from compiler.layers.parameters import Parameter
from compiler.network import Dtype, Input, Node, Source
from compiler.sizes import Shape, Size, Varying, is_ragged, lengths_in, most_elements
from compiler.syntax import ast
from compiler.training.losses import Term

Role = Literal["layer", "formula", "operand"]

_DTYPES: dict[str, Dtype] = {"f32": "float32", "i32": "int32"}


class NetworkDraft:
    def __init__(self, report: Report, batch: int, findings: Findings, adapting: Adapting) -> None:
        self.inputs: list[Input] = []
        self.targets: list[Input] = []
        self.nodes: list[Node] = []
        self.parameters: dict[str, Parameter] = {}
        self.report = report
        self._batch = batch
        self._findings = findings
        self._adapting = adapting
        self._origins: dict[Source, Origin] = {}  # of each value that only rearranges an input
        self._varying_axes = 0
        self._layer_count = 0
        self._parameter_count = 0

    def origin(self, value: Source) -> Origin | None:
        """The input or target whose elements these are, if any."""
        return Origin.of(value) if isinstance(value, Input) else self._origins.get(value)

    def add_input(self, declared: ast.Input, evaluator: Evaluator) -> Input:
        kind = declared.keyword
        declarations = self.inputs if kind == "input" else self.targets
        if len(declarations) == limits.INPUTS:
            self.report.stop(declared.span, f"a model has at most {limits.INPUTS} {kind}s")
        dtype = _DTYPES.get(declared.dtype.text)
        if dtype is None:
            message = f"unknown type `{declared.dtype.text}`"
            help = f"{'an' if kind == 'input' else 'a'} {kind} is f32 or i32"
            self.report.fail(declared.dtype.span, message, help)
        shape = tuple(self._axis(declared, index, evaluator) for index in range(len(declared.axes)))
        require_shared_if_several(shape)
        try:
            self._check_size(shape, f"the {kind}", self._batch)
        except Refusal as refusal:
            self.report.fail(declared.span, refusal.message, refusal.help)
        declarations.append(Input(declared.name.text, dtype, shape, declared.span))
        return declarations[-1]

    def _axis(self, declared: ast.Input, index: int, evaluator: Evaluator) -> Size:
        axis = declared.axes[index]
        size: Size = evaluator.read(axis.size, "a size", whole(1) if axis.varies else _read_size)
        if not axis.varies or not isinstance(size, int) or size == 1:
            return size
        self._varying_axes += 1
        if self._varying_axes > limits.VARYING_AXES:
            message = f"a model has at most {limits.VARYING_AXES} varying axes"
            self.report.stop(axis.span, message, "share one: input b: f32[dim(a, 0), ...]")
        is_lone = sum(other.varies for other in declared.axes) == 1
        return self._findings.size(f"{declared.name.text}_length{'' if is_lone else index}", size)

    def apply(
        self,
        path: Path,
        layer: Layer,
        sources: Sequence[Source],
        written: Span | ast.Call,
        role: Role = "layer",
    ) -> Node:
        with self._placing_refusals(layer, written):
            span = written if isinstance(written, Span) else written.span
            adapted = self._adapting.applied_to(layer, path.parameters)
            return self._add_node(path, adapted, sources, span, role)

    def check(self, layer: Layer, sources: Sequence[Source], written: Span | ast.Call) -> None:
        """That the layer can take these sources."""
        with self._placing_refusals(layer, written):
            self._check_types(layer, sources)
            layer.infer(*(source.shape for source in sources))

    @contextmanager
    def _placing_refusals(self, layer: Layer, written: Span | ast.Call) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            notes = reconcile(*refusal.sizes) if isinstance(refusal, Mismatch) else []
            if isinstance(written, Span):
                self.report.fail(written, refusal.message, refusal.help, *notes)
            called: Configured = layer.loss if isinstance(layer, Term) else layer
            blame(refusal, type(called), written, self.report, *notes)

    def _add_node(
        self, path: Path, layer: Layer, sources: Sequence[Source], span: Span, role: Role
    ) -> Node:
        self._layer_count += layer.copies(len(sources))
        if self._layer_count > limits.LAYERS:
            self.report.stop(span, f"the model has more than the limit of {limits.LAYERS:,} layers")
        self._check_types(layer, sources)
        shapes = [source.shape for source in sources]
        shape = layer.infer(*shapes)
        is_shared = layer.is_shareable and not any(source.is_batched for source in sources)
        samples = 1 if is_shared and not is_ragged(*shape) else self._batch
        self._check_size(shape, "the result", samples)
        for working in layer.working_shapes(*shapes):
            self._check_elements(working, f"a value inside `{layer.name}`", samples)
        parameters = {
            name: self._adopt(one, layer.borrowed().get(name), path.child(name), span)
            for name, one in layer.parameters(*shapes).items()
        }
        dtype = sources[0].dtype if layer.only_rearranges else "float32"
        is_batched = not (is_shared or (isinstance(layer, Term) and layer.loss.is_mean))
        node = Node(
            path.layer, layer, (*sources,), shape, parameters, span, dtype, is_batched, role
        )
        self.nodes.append(node)
        if sources and (origin := self.origin(sources[0])):
            if isinstance(layer, Embedding):
                origin.limit(layer.count)
            elif layer.only_rearranges:
                self._origins[node] = origin.after(node)
        return node

    def _adopt(self, own: Parameter, borrowed: str | None, path: Path, span: Span) -> Parameter:
        """The parameter itself under its full name, or the existing one that takes its place."""
        self.report.spend(span)
        if own.name:
            return own
        name = path.parameters.rstrip(".") if borrowed is None else borrowed
        if borrowed is None and path.layer == path.parameters:
            own.name, self.parameters[name] = name, own
            self._parameter_count += prod(own.shape)
            if self._parameter_count > limits.ELEMENTS:
                self.report.stop(
                    span,
                    f"this layer brings the model to {self._parameter_count:,} parameters, "
                    f"and the limit is {limits.ELEMENTS:,}",
                )
            return own
        argument = None if borrowed is None else path.layer.rpartition(".")[2]
        existing = self.parameters.get(name)
        if existing is None:
            help = did_you_mean(name, self.parameters) or "`tvmnet check` lists the layers' names"
            raise Refusal(f"no earlier parameter is named `{name}`", argument=argument, help=help)
        if existing.shape != own.shape or existing.is_statistic != own.is_statistic:
            message = f"`{name}` is {show(existing.shape)}, but here it must be {show(own.shape)}"
            raise Refusal(message, argument=argument)
        return existing

    def _check_types(self, layer: Layer, sources: Sequence[Source]) -> None:
        if isinstance(layer, Embedding) and sources[0].dtype != "int32":
            help = "give it an input declared as i32"
            raise Refusal("`embedding` takes i32 indices, but its input is f32", help=help)
        for number, source in enumerate(sources):
            origin = self.origin(source)
            if origin and source.dtype == "int32" and not layer.takes_indices(number):
                is_target = origin.fed in self.targets
                remedy = (
                    "use it as a loss's classes or in a comparison"
                    if is_target
                    else "pass it through `embedding` first"
                )
                raise Refusal(
                    f"`{layer.name}` takes f32 values, but `{origin.fed.name}` is i32",
                    help=f"{remedy}, or declare it as f32",
                )

    def _check_size(self, shape: Shape, what: str, samples: int) -> None:
        if len(shape) > limits.AXES:
            raise Refusal(f"{what} has {len(shape)} axes, and the limit is {limits.AXES}")
        if any(map(is_too_intricate, shape)):
            raise Refusal(
                f"the size of a varying axis needs more than {limits.SIZE_TERMS} terms, "
                f"or more than {limits.SIZE_DIVISIONS} divisions one inside another"
            )
        self._check_elements(shape, what, samples)

    def _check_elements(self, shape: Shape, what: str, samples: int) -> None:
        elements = samples * most_elements(shape)
        if elements > limits.ELEMENTS:
            raise Refusal(
                f"{what} is {show(shape)}: {elements:,} elements in a batch of {samples}, "
                f"and the limit is {limits.ELEMENTS:,}",
                help="use smaller sizes or a smaller `batch`",
            )


def _read_size(value: Value) -> Size:
    """A fixed size, or an earlier input's varying axis as it is."""
    if isinstance(value, Varying) and value == lengths_in(value)[0].size:
        return value
    return whole(1)(value)
