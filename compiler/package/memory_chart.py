"""Draws the arena's live bytes over one step, as text or as an image."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from compiler.units import show_bytes
from runtime.files import save_figure

# Each phase's character in the text chart, and its colour in the image.
_PHASES = {
    "forward": ("#", "tab:blue"),
    "recompute": ("+", "tab:orange"),
    "backward": ("=", "tab:green"),
    "update": (".", "tab:gray"),
}
_COLUMNS, _ROWS = 66, 10
_MEBIBYTE = 2**20


def chart_text(meta: Mapping[str, Any]) -> str:
    """A column shows the fullest of the kernels that it covers, so that no peak is hidden."""
    timeline = meta["report"]["timeline"]
    if not any(map(_live_bytes, timeline)):
        return "nothing is held in the arena"
    count, peak = len(timeline), max(timeline, key=_live_bytes)
    columns = [
        max(timeline[at * count // _COLUMNS : ceil((at + 1) * count / _COLUMNS)], key=_live_bytes)
        for at in range(_COLUMNS)
    ]
    labels = {_ROWS - 1: show_bytes(peak["bytes"])}
    lines = [f"live arena bytes over {count} kernels; the peak is in {_place(peak, meta)}"]
    for row in reversed(range(_ROWS)):
        marks = (
            _PHASES[kernel["phase"]][0] if kernel["bytes"] * _ROWS > peak["bytes"] * row else " "
            for kernel in columns
        )
        lines.append(f"{labels.get(row, ''):>10} |{''.join(marks)}".rstrip())
    shown = {kernel["phase"] for kernel in columns}
    legend = (f"{mark} {phase}" for phase, (mark, _) in _PHASES.items() if phase in shown)
    return "\n".join([*lines, f"{0:>10} +{'-' * _COLUMNS}", f"{'':>12}{'   '.join(legend)}"])


def save_chart(meta: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, timeline = figure.subplots(), meta["report"]["timeline"]
    for phase, (_, colour) in _PHASES.items():
        heights = [one["bytes"] / _MEBIBYTE if one["phase"] == phase else 0 for one in timeline]
        if any(heights):
            axes.stairs(heights, fill=True, color=colour, label=phase)
    axes.axhline(meta["memory"]["arena"] / _MEBIBYTE, color="black", linestyle="--", label="arena")
    axes.set(xlabel="kernel", ylabel="live MiB", xlim=(0, max(len(timeline), 1)))
    title = f"{meta['name']} at batch {meta['batch']}: {show_bytes(meta['memory']['total'])} in all"
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside right upper")
    save_figure(figure, path)


def _live_bytes(kernel: Mapping[str, Any]) -> int:
    return int(kernel["bytes"])


def _place(kernel: Mapping[str, Any], meta: Mapping[str, Any]) -> str:
    if kernel["layer"] is None:
        return f"{kernel['kernel']} ({kernel['phase']})"
    layer = meta["layers"][kernel["layer"]]
    return f"{layer['layer']} {layer['path']} ({kernel['phase']})"
