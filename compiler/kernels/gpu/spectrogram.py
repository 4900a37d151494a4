"""Spectrograms. A block takes one frame, which it keeps in shared memory."""

from collections.abc import Iterator

from compiler.kernels.fourier import Crew
from compiler.kernels.gpu.block import THREADS, WARP, Grids, power_of_two
from compiler.kernels.spectrogram import Frames
from compiler.sizes import most_elements
from compiler.tir.builder import Index, when


def spectrogram(grids: Grids) -> None:
    frames = grids.kernel.domain[:-1]
    threads = max(power_of_two(grids.primitive.size // 8, THREADS), WARP)  # one for each butterfly
    with grids.subroutine([most_elements(frames)], threads) as block:

        def each(count: Index) -> Iterator[Index]:
            yield from block.strided(count, threads)
            block.barrier()

        for _ in when(block.index < block.count(frames)):
            Frames(grids, block, Crew(1, each, block.shared), [block.index]).compute()
