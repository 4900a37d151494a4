"""Tables as they come: what `survey_table` finds, and what a spec that lists columns is fed."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from runtime import data
from runtime.data import spool
from runtime.data.options import Stated
from runtime.data.readers import cells, json_lines, parquet
from runtime.data.slots import Slot
from runtime.data.survey import survey as survey_texts
from runtime.data.tables import dates, survey, values
from runtime.data.tables.layout import Layout
from runtime.data.tables.legend import legend
from runtime.data.tables.survey import survey_table
from runtime.errors import UserError

SALES = """\
id,price,share,member,sold,town,note,kind
1,"$1,200.50",10%,yes,2024-03-01,Leeds,"A fine, old house",oak
2,$300,20%,no,2024-03-02 18:30,York,a fine view,ash
3,NA,30%,YES,,leeds,,oak
4,($100),?,no,2024-12-31,York,old and damp,elm
5,$500,50%,,2024-03-05,Hull,fine,ash
"""
LAYOUT = Layout(("price", "share"), ("member",), ("sold",), ("price",), ("town",), ("note",))
NUMBERS = [
    [1200.5, 10, 1, 19783, 61, 1, 4, 0, 0],
    [300, 20, 0, 19784 + 18.5 / 24, 62, 2, 5, 18.5, 0],
    [400, 30, 1, 19785.5 + 9.25 / 24, 63.5, 3.5, 2.5, 0, 1],
    [-100, 25, 0, 20088, 366, 31, 1, 0, 0],
    [500, 50, 0.5, 19787, 65, 5, 1, 0, 0],
]
# The words that come twice are "fine", "a" and "old".
WORDS = [[2, 1, 3], [2, 1, 0], [0, 0, 0], [3, 0, 0], [1, 0, 0]]
FRAME = pd.DataFrame(
    {
        "id": range(1, 6),
        "price": [1200.5, 300, None, -100, 500],
        "share": ["10%", "20%", "30%", None, "50%"],
        "member": [True, False, True, False, None],
        "sold": pd.to_datetime(
            ["2024-03-01", "2024-03-02 18:30", None, "2024-12-31", "2024-03-05"], format="ISO8601"
        ),
        "town": pd.Categorical(["Leeds", "York", "leeds", "York", "Hull"]),
        "note": ["A fine, old house", "a fine view", None, "old and damp", "fine"],
        "kind": ["oak", "ash", "oak", "elm", "ash"],
    }
)


@pytest.fixture
def model(signature):
    def described(layout=LAYOUT, label="kind", rows=9, **loss):
        inputs = {
            "numbers": Slot("numbers", False, (layout.width,)),
            "categories": Slot("categories", True, (len(layout.categories),), rows),
            "words": Slot("words", True, (len(layout.texts), 3), rows),
        }
        return replace(
            signature([1], layers=("dense",), **loss),
            inputs=tuple(slot for role, slot in inputs.items() if layout.feeding(role)),
            data=Stated(label=label, layout=layout),
        )

    return described


@pytest.fixture
def table(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def unscaled(dataset):
    (feeds,) = dataset.source.read(iter([np.asarray(dataset.indices)]))
    return feeds


def stored(opened, signature):
    kept = json.loads(json.dumps(opened.reading.to_json()))
    return data.Reading.from_stored(kept, opened.reading.files, signature, is_trained=True)


def write_parquet(path):
    import duckdb

    frame = FRAME.astype({"share": object, "note": object, "kind": object, "town": object})
    duckdb.from_df(frame).write_parquet(str(path))


def write_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Sales"]]).to_excel(book, sheet_name="Data", header=False, index=False)
        FRAME.to_excel(book, sheet_name="Data", startrow=2, index=False)
        pd.DataFrame([["by hand"]]).to_excel(book, sheet_name="Notes")


EUROPEAN = """\
id;price;share;member;sold;town;note;kind
1;1.200,50 €;10 %;Y;01.03.2024;Leeds;A fine, old house;oak
2;300 €;20 %;N;02.03.2024 18:30;York;a fine view;ash
3;-;30 %;Y;n/a;LEEDS;;oak
4;-100 €;;N;31.12.2024;York;old and damp;elm
5;500 €;50 %;;05.03.2024;Hull;fine;ash
"""
AMERICAN = re.sub(r"2024-(..)-(..)", r"\1/\2/24", SALES).replace("18:30", "6:30 PM")
WRITERS = {
    "sales.csv": lambda path: path.write_text(SALES),
    "european.csv": lambda path: path.write_text(EUROPEAN),
    "american [1]*.csv": lambda path: path.write_text("Sales\n\n" + AMERICAN + ",,,,,,,\n"),
    "pandas.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "sales.jsonl": lambda path: FRAME.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "sales [1]*.parquet": write_parquet,
    "sales.xlsx": write_workbook,
    "frame": None,
}


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_samples(model, train, tmp_path, monkeypatch, name, in_pieces):
    for module in (cells, json_lines, parquet) if in_pieces else ():
        monkeypatch.setattr(module, "_PIECE", 70 if module is cells else 16)
        monkeypatch.setattr(spool, "_MOST_BYTES", 20)
    if WRITERS[name]:
        WRITERS[name](tmp_path / name)
    options = {"day_first": False} if in_pieces and name.startswith("american") else {}
    opened = train(tmp_path / name if WRITERS[name] else data.Given(FRAME, ""), model(), **options)
    feeds = unscaled(opened.train)
    assert_allclose(feeds["numbers"], NUMBERS, rtol=1e-12)
    assert feeds["categories"].tolist() == [[1], [2], [1], [2], [0]]
    assert feeds["words"][:, 0].tolist() == WORDS
    assert opened.reading.classes == ("ash", "elm", "oak")
    (tmp_path / "clean.csv").write_text(SALES)
    assert_array_equal(opened.train.hashes, train(tmp_path / "clean.csv", model()).train.hashes)


def test_only_the_training_rows_are_learned_from(model, train, table, whole):
    rows = "".join(f"{n**2},t{n // 2},{n}\n" for n in range(40))
    signature = model(Layout(("a",), categories=("b",)), "y", 99, target=[1], loss="mse")
    opened = train(table("a,b,y\n" + rows), signature, valid_fraction=0.25)
    own = np.asarray(opened.train.indices)
    low, median, high = np.quantile(own**2, [0.25, 0.5, 0.75])
    held = whole(opened.valid)
    assert_allclose(held.x[:, 0], (opened.valid.indices**2 - median) / (high - low), rtol=1e-6)
    assert_allclose(held.y[:, 0], (opened.valid.indices - own.mean()) / own.std(), rtol=1e-5)
    assert not held.feeds["categories"].any()
    twice = [f"t{n}" for n in range(20) if {2 * n, 2 * n + 1} <= set(own)]
    assert opened.reading.table.categories == (tuple(sorted(twice)),)

    shuffled = table("b,y,a\n" + "".join(f"t{n // 2},{n},{n**2}\n" for n in range(39, -1, -1)))
    again = train(shuffled, signature, stored(opened, signature), valid_fraction=0.25)
    assert sorted(39 - again.valid.indices) == sorted(opened.valid.indices)
    assert again.reading.table == opened.reading.table


def test_a_test_set_has_no_held_out_part_for_a_row_that_is_equal_by_chance(model, train, table):
    def rows(numbers):
        return table("a,y\n" + "".join(f"{n},1\n" for n in numbers))

    signature = model(Layout(("a",)), "y")
    opened = train(rows(range(400)), signature, valid_fraction=0.5)
    for count, expected in ((1, 0), (9, 9)):
        path = rows([*opened.valid.indices[:count], *range(400, 600)])
        dataset = data.open_evaluation(path, signature, opened.reading, data.Options())
        assert len(data.held_out_part(dataset, signature, opened.reading) or ()) == expected


def test_a_small_embedding_gets_the_commonest_categories(model, train, table):
    rows = "".join(f"{a},{b},1\n" for a, b in zip("ppqqqrrrr", "xxxxxxxzz", strict=True))
    opened = train(table("a,b,y\n" + rows), model(Layout(categories=("a", "b")), "y", rows=5))
    assert opened.reading.table.categories == (("q", "r"), ("x",))
    assert unscaled(opened.train)["categories"][[0, 2, 8]].tolist() == [[0, 4], [2, 4], [3, 1]]


def test_training_sees_unknown_categories_and_resumes_alike(model, train, table, joined):
    rows = "u,v,0\nw,x,1\n" * 2000
    dataset = train(table("a,b,y\n" + rows), model(Layout(categories=("a", "b")), "y")).train
    seen = joined(dataset.shuffled(50, seed=1, epoch=0)).x
    assert_allclose((seen == [0, 1]).mean(axis=0), 0.01, atol=0.005)
    assert_array_equal(joined(dataset.shuffled(50, seed=1, epoch=0, start=7)).x, seen[350:])
    assert joined(dataset.batches(50)).x.min() == 2


@pytest.fixture
def later(model, train, table):
    reading = stored(train(table(SALES), model()), model())
    return lambda text, opener=data.open_prediction, signature=None: opener(
        table(text), signature or model(), reading, data.Options()
    )


def test_a_later_table_goes_through_what_was_learned(later):
    dataset = later("NOTE,town,sold,member,share,price\nnew and old,Paris,2024-03-01,maybe,1%,\n")
    feeds = unscaled(dataset)
    assert feeds["numbers"].tolist() == [[400, 1, 0.5, 19783, 61, 1, 4, 0, 1]]
    assert (feeds["categories"].tolist(), feeds["words"].tolist()) == ([[0]], [[[0, 0, 3]]])
    assert re.search("'maybe' in column 'member'.*'paris'.*unknown in 'town'", str(dataset.notes))


def test_rows_without_a_label_are_left_out_but_predicted(later):
    text = SALES.replace("view,ash", "view,NA").replace(",,oak", ",,")
    dataset = later(text, data.open_evaluation)
    assert unscaled(dataset)["numbers"][:, 0].tolist() == [1200.5, -100, 500]
    assert dataset.notes[0] == "2 rows have no label and are left out, the first being row 3"
    assert len(later(text)) == 5
    with pytest.raises(UserError, match="row 5, column 'kind': 'fir' is not a class"):
        later(text.replace("elm", "fir"), data.open_evaluation)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("$500", "ask", "row 6, column 'price': 'ask' is not a number\nhelp: .*`missing`"),
        ("$500", "inf", "row 6, column 'price': 'inf' is not a finite number"),
        ("$500", "€500", "row 6, column 'price': '€500' is in €, .* in training are in \\$"),
        ("50%", '"5,5%"', "row 6, column 'share': '5,5%' has another decimal mark"),
        ("2024-03-05", "2024-02-30", "row 6, column 'sold': '2024-02-30' is not a date"),
        ("2024-03-05", "05/03/2024", "row 6, column 'sold'.*--day-first or --no-day-first"),
        ("town", "twon", "no column 'town', which the spec reads .did you mean 'twon'"),
    ],
)
def test_mistakes_name_their_cell_and_cause(later, monkeypatch, old, new, message):
    monkeypatch.setattr(cells, "_PIECE", 70)
    with pytest.raises(UserError, match=message):
        later(SALES.replace(old, new))


def test_trained_weights_refuse_other_columns(later, model):
    with pytest.raises(UserError, match=r"other columns .* input 'numbers'.*\n.*--reinit"):
        later(SALES, signature=model(replace(LAYOUT, numbers=("share", "price"))))
    with pytest.raises(UserError, match="sizes for input 'categories'"):
        later(SALES, signature=model(rows=2))


def test_the_order_of_day_and_month_is_remembered(model, train, table):
    signature = model(Layout(dates=("on",)), "y")
    reading = stored(train(table("on,y\n25/12/2023,1\n01/02/2024,0\n"), signature), signature)
    dataset = data.open_prediction(table("on\n03/01/2024\n"), signature, reading, data.Options())
    assert unscaled(dataset)["numbers"][0, [0, 2]].tolist() == [19725, 3]


def percent_rows(numbers, form):
    return "a,y\n" + "".join(f"{form(n)},{form(n)}\n" for n in numbers)


FORMS = {"signed": "{}%".format, "whole": str, "share": lambda n: n / 100}


@pytest.mark.parametrize("numbers", [[12], [0, 0.5, *range(1, 99)]])
@pytest.mark.parametrize(
    ("first", "then"),
    [("signed", "share"), ("signed", "whole"), ("share", "signed"), ("whole", "signed")],
)
def test_percents_come_in_the_unit_of_training(model, train, table, first, then, numbers):
    signature = model(Layout(("a",)), "y", target=[1], loss="mse")
    opened = train(table(percent_rows(np.arange(0, 100, 0.25), FORMS[first])), signature)
    path, reading = table(percent_rows(numbers, FORMS[then]).upper()), stored(opened, signature)
    dataset = data.open_evaluation(path, signature, reading, data.Options())
    further = train(path, signature, reading)
    for feed in (*unscaled(dataset).values(), *unscaled(further.train).values()):
        assert_allclose(feed.ravel(), np.divide(numbers, 100 if first == "share" else 1))
    assert "is read as" in dataset.notes[0]
    assert further.reading.table == reading.table


def test_percents_in_doubt_are_refused(model, train, table):
    signature = model(Layout(("a",)), "y", target=[1], loss="mse")
    reading = train(table(percent_rows([0.2, 0.5, 30, 80], FORMS["signed"])), signature).reading
    with pytest.raises(UserError, match=r"row 3, column 'a': 0.5 could be 0.5% or 50%"):
        data.open_prediction(table("a\n7%\n0.5\n"), signature, reading, data.Options())
    mixed = train(table("a,y\n10%,1\n0.2,2\n30%,3\n"), signature)
    assert unscaled(mixed.train)["numbers"].ravel().tolist() == [10, 20, 30]


def test_dates_are_held_within_those_of_training(model, train, table):
    def parts(day, reading):
        path = table(f"on\n{day}\n")
        return unscaled(data.open_prediction(path, signature, reading, data.Options()))["numbers"]

    signature = model(Layout(dates=("on",)), "y")
    first = table("on,y\n2024-01-01,0\n2024-01-10,1\n2024-01-28,0\n")
    reading = stored(train(first, signature), signature)
    assert parts("2024-03-15 09:00", reading).tolist() == [[19750, 10, 15, 4, 0]]
    reading = train(table("on,y\n2025-01-01,0\n"), signature, reading).reading
    assert parts("2024-03-15", reading).tolist() == [[19797, 10, 15, 4, 0]]
    entry = legend(reading, signature)["inputs"]["numbers"]["entries"][0]
    assert (entry["least"], entry["most"]) == (19723, 20089)


def test_an_encoding_is_remembered_for_files_that_are_not_utf_8(model, train, tmp_path):
    signature, path = model(Layout(categories=("a",)), "y"), tmp_path / "t.csv"
    text = "a,y\nKöln,0\nKöln,1\n"
    path.write_text(text, "cp1252")
    reading = stored(train(path, signature, encoding="cp1252"), signature)
    for encoding in ("cp1252", "utf-8", "utf-16"):
        path.write_text(text, encoding)
        dataset = data.open_prediction(path, signature, reading, data.Options())
        assert unscaled(dataset)["categories"].tolist() == [[1], [1]]


def test_a_spec_may_say_how_its_training_file_is_written(model, train, tmp_path):
    signature = model(Layout(("größe",), dates=("on",)), "y")
    stated = replace(signature.data, separator="^", decimal=",", encoding="cp1252", day_first=True)
    (tmp_path / "t.csv").write_text("größe^on^y\n1.200^01/02/2024^0\n5^02/02/2024^1\n", "cp1252")
    for options, day in (({}, 19754), ({"day_first": False}, 19724)):
        opened = train(tmp_path / "t.csv", replace(signature, data=stated), **options)
        assert unscaled(opened.train)["numbers"][0, :2].tolist() == [1200, day]


def test_a_target_may_be_an_amount(model, train, table):
    signature = model(Layout(("a",), missing=("-999",)), "y", target=[1], loss="mse")
    feeds = unscaled(train(table('a,y\n1,"$1,200"\n-999.0,$7\n3,$9\n5,\n'), signature).train)
    assert [one.ravel().tolist() for one in feeds.values()] == [[1, 2, 3], [1200, 7, 9]]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-03-09T14:05", "2024-03-09 15:05:00+01:00", "2024/3/9 14:05", "9/3/24 2:05 pm"),
        *("09.03.2024, 14:05", "9-Mar-2024 14:05:00", "March 9th, 2024 at 2:05PM"),
        *("Sat, 09 Mar 2024 09:05:00 -0500", "20240309T140500"),
    ],
)
def test_dates(cell):
    assert dates.seconds_of(cell, True) == datetime(2024, 3, 9, 14, 5, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("cell", ["May", "3-4", "1.2.3", "10-19", "A 12", "Sun", "13/13/2024"])
def test_what_is_no_date(cell):
    assert not dates.is_date(cell)


@pytest.mark.parametrize(
    ("cell", "decimal", "expected"),
    [
        ("-$1,234.5", ".", (-1234.5, "$")),
        ("$-3", ".", (-3, "$")),
        ("R$ 1.234,5", ",", (1234.5, "R$")),
        ("1 200 kr", ",", (1200, "kr")),
        ("£1,200", "", (1200, "£")),
        ("(2.5)", ".", (-2.5, "")),
        ("\uffe5\uff11\uff0e\uff15", "", (1.5, "¥")),
        ("14:30", "", (14.5, "")),
    ],
)
def test_amounts(cell, decimal, expected):
    assert values.amount_of(cell, decimal) == expected


def test_a_survey_sorts_the_columns_and_says_what_it_leaves_out(tmp_path):
    n = np.arange(60)
    columns = {
        "PassengerId": n * 7 + 3,
        "row": n,
        "age": [f"{i * 0.7:.1f}" if i % 9 else "unknown" for i in n],
        "fare": [f"${i * 37:,}.50" for i in n],
        "alone": n % 3 == 0,
        "on": [f"{i % 28 + 1}/{i % 12 + 1}/2020" for i in n],
        "zip": [f"0{2130 + i % 4}" for i in n],
        "port": [["S", "C", ""][i % 3] for i in n],
        "name": [f"Smith{i}, {['Mr', 'Mrs'][i % 2]}. John" for i in n],
        "ticket": [f"A/{i * 31}" for i in n],
        "ship": "Titanic",
        "empty": "",
        "survived": n % 2,
    }
    pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
    found = survey_table(tmp_path / "t.csv")
    assert found.layout == Layout(
        ("age", "fare"), ("alone",), ("on",), ("age",), ("zip", "port"), ("name",), ("unknown",)
    )
    assert found.reasons == {
        **dict.fromkeys(["PassengerId", "row"], "an id"),
        "ticket": "seldom the same twice, as ids",
        "ship": "always the same",
        "empty": "always empty",
    }
    assert (found.samples, found.label, found.classes) == (60, "survived", ("0", "1"))
    assert (found.category_rows, found.word_rows) == (2 + 4 + 3, 1 + 3)
    assert ("port", "categories", 2, 1 / 3) in found.columns
    assert re.search("last column, 'survived'.*'unknown'.*'age'.*as missing", str(found.notes))


def test_a_survey_finds_a_stray_word_in_rows_that_it_does_not_judge(table, monkeypatch):
    monkeypatch.setattr(survey, "_JUDGED_CELLS", 1)
    monkeypatch.setattr(survey, "_LEAST_JUDGED_ROWS", 60)
    rows = (f"{'lost' if n == 51 else n / 7},{'mf'[n % 2]},{n % 3}\n" for n in range(1000))
    found = survey_table(table("a,b,y\n" + "".join(rows)))
    assert found.layout == Layout(("a",), categories=("b",), missing=("lost",))


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ("{n}.5, {word}, ?, {label}", {"numbers": (1,), "categories": (2,)}),
        ("{word},{word}x,{label}", {"categories": (1, 2)}),
        ("${n}.5,{word} 5 b,{label}", {"numbers": (1,), "categories": (2,)}),
        ('{n}.0   {n}5.   1\t"{word} a"  {label}', {"numbers": (1, 2), "categories": (4,)}),
    ],
)
def test_tables_without_a_header(table, row, settings):
    rows = (row.format(n=n * n, word="pqr"[n % 3], label="ab"[n % 2]) for n in range(30))
    found = survey_table(table("\n".join(rows), "table.data"))
    named = {kind: tuple(f"column {i}" for i in own) for kind, own in settings.items()}
    assert (found.samples, found.layout.settings()) == (30, named)


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ("a,b,c,y\ncm,cm,kg,\n", "row 2 has words where the other rows have numbers"),
        ("a,b,c,y\n1,2,3,4\na,b,c,y\n", "the header comes again"),
        ("size,2019,2020,7\n", "row 1 could be column names or a sample"),
    ],
)
def test_names_among_the_rows_are_no_missing_cells(table, top, message):
    with pytest.raises(UserError, match=message):
        survey_table(table(top + "".join(f"{n}.5,{n}.1,{n}.2,{n % 2}\n" for n in range(30))))


@pytest.mark.parametrize(
    ("name", "message"), [("t.parquet", "as Parquet"), ("t.xlsx", "as a workbook")]
)
def test_a_file_of_another_format(table, name, message):
    with pytest.raises(UserError, match=f"{name}: cannot be read {message}"):
        survey_table(table(SALES, name))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_texts_are_read_from_every_format(tmp_path, name):
    (write_parquet if name == "t.parquet" else write_workbook)(tmp_path / name)
    found = survey_texts(tmp_path / name, "kind", options=data.Options(columns="note"))
    assert list(found.texts["note"]) == FRAME["note"].fillna("").tolist()


def test_sheets(model, train, tmp_path):
    write_workbook(tmp_path / "t.xlsx")
    assert train(tmp_path / "t.xlsx", model()).train.summary.endswith("(sheet 'Data' of 2)")
    with pytest.raises(UserError, match=r"no sheet 'Date' .did you mean 'Data'"):
        train(tmp_path / "t.xlsx", model(), sheet="Date")


@pytest.mark.parametrize("name", ["sales.csv", "sales.jsonl", "sales [1]*.parquet", "sales.xlsx"])
def test_a_plain_spec_reads_every_format_in_pieces(
    signature, train, whole, tmp_path, monkeypatch, name
):
    for module in (cells, json_lines, parquet):
        monkeypatch.setattr(module, "_PIECE", 3)
    monkeypatch.setattr(spool, "_MOST_BYTES", 20)
    WRITERS[name](tmp_path / name)
    ignored = ",".join(FRAME.columns[1:-1])
    samples = whole(train(tmp_path / name, signature([1]), ignore=ignored).train)
    assert (samples.x.ravel().tolist(), samples.y.tolist()) == ([1, 2, 3, 4, 5], [2, 0, 2, 1, 0])
