"""How a weight gradient's work is cut up: tiles, chunks of inputs, and bands of pixels."""

from __future__ import annotations

from math import lcm, prod

from compiler.kernels.cpu.spread import spread_lines
from compiler.kernels.cpu.stage import skip_of, without_skip
from compiler.kernels.cpu.team import Team
from compiler.kernels.cpu.tile import Form
from compiler.kernels.cpu.winograd import Winograd
from compiler.kernels.geometry import Direction, Images, slides
from compiler.kernels.tiling import (
    FLOAT_BYTES,
    even_block,
    is_one_spanning_vector,
    row_tile,
    shares_cache_sets,
)
from compiler.primitives.contraction import Filter
from compiler.primitives.window import Walk
from compiler.sizes import most_elements
from compiler.tir.builder import Index, ravel, round_up
from compiler.tir.memory import cover

_MANY_PIXELS = 4096
_CANDIDATES = 6  # the largest chunks, whose costs are compared
# In multiplications, for one vector. Measured on Zen 3.
_STAGING_COST = 12  # to bring it from L3
_RESUMING_COST = 4  # to load a sum from L2 and store it again, for each band
_MOST_TOGETHER = 7  # pixels, in an unrolled step: the usual widths are multiples of 7 or of 4


class WeightGradientPlan:
    def __init__(self, team: Team) -> None:
        self.target = target = team.target
        self.filter: Filter = team.primitive.filter
        filter = self.filter
        self.x, self.y = (Images.of(value, filter) for value in team.anchor.operands)
        self.down, self.along = slides(filter)
        self.panels_share_x = filter.groups == 1 and not filter.spanned
        fills_pairs = min(filter.inputs, filter.outputs) > target.lanes // 2
        self.is_ragged = self.x.is_ragged or self.y.is_ragged
        is_paired = target.bfloat16 and fills_pairs and not (self.is_ragged or filter.spanned)
        self.form = Form.CHANNELS if filter.spanned else Form.PAIRS if is_paired else Form.COLUMNS
        self.input_stride = filter.panel if filter.spanned else 1  # in x, as it is staged
        channels = Direction.of(filter, transposed=False)
        self.winograd = None if is_paired else Winograd.choose(target, filter, channels, self.y)
        self.lines_of_sums = self.winograd.products if self.winograd else self.down.taps

        self.room_for_sums = target.l2 // (4 if target.is_microcontroller else 2)  # in bytes
        sums = prod(filter.shape) // self.down.taps * self.lines_of_sums
        activations = self.x.value.type.elements + self.y.value.type.elements
        pixels = most_elements(self.y.value.shape[:-1])
        is_small = sums * 2 < activations and sums * FLOAT_BYTES <= target.l2 // 3
        # Then each of 16 threads has pixels enough to repay its copy.
        is_deep = pixels >= _MANY_PIXELS and sums * FLOAT_BYTES <= target.l2
        self.splits_pixels = is_small or (is_deep and not target.is_microcontroller)
        self.has_near_sums = is_small
        is_whole = is_small or bool(filter.spanned)
        self._cut(filter.inputs if is_whole else min(self._chunks(), key=self._cost))

    def _chunks(self) -> list[int]:
        """A chunk is the inputs whose sums are at hand together. One panel's must stay in L2."""
        inputs, target = self.filter.inputs, self.target
        most = self.room_for_sums // 4 // (self.filter.taps * self.filter.panel * FLOAT_BYTES)
        multiple = lcm(target.lanes, 4)
        halves = (
            -(-inputs // (count << shift))
            for shift in range(inputs.bit_length())
            for count in (1, 3)
        )
        sizes = sorted({min(round_up(size, multiple), inputs) for size in halves}, reverse=True)
        return [size for size in sizes if size <= most][:_CANDIDATES] or sizes[-1:]

    def _cut(self, chunk: int) -> None:
        self.chunk, self.chunks = chunk, -(-self.filter.inputs // chunk)
        panels = self.filter.shape[0]
        self._choose_tile()
        self._choose_band()
        # As many panels as have room for their sums. With one band, each is finished at once.
        held = even_block(panels, self.room_for_sums // (self.panel_sums * FLOAT_BYTES))
        self.held = panels if self.is_one_band or self.splits_pixels else held
        # Threads share the inputs in units that fill tiles and vectors.
        unit = lcm(self.tile[2], min(self.target.lanes, 8))
        is_whole = self.is_one_run or self.filter.spanned
        self.unit = chunk if is_whole or self.target.is_microcontroller else min(unit, chunk)

    def _cost(self, chunk: int) -> float:
        """Of one multiplication that counts, with its part of all else."""
        self._cut(chunk)
        for_panel, for_input = self.staging_costs
        depth = self.images * self.steps * most_elements(self.y.width)
        are_distant = self.held * self.panel_sums * FLOAT_BYTES > self.target.l2 // 2
        resuming = 0 if self.is_one_band else _RESUMING_COST * (1 + 2 * are_distant) / depth
        padding = prod(self.padded) / prod(self.extents)
        return (
            padding
            + for_panel * self.chunks / self.filter.inputs
            + for_input / self.held
            + resuming
        )

    @property
    def staging_costs(self) -> tuple[float, float]:
        """Of a panel of y and an input of x, in the products of one with the other."""
        taps = self.along.taps * (1 if self.winograd else self.down.taps)
        sources = 1 if self.winograd else prod(without_skip(w).stride for w in self.walks)
        return _STAGING_COST / taps, _STAGING_COST * sources / (taps * self.filter.panel)

    @property
    def walks(self) -> tuple[Walk, Walk]:
        return self.down.walk(transposed=False), self.along.walk(transposed=False)

    def _choose_tile(self) -> None:
        """A tile's rows are weights: taps down, taps along, and inputs."""
        # The inputs of adjacent taps often lie end to end, which gives tiles more ways to fit.
        self.is_one_run = (
            self.panels_share_x
            and self.along.taps > 1
            and self.chunk == self.filter.inputs
            and self.along.dilation == 1
            and not shares_cache_sets(self.chunk)
        )
        taps, chunk = self.along.taps, self.chunk
        self.extents = (
            self.lines_of_sums,
            *((1, taps * chunk) if self.is_one_run else (taps, chunk)),
        )
        limits = (1, *self.extents[1:]) if self.winograd else self.extents
        self.columns = cover(self.filter.panel, self.target.lanes)
        self.tile = row_tile(self.target, len(self.columns), self.extents, limits)
        self.padded = [round_up(*pair) for pair in zip(self.extents, self.tile, strict=True)]
        self.strides = [prod(self.padded[axis + 1 :]) * self.filter.panel for axis in range(3)]
        self.panel_sums = self.padded[0] * self.strides[0]

    def _choose_band(self) -> None:
        target, filter, (down, along) = self.target, self.filter, self.walks
        self.x_channels = self.chunk * self.input_stride
        images = -(-most_elements(self.y.count) // self.images_in_one)
        steps = -(-most_elements(self.y.height) // self.lines_in_step)
        x_lines, y_lines = (
            (self.lines_of_sums,) * 2 if self.winograd else (without_skip(down).stride, 1)
        )
        x_pixels = -(-most_elements(self.x.width) // skip_of(along))
        x_step = x_lines * x_pixels * self.x_channels * FLOAT_BYTES
        y_line = most_elements(self.y.width) * filter.panel * FLOAT_BYTES
        # Sums that are not in L1 want long bands; otherwise it is the band that should be there.
        wanted = (target.l1 // 2 if self.has_near_sums else target.l2 // 16) // y_line
        overlap = 0 if self.winograd else (self.down.taps - 1) * self.down.dilation
        most = max(min(max(wanted, 4 * overlap), target.l2 // 3 // (x_step + y_lines * y_line)), 1)
        if filter.is_spread:
            most = min(most, spread_lines(target, x_step, overlap // down.stride))
        self.steps = even_block(steps, most)
        self.images = 1 if self.is_ragged else even_block(images, min(most, wanted) // steps)
        self.is_one_band = self.steps == steps and self.images == images

    @property
    def pixels_together(self) -> int:
        """In one step of a tile. Neighbours then share what their taps load."""
        is_fixed = all(isinstance(size, int) for size in self.y.width)
        if not (is_fixed and is_one_spanning_vector(self.target, self.filter)):
            return 1
        width = most_elements(self.y.width)
        return max(n for n in range(1, _MOST_TOGETHER + 1) if width % n == 0)

    @property
    def images_in_one(self) -> int:
        """How many count as one, in bands."""
        return 2 if self.form is Form.PAIRS and self.y.count else 1

    @property
    def lines_in_step(self) -> int:
        if self.form is Form.PAIRS:
            return 2 // self.images_in_one
        return self.winograd.outputs if self.winograd else 1

    def place(self, down: Index, along: Index, input: Index) -> Index:
        """Of one weight's row within a panel's sums."""
        row = [0, along * self.chunk + input] if self.is_one_run else [along, input]
        return ravel([down, *row], self.padded) * self.filter.panel
