"""The programs of format 1, which did not describe their entries, in today's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runtime.executors.base import LOSS, OUTPUT, TARGET


def described_program(meta: Mapping[str, Any]) -> Mapping[str, Any]:
    """With what the executors read of each entry. A later format's is given as it is."""
    program: Mapping[str, Any] = meta["program"]
    if "output" not in program:
        return program
    inputs = [one["name"] for one in meta["inputs"]]
    special = {"predict": (inputs, [OUTPUT]), "apply": ([], [])}
    entries = {}
    for name, entry in (program.get("entries") or {name: {} for name in program["graphs"]}).items():
        feeds, results = special.get(name, ([*inputs, TARGET], [OUTPUT, LOSS]))
        entries[name] = {**entry, "feeds": feeds, "results": results}
    varying = {**program.get("varying", {}), OUTPUT: program["output"]}
    return {**program, "entries": entries, "varying": varying, "graph_sizes": program["lengths"]}
