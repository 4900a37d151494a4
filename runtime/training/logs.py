"""The callbacks that options ask for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike

from runtime.training.supervisor import Callback


def logs(tensorboard: str | PathLike[str] | None) -> AbstractContextManager[Sequence[Callback]]:
    """A missing library is refused at once, and nothing is written until the block begins."""
    if tensorboard is None:
        return nullcontext(())
    from runtime.training.tensorboard import TensorBoard

    return TensorBoard(tensorboard)
