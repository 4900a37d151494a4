"""Tables in time order: their windows, their times, and what is refused."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from runtime import data
from runtime.data.options import Stated
from runtime.data.reading import Reading
from runtime.errors import UserError
from runtime.executors.base import OUTPUT

CONTEXT, HORIZON = 4, 2


def table(times=None):
    """Row r has a = r and b = 100 + 2 r."""
    times = pd.date_range("2024-01-01", periods=40) if times is None else times
    rows = np.arange(len(times), dtype=float)
    return pd.DataFrame({"day": times, "a": rows, "b": 100 + 2 * rows})


@pytest.fixture
def model(signature):
    def make(labels=2, context=CONTEXT, **stated):
        plain = signature([context, 2], target=[HORIZON, labels], loss="mse")
        return replace(plain, data=Stated(**{"series": ("a", "b"), "time": ("day",), **stated}))

    return make


@pytest.fixture
def saved(tmp_path):
    def save(frame, name="rows.csv", **options):
        frame.to_csv(tmp_path / name, index=False, **options)
        return tmp_path / name

    return save


def windows(dataset):
    """The contexts and horizons, unscaled."""
    (feeds,) = dataset.runs()
    return tuple(feeds.values())


def targets(dataset):
    """The rows that are forecast, by their `a`."""
    return np.unique(windows(dataset)[1][..., 0]).tolist()


def test_windows_split_and_scales(model, saved, train, whole):
    opened = train(saved(table()), model(holdout=0.2))
    past, future = windows(opened.train)
    assert past[3].tolist() == [[row, 100 + 2 * row] for row in (3, 4, 5, 6)]
    assert future[3].tolist() == [[7, 114], [8, 116]]
    assert targets(opened.train) == list(range(4, 32))
    assert targets(opened.valid) == list(range(32, 40))
    scaled = (np.array([32, 33]) - 15.5) / np.arange(32).std()
    np.testing.assert_allclose(whole(opened.valid).y[0], np.stack([scaled] * 2, 1), 1e-6)
    assert not opened.notes


def test_a_label_keeps_its_columns_scale(model, saved, train):
    opened = train(saved(table()), model(1), label="b")
    inputs, target = opened.reading.scales.values()
    assert (target.mean, target.std) == (inputs.mean[1:], inputs.std[1:])
    later = data.open_evaluation(saved(table()), model(1), opened.reading, data.Options())
    assert windows(later)[1][-1].tolist() == [[176], [178]]
    with pytest.raises(UserError, match="made to forecast 'a'"):
        train(saved(table()), model(1, label="a"), label="b")
    with pytest.raises(UserError, match=r"needs the target to be f32\[horizon, 2\], not \[2, 1\]"):
        train(saved(table()), model(1))


@pytest.mark.parametrize("time", [("day",), ()])
def test_trained_rows_are_never_validated_on(model, saved, train, time):
    model, path = model(time=time), saved(table()[:30])
    reading = train(path, model, valid_fraction=0).reading
    assert train(path, model, reading).valid is None
    with pytest.raises(UserError, match="the last have been trained on"):
        train(path, model, reading, valid_fraction=0.2)
    assert "flatters" in data.open_evaluation(path, model, reading, data.Options()).notes[0]
    grown = train(saved(table()), model, reading, valid_fraction=0.5)
    assert targets(grown.valid) == list(range(30, 40))
    assert grown.reading.scales == reading.scales
    other = data.open_evaluation(saved(table().assign(b=7)), model, reading, data.Options())
    assert targets(other) == list(range(4, 40))


def test_windows_are_not_copied_out(model, saved, train):
    path = saved(table(np.arange(20_000)))
    train(path, model())
    tracemalloc.start()
    opened = train(path, model(context=2000))
    next(opened.train.shuffled(4, seed=0, epoch=0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(opened.train) * 2000 * 2 * 8 / 10


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda rows: rows[::-1], "newest first"),
        (lambda rows: rows.sample(frac=1, random_state=0), "out of order"),
        (lambda rows: pd.concat([rows[:9], rows[8:]]), "left out: 1, as row 11"),
        (lambda rows: pd.concat([rows, table()[["day"]][:1] + pd.Timedelta(days=40)]), "empty"),
    ],
)
def test_untidy_rows_give_the_same_windows(model, saved, train, change, note):
    clean, opened = (train(saved(rows), model()) for rows in (table(), change(table())))
    assert opened.train.fingerprint == clean.train.fingerprint
    assert opened.valid.fingerprint == clean.valid.fingerprint
    assert note in opened.notes[0]


def test_gaps_take_earlier_values(model, saved, train):
    rows = table().drop([5, *range(20, 26)])
    rows.loc[[0, 3], "b"] = np.nan
    opened = train(saved(rows), model())
    past, future = windows(opened.train)
    assert past[1].tolist() == [[2, 104], [3, 104], [4, 108], [4, 108]]
    assert not (future[..., 0] == 19).all(axis=1)[past[:, -1, 0] == 19].any()
    said = "\n".join(opened.notes)
    for words in ("oldest 1 rows", "1, first in row 5, column 'b'", "7, first after row 6"):
        assert words in said


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (pd.concat([table().assign(shop="x"), table().assign(a=1, shop="y")]), "several.*'shop'"),
        (pd.concat([table(), table()[3:4].assign(a=0)]), "row 5 and row 42 both have the time"),
        (table([0, 2, 4, 6, 7, 8, 10, 12, 14]), "most are 2 apart, but '7' in row 6"),
        (table([*range(20), 10**12]), "most times are missing"),
        (table([0, 1, None, 3]), "row 4, column 'day': the time is missing"),
        (table().assign(b=[1] + [None] * 39), "column 'b' is empty in 98%"),
        (table(pd.date_range("2023", "2023-12-31").strftime("%b-%d")), "or a day with no year"),
        (table(["Jan-19", "Feb-19", "soon"]), "row 4.*'soon' is no month"),
        (table().assign(b="high"), "'high' is not a number"),
        (table()[:5], "5 rows are too few for a context of 4 and a horizon of 2"),
        (table([f"01/0{month}/2024" for month in range(1, 10)]), "--day-first"),
    ],
)
def test_refusals(model, saved, train, rows, cause):
    with pytest.raises(UserError, match=cause):
        train(saved(rows), model())


@pytest.mark.parametrize("first", ["percents", "shares"])
def test_percents_keep_the_unit_of_the_first_training(model, saved, train, first):
    rates = np.linspace(10, 20, 40)
    forms = {"percents": [f"{rate}%" for rate in rates], "shares": rates / 100}
    trained = train(saved(table().assign(b=forms.pop(first))), model())
    stored = json.loads(json.dumps(trained.reading.to_json()))
    reading = Reading.from_stored(stored, {}, model(), is_trained=True)
    other = saved(table().assign(b=forms.popitem()[1]), "other.csv")
    again = train(other, model(), reading)
    np.testing.assert_allclose(windows(again.train)[0], windows(trained.train)[0], 1e-6)
    assert any("is read as" in note for note in again.notes)


def test_another_step_is_refused(model, saved, train):
    reading, hours = train(saved(table()), model()).reading, pd.date_range("2024", None, 9, "h")
    with pytest.raises(UserError, match=r"1 hour apart, and .* trained on rows 1 day apart"):
        data.open_prediction(saved(table(hours)), model(), reading, data.Options())


def forecast(path, model, opened, name):
    """Of a model that repeats the last rows of its context."""
    reading = data.Reading.from_stored(opened.reading.to_json(), {}, model, True)
    dataset = data.open_prediction(path, model, reading, data.Options())
    (batch,) = dataset.batches(4)
    outputs = [{OUTPUT: batch.feeds["image"][:, -HORIZON:]}]
    data.write_predictions(outputs, dataset, model, reading, path.with_name(name))
    return path.with_name(name).read_text().splitlines()


def ending(end, step, zone=None):
    return pd.date_range(end=end, periods=14, freq=step, tz=zone)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (ending("2024-02-28", "D"), ["2024-02-29", "2024-03-01"]),
        (ending("2024-02-28", "D").strftime("%d/%m/%Y"), ["2024-02-29", "2024-03-01"]),
        (ending("2024-03-01", "B"), ["2024-03-04", "2024-03-05"]),
        (ending("2024-03-03", "4W"), ["2024-03-31", "2024-04-28"]),
        (ending("2024-11-01", "MS").strftime("%Y-%m"), ["2024-12-01", "2025-01-01"]),
        (ending("2024-11-01", "MS").strftime("%m/%Y"), ["2024-12-01", "2025-01-01"]),
        (ending("2024-11-01", "MS").strftime("%YM%m"), ["2024-12-01", "2025-01-01"]),
        (ending("2024-11-01", "MS").strftime("%Y %b"), ["2024-12-01", "2025-01-01"]),
        (ending("2024-11-01", "MS").strftime("%b-%y"), ["2024-12-01", "2025-01-01"]),
        (ending("2000-03-01", "MS").strftime("%b-%y"), ["2000-04-01", "2000-05-01"]),
        (ending("1969-01-05", "D").strftime("%d/%m/%y"), ["1969-01-06", "1969-01-07"]),
        (ending("2024-07-01", "QS").to_period().astype(str), ["2024-10-01", "2025-01-01"]),
        (ending("2024-07-01", "QS").to_period().strftime("Q%q %Y"), ["2024-10-01", "2025-01-01"]),
        (ending("2021-01-11", "W-MON").strftime("%G-W%V"), ["2021-01-18", "2021-01-25"]),
        (ending("2023-02-28", "ME"), ["2023-03-31", "2023-04-30"]),
        (ending("2023-09-30", "QE"), ["2023-12-31", "2024-03-31"]),
        (ending("2024-01-01", "YS"), ["2025-01-01", "2026-01-01"]),
        (ending("2024-01-01 23:45", "15min"), ["2024-01-02 00:00:00", "2024-01-02 00:15:00"]),
        (
            ending("2024-10-27 06:00", "h", "Europe/Berlin"),
            ["2024-10-27 07:00:00+01:00", "2024-10-27 08:00:00+01:00"],
        ),
        (
            ending("2024-12-01", "MS", "Europe/Berlin"),
            ["2025-01-01 00:00:00+01:00", "2025-02-01 00:00:00+01:00"],
        ),
        (range(1950, 2020, 5), ["2020", "2025"]),
        (np.arange(14) / 4, ["3.5", "3.75"]),
    ],
)
def test_a_forecast_has_the_times_that_follow(model, saved, train, times, following):
    path = saved(table(times)[::-1])
    header, *rows = (
        line.split(",") for line in forecast(path, model(), train(path, model()), "o.csv")
    )
    assert (header, [row[0] for row in rows]) == (["day", "a", "b"], following)
    np.testing.assert_allclose(np.float64([row[1:] for row in rows]), [[12, 124], [13, 126]], 1e-6)


@pytest.mark.parametrize(
    ("parts", "first"),
    [
        ({"year": [2023] * 12 + [2024] * 2, "month": [*range(1, 13), 1, 2]}, "2024-03-01"),
        ({"day": "2024-05-01", "at": [f"{h}:30" for h in range(14)]}, "2024-05-01 14:30:00"),
        (
            {"year": [2023] * 12 + [2024] * 2, "m": ending("2024-02", "MS").month_name()},
            "2024-03-01",
        ),
        ({"year": np.arange(14) // 4 + 2020, "quarter": np.arange(14) % 4 + 1}, "2023-07-01"),
        ({}, 1),
    ],
)
def test_times_in_several_columns_or_none(model, saved, train, parts, first):
    path, model = saved(table(range(14)).assign(**parts)), model(time=tuple(parts))
    row = json.loads(forecast(path, model, train(path, model), "out.jsonl")[0])
    assert list(row.values()) == [first, pytest.approx(12), pytest.approx(124)]
