"""Reads the Relax that an artifact keeps in ir/."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tvm

from compiler.package.source import Location
from runtime.artifact.reader import read_file, reading
from runtime.errors import UserError
from runtime.executors.host import require_tvm


def load_ir(artifact: Location, module: str = "forward") -> Any:
    """The IRModule "forward" or "training". Only the TVM that wrote it can read it."""
    directory, name = Path(artifact), f"ir/{module}.json"
    with reading(directory) as meta:
        if name not in meta["checksums"]:
            raise UserError(f"{directory} has no {name}")
        require_tvm(directory, meta)
        return tvm.ir.load_json(read_file(directory, meta, name).decode())
