"""The entry that decodes gives what `predict` gives, or does not exist."""

# ruff: noqa: E501  (a case reads best as one line)

from itertools import accumulate

import numpy as np
import pytest
from numpy.testing import assert_allclose

from compiler.optimise.printing import show_kernels
from runtime.data import Reading
from runtime.decoding import Decoder
from tests.backend.support import pipeline
from tests.parity.harness import built, loaded, spec

VOCABULARY, CONTEXT = 11, 45
CHUNKINGS = [[1] * CONTEXT, [CONTEXT], [2, 1, 17, 1, 1, 20, 3]]


def language_model(body, length=f"..{CONTEXT}", width=24, head=f"dense({VOCABULARY})", **settings):
    layers = f"e: embedding({VOCABULARY}, {width}); {body}; {head}"
    return spec(f"t: i32[{length}]", layers, loss="cross_entropy", **settings)


def predicting(text):
    return text.partition("train {")[0]


def attending(heads, kv_heads, size, options=""):
    return (
        f"h{heads}: {{ residual {{ n: rms_norm; dense({heads * size}); reshape([-1, {size}]); rms_norm; "
        f"reshape([-1, {heads * size}]); q: rotary({heads}); dense({kv_heads * size}) <- n; "
        f"k: rotary({kv_heads}); v: dense({kv_heads * size}) <- n; "
        f"attend({heads}, kv_heads={kv_heads}, causal=true{options}) <- q, k, v; dense(24) }} }}"
    )


# fmt: off
CAUSAL = {
    "attend": language_model(f"{attending(6, 2, 40)}; {attending(7, 1, 6, ', window=9')}"),
    "attention": language_model("position_embedding; attention(8, causal=true); layer_norm", head=f'dense({VOCABULARY}, bias=false, weight="e.weight")'),
    "recurrent": language_model("position_embedding; lstm(19); gru(8)"),
    "convolution": language_model(
        "transpose([1, 0]); conv1d(6, 3, padding=4, dilation=2); a = it[:, :-4]; batch_norm; "
        "conv1d(6, 2, padding=2, groups=6); b = it[:, :-3]; transpose([1, 0])"
    ),
    "formulas": language_model(
        f"param table: f32[{CONTEXT + 3}, 24] = normal(1); param first: f32[2, 24] = normal(1); "
        "param memory: f32[5, 24] = normal(1); param mix: f32[4, 4] = normal(1); "
        "x = e + table[:dim(t, 0)]; late = concat(first, x[:-2], axis=0); "
        "y = concat(late[:, :8], tanh(x[:, 8:]), axis=1); attend(2) <- y, memory, memory; "
        'h = reshape(it, [-1, 4, 6]); g = einsum("tad,tbd->tab", h, h) @ mix; '
        "z = amax(g, 1) + mean(g, 2); softmax; dropout(0.5)"
    ),
    "fixed": language_model(f"position_embedding; {attending(3, 3, 16)}; gru(8)", CONTEXT, head=f"dense({VOCABULARY}); log_softmax"),
}
NOT_CAUSAL = {
    "attention(2)": "attention",
    "q: dense(8); attend(2) <- q, q, q": "attend",
    "lstm(4, bidirectional=true)": "lstm",
    "transpose([1, 0]); conv1d(4, 3, padding=1); transpose([1, 0])": "conv1d",
    "transpose([1, 0]); conv1d(4, 3, padding=2); a = it[:, 1:-1]; transpose([1, 0])": "formula",
    "transpose([1, 0]); group_norm(2); transpose([1, 0])": "group_norm",
    "a = e - mean(e, 0)": "formula",
    "a = e + e[-1]": "formula",
    "a = concat(e[1:], e[:1], axis=0)": "formula",
    'a = einsum("td,sd->ts", e, e) @ e': "formula",
}
# fmt: on


def assert_decodes_as_it_predicts(model, chunkings=CHUNKINGS, tolerance=2e-5):
    random = np.random.default_rng(0)
    for chunks in chunkings:
        tokens = random.integers(VOCABULARY, size=sum(chunks)).tolist()
        expected = model.predict(np.array([tokens]))[0]
        decoder = Decoder(model._engine, model.meta, Reading.of(model._engine))
        assert decoder._most_tokens
        ends = np.array([*accumulate(chunks)])
        actual = [decoder.scores(tokens[:end]).copy() for end in ends]
        assert_allclose(actual, expected[ends - 1], atol=tolerance * abs(expected).max(), rtol=0)


@pytest.mark.parametrize("case", CAUSAL)
def test_any_chunking_gives_predicts_scores_within_guard_zones(case, monkeypatch):
    monkeypatch.setattr("compiler.kernels.cpu.crews._BARRIER", -1e6)  # so threads share the units
    with built(predicting(CAUSAL[case]), executor="debug") as artifact:
        for threads in (1, 3):
            with loaded(artifact, threads) as model:
                assert_decodes_as_it_predicts(model)


def test_a_long_prompt_takes_several_calls_and_threads_skip_no_needed_barrier():
    body = f"{attending(4, 2, 8)}; transpose([1, 0]); conv1d(24, 2, padding=1); a = it[:, :-1]"
    text = language_model(f"{body}; transpose([1, 0])", "..2100")
    with built(predicting(text)) as artifact, loaded(artifact, 2) as model:
        assert_decodes_as_it_predicts(model, [[513, *[1] * 30, 1550, *[1] * 7]])


def test_quantised_weights_and_an_adapter():
    body = "transpose([1, 0]); conv1d(40, 2, padding=1); a = it[:, :-1]; transpose([1, 0]); gru(9)"
    tied = f'up: dense(24); dense({VOCABULARY}, weight="e.weight")'
    text = (
        predicting(language_model(body, head=tied)) + "train { frozen = int4; adapter = lora(2) }"
    )
    with built(text) as artifact, loaded(artifact, 2) as model:
        model.set_params({"up.lora_B.weight": np.linspace(-1, 1, 48).reshape(24, 2)})
        assert_decodes_as_it_predicts(model)


@pytest.mark.parametrize("length", [24, "..24"])
@pytest.mark.parametrize("body", NOT_CAUSAL)
def test_a_layer_that_may_look_ahead_is_named_and_leaves_no_entry(body, length):
    lowered = pipeline(predicting(language_model(body, length))).lowered
    assert list(lowered.entries) == ["predict"]
    assert f"({NOT_CAUSAL[body]}) may depend on later tokens" in lowered.decoding.obstacle


@pytest.mark.parametrize("length", [24, "..24"])
def test_nor_may_time_be_mixed_with_the_channels(length):
    text = language_model("transpose([1, 0]); reshape([-1, 24])", length)
    assert list(pipeline(predicting(text)).lowered.entries) == ["predict"]


def test_nor_may_the_length_of_the_text_be_read():
    text = language_model("a = e / dim(t, 0)")
    assert list(pipeline(predicting(text)).lowered.entries) == ["predict"]


def test_its_kernels(golden):
    text = language_model("position_embedding; attention(2, causal=true); gru(3)", "..6", 4)
    golden("decode.fused", show_kernels({"decode": pipeline(text).scheduled["decode"]}))


def test_training_does_not_pay_for_the_caches():
    text = language_model("attention(2, causal=true)", batch=1)
    cached, plain = pipeline(text), pipeline(text)
    plain.lowered.has_caches = False
    assert cached.program.entries.keys() - plain.program.entries.keys() == {"decode"}
    assert cached.program.memory == plain.program.memory
