"""Images that stay bytes, and sounds that stay int16."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from compiler.primitives.base import Gather, TensorType
from compiler.primitives.elementwise import Formula
from compiler.scalar.expression import Scalar
from runtime.data.pixels import LOUDEST

if TYPE_CHECKING:
    from compiler.tir.cursor import Cursor, Readable
    from compiler.tir.vector import Vec


@dataclass(frozen=True)
class ReadPixels(Gather):
    """Bytes [batch, C, H, W] or [batch, H, W, C] to floats [batch, H, W, C].

    Its second operand [2, C] is each channel's factor and offset. Every reader computes it again.
    """

    has_planes: bool

    fused_operands: ClassVar[int] = 0

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        batch, first, *others = shape = operands[0].shape
        return (TensorType((batch, *others, first) if self.has_planes else shape),)

    def element(self, at: Cursor, *operands: Readable) -> tuple[Vec, ...]:
        pixels, scale = operands
        if self.has_planes:
            _, channels, height, width = pixels.extents
            sample, place = at.divide(at.row, height * width)
            level = at.lane_by_lane(
                lambda channel: pixels.flat((sample * channels + channel) * height * width + place)
            )
        else:
            level = pixels.row(at.row, at.lanes)
        return (level.astype("float32") * scale.row(0, at.lanes) + scale.row(1, at.lanes),)


@Formula
def widen_samples(samples: Scalar) -> Scalar:
    return samples.astype("float32") * (1 / LOUDEST)
