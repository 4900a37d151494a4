"""Whether a run left a trained model worse than it found it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from runtime.data import Dataset
from runtime.engine import Engine
from runtime.errors import NonFiniteError
from runtime.scores import kind_of
from runtime.scores.tally import Scoring, Tally

_SAMPLES = 256
_MOST_OF_RUN = 1 / 16  # the share of a run's batches that one look may score
_NOTICEABLE = 1.1  # a factor in the loss


def sampled_scores(
    engine: Engine, dataset: Dataset, scoring: Scoring, run_batches: int
) -> dict[str, float]:
    """The loss and accuracy in evaluation mode, on a few samples that are the same in each call."""
    size, tally = engine.signature.batch, Tally(scoring, engine.ranks)
    count = max(min(_SAMPLES // size, int(run_batches * _MOST_OF_RUN)), 1)
    # The debug executor raises where the others return NaN, which is an empty tally's loss too.
    with suppress(NonFiniteError):
        for batch in islice(dataset.shuffled(size, seed=0, epoch=0), count):
            engine.score(batch, tally)
    scores = tally.finish().scores.items()
    kept = {name: score for name, score in scores if kind_of(name) in ("loss", "accuracy")}
    return {**kept, "samples": tally.samples}


def is_worse(before: Mapping[str, float], after: Mapping[str, float]) -> bool:
    """A classifier that only grows surer of itself has a higher loss, and is as good as it was."""
    is_less_accurate = "accuracy" not in before or after["accuracy"] < before["accuracy"]
    return is_less_accurate and not after["loss"] <= before["loss"] * _NOTICEABLE
