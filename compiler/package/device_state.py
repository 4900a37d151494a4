"""Brings the state that a device saved back into the artifact that it was built from."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.codegen.c.record import MAGIC, Controls, Record, fingerprints, read_record
from compiler.codegen.c.weights import Weights, folded_seed
from compiler.package.saved import Saved
from runtime.artifact import Counters, Learned, Meta
from runtime.artifact.parts import in_parts, in_wholes
from runtime.artifact.streams import streams_of
from runtime.data import Signature
from runtime.errors import UserError
from runtime.executors.base import RUN_LENGTH
from runtime.executors.split import splits_of
from runtime.weighing import given_tensors, most_targets

_log = logging.getLogger(__name__)


def is_device_state(path: Path, source: Saved | None) -> bool:
    """One slot, or both, of which the first may be blank. Weights files are not searched.

    Given to an artifact whose C saves its state, whatever is not weights was meant as that.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(len(MAGIC) + 1)
        is_weights = start.startswith(b"PK") or start.endswith(b"{")
        if is_weights and not start.startswith(MAGIC):
            return False
        return _saves_state(source) or MAGIC in start + file.read()


def _saves_state(source: Saved | None) -> bool:
    return bool(source and source.meta["training"] and "extents" in source.meta["program"])


def with_device_state(source: Saved | None, path: Path) -> Saved:
    if not (source and _saves_state(source)):
        raise UserError(
            f"{path} is a device's state, which fits only the artifact whose C saved it\n"
            f"help: tvmnet build THAT_ARTIFACT --params {path} -o DIR"
        )
    meta, weights = source.meta, Weights(source.meta, source.learned)
    shapes = weights.changing
    edges = list(accumulate(map(prod, shapes.values())))
    record = _newest(path, source.directory, weights.fingerprint, edges[-1])
    parts = np.split(np.frombuffer(record.values, "<f4"), edges[:-1])
    tensors = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    _log.info("%s holds save %d, after %d updates", path, record.number, record.controls.updates)
    _note_other_controls(record.controls, meta)

    def group(prefix: str) -> dict[str, NDArray[Any]]:
        return {name: one for name, one in tensors.items() if name.startswith(prefix)}

    earlier = source.learned
    held = in_parts(earlier.weights, splits := splits_of(meta))
    changed = {name: one for name, one in tensors.items() if name in held} | group("average/")
    learned = replace(
        earlier.with_weights(in_wholes(held | streams_of(changed), splits)),
        is_trained=True,
        optimizer=group("optimizer/"),
        gradients=group("gradient/") if record.controls.accumulated else {},
        counters=_counters(earlier.counters, record.controls, tensors, meta),
        data=_with_class_weights(earlier, tensors, meta),
        run=None,
        latest={},
        best={},
    )
    return replace(source, learned=learned)


def _newest(path: Path, artifact: Path, fingerprint: bytes, values: int) -> Record:
    data = path.read_bytes()
    headers = dict(fingerprints(data))
    if not headers:
        raise UserError(
            f"{path} holds neither a device's save nor weights as safetensors or npz\n"
            "help: slots are blank until `save_state` succeeds. Copy them from their start, as raw "
            "bytes: `objcopy -I ihex -O binary` converts Intel HEX"
        )
    if fingerprint not in headers.values():
        raise UserError(
            f"{path} was saved by another model than that in {artifact}, or by one with other "
            "frozen weights, scales or classes\n"
            "help: build from the artifact whose C is on the device"
        )
    starts = (start for start, own in headers.items() if own == fingerprint)
    if not (records := [one for start in starts if (one := read_record(data, start, values))]):
        raise UserError(
            f"{path} holds no whole save: it is damaged or cut short\n"
            "help: read both slots from the device again, each to its end"
        )
    return max(records, key=lambda record: record.number)


def _note_other_controls(controls: Controls, meta: Meta) -> None:
    """An artifact takes these two from its spec."""
    if controls.lr != float(np.float32(meta["training"]["optimizer"]["lr"])):
        _log.warning("the device had another rate: to go on at it, train with --lr %g", controls.lr)
    if controls.seed != folded_seed(meta["seed"]):
        _log.warning("the device had another seed: to keep it, add --set seed=%d", controls.seed)


def _counters(
    earlier: Counters, controls: Controls, tensors: Mapping[str, NDArray[Any]], meta: Meta
) -> Counters:
    full = controls.accumulated * most_targets(Signature.from_meta(meta))
    return replace(
        earlier,
        updates=controls.updates,
        batches=controls.batches,
        accumulated=controls.accumulated,
        targets_lacking=full - controls.targets,
        run_length=int(tensors.get(RUN_LENGTH, earlier.run_length)),
    )


def _with_class_weights(
    earlier: Learned, tensors: Mapping[str, NDArray[Any]], meta: Meta
) -> Mapping[str, Any] | None:
    """The reading, with any balanced weights that the device was given."""
    built, terms = given_tensors(meta, earlier), Signature.from_meta(meta).terms
    changed = {
        term.target: tensors[name].tolist()
        for term in terms
        if (name := term.weights_tensor) and (tensors[name] != built.get(name, 0)).any()
    }
    if not changed:
        return earlier.data
    data = earlier.data or {}
    return {**data, "class_weights": data.get("class_weights", {}) | changed}
