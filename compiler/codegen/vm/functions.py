"""The Relax functions of the executable. docs/executors.md gives their signatures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from tvm import ir, relax, tirx

from compiler.codegen.interface import Interface, State
from compiler.codegen.vm.helpers import helper_functions
from compiler.plan.program import WORD_BYTES
from compiler.tir.builder import Expr
from runtime.data.slots import Axis, axis_size
from runtime.executors.base import LOSS, Controls
from runtime.executors.panels import Panels

_PLAIN = Panels()


def relax_module(interface: Interface) -> Any:
    module = _Module(interface)
    first = 0
    for name, entry in interface.program.entries.items():
        launches = range(first, first + len(entry.launches))
        module.define_run(name, launches)
        module.define_entry(name, launches, is_ragged=False)
        if interface.per_sample and interface.program.entry_tensors[name].feeds:
            module.define_entry(name, launches, is_ragged=True)
        first = launches.stop
    module.define_create()
    for tensor in interface.state.values():
        module.define_access(tensor)
    return module.functions


class _Module:
    def __init__(self, interface: Interface) -> None:
        self.interface, self.builder = interface, relax.BlockBuilder()
        self.memory_type = relax.TensorType([interface.words * WORD_BYTES], "uint8")
        self.functions = ir.IRModule(helper_functions(interface))

    def define_run(self, entry: str, launches: range) -> None:
        """Runs on what is in memory already, one call for each kernel."""
        memory = relax.Var("memory", relax.TensorType(dtype="uint8", ndim=1))
        threads = _scalar("threads", "int64")
        with self._function(f"run/{entry}", memory, threads):
            for number in launches:
                self._call("launch", memory, number, threads)

    def define_entry(self, entry: str, launches: range, is_ragged: bool) -> None:
        """Checks and copies its arguments, runs on one thread, and gives the loss or outputs."""
        interface, memory = self.interface, relax.Var("memory", self.memory_type)
        fed, returned, changes = interface.program.entry_tensors[entry]
        is_training = bool(fed and changes)
        is_updating = not interface.program.network.trained.isdisjoint(changes)
        ports = [interface.feeds[name] for name in fed]
        ranges = [interface.batch, *interface.lengths_of(ports)] if ports else []
        own = [one.name for one in ranges if is_ragged and one in interface.per_sample]
        lengths = {one.name: tirx.Var(one.name, "int64") for one in ranges if one.name not in own}
        each = {n: relax.Var(n, relax.TensorType([lengths["batch"]], "int32")) for n in own}

        def is_flat(shape: Sequence[Axis]) -> bool:
            return is_ragged and interface.is_ragged(shape)

        def sized(shape: Sequence[Axis]) -> list[Expr]:
            if is_flat(shape):
                return [self._total(memory, shape)]
            return [lengths["batch"], *(axis_size(axis, lengths) for axis in shape)]

        sizes = {
            one.name: [tirx.Var(f"{one.name}_size", "int64")]
            if is_flat(one.shape)
            else sized(one.shape)
            for one in ports
        }
        feeds = {
            one.name: relax.Var(one.name, relax.TensorType(sizes[one.name], one.dtype))
            for one in ports
        }
        controls = {
            name: _scalar(name, _control_type(name)) for name in _controls(is_training, is_updating)
        }
        parameters = memory, *each.values(), *feeds.values(), *controls.values()
        with self._function(f"ragged/{entry}" if is_ragged else entry, *parameters) as results:
            for name, length in lengths.items():
                self._call(f"set_length_{name}", memory, length)
            for name, values in each.items():
                self._call(f"set_lengths_{name}", memory, values)
            for port in filter(lambda port: is_flat(port.shape), ports):
                self._call(f"require_total_{port.name}", *sizes[port.name], *sized(port.shape))
            for shape in interface.batch_norm_shapes if is_training else ():
                self._call("require_two_values", prod(sized(shape)))
            for tensor in interface.class_weights if LOSS in returned else ():
                self._call(f"require_given_{tensor.word}", memory)
            if is_updating and interface.run_length:
                self._call(f"require_given_{interface.run_length.word}", memory)
            for port in interface.checked(ports, LOSS in returned):
                self._call(f"check_{port.name}", self._flat(feeds[port.name]))
            for port in ports:
                self._write(memory, port.word, feeds[port.name])
            for name, value in controls.items():
                setter = f"set_word_{_control_type(name).replace('64', '32')}"
                self._call(setter, memory, interface.word(f"control/{name}"), value)
            for number in launches:
                self._call("launch", memory, number, 1)
            if LOSS in returned:
                results.append(self._read(memory, interface.loss, []))
            elif returned:
                for port in interface.outputs:
                    results.append(self._read(memory, port.word, sized(port.shape)))

    def define_create(self) -> None:
        with self._function("create") as results:
            results.append(self._allocate(self.memory_type.shape, "uint8"))
            self._call("initialise", *results)

    def define_access(self, tensor: State) -> None:
        """A weight in a narrow storage passes as its words."""
        encoding, memory = tensor.encoding, relax.Var("memory", self.memory_type)
        shape, dtype = (encoding.stored_shape, "int32") if encoding else (tensor.shape, "float32")
        with self._function(f"get/{tensor.name}", memory) as results:
            results.append(self._read(memory, tensor.word, shape, tensor.panels, dtype))
        memory = relax.Var("memory", self.memory_type)
        values = relax.Var("values", relax.TensorType(shape, dtype))
        with self._function(f"set/{tensor.name}", memory, values):
            # Predictions read the average, so it starts again from a parameter's new value.
            for one in filter(None, (tensor, self.interface.average(tensor))):
                self._write(memory, one.word, values, one.panels)

    @contextmanager
    def _function(self, name: str, *parameters: Expr) -> Iterator[list[Expr]]:
        """It returns what the body puts in the list: one tensor, or else a tuple."""
        results: list[Expr] = []
        # A builder would turn the dots of a parameter's name into underscores.
        self.builder = relax.BlockBuilder()
        with self.builder.function("main", list(parameters), pure=False):
            yield results
            self.builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
        function, symbol = self.builder.get()["main"], ir.GlobalVar(name)
        self.functions[symbol] = function.with_attr("global_symbol", name)

    def _call(self, name: str, *arguments: Expr, result: Any = None) -> Expr:
        values = [relax.prim_value(one, "int64") if type(one) is int else one for one in arguments]
        call = relax.Call(relax.ExternFunc(name), values, ty_args=[result or relax.TupleType([])])
        return self.builder.emit(call)

    def _allocate(self, shape: Any, dtype: str) -> Expr:
        return self.builder.emit(relax.op.builtin.alloc_tensor(shape, dtype, 0))

    def _total(self, memory: Expr, shape: Sequence[Axis]) -> Expr:
        """The elements of all samples of a ragged shape, once their lengths are in memory."""
        counted, total = self._allocate(relax.ShapeExpr([1]), "int64"), tirx.Var("total", "int64")
        self._call(f"total_{self.interface.ragged_shapes.index(tuple(shape))}", memory, counted)
        found = self._call("vm.builtin.tensor_to_shape", counted, result=relax.ShapeType(ndim=1))
        self.builder.match_cast(found, relax.ShapeType([total]))
        return total

    def _flat(self, tensor: Expr) -> Expr:
        """A view, with one axis."""
        shape = relax.ShapeExpr([prod(tensor.ty.shape.values)])
        result = relax.TensorType(shape, tensor.ty.dtype)
        return self._call("vm.builtin.reshape", tensor, shape, result=result)

    def _write(self, memory: Expr, word: int, tensor: Expr, panels: Panels = _PLAIN) -> None:
        self._call(f"write_{tensor.ty.dtype}", memory, word, *panels, self._flat(tensor))

    def _read(
        self,
        memory: Expr,
        word: int,
        shape: Sequence[Expr],
        panels: Panels = _PLAIN,
        dtype: str = "float32",
    ) -> Expr:
        tensor = self._allocate(relax.ShapeExpr(list(shape)), dtype)
        self._call(f"read_{dtype}", memory, word, *panels, self._flat(tensor))
        return tensor


def _controls(is_training: bool, is_updating: bool) -> list[str]:
    """Those that an entry takes, whether or not this model's kernels read them."""
    return [
        *(("lr", "updates") if is_updating else ()),
        *(("batches", "seed") if is_training else ()),
        *(("loss_weight",) if is_training and not is_updating else ()),
    ]


def _control_type(name: str) -> str:
    return "int64" if isinstance(Controls._field_defaults[name], int) else "float64"


def _scalar(name: str, dtype: str) -> Expr:
    return relax.Var(name, ir.PrimType(dtype))
