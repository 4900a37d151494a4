"""The packed functions through which the virtual machine reaches a model's memory and kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

from tvm import ir, tirx

from compiler.codegen.interface import Interface, Port, Range, State, count_elements
from compiler.plan.program import THREAD_HEADER_BYTES, WORD_BYTES
from compiler.tir.builder import (
    Expr,
    Function,
    Index,
    both,
    call,
    emit,
    equal,
    expression,
    loop,
    maximum,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec
from runtime.data.slots import Axis
from runtime.executors.panels import Panels

_WORD_TYPES = ("float32", "int32")


class _Packed(Function):
    def tensor(self, name: str, dtype: str) -> tuple[Pointer, Index]:
        """A parameter with one axis, and its size."""
        size = tirx.Var(f"{name}_size", "int64")
        self.parameters.append(tirx.decl_buffer((size,), dtype, name, layout=None))
        return Pointer(self.parameters[-1], dtype), size

    def memory(self, dtype: str) -> Pointer:
        return Pointer.to(self.tensor("memory", "uint8")[0].address(), dtype)

    def scalar(self, name: str, dtype: str = "int64") -> Expr:
        self.parameters.append(tirx.Var(name, dtype))
        return self.parameters[-1]


def helper_functions(interface: Interface) -> dict[str, Any]:
    functions: dict[str, Any] = {}

    @contextmanager
    def define(name: str) -> Iterator[_Packed]:
        function = _Packed()
        with function:
            yield function
        functions[name] = function.finish().with_attr("global_symbol", name)

    with define("launch") as function:
        _launch(function, interface)
    with define("initialise") as function:
        _initialise(function, interface)
    with define("require_two_values") as function:
        _require(function.scalar("values") > 1, "batch norm needs more than 1 value per channel")
    for length in (interface.batch, *interface.lengths):
        with define(f"set_length_{length.name}") as function:
            _set_length(function, length, interface.batch)
    for length in interface.per_sample:
        with define(f"set_lengths_{length.name}") as function:
            _set_lengths(function, length)
    for number, shape in enumerate(interface.ragged_shapes):
        with define(f"total_{number}") as function:
            _add_up_elements(function, interface, shape)
    for port in filter(lambda port: interface.is_ragged(port.shape), interface.feeds.values()):
        with define(f"require_total_{port.name}") as function:
            is_whole = equal(function.scalar("given"), function.scalar("total"))
            _require(is_whole, f"{port.name} must hold as many elements as the lengths add up to")
    for port in interface.checked(interface.feeds.values(), with_loss=True):
        with define(f"check_{port.name}") as function:
            _check_range(function, port)
    for tensor in filter(None, (interface.run_length, *interface.class_weights)):
        with define(f"require_given_{tensor.word}") as function:
            _require_given(function, tensor)
    for dtype in _WORD_TYPES:
        with define(f"set_word_{dtype}") as function:
            words, word = function.memory(dtype), function.scalar("word")
            _store(words + word, function.scalar("value", dtype.replace("32", "64")))
        with define(f"write_{dtype}") as function:
            _copy(function, dtype, is_write=True)
        with define(f"read_{dtype}") as function:
            _copy(function, dtype, is_write=False)
    return functions


def _launch(function: _Packed, interface: Interface) -> None:
    memory, size = function.tensor("memory", "uint8")
    number, threads = function.integer("number"), function.integer("threads")
    program, others = interface.program, tirx.Cast("int64", threads - 1)
    each = program.thread_bytes - THREAD_HEADER_BYTES
    scratch = others * each
    if program.scratch_room:
        scratch = tirx.min(scratch, tirx.IntImm("int64", program.scratch_room - each))
    for_one = tirx.IntImm("int64", interface.words * WORD_BYTES)
    least = for_one + others * THREAD_HEADER_BYTES + scratch
    _require(both(threads > 0, size >= least), "the memory is too small for that many threads")
    call("tvmnet_run", memory.address(), number, threads)


def _initialise(function: _Packed, interface: Interface) -> None:
    memory, size = function.tensor("memory", "uint8")
    call("memset", memory.address(), 0, size)
    words = Pointer.to(memory.address(), "float32")
    for start, values in interface.constants:
        for word, value in enumerate(values, start):
            (words + tirx.IntImm("int64", word)).store(value)


def _set_length(function: _Packed, length: Range, batch: Range) -> None:
    """For all samples."""
    words, value = function.memory("int32"), function.scalar("value")
    _require_within(value, length)
    _store(words + length.word, value)
    if length.each is not None:
        for sample in loop(batch.most):
            _store(_at_word(words, length.each, sample), value)


def _set_lengths(function: _Packed, length: Range) -> None:
    """Each sample's own, and the longest. The samples have been counted already."""
    assert length.each is not None
    words, (values, samples) = function.memory("int32"), function.tensor("values", "int32")
    longest = Variable(Vec.index(0), "longest")
    for sample in loop(tirx.Cast("int32", samples)):
        value = (values + sample).load().expr
        _require_within(value, length)
        _store(_at_word(words, length.each, sample), value)
        longest.set(Vec.index(maximum(longest.current.expr, value)))
    _store(words + length.word, longest.current.expr)


def _require_within(value: Expr, length: Range) -> None:
    is_allowed = both(value >= length.least, value <= length.most)
    _require(is_allowed, f"{length.name} must be {length.least} to {length.most}")


def _add_up_elements(function: _Packed, interface: Interface, shape: Sequence[Axis]) -> None:
    """Of all samples, at the lengths that are in memory."""
    words, (result, _) = function.memory("int32"), function.tensor("result", "int64")
    total = Variable(Vec.index(0), "total")
    for sample in loop((words + interface.batch.word).load().expr):
        places = {
            one.name: words + one.word if one.each is None else _at_word(words, one.each, sample)
            for one in interface.lengths
        }
        lengths = {name: place.load().expr for name, place in places.items()}
        total.add(Vec.index(count_elements(shape, lengths)))
    _store(result, total.current.expr)


def _at_word(words: Pointer, first: int, index: Index) -> Pointer:
    return words + (tirx.IntImm("int64", first) + tirx.Cast("int64", expression(index)))


def _check_range(function: _Packed, port: Port) -> None:
    values, count = function.tensor("values", port.dtype)
    for index in loop(tirx.Cast("int32", count)):
        is_allowed = tirx.Not(port.refuses((values + index).load().expr, index))
        _require(is_allowed, f"{port.name} takes {port.range_text}")


def _require_given(function: _Packed, tensor: State) -> None:
    values = function.memory("float32") + tirx.IntImm("int64", tensor.word)
    for index in loop(prod(tensor.shape)):
        message = f"{tensor.name} must be above 0: call set/{tensor.name} first"
        _require(((values + index).load() > 0).expr, message)


def _copy(function: _Packed, dtype: str, is_write: bool) -> None:
    """Between a tensor in PyTorch's layout and its panels in memory."""
    words = function.memory(dtype) + function.scalar("word")
    panels = Panels(*map(function.integer, Panels._fields))
    values, count = function.tensor("values", dtype)
    for index in loop(tirx.Cast("int32", count)):
        stored = words + tirx.Cast("int64", panels.place_of(index))
        source, destination = (values + index, stored) if is_write else (stored, values + index)
        destination.store(source.load())


def _store(place: Pointer, value: Expr) -> None:
    emit(tirx.BufferStore(place.buffer, tirx.Cast(place.dtype, value), [place.offset]))


def _require(condition: Expr, message: str) -> None:
    # The constructor takes the condition first, though its Python signature says otherwise.
    emit(tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(message)]))
