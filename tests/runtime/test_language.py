"""A language model trains on texts, from the command line and from Python."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import compiler
import runtime
from runtime.artifact import ArtifactWriter, read_artifact
from runtime.cli import main
from runtime.errors import UserError
from tests.data.language import END, files, library, turns, write_lines
from tests.data.tokenizer import sentences
from tests.runtime.support import bits, signal_at_call

SPEC = """
    model tutor { input ids: i32[..64]; embedding(320, 8); dense(320) }
    train { batch = 4; accumulate = 2; loss = cross_entropy; optimizer = sgd(lr=1) }
"""
QUESTIONS, ANSWERS = sentences(16), sentences(16, seed=1)
ROWS = [{"question": q, "answer": a} for q, a in zip(QUESTIONS, ANSWERS, strict=True)]
CHATS = [turns(*row.values()) for row in ROWS]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = compiler.build(SPEC, out=tmp_path_factory.mktemp("tutor") / "a")
    artifact = read_artifact(path)
    with ArtifactWriter(path) as writer:
        writer.write(artifact.meta, {**artifact.files, **files()}, artifact.learned)
    return path


@pytest.fixture
def fresh(built, tmp_path):
    return lambda name="a": str(shutil.copytree(built, tmp_path / name))


def reference(parameters, answers):
    """The mean over all the answers' tokens, and its gradients. The model sees one token."""
    tensors = {name: torch.tensor(one, requires_grad=True) for name, one in parameters.items()}
    each = [library().encode("\n").ids + library().encode(text + END).ids for text in answers]
    x, y = (torch.tensor([t for ids in each for t in ids[part]]) for part in np.s_[:-1, 1:])
    scores = tensors["0.weight"][x] @ tensors["1.weight"].T + tensors["1.bias"]
    loss = torch.nn.functional.cross_entropy(scores, y)
    loss.backward()
    return loss.item(), {name: one.grad.numpy() for name, one in tensors.items()}


@pytest.mark.parametrize(
    "given",
    [
        (QUESTIONS, ANSWERS),
        (np.array(QUESTIONS), pd.Series(ANSWERS)),
        (CHATS,),
        (pd.Series(CHATS),),
        (ROWS, "answer"),
        (pd.DataFrame(ROWS), "answer"),
        (pd.DataFrame({"question": QUESTIONS}), ANSWERS),
        (pd.DataFrame({"messages": list(map(np.array, CHATS))}),),
        ({"prompt": QUESTIONS, "completion": ANSWERS},),
    ],
)
def test_the_loss_is_the_mean_over_the_answers_tokens(built, given):
    model = runtime.load(built)
    wanted, _ = reference(model.get_params(), ANSWERS)
    assert model.evaluate(*given)["loss"] == pytest.approx(wanted, rel=1e-5)


def test_an_update_weighs_each_token_alike_and_skips_an_answer_that_is_cut_off(built):
    stepped, fitted = runtime.load(built), runtime.load(built)
    before = stepped.get_params()
    loss, gradients = reference(before, ANSWERS[:6])
    stepped.step(CHATS[:4])
    stepped.step([*QUESTIONS[4:6], "why " * 99], ANSWERS[4:7])
    (record,) = fitted.fit([turns("why " * 99, "not"), *CHATS[:6]], epochs=1, valid=CHATS[6:8])
    assert record["loss"] == pytest.approx(loss, rel=1e-5)
    for model in (stepped, fitted):
        for name, after in model.get_params().items():
            np.testing.assert_allclose(before[name] - after, gradients[name], atol=1e-6)
    assert record["valid_loss"] == pytest.approx(fitted.evaluate(CHATS[6:8])["loss"])


def test_texts_and_conversations_get_scores_for_each_position(built):
    model = runtime.load(built)
    found = model.predict(["my card", "why " * 99])
    wanted = model.predict([library().encode(text).ids[:64] for text in ("my card", "why " * 99)])
    assert [one.shape for one in found] == [(len(library().encode("my card")), 320), (64, 320)]
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(wanted))
    (asked,) = model.predict([turns("why")])
    np.testing.assert_array_equal(asked[-1], model.predict(["\n"])[0][-1])
    assert model.predict([]) == []


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("my card",), "give texts in a list"),
        ((CHATS[0],), r"even one alone: \[messages\]"),
        ((CHATS, ANSWERS), "takes no y"),
        ((QUESTIONS, ANSWERS[1:]), "16 prompts, but 15 answers"),
        ((list(zip(QUESTIONS, ANSWERS, strict=True)),), "their answers as y"),
        ((pd.DataFrame(ROWS),), 'as in y="answer"'),
        ((["a", None],), "sample 1: None is neither"),
    ],
)
def test_mistakes(built, given, message):
    with pytest.raises(UserError, match=message):
        runtime.load(built).evaluate(*given)


def test_the_commands(fresh, tmp_path, capsys):
    artifact, path = fresh(), str(write_lines(tmp_path / "a.jsonl", ROWS))
    options = ["--label", "answer", "--valid-fraction", "0.25", "--epochs", "2", "--json"]
    assert main(["train", artifact, "--data", path, *options]) == 0
    trained = json.loads(capsys.readouterr().out)
    assert main(["eval", artifact, "--data", path, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["held_out"] == pytest.approx(trained) and trained["samples"] == 4
    wanted, _ = reference(runtime.load(artifact).get_params(), ANSWERS)
    assert scores["loss"] == pytest.approx(wanted, rel=1e-5)
    assert main(["predict", artifact, "--data", path]) == 2
    assert "tvmnet sample" in capsys.readouterr().err


def test_an_interrupted_run_ends_with_the_same_weights(fresh, monkeypatch):
    whole, directory = runtime.load(fresh()), fresh("b")
    whole.fit(QUESTIONS, epochs=3, valid_fraction=0.25)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_at_call(patch, "learn", 5)
        runtime.load(directory).fit(QUESTIONS, epochs=3, valid_fraction=0.25, save=True)
    resumed = runtime.load(directory)
    resumed.fit(QUESTIONS, epochs=3, valid_fraction=0.25, save=True)
    assert bits(resumed.get_params()) == bits(whole.get_params())


def test_batches_of_words(fresh):
    model, expected = runtime.load(fresh()), runtime.load(fresh("b")).evaluate(CHATS[:4])
    pairs = [(QUESTIONS[at : at + 2], ANSWERS[at : at + 2]) for at in (0, 2)]
    assert model.evaluate(iter([CHATS[:2], CHATS[2:4]])) == pytest.approx(expected)
    (record,) = model.fit(pairs, epochs=1, valid=pairs, progress=False)
    assert record["valid_loss"] == pytest.approx(model.evaluate(QUESTIONS[:4], ANSWERS[:4])["loss"])
    assert "f1" not in record and record["samples"] == 4
