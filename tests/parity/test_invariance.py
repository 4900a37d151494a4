"""What must not change a result: running again, threads, later tokens, checkpoints and budgets."""

import re
from functools import cache

import numpy as np
import pytest

import runtime
from benchmarks.workload import draw_batch
from compiler.elaborate import read_network
from runtime.artifact import read_meta
from runtime.errors import UserError
from tests.parity.harness import assert_close, assert_matches_pytorch, built, loaded, spec
from tests.parity.reference import SUMMATION_ERROR, Expected

UNIT = "residual { conv2d(8, 3, padding=1, bias=false); batch_norm; tanh; dropout(0.2) }"
CHAIN = f"repeat 6 {{ {UNIT} }}"
CHECKPOINTED = {
    "whole": f"checkpoint {{ {CHAIN} }}",
    "segments": f"checkpoint(segments=3) {{ {CHAIN} }}",
    "listed_and_last": f"checkpoint(segments=[0, 1, 4], last=true) {{ {CHAIN} }}",
    "nested": f"checkpoint {{ repeat 2 {{ checkpoint {{ {UNIT}; checkpoint {{ {UNIT} }} }}; {UNIT} }} }}",  # noqa: E501
}
SEQUENCE_MODEL = spec(
    "x: i32[..20]",
    "embedding(11, 16); position_embedding; attention(2, causal=true); dropout(0.1); "
    "layer_norm; lstm(7); gru(5); dense(11)",
    batch=9,
    loss="cross_entropy",
    optimizer="adam(lr=0.01)",
    clip_norm=0.1,
)


def chain_spec(chain, **settings):
    body = f"conv2d(8, 1); {chain}; global_avg_pool; dense(3)"
    return spec("x: f32[3, 24, 24]", body, batch=8, **settings)


def short_run(artifact, text, threads=None):
    """Every loss, gradient and parameter of a few steps."""
    network, rng, results = read_network(text), np.random.default_rng(0), {}
    with loaded(artifact, threads) as model:
        for step, missing in enumerate([0, 3, 0]):
            batch = draw_batch(network, rng, network.training.batch - missing, {})
            results |= {f"gradient {step} of {n}": g for n, g in model.gradients(*batch).items()}
            results[f"loss {step}"] = np.array(model.step(*batch))
        return results | model.get_params()


@cache
def chain_run(text, threads=None):
    with built(text) as artifact:
        return short_run(artifact, text, threads), read_meta(artifact)["memory"]


def within(share, results):
    return {name: Expected(value, share * np.abs(value).max()) for name, value in results.items()}


@pytest.mark.parametrize("form", CHECKPOINTED)
def test_checkpoints_change_no_result(form):
    expected, _ = chain_run(chain_spec(CHAIN))
    actual, _ = chain_run(chain_spec(CHECKPOINTED[form]))
    assert_close(actual, within(0, expected), f"checkpoint form {form}")


def test_segments_shrink_the_arena():
    _, plain = chain_run(chain_spec(CHAIN))
    _, segmented = chain_run(chain_spec(CHECKPOINTED["segments"]))
    assert segmented["arena"] < plain["arena"]


@pytest.mark.parametrize("is_least", [False, True])
def test_a_memory_budget_changes_no_result(is_least):
    threads = 1 if is_least else None  # that has room for only one's scratch memory
    expected, plain = chain_run(chain_spec(CHAIN), threads)
    budget = plain["total"] - plain["arena"] // 3
    if is_least:
        with pytest.raises(UserError) as refusal:
            chain_run(chain_spec(CHAIN, memory=1))
        budget = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    actual, memory = chain_run(chain_spec(CHAIN, memory=budget), threads)
    assert memory["total"] <= budget
    assert_close(actual, within(0, expected), f"a budget of {budget} bytes")


def test_checkpoints_that_values_enter_and_leave_sideways():
    body = (
        "a: dense(6); b: tanh; checkpoint { c: lstm(6); attention(2); d: mul <- c, a; "
        "checkpoint { layer_norm; e: gelu; add <- e, b, d } }; transpose([1, 0]); "
        "checkpoint { conv1d(7, 2); batch_norm; relu; max_pool1d(2) }"
    )
    assert_matches_pytorch(spec("x: f32[..9, 3]", body))


@pytest.fixture(scope="module")
def sequence_model():
    with built(SEQUENCE_MODEL) as artifact:
        yield artifact


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_rerun_is_bit_identical(sequence_model, threads):
    first, second = (short_run(sequence_model, SEQUENCE_MODEL, threads) for _ in range(2))
    assert_close(second, within(0, first), "the second run")


def test_a_rebuild_is_bit_identical():
    text = chain_spec(CHAIN)
    with built(text) as artifact:
        assert_close(short_run(artifact, text), within(0, chain_run(text)[0]), "the second build")


@pytest.mark.parametrize("length", [1, 5, 16])
def test_a_causal_model_gives_the_same_outputs_for_a_prefix(sequence_model, length):
    model = runtime.load(sequence_model)
    tokens = np.random.default_rng(0).integers(11, size=(4, 20))
    expected = {"output": model.predict(tokens)[:, :length]}
    actual = {"output": model.predict(tokens[:, :length])}
    assert_close(actual, within(SUMMATION_ERROR, expected), f"a prefix of {length}")


@pytest.mark.parametrize("wrong", [-1, 11, 2**32 + 1])
@pytest.mark.parametrize("array", ["tokens", "labels"])
def test_an_index_out_of_range_names_its_sample_and_changes_nothing(sequence_model, array, wrong):
    disturbed, undisturbed = runtime.load(sequence_model), runtime.load(sequence_model)
    good = np.ones((5, 4), np.int64)
    bad = good.copy()
    bad[3, 2] = wrong
    with pytest.raises(UserError, match="sample 3"):
        disturbed.step(*((bad, good) if array == "tokens" else (good, bad)))
    assert disturbed.step(good, good) == undisturbed.step(good, good)
    assert_close(disturbed.get_params(), within(0, undisturbed.get_params()), "after the error")
