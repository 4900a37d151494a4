"""The two instructions of AVX512-BF16 spelled out, so that any CPU runs the paired products."""

from compiler.primitives.widening import halves
from compiler.targets import Target
from compiler.tir.vector import shuffle


def _pair_neighbours(low, high):
    """Rounds to the nearest, and a tie to the even."""
    bits = [half.widened(16).bits_as("int32").shared() for half in (low, high)]
    bits = [(one + (one >> 16).masked_bits(1) + 0x7FFF).shared() for one in bits]
    first, second = (shuffle(bits, range(start, 32, 2)) for start in (0, 1))
    return ((first >> 16).masked_bits(0xFFFF) ^ second.masked_bits(-0x10000)).bits_as("float32")


def _add_products(total, left, right):
    (a, b), (c, d) = (halves(side.bits_as("int32")) for side in (left, right))
    return total + b * d + a * c


def emulate(patch):
    """From here on, every build takes its products in bfloat16. Its target must have 16 lanes."""
    patch.setattr("compiler.tir.bfloat.pair_neighbours", _pair_neighbours)
    patch.setattr("compiler.tir.bfloat.add_products", _add_products)
    patch.setattr(Target, "bfloat16", True)
    patch.setattr(Target, "with_bfloat16", lambda target: target)
