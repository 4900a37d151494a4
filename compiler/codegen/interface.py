"""A program's arguments and state, for back ends whose code is called without the runtime.

It is read from the description that the runtime reads, so all of them check and copy alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from math import prod
from typing import Any, NamedTuple

from tvm import tirx

from compiler.plan.describe import describe_optimizer_state, describe_tensor
from compiler.plan.program import WORD_BYTES, Program
from compiler.tir.builder import Expr, Index
from runtime.artifact.encoding import Encoding
from runtime.data.signature import Signature
from runtime.data.slots import Axis, Slot, axis_size
from runtime.executors.base import (
    LOSS,
    OUTPUT,
    RUN_LENGTH,
    TARGET,
    average_name,
    input_name,
    lengths_name,
    output_name,
)
from runtime.executors.layout import pytorch_shapes
from runtime.executors.panels import Panels
from runtime.executors.split import frozen_name

_INT32 = range(-(2**31), 2**31)


class Port(NamedTuple):
    """An input, a target or an output."""

    name: str  # input_x, target_y or output_z; only target or output for one that has no name
    word: int  # where it starts in memory
    dtype: str
    shape: tuple[Axis, ...]  # of one sample
    bounds: tuple[int, int] | None = None  # the least and the greatest value, if it has any
    ignored: int | None = None  # is allowed too
    column_limits: tuple[tuple[range, int], ...] = ()  # in place of the greatest value

    def count(self, lengths: Mapping[str, Index]) -> Index:
        """The elements in one sample."""
        return count_elements(self.shape, lengths)

    @property
    def range_text(self) -> str:
        assert self.bounds
        ranges = (
            f"0 to {limit - 1} in [..., {run.start}:{run.stop}{f':{run.step}' * (run.step > 1)}]"
            for run, limit in self.column_limits
        )
        return ", ".join(ranges) or "{} to {}".format(*self.bounds)

    def refuses(self, value: Expr, index: Expr) -> Expr:
        """`index` is the value's place in the batch."""
        assert self.bounds
        least, greatest = (tirx.const(bound, self.dtype) for bound in self.bounds)
        excesses = [] if self.column_limits else [value > greatest]
        for run, limit in self.column_limits:
            column = tirx.truncmod(index, self.shape[-1])
            is_on_step = tirx.EQ(tirx.truncmod(column, run.step), run.start % run.step)
            within = column >= run.start, column < run.stop, is_on_step
            excesses.append(reduce(tirx.And, (*within, value >= limit)))
        tests = [reduce(tirx.Or, excesses, value < least)]
        if self.ignored is not None:
            tests.append(tirx.NE(value, tirx.const(self.ignored, self.dtype)))
        return reduce(tirx.And, tests)


class Range(NamedTuple):
    """A length that each call chooses."""

    name: str
    word: int
    least: int
    most: int
    each: int | None = None  # the word where each sample's own value starts, if they may differ


class State(NamedTuple):
    """A tensor that lasts from call to call, and that a caller may read and write."""

    name: str
    word: int
    shape: tuple[int, ...]  # PyTorch's
    panels: Panels  # of its words, if it has an encoding
    encoding: Encoding | None = None


class SplitState(NamedTuple):
    """The trained part of a parameter or of its average, which callers see with the frozen part."""

    name: str
    rest: str
    runs: tuple[int, ...]  # how many elements of each take turns in PyTorch's layout


class Interface:
    def __init__(self, program: Program, description: Mapping[str, Any]) -> None:
        """`description` is the part of meta.json that the spec alone decides."""
        self.program, self.description = program, description
        self.training = description["training"]
        self.signature = signature = Signature.from_meta(description)
        self.batch = Range("batch", self.word("length/batch"), 1, signature.batch)
        self.lengths = [
            Range(name, self.word(f"length/{name}"), *span, self._each(name))
            for name, span in signature.lengths.items()
        ]
        self.per_sample = [length for length in self.lengths if length.each is not None]
        self.feeds = {name: self._feed(slot) for name, slot in signature.slots.items()}
        self.inputs = [self.feeds[slot.name] for slot in signature.inputs]
        self.targets = [self.feeds[slot.name] for slot in signature.targets]
        self.outputs = [
            self._port("output", one.name, output_name(one.name), one.shape)
            for one in signature.outputs
        ]
        self.state = self._state()
        self.parameters = [self.state[one["name"]] for one in description["parameters"]]

    def word(self, name: str) -> int:
        return self.program.offsets[name] // WORD_BYTES

    @property
    def words(self) -> int:
        """All the memory that one thread needs."""
        program = self.program
        return self.word("threads") + -(-(program.thread_bytes + program.overread) // WORD_BYTES)

    @property
    def loss(self) -> int:
        return self.word(LOSS)

    @property
    def run_length(self) -> State | None:
        return self.state.get(RUN_LENGTH)

    @property
    def class_weights(self) -> list[State]:
        """Those that are balanced on the training data. Until then they are zeros."""
        names = dict.fromkeys(term.weights_tensor for term in self.signature.terms)
        return [self.state[name] for name in names if name]

    def average(self, parameter: State) -> State | None:
        return self.state.get(average_name(parameter.name))

    @property
    def splits(self) -> list[SplitState]:
        return [
            SplitState(
                own, one.parts[1].name, tuple(prod(p.shape[split.axis :]) for p in one.parts)
            )
            for name, one in self.program.network.parameters.items()
            if (split := one.split)
            for own in (name, average_name(name))
            if own in self.state
        ]

    @property
    def listed_count(self) -> int:
        """Of the state tensors, less the frozen parts at the end."""
        return len(self.state) - len({one.rest for one in self.splits})

    def lengths_of(self, ports: Iterable[Port]) -> list[Range]:
        """Those that the ports' shapes give."""
        named = {axis for port in ports for axis in port.shape if isinstance(axis, str)}
        return [length for length in self.lengths if length.name in named]

    def is_ragged(self, shape: Iterable[Axis]) -> bool:
        """Whether the samples of one call may differ in this shape."""
        met: defaultdict[str, int] = defaultdict(int)
        count_elements(shape, met)
        return not self.signature.per_sample.isdisjoint(met)

    def checked(self, feeds: Iterable[Port], with_loss: bool) -> list[Port]:
        """Those whose values a call must check. Only the loss needs a float within bounds."""
        return [port for port in feeds if port.bounds and (with_loss or port.dtype == "int32")]

    @property
    def batch_norm_shapes(self) -> list[list[Axis]]:
        """One sample's values for each channel, where a batch might have one and so not train."""
        shapes = {str(shape): shape for shape in self.training["batch_norm_shapes"].values()}
        return [
            shape
            for shape in shapes.values()
            if not any(isinstance(size, int) and size > 1 for size in shape)
        ]

    @property
    def ragged_shapes(self) -> list[tuple[Axis, ...]]:
        """Those whose elements a call counts by adding up its samples'."""
        shapes = [port.shape for port in (*self.feeds.values(), *self.outputs)]
        if self.training:
            shapes += map(tuple, self.batch_norm_shapes)
            shapes += [self.signature.positions] * ("step" not in self.program.entries)
        return list({str(shape): shape for shape in shapes if self.is_ragged(shape)}.values())

    @property
    def constants(self) -> list[tuple[int, tuple[float, ...]]]:
        """Where each starts, and its values."""
        tensors = self.program.stored.items()
        return [(self.word(name), tensor.values) for name, tensor in tensors if tensor.values]

    def _each(self, length: str) -> int | None:
        return self.word(lengths_name(length)) if length in self.signature.per_sample else None

    def _state(self) -> dict[str, State]:
        """Parameters and statistics come first, and the frozen parts of split ones last.

        Only several ranks have a use for a divisor.
        """
        slots = {"optimizer_state": describe_optimizer_state(self.program)}
        divisors = {term.divisor_tensor for term in self.signature.terms}
        shapes = pytorch_shapes({**self.description, **slots})
        return {
            name: self._state_tensor(name, shapes[name])
            for name in sorted(shapes, key=lambda name: name.startswith(frozen_name("")))
            if name in self.program.stored and name not in divisors
        }

    def _state_tensor(self, name: str, shape: tuple[int, ...]) -> State:
        tensor = describe_tensor(self.program, name)
        return State(name, self.word(name), shape, Panels.of(tensor), Encoding.of(tensor, shape))

    def _feed(self, slot: Slot) -> Port:
        kind = "target" if slot.is_target else "input"
        port = self._port(kind, slot.name, input_name(slot.name), slot.shape)
        if port.dtype == "uint8":  # every byte is a valid pixel
            _, *shape = describe_tensor(self.program, input_name(slot.name))["shape"]
            return port._replace(shape=tuple(shape))
        return port._replace(
            bounds=slot.allowed if slot.class_count else None,
            ignored=slot.ignored if (slot.ignored or 0) in _INT32 else None,
            column_limits=slot.column_limits,
        )

    def _port(self, kind: str, name: str, tensor: str, shape: tuple[Axis, ...]) -> Port:
        title = kind if name in (TARGET, OUTPUT) else f"{kind}_{name}"
        return Port(title, self.word(tensor), self.program.stored[tensor].type.dtype, shape)


def count_elements(shape: Iterable[Axis], lengths: Mapping[str, Index]) -> Index:
    return prod(axis_size(axis, lengths) for axis in shape)
