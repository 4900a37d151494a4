"""A spec that grows a statement at a time.

The elaborator says whether a proposal fits, and what shape it gives, so the generator holds no
shape rules of its own.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache
from itertools import count
from math import prod
from random import Random

from benchmarks.workload import sized
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.network import Network
from compiler.sizes import Shape, most_elements
from tests.parity.harness import spec

CHANNELS = 1, 2, 3, 4, 6, 7, 8, 12, 16, 17, 24, 32, 33, 48, 70
ACTIVATIONS = "relu", "relu", "relu6", "leaky_relu(0.2)", "gelu", "silu", "tanh", "sigmoid"
MOST_ELEMENTS = 5000  # of one value, per sample
MOST_PARAMETERS = 150_000

_read = lru_cache(maxsize=16)(read_network)


class Draft:
    def __init__(self, random: Random) -> None:
        self.random, self.pick = random, random.choice
        self.inputs, self.statements = self._start()
        self.blocks: list[str] = []
        self.random_labels: list[str] = []  # these must be outputs, for the harness to read
        self.labels: dict[str, Shape] = {
            fed.name: fed.shape for fed in self.network().inputs if fed.dtype == "float32"
        }
        self._numbers = count()

    @property
    def shape(self) -> Shape:
        """Of the current value."""
        return self.network().output.shape

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def flag(self, probability: float) -> str:
        return json.dumps(self.chance(probability))

    def divisor(self, number: int) -> int:
        return self.pick([d for d in range(1, number + 1) if number % d == 0])

    def text(self, more: list[str], *groups: str, **settings: object) -> str:
        body = "\n  ".join([*self.statements, *more] or ["normalize"])
        return "".join(self.blocks) + spec(self.inputs, body, *groups, **settings)

    def network(self, *more: str) -> Network:
        """The model so far, without a train section."""
        text = self.text([*more])
        return _read(text[: text.index("train {")])

    def extend(self, propose: Callable[[], list[str]]) -> bool:
        """Append the first of a few proposals that fits."""
        for _ in range(8):
            proposal = propose()
            try:
                network = self.network(*proposal)
            except SpecError:
                continue
            if _is_testable(network):
                self.statements += proposal
                return True
        return False

    def _start(self) -> tuple[str, list[str]]:
        def extent(most: int, varies: float) -> str:
            return ".." * self.chance(varies) + str(self.random.randint(1, most))

        channels = self.pick(CHANNELS)
        if self.chance(0.12):
            table = f"embedding({self.pick([2, 5, 40])}, {channels})"
            return f"x: i32[{extent(20, 0.6)}]", [table]
        side = min(20, int((MOST_ELEMENTS / channels) ** 0.5))
        image = f"{channels}, {extent(side, 0.1)}, {extent(side, 0.1)}"
        signal, sequence = f"{channels}, {extent(40, 0.4)}", f"{extent(20, 0.5)}, {channels}"
        shape = self.pick([image, image, image, signal, sequence, sequence, extent(90, 0)])
        return f"x: f32[{shape}]" + f"; z: f32[{shape}]" * self.chance(0.15), []


def _is_testable(network: Network) -> bool:
    """Small enough to be quick, and with no group of one value, which PyTorch refuses."""
    return (
        all(most_elements(node.shape) <= MOST_ELEMENTS for node in network.nodes)
        and sum(prod(it.shape) for it in network.parameters.values()) <= MOST_PARAMETERS
        and all(
            prod(sized(node.shape, network.least_lengths)) > node.layer.groups
            for node in network.nodes
            if node.layer.name == "group_norm"
        )
    )
