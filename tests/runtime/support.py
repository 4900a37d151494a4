"""The small models and data that the runtime's tests share."""

import itertools
import signal

import numpy as np

from runtime.artifact import read_learned
from runtime.artifact.streams import Streamed
from runtime.engine import Engine

SPECS = {
    # Statistics, dropout, moments and a schedule: every kind of state that a save must carry.
    "classifier": """
        model classifier {
          input x: f32[6]
          dense(16); batch_norm; relu; dropout(0.2); dense(3)
        }
        train {
          batch = 8; loss = cross_entropy; epochs = 2
          optimizer = adam(lr=0.02); schedule = cosine(steps=5000, warmup=5)
        }
    """,
    "linear": """
        model linear { input x: f32[4]; dense(2) }
        train { batch = 8; loss = mse; optimizer = sgd(lr=0.05) }
    """,
    "accumulating": """
        model accumulating { input x: f32[4]; dense(2) }
        train { batch = 8; loss = mse; optimizer = sgd(lr=0.05); accumulate = 3 }
    """,
    "annealing": """
        model annealing { input x: f32[4]; dense(2) }
        train { batch = 8; loss = mse; optimizer = adam(lr=0.05); schedule = cosine(steps=5) }
    """,
    # More than one block in each tensor, and enough frozen parameters for a file of their own.
    "large": """
        model large { input x: f32[2100]; body: dense(2100); relu; head: dense(300) }
        train { batch = 4; loss = mse; optimizer = adam; update = ["head.*"] }
    """,
    "characters": """
        model characters { input tokens: i32[..6]; embedding(8, 8); dense(8) }
        train { batch = 4; loss = cross_entropy; optimizer = adam(lr=0.05) }
    """,
    "heads": """
        model heads {
          input x: f32[6]; target label: i32[]; target flag: f32[1]; target width: f32[2]
          body: dense(5); hidden: tanh
          kind: dense(3); mark: dense(1) <- hidden; size: dense(2) <- hidden
          output kind, mark, size
        }
        train {
          batch = 8; optimizer = sgd(lr=0.1)
          loss = (cross_entropy(kind, label, weight=[1, 3, 0.5]) + bce(mark, flag)
            + 0.3 * mse(size, width))
        }
    """,
    "coder": """
        model coder { input x: f32[6]; code: dense(2); back: dense(6); output back, code }
        train { batch = 8; loss = bce(back, x) + 0.1 * mean(code ** 2); optimizer = sgd(lr=0.5) }
    """,
    "balanced": """
        model balanced { input x: f32[6]; target label: i32[]; scores: dense(3) }
        train {
          batch = 8; accumulate = 2; optimizer = sgd(lr=0.1)
          loss = cross_entropy(scores, label, weight="balanced")
        }
    """,
    "soft": """
        model soft { input x: f32[6]; target chances: f32[3]; scores: dense(3) }
        train {
          batch = 8; optimizer = adam
          loss = cross_entropy(scores, chances, weight=[1, 3, 0.5])
        }
    """,
    "spanning": """
        model spanning { input x: f32[4]; dense(2) }
        train {
          batch = 8; accumulate = 2; loss = mse
          optimizer = sgd(lr=0.05); schedule = linear(warmup=0.25)
        }
    """,
    "averaging": """
        model averaging { input x: f32[4]; dense(2) }
        train { batch = 8; loss = mse; optimizer = sgd(lr=0.05, momentum=0.5); ema = 0.75 }
    """,
    "pair": "model pair { input left: f32[3]; input right: f32[3]; mul <- left, right }",
}
SPECS["large with averages"] = SPECS["large"].replace('update = ["head.*"]', "ema = 0.9")


def clusters(count, seed=0):
    """Samples for "classifier": three classes that overlap a little."""
    random = np.random.default_rng(seed)
    y = random.integers(3, size=count)
    return (random.normal(size=(count, 6)) + 3 * np.eye(6)[y]).astype(np.float32), y


def three_targets(count, seed=0):
    """Samples for "heads", of which every fifth has no label."""
    x, label = clusters(count, seed)
    label[4::5] = -100
    return x, {"label": label, "flag": (x[:, :1] > 1).astype(np.float32), "width": x[:, 1:3] / 2}


def line(count, seed=0):
    """Samples for "linear" and "accumulating"."""
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return x, x[:, :2] - 2 * x[:, 2:]


def overfitting():
    """Data whose validation loss falls as the weights pass its answer, and then rises."""
    x, y = line(16)
    return {"x": x, "y": y, "valid": (x, y / 2)}


def signal_at_call(monkeypatch, method, number):
    original, calls = getattr(Engine, method), itertools.count(1)

    def signalling(*arguments):
        if next(calls) == number:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(Engine, method, signalling)
    one_batch_a_call(monkeypatch)


def one_batch_a_call(monkeypatch):
    monkeypatch.setattr("runtime.pace._LEAST_CALLS", float("inf"))


def linear_gradients(params, x, y):
    """Of the mean squared error of one dense layer."""
    slope = 2 * (x @ params["0.weight"].T + params["0.bias"] - y) / y.size
    return {"0.weight": slope.T @ x, "0.bias": slope.sum(axis=0)}


def write_npz(path, samples):
    x, y = samples
    np.savez(path, x=x, **(y if isinstance(y, dict) else {"y": y}))
    return str(path)


def loss_and_accuracies(scores):
    return {name: one for name, one in scores.items() if name.startswith(("loss", "accuracy"))}


def bits(tensors):
    """Tensors in a form that `==` compares exactly."""
    return {name: (array.shape, array.tobytes()) for name, array in tensors.items()}


def saved_state(directory):
    """All that an artifact has learned, but for how long it took."""
    learned = read_learned(directory)
    tensors = Streamed(learned.streams)
    history = [{**record, "seconds": None} for record in learned.history]
    return bits(tensors), learned.counters, history, learned.run
