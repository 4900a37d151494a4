"""A language model's tokens are Transformers', and its loss covers the answers."""

from datetime import datetime

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from runtime.data.language import Language, encoding
from runtime.data.language.examples import Answered, Conversation, messages_of
from runtime.data.tokens import Tokenizer
from runtime.errors import UserError
from tests.data.language import CHATML, END, EOS, ROLES, TEMPLATES, library, settings, turns
from tests.data.tokenizer import WORDS, sentences

KINDS = ["bytes", "pieces"]
ODD = [" ", "\n", "\n\n", "é", "中😀", "{{ 1 }}", "<b>&", END, "<|start|>assistant\n", "</think>"]


def language(template=CHATML, kind="bytes"):
    return Language(Tokenizer(library(kind).to_str().encode(), 1), settings(template))


def transformers(template, kind="bytes"):
    return PreTrainedTokenizerFast(tokenizer_object=library(kind), chat_template=template, **ROLES)


def encoded(ours, example, context=4000):
    (one,) = encoding.encode_examples([example], ours, context, datetime.now())
    return np.maximum(one.tokens, ~one.tokens).tolist(), (one.tokens >= 0).tolist()


def covered_text(ours, example):
    ids, is_covered = encoded(ours, example)
    return ours.tokenizer.library.decode(np.compress(is_covered, ids), skip_special_tokens=False)


def assert_alike(ours, theirs, messages, tools=None):
    wanted = theirs.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
    length = np.flatnonzero(wanted["assistant_masks"])[-1] + 1
    ids, is_covered = encoded(ours, Conversation(messages_of(messages), tools))
    assert ids == wanted["input_ids"][:length], messages
    assert is_covered == wanted["assistant_masks"][:length], messages


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_and_answers_are_transformers(name, kind):
    ours, theirs = language(TEMPLATES[name], kind), transformers(TEMPLATES[name], kind)
    random = np.random.default_rng(0)
    for _ in range(40):
        sizes = random.integers(0, 5, random.integers(2, 8))
        contents = ["".join(random.choice([*WORDS, *ODD], size)) for size in sizes]
        contents[1::2] = [one if one.strip() else f"{one}no" for one in contents[1::2]]
        has_system = "required" in name or random.random() < 0.5
        messages = turns(*contents, system="why not" if has_system else None)
        assert_alike(ours, theirs, messages)
        asking = messages[: 1 + has_system]
        wanted = theirs.apply_chat_template(asking, add_generation_prompt=True)["input_ids"]
        assert ours.prompt_ids(asking, chat=False) == wanted


def test_tool_calls_and_reasoning_are_answers():
    call = {"role": "assistant", "content": None, "tool_calls": [{"z": "é<", "a": 1}]}
    messages = [*turns("why"), call, {"role": "tool", "content": "3"}, *turns("", "not")[1:]]
    template = TEMPLATES["trimming, dated, with tools"]
    assert_alike(language(template), transformers(template), messages, [{"name": "<f>"}])
    with pytest.raises(UserError, match="tool calls, which the model's chat template would leave"):
        encoded(language(), Conversation(messages))

    template, messages = TEMPLATES["forgetting earlier thoughts"], turns("why", "not")
    messages[1]["reasoning"] = "a good day"
    assert_alike(language(template), transformers(template), messages)


def test_an_answer_of_weight_zero_is_only_read():
    messages = turns("why", "lost", "where", "my card")
    messages[1]["weight"] = 0
    assert covered_text(language(), Conversation(messages)) == f"my card{END}"


def test_a_template_with_no_end_token_gets_the_tokenizers():
    ours = language("{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}")
    assert covered_text(ours, Conversation(turns("a", "b", "c", "d"))) == f"b;d;{EOS}"
    assert ours.turn_end_tokens == ours.end_tokens == {1}
    assert language().turn_end_tokens == {1, library().token_to_id(END)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("example", "whole", "covered"),
    [
        (Answered("", "why?", "my card"), "why?\nmy card", "\nmy card"),
        (Answered("", "why?", " my card"), "why? my card", "my card"),
        (Answered("be good", "why?\n", "é"), "be good\n\nwhy?\né", "é"),
        (Answered("", "why?", f" é{EOS}"), "why? é", "é"),
        ("éa good day", "éa good day", "a good day"),
    ],
)
def test_without_a_template_a_text_ends_with_the_end_token(kind, example, whole, covered):
    ours, theirs = language(None, kind), transformers(None, kind)
    assert encoded(ours, example)[0] == [*theirs(whole)["input_ids"], theirs.eos_token_id]
    assert covered_text(ours, example).endswith(covered + EOS)
    assert "?" not in covered_text(ours, example)
    assert ours.prompt_ids(whole, chat=False) == theirs(whole)["input_ids"]
    assert ours.prompt_ids("", chat=False) == [theirs.bos_token_id]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_has_the_same_tokens_in_pieces(kind, monkeypatch):
    random = np.random.default_rng(0)
    text = "".join(random.choice([*sentences(20), *ODD, " " * 40], 1500))
    ours, wanted = language(None, kind), library(kind).encode(text).ids
    monkeypatch.setattr(encoding, "_CHARACTERS_AT_ONCE", 700)
    assert encoding.encode_text(text, ours).tolist() == wanted
    assert encoded(ours, text, context=30)[0] == wanted[:31]


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_gives_whole_characters_as_they_come(kind):
    ours, tokenizer = language(None, kind), library(kind)
    prompt = tokenizer.encode("my é").ids
    rest = tokenizer.encode(f"my é中 is  a 😀{END} good day").ids[len(prompt) :]
    pieces = list(ours.decode(rest, after=prompt))
    assert "my é" + "".join(pieces) == tokenizer.decode(prompt + rest)
    assert pieces[0] == "中" and "😀" in pieces
    assert next(ours.decode(iter(lambda: rest[-1], None)))
    halved = tokenizer.encode("day😀").ids[:-3]
    assert "".join(ours.decode(halved)) == tokenizer.decode(halved) == "day\ufffd"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("\n{% for %}", "cannot be read: line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses it: Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "fails: TypeError"),
        ("{{ messages.__class__.__mro__ }}", "fails: SecurityError"),
        ("{{ messages.append(1) }}", "fails: SecurityError"),
        ("{{ dict.update(messages[0], role='') }}", "fails: UndefinedError"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", "cannot have the attribute"),
        ("{% include 'pyproject.toml' %}", "fails: TypeError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "fails: RecursionError"),
        ("{% for a in range(9999) %}{% for b in 'x' * 99 %}{% endfor %}{% endfor %}", "more work"),
        ("{{ 'x' * 10 ** 7 }}", "more work"),
        ("{{ 9 ** 9999999 }}", "more work"),
        ("{{ messages[0].content }}", "does not write each of them once"),
        ("{% for m in messages %}{{ m.content | length }} {{ m.content }}{% endfor %}", "depends"),
    ],
)
def test_a_template_that_misbehaves_is_an_error(template, message):
    with pytest.raises(UserError, match=f"sample 0: .*{message}"):
        encoded(language(template), Conversation(turns("why", "not")))
