"""Recurrences: one primitive that loops over time, another that loops back, and their cells.

A cell sees one vector of hidden units. `inputs` and `recurrent` hold that vector of each gate:
the input's projection, and the previous hidden state's, each with its bias.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from compiler.primitives.base import Partials, Primitive, Tensor, TensorType
from compiler.primitives.contraction import Filter, WeightGradient
from compiler.primitives.reduction import ColumnSum

if TYPE_CHECKING:
    from compiler.tir.vector import Vec


class CellResults(NamedTuple):
    hidden: Vec
    carry: Vec  # what the next step's cell gets directly, rather than through the weights
    saved: Sequence[Vec]


class CellAdjoints(NamedTuple):
    """Adjoints."""

    inputs: Sequence[Vec]
    recurrent: Sequence[Vec]
    carry: Vec


@dataclass(frozen=True)
class Cell(ABC):
    gates: ClassVar[int]
    saves: ClassVar[int]
    adds_projections: ClassVar[bool]  # then both have the same adjoint, which is stored once

    @abstractmethod
    def forward(
        self, inputs: Sequence[Vec], recurrent: Sequence[Vec], carry: Vec
    ) -> CellResults: ...

    @abstractmethod
    def backward(self, hidden: Vec, carry: Vec, saved: Sequence[Vec]) -> CellAdjoints:
        """`hidden` and `carry` are the adjoints of what `forward` returned."""

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class LstmCell(Cell):
    gates = 4
    saves = 6
    adds_projections = True

    def forward(self, inputs: Sequence[Vec], recurrent: Sequence[Vec], carry: Vec) -> CellResults:
        sums = [left + right for left, right in zip(inputs, recurrent, strict=True)]
        input_gate, forget_gate, output_gate = (sums[gate].sigmoid().shared() for gate in (0, 1, 3))
        candidate = sums[2].tanh().shared()
        memory = (forget_gate * carry + input_gate * candidate).shared()
        squashed = memory.tanh().shared()
        return CellResults(
            output_gate * squashed,
            memory,
            (input_gate, forget_gate, candidate, output_gate, carry, squashed),
        )

    def backward(self, hidden: Vec, carry: Vec, saved: Sequence[Vec]) -> CellAdjoints:
        input_gate, forget_gate, candidate, output_gate, earlier, squashed = saved
        memory = (hidden * output_gate * (1 - squashed * squashed) + carry).shared()
        gates = (
            memory * candidate * input_gate * (1 - input_gate),
            memory * earlier * forget_gate * (1 - forget_gate),
            memory * input_gate * (1 - candidate * candidate),
            hidden * squashed * output_gate * (1 - output_gate),
        )
        return CellAdjoints(gates, gates, memory * forget_gate)


@dataclass(frozen=True)
class GruCell(Cell):
    gates = 3
    saves = 5
    adds_projections = False

    def forward(self, inputs: Sequence[Vec], recurrent: Sequence[Vec], carry: Vec) -> CellResults:
        reset_gate, update_gate = (
            (inputs[gate] + recurrent[gate]).sigmoid().shared() for gate in (0, 1)
        )
        candidate = (reset_gate * recurrent[2] + inputs[2]).tanh().shared()
        gap = (carry - candidate).shared()
        hidden = (update_gate * gap + candidate).shared()
        return CellResults(hidden, hidden, (reset_gate, update_gate, candidate, recurrent[2], gap))

    def backward(self, hidden: Vec, carry: Vec, saved: Sequence[Vec]) -> CellAdjoints:
        reset_gate, update_gate, candidate, projected, gap = saved
        hidden = (hidden + carry).shared()
        inner = (hidden * (1 - update_gate) * (1 - candidate * candidate)).shared()
        gates = (
            inner * projected * reset_gate * (1 - reset_gate),
            hidden * gap * update_gate * (1 - update_gate),
        )
        return CellAdjoints((*gates, inner), (*gates, inner * reset_gate), hidden * update_gate)


@dataclass(frozen=True)
class Recurrence(Primitive):
    cell: Cell
    filter: Filter  # from the hidden state to the gates
    reverse: bool

    def flops(self, *operands: TensorType) -> int:
        return self.filter.flops(TensorType((*operands[0].shape[:-1], self.filter.outputs)))


@dataclass(frozen=True)
class Recur(Recurrence):
    """Takes projected inputs [batch, time, gates * H], weights `filter.shape`, bias [gates * H].

    Gives the hidden states [batch, time, H], the cell's saved values [batch, time, saves * H],
    and the state before each hidden state [batch, time, H].
    """

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rows, units = operands[0].shape[:-1], self.filter.inputs
        return tuple(TensorType((*rows, units * count)) for count in (1, self.cell.saves, 1))

    def gradient(self, adjoint: Tensor, results: Sequence[Tensor], *operands: Tensor) -> Partials:
        _, saved, predecessors = results
        back = RecurBack(self.cell, self.filter, self.reverse)
        adjoints = back.results(adjoint, saved, operands[1])
        recurrent = adjoints[-1]
        return (
            adjoints[0],
            WeightGradient(self.filter)(predecessors, recurrent),
            ColumnSum()(recurrent),
        )


@dataclass(frozen=True)
class RecurBack(Recurrence):
    """Takes the adjoint [batch, time, H], saved values [batch, time, saves * H], and weights.

    Gives the adjoints of the input and recurrent projections, each [batch, time, gates * H].
    """

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        gates = TensorType((*operands[0].shape[:-1], self.filter.outputs))
        return (gates,) if self.cell.adds_projections else (gates, gates)
