"""Writes an artifact's model for other tools. None of its code runs."""

from __future__ import annotations

from pathlib import Path

from compiler.export.onnx_model import export_onnx, to_onnx
from compiler.export.peft import export_peft
from compiler.export.transformers import export_transformers
from compiler.package.source import Location
from runtime.errors import UserError

__all__ = ["export", "to_onnx"]

_WRITERS = {"onnx": export_onnx, "transformers": export_transformers, "peft": export_peft}


def export(artifact: Location, out: Location | None = None, format: str = "onnx") -> Path:
    """Return the path written: by default NAME.onnx, or the folder NAME-model or NAME-adapter."""
    if format not in _WRITERS:
        raise UserError(f"format must be one of {', '.join(_WRITERS)}, not {format!r}")
    return _WRITERS[format](artifact, out)
