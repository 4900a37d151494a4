"""`log_mel` against Transformers and PyTorch, on each kind of machine."""

# ruff: noqa: E501  (a case reads best as one line)

import numpy as np
import onnxruntime
import pytest
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

import runtime
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.export import to_onnx
from runtime.artifact import read_meta
from tests.backend.machines import (
    assert_c_steps_as_native_does,
    assert_pairing_matches_pytorch,
    pairings,
)
from tests.parity.harness import built, spec


def after_weights(shape, arguments, **settings):
    """A filter comes first, through whose parameters the gradient shows."""
    body = f"conv1d(2, 2); log_mel({arguments})"
    return spec(f"x: f32[{shape}]", body, **{"batch": 3, "optimizer": "sgd(lr=1e-4)"} | settings)


# fmt: off
CASES = {
    "defaults": after_weights("1, ..700", "8000"),
    "radices_3_5_7": after_weights("2, ..500", "4000, 9, 181, 77, 210, 300, 1500"),
    "gaps_between_frames": after_weights("1, 90", "100, 2, 7, 19, 8", batch=5),
    "shortest_transform": after_weights("1, ..9", "100, 1, 3, 1, floor=0.01"),
    "longest_transform": after_weights("1, 5000", "96000, 3, 4096, 2000", batch=2),
    "after_a_formula": spec("x: f32[..200]", "param gain: f32[] = 2; y = x * gain + 0.1; log_mel(1000, 6, floor=0.02); batch_norm", batch=4),
    "varying_channels": spec("x: f32[40, ..3]", "conv1d(33, 1); transpose([1, 0]); log_mel(500, 3)"),
}
# fmt: on
QUICK = [
    "radices_3_5_7 on avx2",
    "radices_3_5_7 on ordinary_cores",
    "gaps_between_frames on scalar",
    "after_a_formula on neon",
]


@pytest.mark.parametrize("pairing", pairings(CASES, QUICK))
def test_a_case_matches_pytorch(pairing):
    assert_pairing_matches_pytorch(CASES, pairing)


def test_as_c(tmp_path):
    assert_c_steps_as_native_does(after_weights("1, 300", "2000, 8, fft=60"), tmp_path)


def sounds(rate):
    """A rising tone over faint noise, which ends in silence, at three lengths."""
    seconds = np.arange(rate // 2) / rate
    noise = np.random.default_rng(0).normal(0, 0.003, len(seconds))
    sound = (0.5 * np.sin(np.pi * rate * seconds**2) + noise) * (seconds < 0.4)
    return [sound[:length].astype(np.float32) for length in (len(sound), 1234, 3)]


def error_in_amplitude(actual, expected):
    """As a share of each frame's loudest band, which is what a transform's rounding follows."""
    assert actual.shape == expected.shape
    actual, expected = np.exp(np.array([actual, expected], np.float64) / 2)
    return (np.abs(actual - expected) / expected.max(axis=0)).max()


@pytest.mark.parametrize(
    "arguments, rate, mels, window, hop, fft",
    [("16000, 80, fft=400", 16000, 80, 400, 160, 400), ("44100", 44100, 40, 1102, 441, 2048)],
)
def test_native_code_and_onnx_give_what_transformers_does(arguments, rate, mels, window, hop, fft):
    text = f"model m {{ input sound: f32[..{rate}]; log_mel({arguments}) }}"
    session = onnxruntime.InferenceSession(to_onnx(read_network(text), {}).SerializeToString())
    with built(text) as artifact, runtime.load(artifact) as model:
        together = model.predict(sounds(rate))
    for sound, actual in zip(sounds(rate), together, strict=True):
        expected = spectrogram(
            *(sound, window_function(window, frame_length=fft), fft, hop),
            power=2,
            pad_mode="constant",
            mel_filters=mel_filter_bank(fft // 2 + 1, mels, 0, rate / 2, rate, "slaney", "slaney"),
            log_mel="log",
        )
        assert error_in_amplitude(actual, expected) < 2e-6
        (exported,) = session.run(None, {"sound": sound[None]})
        assert error_in_amplitude(exported[0], expected) < 1e-4


def test_for_a_microcontroller_it_needs_little_besides_its_result():
    text = "model m { input sound: f32[8000]; log_mel(8000) }\ntrain { batch = 1 }"
    with built(text, target="c") as artifact:
        meta = read_meta(artifact)
    memory = meta["memory"]
    assert memory["params"] == 0 < meta["program"]["extents"]["flash"] < 6000  # its tables
    assert memory["scratch"] < 2000
    assert memory["arena"] <= 40 * 101 * 4


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("8000, 128, 64", "the mel from 0 to .* Hz would be empty"),
        ("8000, window=300, fft=256", "less than the window of 300"),
        ("44100, fft=1102", "no prime factor above 7"),
        ("8000, fft=225", "must be even"),
        ("8000, high=4001", "more than half the rate"),
        ("8000, low=4000", "must be below `high`"),
        ("8000, fft=8192", "at most 4096"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(SpecError, match=message):
        read_network(f"model m {{ input sound: f32[8000]; log_mel({arguments}) }}")
