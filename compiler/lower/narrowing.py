"""Moves a slice of rows ahead of the work that makes them, so that the others are never computed.

An encoder that classifies by its first token then runs the end of its last layer on that alone.
This comes before differentiation, and so the backward pass shrinks with it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tvm import relax
from tvm.relax.analysis import free_vars

from compiler.lower.tracer import Application, Dialect, RelaxTracer
from compiler.primitives.attention import Attend
from compiler.primitives.base import Tensor
from compiler.primitives.contraction import Convolve
from compiler.primitives.elementwise import Elementwise
from compiler.primitives.movement import Slice
from compiler.primitives.reduction import RowReduction
from compiler.sizes import largest


class _Binding(NamedTuple):
    relax: Any
    application: Application | None  # None for an alias or a tuple's field
    operands: Sequence[Any]


def narrowed(dialect: Dialect, function: Any) -> Any:
    bindings = _without_unread_fields([*_read(dialect, function)], function.body.body.fields)
    cuts = _worthwhile(bindings, _wanted_rows(bindings, function.body.body.fields))
    if not cuts:
        return function
    builder = relax.BlockBuilder()
    with builder.function("narrowed", [*function.params]):
        with builder.dataflow():
            narrow: dict[Any, Any] = {}
            for binding in bindings:
                variable = binding.relax.var
                if variable in cuts:
                    narrow[variable] = _on_rows(cuts[variable], binding, narrow, dialect, builder)
                elif binding.operands and binding.operands[0] in cuts:
                    builder.emit_normalized(relax.VarBinding(variable, narrow[binding.operands[0]]))
                else:
                    builder.emit_normalized(binding.relax)
        builder.emit_func_output(function.body.body)
    return builder.get()["narrowed"].with_attr("writes", function.attrs["writes"])


def _read(dialect: Dialect, function: Any) -> Iterator[_Binding]:
    for binding in function.body.blocks[0].bindings:
        if isinstance(value := binding.value, relax.Call):
            yield _Binding(binding, dialect.application(value), [*value.args])
        else:
            yield _Binding(binding, None, [*free_vars(value)])


def _without_unread_fields(bindings: Sequence[_Binding], results: Sequence[Any]) -> list[_Binding]:
    """Such as what attention keeps for its gradient, which would seem to need every row."""
    read = {*results, *(operand for binding in bindings for operand in binding.operands)}
    return [one for one in bindings if one.application or one.relax.var in read]


def _wanted_rows(bindings: Sequence[_Binding], results: Sequence[Any]) -> dict[Any, Slice]:
    """The variables of which all readers want the same few rows, and which can make just those."""
    wanted: dict[Any, Slice | None] = dict.fromkeys(results)
    found = {}
    for binding in reversed(bindings):
        variable, application = binding.relax.var, binding.application
        cut = wanted.get(variable)
        if cut and (are_cut := _operands_to_cut(binding, cut)):
            found[variable] = cut
            own = [cut if is_cut else None for is_cut in are_cut]
        elif application and isinstance(cut := application.primitive, Slice):
            *rows, _ = application.operands[0].shape
            is_few = 0 < cut.axis < len(rows) and 2 * largest(cut.size) <= largest(rows[cut.axis])
            own = [cut if is_few else None]
        else:
            own = [None] * len(binding.operands)
        for operand, cut in zip(binding.operands, own, strict=True):
            wanted[operand] = cut if wanted.get(operand, cut) == cut else None
    return found


def _operands_to_cut(binding: _Binding, cut: Slice) -> list[bool] | None:
    """Those whose rows give the same rows of the result. None if the op looks across rows."""
    if not (application := binding.application):
        return [True] if getattr(binding.relax.value, "index", 0) == 0 else None
    match application.primitive:
        case Convolve(filter) if not filter.window:
            return [True, False]
        case Slice(axis) if axis == len(application.results[0].shape) - 1:
            return [True]
        case Attend(causal=False, is_packed=False):
            return [True] + [False] * len(binding.operands[1:])
        case Elementwise() | RowReduction():
            result, shapes = application.results[0].shape, [x.shape for x in application.operands]
            axis = cut.axis - len(result)
            are_cut = [len(shape) >= -axis and shape[axis] != 1 for shape in shapes]
            are_alike = all(
                shape[:-1] == result[:-1] or not is_cut
                for shape, is_cut in zip(shapes, are_cut, strict=True)
            )
            return are_cut if are_alike else None
    return None


def _worthwhile(bindings: Sequence[_Binding], cuts: dict[Any, Slice]) -> dict[Any, Slice]:
    """Products, and what follows them. Ahead of lighter work, a slice would only part kernels."""
    kept: dict[Any, Slice] = {}
    for binding in bindings:
        if (variable := binding.relax.var) in cuts:
            primitive = binding.application and binding.application.primitive
            if isinstance(primitive, Convolve | Attend) or any(map(kept.get, binding.operands)):
                kept[variable] = cuts[variable]
    return kept


def _on_rows(
    cut: Slice, binding: _Binding, narrow: dict[Any, Any], dialect: Dialect, builder: Any
) -> Any:
    """Emit the binding's work for those rows. `narrow` has the values that are only those."""
    if not (application := binding.application):
        return narrow[binding.operands[0]]
    tracer, operands = RelaxTracer(dialect, builder, application.layer), []
    described = (
        application.operands,
        application.need_gradients,
        _operands_to_cut(binding, cut) or (),
    )
    for variable, type, needs_gradient, is_cut in zip(binding.operands, *described, strict=True):
        if variable in narrow:
            operands.append(Tensor(cut.infer(type)[0], tracer, narrow[variable], needs_gradient))
        else:
            whole = Tensor(type, tracer, variable, needs_gradient)
            operands.append(cut(whole) if is_cut else whole)
    return application.primitive(*operands).handle
