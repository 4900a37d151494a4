"""Predictions for any number of samples that a Python caller gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runtime.data import Batch, Given, Reading, open_prediction
from runtime.data.conversion import Conversion, in_target_units
from runtime.data.dataset import GATHER_BYTES
from runtime.data.given import are_files, as_arrays, holds_texts, is_series
from runtime.data.given_frames import row_as_frame
from runtime.data.lengths import is_list
from runtime.data.ragged import Feed, Ragged, varying_axes
from runtime.data.request import Request
from runtime.data.texts import warn_of
from runtime.engine import Engine
from runtime.errors import UserError
from runtime.executors.base import OUTPUT
from runtime.familiar import Familiar
from runtime.pieces import joined


def predict(engine: Engine, x: Any, request: Request, familiar: Familiar) -> dict[str, Any]:
    """The outputs by name. One that varies in length is a list, if the samples were."""
    if batch := familiar.batch(x, None):
        return _of_batch(engine, batch, request.reading)
    x = row_as_frame(x, request)
    if is_series(x, request.signature):
        return {OUTPUT: _forecast(engine, x, request)}
    if are_files(x, request.signature):
        return _of_files(engine, x, request)
    arrays, _, reading = as_arrays(x, None, request)
    outputs: dict[str, Any] = _outputs(engine, arrays, reading, familiar if arrays is x else None)
    if type(x) is np.ndarray and x.dtype.kind in "fiub":
        return outputs
    for output in engine.signature.outputs:
        values = outputs[output.name]
        if isinstance(values, Ragged) or (
            varying_axes(output.shape) and (_are_lists(x, request) or _are_lists(arrays, request))
        ):
            outputs[output.name] = list(values)
    return outputs


def _forecast(engine: Engine, frame: Any, request: Request) -> Any:
    from runtime.data.series.forecasts import as_frame

    dataset = open_prediction(Given(frame), request.signature, request.reading, request.options)
    assert dataset.forecast
    warn_of(dataset.notes, request.signature)
    (outputs,) = engine.predictions(dataset)
    output = next(iter(in_target_units(outputs, request.reading).values()))
    return as_frame(dataset.forecast, np.asarray(output), frame)


def _of_files(engine: Engine, paths: Any, request: Request) -> dict[str, Any]:
    dataset = open_prediction(Given(paths), request.signature, request.reading, request.options)
    parts: list[Any] = [
        in_target_units(one, request.reading) for one in engine.predictions(dataset)
    ]
    warn_of(dataset.notes, request.signature)
    return {
        one.name: [sample for part in parts for sample in part[one.name]]
        if dataset.are_lists and varying_axes(one.shape)
        else np.concatenate([part[one.name] for part in parts])
        for one in request.signature.outputs
    }


def _are_lists(x: Any, request: Request) -> bool:
    given = x.values() if isinstance(x, Mapping) else [x]
    return any(map(is_list, given)) or holds_texts(x, request.signature)


def _outputs(
    engine: Engine, x: Any, reading: Reading, familiar: Familiar | None = None
) -> dict[str, Feed]:
    signature = engine.signature
    try:
        batch = signature.check(x)
    except UserError:
        shapes = {
            n: () if isinstance(f, Ragged) else f.shape for n, f in signature.feeds(x).items()
        }
        if any(shape[:1] != (0,) for shape in shapes.values()):
            raise
        one = {name: np.zeros((1, *shape[1:]), np.int32) for name, shape in shapes.items()}
        return {name: output[:0] for name, output in _outputs(engine, one, reading).items()}
    if familiar:
        familiar.learn(x, None, batch)
    return _of_batch(engine, batch, reading)


def _of_batch(engine: Engine, batch: Batch, reading: Reading) -> dict[str, Feed]:
    """It may be of any size."""
    signature = engine.signature
    conversion = Conversion.of(batch.feeds, signature, reading)
    if batch.sizes["batch"] <= signature.batch:
        return in_target_units(engine.predict(conversion.batch(batch)), reading)
    return joined(signature.outputs, batch.sizes, _parts(engine, batch, conversion, reading))


def _parts(
    engine: Engine, batch: Batch, conversion: Conversion, reading: Reading
) -> Iterator[tuple[slice, dict[str, Feed]]]:
    first = 0
    for part in engine.pace.cut("predict", _in_batches(batch, engine.signature.batch)):
        place = slice(first, first := first + part.sizes["batch"])
        yield place, in_target_units(engine.predict(conversion.batch(part)), reading)


def _in_batches(samples: Batch, size: int) -> Iterator[Batch]:
    """The full ones are joined, as far as their converted copy stays small."""
    full, left_over = divmod(samples.sizes["batch"], size)
    step = max(GATHER_BYTES * full // sum(feed.nbytes for feed in samples.feeds.values()), 1)
    for first in range(0, full, step):
        calls = min(step, full - first)
        yield samples.part(slice(first * size, (first + calls) * size), calls)
    if left_over:
        yield samples.part(slice(full * size, None))
