"""What the processes of a training job do together. This class is a job of one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from runtime.executors.host import usable_cores

if TYPE_CHECKING:
    from numpy.typing import NDArray

Result = TypeVar("Result")


class Ranks:
    """Every rank must call the same methods in the same order."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        """The one rank that saves and speaks."""
        return self.rank == 0

    def threads(self) -> int:
        """For each rank, so that those on one machine do not compete for its cores."""
        return usable_cores()

    def add_up(self, array: NDArray[Any]) -> None:
        """Replace each element by its sum over the ranks."""

    def follow_leader(self, array: NDArray[Any]) -> None:
        """Replace an array's contents by the leader's."""

    def greatest(self, *numbers: int) -> tuple[int, ...]:
        """Each number's maximum over the ranks."""
        return numbers

    def gather(self, own: Result) -> list[Result]:
        """Every rank's value, in their order."""
        return [own]

    def require_same(self, what: str, value: object) -> None:
        """Refuse to go on unless every rank has an equal value."""

    def on_leader(self, work: Callable[[], Result]) -> Result:
        """Do `work` once, and give every rank its outcome."""
        return work()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A user's error in the block stops every rank. No rank may wait for others in it."""
        yield

    @contextmanager
    def job(self) -> Iterator[None]:
        """If only some ranks leave the block by an exception, the rest do not wait for them."""
        yield
