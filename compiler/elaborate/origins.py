"""Follows an input's elements through the layers that only move them."""

from __future__ import annotations

from typing import NamedTuple

from compiler.layers.indexing import Index
from compiler.layers.shaping import Transpose
from compiler.network import Input, Node
from compiler.sizes import largest


class Origin(NamedTuple):
    """So that `x[0]` and `x[1]` can each have an embedding of its own size."""

    fed: Input
    columns: range | None = None  # of the input's last axis, unless any may be here
    axis: int | None = None  # along which those lie, if one does

    @staticmethod
    def of(fed: Input) -> Origin:
        is_fixed = fed.shape and isinstance(fed.shape[-1], int)
        return Origin(fed, None, len(fed.shape) - 1 if is_fixed else None)

    def after(self, node: Node) -> Origin:
        if self.axis is not None and isinstance(node.layer, Transpose):
            return self._replace(axis=node.layer.axes.index(self.axis))
        if self.axis is not None and isinstance(node.layer, Index):
            start, size, step, place, _ = node.layer.cuts(node.sources[0].shape)[self.axis]
            columns = self.columns or range(largest(self.fed.shape[-1]))
            if isinstance(start, int) and isinstance(size, int):
                taken = columns[start::step][:size]
                return self._replace(
                    columns=self.columns if taken == columns else taken, axis=place
                )
        return self._replace(axis=None)

    def limit(self, count: int, ignored: int | None = None) -> None:
        """Only what every reader of an element takes is allowed there."""
        fed = self.fed
        fed.ignore_index = ignored if not fed.limits or fed.ignore_index == ignored else None
        fed.limits[self.columns] = min(fed.limits.get(self.columns, count), count)
