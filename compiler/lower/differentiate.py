"""The adjoint of the training function, by `relax.transform.Gradient`.

That pass recurses once for each binding in a chain, and its time is quadratic in the bindings that
it finds unused. So it gets one short piece of the function at a time, from the last to the first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tvm import IRModule, relax
from tvm.relax.analysis import free_vars

from compiler.lower.function import Lowering, rebuilt
from compiler.lower.tracer import operator
from runtime.executors.base import LOSS, gradient_name

_BINDINGS_IN_PIECE = 128


def differentiate(lowering: Lowering, forward: Any, trained: Sequence[str]) -> Any:
    """A function that also writes each trained parameter's gradient."""
    writes = [str(name) for name in forward.attrs["writes"]]
    by_name = {variable.name: variable for variable in forward.params}
    wanted = [by_name[name] for name in trained]
    bindings, results = list(forward.body.blocks[0].bindings), list(forward.body.body.fields)

    backward = _Backward(results[writes.index(LOSS)], _dependents(wanted, bindings))
    with lowering.dialect.differentiating():
        for piece in reversed(list(_pieces(bindings))):
            backward.extend(piece)
    results += [backward.adjoints[parameter] for parameter in wanted]

    for name in trained:
        lowering.stored[gradient_name(name)] = lowering.stored[name]
    adjoint = rebuilt(forward, _needed(bindings + backward.bindings, results), relax.Tuple(results))
    return adjoint.with_attr("writes", writes + [gradient_name(name) for name in trained])


class _Backward:
    def __init__(self, loss: Any, dependents: set[Any]) -> None:
        self._dependents = dependents
        self.adjoints = {loss: relax.Var("loss_adjoint", loss.ty)}  # from the pieces so far
        ones = relax.BlockBuilder().normalize(relax.op.ones((), "float32"))
        self.bindings = [relax.VarBinding(self.adjoints[loss], ones)]

    def extend(self, piece: Sequence[Any]) -> None:
        """Carry the adjoints back through the piece before those taken so far."""
        own = dict.fromkeys(binding.var for binding in piece)
        read = dict.fromkeys(used for binding in piece for used in free_vars(binding.value))
        inputs = [variable for variable in read if variable not in own]
        wanted = [it for it in inputs if it in self._dependents and it.ty.dtype == "float32"]
        if not wanted or self.adjoints.keys().isdisjoint(own):
            return
        seeds = {it: self.adjoints.pop(it) for it in (*own, *wanted) if it in self.adjoints}
        function = _as_function(piece, inputs, seeds)
        parameters = dict(zip(inputs, function.params, strict=False))
        gradient = relax.transform.Gradient("piece", [parameters[it] for it in wanted])
        adjoint = gradient(IRModule({"piece": function}))["piece_adjoint"]

        bindings = list(adjoint.body.blocks[0].bindings)
        self.bindings += [*map(relax.VarBinding, adjoint.params, [*inputs, *seeds.values()])]
        self.bindings += bindings
        zeros = _zeros(bindings)
        found = zip(wanted, adjoint.body.body.fields[1].fields, strict=True)
        self.adjoints |= {variable: it for variable, it in found if it not in zeros}


def _as_function(piece: Sequence[Any], inputs: Sequence[Any], seeds: dict[Any, Any]) -> Any:
    """Of the inputs and the seeds, which are the adjoints that later pieces gave their keys."""
    builder = relax.BlockBuilder()
    parameters = [relax.Var(variable.name, variable.ty) for variable in (*inputs, *seeds.values())]
    known = dict(zip(inputs, parameters, strict=False))

    def rewrite(value: Any) -> Any:
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(known[value.tuple_value], value.index)
        if isinstance(value, relax.Call):
            arguments = [known[argument] for argument in value.args]
            return relax.Call(value.op, arguments, value.attrs, value.ty_args)
        return known[value]

    with builder.function("piece", parameters):
        with builder.dataflow():
            for binding in piece:
                known[binding.var] = builder.emit(rewrite(binding.value), binding.var.name)
            operands = [*(known[variable] for variable in seeds), *parameters[len(inputs) :]]
            scalar = relax.TensorType([], "float32")
            product = relax.Call(operator("seed", _seed_gradient), operands, None, [scalar])
            result = builder.emit_output(product)
        builder.emit_func_output(result)
    return builder.get()["piece"]


def _seed_gradient(result: Any, call: Any, adjoint: Any, builder: Any) -> list[Any]:
    """The call stands for the inner product of some values and their adjoints. It never runs."""
    adjoints = list(call.args)[len(call.args) // 2 :]
    return [*adjoints, *map(relax.op.grad.no_grad, adjoints)]


def _pieces(bindings: Iterable[Any]) -> Iterator[list[Any]]:
    """A tuple stays with its fields, so only tensors pass between pieces."""
    piece: list[Any] = []
    for binding in bindings:
        if len(piece) >= _BINDINGS_IN_PIECE and not isinstance(binding.value, relax.TupleGetItem):
            yield piece
            piece = []
        piece.append(binding)
    yield piece


def _dependents(variables: Iterable[Any], bindings: Iterable[Any]) -> set[Any]:
    found = set(variables)
    for binding in bindings:
        if not found.isdisjoint(free_vars(binding.value)):
            found.add(binding.var)
    return found


def _zeros(bindings: Iterable[Any]) -> set[Any]:
    """The adjoints that `Gradient` makes up for inputs that get none, such as statistics."""
    found = set()
    for binding in bindings:
        value = binding.value
        if value.op.name == "relax.zeros" if isinstance(value, relax.Call) else value in found:
            found.add(binding.var)
    return found


def _needed(bindings: Sequence[Any], results: Iterable[Any]) -> list[Any]:
    wanted, kept = set(results), []
    for binding in reversed(bindings):
        if binding.var in wanted:
            wanted.update(free_vars(binding.value))
            kept.append(binding)
    return kept[::-1]
