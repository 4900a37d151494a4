from types import SimpleNamespace

import numpy as np
import pytest

from runtime import data
from runtime.executors.base import TARGET


def _signature(
    shape,
    classes=3,
    *,
    tokens=None,
    target=(),
    loss="cross_entropy",
    lengths=None,
    layers=("normalize", "dense", "normalize"),
    activation=None,
):
    """A signature by way of meta.json. `shape` is a lone input's, or a dict of them by name."""
    shapes = shape if isinstance(shape, dict) else {"image": shape}
    takes_classes = loss in ("cross_entropy", "nll")
    training = {
        "loss": {"name": loss, **({"ignore_index": -100, "axis": -1} if takes_classes else {})},
        "target": {
            "dtype": "int32" if takes_classes else "float32",
            "shape": list(target),
            "classes": classes if takes_classes else None,
        },
    }
    dtype = "int32" if tokens else "float32"
    meta = {
        "batch": 4,
        "layers": [{"layer": name} for name in layers],
        "lengths": {name: {"min": a, "max": b} for name, (a, b) in (lengths or {}).items()},
        "inputs": [
            {"name": name, "dtype": dtype, "shape": list(one), "index_limit": tokens}
            for name, one in shapes.items()
        ],
        "outputs": [
            {
                "shape": [*target, classes] if takes_classes else list(target),
                "activation": activation,
            }
        ],
        "training": training if loss else None,
    }
    return data.Signature.from_meta(meta)


def _joined(batches):
    """Batches as whole arrays: `x` is the first input, and `y` the target."""
    feeds = [batch.feeds for batch in batches]
    arrays = {name: np.concatenate([one[name] for one in feeds]) for name in feeds[0]}
    return SimpleNamespace(x=next(iter(arrays.values())), y=arrays.get(TARGET), feeds=arrays)


@pytest.fixture
def signature():
    return _signature


@pytest.fixture
def joined():
    return _joined


@pytest.fixture
def whole():
    return lambda dataset: _joined(dataset.batches(4))


@pytest.fixture
def train():
    def open_training(path, signature, description=None, valid=None, **options):
        description = description or data.Reading()
        return data.open_training(path, signature, description, data.Options(**options), valid)

    return open_training
