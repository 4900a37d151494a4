"""What the runtime needs from compiled code, whichever way it is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import NDArray  # the compiler's front end reads the names below without it

# An entry's name. The program says what each is fed, gives back and changes.
# predict   inputs -> outputs, in evaluation mode
# evaluate  inputs and targets -> outputs and loss, in evaluation mode
# step      inputs and targets -> outputs and loss; updates statistics, parameters, optimizer state
# backward  like step, but adds `loss_weight` times each gradient to "gradient/<name>" instead
# apply     updates parameters and optimizer state from the "gradient/" tensors, and zeroes them
# decode    a text's next tokens -> each causal output's last position; extends the caches
# front.E   inputs -> what E's frozen front makes of them
# rest.E    like E, but is fed those results in place of the inputs that only the front reads
Entry: TypeAlias = str

TARGET = "<target>"  # the name under which targets are fed; no input can have it
OUTPUT = "<output>"
LOSS = "<loss>"
RUN_LENGTH = "given/run_length"  # in updates, for a schedule that has no `steps` of its own
FIRST_SAMPLE = "given/first_sample"  # of a piece, in its batch: it draws the whole batch's masks

# What only `decode` uses: its feed, and the lengths that say where and how long that is.
_DECODING = "<decode>"
NEW_TOKENS, POSITION, COUNT = (f"{_DECODING}/{name}" for name in ("tokens", "position", "count"))


def input_name(name: str) -> str:
    return name if name == TARGET else f"input/{name}"


def output_name(name: str) -> str:
    return name if name == OUTPUT else f"output/{name}"


def best_name(output: str) -> str:
    """Entries with a loss give this in place of a wide head's scores: each row's best class."""
    return f"{output}/best"


def next_scores_name(output: str) -> str:
    """The output of `decode` that is the last position of another."""
    return f"{_DECODING}/{output}"


def front_name(entry: Entry) -> Entry:
    return f"front.{entry}"


def rest_name(entry: Entry) -> Entry:
    return f"rest.{entry}"


def kept_name(entry: Entry, number: int) -> str:
    """An output of an entry's front, and a feed of its rest."""
    return f"<front>/{entry}/{number}"


def half_for(entry: Entry, feeds: Mapping[str, Any]) -> Entry:
    """Its rest, for samples that have been through its front."""
    return rest_name(entry) if kept_name(entry, 0) in feeds else entry


def cache_name(number: int) -> str:
    return f"{_DECODING}/cache/{number}"


def is_for_decoding(tensor: str) -> bool:
    return _DECODING in tensor


def lengths_name(length: str) -> str:
    """Each sample's value of a length. They start as 0, which stands for the call's longest."""
    return f"lengths/{length}"


def average_name(parameter: str) -> str:
    return f"average/{parameter}"


def gradient_name(parameter: str) -> str:
    return f"gradient/{parameter}"


def optimizer_name(slot: str, parameter: str) -> str:
    return f"optimizer/{slot}/{parameter}"


class Controls(NamedTuple):
    """The scalars that steer a training entry."""

    lr: float = 0.0  # before the schedule, which the compiled code applies
    updates: int = 0  # made so far: drives the schedule and the optimizer's bias correction
    batches: int = 0  # trained on so far: with the seed, decides dropout masks
    seed: int = 0
    loss_weight: float = 1.0


class Executor(Protocol):
    """Holds a model's state and runs its entries. It trusts its caller to check every argument."""

    # Whoever runs `decode` signs here. Any other entry, or a write, clears this and the caches.
    cache_owner: object

    def run(
        self,
        entry: Entry,
        feeds: Mapping[str, NDArray[Any]],
        sizes: Mapping[str, Any],
        controls: Controls,
    ) -> float:
        """Run an entry and return its loss, or 0 if it has none.

        `feeds` are copied in, so any strides and any dtype that casts will do; uint8 given to a
        float input is divided by 255. `sizes` has "batch" and the lengths of the feeds.

        A length that is per sample may be an array, with a value for each. The feeds and outputs
        that depend on it are then flat: their samples lie end to end.
        """

    def repeat(
        self,
        entry: Entry,
        feeds: Mapping[str, NDArray[Any]],
        sizes: Mapping[str, Any],
        controls: Controls,
        calls: int,
        given: Mapping[str, NDArray[Any]],
    ) -> dict[str, NDArray[Any]]:
        """As `run` on each of `calls` equal shares of the samples, if the program says "repeats".

        An entry that trains counts on from `controls`. `given` has a value for each call, of
        tensors that are one number. It gives all calls' results end to end, by their tensors.
        """

    def output(self, name: str = OUTPUT) -> NDArray[Any]:
        """One of the last run's outputs, by its name in meta.json, valid until the next run."""

    def read(self, name: str) -> NDArray[Any]:
        """A copy of a state tensor, in PyTorch's layout."""

    def write(self, name: str, array: NDArray[Any]) -> None:
        """Replace a state tensor, given in PyTorch's layout. All state starts as zeros."""

    def blocks(self, name: str) -> Iterator[NDArray[Any]]:
        """What `read` gives, cut as a stream is."""

    def fill(self, name: str, blocks: Iterator[NDArray[Any]]) -> None:
        """As `write`, from a stream's blocks."""

    def combine_gradients(self, combine: Callable[[NDArray[Any]], object]) -> None:
        """Let `combine` change all "gradient/" tensors in place, as one flat float32 array.

        Its layout, padding included, is the same in every executor of one artifact.
        """

    def close(self) -> None:
        """Release threads and memory."""
