"""This package comes with the whole of tvmnet, and with the runtime alone."""

from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from runtime.errors import UserError

WITHOUT_COMPILER = (
    "building needs tvmnet's compiler, and only its runtime is installed\n"
    "help: `pip uninstall tvmnet-runtime`, then `pip install .` in a clone of tvmnet; "
    "or build on another machine, and copy the artifact here"
)


def has_compiler() -> bool:
    """Only the one beside this package counts: a user's own module may have the same name."""
    found = find_spec("compiler")
    return bool(
        found and found.origin and Path(found.origin).parents[1] == Path(__file__).parents[1]
    )


def refuse_to_build(*_: object, **__: object) -> NoReturn:
    raise UserError(WITHOUT_COMPILER)
