"""Everything in an artifact that training changes, and that a rebuild must carry over."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from runtime.artifact.encoding import Encoding, encodings_of
from runtime.artifact.meta import PARAMS, Meta
from runtime.artifact.streams import Stream, Streamed, Tensors, streams_of
from runtime.executors.base import average_name
from runtime.executors.split import held_parameters

__all__ = [
    "FROZEN",
    "QUANTISED",
    "READING_KEY",
    "TENSOR_FILES",
    "TRAINING",
    "Counters",
    "Learned",
    "Tensors",
    "is_learned",
]

FROZEN = "frozen.safetensors"
# If there is one, a model loads it in place of FROZEN, which then only keeps the full precision.
QUANTISED = "quantised.safetensors"
STATE = "state.safetensors"
TENSOR_FILES = (PARAMS, FROZEN, QUANTISED, STATE)
TRAINING = "training.json"
READING_KEY = "tvmnet.reading"
_DATA_FOLDER = "reading/"
# PARAMS holds what prediction uses. Where that is an average, STATE has the parameter under this.
_UNAVERAGED = "unaveraged/"

# Below this, writing frozen parameters again costs less than having them in a second file.
_LEAST_BYTES_APART = 16 * 2**20
# The fields of `Learned` that lie in STATE, and how their tensors' names start.
_STATE_PREFIXES = {
    "optimizer": "optimizer/",
    "gradients": "gradient/",
    "latest": "latest/",
    "best": "best/",
}


@dataclass(slots=True)
class Counters:
    updates: int = 0  # since the optimizer started: drives the schedule and the bias correction
    batches: int = 0  # trained on: decides the dropout masks
    accumulated: int = 0  # batches whose gradients wait for the next update
    targets_lacking: float = 0  # by which those batches fall short of full ones
    earlier_updates: int = 0  # in schedules that have ended
    run_length: int = 0  # in updates, for a schedule that takes it; 0 until a run has set it


@dataclass(frozen=True)
class Learned:
    """Tensors are float32 in PyTorch's layout. `Learned(parameters)` is a model yet to train.

    Frozen ones have their full precision, whatever their storage.
    Looking up a tensor may read it from a file. To pass tensors on unread, use `streams_of`.
    """

    parameters: Tensors  # running statistics included; under early stopping, the best so far
    # False while the parameters are only what the seed gives, so that replacing them loses nothing.
    is_trained: bool = False
    optimizer: Tensors = field(default_factory=dict)  # "optimizer/<slot>/<name>"; absent means zero
    gradients: Tensors = field(default_factory=dict)  # "gradient/<name>", accumulated so far
    # "latest/<name>": where an unfinished run goes on from, if that is not `parameters`.
    latest: Tensors = field(default_factory=dict)
    # "best/<name>": format 1 has early stopping's weights here, and the latest in `parameters`.
    best: Tensors = field(default_factory=dict)
    counters: Counters = field(default_factory=Counters)
    run: Mapping[str, Any] | None = None  # where an unfinished training run stands
    history: tuple[Mapping[str, Any], ...] = ()  # one record for each epoch
    confusion: Mapping[str, Any] | None = None  # the matrices of the epoch whose weights were kept
    data: Mapping[str, Any] | None = None  # how files become samples
    data_files: Mapping[str, bytes] = field(default_factory=dict)  # what is too large for `data`
    # "average/<name>": with `ema`, the parameter's moving average; absent means the parameter.
    averages: Tensors = field(default_factory=dict)

    @property
    def for_prediction(self) -> Streamed:
        """The parameters that evaluation, prediction and export use: with `ema`, their averages."""
        parameters, averages = streams_of(self.parameters), streams_of(self.averages)
        return Streamed({n: averages.get(average_name(n), one) for n, one in parameters.items()})

    @property
    def weights(self) -> dict[str, Stream]:
        """The parameters and their averages, which always belong to one moment of a training."""
        return streams_of(self.parameters, self.averages)

    def with_weights(self, weights: Mapping[str, Stream]) -> Learned:
        averages = {name: one for name, one in weights.items() if name.startswith(average_name(""))}
        parameters = {name: one for name, one in weights.items() if name not in averages}
        return replace(self, parameters=Streamed(parameters), averages=Streamed(averages))

    @property
    def streams(self) -> dict[str, Stream]:
        """Every tensor."""
        return self.weights | self._state_streams

    @property
    def _state_streams(self) -> dict[str, Stream]:
        return streams_of(*(getattr(self, name) for name in _STATE_PREFIXES))

    def loaded(self) -> Learned:
        """With every tensor in memory."""
        names = ("parameters", "averages", *_STATE_PREFIXES)
        groups: dict[str, Any] = {name: dict(getattr(self, name)) for name in names}
        return replace(self, **groups)

    def first_non_finite(self) -> str | None:
        """The name of a tensor that holds a NaN or an infinity, if any does."""
        names = (name for name, stream in self.streams.items() if not stream.is_finite())
        return next((name.removeprefix(_STATE_PREFIXES["latest"]) for name in names), None)

    def plain_files(self) -> dict[str, bytes]:
        record = {
            "is_trained": self.is_trained,
            "counters": asdict(self.counters),
            "run": self.run,
            "data": self.data,
            "history": self.history,
            "confusion": self.confusion,
        }
        return {
            TRAINING: json.dumps(record, indent=1).encode(),
            **{_DATA_FOLDER + name: content for name, content in self.data_files.items()},
        }

    def tensor_files(self, meta: Meta) -> dict[str, dict[str, Stream]]:
        streams, fixed = self._state_streams, frozen_parameters(meta)
        parameters, averages = streams_of(self.parameters), streams_of(self.averages)
        for name, trained in parameters.items():
            parameters[name] = averages.get(average_name(name), trained)
            if parameters[name] is not trained:
                streams[_UNAVERAGED + name] = trained
        frozen = {name: stream for name, stream in parameters.items() if name in fixed}
        if not _lie_apart(frozen, meta):
            return {PARAMS: parameters, STATE: streams}
        changing = {name: stream for name, stream in parameters.items() if name not in fixed}
        files, encodings = {PARAMS: changing, FROZEN: frozen, STATE: streams}, encodings_of(meta)
        if any(one.words.is_quantised for one in encodings.values()):
            files[QUANTISED] = {n: _stand_in(one, encodings.get(n)) for n, one in frozen.items()}
        return files

    def metadata(self, file: str) -> dict[str, str]:
        """For a file's header. Weights for scaled numbers mean nothing without the scales."""
        is_scaled = file == PARAMS and self.data and {"scales", "table"} & self.data.keys()
        return {READING_KEY: json.dumps(self.data, sort_keys=True)} if is_scaled else {}

    @staticmethod
    def decode(plain: Mapping[str, bytes], tensors: Mapping[str, Mapping[str, Stream]]) -> Learned:
        """From what `plain_files` and `tensor_files` give. QUANTISED adds nothing to that."""
        record = json.loads(plain[TRAINING])
        groups = {
            group: Streamed({n: one for n, one in tensors[STATE].items() if n.startswith(prefix)})
            for group, prefix in _STATE_PREFIXES.items()
        }
        unaveraged = {
            name.removeprefix(_UNAVERAGED): stream
            for name, stream in tensors[STATE].items()
            if name.startswith(_UNAVERAGED)
        }
        return Learned(
            parameters=Streamed({**tensors.get(FROZEN, {}), **tensors[PARAMS], **unaveraged}),
            averages=Streamed({average_name(name): tensors[PARAMS][name] for name in unaveraged}),
            is_trained=record["is_trained"],
            optimizer=groups["optimizer"],
            gradients=groups["gradients"],
            latest=groups["latest"],
            best=groups["best"],
            counters=Counters(**record["counters"]),
            run=record["run"],
            history=tuple(record["history"]),
            confusion=record.get("confusion"),
            data=record["data"],
            data_files={
                name.removeprefix(_DATA_FOLDER): content
                for name, content in plain.items()
                if name.startswith(_DATA_FOLDER)
            },
        )


def _lie_apart(frozen: Mapping[str, Stream], meta: Meta) -> bool:
    if not frozen or meta.get("format_version") == 1:
        return False
    training, is_narrow = meta["training"], bool(encodings_of(meta))
    if (training and meta.get("adapter")) or (is_narrow and meta["frozen"]):
        return True
    is_large = sum(stream.bytes for stream in frozen.values()) >= _LEAST_BYTES_APART
    return is_large and bool(training or is_narrow)


def _stand_in(source: Stream, encoding: Encoding | None) -> Stream:
    """Its words, or a copy. It is remembered, so that the next save finds it in its file."""
    stand_in = encoding.encode(source) if encoding else source.stand_in_for(None)
    source.stand_in = stand_in or Stream(source.shape, source.blocks)
    source.stand_in_encoding = encoding
    return source.stand_in


def frozen_parameters(meta: Meta) -> set[str]:
    """The held ones that no step changes."""
    return {
        one["name"] for one in held_parameters(meta) if not (one["trained"] or one["is_statistic"])
    }


def is_learned(name: str) -> bool:
    return name in (*TENSOR_FILES, TRAINING) or name.startswith(_DATA_FOLDER)
