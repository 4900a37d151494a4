"""Attention, with its projections or without, and rotary positions."""

from abc import abstractmethod
from ctypes import c_float
from dataclasses import dataclass, replace
from math import sqrt, tau
from typing import Annotated

from compiler.layers.arguments import (
    Count,
    Flag,
    Fraction,
    Natural,
    Positive,
    Refusal,
    list_of,
    positive,
    real,
    show,
)
from compiler.layers.base import Layer, Mismatch
from compiler.layers.dense import project
from compiler.layers.parameters import Constant, Parameter, Uniform
from compiler.layers.site import Arranged, Site
from compiler.primitives import attention
from compiler.sizes import Shape, largest


@dataclass(frozen=True)
class Headed(Layer):
    heads: Count

    def head_size(self, source: Shape) -> int:
        self.require_axes(source, "T, C")
        width = self.fixed(source, 1)
        self.require_divisor("heads", width, f"channels of {show(source)}")
        return width // self.heads


class Attending(Headed):
    @abstractmethod
    def primitive(self, *sources: Shape) -> attention.Attend:
        """As it is in evaluation."""

    def scores(self, *sources: Shape) -> Shape:
        return self.heads, sources[0][0], sources[-1][0]


@dataclass(frozen=True)
class Attention(Attending):
    name = "attention"
    causal: Flag = False

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.head_size(source)
        return source

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        steps, width = sources[0]
        return ((steps, 3 * width),)

    def parameters(self, *sources: Shape) -> dict[str, Parameter]:
        width = self.fixed(sources[0], 1)
        xavier = Uniform(sqrt(6 / (width + 3 * width)))
        return {
            "in_proj_weight": Parameter((3 * width, width), xavier),
            "in_proj_bias": Parameter((3 * width,), Constant(0.0)),
            "out_proj.weight": Parameter((width, width), Uniform(width**-0.5)),
            "out_proj.bias": Parameter((width,), Constant(0.0)),
        }

    def primitive(self, *sources: Shape) -> attention.Attend:
        heads, size = self.heads, self.head_size(sources[0])
        return attention.Attend(heads, heads, size, size**-0.5, self.causal, is_packed=True)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        packed = project(site, sources[0].row_major().tensor, "in_proj_weight", "in_proj_bias")
        mixed = self.primitive(sources[0].shape)(packed)
        return Arranged.plain(project(site, mixed, "out_proj.weight", "out_proj.bias"))


@dataclass(frozen=True)
class Attend(Attending):
    name = "attend"
    arity = 3
    kv_heads: Count = 0  # `heads`, unless given
    causal: Flag = False
    window: Natural = 0
    scale: Positive = 0.0  # one over the root of a head's size, unless given
    dropout: Fraction = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        self.require_divisor("kv_heads", self.heads, "heads")
        if self.window and not self.causal:
            message = "`window` counts back from a query, so it needs `causal=true`"
            raise Refusal(message, argument="window")

    @property
    def is_random(self) -> bool:
        return self.dropout > 0

    def infer(self, *sources: Shape) -> Shape:
        queries, keys, values = sources
        size, kv_heads = self.head_size(queries), self.kv_heads
        for kind, source in ("keys", keys), ("values", values):
            self.require_axes(source, "S, C")
            if self.fixed(source, 1) != kv_heads * size:
                raise Refusal(
                    f"`attend` cannot pair queries {show(queries)} with {kind} {show(source)}",
                    help=f"a head has {size} channels and `kv_heads` is {kv_heads}, "
                    f"so keys and values need {kv_heads * size}",
                )
        if keys[0] != values[0]:
            message = f"`attend` cannot pair keys {show(keys)} with values {show(values)}"
            raise Mismatch(message, (keys[0], values[0]), "there must be one value for each key")
        if self.window:
            self._require_key_in_window(queries, keys)
        return queries

    def _require_key_in_window(self, queries: Shape, keys: Shape) -> None:
        surplus = queries[0] + keys[0] * -1
        if not isinstance(surplus, int):
            surplus = largest(queries[0]) - (keys[0] if isinstance(keys[0], int) else 1)
        if surplus >= self.window:
            raise Mismatch(
                f"`window={self.window}` may leave the last of the queries {show(queries)} "
                f"with none of the keys {show(keys)}",
                (queries[0], keys[0]),
                f"query t sees keys t - {self.window - 1} to t, counting both from their start",
            )

    def primitive(self, *sources: Shape) -> attention.Attend:
        size = self.head_size(sources[0])
        window = self.window if self.window < largest(sources[0][0]) else 0
        scale = self.scale or size**-0.5
        return attention.Attend(self.heads, self.kv_heads, size, scale, self.causal, window)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        attend = self.primitive(*(source.shape for source in sources))
        operands = [source.row_major().tensor for source in sources]
        if site.is_training and self.dropout:
            attend = replace(attend, dropout=self.dropout)
            operands += site.random_keys
        return Arranged.plain(attend(*operands))


@dataclass(frozen=True)
class Rotary(Headed):
    name = "rotary"
    base: Annotated[float, real("at least 1", lambda number: number >= 1)] = 10000.0
    factor: Positive = 1.0
    wavelengths: Annotated[tuple[float, ...], list_of(positive)] = ()

    def __post_init__(self) -> None:
        bounds = self.wavelengths
        if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise Refusal(
                f"`wavelengths` must be a shorter and a longer one, not {show(bounds)}",
                argument="wavelengths",
                help="waves up to the first keep their length; from the second, `factor` has its "
                "whole effect",
            )

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        if (size := self.head_size(source)) % 2:
            message = f"`rotary` turns pairs of channels, but a head of {show(source)} has {size}"
            raise Refusal(message, argument="heads")
        return source

    def frequencies(self, source: Shape) -> list[float]:
        """Rounded at each step as in Transformers, since a position multiplies any error."""
        size, base = self.head_size(source), c_float(self.base).value
        periods = (base ** c_float(pair / size).value for pair in range(0, size, 2))
        plain = (c_float(1 / c_float(period).value).value for period in periods)
        return [c_float(self._slowed(frequency)).value for frequency in plain]

    def _slowed(self, frequency: float) -> float:
        kept = 0.0
        if self.wavelengths:
            fast, slow = (tau / wavelength for wavelength in self.wavelengths)
            kept = min(max((frequency - slow) / (fast - slow), 0), 1)
        return kept * frequency + (1 - kept) * frequency / self.factor

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        (x,) = sources
        frequencies = site.storage.constant(self.frequencies(x.shape))
        return Arranged.plain(attention.rotate(x.row_major().tensor, frequencies))
