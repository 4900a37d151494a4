"""An artifact, seen as a model of its source's family."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from compiler.families.design import Design
from compiler.families.family import family_of
from compiler.families.files import CONFIG, Held, Json
from compiler.families.recognising import Unlike, recognise
from compiler.layers.adapter import DOWN, UP, Adapted
from compiler.package.pretrained import FOLDER, SPARE
from compiler.package.source import Location, read_source
from compiler.package.weight_files import read_safetensors
from runtime.artifact.reader import open_learned, read_file, reading
from runtime.artifact.streams import Blocks, Stream, Streamed, split, streams_of
from runtime.data import Reading
from runtime.errors import UserError
from runtime.executors.base import TARGET

_log = logging.getLogger(__name__)


class Tuned:
    def __init__(self, artifact: Location, library: str) -> None:
        self._refusal = f"cannot export {artifact} for {library}"
        with reading(artifact) as meta:
            learned = open_learned(artifact, meta)
            kept = [name for name in meta["checksums"] if name.startswith(FOLDER)]
            files = {name.removeprefix(FOLDER): read_file(artifact, meta, name) for name in kept}
            spare = Path(artifact, FOLDER, SPARE)
            self.spare = read_safetensors(spare).streams if SPARE in files else {}
        if CONFIG not in files:
            raise self.refused(
                "its spec has no `pretrained` section, so it is of no family",
                "--format onnx takes any model",
            )
        self.meta, self.data = meta, Reading.of_learned(learned, meta)
        self.source = Held(meta["source"]["name"], files)
        self.network, self.family = read_source(artifact).elaborate(), family_of(self.source)
        self.tensors = streams_of(learned.for_prediction)

    def refused(self, cause: str, help: str) -> UserError:
        return UserError(f"{self._refusal}: {cause}\nhelp: {help}")

    def design(self, config: Json) -> Design:
        """Raises Unlike, unless it is the model that this config.json describes."""
        constants = self.family.read_constants(self.source, config)
        design = recognise(self.network, self.family, constants)
        if scaled := sorted(self.data.scales.keys() - {TARGET}):
            raise Unlike(f"training has scaled its input `{scaled[0]}`")
        return design

    def merged(self) -> dict[str, Stream]:
        """The tensors of a model with no adapters that predicts the same. None is read yet."""
        tensors = self.unmerged()
        for node in self.network.nodes:
            if isinstance(node.layer, Adapted):
                names = {own: node.parameters[own].name for own in ("weight", DOWN, UP)}
                own = {own: self.tensors[name] for own, name in names.items()}
                blocks = partial(_merged_blocks, node.layer, own)
                tensors[names["weight"]] = Stream(own["weight"].shape, blocks)
        return self._in_target_units(tensors)

    def unmerged(self) -> dict[str, Stream]:
        """All but the adapters."""
        parameters = self.network.parameters
        return {name: one for name, one in self.tensors.items() if not parameters[name].is_adapter}

    def counters(self) -> dict[str, Stream]:
        """PyTorch's batch norm never reads its own, but would report it as missing."""
        paths = (node.path for node in self.network.nodes if node.layer.name == "batch_norm")
        return {f"{path}.num_batches_tracked": Stream.of(np.zeros(())) for path in paths}

    def warn_of_rounding(self) -> None:
        for name, storage in self.network.storage.items():
            if storage != "bf16" or not self.tensors[name].fits_bfloat16:
                _log.warning(
                    "note: the export goes with the full-precision weights, and this artifact "
                    "computes with them as %s, so their results differ by that rounding",
                    storage,
                )
                return

    def _in_target_units(self, tensors: dict[str, Stream]) -> dict[str, Stream]:
        if (scale := self.data.scales.get(TARGET)) is None:
            return tensors
        weight, bias = (f"{self.family.last_layer}.{own}" for own in ("weight", "bias"))
        mean, std, arrays = np.array(scale.mean), np.array(scale.std), Streamed(tensors)
        return tensors | {
            weight: Stream.of(arrays[weight] * std[:, None]),
            bias: Stream.of(arrays[bias] * std + mean),
        }


def _merged_blocks(layer: Adapted, own: Mapping[str, Stream]) -> Blocks:
    return split(layer.merged(Streamed(own)))
