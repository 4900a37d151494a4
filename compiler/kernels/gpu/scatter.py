"""Adding rows into a table. A block owns one row of it, and takes that row's terms in order."""

from __future__ import annotations

from compiler.kernels.gpu.block import THREADS, Grids, clamped, power_of_two, tiles
from compiler.sizes import largest
from compiler.tir.builder import blocks, both, choose, divide, let, loop, when, while_loop
from compiler.tir.memory import Variable
from compiler.tir.vector import Vec

_MOST_MARKS = 31  # in one word


def add_rows(grids: Grids) -> None:
    (adjoint, indices), (table,) = grids.anchor.operands, grids.anchor.results
    table_rows, columns = map(largest, table.shape)
    width = power_of_two(columns, THREADS)
    lanes = THREADS // width
    marks = min(tiles(indices.type.elements, THREADS), _MOST_MARKS)
    with grids.subroutine([table_rows, tiles(columns, width)]) as block:
        own_row, strip = block.place
        lane, offset = divide(block.thread, width)
        column, is_own = clamped(strip * width + offset, columns, width)
        words = block.shared("words", THREADS, "int32")
        own = Variable(Vec.constant(0), "own")
        for first, count in blocks(0, block.count(indices.shape), THREADS * marks):
            # Each thread looks at a few indices, and sets a bit for each that names this row.
            word = Variable(Vec.constant(0, "int32"), "word")
            for mark in loop(marks, "mark"):
                place, is_real = clamped(
                    (marks - 1 - mark) * THREADS + block.thread, count, THREADS * marks
                )
                is_hit = (
                    (block.pointer(indices) + (first + place)).load().equals(Vec.index(own_row))
                )
                bit = Vec.index(choose(both(is_hit.expr, is_real), 1, 0))
                word.set(word.current * 2 + bit)
            block.barrier()
            (words + block.thread).store(word.current)
            block.barrier()
            for turn in loop(width, "turn"):
                finder = let(turn * lanes + lane)
                word.set((words + finder).load())
                row = Variable(Vec.index(first + finder), "row")
                for _ in while_loop((word.current > 0).expr):
                    rest, bit = divide(word.current.shared().expr, 2)
                    for _ in when(bit > 0):
                        own.add(
                            (block.pointer(adjoint) + (row.current.expr * columns + column)).load()
                        )
                    word.set(Vec.index(rest))
                    row.add(THREADS)
        total = block.fold(own.current, lanes, width)
        for _ in when(both(block.thread < width, is_own)):
            (block.pointer(table) + (own_row * columns + column)).store(total)
