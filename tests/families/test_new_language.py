"""What `tvmnet new` chooses for a language model, and that the recipe trains."""

import json
from pathlib import Path

import pytest

import tvmnet
from compiler.cli import main
from compiler.starter.settings import choose_language_context, choose_window
from tests.families import tiny
from tests.families.test_new import written
from tests.families.tiny import OTHERS, TEXTS


def json_lines(rows):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data.jsonl"


def answered():
    pairs = enumerate(zip(TEXTS * 8, OTHERS * 8, strict=True))
    return json_lines({"id": n, "question": f"{n} {one}", "answer": it} for n, (one, it) in pairs)


def test_the_recipe_trains(capsys):
    tiny.publish("llama")
    options = ["--data", answered()]
    assert main(["new", "--from", "source", *options, "--label", "answer", "-o", "m.tvmnet"]) == 0
    said = capsys.readouterr().err
    for words in ("generate", "prompts in 'question'", "chat template", "left out: 'id'", "LoRA"):
        assert words in said
    assert "tvmnet train m.tvmnet --data data.jsonl\n" in said

    def loss_after(*command):
        assert main([*command, *options, "--threads", "1"]) == 0
        capsys.readouterr()
        assert main(["eval", "build/m", *options, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["loss"]

    assert loss_after("train", "m.tvmnet", "--steps", "1") > loss_after("train", "m.tvmnet")


@pytest.mark.parametrize("kind", tiny.LANGUAGE_FAMILIES)
def test_only_adapters_train_and_the_head_has_none(kind):
    tiny.publish(kind)
    network = written({"rank": "3", "dropout": "0.25", "context": "20"})
    adapted = {name.rsplit(".", 2)[0] for name, one in network.parameters.items() if one.is_trained}
    dense = {node.path for node in network.nodes if node.layer.name == "dense"}
    assert adapted == dense - {"lm_head"} and not network.notes
    adapter = network.settings.adapter
    assert (adapter.rank, adapter.alpha, adapter.dropout) == (3, 6, 0.25)


def test_the_data_section_follows_from_the_file():
    def data(path, **options):
        section = written(data=path, **options).data
        return section.columns or (), section.label

    tiny.publish("qwen2")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert data(json_lines([{"messages": turns}] * 3)) == (("messages",), None)
    assert data(json_lines({"text": one} for one in TEXTS)) == (("text",), None)
    odd = tiny.write_table({'a "b"\n}': TEXTS, "c": OTHERS, "d": TEXTS})
    assert data(odd, label="c", ignore="d", header=True) == (('a "b"\n}',), "c")
    Path("book.txt").write_text("no yes " * 100)
    assert data("book.txt") == ((), None)
    assert written(data="book.txt").constants["context"] == 32


def test_context():
    assert choose_language_context([], 8192)[0] == choose_language_context([9], 8192)[0] == 512
    assert choose_language_context([600], 8192)[0] == 1024
    assert choose_language_context([2049], 8192)[0] == 2048
    assert choose_language_context([48] * 20 + [2049], 8192)[0] == 512
    assert choose_language_context([400] * 20 + [600], 8192)[0] == 1024
    assert choose_language_context([300] * 199 + [2049], 400) == (
        400,
        "0.5% of the samples are cut, and the source takes at most 400",
    )
    assert [choose_window(tokens, 8192)[0] for tokens in (5, 3000, 10**7)] == [8, 128, 512]


def test_refusals():
    tiny.publish("gpt2")
    tiny.publish("bert", "encoder")
    tiny.write_pictures()
    chat = json_lines([{"messages": [{"role": "assistant", "content": "Hello"}]}])
    for options, words in (
        ({"task": "classify"}, "(?s)a GPT-2 only generates text.*BERT"),
        ({"task": "generate", "source": "encoder"}, "(?s)a BERT does not generate text.*Llama"),
        ({"data": "pictures"}, "a language model learns from"),
        ({"data": chat}, "no chat template"),
    ):
        with pytest.raises(tvmnet.UserError, match=words):
            tvmnet.new("m.tvmnet", **{"source": "source"} | options)
    assert not Path("m.tvmnet").exists()
