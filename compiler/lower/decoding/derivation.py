"""Follows the request for the last scores back to the tokens, then traces what that found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

from compiler.lower.decoding.recording import Made, Recording, for_one_sample
from compiler.lower.decoding.rules import Rewrite, Span, Time, rewrite
from compiler.lower.function import Lowering, Trace
from compiler.network import Network
from compiler.primitives.base import Primitive, Tensor, TensorType
from compiler.primitives.movement import Slice
from compiler.sizes import Varying, largest, lengths_in
from runtime.executors.base import (
    COUNT,
    NEW_TOKENS,
    POSITION,
    cache_name,
    input_name,
    next_scores_name,
    output_name,
)

# In one call. With so many, a product has long since stopped waiting for its weights.
MOST_NEW_TOKENS = 256


class Part(NamedTuple):
    tensor: Tensor
    span: Span | None  # None for all of it


class _Recipe(NamedTuple):
    """How a part is made from others."""

    rewrite: Rewrite
    sources: Sequence[Part]
    layer: int | None


class _LooksAhead(Exception):
    def __init__(self, layer: int | None) -> None:
        self.layer = layer


def scores_tokens(network: Network) -> bool:
    """Whether it takes tokens [T] alone, and has an output [T, V] or [V, T]."""
    (tokens, *others), shapes = network.inputs, (one.shape for one in network.outputs.values())
    if others or tokens.dtype != "int32" or len(tokens.shape) != 1 or largest(tokens.shape[0]) < 2:
        return False
    return any(len(shape) == 2 and tokens.shape[0] in shape for shape in shapes)


class Derivation:
    def __init__(self, lowering: Lowering, network: Network) -> None:
        self._recording = recording = Recording(lowering, network)
        (length,) = network.inputs[0].shape
        position = Varying.of(POSITION, largest(length))
        self.time = Time(length, position, Varying.of(COUNT, min(largest(length), MOST_NEW_TOKENS)))
        self._lengths = {one.name for one in lengths_in(length)}
        self.outputs: dict[str, Part] = {}  # those that are causal
        self.obstacle: str | None = None  # why the first of the others is not
        self._recipes: dict[Part, _Recipe] = {}
        for name, output in recording.outputs.items():
            if len(output.shape) != 3 or length not in output.shape[1:]:
                continue
            part = Part(output, Span(self.time, output.shape.index(length, 1), is_last=True))
            try:
                self._recipes |= self._recipes_for(part)
                self.outputs[name] = part
            except _LooksAhead as refusal:
                node = network.nodes[-1 if refusal.layer is None else refusal.layer]
                blame = f"layer {node.path} ({node.title}) may depend on later tokens"
                self.obstacle = self.obstacle or blame

    def trace(self, trace: Trace) -> None:
        recording, numbers = self._recording, count()
        tokens = Part(recording.tokens, Span(self.time, 1))
        type = TensorType((1, self.time.tokens), "int32")
        made = {tokens: trace.read(input_name(NEW_TOKENS), type)}

        def operand(part: Part) -> Tensor:
            return made.get(part) or trace.read(recording.names[part.tensor], part.tensor.type)

        for part in self._in_order():
            (make, _, cache_types), sources, trace.tracer.layer = self._recipes[part]
            caches = {cache_name(next(numbers)): type for type in cache_types}
            operands = [*map(operand, sources), *map(trace.read, caches, cache_types)]
            if isinstance(make, Primitive):
                results: Sequence[Tensor] = trace.tracer.apply(make, operands)
            else:
                results = make(*operands)
            made[part] = results[0]
            for name, cache in zip(caches, results[len(results) - len(caches) :], strict=True):
                trace.write(name, cache)
        for name, part in self.outputs.items():
            trace.write(output_name(next_scores_name(name)), made[part])

    def _in_order(self) -> list[Part]:
        """As the forward pass has them. Of one tensor, a smaller part may be cut from a larger."""
        times = {tensor: time for time, tensor in enumerate(self._recording.made)}
        return sorted(
            self._recipes,
            key=lambda part: (times.get(part.tensor, -1), part.span.is_last if part.span else -1),
        )

    def _recipes_for(self, wanted: Part) -> dict[Part, _Recipe]:
        recipes: dict[Part, _Recipe] = {}
        pending: list[tuple[Part, int | None]] = [(wanted, None)]
        while pending:
            part, reader = pending.pop()
            if part not in recipes and (recipe := self._recipe(part, reader)):
                recipes[part] = recipe
                pending += [(source, recipe.layer) for source in recipe.sources]
        return recipes

    def _recipe(self, part: Part, reader: int | None) -> _Recipe | None:
        """None for a part that the entry is given. `reader` is the layer that wants it."""
        tensor, span = part
        made = self._recording.made.get(tensor)
        if not span:
            if tensor in self._variable:
                raise _LooksAhead(reader)
            return made and _applying(Rewrite(made.primitive, []), made)
        if tensor is self._recording.tokens and span == Span(self.time, 1):
            return None
        layer = made.layer if made else reader
        own = made and self._rewrite(made, tensor, span)
        if made and own and not (own.caches and span.is_last):
            return _applying(own, made)
        if span.is_last:
            cut = Rewrite(lambda x: [span.last_of(x)], [])
            return _Recipe(cut, [Part(tensor, span.of_all_tokens)], layer)
        if not span.fits(tensor.shape[span.axis]):
            raise _LooksAhead(layer)
        cut = Rewrite(Slice(span.axis, span.start, span.size), [])
        return _Recipe(cut, [Part(tensor, None)], layer)

    def _rewrite(self, made: Made, result: Tensor, span: Span) -> Rewrite | None:
        if largest(result.shape[span.axis]) == 1 or self._mentions_length(span.cut(result.shape)):
            return None
        own = rewrite(made.primitive, span, result.shape, *(one.shape for one in made.operands))
        if not own or (isinstance(own.make, Primitive) and self._reads_length(own.make)):
            return None
        return own._replace(caches=[replace(one, dtype=result.type.dtype) for one in own.caches])

    @cached_property
    def _variable(self) -> set[Tensor]:
        """The tensors that depend on the tokens, or on how many there are."""
        variable = {self._recording.tokens}
        for tensor, made in self._recording.made.items():
            if not variable.isdisjoint(made.operands) or self._reads_length(made.primitive):
                variable.add(tensor)
        return variable

    def _reads_length(self, primitive: Primitive) -> bool:
        return self._mentions_length((*vars(primitive).values(),))

    def _mentions_length(self, constants: object) -> bool:
        names = (length.name for size in _sizes_in(constants) for length in lengths_in(size))
        return not self._lengths.isdisjoint(names)


def _applying(own: Rewrite, made: Made) -> _Recipe:
    make = for_one_sample(own.make) if isinstance(own.make, Primitive) else own.make
    spans = [*own.spans, *[None] * (len(made.operands) - len(own.spans))]
    own = Rewrite(make, spans, [*map(for_one_sample, own.caches)])
    return _Recipe(own, [*map(Part, made.operands, spans)], made.layer)


def _sizes_in(constants: object) -> Iterator[Varying]:
    if isinstance(constants, Varying):
        yield constants
    elif isinstance(constants, tuple):
        for one in constants:
            yield from _sizes_in(one)
