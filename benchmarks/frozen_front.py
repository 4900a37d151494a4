"""Fine-tunes ResNet-18's last stage, with the frozen front's results kept and without.

A run of one epoch keeps nothing, so that is the time without. This file also runs on a
version that keeps nothing.
"""

from __future__ import annotations

import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

import tvmnet
from benchmarks.command import print_table
from runtime.training import Run

_SPEC = Path(__file__).parent.parent / "specs" / "resnet18.tvmnet"
_CLASSES = 10


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.frozen_front", description=__doc__)
    parser.add_argument("--images", type=int, default=256, help="to train on")
    parser.add_argument("--valid", type=int, default=64, help="images to validate on")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--memory", help="a budget, such as 90MiB, which sends the results to disk")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock's")
    options = parser.parse_args()
    clock, random = time.process_time if options.cpu_time else time.time, np.random.default_rng(0)

    def images(count: int) -> tuple[Any, Any]:
        shape = count, 3, options.size, options.size
        return random.integers(256, size=shape, dtype=np.uint8), np.arange(count) % _CLASSES

    train, valid = images(options.images), images(options.valid) if options.valid else None

    def seconds(model: Any, epochs: int) -> list[float]:
        """Of each epoch, from its first batch to its record."""
        ends, work = [], Run.work

        def timed(*arguments: Any) -> Any:
            ends.append(clock())
            return work(*arguments)

        with patch.object(Run, "work", timed):
            model.fit(*train, epochs, valid, lr=1e-5, callbacks=[lambda _: ends.append(clock())])
        return list(np.diff(ends))

    with TemporaryDirectory(dir=".") as folder:
        settings = {"classes": _CLASSES, "size": options.size}
        out = Path(folder, "resnet18")
        artifact = tvmnet.build(_SPEC, out=out, overrides=settings, memory=options.memory)
        with tvmnet.load(artifact, options.threads) as model:
            first, *later = seconds(model, options.epochs)
            plain = min(seconds(model, 1)[0] for _ in later)
    times = {"with nothing kept": plain, "the first": first, "a later one": min(later)}
    print_table(
        [
            {"epoch": name, "s": f"{own:.2f}", "speed": f"{plain / own:.2f}x"}
            for name, own in times.items()
        ]
    )


if __name__ == "__main__":
    main()
