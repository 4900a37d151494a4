"""Which loops each heavy primitive needs, and so what a back end must be able to write."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from compiler.kernels.frame import Draft
from compiler.primitives.attention import Attend, AttendBack
from compiler.primitives.contraction import Convolve, ConvolveTransposed, WeightGradient
from compiler.primitives.matmul import BatchedProduct
from compiler.primitives.recurrence import Recur, RecurBack
from compiler.primitives.reduction import AxisSum
from compiler.primitives.spectrum import Spectrogram, SpectrogramBack
from compiler.primitives.starts import Starts

OwnDraft = TypeVar("OwnDraft", bound=Draft)


@dataclass(frozen=True)
class Generators(Generic[OwnDraft]):
    convolve: Callable[[OwnDraft], None]
    weight_gradient: Callable[[OwnDraft], None]
    batched_product: Callable[[OwnDraft], None]
    attend: Callable[[OwnDraft], None]
    attend_back: Callable[[OwnDraft], None]
    recur: Callable[[OwnDraft], None]
    spectrogram: Callable[[OwnDraft], None]
    sum_axes: Callable[[OwnDraft], None]
    starts: Callable[[OwnDraft], None]
    sweep: Callable[[OwnDraft], None]  # for any gather, and for a kernel with no heavy primitive
    own: Mapping[type, Callable[[OwnDraft], None]]  # for those that only this back end singles out

    def write(self, draft: OwnDraft) -> None:
        by_primitive: dict[type, Callable[[OwnDraft], None]] = {
            **self.own,
            Convolve: self.convolve,
            ConvolveTransposed: self.convolve,
            WeightGradient: self.weight_gradient,
            BatchedProduct: self.batched_product,
            Attend: self.attend,
            AttendBack: self.attend_back,
            Recur: self.recur,
            RecurBack: self.recur,
            Spectrogram: self.spectrogram,
            SpectrogramBack: self.spectrogram,
            AxisSum: self.sum_axes,
            Starts: self.starts,
        }
        by_primitive.get(type(draft.kernel.anchor and draft.primitive), self.sweep)(draft)
