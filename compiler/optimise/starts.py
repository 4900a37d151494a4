"""Gives the kernels that meet ragged tensors a table of where their samples start."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from compiler.optimise.graph import Op, Value
from compiler.optimise.kernel import Kernel, Schedules
from compiler.primitives.base import TensorType
from compiler.primitives.contraction import Convolve, ConvolveTransposed, WeightGradient
from compiler.primitives.elementwise import Count
from compiler.primitives.movement import Place, Slice
from compiler.primitives.starts import Starts
from compiler.sizes import Length, Shape, ragged_sizes
from runtime.executors.base import lengths_name


def lengths_tensors(batch: Length, lengths: Sequence[Length]) -> dict[str, TensorType]:
    return {lengths_name(one.name): TensorType((batch.limit,), "int32") for one in lengths}


def with_starts(
    schedules: Mapping[str, list[Kernel]], batch: Length, lengths: Sequence[Length]
) -> Schedules:
    """Each entry that needs the table makes it first. All make the same, so they share code."""
    products = {kernel: [*_products(kernel)] for own in schedules.values() for kernel in own}
    alone = ((length.size,) for length in lengths)
    distinct = dict.fromkeys([*alone, *(one for own in products.values() for one in own)])
    starts = Starts(batch, tuple(lengths), tuple(distinct))

    def measured(kernels: list[Kernel]) -> list[Kernel]:
        if not any(map(products.get, kernels)):
            return kernels
        given = (Value(type, stored_as=n) for n, type in lengths_tensors(batch, lengths).items())
        op = Op(starts, list(given), None, "forward")
        (table,) = op.results
        first = Kernel(table.shape, op, (op,), op.results, None, "forward")
        return [first, *(replace(one, starts=table) if products[one] else one for one in kernels)]

    return {name: measured(kernels) for name, kernels in schedules.items()}


def _products(kernel: Kernel) -> Iterator[Shape]:
    """The ragged sizes of its tensors' rows and elements, of what it counts, and of its bounds."""
    shapes = [value.shape for op in kernel.ops for value in (*op.operands, *op.results)]
    shapes += [shape[:-1] for shape in shapes]
    for op in kernel.ops:
        if isinstance(op.primitive, Convolve | ConvolveTransposed | WeightGradient):
            shapes += [value.shape[:2] for value in (*op.operands, *op.results)]  # images' lines
        match op.primitive:
            case Count(shape=counted):
                shapes.append(counted)
            case ConvolveTransposed(steps=steps):
                shapes.append(steps)
            case Slice(start=start):
                shapes.append((start,))
            case Place(starts=starts):
                shapes += [(start,) for start in starts]
    return filter(None, map(ragged_sizes, shapes))
