"""Relax that any TVM can load: each primitive becomes a pure call of a named function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import IRModule, ir, relax

from compiler.lower.function import Lowering
from compiler.lower.tracer import Dialect
from compiler.primitives.base import Primitive


def portable_module(lowering: Lowering, functions: Mapping[str, Any]) -> Any:
    return IRModule({name: _portable(lowering, name, functions[name]) for name in functions})


def _portable(lowering: Lowering, name: str, function: Any) -> Any:
    own, builder = Dialect(), relax.BlockBuilder()  # functions may not share their sizes' variables
    types = (own.relax_type(lowering.stored[old.name].type) for old in function.params)
    parameters = [
        relax.Var(old.name, type) for old, type in zip(function.params, types, strict=True)
    ]
    known = dict(zip(function.params, parameters, strict=True))
    packed_call = ir.Op.get("relax.call_pure_packed")
    shared: dict[Primitive, tuple[Any, Any]] = {}

    def rewrite(expression: Any, hint: str = "") -> Any:
        """Aliases and literal tuples, of which `Gradient` makes many, leave no trace."""
        if isinstance(expression, relax.Tuple):
            return [rewrite(field) for field in expression.fields]
        if isinstance(expression, relax.TupleGetItem):
            return rewrite(expression.tuple_value)[expression.index]
        if not isinstance(expression, relax.Call):
            return known.get(expression, expression)
        if expression.op.name == "relax.zeros":  # the adjoint of a result that has none
            return None
        arguments = [rewrite(argument) for argument in expression.args]
        if not (application := lowering.dialect.application(expression)):
            return builder.emit(relax.Call(expression.op, arguments, expression.attrs), hint)
        # Equal calls share their name and attributes, which keeps a deep model's JSON small.
        callee, attributes = shared.setdefault(
            application.primitive, (relax.ExternFunc(expression.op.name), expression.attrs)
        )
        result_types = [own.relax_type(type) for type in application.results]
        call = relax.Call(packed_call, [callee, *arguments], attributes, result_types)
        result = builder.emit(call, hint)
        if len(result_types) == 1:
            return result
        return [relax.TupleGetItem(result, field) for field in range(len(result_types))]

    with builder.function(name, parameters, {"writes": function.attrs["writes"]}):
        with builder.dataflow():
            for binding in function.body.blocks[0].bindings:
                known[binding.var] = rewrite(binding.value, binding.var.name)
            results = builder.emit_output(relax.Tuple(rewrite(function.body.body)))
        builder.emit_func_output(results)
    return builder.get()[name]
