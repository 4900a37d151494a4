"""Tables of texts, as programs and people write them."""

import json
from dataclasses import replace

import pytest

from runtime import data
from runtime.data.options import Stated
from runtime.data.readers import text_tables
from runtime.data.tokens import Tokenizer
from runtime.errors import UserError
from tests.data.tokenizer import library, sentences

TEXTS = ["Where is my card?", 'It says "no", why', " Two\nlines; é 日本語 🙂", "", "Top up, how"]
LABELS = ["card", "money", "card", "money", "card"]


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def table(separator=",", end="\n", header=("text", "label")):
    rows = zip(map(quoted, TEXTS), LABELS, strict=True)
    return "".join(separator.join(row) + end for row in [*filter(None, [header]), *rows])


def read(tmp_path, content, name="a.csv", known=(), encoding="utf-8", **options):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return text_tables.read(tmp_path / name, data.Options(**options), known)


@pytest.mark.parametrize("known", [(), ["LABEL"]])
@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        *((table(separator), "utf-8") for separator in (",", ";", "\t", "|", ", ")),
        (table(end="\r\n"), "utf-8-sig"),
        (table("\t", "\r\n"), "utf-16"),
        (table(end="\n\n") + ",\n", "utf-8"),
        ("Tickets,\nExported on 3 May, 2024\n\n" + table(), "utf-8"),
        ("sep=;\n" + table(";"), "utf-8"),
        (table(end=",,\n"), "utf-8"),
    ],
)
def test_forms_of_one_table(tmp_path, content, encoding, known):
    found = read(tmp_path, content, known=known, encoding=encoding)
    assert (found.names, found.gaps) == (["text", "label"], [])
    assert list(map(list, found.columns)) == [TEXTS, LABELS]


def test_a_table_with_no_header(tmp_path):
    found = read(tmp_path, table(header=None))
    assert (found.heading.header, list(map(list, found.columns))) == (None, [TEXTS, LABELS])


def test_bare_quotes_between_tabs_are_characters(tmp_path):
    texts = ['"Never again', 'a 5" disk', '"Good" is too much', 'so they say"', "plain"]
    rows = "".join(f"{text}\t{label}\n" for text, label in zip(texts, LABELS, strict=True))
    assert list(read(tmp_path, f"text\tlabel\n{rows}", "a.tsv").columns[0]) == texts


def test_a_lone_column_needs_no_quotes_for_its_commas(tmp_path):
    found = read(tmp_path, 'text\nWell, then\n\n""\n"a,\nb"\nno, no, no\n')
    assert (list(found.columns[0]), found.gaps) == (["Well, then", "", "a,\nb", "no, no, no"], [1])


def test_a_text_may_be_as_long_as_a_book(tmp_path):
    assert len(read(tmp_path, f"text,label\n{'a ' * 200_000},b\n").columns[0][0]) == 400_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table() + "Well, then,card\n", "row 7 has 3 cells, and the table 2; put quotes around"),
        (table() + '"Never again,card\nthe next,card\n', "row 7 has a quote that does not enclose"),
        ("text,label\n", "a header and no rows"),
        ("apple\npear\nplum\n", "row 1 could be column names or a sample"),
        ("How can we help?\nWhere is my card?\nIt is lost, I think\n", "--header or --no-header"),
        ("thanks\nWhere is my card?\nMy PIN is blocked again\n", "--header or --no-header"),
        ("What broke?,Since when?\nMy card did.,Since I lost it.\n", "--header or --no-header"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


@pytest.fixture
def classifier(signature):
    def make(**stated):
        plain = signature({"ids": ["n"]}, 2, tokens=40, lengths={"n": (1, 12)})
        tokenizer = Tokenizer(library().to_str().encode())
        return replace(plain, per_sample={"n"}, tokenizer=tokenizer, data=Stated(**stated))

    return make


def json_lines(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_json_lines_and_csv_give_the_same_samples(tmp_path, classifier, train):
    (tmp_path / "a.csv").write_text(table())
    lines = json_lines(tmp_path / "a.jsonl", label=LABELS, tags=[[1]] * 5, text=TEXTS)
    one, other = (train(path, classifier()) for path in (tmp_path / "a.csv", lines))
    assert one.train.fingerprint == other.train.fingerprint
    assert (other.reading.texts, other.reading.classes) == (("text",), ("card", "money"))


def test_options_win_over_the_spec(tmp_path, classifier, train):
    path = json_lines(tmp_path / "a.jsonl", a=TEXTS, b=TEXTS[::-1], c=LABELS, d=[0, 1, 0, 1, 0])
    model = classifier(columns=["a"], label="c", holdout=0.4, ignore=["absent"])
    stated = train(path, model)
    assert (stated.reading.texts, stated.reading.labels, len(stated.valid)) == (("a",), ("c",), 2)
    given = train(path, model, columns="b,a", label="d", valid_fraction=0)
    assert (given.reading.texts, given.reading.labels, given.valid) == (("b", "a"), ("d",), None)
    later = data.open_evaluation(path, model, given.reading, data.Options())
    assert later.fingerprint == given.train.fingerprint


def test_a_column_that_the_spec_names_must_be_there_to_train(tmp_path, classifier, train):
    path = json_lines(tmp_path / "a.jsonl", body=TEXTS, kind=LABELS)
    with pytest.raises(UserError, match="no column 'text', which the model reads its texts from"):
        train(path, classifier(columns=["text"]))
    with pytest.raises(UserError, match="no column 'label', which the spec's `label` names"):
        train(path, classifier(label="label"))


def test_stated_classes_keep_their_order(tmp_path, classifier, train):
    model = classifier(classes=["money", "card"])
    reading = data.Reading().with_stated_classes(model)
    opened = train(json_lines(tmp_path / "a.jsonl", text=TEXTS, label=LABELS), model, reading)
    assert next(opened.train.blocks())["<target>"].tolist() == [1, 0, 1, 0, 1]
    with pytest.raises(UserError, match="line 2, column 'label': 'loan' is not a class"):
        train(
            json_lines(tmp_path / "a.jsonl", text=TEXTS[:2], label=["card", "loan"]), model, reading
        )


def test_a_text_and_its_copies_lie_on_one_side(tmp_path, classifier, train):
    texts = sentences(100)
    copies = [f" {text.upper()}" for text in texts]
    path = json_lines(tmp_path / "a.jsonl", text=texts + copies, label=[0] * 100 + [1] * 100)
    held = set(train(path, classifier(), valid_fraction=0.2).valid.indices.tolist())
    assert len(held) == 40
    assert held == {(index + 100) % 200 for index in held}


@pytest.fixture
def predicted(tmp_path, classifier, train):
    """The data set that a file gives to a model that was trained on the columns text, label."""
    model, path = classifier(), tmp_path / "new.csv"
    reading = train(json_lines(tmp_path / "a.jsonl", text=TEXTS, label=LABELS), model).reading

    def open_rows(rows, **options):
        path.write_text("".join(",".join(map(quoted, row)) + "\n" for row in rows))
        return data.open_prediction(path, model, reading, data.Options(**options))

    return open_rows


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "code", ["2027-01-0{} 10:00", "Jan {}, 2027 9:00 PM", "2027/01/0{} 9:00 AM EST", "T-{}", "{}"]
)
def test_the_cells_show_the_texts_and_the_header(predicted, code, order, has_header):
    texts = sentences(6)
    rows = [("Ticket", "What can we help you with?")] * has_header
    rows += [(code.format(number), text) for number, text in enumerate(texts, 1)]
    found = predicted([row[::order] for row in rows])
    assert found.fingerprint == predicted([["text"], *zip(texts)]).fingerprint
    column = repr(rows[0][1]) if has_header else 2 if order == 1 else 1
    role = "the header" if has_header else "a sample"
    assert found.notes[0] == (
        f"the texts were read from column {column}, and the first row was taken as {role}"
    )


def test_labels_in_the_place_of_the_texts_are_passed_over(predicted):
    texts = sentences(5)
    found = predicted(zip(LABELS, texts, strict=True))
    assert found.fingerprint == predicted([["text"], *zip(texts)]).fingerprint


def test_dates_are_texts_only_if_an_option_says_so(predicted):
    rows = [["When"], ["2027-01-01"], ["2027-01-02"]]
    with pytest.raises(UserError, match="no column of 'When' holds texts"):
        predicted(rows)
    assert len(predicted(rows, columns="When")) == 2
