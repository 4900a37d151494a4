"""Recurrent layers, stacked and bidirectional."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from compiler.layers.arguments import Count, Flag, whole
from compiler.layers.base import Layer
from compiler.layers.dense import project
from compiler.layers.parameters import Parameter, Uniform
from compiler.layers.site import Arranged, Site
from compiler.primitives.movement import concatenate
from compiler.primitives.recurrence import Cell, GruCell, LstmCell, Recur
from compiler.sizes import Shape

MAX_STACKED = 64


@dataclass(frozen=True)
class Recurrent(Layer):
    cell: ClassVar[Cell]
    hidden: Count
    layers: Annotated[int, whole(1, MAX_STACKED)] = 1
    bidirectional: Flag = False

    @property
    def directions(self) -> tuple[str, ...]:
        """What the names of each direction's parameters end with."""
        return ("", "_reverse") if self.bidirectional else ("",)

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "T, C")
        self.fixed(source, 1)
        return (source[0], len(self.directions) * self.hidden)

    def copies(self, sources: int) -> int:
        return self.layers * len(self.directions)

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        return ((sources[0][0], len(self.directions) * self.cell.gates * self.hidden),)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        rows, width = self.cell.gates * self.hidden, self.fixed(sources[0], 1)
        shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(self.layers):
            for direction in self.directions:
                shapes[f"weight_ih_l{layer}{direction}"] = (rows, width)
                shapes[f"weight_hh_l{layer}{direction}"] = (rows, self.hidden)
                shapes[f"bias_ih_l{layer}{direction}"] = (rows,)
                shapes[f"bias_hh_l{layer}{direction}"] = (rows,)
            width = len(self.directions) * self.hidden
        initial = Uniform(self.hidden**-0.5)
        return {name: Parameter(shape, initial) for name, shape in shapes.items()}

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x = sources[0].row_major().tensor
        for layer in range(self.layers):
            passes = []
            for direction in self.directions:
                suffix = f"l{layer}{direction}"
                projected = project(site, x, f"weight_ih_{suffix}", f"bias_ih_{suffix}")
                filter, weights = site.weights(site.node.parameters[f"weight_hh_{suffix}"])
                recur = Recur(self.cell, filter, reverse=bool(direction))
                passes.append(recur(projected, weights, site.parameter(f"bias_hh_{suffix}")))
            x = concatenate(passes, axis=2) if self.bidirectional else passes[0]
        return Arranged.plain(x)


class Lstm(Recurrent):
    name = "lstm"
    cell = LstmCell()


class Gru(Recurrent):
    name = "gru"
    cell = GruCell()
