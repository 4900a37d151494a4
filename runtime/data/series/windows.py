"""A series as a model's samples. The windows are views of its rows, and only a batch is copied."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.data.arrays import ArraySource
from runtime.data.dataset import Dataset, Forecast
from runtime.data.holdout import Ledger
from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import names_of
from runtime.data.readers.pieces import Table
from runtime.data.reading import Reading
from runtime.data.request import Request, Samples, listed
from runtime.data.scaling import Scale
from runtime.data.series.rows import Series, read_series
from runtime.data.slots import Array, Slot
from runtime.errors import UserError

_VALID_FRACTION = 0.1
_MOST_FILLED = 0.5  # of the cells of a window's context, or of its horizon


@dataclass(frozen=True)
class Shape:
    """What a model makes of a series."""

    input: Slot
    target: Slot  # the output's stand-in, if there is none
    past: tuple[int, ...]  # [context, columns], or [context] for one
    future: tuple[int, ...]  # [horizon, labels], likewise
    labels: Sequence[int]  # the columns that are forecast

    @staticmethod
    def of(request: Request) -> Shape:
        signature, stated = request.signature, request.signature.data
        slot = request.lone_input("a series")
        request.lone_target("a series")
        target = signature.lone_target or signature.output_slot
        finder = Finder(stated.series)
        finder.refuse_repeats(range(len(stated.series)))
        own, asked = (
            finder.option("the label", one) for one in (stated.label, request.options.label)
        )
        labels = own or asked or range(len(stated.series))
        if asked and own and asked != own:
            raise UserError(
                f"the model is made to forecast {listed(stated.series[i] for i in own)}\n"
                "help: for other columns, write another spec with `tvmnet new --label`"
            )
        if stored := request.reading.names_of(target.name).columns:
            labels = own or asked or finder.stored(stored, "forecast")
        past, future = (one.sized(signature.longest) for one in (slot, target))
        for one, shape, rows, count in (
            (slot, past, "context", len(stated.series)),
            (target, future, "horizon", len(labels)),
        ):
            if one.is_integer or not shape or (shape[1:] or (1,)) != (count,):
                raise UserError(
                    f"a series of {len(stated.series)} columns, of which {len(labels)} are "
                    f"forecast, needs {one.title} to be f32[{rows}, {count}], not {list(shape)}"
                )
        return Shape(slot, target, past, future, list(labels))

    @property
    def context(self) -> int:
        return self.past[0]

    @property
    def horizon(self) -> int:
        return self.future[0]


def read(table: Table, request: Request) -> Samples:
    shape, stated = Shape.of(request), request.signature.data
    if request.options.ignore or request.options.id:
        raise UserError("--ignore and --id are not for a series, whose spec lists its columns")
    table.names = names_of(table.heading, request)
    series = read_series(
        table, stated.series, stated.time, stated.missing, request.reading, request.options
    )
    request = replace(request, reading=series.reading)
    if request.purpose == "predict":
        return Samples(_latest(series, shape, request), series.reading, are_windows=True)
    _require_rows(len(series), shape)
    rows = replace(Dataset.of(ArraySource({"": series.values}, {})), hashes=series.hashes)
    ledger = Ledger(rows, request.signature, series.reading)
    trained = _end_of_trained(ledger.was_trained, shape.context)
    if request.purpose == "train":
        return _training(series, shape, ledger, trained, request)
    notes = list(series.notes)
    if len(series) - trained < shape.horizon:
        newer = f"all but the last {len(series) - trained:,}" if trained < len(series) else "all"
        notes.append(f"{newer} of these rows have been trained on, which flatters the scores")
        trained = 0
    elif trained:
        notes.append(
            f"only the last {len(series) - trained:,} rows, which were not trained on, are scored"
        )
    dataset = _windows(series, shape, max(trained, shape.context), len(series), request)
    part = f"the last {len(series) - trained:,} rows" * bool(trained)
    return Samples(
        replace(dataset, notes=[*notes, *dataset.notes]), series.reading, None, part, True
    )


def _training(
    series: Series, shape: Shape, ledger: Ledger, trained: int, request: Request
) -> Samples:
    notes = list(series.notes)
    stop = _end_of_training(len(series), trained, shape, request, notes)
    dataset = _windows(series, shape, shape.context, stop, request)
    reading = ledger.recorded(np.arange(len(series)) >= stop, 0)
    reading = _with_scales(reading, series.values[:stop], shape)
    reading = replace(reading, units={shape.input.name: "numbers"})
    labels = tuple(series.names[i] for i in shape.labels)
    reading = reading.with_names(shape.target.name, columns=labels)
    dataset = replace(dataset, notes=[*notes, *dataset.notes])
    has_rest = stop < len(series)
    step = f", {series.timeline.step} apart" if series.timeline else " in the table's order"
    part = f"{'the first ' * has_rest}{stop:,} rows{step}"
    return Samples(dataset, reading, "valid" if has_rest else None, part, True)


def _end_of_trained(was_trained: Array, context: int) -> int:
    """Past the last run of such rows that is as long as a context. Shorter ones may be chance."""
    edges = np.flatnonzero(np.diff(was_trained, prepend=False, append=False))
    starts, stops = edges.reshape(-1, 2).T
    return int(stops[stops - starts >= context].max(initial=0))


def _end_of_training(
    count: int, trained: int, shape: Shape, request: Request, notes: list[str]
) -> int:
    """Where the held-out rows start: never among those that have been trained on."""
    asked, stated = request.options.valid_fraction, request.signature.data.holdout
    usual = 0 if request.has_valid else _VALID_FRACTION if stated is None else stated
    if not (fraction := usual if asked is None else asked):
        return count
    stop = max(count - max(round(count * fraction), shape.horizon), trained)
    if count - stop >= shape.horizon and stop >= shape.context + shape.horizon:
        return stop
    reason = "the last have been trained on" if stop == trained > 0 else "too few would be left"
    if asked:
        raise UserError(
            f"no rows can be held out to validate on, since {reason}; give other data with "
            "--valid" + ", or start afresh with --reinit '*'" * (stop == trained > 0)
        )
    notes.append(f"no rows are held out to validate on, since {reason}")
    return count


def _with_scales(reading: Reading, rows: Array, shape: Shape) -> Reading:
    """A column has one scale going in and coming out, so that a spec may add the two."""
    scales = dict(reading.scales)
    if reading.is_open(shape.input):
        mean, std = rows.mean(axis=0), rows.std(axis=0)
        std = np.where(np.ptp(rows, axis=0) > 0, std, np.maximum(np.abs(mean), 1))
        scales[shape.input.name] = _scale(shape.past, mean, std)
    if reading.is_open(shape.target) and (known := scales.get(shape.input.name)):
        mean, std = (np.take(one, shape.labels, mode="clip") for one in (known.mean, known.std))
        scales[shape.target.name] = _scale(shape.future, mean, std)
    return replace(reading, scales=scales)


def _scale(shape: tuple[int, ...], mean: Array, std: Array) -> Scale:
    return Scale(len(shape) - 1, tuple(mean.tolist()), tuple(std.tolist()))


def _windows(series: Series, shape: Shape, start: int, stop: int, request: Request) -> Dataset:
    """Those whose horizons lie within these rows. Their contexts may reach back before them."""
    own = slice(start - shape.context, stop)
    rows, is_filled = series.values[own], series.is_filled[own]
    feeds = {
        shape.input.name: _sliding(rows[: -shape.horizon], shape.past),
        shape.target.name: _sliding(rows[shape.context :].take(shape.labels, 1), shape.future),
    }
    digest = hashlib.sha256(np.ascontiguousarray(rows).data).digest()
    dataset = Dataset.of(ArraySource(feeds, request.signature.longest, digest))
    if not is_filled.any():
        return dataset
    shares = np.maximum(
        _shares(is_filled[: -shape.horizon], shape.context),
        _shares(is_filled[shape.context :, shape.labels], shape.horizon),
    )
    if shares.min() > _MOST_FILLED:
        raise UserError(f"most values are missing in every window of {stop - start:,} rows")
    count = np.count_nonzero(shares > _MOST_FILLED)
    notes = [f"windows whose values are mostly missing are left out: {count:,}"] * bool(count)
    return replace(dataset.part(shares <= _MOST_FILLED), notes=notes)


def _latest(series: Series, shape: Shape, request: Request) -> Dataset:
    if len(series) < shape.context:
        raise UserError(
            f"a forecast needs the last {shape.context:,} rows, and there are {len(series):,}"
        )
    own = slice(-shape.context, None)
    if series.is_filled[own].mean() > _MOST_FILLED:
        raise UserError(f"most values of the last {shape.context:,} rows are missing")
    feeds = {shape.input.name: series.values[own].reshape(1, *shape.past)}
    dataset = Dataset.of(ArraySource(feeds, request.signature.longest))
    forecast = Forecast([series.names[i] for i in shape.labels], shape.horizon, series.timeline)
    return replace(dataset, notes=series.notes, forecast=forecast)


def _require_rows(count: int, shape: Shape) -> None:
    if count < shape.context + shape.horizon:
        raise UserError(
            f"{count:,} rows are too few for a context of {shape.context:,} and a horizon of "
            f"{shape.horizon:,}\nhelp: put the rows that came before them in front, or build with "
            "a smaller `context` or `horizon`"
        )


def _sliding(rows: Array, shape: tuple[int, ...]) -> Array:
    """From [rows, columns] to a view of [windows, *shape]."""
    windows = sliding_window_view(rows, shape[0], axis=0).swapaxes(1, 2)
    return windows if len(shape) == 2 else windows[..., 0]


def _shares(is_filled: Array, length: int) -> Array:
    """Of the cells in each run of so many rows."""
    sums = np.cumsum(np.insert(is_filled.mean(axis=1), 0, 0))
    return np.asarray((sums[length:] - sums[:-length]) / length)
