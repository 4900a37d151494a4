"""Relax functions over named tensors: each takes some and returns the new values of others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import relax

from compiler.layers.parameters import Fold, Parameter
from compiler.lower.tracer import Dialect, RelaxTracer, ShapeTracer
from compiler.network import Network
from compiler.primitives.base import Leaf, Tensor, TensorType
from compiler.primitives.contraction import Filter
from compiler.primitives.movement import concatenate
from compiler.primitives.panels import Panels, unpack, widen
from compiler.primitives.window import Slide
from compiler.sizes import Shape, Size
from runtime.executors.base import Controls, average_name
from runtime.executors.words import Storage


@dataclass(frozen=True)
class Stored:
    """A tensor that outlives a call."""

    type: TensorType
    packing: Filter | None = None  # if it is not in PyTorch's layout
    values: tuple[float, ...] | None = None  # if it is a constant
    is_transposed: bool = False  # the panels hold a matrix that PyTorch has as [inputs, outputs]
    fold: Fold | None = None  # if it is a constant that the weights decide
    scale_of: str | None = None  # if it takes that input's bytes to what the weights expect

    @property
    def is_constant(self) -> bool:
        return bool(self.values or self.fold or self.scale_of)

    @staticmethod
    def of(parameter: Parameter, panels: Panels | None) -> Stored:
        if panels is None:
            return Stored(TensorType(parameter.shape))
        return Stored(panels.filter.type, panels.filter, None, panels.is_transposed)


def narrow_parameters(network: Network) -> dict[Parameter, Storage]:
    return {network.held[name]: storage for name, storage in network.storage.items()}


@dataclass
class Lowering:
    """What the functions of one module share."""

    laid_out: Callable[[Filter], Filter]  # for the target
    storage: Mapping[Parameter, Storage]  # the others are float32
    layouts: dict[Parameter, Panels] = field(default_factory=dict)  # the others are PyTorch's
    dialect: Dialect = field(default_factory=Dialect)
    stored: dict[str, Stored] = field(default_factory=dict)
    constant_names: dict[Stored, str] = field(default_factory=dict)
    folds_norms: bool = False  # nothing can change a frozen parameter
    reads_bytes: bool = False  # of images and sounds, where the spec asks for that

    def survey(self, body: Callable[[Trace], None]) -> None:
        """Choose the layouts, by a dry run that meets every use of every parameter."""
        dry = Lowering(self.laid_out, self.storage, self.layouts, self.dialect)
        body(Trace(dry, ShapeTracer(self.dialect, None)))
        # Even one that nothing reads has the storage that the artifact says.
        self.stored |= {one.name: Stored.of(one, self.layout(one)) for one in self.storage}

    def layout(self, parameter: Parameter) -> Panels | None:
        """Words that no product reads lie row by row."""
        if parameter in self.layouts or parameter not in self.storage:
            return self.layouts.get(parameter)
        outputs, inputs, *taps = parameter.shape
        window = tuple(map(Slide, taps))
        return Panels(Filter(window, 1, inputs, outputs, 1, storage=self.storage[parameter]))

    def function(self, name: str, body: Callable[[Trace], None]) -> Any:
        """Trace a function. Its attribute "writes" names the tensors that it returns."""
        builder = relax.BlockBuilder()
        trace = Trace(self, RelaxTracer(self.dialect, builder))
        with builder.function(name):
            with builder.dataflow():
                body(trace)
                results = [builder.emit_output(value.handle) for value in trace.written.values()]
            parameters = [tensor.handle for tensor in trace.parameters.values()]
            builder.emit_func_output(relax.Tuple(results), parameters)
        return builder.get()[name].with_attr("writes", list(trace.written))


@dataclass
class Trace:
    """The `Storage` that layers and optimizers see while one function is traced."""

    lowering: Lowering
    tracer: RelaxTracer
    parameters: dict[str, Tensor] = field(default_factory=dict)
    written: dict[str, Tensor] = field(default_factory=dict)
    reads_averages: bool = False  # in place of the trained parameters

    def read(self, name: str, type: TensorType) -> Tensor:
        return self._read(name, Stored(type))

    def read_like(self, name: str, parameter: str) -> Tensor:
        """A tensor that is laid out as a parameter is."""
        return self._read(name, self.lowering.stored[parameter])

    def _read(self, name: str, stored: Stored, needs_gradient: bool = False) -> Tensor:
        if name not in self.parameters:
            self.lowering.stored.setdefault(name, stored)
            variable = relax.Var(name, self.lowering.dialect.relax_type(stored.type))
            self.parameters[name] = Tensor(stored.type, self.tracer, variable, needs_gradient)
        return self.parameters[name]

    def stored(
        self, parameter: Parameter, wanted: Panels | None = None
    ) -> tuple[Tensor, Panels | None]:
        if split := parameter.split:
            return concatenate([*map(self.plain, parameter.parts)], split.axis), None
        lowering, name = self.lowering, parameter.name
        if wanted and parameter not in lowering.layouts:
            filter = replace(wanted.filter, storage=lowering.storage.get(parameter, "f32"))
            lowering.layouts[parameter] = replace(wanted, filter=filter)
            self.parameters.clear()  # this is the survey, which may have read it as it was
        panels = lowering.layout(parameter)
        stored = Stored.of(parameter, panels)
        if self.reads_averages and parameter.is_trained:
            name = average_name(name)
        return self.written.get(name) or self._read(name, stored, parameter.is_trained), panels

    def plain(self, parameter: Parameter) -> Tensor:
        tensor, panels = self.stored(parameter)
        return unpack(widen(tensor, panels.filter), panels, parameter.shape) if panels else tensor

    def update(self, statistic: Parameter, value: Tensor) -> None:
        self.write(statistic.name, value)

    def leaf(self, leaf: Leaf) -> Tensor:
        return self.tracer.apply(leaf, ())[0]

    def given(self, name: str, shape: Shape) -> Tensor:
        return self.read(name, TensorType(shape))

    def write(self, name: str, value: Tensor) -> None:
        self.lowering.stored.setdefault(name, Stored(value.type))
        self.written[name] = value

    def constant(self, values: Sequence[float]) -> Tensor:
        return self._constant(Stored(TensorType((len(values),)), values=tuple(values)))

    def folded(self, fold: Fold, shape: Shape) -> Tensor | None:
        constant = Stored(TensorType(shape), fold=fold)
        return self._constant(constant) if self.lowering.folds_norms else None

    def pixel_scale(self, image: str, channels: Size) -> Tensor:
        return self._constant(Stored(TensorType((2, channels)), scale_of=image))

    def _constant(self, constant: Stored) -> Tensor:
        stored = self.lowering.stored
        name = self.lowering.constant_names.setdefault(constant, f"constant/{len(stored)}")
        stored[name] = constant
        return self.read(name, constant.type)

    def control(self, name: str) -> Tensor:
        is_whole = isinstance(Controls._field_defaults[name], int)
        return self.read(f"control/{name}", TensorType((), "uint32" if is_whole else "float32"))

    def laid_out(self, filter: Filter) -> Filter:
        return self.lowering.laid_out(filter)

    def inline(self, function: Any) -> dict[str, Tensor]:
        """Repeat a traced function's work here, and give what it would have written."""
        stored, builder = self.lowering.stored, self.tracer.builder
        for variable in function.params:
            self.parameters[variable.name] = Tensor(
                stored[variable.name].type, self.tracer, variable
            )
        for binding in function.body.blocks[0].bindings:
            builder.emit_normalized(binding)
        results = zip(function.attrs["writes"], function.body.body.fields, strict=True)
        return {str(name): Tensor(stored[name].type, self.tracer, value) for name, value in results}


def rebuilt(function: Any, bindings: Sequence[Any], results: Any) -> Any:
    """The function with another body."""
    body = relax.SeqExpr([relax.DataflowBlock(bindings)], results)
    return relax.Function(
        function.params, relax.BlockBuilder().normalize(body), attrs=function.attrs
    )
