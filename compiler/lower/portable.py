"""Relax that any TVM can load: each primitive becomes a pure call of a named function.

Its constants, if it has any, are a last argument of text.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import IRModule, ir, relax

from compiler.lower.function import Lowering
from compiler.lower.tracer import PREFIX, Dialect
from compiler.primitives.base import Primitive, TensorType


class PortableFunction:
    """One under construction. Functions may not share their sizes' variables."""

    def __init__(self, builder: Any) -> None:
        self.builder, self.dialect = builder, Dialect()
        # Equal calls share their name and constants, which keeps a deep model's JSON small.
        self._shared: dict[tuple[str, Primitive], tuple[Any, list[Any]]] = {}

    def variable(self, name: str, type: TensorType) -> Any:
        return relax.Var(identifier(name), self.dialect.relax_type(type))

    def call(
        self, primitive: Primitive, arguments: Sequence[Any], results: Sequence[TensorType]
    ) -> list[Any]:
        key = primitive.name, primitive
        if key not in self._shared:
            text = [ir.StringImm(primitive.constants_text)] * bool(primitive.attributes())
            self._shared[key] = relax.ExternFunc(PREFIX + primitive.name), text
        callee, constants = self._shared[key]
        types = [self.dialect.relax_type(type) for type in results]
        call = relax.Call(
            ir.Op.get("relax.call_pure_packed"), [callee, *arguments, *constants], None, types
        )
        return self.fields(self.builder.emit(call, primitive.name), len(types))

    def fields(self, result: Any, count: int) -> list[Any]:
        if count == 1:
            return [result]
        return [self.builder.emit(relax.TupleGetItem(result, field)) for field in range(count)]


def identifier(name: str) -> str:
    """As TVMScript can read it. A function's attribute "reads" has its parameters' true names."""
    return re.sub(r"\W+|^(?=\d)", "_", name.strip("<>"))


def portable_module(lowering: Lowering, functions: Mapping[str, Any]) -> Any:
    return IRModule({name: _portable(lowering, name, functions[name]) for name in functions})


def _portable(lowering: Lowering, name: str, function: Any) -> Any:
    builder = relax.BlockBuilder()
    own, reads = PortableFunction(builder), [old.name for old in function.params]
    parameters = [own.variable(read, lowering.stored[read].type) for read in reads]
    known = dict(zip(function.params, parameters, strict=True))

    def rewrite(value: Any) -> Any:
        if isinstance(value, relax.TupleGetItem):
            return known[value.tuple_value][value.index]
        if not isinstance(value, relax.Call):
            return known[value]
        arguments = [known[argument] for argument in value.args]
        if not (application := lowering.dialect.application(value)):
            return builder.emit(relax.Call(value.op, arguments, value.attrs))
        results = own.call(application.primitive, arguments, application.results)
        return results if len(results) > 1 else results[0]

    with builder.function(name, parameters, {"reads": reads, "writes": function.attrs["writes"]}):
        with builder.dataflow():
            for binding in function.body.blocks[0].bindings:
                known[binding.var] = rewrite(binding.value)
            results = relax.Tuple([known[field] for field in function.body.body.fields])
            output = builder.emit_output(results)
        builder.emit_func_output(output)
    return builder.get()[name]
