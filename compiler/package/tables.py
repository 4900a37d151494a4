"""The per-layer tables that `check` and `inspect` print. They need only meta.json."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from compiler.units import show_bytes, show_flops
from runtime.executors.split import held_parameters
from runtime.executors.words import Words

_WORD_BYTES = 4
_TEXT_COLUMNS = 3  # the rest are figures, and line up on the right


def layer_table(meta: Mapping[str, Any]) -> str:
    storage = _storage_summary(meta)
    rows = _input_rows(meta) + [_layer_row(layer, bool(storage)) for layer, _ in _statements(meta)]
    table = _align(_layer_headings(bool(storage)), rows)
    return "\n".join([table, "", _parameter_summary(meta), *storage, *meta["notes"]])


def cost_table(meta: Mapping[str, Any], flash: Mapping[int | None, int] | None = None) -> str:
    """The layer table, with each layer's share of a full batch's arithmetic and memory.

    On a device, `flash` has the bytes that each node's tensors take there.
    """
    costs, storage = meta["report"]["layers"], _storage_summary(meta)
    homes = {} if flash is None else {"RAM": _ram_by_layer(meta), "flash": flash}
    rows = _input_rows(meta) + [
        _layer_row(layer, bool(storage))
        + [_size_cell(sum(sizes.get(n, 0) for n in numbers)) for sizes in homes.values()]
        + _cost_cells([costs.get(str(number), {}) for number in numbers])
        for layer, numbers in _statements(meta)
    ]
    headings = (*_layer_headings(bool(storage)), *homes, "arithmetic", "kept", "recomputed")
    flops = sum(cost["flops"] for cost in costs.values())
    parts = (
        f"{part} {show_bytes(size)}" for part, size in meta["memory"].items() if part != "total"
    )
    return "\n".join(
        [
            _align(headings, rows),
            "",
            _parameter_summary(meta),
            *storage,
            f"target {meta['target']['name']}, batch {meta['batch']}: {show_flops(flops)}",
            *_precision_summary(meta),
            f"memory {show_bytes(meta['memory']['total'])}: {', '.join(parts)}",
            *(_device_summary(meta) if homes else ()),
            *_generation_summary(meta),
            *(_piece_line(piece, meta["batch"]) for piece in meta["report"].get("pieces", ())),
            *parts_summary(meta),
        ]
    )


def tensor_bytes(tensor: Mapping[str, Any]) -> int:
    """Of one of a program's state tensors."""
    return _WORD_BYTES * int(prod(tensor["shape"]))


def _ram_by_layer(meta: Mapping[str, Any]) -> Counter[int | None]:
    sizes = Counter[int | None]()
    for tensor in meta["program"]["tensors"].values():
        sizes[tensor["layer"]] += tensor_bytes(tensor) * (tensor["home"] == "arena")
    return sizes


def _precision_summary(meta: Mapping[str, Any]) -> Iterator[str]:
    if "avx512_bf16" in meta["target"]["features"]:
        yield "precision bf16: products take bfloat16 operands"
    elif meta.get("precision") == "bf16":
        yield "precision f32: the spec asks for bf16, but this target has no bfloat16 instructions"


def _device_summary(meta: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"that is {meta['memory']['total']} bytes of static RAM, besides the stack and "
        f"your own batch of {meta['program']['batch_bytes']} bytes"
    )


def _size_cell(size: int) -> str:
    return show_bytes(size) if size else ""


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


def _piece_line(piece: Mapping[str, Any], batch: int) -> str:
    sums = "".join(f", {name} {most:,} in all" for name, most in piece["lengths"].items())
    extra = piece["recomputed"]
    work = f"recomputing adds {extra:.0%} to the arithmetic" if extra else "nothing is recomputed"
    return f"in pieces of up to {piece['samples']} of {batch} samples{sums}: {work}"


def parts_summary(meta: Mapping[str, Any]) -> Iterator[str]:
    """What a budget made a step take a part at a time."""
    parts = meta["report"].get("parts") or {}
    for bands in parts.get("bands", ()):
        ends = ("the loss" if n is None else meta["layers"][n]["path"] for n in bands["layers"])
        (lines, height), extra = bands["lines"], bands["repeated"]
        work = f"repeating adds {extra:.0%} to the arithmetic" if extra else "nothing is repeated"
        layers = " to ".join(dict.fromkeys(ends))
        yield f"in bands, which give {lines} of {height} rows each: {layers}; {work}"
    if widths := parts.get("tile_widths"):
        span = " to ".join(map(str, sorted({min(widths), max(widths)})))
        yield f"in tiles of {span} channels: {len(widths)} run{'s' * (len(widths) > 1)} of layers"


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


def _layer_headings(has_storage: bool) -> list[str]:
    return ["name", "layer", "shape", "parameters", *["storage"] * has_storage]


def _layer_row(layer: Mapping[str, Any], has_storage: bool) -> list[str]:
    count = f"{layer['parameters']:,}" if layer["parameters"] else ""
    storage = [layer.get("storage", "")] * has_storage
    return [layer["path"], layer["layer"], layer["shape"], count, *storage]


def _cost_cells(costs: Sequence[Mapping[str, Any]]) -> list[str]:
    flops, kept, recomputed = (
        sum(cost.get(key, 0) for cost in costs) for key in ("flops", "kept_bytes", "recomputed")
    )
    return [
        show_flops(flops) if flops else "",
        _size_cell(kept),
        "yes" if recomputed else "",
    ]


def _parameter_summary(meta: Mapping[str, Any]) -> str:
    layers = [layer for layer, _ in _statements(meta)]
    total, trained = (sum(layer[key] for layer in layers) for key in ("parameters", "trained"))
    lack = "only predicts" if "predict_only" in meta.get("overrides", ()) else "no train section"
    share = f"{trained:,} trained" if meta["training"] else lack
    return f"model {meta['name']}: {len(layers):,} layers, {total:,} parameters, {share}"


def _storage_summary(meta: Mapping[str, Any]) -> list[str]:
    """A line if any weights are narrower than float32. One model has only one such storage."""
    narrow = [one for one in held_parameters(meta) if "storage" in one]
    if not narrow:
        return []
    storage, count = narrow[0]["storage"], sum(prod(one["shape"]) for one in narrow)
    if "program" in meta:
        words = sum(prod(meta["program"]["tensors"][one["name"]]["shape"]) for one in narrow)
    else:  # without what fills up the target's panels
        shapes = (one["shape"] for one in narrow)
        words = sum(outputs * Words(storage).count(prod(rest)) for outputs, *rest in shapes)
    size = "about " * ("program" not in meta) + show_bytes(_WORD_BYTES * words)
    reason = "" if meta["frozen"] else ", which loses nothing of them"
    return [f"{count:,} frozen weights take {size} as {storage}{reason}"]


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
