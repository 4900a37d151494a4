"""Sizes and rates with which a published model fine-tunes well. The constants are empirical."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod, sqrt
from typing import NamedTuple

from compiler.families.design import literal
from compiler.families.family import Family
from compiler.network import Network

# The usual rates fall as the layers' weights grow: 2e-4 for MiniLM, 3e-5 for BERT's base size.
_RATE_TIMES_WEIGHTS = 2200
_LEAST_RATE, _MOST_RATE = 1e-5, 1e-3
_EMBEDDING_SHARE = 0.25  # of that rate: vectors that are good already are easily spoiled
HEAD_RATE = 1e-3  # a new head starts from nothing

_USUAL_EPOCHS, _MOST_EPOCHS = 3, 20
_LEAST_UPDATES, _AMPLE_UPDATES = 400, 10_000
_MOST_HELD_OUT = 5000
_LEAST_CONTEXT = 64

# For language models.
ADAPTER_RANK, _ADAPTER_BATCH = 8, 4
_ADAPTER_RATE_TIMES_ROOT_WIDTH = 0.012  # 5e-4 at a width of 576, and 2e-4 at 4,096
_LEAST_ADAPTER_UPDATES, _MOST_ADAPTER_EPOCHS = 200, 5
_MOST_HELD_OUT_TEXTS = 200
_USUAL_CONTEXT, MOST_CONTEXT = 512, 2048
_WHOLE_SHARE = 0.99  # of the samples, which the context is to hold
_MOST_OUTLIERS, _OUTLIER_FACTOR = 3, 4  # times the length that holds nine samples in ten
_LEAST_WINDOWS, _LEAST_WINDOW = 20, 8  # so that a short text still has two to validate on


class Course(NamedTuple):
    batch: int
    epochs: int
    rate: float
    holdout: float
    weights: int  # that the rate was chosen for


def choose_course(
    network: Network, family: Family, samples: int | None, context: int | None, embeds: bool
) -> Course:
    weights = sum(
        prod(one.shape)
        for name, one in network.parameters.items()
        if family.is_body(name) and "embeddings" not in name and not one.is_statistic
    )
    rate = _RATE_TIMES_WEIGHTS * family.rate_factor / weights * (_EMBEDDING_SHARE if embeds else 1)
    rate = rounded(min(max(rate, _LEAST_RATE), _MOST_RATE))
    # Long samples take memory, and few give few updates; but a pair learns from the batch's others.
    is_light = context is not None and context <= 128 and (samples is None or samples >= 2000)
    batch = 32 if is_light or (embeds and context) else 16
    if samples is None:
        return Course(batch, _USUAL_EPOCHS, rate, 0.1, weights)
    updates = ceil(samples / batch)
    most = min(_MOST_EPOCHS, ceil(_AMPLE_UPDATES / updates))
    epochs = min(max(_USUAL_EPOCHS, ceil(_LEAST_UPDATES / updates)), most)
    return Course(batch, epochs, rate, choose_holdout(samples), weights)


def describe_course(epochs: int, rate: float, batch: int) -> str:
    return f"{epochs} epoch{'s' * (epochs > 1)} of AdamW at {literal(rate)} in batches of {batch}"


def choose_epochs(wanted: float, least: int, most: int) -> int:
    return min(max(round(wanted), least), most)


def choose_holdout(samples: int) -> float:
    return rounded(min(0.1, _MOST_HELD_OUT / samples))


def choose_context(lengths: Sequence[int], limit: int) -> tuple[int, str]:
    """With its reason. Room to spare costs no time, since nothing is padded."""
    most = f"the source takes at most {limit}"
    if not lengths:
        return limit, most
    longest = max(lengths)
    if longest <= limit:
        roomy = max(_LEAST_CONTEXT, 1 << (longest - 1).bit_length())
        return min(roomy, limit), f"the longest text has {longest}, and {most}"
    share = sum(length > limit for length in lengths) / len(lengths)
    return limit, f"{most}, so {100 * share:.3g}% of the texts are cut"


def choose_adapter_course(network: Network, width: int, samples: int | None) -> Course:
    weights = sum(prod(one.shape) for one in network.parameters.values())
    rate = rounded(min(_ADAPTER_RATE_TIMES_ROOT_WIDTH / sqrt(width), _MOST_RATE))
    if samples is None:
        return Course(_ADAPTER_BATCH, 1, rate, 0.05, weights)
    epochs = min(ceil(_LEAST_ADAPTER_UPDATES * _ADAPTER_BATCH / samples), _MOST_ADAPTER_EPOCHS)
    holdout = rounded(min(0.1, _MOST_HELD_OUT_TEXTS / samples))
    return Course(_ADAPTER_BATCH, epochs, rate, holdout, weights)


def choose_language_context(lengths: Sequence[int], limit: int) -> tuple[int, str]:
    """With its reason. It sizes the memory plan, so a few very long samples do not set it."""
    most = f"the source takes at most {limit}"
    if not lengths:
        return min(_USUAL_CONTEXT, limit), most
    # In a small file, that share would reach up to a lone sample that is unlike all the others.
    ordered = sorted(lengths)
    far = _OUTLIER_FACTOR * ordered[(len(ordered) - 1) * 9 // 10]
    outliers = sum(length > far for length in ordered[-_MOST_OUTLIERS:])
    typical = ordered[min(int(_WHOLE_SHARE * len(ordered)), len(ordered) - 1 - outliers)]
    context = min(max(_USUAL_CONTEXT, 1 << (typical - 1).bit_length()), limit, MOST_CONTEXT)
    if cut := sum(length > context for length in lengths):
        return context, f"{100 * cut / len(lengths):.3g}% of the samples are cut, and {most}"
    return context, f"the longest sample has {max(lengths)}, and {most}"


def choose_window(tokens: int, limit: int) -> tuple[int, str]:
    """The context for a plain text, with its reason."""
    fitting = 1 << (max(tokens // _LEAST_WINDOWS, _LEAST_WINDOW).bit_length() - 1)
    reason = f"the text is cut into windows of this length; the source takes at most {limit}"
    return min(fitting, _USUAL_CONTEXT, limit), reason


def rounded(number: float) -> float:
    """To one digit."""
    return float(f"{number:.0e}")
