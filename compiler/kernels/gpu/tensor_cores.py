"""Float32 products on tensor cores, which take operands of 11 significant bits (TF32).

Each operand is split into a coarse part and a remainder. Three products of the parts give all but
the product of the remainders, which is at most 2^-22 of the whole.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.ptx import PTXNamespace

from compiler.kernels.gpu.block import unrolled
from compiler.tir.builder import emit, expression
from compiler.tir.memory import Pointer
from compiler.tir.vector import Vec

TERMS = 8  # in one instruction, whose tile is 16 rows by 8 columns
QUAD = 4  # adjacent threads that hold the terms of one place, two each
PLACES = 8  # quads in a warp

_DROPPED_BITS = 13


def mma(sums: Sequence[Pointer], left: Sequence[Vec], right: Sequence[Vec]) -> None:
    """A warp adds a 16x8 by 8x8 product to its sums. A thread holds 4, 4 and 2 of the numbers."""
    instruction = PTXNamespace()["mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"]
    totals = [tirx.BufferLoad(one.buffer, [expression(one.offset)]) for one in sums]
    operands = (one.bits_as("uint32").expr for one in (*left, *right))
    emit(tirx.Evaluate(instruction(*totals, *operands, *totals)))


def _split(fragment: Pointer, count: int) -> tuple[Pointer, Pointer]:
    coarse, rest = (Pointer.allocate(count, "float32", name) for name in ("coarse", "rest"))
    for number in unrolled(count):
        whole = (fragment + number).load()
        nudged = (whole.bits_as("uint32") + (1 << _DROPPED_BITS - 1)).shared()
        rounded = (nudged >> _DROPPED_BITS << _DROPPED_BITS).shared().bits_as("float32").shared()
        (coarse + number).store(rounded)
        (rest + number).store(whole - rounded)
    return coarse, rest


def add_products(sums: Pointer, left: Pointer, right: Pointer, rows: int, columns: int) -> None:
    """A thread's part of each: sums [rows, columns, 2], left [rows, 2] and right [columns, 2]."""
    left_coarse, left_rest = _split(left, rows * 2)
    right_coarse, right_rest = _split(right, columns * 2)
    pairs = (left_rest, right_coarse), (left_coarse, right_rest), (left_coarse, right_coarse)
    for lefts, rights in pairs:
        for pair in unrolled(rows // 2):
            for column in unrolled(columns):
                own_rows = pair * 2, pair * 2 + 1
                mma(
                    [sums + ((r * columns + column) * 2 + c) for r in own_rows for c in (0, 1)],
                    [(lefts + (row * 2 + term)).load() for term in (0, 1) for row in own_rows],
                    [(rights + (column * 2 + term)).load() for term in (0, 1)],
                )
