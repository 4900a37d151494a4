"""Where each sample begins, in the tensors whose samples differ in size."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.primitives.base import Primitive, TensorType
from compiler.sizes import Length, Shape


@dataclass(frozen=True)
class Starts(Primitive):
    """Takes each length's values [most samples], where 0 stands for the call's longest.

    Gives [products, `entries`]: for each product of sizes, its sum over the samples before each.
    The entries past the call's last sample all hold the total.
    """

    batch: Length
    lengths: tuple[Length, ...]
    products: tuple[Shape, ...]  # each length alone is among them

    @property
    def entries(self) -> int:
        """One more than a power of two, for a binary search with no bounds to check."""
        return (1 << (self.batch.limit - 1).bit_length()) + 1

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return (TensorType((len(self.products), self.entries), "int32"),)

    def attributes(self) -> dict[str, object]:
        return {"products": tuple(" * ".join(f"({s})" for s in one) for one in self.products)}
