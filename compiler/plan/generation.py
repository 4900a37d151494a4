"""How a program generates text, as the JSON that the runtime and `inspect` read."""

from __future__ import annotations

from typing import Any

from compiler.lower.decoding.derivation import Derivation
from compiler.plan.program import Program
from compiler.sizes import largest
from runtime.executors.base import is_for_decoding


def describe_generation(program: Program, derivation: Derivation | None) -> dict[str, Any] | None:
    if not derivation:
        return None
    described = {"causal": list(derivation.outputs), "obstacle": derivation.obstacle}
    if "decode" not in program.entries:
        return described | {"most_tokens": 0, "spans": []}
    offsets, arena = program.offsets, program.offsets["arena"]
    names = [*filter(is_for_decoding, program.stored)]
    ends = (offsets[name] + program.stored[name].type.bytes for name in names)
    spans = [[min(map(offsets.__getitem__, names)), max(ends)]]
    if (used := program.entries["decode"].arena) > (counted := program.memory["arena"]):
        spans.append([arena + counted, arena + used])
    return described | {"most_tokens": largest(derivation.time.tokens), "spans": spans}
