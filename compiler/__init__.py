"""Compiles a .tvmnet spec into an artifact that trains: `compiler.build("specs/lenet.tvmnet")`."""

from importlib import import_module
from typing import TYPE_CHECKING

from runtime import __version__

__all__ = ["__version__", "build", "new"]

if TYPE_CHECKING:
    from compiler.package.building import build
    from compiler.starter import new
else:
    _HOMES = {"build": "compiler.package.building", "new": "compiler.starter"}

    def __getattr__(name: str) -> object:
        # Imported on first use, so that the front end alone loads neither NumPy nor TVM.
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
