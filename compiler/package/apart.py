"""Compiles in another process, so that the one that trains never holds TVM and LLVM."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from compiler.package.recipe import Recipe
from runtime.errors import UserError


def compile_apart(recipe: Recipe) -> tuple[dict[str, Any], dict[str, bytes]]:
    if "tvm" in sys.modules:  # there is nothing left to save
        return recipe.compile()
    found = recipe.network.exact_in_bfloat16, recipe.network.scaled_inputs
    with open(os.memfd_create("compiled"), "rb") as answer:
        finished = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(answer.fileno())],
            input=pickle.dumps((recipe.source, recipe.target, recipe.executor, *found)),
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            pass_fds=[answer.fileno()],
        )
        if finished.returncode:
            raise UserError(f"the compiler's process ended with status {finished.returncode}")
        answer.seek(0)
        outcome: tuple[dict[str, Any], dict[str, bytes]] | BaseException = pickle.load(answer)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


@contextmanager
def without_torch() -> Iterator[None]:
    """TVM imports PyTorch wherever that is installed, which takes seconds and serves no command."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    try:
        yield
    finally:
        if modules["torch"] is None:
            del modules["torch"]


def _answer() -> object:
    source, target, executor, exact, scaled = pickle.load(sys.stdin.buffer)
    try:
        network = replace(source.elaborate(), exact_in_bfloat16=exact, scaled_inputs=scaled)
        return Recipe(source, network, target, executor).compile()
    except UserError as error:
        return UserError(str(error))
    except (KeyboardInterrupt, MemoryError, ModuleNotFoundError, OSError) as error:
        return error


if __name__ == "__main__":
    with open(int(sys.argv[1]), "wb") as file, without_torch():
        pickle.dump(_answer(), file)
