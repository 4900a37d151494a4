"""Everything in an artifact that training changes, and that a rebuild must carry over."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from runtime.artifact.meta import PARAMS

STATE = "state.safetensors"
TRAINING = "training.json"
LEARNED_FILES = (PARAMS, STATE, TRAINING)
_DATA_FOLDER = "reading/"

Tensors: TypeAlias = Mapping[str, NDArray[Any]]


@dataclass(slots=True)
class Counters:
    updates: int = 0  # made by the optimizer: drives the schedule and the bias correction
    batches: int = 0  # trained on: decides the dropout masks
    accumulated: int = 0  # batches whose gradients wait for the next update


@dataclass(frozen=True)
class Learned:
    """Tensors are float32 in PyTorch's layout. `Learned(parameters)` is a model yet to train."""

    parameters: Tensors  # running statistics included
    # False while the parameters are only what the seed gives, so that replacing them loses nothing.
    is_trained: bool = False
    optimizer: Tensors = field(default_factory=dict)  # "optimizer/<slot>/<name>"; absent means zero
    gradients: Tensors = field(default_factory=dict)  # "gradient/<name>", accumulated so far
    best: Tensors = field(default_factory=dict)  # "best/<name>", while early stopping watches
    counters: Counters = field(default_factory=Counters)
    run: Mapping[str, Any] | None = None  # where an unfinished training run stands
    history: tuple[Mapping[str, Any], ...] = ()  # one record for each epoch
    data: Mapping[str, Any] | None = None  # column names, class names and vocabulary
    data_files: Mapping[str, bytes] = field(default_factory=dict)  # what is too large for `data`

    def first_non_finite(self) -> str | None:
        """The name of a tensor that holds a NaN or an infinity, if any does."""
        tensors = {**self.parameters, **self.optimizer, **self.gradients}
        return next((name for name, array in tensors.items() if not np.isfinite(array).all()), None)

    def encode(self) -> dict[str, bytes]:
        record = {
            "is_trained": self.is_trained,
            "counters": asdict(self.counters),
            "run": self.run,
            "data": self.data,
            "history": self.history,
        }
        return {
            PARAMS: _encode_tensors(self.parameters),
            STATE: _encode_tensors({**self.optimizer, **self.gradients, **self.best}),
            TRAINING: json.dumps(record, indent=1).encode(),
            **{_DATA_FOLDER + name: content for name, content in self.data_files.items()},
        }

    @staticmethod
    def decode(files: Mapping[str, bytes]) -> Learned:
        record = json.loads(files[TRAINING])
        state = safetensors.numpy.load(files[STATE])

        def under(prefix: str) -> Tensors:
            return {name: tensor for name, tensor in state.items() if name.startswith(prefix)}

        return Learned(
            parameters=safetensors.numpy.load(files[PARAMS]),
            is_trained=record["is_trained"],
            optimizer=under("optimizer/"),
            gradients=under("gradient/"),
            best=under("best/"),
            counters=Counters(**record["counters"]),
            run=record["run"],
            history=tuple(record["history"]),
            data=record["data"],
            data_files={
                name.removeprefix(_DATA_FOLDER): content
                for name, content in files.items()
                if name.startswith(_DATA_FOLDER)
            },
        )


def is_learned(name: str) -> bool:
    return name in LEARNED_FILES or name.startswith(_DATA_FOLDER)


def _encode_tensors(tensors: Tensors) -> bytes:
    # safetensors writes an array's buffer as it lies, whatever the strides say.
    return safetensors.numpy.save(
        {name: np.asarray(tensor, np.float32, order="C") for name, tensor in tensors.items()}
    )
