"""Random valid specs, each decided by its seed.

A spec grows a statement at a time. The elaborator says whether a proposal fits, and what shape it
gives, so the generator holds no shape rules of its own.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from math import prod
from random import Random

from benchmarks.workload import sized
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.network import Network
from compiler.sizes import Shape, largest, most_elements
from tests.parity.harness import spec

CHANNELS = 1, 2, 3, 4, 6, 7, 8, 12, 16, 17, 24, 32, 33, 48, 70
BATCHES = 1, 2, 3, 4, 5, 8, 13, 16, 17, 35
MOST_ELEMENTS = 5000  # of one value, per sample
MOST_PARAMETERS = 150_000
ACTIVATIONS = "relu", "relu", "relu6", "leaky_relu(0.2)", "gelu", "silu", "tanh", "sigmoid"
OPTIMIZERS = (
    "sgd(lr=0.01)",
    "sgd(lr=0.01, momentum=0.9, weight_decay=0.1)",
    "sgd(lr=0.01, momentum=0.7, nesterov=true)",
    "adam(lr=0.003)",
    "adam(lr=0.003, betas=[0.5, 0.9], weight_decay=0.1)",
    "adamw(lr=0.003, weight_decay=0.2)",
    "rmsprop(lr=0.001)",
    "adagrad(lr=0.003)",
)
SCHEDULES = "step(every=2, factor=0.5)", "cosine(steps=3, warmup=1, min_lr=1e-4)"


def random_spec(seed: int) -> str:
    return _Generator(Random(seed)).whole_spec()


class _Generator:
    def __init__(self, random: Random) -> None:
        self.random, self.pick = random, random.choice
        self.inputs, self.statements = self._start()
        self.labels = [] if "i32" in self.inputs else ["x"]  # what a branch may join with

    def whole_spec(self) -> str:
        if "; z" in self.inputs:
            self._extend(lambda: [f"other: {self._layer()} <- z", *self._rejoin("other")])
        for _ in range(self.random.randint(2, 6)):
            self._grow()
        if self._chance(0.5):
            self._extend(lambda: [self.pick(["flatten", "global_avg_pool", "mean(0)", "last"])])
        while not self._network().parameters:
            self._extend(lambda: [self._layer()])
        while True:
            text = self._text(self.statements, **self._settings())
            with suppress(SpecError):  # the loss may not suit the last layer
                read_network(text)
                return text

    def _chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def _start(self) -> tuple[str, list[str]]:
        def extent(most: int, varies: float) -> str:
            return ".." * self._chance(varies) + str(self.random.randint(1, most))

        channels = self.pick(CHANNELS)
        if self._chance(0.12):
            table = f"embedding({self.pick([2, 5, 40])}, {channels})"
            return f"x: i32[{extent(20, 0.6)}]", [table]
        side = min(20, int((MOST_ELEMENTS / channels) ** 0.5))
        image = f"{channels}, {extent(side, 0.1)}, {extent(side, 0.1)}"
        signal, sequence = f"{channels}, {extent(40, 0.4)}", f"{extent(20, 0.5)}, {channels}"
        shape = self.pick([image, image, image, signal, sequence, sequence, extent(90, 0)])
        return f"x: f32[{shape}]" + f"; z: f32[{shape}]" * self._chance(0.15), []

    def _text(self, statements: list[str], **settings: object) -> str:
        return spec(self.inputs, "\n  ".join(statements), **settings)

    def _network(self, *more: str) -> Network:
        """The model so far, without a train section."""
        text = self._text([*self.statements, *more] or ["normalize"])
        return read_network(text[: text.index("train {")])

    def _extend(self, propose: Callable[[], list[str]]) -> None:
        """Append the first of a few proposals that fits."""
        for _ in range(12):
            proposal = propose()
            try:
                network = self._network(*proposal)
            except SpecError:
                continue
            if _is_testable(network):
                self.statements += proposal
                return

    def _grow(self) -> None:
        start = len(self.statements)
        match self.pick(["run", "run", "run", "residual", "checkpoint", "branch", "branch"]):
            case "run":
                self._run()
                if len(self.statements) > start:
                    self.labels.append(f"v{len(self.labels)}")
                    labelled = self.random.randrange(start, len(self.statements))
                    self.statements[labelled] = f"{self.labels[-1]}: {self.statements[labelled]}"
            case "residual":
                self._run()
                body = "; ".join(self.statements[start:])
                del self.statements[start:]
                forms = f"residual {{ {body} }}", f"residual {{ {body} }} shortcut {{ {body} }}"
                self._extend(lambda: [self.pick([*forms, forms[0]])])
            case "checkpoint":
                for _ in range(self.random.randint(1, 2)):
                    self._grow()
                body = self.statements[start:]
                segments = f"(segments={min(len(body), 2)}, last={self._flag(0.5)})"
                if body:
                    head = self.pick(["checkpoint", f"checkpoint{segments}"])
                    self.statements[start:] = [f"{head} {{ {'; '.join(body)} }}"]
            case "branch" if self.labels:
                name = f"b{self.random.getrandbits(24):x}"
                self._extend(lambda: self._branch(name))

    def _run(self) -> None:
        """A few layers in a row, often in the order that the compiler fuses."""
        self._extend(lambda: [self._layer()])
        for probability, choices in (0.4, ["batch_norm"]), (0.6, ACTIVATIONS):
            if self._chance(probability):
                self._extend(lambda choices=choices: [self.pick(choices)])

    def _branch(self, name: str) -> list[str]:
        earlier = self.pick(self.labels)
        return [f"{name}: {self._layer()}", *self._rejoin(name, earlier)]

    def _rejoin(self, name: str, earlier: str = "x") -> list[str]:
        sources = [name, earlier, *[self.pick([name, earlier])] * self._chance(0.2)]
        self.random.shuffle(sources)
        join = self.pick(["add", "add", "mul", "concat", "concat(axis=-1)"])
        return [f"{join} <- {', '.join(sources)}"]

    def _flag(self, probability: float) -> str:
        return json.dumps(self._chance(probability))

    def _layer(self) -> str:
        shape = self._network().output.shape
        first, last = (largest(shape[0]), largest(shape[-1])) if shape else (1, 1)
        width = self.pick([last, self.pick(CHANNELS)])
        axes = self.random.sample(range(len(shape)), len(shape))
        specific = [f"dense({width}, bias={self._flag(0.8)})"]
        if len(shape) in (2, 3):
            specific += [self._convolution(shape) for _ in range(2 * len(shape) - 2)]
            specific.append(self._pool(len(shape) - 1))
        if len(shape) == 2:
            direction = f"layers={self.pick([1, 1, 2])}, bidirectional={self._flag(0.3)}"
            specific.append(f"{self.pick(['lstm', 'gru'])}({min(width, 33)}, {direction})")
            specific.append(f"attention({self._divisor(last)}, causal={self._flag(0.5)})")
        general = [
            *("batch_norm", "layer_norm", "rms_norm", f"group_norm({self._divisor(first)})"),
            *("softmax", "log_softmax", "hardswish", "normalize(0.3, 0.5)", "position_embedding"),
            *(f"transpose({axes})", f"transpose({axes})", f"upsample({self.pick([2, 3])})"),
            f"reshape([{self._divisor(first)}, -1{self.pick(['', f', {self._divisor(last)}'])}])",
            *([f"mean({axes[0]})"] if len(shape) > 1 else []),
        ]
        return self.pick(specific if self._chance(0.6) else general)

    def _divisor(self, number: int) -> int:
        return self.pick([d for d in range(1, number + 1) if number % d == 0])

    def _per_axis(self, rank: int, choices: list[int]) -> list[int]:
        if self._chance(0.7):
            return [self.pick(choices)] * rank
        return [self.pick(choices) for _ in range(rank)]

    def _convolution(self, shape: Shape) -> str:
        rank, channels = len(shape) - 1, largest(shape[0])
        name = "conv_transpose2d" if rank == 2 and self._chance(0.2) else f"conv{rank}d"
        groups = self.pick([1, 1, 1, channels, self._divisor(channels)])
        out = self.pick([channels, groups * max(self.pick(CHANNELS) // groups, 1)])
        kernel = self._per_axis(rank, [1, 1, 2, 3, 3, 3, 4, 5])
        halves = [size // 2 for size in kernel]
        padding = self.pick([halves, halves, '"same"', self._per_axis(rank, [0, 0, 1, 2, 3])])
        stride = self._per_axis(rank, [1, 1, 1, 2, 2, 3])
        dilation = self._per_axis(rank, [1, 1, 1, 1, 2, 3])
        return (
            f"{name}({out}, {kernel}, stride={stride}, padding={padding}, dilation={dilation}, "
            f"groups={groups}, bias={self._flag(0.6)})"
        )

    def _pool(self, rank: int) -> str:
        kernel = self._per_axis(rank, [2, 2, 3, 4])
        stride = self.pick([kernel, self._per_axis(rank, [1, 2, 3])])
        padding = [self.random.randint(0, size // 2) for size in kernel]
        return f"{self.pick(['max', 'max', 'avg'])}_pool{rank}d({kernel}, {stride}, {padding})"

    def _settings(self) -> dict[str, object]:
        network = self._network()
        shape = network.output.shape
        class_axes = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
        losses = ["mse", "l1", "huber(delta=0.7)", "bce"]
        if class_axes:
            axis = f"axis={self.pick(class_axes)}"
            losses += [f"cross_entropy({axis})"] * 2
            losses += [f"cross_entropy(label_smoothing=0.1, {axis})", f"nll({axis})"]
        has_batch_norm = any(node.layer.name == "batch_norm" for node in network.nodes)
        names = [name for name, it in network.parameters.items() if not it.is_statistic]
        optional = {
            "schedule": self.pick(SCHEDULES),
            "clip_norm": self.pick([0.05, 1, 100]),
            "accumulate": 2,
            "update": json.dumps(self.random.sample(names, self.random.randint(1, len(names)))),
        }
        return {
            "batch": self.pick(BATCHES[has_batch_norm:]),
            "loss": self.pick(losses),
            "optimizer": self.pick(OPTIMIZERS),
            **{name: value for name, value in optional.items() if self._chance(0.2)},
        }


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
