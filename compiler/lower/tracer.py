"""Primitives as Relax operators, with their type and gradient rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeAlias

from tvm import ir, relax, tirx

from compiler.primitives.base import Primitive, Tensor, TensorType
from compiler.sizes import Length, evaluate

Phase: TypeAlias = Literal["forward", "recompute", "backward", "update"]


@dataclass(frozen=True)
class Application:
    """What one Relax call stands for."""

    primitive: Primitive
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    layer: int | None
    phase: Phase


@dataclass
class Dialect:
    """Ties a module's calls back to primitives, by their attributes, which passes keep."""

    # By address. Holding the attributes too keeps that address from being used again.
    applications: dict[int, tuple[Application, Any]] = field(default_factory=dict)
    lengths: dict[Length, Any] = field(default_factory=dict)
    types: dict[TensorType, Any] = field(default_factory=dict)

    def relax_type(self, type: TensorType) -> Any:
        if type not in self.types:
            shape = [evaluate(size, self._length) for size in type.shape]
            self.types[type] = relax.TensorType(shape, type.dtype)
        return self.types[type]

    def _length(self, length: Length) -> Any:
        if length not in self.lengths:
            self.lengths[length] = tirx.Var(length.name, "int64")
        return self.lengths[length]

    def application(self, call: Any) -> Application | None:
        """None for Relax's own operators."""
        return self.applications[_key(call.attrs)][0] if call.op.name.startswith(_PREFIX) else None

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        token = _differentiating.set(self)
        try:
            yield
        finally:
            _differentiating.reset(token)


_PREFIX = "tvmnet."
_differentiating: ContextVar[Dialect] = ContextVar("dialect")


def _key(attributes: Any) -> int:
    return int(attributes.__chandle__())


@dataclass
class RelaxTracer:
    dialect: Dialect
    builder: Any
    layer: int | None = None
    phase: Phase = "forward"

    def apply(self, primitive: Primitive, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        types = tuple(operand.type for operand in operands)
        results = primitive.infer(*types)
        described = {name: _attribute(value) for name, value in primitive.attributes().items()}
        attributes = ir.make_node("ir.DictAttrs", **described)
        application = Application(primitive, types, results, self.layer, self.phase)
        self.dialect.applications[_key(attributes)] = application, attributes
        fields = [self.dialect.relax_type(result) for result in results]
        call = relax.Call(
            operator(primitive.name, _differentiate),
            [operand.handle for operand in operands],
            attributes,
            [fields[0] if len(fields) == 1 else relax.TupleType(fields)],
        )
        return self.unpack(self.builder.emit(call, primitive.name), results)

    def unpack(self, handle: Any, types: Sequence[TensorType]) -> tuple[Tensor, ...]:
        if len(types) == 1:
            return (Tensor(types[0], self, handle),)
        fields = (self.builder.emit(relax.TupleGetItem(handle, i)) for i in range(len(types)))
        return tuple(Tensor(type, self, item) for type, item in zip(types, fields, strict=True))


def _attribute(value: object) -> object:
    if isinstance(value, tuple):
        return f"[{', '.join(map(str, value))}]"
    return value if isinstance(value, int | float) else str(value)


@cache
def operator(name: str, gradient: Callable[..., list[Any]]) -> Any:
    name = _PREFIX + name
    ir.register_op_attr(name, "FPurity", True)
    ir.register_op_attr(name, "FInferType", lambda call, *context: call.ty_args[0])
    relax.op.register_gradient(name)(gradient)
    return ir.Op.get(name)


def _differentiate(result: Any, call: Any, adjoint: Any, builder: Any) -> list[Any]:
    dialect = _differentiating.get()
    forward = dialect.application(call)
    assert forward
    tracer = RelaxTracer(dialect, builder, forward.layer, "backward")
    pairs = zip(forward.operands, call.args, strict=True)
    partials = forward.primitive.gradient(
        tracer.unpack(adjoint, forward.results)[0],
        tracer.unpack(result, forward.results),
        *(Tensor(type, tracer, argument) for type, argument in pairs),
    )
    padded = [*partials, *[None] * (len(call.args) - len(partials))]
    return [
        partial.handle if partial else relax.op.grad.no_grad(argument)
        for partial, argument in zip(padded, call.args, strict=True)
    ]
