"""A vocabulary that the first training learns, and that stays with the weights."""

import shutil

import numpy as np
import pytest
import tokenizers

import tvmnet
from runtime.data import vocabulary
from runtime.errors import UserError

SPEC = """
let rows = 400
data { tokenizer = "bpe" }
model m { input tokens: i32[..12]; words: embedding(rows, 8); mean(axis=0); head: dense(2) }
train { batch = 8; loss = cross_entropy; optimizer = adam(lr=0.05); epochs = 5 }
"""
# Each text has a letter of its own, twice, so the vocabulary shows which texts it came from.
LETTERS = "абвгдежзиклмнопрстуф"
TEXTS = [f"{('good', 'bad')[i % 2]} {letter} {letter}" for i, letter in enumerate(LETTERS)]
LABELS = ["yes", "no"] * 10


def stored(artifact):
    return artifact / "reading" / "tokenizer.json"


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    return tvmnet.build(SPEC, tmp_path_factory.mktemp("vocabulary") / "m")


@pytest.fixture
def trained(untrained, tmp_path):
    artifact = shutil.copytree(untrained, tmp_path / "m")
    tvmnet.load(artifact).fit(TEXTS, LABELS, valid_fraction=0.25, save=True, progress=False)
    return artifact


def test_it_is_learned_from_the_training_texts_alone(trained):
    library = tokenizers.Tokenizer.from_file(str(stored(trained)))
    assert sum(len(library.encode(letter)) == 2 for letter in LETTERS) == 15
    model, texts = tvmnet.load(trained), ["GOOD", "bad", "", "新しい 🙂"]
    scores = model.predict(texts)
    assert scores[:2].argmax(axis=1).tolist() == [1, 0]
    assert np.array_equal(scores, model.predict([library.encode(one).ids[:12] for one in texts]))


def test_the_same_texts_give_the_same_one_within_its_limit():
    first, second = (vocabulary.learn(TEXTS, 270) for _ in range(2))
    assert first.content == second.content and first.library.get_vocab_size() == 270


def test_it_lasts_as_long_as_the_embedding(trained):
    first = stored(trained).read_bytes()

    def after_training():
        tvmnet.load(trained).fit(["so so", "oh oh"], ["no", "yes"], save=True, progress=False)
        return stored(trained).read_bytes()

    assert after_training() == first
    tvmnet.build(SPEC, trained, reinit=["head.*"])
    assert after_training() == first
    tvmnet.build(SPEC, trained, reinit=["words.*"])
    assert not stored(trained).exists()
    assert after_training() != first


def test_weights_bring_it_along_or_say_that_they_have_not(trained, untrained, tmp_path, capsys):
    other = shutil.copytree(untrained, tmp_path / "other")
    tvmnet.build(SPEC, other, params=trained)
    assert stored(other).read_bytes() == stored(trained).read_bytes()
    bare = shutil.copytree(untrained, tmp_path / "bare")
    tvmnet.build(SPEC, bare, params=shutil.copy(trained / "params.safetensors", tmp_path))
    tvmnet.load(bare).fit(TEXTS, LABELS)
    assert "came without their vocabulary" in capsys.readouterr().err


def test_texts_are_refused_until_there_is_one(untrained):
    model = tvmnet.load(untrained)
    with pytest.raises(UserError, match="no vocabulary yet"):
        model.predict(["good"])
    with pytest.raises(UserError, match=r"sample 1: .*half of a character"):
        model.fit(["good", "\ud800"], ["yes", "no"])


def test_an_embedding_must_have_room_for_the_bytes(tmp_path):
    model = tvmnet.load(tvmnet.build(SPEC, tmp_path / "m", overrides={"rows": "100"}))
    with pytest.raises(UserError, match="at least 258 tokens"):
        model.fit(TEXTS, LABELS)
