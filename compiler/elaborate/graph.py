"""The growing layer graph, and the checks that each input and node must pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Literal

from compiler import limits
from compiler.diagnostics import Span
from compiler.elaborate.expressions import Evaluator
from compiler.elaborate.lengths import is_too_intricate, lengths_in
from compiler.elaborate.report import Report
from compiler.layers.arguments import Refusal, Value, show, whole
from compiler.layers.base import Layer
from compiler.layers.embedding import Embedding
from compiler.network import Input, Node
from compiler.sizes import Shape, Size, Varying, most_elements
from compiler.syntax import ast

_DTYPES: dict[str, Literal["float32", "int32"]] = {"f32": "float32", "i32": "int32"}


class Graph:
    def __init__(self, report: Report, batch: int, ties: Mapping[str, str]) -> None:
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []
        self._report = report
        self._batch = batch
        self._ties = ties  # from a length's name to that of the one it must equal
        self._indices: dict[Input | Node, Input] = {}  # each i32 value, and where it came from
        self._index_limits: dict[Input, int] = {}
        self._varying_axes = 0
        self._layer_count = 0
        self._parameter_count = 0

    def holds_indices(self, tensor: Input | Node) -> bool:
        return tensor in self._indices

    def add_input(self, declared: ast.Input, evaluator: Evaluator) -> Input:
        if len(self.inputs) == limits.INPUTS:
            self._report.stop(declared.span, f"a model has at most {limits.INPUTS} inputs")
        dtype = _DTYPES.get(declared.dtype.text)
        if dtype is None:
            message = f"unknown type `{declared.dtype.text}`"
            self._report.fail(declared.dtype.span, message, "an input is f32 or i32")
        shape = tuple(self._axis(declared, index, evaluator) for index in range(len(declared.axes)))
        try:
            self._check_size(shape, "the input")
        except Refusal as refusal:
            self._report.fail(declared.span, refusal.message, refusal.help)
        result = Input(declared.name.text, dtype, shape, declared.span)
        self.inputs.append(result)
        if dtype == "int32":
            self._indices[result] = result
        return result

    def _axis(self, declared: ast.Input, index: int, evaluator: Evaluator) -> Size:
        axis = declared.axes[index]
        size: Size = evaluator.read(axis.size, "a size", whole(1) if axis.varies else _read_size)
        if not axis.varies or not isinstance(size, int) or size == 1:
            return size
        self._varying_axes += 1
        if self._varying_axes > limits.VARYING_AXES:
            message = f"a model has at most {limits.VARYING_AXES} varying axes"
            self._report.stop(axis.span, message, "share one: input b: f32[dim(a, 0), ...]")
        is_lone = sum(other.varies for other in declared.axes) == 1
        name = f"{declared.name.text}_length{'' if is_lone else index}"
        while name in self._ties:
            name = self._ties[name]
        return Varying.of(name, size)

    def add_node(
        self, path: str, layer: Layer, sources: Sequence[Input | Node], span: Span
    ) -> Node:
        """Raises Refusal, for the caller to place."""
        self._layer_count += layer.copies(len(sources))
        if self._layer_count > limits.LAYERS:
            self._report.stop(
                span, f"the model has more than the limit of {limits.LAYERS:,} layers"
            )
        self._check_types(layer, sources)
        shapes = [source.shape for source in sources]
        shape = layer.infer(*shapes)
        self._check_size(shape, "the result")
        for working in layer.working_shapes(*shapes):
            self._check_elements(working, f"a value inside `{layer.name}`")
        node = Node(path, layer, tuple(sources), shape, layer.parameters(*shapes), span)
        self._report.spend(span, len(node.parameters))
        self._parameter_count += sum(prod(p.shape) for p in node.parameters.values())
        if self._parameter_count > limits.ELEMENTS:
            self._report.stop(
                span,
                f"this layer brings the model to {self._parameter_count:,} parameters, "
                f"and the limit is {limits.ELEMENTS:,}",
            )
        self.nodes.append(node)
        if origin := self._indices.get(sources[0]):
            if isinstance(layer, Embedding):
                self._index_limits[origin] = min(
                    self._index_limits.get(origin, layer.count), layer.count
                )
            else:
                self._indices[node] = origin
        return node

    def _check_types(self, layer: Layer, sources: Sequence[Input | Node]) -> None:
        origin = next(filter(None, map(self._indices.get, sources)), None)
        if isinstance(layer, Embedding):
            if origin is None:
                help = "give it an input declared as i32"
                raise Refusal("`embedding` takes i32 indices, but its input is f32", help=help)
        elif origin and not layer.only_rearranges:
            raise Refusal(
                f"`{layer.name}` takes f32 values, but `{origin.name}` is i32",
                help="pass it through `embedding` first, or declare it as f32",
            )

    def _check_size(self, shape: Shape, what: str) -> None:
        if len(shape) > limits.AXES:
            raise Refusal(f"{what} has {len(shape)} axes, and the limit is {limits.AXES}")
        if any(map(is_too_intricate, shape)):
            raise Refusal(
                f"the size of a varying axis needs more than {limits.SIZE_TERMS} terms, "
                f"or more than {limits.SIZE_DIVISIONS} divisions one inside another"
            )
        self._check_elements(shape, what)

    def _check_elements(self, shape: Shape, what: str) -> None:
        elements = self._batch * most_elements(shape)
        if elements > limits.ELEMENTS:
            raise Refusal(
                f"{what} is {show(shape)}: {elements:,} elements in a batch of {self._batch}, "
                f"and the limit is {limits.ELEMENTS:,}",
                help="use smaller sizes or a smaller `batch`",
            )

    def finish(
        self, output: Input | Node
    ) -> tuple[tuple[Input, ...], tuple[Node, ...], Input | Node]:
        """The inputs, nodes and output, now that each input's index limit is known."""
        inputs = {old: replace(old, index_limit=self._index_limits.get(old)) for old in self.inputs}
        renewed: dict[Input | Node, Input | Node] = dict(inputs.items())
        nodes = []
        for node in self.nodes:
            nodes.append(replace(node, sources=tuple(renewed[source] for source in node.sources)))
            renewed[node] = nodes[-1]
        return tuple(inputs.values()), tuple(nodes), renewed[output]


def ancestors(output: Input | Node, nodes: Sequence[Node]) -> set[Input | Node]:
    """The output, and all that it depends on."""
    found = {output}
    for node in reversed(nodes):
        if node in found:
            found.update(node.sources)
    return found


def _read_size(value: Value) -> Size:
    """A fixed size, or an earlier input's varying axis as it is."""
    if isinstance(value, Varying) and value == Varying(((lengths_in(value)[0], 1),)):
        return value
    return whole(1)(value)
