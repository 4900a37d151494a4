"""The files that a language model learns from, in the forms that people have them."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from runtime import data
from runtime.data.options import Stated
from runtime.data.report import report
from runtime.data.survey import survey_language
from runtime.data.tokens import Tokenizer
from runtime.errors import UserError
from tests.data.language import CHATML, END, TEMPLATES, files, library, turns, write_lines
from tests.data.tokenizer import sentences

QUESTIONS, ANSWERS = sentences(20), [f'{text},\n"é"' for text in sentences(20, seed=1)]
PAIRS = list(zip(QUESTIONS, ANSWERS, strict=True))
ROWS = [{"question": q, "answer": a} for q, a in PAIRS]
CHATS = [{"messages": turns(q, a)} for q, a in PAIRS]


@pytest.fixture
def model(signature):
    def make(context=96, template=CHATML, **stated):
        lengths = {"T": (1, context)}
        return replace(
            signature(["T"], 320, tokens=320, target=["T"], lengths=lengths),
            per_sample=frozenset(lengths),
            tokenizer=Tokenizer.among(files(template), 1),
            data=Stated(**stated),
        )

    return make


@pytest.fixture
def lines(tmp_path):
    return lambda rows: write_lines(tmp_path / "data.jsonl", rows)


def pairs_of(dataset):
    """Each sample's inputs and targets."""
    each = (zip(*batch.ragged.values(), strict=True) for batch in dataset.batches(3))
    return [(x.tolist(), y.tolist()) for batch in each for x, y in batch]


def spelled(tokens):
    return library().decode([one for one in tokens if one >= 0], skip_special_tokens=False)


def test_each_position_has_the_next_token_of_an_answer(lines, model, train):
    opened = train(lines(ROWS), model(), label="answer")
    for (x, y), (question, answer) in zip(pairs_of(opened.train), PAIRS, strict=True):
        assert spelled(x).endswith(f"user\n{question}{END}\n<|start|>assistant\n{answer}")
        assert spelled(y) == answer + END
        assert all(target in (-100, after) for target, after in zip(y, x[1:], strict=False))
    assert (opened.reading.texts, opened.reading.labels) == (("question",), ("answer",))
    said = "\n".join(report(opened, model()))
    covered = sum(len(library().encode(answer + END)) for answer in ANSWERS)
    assert "the prompts in 'question' with the answers in 'answer'" in said
    assert f"each next token of the answers, {covered} of" in said


def share_gpt(question, answer):
    return [{"from": "human", "value": question}, {"from": "GPT", "value": answer}]


def in_parts(text):
    return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]


@pytest.mark.parametrize(
    "row",
    [
        lambda q, a: {"Prompt": q, "Completion": a},
        lambda q, a: {"instruction": q, "input": "", "output": a},
        lambda q, a: {"id": hash(q), "conversations": share_gpt(q, a)},
        lambda q, a: {"prompt": q, "messages": turns(in_parts(q), a, "a question with no answer")},
        lambda q, a: {"messages": json.dumps(turns(q, a)), "tools": None, "system": ""},
        lambda q, a: {"chat": turns(q, a), "source": q},
    ],
)
def test_well_known_formats_need_no_option(lines, model, train, row):
    wanted = train(lines(ROWS), model(), label="answer").train.fingerprint
    path = lines([row(*pair) for pair in PAIRS])
    assert train(path, model()).train.fingerprint == wanted
    found = survey_language(path)
    stated = model(columns=found.columns, label=found.label)
    assert train(path, stated).train.fingerprint == wanted


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig")),
        ("a.tsv", lambda frame, path: frame.to_csv(path, sep="\t", lineterminator="\r\n")),
        ("a.txt", lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16")),
        ("a.json", lambda frame, path: frame.to_json(path, orient="records", indent=2)),
    ],
)
def test_tables_give_the_same_samples(tmp_path, lines, model, train, name, write):
    stated = model(columns=["question"], label="answer")
    write(pd.DataFrame(ROWS).rename(columns=str.title), tmp_path / name)
    wanted = train(lines(ROWS), stated).train.fingerprint
    assert train(tmp_path / name, stated).train.fingerprint == wanted


def test_an_input_follows_its_instruction_and_a_system_column_is_a_turn(lines, model, train):
    rows = [{"system": "be good", "instruction": "why", "input": "my card", "output": 7}]
    wanted = train(lines([{"messages": turns("why\n\nmy card", "7", system="be good")}]), model())
    assert pairs_of(train(lines(rows), model()).train) == pairs_of(wanted.train)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {}, r"(?s)could be in 'question', 'answer'.*--label answer.*--columns"),
        ([{"q": q, "n": len(q)} for q in QUESTIONS], {}, "--label n"),
        ([{"instruction": "a", "output": "b", "text": "a b"}], {}, "--label output"),
        ([{**row, "context": row["answer"]} for row in ROWS], {"label": "answer"}, "--columns"),
        (ROWS, {"columns": "question,answer"}, "too many"),
        (ROWS, {"label": "answr"}, "did you mean 'answer'"),
        ([{"text": "a"}], {"label": "text"}, "no column holds prompts"),
        ([*ROWS, {"answer": "a"}], {"label": "answer"}, "line 21, column 'question': the field is"),
        ([{"prompt": turns("a"), "completion": "b"}], {}, "all the turns in one column"),
        ([{"q": q, "Agent reply": q} for q in QUESTIONS], {}, "--label 'Agent reply';"),
        ([{"messages": ["a", "b"]}], {}, "message 1 is 'a'"),
        ([{"messages": [{"role": "bot", "content": "a"}]}], {}, "the role 'bot'"),
        ([{"messages": [{"role": "user", "text": "a"}]}], {}, "message 1 has no 'content'"),
        ([{"messages": turns([{"type": "image"}], "a")}], {}, "something other than text"),
        ([{"messages": str(turns("a", "b"))}], {}, "not a list in JSON"),
        ([{"messages": turns("a")}], {}, "no sample has an answer"),
        ([{"text": "a"}, {"text": "\ud83d"}], {}, "line 2: .*half of a character"),
        ([{"image": [4, 5, 6], "labels": [-100, 5, 6]}], {}, "must be the token that follows"),
    ],
)
def test_mistakes_name_their_cause(lines, model, train, rows, options, message):
    with pytest.raises(UserError, match=message):
        train(lines(rows), model(), **options)


@pytest.mark.parametrize("template", [CHATML, None])
def test_a_row_with_an_empty_answer_is_left_out(lines, model, train, template):
    own = model(template=template, label="answer")
    wanted = pairs_of(train(lines(ROWS), own).train)
    odd = [*({"question": "a", "answer": one} for one in ("", " \n", None)), {"event": "closed"}]
    opened = train(lines([*ROWS, *odd]), own)
    assert pairs_of(opened.train) == wanted
    assert "4 of 24 samples are left out, with no answer (the first is line 21)" in opened.notes[0]


def test_a_conversation_with_no_turn_to_learn_is_left_out(lines, model, train):
    wanted = pairs_of(train(lines(CHATS), model()).train)
    odd = [{"messages": own} for own in ([], None, turns("a", None), turns("a", ""))]
    path = lines([{"event": "closed"}, *CHATS, *odd])
    opened = train(path, model())
    assert pairs_of(opened.train) == wanted
    assert "5 of 25 samples are left out, with no answer (the first is line 1)" in opened.notes[0]
    assert len(survey_language(path).lengths(model().language, 99)) == len(CHATS)
    ((_, y),) = pairs_of(train(lines([{"messages": turns("a", "", "b", "c")}]), model()).train)
    assert spelled(y) == f"c{END}"


@pytest.mark.parametrize("odd", [turns("\ud83d", "a"), [{"role": "bot", "content": "a"}]])
def test_all_unreadable_rows_are_counted(lines, model, train, odd):
    path = lines([*CHATS, *[{"messages": odd}] * 7])
    message = r"(?s)7 of the 27 samples checked.*line 21.*line 25[^\n]*\n  and 2 more"
    with pytest.raises(UserError, match=message):
        train(path, model())
    with pytest.raises(UserError, match=message):
        survey_language(path).lengths(model().language, 99)
    with pytest.raises(UserError, match="20 of the 20 samples checked"):
        train(lines([{"messages": odd}] * 50), model())


def test_a_refusal_has_its_line(lines, model, train):
    strict = model(template=TEMPLATES["a cue that no answer has, and a system turn required"])
    path = lines([{"messages": turns("a", "b", system="c")}, *CHATS])
    message = r"(?s)data.jsonl: 20 of the 21 .* line 2: the chat template refuses it: Start with a"
    with pytest.raises(UserError, match=message):
        train(path, strict)
    with pytest.raises(UserError, match=message):
        survey_language(path).lengths(strict.language, 100)


def test_later_files_go_by_the_reading_or_say_their_own_form(lines, model, train):
    reading = train(lines(ROWS), model(), label="answer").reading

    def scored(rows):
        return data.open_evaluation(lines(rows), model(), reading, data.Options())

    same, other = scored([{"text": "a", **row} for row in ROWS]), scored(CHATS)
    assert same.fingerprint == other.fingerprint
    with pytest.raises(UserError, match="there is no column 'answer', which the model reads"):
        scored([{"question": text} for text in QUESTIONS])


def test_what_is_cut_left_out_or_special_is_counted(lines, model, train):
    long = "é" * 3000
    contents = [("a", "b"), ("a", long), (long, "b"), (long, "c"), ("a",), (" ", f"a{END}")]
    path = lines({"messages": turns(*own)} for own in contents)
    opened = train(path, model(40))
    assert [len(x) == 40 for x, _ in pairs_of(opened.train)] == [False, True, False]
    at_context = "at the model's context of 40 tokens"
    assert [note.removeprefix(f"{path}: ") for note in opened.notes] == [
        f"1 of 6 samples is cut {at_context} (line 2)",
        f"2 of 6 samples are left out, with the answer wholly cut off {at_context} "
        "(the first is line 3)",
        "1 of 6 samples is left out, with no answer (line 5)",
        "1 of 6 samples is read with an empty prompt or turn, which is not learned (line 6)",
        f"1 of 6 samples is written with a special token such as '{END}', which is read as that "
        "token, as Transformers reads it (line 6)",
    ]
    with pytest.raises(UserError, match="every answer is wholly cut off"):
        train(path, model(8))


def test_the_surveys_lengths_are_the_contexts_that_cut_nothing(lines, model, train):
    path = lines(CHATS)
    lengths = survey_language(path).lengths(model().language, 1000)
    assert lengths == [len(x) for x, _ in pairs_of(train(path, model()).train)]
    assert not train(path, model(max(lengths))).notes
    assert "cut at" in train(path, model(max(lengths) - 1)).notes[0]


def test_held_out_samples_stay_so_in_any_form_and_order(lines, model, train):
    first = train(lines(ROWS), model(), label="answer", valid_fraction=0.25)
    later = train(lines(CHATS[::-1]), model(), first.reading, valid_fraction=0.25)
    assert len(first.valid) == 5
    assert sorted(pairs_of(later.valid)) == sorted(pairs_of(first.valid))


def test_a_templates_date_is_that_of_the_first_training(lines, model, train):
    dated = model(template=TEMPLATES["trimming, dated, with tools"])
    first = train(lines(CHATS), dated).reading
    assert first.date and not train(lines(CHATS), model()).reading.date
    later = train(lines(CHATS), dated, replace(first, date="1999-12-31"))
    assert "Year 1999" in spelled(pairs_of(later.train)[0][0])


def test_windows_make_each_token_of_a_text_a_target_once(tmp_path, model, train):
    text, path = "\n".join(ANSWERS), tmp_path / "book.txt"
    path.write_text(text, "utf-8-sig", newline="\r\n")
    opened, cut = train(path, model(16)), int(len(text) * 0.9)
    for dataset, part in ((opened.train, text[:cut]), (opened.valid, text[cut:])):
        inputs, targets = zip(*pairs_of(dataset), strict=True)
        assert set(map(len, inputs[:-1])) == {16}
        assert np.concatenate(inputs).tolist() == library().encode(part).ids[:-1]
        assert np.concatenate(targets).tolist() == library().encode(part).ids[1:]
    assert survey_language(path).lengths(model().language, 16) == [len(library().encode(text))]


def test_a_text_takes_a_few_bytes_for_each_character(tmp_path, model, train):
    path = tmp_path / "book.txt"
    size = path.write_text("\n".join(sentences(300)) * 60)
    tracemalloc.start()
    assert train(path, model()).train.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * size
