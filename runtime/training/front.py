"""The first half of an entry that an artifact also has in two: its frozen front, and the rest."""

from __future__ import annotations

from collections.abc import Iterator

from runtime.data import Batch
from runtime.data.slots import Array
from runtime.engine import Engine
from runtime.executors.base import Controls, Entry, front_name, input_name
from runtime.pieces import Pieces


class Front:
    def __init__(self, engine: Engine, entry: Entry) -> None:
        """`entry` is the whole one."""
        program, self._engine, self._entry = engine.meta["program"], engine, entry
        described, self._pieces = program["fronts"][entry], Pieces.of(engine.meta)
        self._reads = program["entries"][front_name(entry)]["feeds"]
        self.rest_reads: list[str] = described["rest_reads"]  # of the model's own feeds
        # Its results, each with a sample's shape.
        self.kept = {n: tuple(program["varying"][input_name(n)][1:]) for n in described["kept"]}
        self.suits_disk: bool = described["suits_disk"]  # reading them there beats computing them

    def run(self, batch: Batch) -> Iterator[tuple[Batch, dict[str, Array]]]:
        """Each piece of the batch with its results, which are valid until the next run."""
        executor, pieces = self._engine.executor, self._pieces
        for piece in (one.batch for one in pieces.cut(self._entry, batch)) if pieces else [batch]:
            feeds = {name: piece.feeds[name] for name in self._reads}
            executor.run(front_name(self._entry), feeds, piece.sizes, Controls())
            yield piece, {name: executor.output(name) for name in self.kept}
