"""`new --data` on folders of sounds."""

import logging

import numpy as np
import pytest

import compiler
import runtime
from compiler.elaborate import read_network
from compiler.sizes import largest
from runtime.cli import main
from runtime.errors import UserError
from tests.data.sounds import tone, write


def folder(root, rates, seconds, hertz=440):
    for name in "yes", "no":
        for number, (rate, length) in enumerate(np.broadcast(rates, seconds)):
            write(root / "clips" / name / f"{number}.wav", tone(rate, length, hertz), int(rate))
    return root / "clips"


@pytest.mark.parametrize(
    "rates, seconds, hertz, rate, limit, hop",
    [
        (8000, [0.1, 1.2], 440, 8000, 2, 80),
        (44100, [5], 440, 16000, 5, 320),
        (44100, [0.1], 10000, 32000, 1, 320),
        (44100, [0.1], 20000, 44100, 1, 440),
        (384000, [0.01], 100000, 256000, 1, 1638),
        ([8000, 48000, 48000], 0.1, 440, 8000, 1, 80),
        (100, [0.5] * 40 + [90], 10, 100, 2, 80),
        (1000, [45], 10, 1000, 30, 80),
    ],
)
def test_the_spec_suits_the_sounds(tmp_path, rates, seconds, hertz, rate, limit, hop):
    spec = compiler.new(tmp_path / "m.tvmnet", data=folder(tmp_path, rates, seconds, hertz))
    network = read_network(spec.read_text())
    front = network.nodes[0].layer
    assert (front.rate, front.hop, network.output.shape) == (rate, hop, (2,))
    assert largest(network.inputs[0].shape[0]) == limit * rate
    assert list(network.least_lengths.values()) == [1]


def test_it_says_what_it_chose_and_a_cover_does_not_make_images(tmp_path, caplog):
    clips = folder(tmp_path, 22050, [0.2, 0.3])
    (clips / "cover.png").write_bytes(b"")
    with caplog.at_level(logging.INFO):
        spec = compiler.new(tmp_path / "m.tvmnet", data=clips)
    assert "4 sounds in 2 classes: 'no', 'yes'" in caplog.text
    assert "16,000 Hz: the files have 22,050 Hz" in caplog.text
    assert read_network(spec.read_text()).data.holdout == 0.1


def test_the_spec_learns_from_a_few_sounds(tmp_path):
    def sounds(part, lengths):
        for name, hertz in ("high", 1500), ("low", 300):
            for length in lengths:
                sound = length * tone(8000, length, hertz * (1 + length))
                yield write(tmp_path / part / name / f"{length}.flac", sound)

    [*sounds("clips", [0.005, 0.1, 0.12, 0.16, 0.2])]
    spec = compiler.new(tmp_path / "m.tvmnet", data=tmp_path / "clips")
    artifact = compiler.build(spec, tmp_path / "m")
    assert main(["train", str(artifact), "--data", str(tmp_path / "clips")]) == 0
    with runtime.load(artifact) as model:
        scores = model.predict([*sounds("later", [0.11, 0.18])])
    assert scores.argmax(axis=1).tolist() == [0, 0, 1, 1]


def test_refusals(tmp_path):
    clips = folder(tmp_path, 8000, [0.1])
    (clips / "no" / "damaged.mp3").write_bytes(b"")
    for options, message in (
        ({"data": clips}, "cannot read no/damaged.mp3"),
        ({"data": clips / "yes"}, "has no classes to learn"),
        ({"data": clips / "yes" / "0.wav"}, "is one sound"),
        ({"data": clips, "task": "regress"}, "can regress with sounds"),
        ({"data": clips, "label": "word"}, "are for tables"),
    ):
        with pytest.raises(UserError, match=message):
            compiler.new(tmp_path / "m.tvmnet", **options)
