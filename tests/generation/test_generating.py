"""`generate`, `stream` and `sample`, from prompt to text."""

import io
import mmap
import subprocess
import sys
from contextlib import chdir

import numpy as np
import pytest
import torch
import transformers

import tvmnet
from compiler.cli import main
from runtime.errors import UserError
from tests.families import tiny
from tests.parity.harness import spec

CONTEXT, END = 40, 2
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    """A tiny Llama: its artifact, Transformers' model, and its tokenizer."""
    with chdir(tmp_path_factory.mktemp("chatty")):
        reference = tiny.publish("llama", hidden_size=16, tie_word_embeddings=False)
        path = tvmnet.new("m.tvmnet", source="source")
        path.write_text(path.read_text().partition("\ntrain {")[0])
        artifact = tvmnet.build(path, overrides={"context": CONTEXT}).absolute()
        return artifact, reference, transformers.AutoTokenizer.from_pretrained("source")


@pytest.fixture
def model(chatty):
    with tvmnet.load(chatty[0]) as loaded:
        yield loaded


def greedy(reference, ids, length):
    made = reference.generate(torch.tensor([ids]), max_new_tokens=length, do_sample=False)
    return made[0, len(ids) :].tolist()


def by_sliding_window(model, ids, length, context=CONTEXT):
    tokens = [*ids]
    for _ in range(length):
        tokens.append(int(model.predict(np.array([tokens[-context:]]))[0, -1].argmax()))
    return tokens[len(ids) :]


def test_greedy_text_is_transformers(chatty, model):
    _, reference, tokenizer = chatty
    ids = tokenizer("A cat")["input_ids"]
    expected = greedy(reference, ids, 30)
    assert len(set(expected)) > 5
    assert model.generate(ids, length=30, **GREEDY) == expected
    assert model.generate(np.array(ids), 30, 0) == expected
    text = tokenizer.decode(expected, skip_special_tokens=True)
    assert model.generate("A cat", length=30, **GREEDY) == text
    assert "".join(model.stream("A cat", length=30, **GREEDY)) == text


def test_a_chat_is_answered_without_its_prompt(chatty, model, capsys):
    artifact, reference, tokenizer = chatty
    messages = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    text = tokenizer.decode(greedy(reference, ids, 12), skip_special_tokens=True)
    assert model.generate("Hi", 12, chat=True, **GREEDY) == text
    assert model.generate(messages, 12, **GREEDY) == text
    options = ["--prompt", "Hi", "--length", "12", "--top-p", "1e-6"]
    assert main(["sample", str(artifact), "--chat", *options]) == 0
    assert main(["sample", str(artifact), *options]) == 0
    assert capsys.readouterr().out == f"{text}\nHi{model.generate('Hi', 12, **GREEDY)}\n"


def test_a_system_turn_and_a_piped_prompt(chatty, model, capsys, monkeypatch):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    text = model.generate(messages, 6, **GREEDY)
    assert model.generate("Hi", 6, chat=True, system="Be brief", **GREEDY) == text
    assert text != model.generate("Hi", 6, chat=True, **GREEDY)
    for prompt, message in (("Hi", "chat=True"), (messages, "system turn already")):
        with pytest.raises(UserError, match=message):
            model.stream(prompt, system="Be long")
    command = ["sample", str(chatty[0]), "--length", "6", "--temperature", "0"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\r\n")))
    assert main([*command, "--chat", "--system", "Be brief", "--prompt", "-"]) == 0
    assert capsys.readouterr() == (f"{text}\n", "")
    for options, message in ((["--chat"], "`--prompt -`"), (["--system", "a"], "needs --chat")):
        assert main([*command, *options]) == 2
        assert message in capsys.readouterr().err
    monkeypatch.setattr("runtime.sampling.Sampling.draw", lambda *_: END)
    assert main([*command, "--prompt", "Hi"]) == 0
    assert "ended without writing any text" in capsys.readouterr().err


def test_input_that_was_not_asked_for_is_noted_and_never_waited_for(chatty):
    command = [sys.executable, "-m", "runtime", "sample", chatty[0], "--length", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b"Hi")
        process.stdin.flush()
        assert process.wait(120) == 0 and b"`--prompt -`" in process.stderr.read()


def test_it_stops_at_an_end_token_and_streams_whole_characters(chatty, model, monkeypatch):
    tokens = [*chatty[2]("é€ ok", add_special_tokens=False)["input_ids"], END, 7]

    def scripted():
        upcoming = iter(tokens)
        monkeypatch.setattr("runtime.sampling.Sampling.draw", lambda *_: next(upcoming))
        return model

    assert list(scripted().stream("")) == ["é", "€", " ", "o", "k"]
    assert scripted().generate([5]) == tokens[:-1]
    assert scripted().generate([5], len(tokens), end_tokens=[]) == tokens
    assert scripted().generate("", end_tokens={tokens[5]}) == "é€"


def test_beyond_the_context_the_window_slides(model, caplog):
    ids = np.random.default_rng(0).integers(3, 250, CONTEXT + 4).tolist()
    for prompt in (ids[: CONTEXT - 5], ids):
        expected = by_sliding_window(model, prompt, 12)
        assert model.generate(prompt, 12, end_tokens=[], **GREEDY) == expected
    filled, cut = caplog.messages
    assert "has filled the context of 40 tokens" in filled
    assert "has 44 tokens, of which the model sees the last 40" in cut


def test_a_stream_survives_other_streams_and_new_weights(model):
    prompts, options = ([5, 6, 7], [9] * 8), {"length": 10, "end_tokens": [], **GREEDY}
    together = zip(*(model.stream(one, **options) for one in prompts), strict=True)
    assert [*map(list, zip(*together, strict=True))] == [
        model.generate(one, **options) for one in prompts
    ]
    stream = model.stream(prompts[1], **options)
    begun = [*prompts[1], next(stream), next(stream)]
    before = by_sliding_window(model, begun, 8)
    stream = model.stream(prompts[1], **options)
    assert [next(stream), next(stream)] == begun[-2:]
    model.set_params({n: -one for n, one in model.get_params().items() if "v_proj" in n})
    assert list(stream) == by_sliding_window(model, begun, 8) != before


def test_a_seed_gives_the_same_text(model):
    first, again, other = (model.generate("a", 20, 2.0, top_k=50, seed=n) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "has 0 tokens, and this model needs 1"),
        ([3, 300], "holds 300, but tokens run from 0 to 299"),
        ([-1], "holds -1"),
        ([[3, 4]], "one row of token ids"),
        ([0.5], "one row of token ids"),
        (["a", "b"], "one prompt at a time"),
        (None, "prompt"),
    ],
)
def test_a_bad_prompt_is_refused_at_once(model, prompt, message):
    with pytest.raises(UserError, match=message):
        model.stream(prompt)


def test_a_closed_pipe_ends_the_command_quietly(chatty):
    command = [sys.executable, "-m", "runtime", "sample", chatty[0], "--prompt", "a"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def tokens_model(body, length, tmp_path, **options):
    text = spec(f"t: i32[{length}]", f"embedding(9, 256); {body}; dense(9)")
    return tvmnet.build(text.partition("train {")[0], out=tmp_path / "m", **options)


def test_any_other_call_gives_the_caches_memory_back(tmp_path, capsys):
    artifact = tokens_model("e: relu; attend(2, causal=true) <- e, e, e", 24, tmp_path)
    with tvmnet.load(artifact) as model:
        generation, memory = model.meta["generation"], model._engine.executor.pool.memory
        first, last = generation["spans"][0]
        start, size = first + mmap.PAGESIZE, last - first - 2 * mmap.PAGESIZE
        assert size > 2 * 16 * 256 * 4
        (next_token,) = model.generate([1] * 20, 1, **GREEDY)
        assert any(memory[start : start + size])
        assert next_token == model.predict(np.array([[1] * 20 + [0] * 4]))[0, 19].argmax()
        assert not any(memory[start : start + size])
        with pytest.raises(UserError, match="no vocabulary"):
            model.generate("text")
        with pytest.raises(UserError, match="no chat template"):
            model.generate([1], chat=True)
    main(["inspect", str(artifact)])
    assert "generation: cached, in up to " in capsys.readouterr().out


def test_a_model_that_looks_ahead_is_run_afresh_for_each_token(tmp_path, capsys):
    artifact = tokens_model("a = it - mean(it, 0)", 4, tmp_path)
    with tvmnet.load(artifact) as model:
        assert model.generate([1, 2, 3, 4], 6, 0) == by_sliding_window(model, [1, 2, 3, 4], 6, 4)
        with pytest.raises(UserError, match="has 2 tokens, and this model needs 4"):
            model.generate([1, 2])
    main(["inspect", str(artifact)])
    assert "each token, since layer a (formula) may depend on later" in capsys.readouterr().out


def test_so_is_any_model_where_there_are_no_caches(tmp_path, capsys):
    artifact = tokens_model("position_embedding", 4, tmp_path, executor="vm")
    with tvmnet.load(artifact) as model:
        third = int(model.predict(np.array([[1, 2, 0, 0]]))[0, 1].argmax())
        assert model.generate([1, 2], 1, 0) == [third]
    main(["inspect", str(artifact)])
    assert "since the vm executor keeps no caches" in capsys.readouterr().out
