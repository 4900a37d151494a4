"""Sound files of every kind become the same samples, or an error that names them."""

from dataclasses import replace

import numpy as np
import pytest

from runtime import data
from runtime.data.options import Stated
from runtime.data.readers import file_sets
from runtime.data.readers.sound_sets import SoundSource
from runtime.errors import UserError
from tests.data.sounds import RATE, tone, write


@pytest.fixture
def listener(signature):
    def make(*shape, least=1, most=RATE, rate=RATE):
        lengths = {"time": (least, most)} if "time" in shape else {}
        plain = signature({"sound": shape}, 2, lengths=lengths, layers=("log_mel", "dense"))
        return replace(plain, per_sample=frozenset(lengths), data=Stated(sample_rate=rate))

    return make


def predicted(path, signature):
    dataset = data.open_prediction(path, signature, data.Reading(), data.Options())
    return [one for batch in dataset.batches(3) for one in batch.samples["sound"]], dataset.notes


@pytest.fixture
def folders(tmp_path):
    for part, count in ("train", 5), ("test", 2):
        for name, hertz in ("high", 900), ("low", 200):
            for n in range(count):
                sound = tone(seconds=0.05 + n / 100, hertz=hertz + len(part))
                write(tmp_path / "clips" / part / name / f"{n}.wav", sound)
    return tmp_path / "clips"


@pytest.mark.parametrize(
    "name, rate, gains, subtype, tolerance",
    [
        ("a.wav", 8000, [1], "PCM_16", 1e-4),
        ("é ü.WAV", 44100, [1.5, 0.5], "PCM_24", 1e-4),
        ("a.wav", 11025, [1], "PCM_U8", 0.02),
        ("a.wav", 8000, [1], "ULAW", 0.02),
        ("a.wav", 192000, [1] * 6, "FLOAT", 1e-4),
        ("a.flac", 4000, [1], None, 1e-4),
        ("a.aiff", 22050, [1], None, 1e-4),
        ("a.ogg", 32000, [1, 1], "VORBIS", 0.03),
        ("a.ogg", 48000, [1], "OPUS", 0.03),
        ("a.mp3", 44100, [1, 1], None, 0.03),
    ],
)
def test_any_form_gives_the_same_samples(tmp_path, listener, name, rate, gains, subtype, tolerance):
    path = write(tmp_path / name, np.outer(tone(rate), gains), rate, subtype=subtype)
    (sound,), notes = predicted(path, listener("time"))
    np.testing.assert_allclose(sound, tone(), atol=tolerance)
    assert len(notes) == (rate < RATE)


def test_frequencies_above_the_models_do_not_fold_back(tmp_path, listener):
    path = write(tmp_path / "a.wav", tone(48000, hertz=7000), 48000)
    assert np.abs(predicted(path, listener("time"))[0]).max() < 1e-4


@pytest.mark.parametrize("rate", [1000, RATE, 44100])
def test_a_long_sound_keeps_its_start_and_a_short_one_is_filled_up(tmp_path, listener, rate):
    write(tmp_path / "a.wav", tone(rate, 2, 100), rate, subtype="FLOAT")
    write(tmp_path / "b.wav", [0.25], RATE)
    (long, short), notes = predicted(tmp_path, listener("time", least=3))
    np.testing.assert_allclose(long, tone(RATE, 2, 100)[:RATE], atol=2e-5)
    assert short.tolist() == [0.25, 0, 0]
    assert notes[0] == "1 of 2 sounds were cut to their first 1 s, the model's limit"
    assert np.shape(predicted(tmp_path, listener(1, 500))[0]) == (2, 1, 500)


def test_channels(tmp_path, listener):
    write(tmp_path / "a.wav", [[0.5, 0.25]] * 3)
    write(tmp_path / "b.wav", [0.125] * 4)
    stereo, mono = predicted(tmp_path, listener(2, "time"))[0]
    assert (stereo.tolist(), mono.tolist()) == ([[0.5] * 3, [0.25] * 3], [[0.125] * 4] * 2)
    with pytest.raises(UserError, match=r"a\.wav has 2 channels, and the model takes 3"):
        predicted(tmp_path, listener(3, "time"))


def test_class_folders_and_parts(folders, listener, train):
    (folders / "train" / "low" / "cover.jpg").write_bytes(b"")
    (folders / "train" / "low" / "._0.wav").write_bytes(b"")
    opened = train(folders, listener("time"))
    assert (len(opened.train), len(opened.valid)) == (10, 4)
    assert opened.train.summary.endswith("(train/; other files skipped: 1)")
    assert (opened.reading.classes, opened.reading.units) == (("high", "low"), {"sound": "sound"})


def test_sounds_of_a_fixed_length_are_not_scaled(folders, listener, train):
    assert not train(folders, listener(800)).reading.scales


@pytest.mark.parametrize("shape", [("time",), (1, 500)])
def test_a_set_too_large_to_keep_gives_the_same_batches(
    folders, listener, train, monkeypatch, shape
):
    kept = train(folders, listener(*shape), valid_fraction=0.2).train
    monkeypatch.setattr(file_sets, "KEPT_BYTES", 4000)
    streamed = train(folders, listener(*shape), valid_fraction=0.2).train
    assert isinstance(streamed.source, SoundSource)
    batches = [[*one.shuffled(3, seed=1, epoch=0)] for one in (kept, streamed)]
    assert len(batches[0]) == 3
    for first, second in zip(*batches, strict=True):
        np.testing.assert_equal((first.feeds, first.sizes), (second.feeds, second.sizes))


def test_one_error_names_every_bad_file(folders, listener, train):
    low = folders / "train" / "low"
    (low / "blank.wav").write_bytes(b"")
    (low / "memo.m4a").write_bytes(b"\0\0\0\x20ftypM4A " + bytes(99))
    (low / "page.mp3").write_bytes(b"<html>" * 500)
    (low / "gone.flac").symlink_to("nowhere")
    write(low / "empty.wav", np.zeros(0))
    write(low / "nan.wav", [np.nan], subtype="FLOAT")
    write(low / "slow.wav", [0.5], 1)
    with pytest.raises(UserError, match="7 sounds cannot be read") as caught:
        train(folders, listener("time"))
    for cause in (
        "low/blank.wav as WAV, FLAC",
        "low/memo.m4a as WAV, FLAC",
        "low/page.mp3 as WAV, FLAC, Ogg, MP3, AIFF or AU: Format not recognised",
        "low/gone.flac: No such file",
        "low/empty.wav holds no sound",
        "low/nan.wav holds a NaN",
        "low/slow.wav has a rate of 1 Hz",
    ):
        assert cause in str(caught.value)


def test_what_does_not_fit_the_model_is_refused(folders, listener, train):
    for path, signature, message in (
        (folders, listener("time", rate=None), "add: data { sample_rate = 16000 }"),
        (folders, listener(1, 49, 10, rate=None), r"is f32\[1, 49, 10\]\nhelp: `log_mel`"),
        (folders / "train" / "low", listener("time"), "these sounds have no labels"),
    ):
        with pytest.raises(UserError, match=message):
            train(path, signature)
    with pytest.raises(UserError, match="trained on numbers far beyond"):
        train(folders, listener("time"), data.Reading("made", units={"sound": "numbers"}))
