"""Fused kernels as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from compiler.optimise.graph import Value
from compiler.optimise.kernel import Kernel


def show_kernels(schedules: Mapping[str, Sequence[Kernel]]) -> str:
    """Only values that reach memory show their type."""
    return "".join(
        f"{line}\n" for name, kernels in schedules.items() for line in _lines(name, kernels)
    )


def _lines(entry: str, kernels: Sequence[Kernel]) -> Iterator[str]:
    numbers: dict[Value, int] = {}

    def name(value: Value) -> str:
        return value.root.stored_as or f"%{numbers.setdefault(value.root, len(numbers))}"

    yield f"{entry}:"
    for kernel in kernels:
        layer = "" if kernel.layer is None else f", layer {kernel.layer}"
        yield f"  kernel over [{', '.join(map(str, kernel.domain))}]  # {kernel.phase}{layer}"
        for op in kernel.ops:
            results = (
                name(value) + f": {value.type}" * (value in kernel.writes) for value in op.results
            )
            arguments = ", ".join(
                filter(None, [*map(name, op.operands), op.primitive.constants_text])
            )
            yield f"    {', '.join(results)} = {op.primitive.name}({arguments})"
