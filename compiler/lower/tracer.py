"""Primitives as Relax operators, with their type and gradient rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, repeat
from typing import Any, Literal, TypeAlias

from tvm import ir, relax, tirx

from compiler.primitives.base import Partials, Primitive, Tensor, TensorType
from compiler.primitives.reduction import sum_to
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
    need_gradients: tuple[bool, ...] = ()  # of the operands


@dataclass
class Dialect:
    """Ties a module's calls back to primitives, by their attributes, which passes keep."""

    # By address. Holding the attributes too keeps that address from being used again.
    applications: dict[int, tuple[Application, Any]] = field(default_factory=dict)
    lengths: dict[str, Any] = field(default_factory=dict)
    types: dict[TensorType, Any] = field(default_factory=dict)

    def relax_type(self, type: TensorType) -> Any:
        if type not in self.types:
            shape = [evaluate(size, self.length) for size in type.shape]
            self.types[type] = relax.TensorType(shape, type.dtype)
        return self.types[type]

    def length(self, length: Length) -> Any:
        if length.name not in self.lengths:
            self.lengths[length.name] = tirx.Var(length.name, "int64")
        return self.lengths[length.name]

    def application(self, call: Any) -> Application | None:
        """None for Relax's own operators."""
        return self.applications[_key(call.attrs)][0] if call.op.name.startswith(PREFIX) else None

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        token = _differentiating.set(self)
        try:
            yield
        finally:
            _differentiating.reset(token)


PREFIX = "tvmnet."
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
        attributes = ir.make_node("ir.DictAttrs")
        needs = tuple(operand.needs_gradient for operand in operands)
        application = Application(primitive, types, results, self.layer, self.phase, needs)
        self.dialect.applications[_key(attributes)] = application, attributes
        fields = [self.dialect.relax_type(result) for result in results]
        call = relax.Call(
            operator(primitive.name, _differentiate),
            [operand.handle for operand in operands],
            attributes,
            [fields[0] if len(fields) == 1 else relax.TupleType(fields)],
        )
        return self.unpack(self.builder.emit(call, primitive.name), results, any(needs))

    def unpack(
        self, handle: Any, types: Sequence[TensorType], needs_gradient: bool = False
    ) -> tuple[Tensor, ...]:
        fields = [handle]
        if len(types) > 1:
            fields = [self.builder.emit(relax.TupleGetItem(handle, i)) for i in range(len(types))]
        return tuple(
            Tensor(type, self, field, needs_gradient and type.dtype == "float32")
            for type, field in zip(types, fields, strict=True)
        )


class ShapeTracer(RelaxTracer):
    """Records nothing."""

    def apply(self, primitive: Primitive, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = primitive.infer(*(operand.type for operand in operands))
        return tuple(Tensor(type, self, None) for type in results)


@cache
def operator(name: str, gradient: Callable[..., list[Any]]) -> Any:
    name = PREFIX + name
    ir.register_op_attr(name, "FPurity", True)
    ir.register_op_attr(name, "FInferType", lambda call, *context: call.ty_args[0])
    relax.op.register_gradient(name)(gradient)
    return ir.Op.get(name)


def _differentiate(result: Any, call: Any, adjoint: Any, builder: Any) -> list[Any]:
    dialect = _differentiating.get()
    forward = dialect.application(call)
    assert forward
    tracer = RelaxTracer(dialect, builder, forward.layer, "backward")
    operands = [
        Tensor(type, tracer, argument, needs)
        for type, argument, needs in zip(
            forward.operands, call.args, forward.need_gradients, strict=True
        )
    ]
    partials: Partials = ()
    if any(forward.need_gradients):
        own_adjoint, results = (tracer.unpack(it, forward.results) for it in (adjoint, result))
        partials = forward.primitive.gradient(own_adjoint[0], results, *operands)
    return [
        sum_to(partial, operand.shape).handle
        if partial and operand.needs_gradient
        else relax.op.grad.no_grad(operand.handle)
        for partial, operand in zip(chain(partials, repeat(None)), operands, strict=False)
    ]
