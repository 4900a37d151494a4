"""What `inspect` prints."""

from __future__ import annotations

from pathlib import Path

from compiler.package.building import as_built, build_in_memory
from compiler.package.flash import Flash
from compiler.package.memory_chart import chart_text, save_chart
from compiler.package.recipe import Recipe
from compiler.package.tables import cost_table
from runtime.artifact import Meta, read_artifact


def inspect(subject: Path | Recipe, plot: Path | None) -> str:
    """Of an artifact, or of what a recipe would build."""
    meta, flash = _measured(subject)
    if plot:
        save_chart(meta, plot)
    tables = (
        [cost_table(meta, flash.by_layer), f"flash {flash.breakdown}"]
        if flash
        else [cost_table(meta)]
    )
    return "\n\n".join([*tables, chart_text(meta)])


def _measured(subject: Path | Recipe) -> tuple[Meta, Flash | None]:
    if isinstance(subject, Recipe) and subject.target.backend != "c":
        return as_built(subject).compile()[0], None
    built = read_artifact(subject) if isinstance(subject, Path) else build_in_memory(subject)
    has_flash = "extents" in built.meta["program"]
    return built.meta, Flash(built.meta, built.files, built.learned) if has_flash else None
