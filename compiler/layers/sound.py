"""The log-mel spectrogram of a sound, by librosa's conventions."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import cos, exp, floor, log, tau
from typing import Annotated, NamedTuple

from compiler.layers.arguments import Count, NonNegative, Positive, Refusal, whole
from compiler.layers.base import Layer
from compiler.layers.site import Arranged, Site
from compiler.primitives import spectrum
from compiler.primitives.elementwise import Formula
from compiler.primitives.window import Slide
from compiler.scalar import functions
from compiler.scalar.expression import Scalar, where
from compiler.sizes import Shape

LONGEST_FRAME = 4096  # a GPU's shared memory holds two, for the gradient
# Slaney's scale is linear up to a knee, and from there has 27 mels to each factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _GROWTH = 1000, 15, log(6.4) / 27


class Filters(NamedTuple):
    """As in `spectrum.Tables`."""

    runs: list[int]
    slopes: list[tuple[float, float]]


@dataclass(frozen=True)
class LogMel(Layer):
    name = "log_mel"
    rate: Count
    mels: Annotated[int, whole(1, LONGEST_FRAME // 2)] = 40
    window: Annotated[int, whole(2, LONGEST_FRAME)] = 0  # 25 ms, unless given
    hop: Count = 0  # 10 ms, unless given
    fft: Annotated[int, whole(2, LONGEST_FRAME)] = 0  # the least power of 2 that holds the window
    low: NonNegative = 0.0
    high: Positive = 0.0  # half the rate, unless given
    floor: Positive = 1e-10

    def __post_init__(self) -> None:
        window = self.window or min(max(self.rate // 40, 2), self.fft or LONGEST_FRAME)
        vars(self).update(
            window=window,
            hop=self.hop or max(self.rate // 100, 1),
            fft=self.fft or 1 << (window - 1).bit_length(),
            high=self.high or self.rate / 2,
        )
        if self.fft < window:
            raise Refusal(f"`fft` is {self.fft}, less than the window of {window}", argument="fft")
        if spectrum.radices(self.fft) is None:
            raise Refusal(
                f"`fft` must be even, with no prime factor above 7, and {self.fft} is not",
                argument="fft",
                help=f"give window={window} in its place, and zeros fill each frame up",
            )
        if self.high > self.rate / 2:
            message = f"`high` is {self.high:g} Hz, more than half the rate of {self.rate}"
            raise Refusal(message, argument="high")
        if self.low >= self.high:
            raise Refusal(f"`low` must be below `high`, which is {self.high:g} Hz", argument="low")

    @property
    def slide(self) -> Slide:
        """Frame t is centred on sample t * hop."""
        before = self.fft // 2 - (self.fft - self.window) // 2
        return Slide(self.window, self.hop, before, self.window - before)

    @property
    def taper(self) -> list[float]:
        """Hann's window, in its periodic form."""
        return [0.5 - 0.5 * cos(tau * tap / self.window) for tap in range(self.window)]

    @property
    def filters(self) -> Filters:
        return _filters(self.rate / self.fft, self.fft // 2 + 1, self.mels, self.low, self.high)

    def infer(self, *sources: Shape) -> Shape:
        (source,) = sources
        self.require_axes(source, "..., T")
        self.filters  # noqa: B018  (which refuses one that is empty)
        return (*source[:-1], self.mels, self.slide.outputs(source[-1]))

    def working_shapes(self, *sources: Shape) -> tuple[Shape, ...]:
        *leading, length = sources[0]
        return (*leading, length + self.window), (*leading, self.slide.outputs(length), self.window)

    def lower(self, site: Site, *sources: Arranged) -> Arranged:
        x, (runs, slopes) = sources[0].with_last(-1), self.filters
        tables = spectrum.Tables(
            self.taper,
            [*map(float, spectrum.places(self.fft))],
            spectrum.roots(self.fft),
            [*map(float, runs)],
            [weight for pair in slopes for weight in pair],
        )
        spectrogram = spectrum.Spectrogram(self.slide, self.fft, self.mels)
        power = spectrogram(x.tensor, *map(site.storage.constant, tables))
        *leading, time = x.order
        return Arranged(_floored_log(power, least=self.floor), (*leading, time + 1, time))


@Formula
def _floored_log(power: Scalar, *, least: float) -> Scalar:
    return functions.log(where(power < least, least, power))


@lru_cache(maxsize=16)
def _filters(spacing: float, bins: int, mels: int, low: float, high: float) -> Filters:
    """Triangles of area 1, over bins that lie `spacing` hertz apart."""
    first, last = _to_mels(low), _to_mels(high)
    inner = (_to_hertz(first + (last - first) * n / (mels + 1)) for n in range(1, mels + 1))
    corners = [low, *inner, high]
    runs = [0, *(min(floor(corner / spacing) + 1, bins) for corner in corners[1:-1]), bins]
    for left, right in zip(corners, corners[2:], strict=False):
        if (floor(left / spacing) + 1) * spacing >= right:
            raise Refusal(
                f"the mel from {left:.4g} to {right:.4g} Hz would be empty, since the frequencies "
                f"of a frame lie {spacing:.4g} Hz apart",
                help="use fewer `mels`, or a longer `window` or `fft`",
            )
    peaks = [0, *(2 / (right - left) for left, right in zip(corners, corners[2:], strict=False)), 0]
    slopes = []
    for run, (left, right) in enumerate(pairwise(corners)):
        for hertz in (spacing * bin for bin in range(runs[run], runs[run + 1])):
            risen = min(max((hertz - left) / (right - left), 0), 1)
            slopes.append((risen * peaks[run + 1], (1 - risen) * peaks[run]))
    return Filters(runs, slopes)


def _to_mels(hertz: float) -> float:
    ratio = hertz / _KNEE_HERTZ
    return ratio * _KNEE_MELS if ratio < 1 else _KNEE_MELS + log(ratio) / _GROWTH


def _to_hertz(mels: float) -> float:
    ratio = mels / _KNEE_MELS if mels < _KNEE_MELS else exp((mels - _KNEE_MELS) * _GROWTH)
    return ratio * _KNEE_HERTZ
