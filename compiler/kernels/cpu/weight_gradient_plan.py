"""How a weight gradient's work is cut up: tiles, chunks of inputs, and bands of pixels."""

from __future__ import annotations

from math import prod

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
from compiler.sizes import most_elements
from compiler.tir.builder import Index, minimum, ravel, round_up
from compiler.tir.memory import cover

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

        sums = prod(filter.shape) // self.down.taps * self.lines_of_sums
        activations = self.x.value.type.elements + self.y.value.type.elements
        self.splits_pixels = sums * 2 < activations and sums * FLOAT_BYTES <= target.l2 // 3
        self._choose_chunk()
        self._choose_tile()
        self._choose_band()

    def _choose_chunk(self) -> None:
        """A chunk is the inputs whose sums are at hand together."""
        target, filter = self.target, self.filter
        most = target.l2 // 16 // (filter.taps * filter.panel * FLOAT_BYTES)
        # Threads share panels and chunks, so few panels call for more chunks, in an even number.
        wanted = max(
            -(-filter.inputs // max(most, 1)), min(8 // filter.shape[0], filter.inputs // 32)
        )
        size = -(-filter.inputs // (1 << max(wanted - 1, 0).bit_length()))
        size = round_up(size, target.lanes if size >= 4 * target.lanes else min(target.lanes, 4))
        is_whole = self.splits_pixels or filter.spanned
        self.chunk = filter.inputs if is_whole else min(size, filter.inputs)

    def _choose_tile(self) -> None:
        """A tile's rows are weights: taps down, taps along, and inputs."""
        # The inputs of adjacent taps often lie end to end, which gives tiles more ways to fit.
        self.is_one_run = (
            self.panels_share_x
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
        target, filter = self.target, self.filter
        self.x_channels = self.chunk * self.input_stride
        images = -(-most_elements(self.y.count) // self.images_in_one)
        steps = -(-most_elements(self.y.height) // self.lines_in_step)
        x_lines, y_lines = (self.lines_of_sums,) * 2 if self.winograd else (self.down.stride, 1)
        x_step = x_lines * most_elements(self.x.width) * self.x_channels * FLOAT_BYTES
        y_line = most_elements(self.y.width) * filter.panel * FLOAT_BYTES
        # Sums that are not in L1 want long bands; otherwise it is the band that should be there.
        wanted = (target.l1 // 2 if self.splits_pixels else target.l2 // 16) // y_line
        overlap = 0 if self.winograd else (self.down.taps - 1) * self.down.dilation
        most = max(min(max(wanted, 4 * overlap), target.l2 // 3 // (x_step + y_lines * y_line)), 1)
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

    def inputs_in(self, chunk: Index) -> Index:
        inputs = self.filter.inputs
        return (
            minimum(self.chunk, inputs - chunk * self.chunk) if inputs % self.chunk else self.chunk
        )

    def place(self, down: Index, along: Index, input: Index) -> Index:
        """Of one weight's row within a panel's sums."""
        row = [0, along * self.chunk + input] if self.is_one_run else [along, input]
        return ravel([down, *row], self.padded) * self.filter.panel
