from pathlib import Path

import numpy as np

from compiler.elaborate import read_network
from compiler.package.metadata import describe
from compiler.package.source import read_source
from runtime.data import Signature

VARYING = """model m {
  input x: f32[2, ..21]
  frozen: batch_norm; conv1d(4, 3, stride=2); norm: batch_norm
}
train { batch = 4; loss = cross_entropy(axis=0); optimizer = sgd(lr=0.1); update = ["norm.*"] }"""


def test_the_runtime_derives_a_varying_targets_size():
    meta = describe(read_network(VARYING))
    assert list(meta["lengths"].values()) == [{"min": 3, "max": 21, "per_sample": True}]
    signature = Signature.from_meta(meta)
    for length, positions in ((3, 1), (10, 4), (21, 10)):
        batch = signature.check(np.zeros((2, 2, length)), np.full((2, positions), 3))
        assert sorted(batch.sizes.values()) == [2, length]


def test_only_batch_norms_that_train_need_several_values():
    shapes = describe(read_network(VARYING))["training"]["batch_norm_shapes"]
    assert {path: [size["max"] for size in shape] for path, shape in shapes.items()} == {
        "norm": [10]
    }


def test_python_values_are_written_as_a_spec_would(tmp_path):
    (tmp_path / "m.tvmnet").write_text(VARYING)
    overrides = {"update": ["frozen.*", "*.bias"], "clip_norm": 1e-5, "optimizer": "adam(lr=1)"}
    training = read_source("m.tvmnet", overrides, memory="2 MiB").elaborate().training
    assert (training.update, training.clip_norm) == (("frozen.*", "*.bias"), 1e-5)
    assert (training.optimizer.name, training.memory) == ("adam", 2 * 2**20)


def test_a_budget_leaves_a_constant_called_memory_alone():
    Path("m.tvmnet").write_text(
        "let memory = 6; model m { input x: f32[2]; dense(memory) }\n"
        "train { batch = 1; loss = mse; optimizer = sgd }"
    )
    network = read_source("m.tvmnet", memory="1 MiB").elaborate()
    assert (network.output.shape, network.training.memory) == ((6,), 2**20)
