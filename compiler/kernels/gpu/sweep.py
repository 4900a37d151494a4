"""Kernels with no tiled product in them: elementwise work, gathers, and reductions along rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from compiler.kernels.gpu.bands import Band, count_bands
from compiler.kernels.gpu.block import (
    THREADS,
    WARP,
    Block,
    Grids,
    clamped,
    or_zero,
    power_of_two,
    tiles,
)
from compiler.kernels.gpu.epilogue import Element, Known, Portion, finish
from compiler.kernels.gpu.run import Run, run_length
from compiler.kernels.gpu.running_sum import RunningSum
from compiler.kernels.samples import Sample
from compiler.optimise.graph import Op, Value
from compiler.primitives.base import TensorType
from compiler.primitives.reduction import RowReduction, RowSum, Total
from compiler.sizes import Shape, is_ragged, largest, most_elements
from compiler.tir.builder import (
    Condition,
    Index,
    both,
    ceil_divide,
    choose,
    divide,
    equal,
    let,
    loop,
    when,
)
from compiler.tir.memory import Pointer, Variable
from compiler.tir.vector import Vec

# Computes one run of the anchor's result, given its length.
Anchor = Callable[[Block, Element, int], Sequence[Vec]]
# One term of one element of the anchor's result, given its number.
Term = Callable[[Block, Element, Index], Vec]

_MOST_FOR_LONE_BLOCK = 4  # runs for each thread, up to which a second launch is not worth it


def sweep(grids: Grids, anchor: Anchor | None = None) -> None:
    kernel = grids.kernel
    # Longer runs mean fewer threads, which must still fill the device. A gather is scalar.
    most = most_elements(kernel.domain) // (grids.target.processors * THREADS // 2)
    most = 1 if kernel.anchor and not anchor else 4 if kernel.row_ops else most
    length = run_length(TensorType(kernel.domain).columns, most)
    (_sweep_tiles if _sums_columns(grids) or kernel.row_ops else _sweep_flat)(grids, anchor, length)


def sweep_sums(grids: Grids, terms: Shape, term: Term) -> None:
    """Each element of the anchor's result is a sum. Where they are few, threads share each one."""
    elements = most_elements(grids.kernel.domain)
    wanted = min(tiles(most_elements(terms), 4), grids.target.processors * 4 * THREADS // elements)
    lanes = (
        1 if _sums_columns(grids) else power_of_two(wanted, THREADS // power_of_two(elements, 8))
    )
    width = THREADS // lanes

    def own_sum(block: Block, element: Element, lane: Index = 0) -> Vec:
        if is_ragged(*terms):
            element = element._replace(sample=_sample_of(block, element))
        count = _unless_past_end(block, element.is_own_row, (element.sample or block).count(terms))
        total = RunningSum(tiles(most_elements(terms), lanes))
        for turn in loop(ceil_divide(count, lanes), "turn"):
            number, is_own = clamped(turn * lanes + lane, count, lanes)
            total.add(or_zero(is_own, term(block, element, number)))
        return total.current.shared()

    if lanes == 1:
        _sweep = _sweep_tiles if _sums_columns(grids) else _sweep_flat
        _sweep(grids, lambda block, element, _: [own_sum(block, element)], 1)
        return
    with grids.subroutine([tiles(elements, width)]) as block:
        lane, offset = divide(block.thread, width)
        element = _flat_run(block, block.index * width + offset, 1, width)
        element = element._replace(is_real=equal(lane, 0))
        known = {grids.anchor.results[0]: [block.fold(own_sum(block, element, lane), lanes, width)]}
        share = Portion(1, 1, 1, lambda _: element, lambda *_: known)
        finish(block, lambda _: share, block.index, block.blocks)


def sum_axes(grids: Grids) -> None:
    """[outer, terms, inner, columns] to [outer, inner, columns]."""
    (source,), first, last = grids.anchor.operands, grids.primitive.first, grids.primitive.last
    terms = source.shape[first:last]

    def term(block: Block, element: Element, number: Index) -> Vec:
        sample = _sample_of(block, element) if is_ragged(*source.shape) else None
        sizes, rows = sample or block, grids.kernel.domain[:-1]
        stride = sizes.count(source.shape[last:-1])
        outer, inner = divide(element.row - sample.start(rows) if sample else element.row, stride)
        row = (outer * sizes.count(terms) + number) * stride + inner
        row = row + sample.start(source.shape[:-1]) if sample else row
        return Run(block, source.shape, row, element.column, 1, sample=sample)[source][0]

    sweep_sums(grids, terms, term)


def _sample_of(block: Block, element: Element) -> Sample:
    return element.sample or Sample.holding(block, block.kernel.domain[:-1], element.row)


def _unless_past_end(block: Block, is_own: Condition, count: Index) -> Index:
    """A loop's count. In a ragged kernel, many threads stand in for rows that the call lacks."""
    return let(choose(is_own, count, 0) if block.kernel.starts else count)


def _sums_columns(grids: Grids) -> bool:
    return any(not isinstance(op.primitive, Total) for op in grids.kernel.column_reductions)


def _per_thread(grids: Grids, bands: int, strips: int = 1) -> int:
    """How many of `bands` to give each block. Several hide latency, once the device is full."""
    kernel, processors = grids.kernel, grids.target.processors
    if not kernel.column_reductions:
        return power_of_two(bands * strips // (8 * processors), 1 if kernel.anchor else 4)
    if bands <= _MOST_FOR_LONE_BLOCK and not kernel.anchor:
        return power_of_two(bands, _MOST_FOR_LONE_BLOCK)
    return power_of_two(tiles(bands * strips, 4 * processors), power_of_two(bands, 2**30))


def _supplied(block: Block, anchor: Anchor | None, length: int, element: Element) -> Known:
    if not anchor:
        return {}
    return {block.grids.anchor.results[0]: [one.shared() for one in anchor(block, element, length)]}


def _flat_run(block: Block, number: Index, length: int, span: int) -> Element:
    """Runs are numbered straight through the domain, and a block takes `span` of them."""
    *rows, columns = domain = block.kernel.domain or (1,)
    if is_ragged(columns):
        number, is_own = clamped(number, let(block.count(domain)), span)
        sample = Sample.holding(block, domain, number)
        row, column = divide(number - sample.start(domain), sample.size(columns))
        return Element(sample.start(domain[:-1]) + row, column, is_own, sample=sample)
    runs, _ = divide(block.size(columns), length)
    number, is_own = clamped(number, let(block.count(tuple(rows)) * runs), span)
    row, run = divide(number, runs)
    return Element(row, run * length, is_own)


def _sweep_flat(grids: Grids, anchor: Anchor | None, length: int) -> None:
    """Narrow rows leave no thread idle."""
    runs = most_elements(grids.kernel.domain) // length
    count = _per_thread(grids, tiles(runs, THREADS))
    span = count * THREADS
    with grids.subroutine([tiles(runs, span)]) as block:
        first = block.index * span + block.thread
        share = Portion(
            count,
            length,
            1,
            lambda number: _flat_run(block, first + number * THREADS, length, span),
            lambda _, element: _supplied(block, anchor, length, element),
        )
        finish(block, lambda _: share, block.index, block.blocks)


def _sweep_tiles(grids: Grids, anchor: Anchor | None, length: int) -> None:
    """A block takes a band of rows: all of each if it reduces them, and otherwise one strip."""
    kernel = grids.kernel
    rows, columns = most_elements(kernel.domain[:-1]), TensorType(kernel.domain).columns
    width = power_of_two(largest(columns) // length, THREADS if kernel.row_ops else WARP // length)
    strips, lanes = tiles(largest(columns), width * length), THREADS // width
    across = 1 if kernel.row_ops else strips
    count = _per_thread(grids, tiles(rows, lanes), across)
    if kernel.row_ops:
        # A row is reduced fastest within a warp, which is worth it if the rows fill the device.
        are_many = rows >= grids.target.processors * THREADS // WARP // 2
        count = min(max(count, width // WARP if are_many and width < THREADS else 1), width)
    bands = count_bands(kernel.domain, count * lanes)
    with grids.subroutine([bands, across]) as block:
        band, first_strip = Band(block, block.place[0], count * lanes), block.place[1]
        runs, _ = divide(band.sizes.size(columns), length)
        lane, offset = divide(block.thread, width)
        row_values = _compute_row_values(block, band, length)

        def supply(number: Index, element: Element) -> Known:
            place = number * lanes + lane
            known = {value: [(kept + place).load()] * length for value, kept in row_values.items()}
            return {**known, **_supplied(block, anchor, length, element)}

        def locate(strip: Index, number: Index) -> Element:
            row, is_own_row = band.row(number * lanes + lane)
            run, is_own_column = clamped((first_strip + strip) * width + offset, runs, width)
            return Element(row, run * length, is_own_row, is_own_column, sample=band.sample)

        def share(strip: Index) -> Portion:
            return Portion(count, length, width, partial(locate, strip), supply)

        own_strips = ceil_divide(runs, width) if kernel.row_ops else 1
        finish(block, share, block.place[0], bands, own_strips, strips // across)


def _compute_row_values(block: Block, band: Band, length: int) -> dict[Value, Pointer]:
    """Leave each row's numbers in shared memory. The block's threads are split among the rows."""
    kernel, height = block.kernel, band.height
    if not kernel.row_ops:
        return {}
    lanes = THREADS // height
    place, lane = divide(block.thread, lanes)
    row, is_own = band.row(place)
    known: dict[Value, Vec] = {}

    def run_at(number: Index, length: int) -> Run:
        spread = {value: [own] * length for value, own in known.items()}
        return Run(block, kernel.domain, row, number * length, length, spread, band.sample)

    def terms(op: Op, length: int, number: Index) -> list[Vec]:
        return run_at(number, length)[op.operands[0]]

    for op in kernel.row_ops:
        (result,) = op.results
        if isinstance(op.primitive, RowReduction):
            columns = op.operands[0].type.columns
            own_length = run_length(columns, length)
            own_runs, _ = divide(band.sizes.size(columns), own_length)
            runs = _unless_past_end(block, is_own, own_runs), largest(columns) // own_length
            own_terms = partial(terms, op, own_length)
            known[result] = reduce_row(block, op.primitive, lanes, *runs, own_terms)
        else:
            (known[result],) = run_at(0, 1)[result]
    kept = {value: block.shared(f"row{number}", height) for number, value in enumerate(known)}
    for _ in when(equal(lane, 0)):
        for value, array in kept.items():
            (array + place).store(known[value])
    block.barrier()
    for _ in when(both(equal(lane, 0), is_own)):
        run_at(0, 1).store([value for value in known if value in kernel.writes])
    return kept


def reduce_row(
    block: Block,
    reduction: RowReduction,
    lanes: int,
    runs: Index,
    most_runs: int,
    terms: Callable[[Index], Sequence[Vec]],
) -> Vec:
    """Each group of `lanes` threads reduces a row, and all of them get the result."""
    own: RunningSum | Variable
    if isinstance(reduction, RowSum):
        own = RunningSum(tiles(most_runs, lanes))
    else:
        own = Variable(Vec.constant(reduction.identity), "own")
    for run in block.strided(runs, lanes):
        combined = reduce(reduction.combine, terms(run))
        if isinstance(own, RunningSum):
            own.add(combined)
        else:
            own.set(reduction.combine(own.current, combined))
    return block.fold(own.current, lanes, combine=reduction.combine)
