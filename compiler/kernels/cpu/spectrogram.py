"""Spectrograms. A thread takes as many frames at a time as a vector has lanes."""

from compiler.kernels.cpu.team import Team
from compiler.kernels.fourier import Crew
from compiler.kernels.spectrogram import Frames
from compiler.tir.builder import blocks, let, loop, minimum


def spectrogram(team: Team) -> None:
    with team.subroutine() as worker:
        crew = Crew(worker.lanes, loop, worker.scratch)
        for first, count in blocks(
            *worker.share(worker.count(team.kernel.domain[:-1])), crew.width
        ):
            rows = [let(first + minimum(lane, count - 1), "row") for lane in range(crew.width)]
            Frames(team, worker, crew, rows).compute()
