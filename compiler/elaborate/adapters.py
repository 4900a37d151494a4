"""Chooses the dense layers that the `adapter` setting changes."""

import re
from fnmatch import translate

from compiler import limits
from compiler.diagnostics import did_you_mean
from compiler.elaborate.calls import as_call, bind, signature_of
from compiler.elaborate.report import Report
from compiler.layers.adapter import Adapted, Lora
from compiler.layers.arguments import show
from compiler.layers.base import Layer
from compiler.layers.dense import Dense
from compiler.syntax import ast


class WeightsTied(Exception):
    """Later layers took the weights of adapted ones. Expansion starts again."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class Adapting:
    """Both users of a tied weight are left alone, since no merged weight could serve the two."""

    def __init__(self, adapter: Lora | None, tied: set[str]) -> None:
        """`tied` names the weights that an earlier round saw borrowed."""
        self._adapter, self._tied = adapter, tied
        patterns = adapter.on[: limits.PATTERNS] if adapter else ()
        self._matchers = [re.compile(translate(pattern)).match for pattern in patterns]
        self._is_tied: dict[str, bool] = {}  # of each dense layer, by its path
        self._adapted: set[str] = set()  # their weights' names
        self._borrowed: set[str] = set()

    def applied_to(self, layer: Layer, path: str) -> Layer:
        """`path` is that of its parameters, so `reuse` shares an adapter too."""
        self._borrowed.update(layer.borrowed().values())
        if not (self._adapter and isinstance(layer, Dense)):
            return layer
        weight = f"{path}.weight"
        self._is_tied[path] = layer.weight is not None or weight in self._tied
        if self._is_tied[path] or not any(matches(path) for matches in self._matchers):
            return layer
        self._adapted.add(weight)
        return Adapted(**vars(layer), adapter=self._adapter)

    def check(self, written: ast.Expression, report: Report) -> None:
        """Once the model is expanded: each pattern must have found a layer."""
        if tied := self._adapted & self._borrowed:
            raise WeightsTied(tied)
        call = as_call(written)
        assert call and self._adapter
        patterns = self._adapter.on
        listed = bind(call, signature_of(Lora), report).get("on", written)
        if len(patterns) > limits.PATTERNS:
            report.stop(listed.span, f"`on` has at most {limits.PATTERNS} patterns")
        for index, (pattern, matches) in enumerate(zip(patterns, self._matchers, strict=True)):
            found = list(filter(matches, self._is_tied))
            if all(self._is_tied[path] for path in found):
                place = listed.items[index] if isinstance(listed, ast.List) else listed
                fault = "only dense layers with tied weights" if found else "no dense layer"
                message = f"the adapter's pattern {show(pattern)} matches {fault}"
                report.add(place.span, message, self._advice(pattern, bool(found)))

    def _advice(self, pattern: str, is_tied: bool) -> str:
        paths = [path for path, tied in self._is_tied.items() if not tied]
        if is_tied or not paths:
            return (
                "only a `dense` with a weight of its own takes an adapter; `update` trains others"
            )
        for guess in f"*.{pattern}", f"{pattern}.*", pattern.removesuffix(".weight"):
            if any(map(re.compile(translate(guess)).match, paths)):
                return f"did you mean `{guess}`?"
        kinds = dict.fromkeys(f"*.{path.rpartition('.')[2]}" for path in paths if "." in path)
        return did_you_mean(pattern, [*kinds, *paths]) or "`tvmnet check` lists the layers' names"
