import pytest
from PIL import Image

from runtime.data.survey import survey
from runtime.errors import UserError

TEXTS = ["Where is my card?", 'It says "declined", why', "Two\nlines of text", "How do I top up"]
QUOTED = ["Where is my card?", '"It says ""declined"", why"', '"Two\nlines of text"', TEXTS[3]]
LABELS = ["card", "payment", "card", "payment"]


def table(tmp_path, content, name="data.csv"):
    (tmp_path / name).write_text(content)
    return tmp_path / name


def rows(*columns, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in zip(*columns, strict=True))


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("above", ["", "Support tickets\n\n"])
def test_texts_and_their_classes(tmp_path, separator, above):
    columns = ["id", 7, 8, 9, 10], ["body", *QUOTED], ["intent", *LABELS]
    found = survey(table(tmp_path, above + rows(*columns, separator=separator)))
    assert (found.kind, found.samples, found.texts) == ("table", 4, {"body": TEXTS})
    assert (found.label, found.classes, found.are_numbers) == ("intent", ("card", "payment"), False)
    assert found.left_out == ("id",)


def test_labels_that_are_numbers(tmp_path):
    stars = survey(table(tmp_path, rows(["stars", 1, 5, 1, 2], ["text", *QUOTED])))
    assert (stars.label, stars.classes, stars.are_numbers) == ("stars", ("1", "2", "5"), True)
    scores = survey(table(tmp_path, rows(["text", *QUOTED], ["score", 0.5, 1, 2.5, 3])))
    assert (scores.label, scores.classes, scores.are_numbers) == ("score", (), True)


def test_a_column_that_never_changes_is_no_label(tmp_path):
    columns = ["text", *QUOTED], ["intent", *LABELS], ["state", *["checked"] * 4]
    assert survey(table(tmp_path, rows(*columns))).label == "intent"


def test_pairs_have_no_label(tmp_path):
    found = survey(table(tmp_path, rows(["a", *QUOTED], ["b", *QUOTED[::-1]])))
    assert (found.texts, found.label) == ({"a": TEXTS, "b": TEXTS[::-1]}, None)


def test_a_table_with_no_header(tmp_path):
    found = survey(table(tmp_path, rows(LABELS, QUOTED)))
    assert (found.texts, found.label) == ({"column 2": TEXTS}, "column 1")


def test_a_label_that_could_be_either_column_is_asked_for(tmp_path):
    path = table(tmp_path, rows(["stars", 1, 5, 1, 2], ["intent", *LABELS], ["text", *QUOTED]))
    with pytest.raises(UserError, match="among 'stars', 'intent'; name it with --label"):
        survey(path)
    assert survey(path, "INTENT").left_out == ("stars",)
    assert survey(path, ignore="intent").label == "stars"


def test_json_lines(tmp_path):
    lines = '{"text": "How do I top up", "label": 1, "tags": []}\n\n{"label": 0, "text": ""}\n'
    found = survey(table(tmp_path, lines, "data.jsonl"))
    assert (found.texts, found.classes) == ({"text": ["How do I top up", ""]}, ("0", "1"))


def test_images(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "train/dog/2.png", "test/cat/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(tmp_path / name)
    found = survey(tmp_path)
    assert (found.kind, found.samples, found.classes) == ("images", 3, ("cat", "dog"))
    assert found.has_validation_part


ROWS = range(40)
PROSE = [f"Could you tell me about item {i} please" for i in ROWS]
OTHER_PROSE = [f"It is on shelf {i} by the door" for i in ROWS]
CODES = [i % 4 for i in ROWS]
KINDS = ["abcd"[i % 4] for i in ROWS]
SENTENCES = [f"The customer asks about topic {kind}" for kind in KINDS]
PEOPLE = [f"Anna Maria Smith{i}" for i in ROWS]
TERMS = [f"word{i}" for i in ROWS]


def table_of(tmp_path, columns):
    return table(tmp_path, rows(*([name, *cells] for name, cells in columns.items())))


@pytest.mark.parametrize(
    ("columns", "texts", "label"),
    [
        ({"id": ROWS, "text": PROSE, "category_id": CODES}, ["text"], "category_id"),
        ({"text": PROSE, "queue_id": CODES}, ["text"], "queue_id"),
        ({"no": ROWS, "text": PROSE, "queue": KINDS}, ["text"], "queue"),
        ({"text": PROSE, "intent": SENTENCES}, ["text"], "intent"),
        ({"text": PROSE, "reason": SENTENCES}, ["text"], "reason"),
        ({"category": KINDS, "text": PROSE, "agent": KINDS}, ["text"], "category"),
        ({"text": PROSE, "label": CODES, "label_text": SENTENCES}, ["text"], "label"),
        ({"customer": PEOPLE, "text": PROSE, "label": KINDS}, ["text"], "label"),
        ({"from": PEOPLE, "Review Text": PROSE, "label": KINDS}, ["Review Text"], "label"),
        ({"customer": PEOPLE, "wish": PROSE, "label": KINDS}, ["wish"], "label"),
        ({"name": PEOPLE, "label": KINDS}, ["name"], "label"),
        ({"query": TERMS, "passage": PROSE}, ["query", "passage"], None),
    ],
)
def test_what_a_table_makes_plain(tmp_path, columns, texts, label):
    found = survey(table_of(tmp_path, columns))
    assert (list(found.texts), found.label) == (texts, label)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"queue": KINDS, "text": PROSE, "agent": KINDS}, "'queue', 'agent'; name it with --label"),
        ({"text": PROSE, "intent": KINDS, "score": CODES}, "'intent', 'score'; name it"),
        ({"from": PEOPLE, "wish": PROSE, "label": KINDS}, "1 and 2; name one with --columns"),
        ({"text": PROSE, "notes": OTHER_PROSE, "label": KINDS}, "--columns"),
        ({"query": SENTENCES, "passage": PROSE, "label": CODES}, "--columns"),
        ({"text": PROSE, "label": ["Oak", *["oak", "ash", "elm"] * 13]}, "row 2.*'Oak' and 'oak'"),
        ({"text": PROSE, "label": ["a", "", *KINDS[2:]]}, "row 3.*fill it in, or remove the row"),
    ],
)
def test_what_it_leaves_in_doubt(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        survey(table_of(tmp_path, columns))
