"""The per-layer tables that `check` and `inspect` print. They need only meta.json."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from compiler.units import show_bytes, show_flops

_LAYER_HEADINGS = ("name", "layer", "shape", "parameters")
_TEXT_COLUMNS = 3  # the rest are figures, and line up on the right


def layer_table(meta: Mapping[str, Any]) -> str:
    rows = [*_input_rows(meta), *(_layer_row(layer) for layer, _ in _statements(meta))]
    return "\n".join([_align(_LAYER_HEADINGS, rows), "", _parameter_summary(meta), *meta["notes"]])


def cost_table(meta: Mapping[str, Any]) -> str:
    """The layer table, with each layer's share of a full batch's arithmetic and memory."""
    costs = meta["report"]["layers"]
    rows = _input_rows(meta) + [
        _layer_row(layer) + _cost_cells([costs.get(str(number), {}) for number in numbers])
        for layer, numbers in _statements(meta)
    ]
    flops = sum(cost["flops"] for cost in costs.values())
    parts = (
        f"{part} {show_bytes(size)}" for part, size in meta["memory"].items() if part != "total"
    )
    return "\n".join(
        [
            _align((*_LAYER_HEADINGS, "arithmetic", "kept", "recomputed"), rows),
            "",
            _parameter_summary(meta),
            f"target {meta['target']['name']}, batch {meta['batch']}: {show_flops(flops)}",
            f"memory {show_bytes(meta['memory']['total'])}: {', '.join(parts)}",
            *_generation_summary(meta),
        ]
    )


def _generation_summary(meta: Mapping[str, Any]) -> Iterator[str]:
    if not (generation := meta.get("generation")):
        return
    if generation["most_tokens"]:
        caches = show_bytes(sum(stop - start for start, stop in generation["spans"]))
        yield f"generation: cached, in up to {caches} more while it lasts"
    else:
        target, executor = meta["target"]["name"], meta["executor"]
        lacking = "the vm executor" if executor == "vm" else f"target {target}"
        reason = f"{lacking} keeps no caches" if generation["causal"] else generation["obstacle"]
        yield f"generation: the whole context is computed for each token, since {reason}"


def _statements(meta: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], range]]:
    """Each layer, with the numbers of its nodes: a formula's operands come just before it."""
    first = 0
    for number, layer in enumerate(meta["layers"]):
        if not layer.get("is_operand"):
            yield layer, range(first, number + 1)
            first = number + 1


def _input_rows(meta: Mapping[str, Any]) -> list[list[str]]:
    def show(size: int | str) -> str:
        return str(size) if isinstance(size, int) else f"..{meta['lengths'][size]['max']}"

    return [
        [one["name"], kind, f"[{', '.join(map(show, one['shape']))}]"]
        for kind in ("input", "target")
        for one in meta.get(f"{kind}s", ())
    ]


def _layer_row(layer: Mapping[str, Any]) -> list[str]:
    count = f"{layer['parameters']:,}" if layer["parameters"] else ""
    return [layer["path"], layer["layer"], layer["shape"], count]


def _cost_cells(costs: Sequence[Mapping[str, Any]]) -> list[str]:
    flops, kept, recomputed = (
        sum(cost.get(key, 0) for cost in costs) for key in ("flops", "kept_bytes", "recomputed")
    )
    return [
        show_flops(flops) if flops else "",
        show_bytes(kept) if kept else "",
        "yes" if recomputed else "",
    ]


def _parameter_summary(meta: Mapping[str, Any]) -> str:
    layers = [layer for layer, _ in _statements(meta)]
    total, trained = (sum(layer[key] for layer in layers) for key in ("parameters", "trained"))
    share = f"{trained:,} trained" if meta["training"] else "no train section"
    return f"model {meta['name']}: {len(layers):,} layers, {total:,} parameters, {share}"


def _align(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    filled = [[*row, *[""] * (len(headings) - len(row))] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*filled, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in filled
    )
