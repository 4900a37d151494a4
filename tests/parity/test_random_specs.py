import platform

import pytest

from compiler.elaborate import read_network
from compiler.layers import LAYERS
from compiler.training.losses import Loss
from tests.parity.generator.specs import random_spec
from tests.parity.harness import spec
from tests.parity.random_check import SPLIT, check, constructs
from tests.parity.reference import NotFinite

TARGETS = ["native", "x86-64-v3", "x86-64-v2"] if platform.machine() == "x86_64" else ["native"]


# In 3074 the rounding of a batch norm's mean adds up. 3396 first draws an untrainable model.
@pytest.mark.parametrize("seed", [*range(24), 3074, 3396])
def test_random_spec(seed):
    print(text := random_spec(seed))
    executor = "static" if seed % 4 == 3 else "debug"
    check(text, seed, TARGETS[seed % len(TARGETS)], executor, is_quick=seed % 4 == 1)


# In these, a gradient is what is left as a batch norm's sums cancel. By their seeds.
# fmt: off
ILL_CONDITIONED = {
    301: spec("x: f32[8, 18, 8]", 'a: rms_norm; add <- x, a; rms_norm; b: dense(8); add <- b, x; softmax; relu6; max_pool2d(2, 3, 1); checkpoint { conv2d(8, 3, padding="same", dilation=2); batch_norm; sigmoid; dense(3); gelu }; transpose([2, 1, 0]); batch_norm; global_avg_pool', batch=4, loss="cross_entropy", optimizer="adam(lr=0.003)"),  # noqa: E501
    452: spec("x: f32[17, 7]", "add <- x, x; max_pool1d(4, 4, 1); a: batch_norm; tanh; b: reshape([1, -1, 2]); add <- b, a; c: batch_norm; add <- a, c; batch_norm; reshape([1, -1, 1]); batch_norm", batch=4, loss="bce", optimizer="sgd(lr=0.01)", clip_norm=100, accumulate=2),  # noqa: E501
    1155: spec("x: f32[4, ..38]", "checkpoint { upsample(2); a: batch_norm }; checkpoint { b: group_norm(2); add <- a, b }; hardswish; batch_norm; global_avg_pool", batch=13, loss="cross_entropy", optimizer="sgd(lr=0.01, momentum=0.7, nesterov=true)", clip_norm=1),  # noqa: E501
}
# fmt: on


@pytest.mark.parametrize("seed", ILL_CONDITIONED)
def test_an_ill_conditioned_spec(seed):
    check(ILL_CONDITIONED[seed], seed)


def test_the_generator_reaches_every_layer_and_loss():
    texts = map(random_spec, range(150))
    covered = set().union(*(constructs(read_network(text), text) for text in texts))
    features = "checkpoint", "varying length", "memory budget", "adapter", "some channels"
    assert covered >= {*LAYERS, *Loss.kinds(), *features}


@pytest.mark.parametrize("is_shared", [True, False])
def test_split_work_is_seen_only_where_there_is_some(is_shared, monkeypatch):
    monkeypatch.setattr("tests.parity.random_check._LEAST_SHARED_FLOPS", [0 if is_shared else 1e9])
    assert (SPLIT in check(spec("x: f32[40]", "dense(40)"), 0, is_quick=True)) == is_shared


def test_a_reference_that_is_not_finite_does_not_pass():
    with pytest.raises(NotFinite):
        check(spec("x: f32[40]", "dense(40); log"), 0, is_quick=True)
