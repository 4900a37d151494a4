"""A CPU of the target table, as TVM's LLVM back end takes it."""

from __future__ import annotations

from typing import Any

import tvm

from compiler.targets.table import Target


def llvm_target(target: Target) -> Any:
    options = {"mtriple": target.triple, "mcpu": target.cpu, "mattr": list(target.attributes)}
    return tvm.target.Target({"kind": "llvm", "opt-level": 2, **options})
