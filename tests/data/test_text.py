import tracemalloc

import numpy as np
import pytest

from runtime import data
from runtime.errors import UserError

# Every character is different, so a token is also a position.
TEXT = "".join(chr(0x4E00 + index) for index in range(300))


@pytest.fixture
def text(tmp_path):
    def write(content, name="corpus.txt"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def model(signature):
    return signature([8], 300, tokens=300, target=[8])


def test_epochs_cover_nine_tenths_and_never_see_the_last(text, model, train, joined, whole):
    opened = train(text(TEXT), model)
    epochs = [joined(opened.train.shuffled(4, seed=0, epoch=epoch)) for epoch in range(40)]
    for epoch in epochs:
        np.testing.assert_array_equal(epoch.x, epoch.x[:, :1] + np.arange(8))
        np.testing.assert_array_equal(epoch.y, epoch.x + 1)
        assert len(np.unique(epoch.x)) == epoch.x.size == 256
    assert {epoch.x.min() for epoch in epochs} == set(range(8))
    assert max(epoch.y.max() for epoch in epochs) < 270
    assert whole(opened.valid).x.ravel().tolist() == list(range(270, 294))


def test_eval_scores_the_held_out_part_of_the_corpus_and_all_of_another(text, model, train, whole):
    description = train(text(TEXT), model).reading
    for content, first in [(TEXT, 270), (TEXT[5:], 5)]:
        dataset = data.open_evaluation(text(content), model, description, data.Options())
        assert whole(dataset).x[0, 0] == first


def test_prediction_ends_with_the_text(text, model, train, whole):
    description = train(text(TEXT), model).reading
    dataset = data.open_prediction(text(TEXT[:19]), model, description, data.Options())
    assert whole(dataset).x.ravel().tolist() == list(range(3, 19))


def test_one_target_a_window(text, signature, train, whole):
    samples = whole(train(text(TEXT), signature([8], 300, tokens=300), valid_fraction=0).train)
    np.testing.assert_array_equal(samples.y, np.arange(8, 300))
    np.testing.assert_array_equal(samples.y, samples.x[:, -1] + 1)


def test_a_varying_length_fits_a_short_part(text, signature, train):
    steps = {"max": 64, "size": {"constant": 0, "terms": [[1, "T"]]}}
    model = signature(["T"], 300, tokens=300, target=[steps], lengths={"T": (1, 64)})
    opened = train(text(TEXT), model)
    assert [next(part.batches(4)).sizes["T"] for part in opened[:2]] == [64, 29]


def test_a_windows_file_gives_the_same_tokens(text, model, train):
    clean = train(text("café\n" * 40), model)
    saved = train(text("\ufeff" + "cafe\u0301\r\n" * 40), model)
    assert saved.reading.vocabulary == "\nacfé"
    assert saved.train.fingerprint == clean.train.fingerprint
    assert saved.reading.decode(saved.reading.encode("face\n".replace("e", "é"))) == "facé\n"


def test_mistakes(text, model, signature, train):
    description = train(text("ab\n" * 50), model).reading
    with pytest.raises(UserError, match="line 3 of the text: the character 'z' is not in"):
        train(text("ab\nab\naz\n" * 20), model, description)
    with pytest.raises(UserError, match=r"301 different characters.*room for 300"):
        train(text(TEXT + "!"), model)
    with pytest.raises(UserError, match="last 5 characters are too few for a window of 9"):
        train(text(TEXT[:50]), model)
    with pytest.raises(UserError, match="text needs an input i32"):
        train(text(TEXT), signature([8]))


def test_with_a_validation_file_all_of_the_text_is_trained_on(text, model, train):
    opened = train(text(TEXT), model, valid=text(TEXT[:40], "other.txt"))
    assert (len(opened.train), len(opened.valid)) == (36, 4)
    assert train(text(TEXT), model, opened.reading).valid is None
    with pytest.raises(UserError, match="trained on the end of this text"):
        train(text(TEXT), model, opened.reading, valid_fraction=0.1)


@pytest.mark.parametrize(("later", "fraction"), [(TEXT, 0.5), (TEXT[:50] * 8 + TEXT, None)])
def test_text_that_was_trained_on_is_not_held_out_later(text, model, train, whole, later, fraction):
    reading = train(text(TEXT), model).reading
    assert whole(train(text(later), model, reading, valid_fraction=fraction).valid).x.min() == 270


def test_a_vocabulary_that_the_model_has_no_room_for_never_reaches_it(
    text, model, signature, train
):
    small, large = signature([8], 40, tokens=40, target=[8]), train(text(TEXT), model).reading
    with pytest.raises(UserError, match="token 260 is out of range"):
        train(text(TEXT[260:] * 5), small, large)
    fitted = data.Reading.from_stored(large.to_json(), {}, small, is_trained=True)
    assert train(text(TEXT[260:] * 5), small, fitted).reading.vocabulary == TEXT[260:]


def test_a_window_at_every_character_takes_a_few_bytes_each(text, signature, train):
    path = text("abcdefghij" * 400_000)
    tracemalloc.start()
    dataset = train(path, signature([8], 10, tokens=10)).train
    assert dataset.fingerprint
    assert next(dataset.shuffled(4, seed=0, epoch=0)).sizes["batch"] == 4
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 4_000_000


@pytest.mark.parametrize("edit", [lambda old: old[:4000], lambda old: old[5000:] + old[:5000]])
def test_trained_text_is_never_held_out_wherever_it_moves(text, model, train, edit):
    random = np.random.default_rng(0)
    old, new = ("".join(random.choice(list("abcdefgh"), 9000)) for _ in range(2))
    reading = train(text(old), model).reading
    assert train(text(edit(old)), model, reading).valid is None
    with pytest.raises(UserError, match="trained on the end of this text"):
        train(text(edit(old)), model, reading, valid_fraction=0.1)
    assert train(text(new), model, reading).valid is not None
