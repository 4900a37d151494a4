"""What a build takes from a spec's `pretrained` source: weights, and the files kept in source/."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from compiler.families.family import Family, family_of
from compiler.families.files import CONFIG, Held, encode_json
from compiler.families.heads import read_head
from compiler.families.pooling import PROMPTS
from compiler.families.repository import Repository, local_folder, open_repository
from compiler.network import Network
from compiler.package.adapters import idle_adapters, is_adapter
from compiler.package.importing import aliases_of, completed, listing, matching, misfits, named
from compiler.package.metadata import describe
from compiler.package.progress import carry_progress
from compiler.package.saved import Saved
from compiler.package.source import Source
from compiler.package.weight_files import read_safetensors
from compiler.training.sections import Pretrained
from runtime.artifact import Learned
from runtime.artifact.reader import read_file
from runtime.artifact.streams import Stream, streams_of
from runtime.artifact.tensor_file import encode
from runtime.data import Reading
from runtime.data.tokens import LANGUAGE
from runtime.errors import UserError
from runtime.executors.base import TARGET

_log = logging.getLogger(__name__)

FOLDER = "source/"
BASE = "base.json"  # where the source is, and a digest of each tensor that was taken from it
SPARE = "spare.safetensors"


class Origin:
    """The source is opened only for what no artifact at hand has kept."""

    def __init__(
        self, section: Pretrained, network: Network, spec: Source, at_hand: Sequence[Saved]
    ) -> None:
        self._section, self._network = section, network
        self._base = Path() if spec.artifact else Path(spec.filename).parent
        self._is_rebuilt = spec.artifact is not None
        self._written = {"name": section.source, "revision": section.revision}
        self._keeper = next(filter(self._is_source_of, at_hand), None)
        self._imported: str | None = None
        self._taken: dict[str, str] = {}  # digests, by the model's names

    def __str__(self) -> str:
        return self._section.source

    def started(self, saved: Saved) -> bool:
        """Whether an artifact is this experiment's."""
        return self._is_source_of(saved) and saved.meta["source"]["reinit"] == [
            *self._section.reinit
        ]

    def describe(self) -> dict[str, object]:
        """For meta.json, once the weights are chosen."""
        kept = self._keeper.meta["source"] if self._keeper and not self._imported else None
        return self._written | {
            "reinit": [*self._section.reinit],
            "stamp": kept["stamp"] if kept else self._repository.stamp,
            "imported": kept["imported"] if kept else self._imported,
        }

    @cached_property
    def files(self) -> dict[str, bytes]:
        """By their paths in the artifact. Ask once the weights are chosen."""
        if (keeper := self._keeper) and not self._imported:
            names = (name for name in keeper.meta["checksums"] if name.startswith(FOLDER))
            return {name: read_file(keeper.directory, keeper.meta, name) for name in names}
        # These load libraries that a build which keeps its files has no use for.
        from compiler.families.language import GENERATION, describe_text
        from compiler.families.recognising import has_head
        from compiler.families.tokenizer import read_tokenizer

        repository, family = self._repository, self._family
        copied = (CONFIG, PROMPTS, GENERATION)
        files = {name: repository.read(name) for name in copied if name in repository.names}
        embeds = not has_head(self._network, family)
        if family.reads == "text" and (tokenizer := read_tokenizer(repository, family, embeds)):
            files |= tokenizer.files()
            if family.generates:
                files[LANGUAGE.removeprefix(FOLDER)] = encode_json(
                    describe_text(repository, tokenizer)
                )
        if self._imported:
            name = repository.title if repository.revision else str(repository.folder.resolve())
            base = {"name": name, "revision": repository.revision, "digests": self._taken}
            files[BASE] = encode_json(base)
        if embeds and self._imported:
            spare = {name: one for name, one in self._tensors.items() if family.is_spare(name)}
            files |= {SPARE: b"".join(encode(spare))} if spare else {}
        return {FOLDER + name: content for name, content in files.items()}

    def lacking_in(self, saved: Saved, reinit: Sequence[str]) -> list[str]:
        """What keeps the model from going on with an artifact's weights."""
        network, tensors = self._network, streams_of(saved.learned.parameters)
        redrawn = matching(reinit, {*network.parameters, *tensors})
        faults = misfits(network, {n: one for n, one in tensors.items() if n not in redrawn})
        if absent := [n for n in network.parameters if n not in tensors and n not in redrawn]:
            config = read_file(saved.directory, saved.meta, FOLDER + CONFIG)
            family = family_of(Held(str(self), {CONFIG: config}))
            faults += [
                f"missing: {name}"
                for name in absent
                if family.is_body(name) and not is_adapter(name)
            ]
        return faults

    def weights(self, reinit: Sequence[str]) -> Learned:
        network, family = self._network, self._family
        self._check_model()
        kept = self._fitting(matching([*self._section.reinit, *reinit], network.parameters))
        _log.info("imported %d tensors from %s", len(kept), self)
        taken = set(map(family.bare_name, [*kept, *aliases_of(network)]))
        if unused := [name for name in self._tensors if name not in taken]:
            _log.warning("not used from %s: %s", self, named(unused))
        learned = Learned(completed(network, kept), is_trained=bool(kept))
        if f"{family.last_layer}.weight" in kept:
            head = read_head(self._repository, family)
            if head and head.classes and head.loss != "mse" and not network.data.classes:
                reading = Reading("unknown").with_names(TARGET, classes=head.classes)
                learned = replace(learned, data=reading.to_json())
        digests = _digests(learned)
        self._imported, self._taken = _joined(digests), {name: digests[name] for name in kept}
        return carry_progress(learned, describe(network), network, kept.keys())

    def _fitting(self, redrawn: Collection[str]) -> dict[str, Stream]:
        """The source's tensors, by the model's names. A head that does not fit is left out."""
        network, family = self._network, self._family
        wanted = [name for name in network.parameters if not (name in redrawn or is_adapter(name))]
        found = {name: self._tensors.get(family.bare_name(name)) for name in wanted}
        offered = {name: stream for name, stream in found.items() if stream}
        untied = []
        for alias, name in aliases_of(network).items():
            # A file may hold a tied tensor under either name, or under both.
            if name in found and (other := self._tensors.get(family.bare_name(alias))):
                first = offered.setdefault(name, other)
                if first is not other and not first.equals(other):
                    untied.append(
                        f"not tied: {alias} differs from {name}, and the model shares them"
                    )
        body = {name: stream for name, stream in offered.items() if family.is_body(name)}
        faults = [f"missing: {n}" for n in wanted if n not in offered and family.is_body(n)]
        faults += misfits(network, body) + untied
        faults += [f"not finite: {name}" for name, one in offered.items() if not one.is_finite()]
        advice = "`tvmnet new --from` writes a spec that fits it; `reinit` draws tensors afresh"
        if not any(map(family.is_body, network.parameters)):
            faults.append(f"no parameter has a name that {family.title} gives its own")
        if faults:
            raise listing(f"{self} does not fit model {network.name}", faults, advice)
        return {n: one for n, one in offered.items() if one.shape == network.parameters[n].shape}

    def _check_model(self) -> None:
        """Weights can fit a spec that was written for another source, and give other results."""
        from compiler.families.recognising import Unlike, recognise

        network, family = self._network, self._family
        constants = family.read_constants(self._repository)
        try:
            recognise(network, family, constants)
        except Unlike as difference:
            if changes := self._changed_constants(constants):
                _log.warning("note: this model has %s", "; ".join(changes))
            else:
                _log.warning("note: this model is not just that of %s: %s", self, difference)

    def _changed_constants(self, published: Mapping[str, object]) -> list[str]:
        """In words, if nothing else sets the model apart from the source's."""
        from compiler.families.design import literal
        from compiler.families.recognising import Unlike, recognise

        network, family, repository = self._network, self._family, self._repository
        try:
            config = family.with_constants(repository.json(CONFIG), network.constants)
            own = family.read_constants(repository, config)
            recognise(network, family, own)
        except (Unlike, UserError):
            return []
        return [
            f"{name} = {literal(own[name])}, where {self} has {literal(published[name])}"
            for name, constant in family.constants.items()
            if own[name] != published[name] and constant.kind != "dropout"
        ]

    def _is_source_of(self, saved: Saved) -> bool:
        """A folder goes by what it holds, for as long as it is there."""
        if not (record := saved.meta.get("source")):
            return False
        is_written_alike = self._written.items() <= record.items()
        folder = local_folder(self._section.source, self._section.revision, self._base)
        if folder and (folder / CONFIG).is_file() and not (self._is_rebuilt and is_written_alike):
            return bool(record["stamp"] == self._repository.stamp)
        is_pinned_since = (record["name"], record["stamp"]) == tuple(self._written.values())
        return is_written_alike or is_pinned_since

    @cached_property
    def _repository(self) -> Repository:
        source, revision = self._section.source, self._section.revision
        folder = local_folder(source, revision, self._base)
        if folder and not folder.exists():
            start = "the current folder" if self._is_rebuilt else "the spec's file"
            is_relative = not Path(source).expanduser().is_absolute()
            raise UserError(
                f"{folder} does not exist. It is the spec's `source`, {source!r}"
                f"{f', which is relative to {start}' if is_relative else ''}\n"
                "help: correct `source` in the `pretrained` section, or put the folder there"
            )
        return open_repository(source, revision, self._base)

    @cached_property
    def _family(self) -> Family:
        return family_of(self._repository)

    @cached_property
    def _tensors(self) -> Mapping[str, Stream]:
        """By their bare names. Integers are counters and indices, which no layer here has."""
        repository = self._repository
        shards = (read_safetensors(repository.path(name)) for name in repository.weight_files())
        streams = (pair for shard in shards for pair in shard.streams.items())
        family = self._family
        return {family.bare_name(name): one for name, one in streams if not family.is_buffer(name)}


def is_as_imported(saved: Saved) -> bool:
    """Then nothing is lost with it."""
    record = saved.meta.get("source")
    is_unstepped = record and record["imported"] and not saved.learned.counters.batches
    return bool(record and is_unstepped and record["imported"] == _joined(_digests(saved.learned)))


def digest_of(tensor: Stream) -> str:
    digest = hashlib.sha256(repr(list(tensor.shape)).encode())
    for block in tensor.blocks():
        digest.update(np.ascontiguousarray(block, np.float32).data)
    return digest.hexdigest()


def _digests(learned: Learned) -> dict[str, str]:
    streams = streams_of(learned.parameters)
    return {name: digest_of(streams[name]) for name in streams.keys() - idle_adapters(streams)}


def _joined(digests: Mapping[str, str]) -> str:
    return hashlib.sha256(encode_json(sorted(digests.items()))).hexdigest()
