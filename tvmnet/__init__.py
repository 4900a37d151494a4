"""Compile a spec, and run it: `model = tvmnet.load(tvmnet.build("specs/lenet.tvmnet"))`."""

from typing import TYPE_CHECKING

from runtime import __version__, load
from runtime.errors import ArtifactError, NonFiniteError, UserError

__all__ = [
    "ArtifactError",
    "NonFiniteError",
    "UserError",
    "__version__",
    "build",
    "export",
    "load",
    "new",
]

if TYPE_CHECKING:
    from compiler import build, new
    from compiler.export import export
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that a program which only loads never pays for the compiler.
        if name not in ("build", "export", "new"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tvmnet.installation import has_compiler, refuse_to_build

        if not has_compiler():
            return refuse_to_build
        from importlib import import_module

        return getattr(import_module("compiler.export" if name == "export" else "compiler"), name)
