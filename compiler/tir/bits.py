"""Memory that is addressed by the bit."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.tir.builder import divide, let
from compiler.tir.memory import SCALAR, Lanes, Pointer
from compiler.tir.vector import Vec

_BITS_IN_WORD = 32


@dataclass(frozen=True, eq=False)
class BitPointer(Pointer):
    """Its buffer is of int32 words, and each bit passes as a uint8.

    A store rewrites its whole word, so this is only for code with one lane and one thread.
    """

    def load(self, lanes: Lanes = SCALAR) -> Vec:
        word, place, alone = self._locate(lanes)
        return (word.load(alone) >> place).masked_bits(1).astype("uint8").shared()

    def store(self, value: Vec | float, lanes: Lanes = SCALAR) -> None:
        assert isinstance(value, Vec)
        word, place, alone = self._locate(lanes)
        old = word.load(alone)
        change = ((old >> place) ^ value.astype("int32")).masked_bits(1)
        word.store(old ^ (change << place), alone)

    def _locate(self, lanes: Lanes) -> tuple[Pointer, Vec, Lanes]:
        assert lanes.width == 1
        word, place = divide(let(self.offset + lanes.start, "bit"), _BITS_IN_WORD)
        return (
            Pointer(self.buffer, self.dtype, word),
            Vec.index(place).shared(),
            Lanes(0, 1, lanes.mask),
        )
