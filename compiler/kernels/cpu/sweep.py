"""Kernels with no product in them: elementwise work, gathers, and reductions along rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod

from compiler.kernels.cpu.epilogue import SHORT_BLOCK_ROWS, Epilogue
from compiler.kernels.cpu.team import Team, Worker
from compiler.kernels.cpu.units import Units
from compiler.kernels.point import Point, ignores_rows
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Op, Value
from compiler.primitives.base import TensorType
from compiler.primitives.reduction import RowReduction, RowSum, Total
from compiler.sizes import is_ragged, largest, most_elements
from compiler.tir.builder import Index, blocks, both, divide, let, loop, unravel, when
from compiler.tir.memory import (
    SCALAR,
    Lanes,
    Pointer,
    Variable,
    cover,
    strips,
    vector_width,
    vectors,
)
from compiler.tir.summation import sum_type
from compiler.tir.vector import Vec

_LEAST_PIXELS_IN_LINE = 4  # to repay a loop of their own


def sweep(team: Team) -> None:
    kernel = team.kernel
    is_flat = (
        not kernel.anchor
        and not kernel.row_ops
        and all(isinstance(op.primitive, Total) for op in kernel.column_reductions)
        and ignores_rows(kernel, kernel.writes, kernel.domain)
    )
    walk = _sweep_flat if is_flat else _sweep_lines if _has_short_lines(team) else _sweep_rows
    with team.subroutine() as worker:
        walk(worker, Epilogue(worker))


def _has_short_lines(team: Team) -> bool:
    """Whether it gathers images, and a line of them makes a block of rows."""
    domain = team.kernel.domain
    if not team.kernel.anchor or len(domain) < 4 or is_ragged(*domain):
        return False
    return _LEAST_PIXELS_IN_LINE <= largest(domain[-2]) <= SHORT_BLOCK_ROWS


def _strip_vectors(worker: Worker) -> int:
    """Sums need several vectors in flight to hide their latency. Gathers reuse their indices."""
    return 4 if worker.kernel.column_reductions or worker.kernel.anchor else 1


def _sweep_flat(worker: Worker, epilogue: Epilogue) -> None:
    """Run through all elements as one row, so that narrow rows still fill their vectors."""
    domain = worker.kernel.domain
    step = worker.lanes * _strip_vectors(worker)
    whole, rest = divide(let(worker.count(domain)), step)

    def finish(strip: Sequence[Lanes], first: Index, count: Index) -> None:
        epilogue.finish(
            strip,
            [count],
            lambda place, lanes: Point(worker, domain, 0, lanes + (first + place[0]) * step),
        )

    for first, count in blocks(*worker.share(whole), SHORT_BLOCK_ROWS):
        finish(cover(step, worker.lanes), first, count)
    for _ in when(both(rest > 0, worker.is_last)):
        for lanes in vectors(rest, worker.lanes):
            finish([lanes], whole, 1)


def _sweep_lines(worker: Worker, epilogue: Epilogue) -> None:
    """As `_sweep_rows`, but what follows from a line's position is worked out once for it."""
    domain = worker.kernel.domain
    *outer, pixels, columns = map(worker.size, domain)
    block = max(_block_rows(worker) // largest(domain[-2]), 1)
    for first, count in blocks(*worker.share(prod(outer)), block):

        def locate(place: Sequence[Index], lanes: Lanes, first: Index = first) -> Point:
            line, pixel = let(first + place[0], "line"), place[1]
            position = [*unravel(line, outer), pixel]
            return Point(worker, domain, let(line * pixels + pixel), lanes, position=position)

        for strip in strips(columns, worker.lanes, 4):
            epilogue.finish(strip, [count, pixels], locate)


def _block_rows(worker: Worker) -> int:
    if worker.target.is_microcontroller and worker.kernel.column_reductions:
        # Each block ends in float64, which it has to emulate.
        return min(SHORT_BLOCK_ROWS, most_elements(worker.kernel.domain[:-1]))
    columns = largest(TensorType(worker.kernel.domain).columns)
    return min(max(worker.target.l1 // 16 // columns, 8), SHORT_BLOCK_ROWS)


def _sweep_rows(worker: Worker, epilogue: Epilogue) -> None:
    """Take a few rows at a time, and go down them one strip of columns after another.

    Within a strip, what belongs to a column stays in registers.
    """
    kernel = worker.kernel
    domain, columns = kernel.domain, TensorType(kernel.domain).columns
    block = _block_rows(worker)
    row_values = {
        op.results[0]: worker.scratch(f"row{number}", block)
        for number, op in enumerate(kernel.row_ops)
    }
    for first, count, sample in _row_blocks(worker, block):
        width = (sample or worker).size(columns)

        def locate(
            place: Sequence[Index], lanes: Lanes, first: Index = first, own: Sample | None = sample
        ) -> Point:
            known = {value: (kept + place[0]).load() for value, kept in row_values.items()}
            return Point(worker, domain, let(first + place[0], "row"), lanes, known, own)

        # One loop for each, since a row's reductions wait for one another and rows do not.
        for op in kernel.row_ops:
            for row in loop(count, "row"):
                _compute_row_value(
                    worker,
                    op,
                    lambda lanes, row=row: locate([row], lanes),
                    row_values[op.results[0]] + row,
                )
        if kernel.element_writes or kernel.column_reductions:
            for strip in strips(width, worker.lanes, 4):
                epilogue.finish(strip, [count], locate)


def _row_blocks(worker: Worker, most: int) -> Iterator[tuple[Index, Index, Sample | None]]:
    """Each block's first row and count. It keeps to one sample if rows differ in length."""
    domain = worker.kernel.domain
    rows = domain[:-1]
    if not is_ragged(*domain[-1:]):
        for first, count in blocks(*worker.share(worker.count(rows)), most):
            yield first, count, None
        return
    units = Units(worker, rows[:1], rows[1:])
    for run in units.runs(worker.share(units.count), most):
        yield let(run.sample.start(rows) + run.first, "row"), run.count, run.sample


def _compute_row_value(worker: Worker, op: Op, locate: Callable[..., Point], kept: Pointer) -> None:
    result: Value = op.results[0]
    point = locate(SCALAR)
    del point.known[result]
    if isinstance(op.primitive, RowReduction):
        point.known[result] = _reduce_row(worker, op.primitive, op.operands[0], locate)
    kept.store(point[result])
    if result in worker.kernel.writes:
        point.store([result])


def _reduce_row(
    worker: Worker, reduction: RowReduction, operand: Value, locate: Callable[..., Point]
) -> Vec:
    columns = operand.type.columns
    width = vector_width(largest(columns), worker.lanes)
    dtype = sum_type(largest(columns) // width) if isinstance(reduction, RowSum) else "float32"
    partial = Variable(Vec.constant(reduction.identity, dtype, width), "partial")
    if dtype == "float64" and worker.target.is_microcontroller:
        for first, count in blocks(0, locate(SCALAR).size(columns), SHORT_BLOCK_ROWS):
            run = Variable(Vec.constant(0), "run")
            for lanes in vectors(count, width, first):
                run.add(locate(lanes)[operand])
            partial.add(run.current.astype(dtype))
        return partial.current.astype("float32").shared()
    for lanes in vectors(locate(SCALAR).size(columns), width):
        lanes = lanes.widened(width)
        term = lanes.filled(locate(lanes)[operand], reduction.identity)
        partial.set(reduction.combine(partial.current, term.astype(dtype)))
    return partial.current.fold(reduction.combine).astype("float32").shared()
