import csv
import json
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pytest

from runtime import data
from runtime.data.readers.dialect import Dialect
from runtime.data.request import Request
from runtime.errors import UserError
from runtime.executors.base import TARGET

CLEAN = "length,width,kind\n5.5,1200,oak\n-0.25,3,élm\n7,4.5,ash\n1,2,oak\n"
X = [[5.5, 1200], [-0.25, 3], [7, 4.5], [1, 2]]
Y = [1, 2, 0, 1]
BODY = CLEAN.split("\n", 1)[1]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def write(text, name="table [1]*.CSV", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 2).replace("ash\n", "ash\r\n").rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": EUROPEAN,
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("oak", '"oak" ', 1),
    "empty rows": "\n" + CLEAN.replace("élm\n", "élm\n\n  \n,,\n") + ",,\n\n",
    "trailing separators": each_line(lambda line: line + ",,,,"),
    "title": "Trees,,\nRows:,4,\n" + CLEAN,
    "title with commas": "Trees, north wood, spring\n\n" + CLEAN,
    "group names": "Size,,Answer\n" + CLEAN,
    "a data frame's index": ",length,width,kind\n" + "".join(f"9,{r}\n" for r in BODY.split()),
    "marks between thousands": EUROPEAN.replace("1200", "1.200"),
    "commas between thousands": CLEAN.replace("1200", '"1,200"'),
    "R's row names": "length,width,kind\n"
    + "".join(f'"{n}",{r}\n' for n, r in enumerate(BODY.split(), 1)),
    "R's write.table": '"length" "width" "kind"\n'
    + "".join(f'"tree {n}" {r.replace(",", " ")}\n' for n, r in enumerate(BODY.split())),
    "aligned by spaces": each_line(lambda line: "".join(f"{one:>9}" for one in line.split(","))),
    "spaces and a tab": each_line(lambda line: line.replace(",", "   ", 1).replace(",", "\t")),
    "typographic minus": EUROPEAN.replace("-", "\u2212"),
    "accents apart": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_as_people_save_it(table, signature, train, whole, text):
    opened = train(table(text), signature([2]))
    samples = whole(opened.train)
    assert (samples.x.tolist(), samples.y.tolist()) == (X, Y)
    assert opened.reading.columns == ("length", "width")
    assert opened.reading.classes == ("ash", "oak", "élm")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (BODY, {}),
        (CLEAN.replace(",", " "), {"separator": " "}),
        (CLEAN.replace("1200", '"1,200"'), {"decimal": "."}),
        (EUROPEAN.replace("1200", "1.200,0"), {"decimal": ","}),
        (EUROPEAN.replace("1200", "1\xa0200"), {"decimal": ","}),
        (CLEAN, {"encoding": "utf-16"}),
        (CLEAN, {"encoding": "cp1252"}),
        ("0,1,kind\n" + BODY, {"header": True}),
        (each_line(lambda line: line + ",note"), {"label": "Kind", "ignore": "4"}),
    ],
)
def test_options(table, signature, train, whole, text, options):
    path = table(text, encoding=options.get("encoding", "utf-8"))
    samples = whole(train(path, signature([2]), **options).train)
    assert (samples.x.tolist(), samples.y.tolist()) == (X, Y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Trees\n\n" + CLEAN.replace("\n7,", "\n\n,"), "row 7, column 'length': the cell is empty"),
        (CLEAN.replace("4.5", "n/a"), "row 4, column 'width': 'n/a' is not a finite number"),
        (CLEAN.replace("4.5", "1e99"), "row 4, column 'width': '1e99'"),
        ('a,b,y\n5,"1,200",oak\n', "row 2, column 'b': '1,200' could be 1200 or 1.2.*--decimal"),
        ("a;b;y\n850;2;oak\n1.200;4;ash\n", "'1.200' could be 1200 or 1.2.*--decimal"),
        ("a\tb\ty\n850\t2\toak\n1.234\t4\tash\n", "'1.234' could be 1234 or 1.234"),
        ("a;b;y\n" + "850;2;oak\n" * 300 + "1.200;4;ash\n", "'1.200' could be 1200"),
        (EUROPEAN.replace("1200", "1.25"), "row 2, column 'width'.*--decimal"),
        ('n,a,y\n"late,1,oak\n2,2,ash\n15",3,oak\n', "row 2 has a quote that does not enclose"),
        ("Class,a,b\n2,0,0\n", "another column is called 'Class'"),
        ("y,a,b\n2,0,0\n", "another column is called 'y'"),
        ("a,outcome,b\n2,0,0\n", "another column is called 'outcome'"),
        ("a,b,y\n1,2,0\n1,2,1\n1,2,nan\n", "row 4, column 'y': 'nan' is not a class number"),
        (CLEAN.replace("ash", "ash,9"), "row 4 has 4 cells, and the table 3"),
        (CLEAN.replace("ash", "ash,,,,,9"), "row 4 has 8 cells"),
        (CLEAN.replace(",ash", ""), "row 4, column 'kind': the label is empty"),
        (CLEAN.replace("ash", '"ash'), "row 4.*quote"),
        (BODY.replace(",oak", ",", 1), "row 1, column 3: the label is empty"),
        (CLEAN.replace("kind\n", "kind\ncm,cm,name\n"), "row 2.*one row of column names"),
        (CLEAN + "1,2,Oak\n", "row 6, column 'kind': 'Oak' and 'oak' look like one class"),
        (CLEAN.replace("ash", "oak."), "'oak.' and 'oak' look like one class"),
        (CLEAN.replace("ash", '"ash"x'), "row 4 has a quote that does not enclose its cell"),
        ("label,a,b\n2,0,0\n", "another column is called 'label'"),
        ("kind,a,b\noak,0,0\n", "row 2, column 'kind'.*\nhelp: .*tvmnet new --data.*--label"),
        ("oak,0,0\nash,1,1\n", "row 1, column 1: 'oak' is not a finite number\nhelp: .*new --data"),
        (CLEAN + "1,2,fir\n", "4 classes, and the model has room for 3"),
        ("a,b,y\n1,2,0\n1,2,7\n", "row 3, column 'y': label 7 is out of range"),
        ("a,b,y\n1,2,0\n1,2,NA\n", "row 3, column 'y': 'NA' is not a class number"),
        ("a,b,y\n1,2,0\n1,2,0.5\n", "row 3, column 'y': '0.5' is not a class number"),
        (CLEAN.replace("width", "length"), "columns 1 and 2 are both named 'length'"),
        (each_line(lambda line: "id," + line), "takes 2 numbers.*has 3.*--ignore"),
        ("2019,2020,kind\n" + BODY * 2, "row 1 could be column names or a sample"),
        ("0,1,2\n5,6,1\n", "row 1 could be column names or a sample"),
        ("length,width,kind\n", "a header and no rows"),
        ("\n,,\n", "the table is empty"),
    ],
)
def test_mistakes_are_located(table, signature, train, text, message):
    with pytest.raises(UserError, match=message):
        train(table(text), signature([2]))


def test_a_table_past_the_column_limit(table, signature, train):
    with pytest.raises(UserError, match="20,001 cells, and the limit is 20,000"):
        train(table("1," * 20_000 + "1\n"), signature([20_000]))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_is_known_by_its_mark(table, signature, train, whole, encoding):
    samples = whole(train(table("\ufeff" + CLEAN, encoding=encoding), signature([2])).train)
    assert (samples.x.tolist(), samples.y.tolist()) == (X, Y)


def test_another_encoding_is_named(table, signature, train):
    with pytest.raises(UserError, match=r"not utf-8 text.*--encoding"):
        train(table(CLEAN, encoding="cp1252"), signature([2]))


@pytest.fixture
def later(table, signature, train, whole):
    """Reads a table with what training on another has stored."""

    def read(text, opener=data.open_evaluation, first=CLEAN):
        stored = json.loads(json.dumps(train(table(first), signature([2])).reading.to_json()))
        description = data.Reading.from_stored(stored, {}, signature([2]), is_trained=True)
        return whole(opener(table(text), signature([2]), description, data.Options()))

    return read


def test_later_tables_use_the_stored_columns_and_classes(later):
    samples = later("Kind,note,WIDTH ,length\nélm,hello,2,1\n")
    assert (samples.x.tolist(), samples.y.tolist()) == ([[1, 2]], [2])


@pytest.mark.parametrize(
    "text", ["width,length\n2,1\n", "1,2\n", "1,2,fir\n", "length,width,kind\n1,2,\n"]
)
def test_prediction_needs_no_label(later, text):
    assert later(text, data.open_prediction).x.tolist() == [[1, 2]]


def test_a_header_is_passed_over_if_training_had_none(later):
    assert later(CLEAN, first=BODY).x.tolist() == X


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lenght,width,kind\n1,2,oak\n", "no column 'length'.*did you mean 'lenght'"),
        ("length,width,kind\n1,2,oaks\n", "row 2.*'oaks' is not a class .did you mean 'oak'"),
        ("1,2,3,oak\n", "cannot be matched by name"),
    ],
)
def test_later_mistakes(later, text, message):
    with pytest.raises(UserError, match=message):
        later(text)


@pytest.mark.parametrize(
    ("labels", "targets", "classes"),
    [
        ("2 0.0 2", [2, 0, 2], ()),
        ("10 9 1", [2, 1, 0], ("1", "9", "10")),
        ("0 -100", [0, -100], ()),
        ("00 02", [0, 2], ()),
        ("1 01 2", [1, 0, 2], ("01", "1", "2")),
        ("None 1 2", [2, 0, 1], ("1", "2", "None")),
        ("10.5 0.5 2.0", [2, 0, 1], ("0.5", "2.0", "10.5")),
    ],
)
def test_numbers_as_labels(table, signature, train, whole, labels, targets, classes):
    text = "a,y\n" + "".join(f"5,{label}\n" for label in labels.split())
    opened = train(table(text), signature([1]))
    assert (whole(opened.train).y.tolist(), opened.reading.classes) == (targets, classes)


def test_regression_takes_the_last_columns(table, signature, train, whole):
    opened = train(table("a,p,q\n1,2.5,3\n"), signature([1], target=[2], loss="mse"))
    assert whole(opened.train).y.tolist() == [[2.5, 3]]
    assert opened.reading.labels == ("p", "q")


def test_bce_takes_two_names_or_probabilities(table, signature, train, whole):
    model = signature([1], target=[1], loss="bce")
    assert whole(train(table("a,y\n1,yes\n2,no\n"), model).train).y.tolist() == [[1], [0]]
    assert whole(train(table("a,y\n1,0.25\n"), model).train).y.tolist() == [[0.25]]
    with pytest.raises(UserError, match=r"row 3.*'-1' is not a probability"):
        train(table("a,y\n1,1\n1,-1\n1,0\n"), model)
    coded = train(table("a,y\n1,2\n1,1\n"), model)
    assert (whole(coded.train).y.tolist(), coded.reading.classes) == ([[1], [0]], ("1", "2"))


def test_tokens_set_a_varying_length(table, signature, train):
    model = signature(["T"], tokens=5, lengths={"T": (1, 8)})
    (batch,) = train(table("a,b,c,y\n4,0,2,1\n"), model).train.batches(4)
    assert (batch.feeds["image"].tolist(), batch.sizes) == ([[4, 0, 2]], {"T": 3, "batch": 1})
    with pytest.raises(UserError, match=r"column 'b': '1\.5' is not a whole number from 0 to 4"):
        train(table("a,b,y\n4,1.5,1\n"), model)


def test_the_shipped_digits(signature, train, whole):
    path = Path(__file__).parents[2] / "specs" / "digits.csv"
    samples = whole(train(path, signature([1, 8, 8], 10)).train)
    expected = np.loadtxt(path, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(samples.x.reshape(1797, 64), expected[:, :64])
    np.testing.assert_array_equal(samples.y, expected[:, 64])


def test_stored_names_find_the_header_under_a_title_as_wide_as_the_table(later):
    samples = later("Trees, north wood, 2024\n" + CLEAN)
    assert (samples.x.tolist(), samples.y.tolist()) == (X, Y)


def test_samples_above_a_header_are_not_taken_for_a_title(later):
    with pytest.raises(UserError, match=r"row 5.*'length' is not a finite number"):
        later(BODY + CLEAN)


def test_spaces_between_thousands_need_no_decimal_mark(table, signature, train, whole):
    opened = train(table("a;b;y\n1 552;12\xa0000;oak\n"), signature([2]))
    assert whole(opened.train).x.tolist() == [[1552, 12000]]


def test_texts_of_equally_many_words_are_not_cut_at_their_spaces(table, signature):
    path = table("note,kind\n" + "".join(f"order {i} late,bad\n" for i in range(9)))
    request = Request(signature([2]), data.Reading(), data.Options(), "train")
    assert Dialect.detect(path, request).separator == ","


def test_the_decimal_mark_of_training_reads_later_tables(later):
    assert later("length;width;kind\n850;1.200;oak\n", first=EUROPEAN).x.tolist() == [[850, 1200]]
    assert later("length;width;kind\n0.5;1.200;oak\n", first=EUROPEAN).x[0, 1] == 1.2
    with pytest.raises(UserError, match="could be 1200"):
        later("length,width,kind\n850,1.200,oak\n", first=EUROPEAN)


@pytest.mark.parametrize("name", ["trees.data", "trees.txt"])
def test_a_table_under_another_suffix(table, signature, train, whole, name):
    assert whole(train(table(BODY.replace(",", "  "), name), signature([2])).train).x.tolist() == X


@pytest.mark.parametrize("note", ["a;b", "1|2", "x\ty", "3;4;5;6;7", "two words"])
def test_a_column_may_hold_another_separator(table, signature, train, whole, note):
    text = "length,width,kind,note\n" + "".join(f"{row},{note}\n" for row in BODY.split())
    assert whole(train(table(text), signature([2]), ignore="note").train).x.tolist() == X


def test_a_lone_column_may_have_decimal_commas(table, signature, whole):
    path = table("length\n1,5\n2\n3,25\n")
    dataset = data.open_prediction(path, signature([1]), data.Reading(), data.Options())
    assert whole(dataset).x.tolist() == [[1.5], [2], [3.25]]


@pytest.mark.parametrize("ordinary", [0, 300])
@pytest.mark.parametrize(
    "notes",
    [
        ['"arrived late', "ok", 'screen is 15"', "meh"],
        ["fine", '"Great" she said', "ok", '"open'],
        ['"two\nlines"', '"a\ttab"', '"""quoted"""', "ok"],
    ],
)
def test_quotes_between_tabs_lose_no_row(table, signature, train, whole, notes, ordinary):
    rows = [f"{note}\t{a}\t{a % 3}" for a, note in enumerate(["fine"] * ordinary + notes)]
    opened = train(table("\n".join(["note\ta\ty", *rows])), signature([1]), ignore="note")
    assert whole(opened.train).x.ravel().tolist() == list(range(len(rows)))


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("place", range(3))
def test_cells_of_several_lines_stay_whole(tmp_path, signature, train, whole, separator, place):
    notes = ["Speak:\nNay, 2, 3\n\nno more", 'one, 1\n2, "two", 3\nend', "a\nb\nc\nd", "plain"]
    rows = [["a", "y"], *([a, a % 3] for a in range(4))]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        for row, note in zip(rows, ["note", *notes], strict=True):
            csv.writer(file, delimiter=separator).writerow([*row[:place], note, *row[place:]])
    opened = train(tmp_path / "t.csv", signature([1]), ignore="note")
    assert whole(opened.train).x.ravel().tolist() == [0, 1, 2, 3]


def test_a_new_head_takes_the_column_that_is_left(table, signature, train):
    reading = train(table(CLEAN), signature([2])).reading.without_target(TARGET)
    assert train(table(CLEAN), signature([2]), reading).reading.labels == ("kind",)
    with pytest.raises(UserError, match="could be among 'kind', 'id'; name it with --label"):
        train(table(each_line(lambda line: line + ",id")), signature([2]), reading)


def test_a_table_is_read_with_no_named_copy(table, signature, train, tmp_path, monkeypatch):
    scratch, found, connect = tmp_path / "scratch", [], duckdb.connect
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(
        duckdb, "connect", lambda **given: found.append([*scratch.iterdir()]) or connect(**given)
    )
    train(table(CLEAN), signature([2]))
    assert found == [[]]


def test_a_later_file_may_spell_a_class_in_another_case_or_with_a_period(
    tmp_path, signature, train, whole
):
    (tmp_path / "a.csv").write_text("a,b,y\n1,2,oak\n2,3,ash\n3,1,elm\n")
    (tmp_path / "b.csv").write_text("a,b,y\n5,2,oak.\n6,3,ASH\n")
    opened = train(tmp_path / "a.csv", signature([2]), valid=tmp_path / "b.csv")
    assert whole(opened.valid).y.tolist() == [2, 0]
