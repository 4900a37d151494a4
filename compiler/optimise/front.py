"""Finds an entry's frozen front: the kernels that give a sample the same values in every epoch.

It is cut out of the fused kernels, so the front and the rest together give the whole entry's bits.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from compiler.optimise.graph import COPY, Op, Value
from compiler.optimise.kernel import Kernel
from compiler.sizes import Length, lengths_in


class Front(NamedTuple):
    made: frozenset[Value]  # by its kernels
    frontier: tuple[Value, ...]  # those of them that the rest reads

    @staticmethod
    def of(
        kernels: Sequence[Kernel], inputs: Collection[str], fixed: Collection[str], batch: Length
    ) -> Front:
        """`inputs` are the named tensors that hold samples, and `fixed` those that never change."""
        allowed = {kernel for kernel in kernels if _treats_samples_alike(kernel, batch)}
        while True:
            made = _made_from(kernels, allowed, inputs, fixed)
            rest = (kernel for kernel in kernels if made.isdisjoint(kernel.writes))
            read = dict.fromkeys(value.root for kernel in rest for value in kernel.reads)
            frontier = tuple(filter(made.__contains__, read))
            awkward = {value for value in frontier if not _lies_by_sample(value, batch)}
            if not awkward:
                return Front(frozenset(made), frontier)
            allowed = {kernel for kernel in allowed if awkward.isdisjoint(kernel.writes)}

    def first_half(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Ends with a kernel of no code that reads the frontier, which a plan then leaves whole."""
        reads = tuple(Op(COPY, [value], None, "forward") for value in self.frontier)
        taker = Kernel((), None, reads, (), None, "forward")
        return [*_needed(kernels, self.frontier, keeps_stored=False), taker]

    def second_half(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Starts with a kernel of no code that writes the frontier. The others may be replays."""
        giver = Kernel((), None, (), self.frontier, None, "forward")
        rest = [kernel for kernel in kernels if self.made.isdisjoint(kernel.writes)]
        return [giver, *_needed(rest, (), keeps_stored=True)]


def _made_from(
    kernels: Iterable[Kernel],
    allowed: Collection[Kernel],
    inputs: Collection[str],
    fixed: Collection[str],
) -> set[Value]:
    """What the allowed kernels make from inputs, with the help of nothing that changes."""
    made: set[Value] = set()
    constant: set[Value] = set()  # such as a batch norm's scale, which each half makes for itself
    for kernel in kernels:
        varying = [v for v in kernel.read_roots if v not in constant and v.stored_as not in fixed]
        if not varying:
            constant.update(kernel.writes)
        elif kernel in allowed and all(v in made or v.stored_as in inputs for v in varying):
            made.update(kernel.writes)
    return made


def _treats_samples_alike(kernel: Kernel, batch: Length) -> bool:
    """Whether a sample's results have the same bits among any others."""
    is_of_layer = kernel.phase == "forward" and kernel.layer is not None
    # A product with weights in words adds up a lone row in another order than one of many.
    has_words = any(
        v.stored_as and v.type.dtype == "int32" and not v.type.is_batched for v in kernel.reads
    )
    may_be_lone_row = has_words and len(kernel.domain) == 2 and batch.limit > 1
    sums_nothing = all(value.type.is_batched and not value.stored_as for value in kernel.writes)
    return is_of_layer and sums_nothing and not may_be_lone_row


def _lies_by_sample(value: Value, batch: Length) -> bool:
    first, *others = value.shape
    is_alone = not any(batch in lengths_in(size) for size in others)
    return first == batch.size and is_alone and value.type.dtype in ("float32", "int32")


def _needed(kernels: Sequence[Kernel], wanted: Iterable[Value], keeps_stored: bool) -> list[Kernel]:
    awaited, kept = set(wanted), []
    for kernel in reversed(kernels):
        if any(value in awaited or (keeps_stored and value.stored_as) for value in kernel.writes):
            awaited = awaited.difference(kernel.writes) | kernel.read_roots
            kept.append(kernel)
    return kept[::-1]
