"""Runs and trains compiled artifacts, without the compiler."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from runtime.errors import MISTAKE_STATUS, UserError

if TYPE_CHECKING:
    from os import PathLike

    from runtime.model import Model

__version__ = "0.1.0"


class _UnsupportedSystem(UserError, SystemExit):
    """A program can catch it, and a command ends on it with no traceback."""

    code = MISTAKE_STATUS


# Every command and the compiler import this package first, ahead of any module that only Linux has.
if sys.platform != "linux":
    _refusal = _UnsupportedSystem(
        f"only Linux is supported, and this is {sys.platform}\n"
        "help: run tvmnet in a Linux container or virtual machine, or on Windows in WSL"
    )
    print(f"error: {_refusal}", file=sys.stderr)
    raise _refusal


def load(directory: str | PathLike[str], threads: int | None = None) -> Model:
    """Open an artifact, on `threads` threads or else on every core that the process may use."""
    # Imported late so that the compiler's front end can use `runtime.errors` without NumPy.
    from runtime.model import Model

    return Model(directory, threads)
