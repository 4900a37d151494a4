"""What will run, as Relax: a function for each distinct kernel, and entries that call them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from tvm import relax

from compiler.lower.portable import PortableFunction
from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel, Schedules
from compiler.primitives.movement import Reshape
from compiler.sizes import Length, evaluate, longest


def scheduled_module(schedules: Schedules, attributes: Mapping[str, object]) -> Any:
    """A kernel that runs again is called again. Each entry gets the `attributes`."""
    module = _Module()
    for name, kernels in schedules.items():
        module.add_entry(name, kernels, attributes)
    return module.builder.get()


class _Module:
    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self._functions: dict[Hashable, tuple[Any, list[Length]]] = {}
        self._names: Counter[str] = Counter()

    def add_entry(
        self, name: str, kernels: Sequence[Kernel], attributes: Mapping[str, Any]
    ) -> None:
        callees = [self._function(kernel) for kernel in kernels]
        made = {value for kernel in kernels for value in kernel.writes}
        roots = dict.fromkeys(value.root for kernel in kernels for value in kernel.reads)
        reads = [value for value in roots if value not in made]
        writes = [value for kernel in kernels for value in kernel.writes if value.stored_as]
        own = PortableFunction(self.builder)
        known = {value: own.variable(str(value.stored_as), value.type) for value in reads}
        lengths = dict.fromkeys(length for _, needed in callees for length in needed)
        named = {
            "reads": [one.stored_as for one in reads],
            "writes": [one.stored_as for one in writes],
        }

        def argument(value: Value) -> Any:
            if not value.viewed:
                return known[value]
            return own.call(Reshape(value.shape), [known[value.root]], [value.type])[0]

        parameters = [*_lengths_parameter(own, lengths), *known.values()]
        with self.builder.function(name, parameters, {**named, **attributes}):
            with self.builder.dataflow():
                for kernel, (callee, needed) in zip(kernels, callees, strict=True):
                    sizes = [relax.ShapeExpr([*map(own.dialect.length, needed)])] * bool(needed)
                    call = relax.Call(callee, [*sizes, *map(argument, kernel.reads)])
                    results = own.fields(self.builder.emit(call, kernel.phase), len(kernel.writes))
                    known |= zip(kernel.writes, results, strict=True)
                output = self.builder.emit_output(relax.Tuple([known[one] for one in writes]))
            self.builder.emit_func_output(output)

    def _function(self, kernel: Kernel) -> tuple[Any, list[Length]]:
        signature = kernel.signature(dict.fromkeys(kernel.writes, 0)), _order_of_writes(kernel)
        if signature not in self._functions:
            self._names[kernel.name] += 1
            name = f"fused_{kernel.name}_{self._names[kernel.name]}".removesuffix("_1")
            lengths = _lengths([*kernel.reads, *(one for op in kernel.ops for one in op.results)])
            function = _kernel_function(name, kernel, lengths)
            self._functions[signature] = self.builder.add_func(function, name), lengths
        return self._functions[signature]


def _kernel_function(name: str, kernel: Kernel, lengths: Sequence[Length]) -> Any:
    builder = relax.BlockBuilder()
    own = PortableFunction(builder)
    known = {value: own.variable(f"x{n}", value.type) for n, value in enumerate(kernel.reads)}
    parameters = [*_lengths_parameter(own, lengths), *known.values()]
    with builder.function(name, parameters, {"Primitive": True}, private=True):
        with builder.dataflow():
            for op in kernel.ops:
                types = [result.type for result in op.results]
                results = own.call(op.primitive, [known[one] for one in op.operands], types)
                known |= zip(op.results, results, strict=True)
            written = [known[value] for value in kernel.writes]
            output = builder.emit_output(relax.Tuple(written) if written[1:] else written[0])
        builder.emit_func_output(output)
    return builder.get()[name]


def _order_of_writes(kernel: Kernel) -> tuple[int, ...]:
    results = [result for op in kernel.ops for result in op.results]
    return tuple(map(results.index, kernel.writes))


def _lengths(values: Iterable[Value]) -> list[Length]:
    found: dict[Length, int] = {}
    for size in dict.fromkeys(longest(size) for value in values for size in value.shape):
        evaluate(size, lambda length: found.setdefault(length, 1))
    return list(found)


def _lengths_parameter(function: PortableFunction, lengths: Iterable[Length]) -> list[Any]:
    """No operand need have a length as the size of an axis, so the lengths come first."""
    sizes = [function.dialect.length(length) for length in lengths]
    return [relax.Var("lengths", relax.ShapeType(sizes))] if sizes else []
