"""The specs that `new` writes for series, from a table to its forecast."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tvmnet
from compiler.cli import main
from compiler.elaborate import read_network
from compiler.starter.request import Request
from compiler.starter.series import is_series
from runtime.errors import UserError


def monthly(count):
    """A trend, and a season that grows with it."""
    at = np.arange(count)
    sold = (1000 + 20 * at) * (1 + 0.2 * np.sin(at * np.pi / 6))
    return pd.DataFrame({"month": pd.date_range("1990", periods=count, freq="MS"), "sold": sold})


def written(frame, **options):
    frame.to_csv("rows.csv", index=False)
    network = read_network(tvmnet.new("m.tvmnet", data="rows.csv", **options).read_text())
    assert not network.notes
    return network


def test_a_short_table_from_new_to_its_forecast(capsys):
    known, coming = monthly(156)[:144], monthly(156)[144:]
    written(known)
    assert main(["train", "m.tvmnet", "--data", "rows.csv", "-o", "built", "--threads", "1"]) == 0
    said = capsys.readouterr().err
    assert "warning" not in said and said.count("scores are rough") == 1
    assert main(["predict", "built", "--data", "rows.csv", "-o", "next.csv"]) == 0
    forecast = pd.read_csv("next.csv", parse_dates=["month"])
    assert forecast["month"].tolist() == coming["month"].tolist()
    np.testing.assert_allclose(forecast["sold"], coming["sold"], rtol=0.03)

    with tvmnet.load("built", threads=1) as model:
        pd.testing.assert_frame_equal(model.predict(known), forecast, check_dtype=False)
        by_index = model.predict(known.set_index("month").to_period())
        assert by_index.index.tolist() == coming["month"].tolist()
        assert model.predict(pl.from_pandas(known))["month"].to_list() == coming["month"].tolist()
        window = known[["sold"]].to_numpy()[None, -24:]
        np.testing.assert_allclose(model.predict(window)[0, :, 0], forecast["sold"], rtol=1e-6)
        history = model.fit(known, epochs=1, progress=False)
        assert model.evaluate(known)["loss"] == pytest.approx(history[-1]["valid_loss"])


@pytest.mark.parametrize(
    ("step", "rows", "window"),
    [
        ("h", 8640, (480, 96)),
        ("h", 500, (48, 24)),
        ("D", 3000, (140, 28)),
        ("MS", 72, (24, 12)),
        ("YS", 12, (2, 1)),
    ],
)
def test_windows_suit_the_step_and_the_length(step, rows, window):
    times = pd.date_range("2000", periods=rows, freq=step)
    network = written(pd.DataFrame({"when": times, "x": np.sin(np.arange(rows))}))
    assert network.parameters["weights"].shape == window


def test_a_label_is_forecast_from_the_columns_that_lead_it():
    early, late, noise = np.random.default_rng(0).normal(size=(3, 300))
    frame = monthly(300).assign(early=early, mood=["up", "down", "up"] * 100)
    frame["sold"] += 50 * (np.roll(early, 5) + np.roll(late, -5) + noise)
    stated = written(frame.assign(late=late), task="forecast", label="sold").data
    assert (stated.time, stated.series, stated.label) == (("month",), ("sold", "early"), "sold")


@pytest.mark.parametrize(
    ("frame", "is_plain"),
    [
        (monthly(60)[::-1], True),
        (monthly(60).assign(kind=["a", "b"] * 30), False),
        (monthly(60).assign(rained=[0, 1] * 30), False),
        (monthly(200).sample(60, random_state=0), False),
        (monthly(60).drop(columns="month"), False),
    ],
)
def test_only_a_plain_series_is_taken_for_one(frame, is_plain):
    frame.to_csv("rows.csv", index=False)
    assert is_series(Request(Path(), "m", Path("rows.csv"), None, None, None, None, {})) == is_plain


def test_a_label_beside_only_its_dates_is_forecast(caplog):
    caplog.set_level("INFO")
    frame = monthly(60)
    months = frame["month"].dt
    assert written(frame.assign(month=months.strftime("%b-%y")), label="sold").data.time == (
        "month",
    )
    assert "--set horizon=N" in caplog.text and "--task forecast" not in caplog.text
    frame = frame.assign(month=months.month_name(), year=months.year)
    assert written(frame, label="sold", force=True).data.time == ("year", "month")
    assert not written(
        frame.assign(price=np.sin(np.arange(60))), label="sold", force=True
    ).data.series
    assert "--task forecast" in caplog.text


@pytest.mark.parametrize("form", ["%m.%Y", "%Y%m", "P%m_%y", "month %m of %Y"])
def test_times_that_cannot_be_read_are_refused(form):
    frame = monthly(60)
    frame["when"] = frame.pop("month").dt.strftime(form)
    with pytest.raises(UserError, match=r"(?s)'when' may hold the rows' times.*--ignore"):
        written(frame, task="forecast")
    assert written(frame, task="forecast", ignore="when").data.series == ("sold",)


def test_a_stray_word_is_a_missing_cell():
    frame = monthly(60).astype({"sold": object})
    frame.loc[30, "sold"] = "closed"
    assert written(frame).data.missing == ("closed",)


@pytest.mark.parametrize("dropped", [[], ["month"]])
def test_several_series_are_refused(dropped):
    frame = pd.concat([monthly(30).assign(shop="a"), monthly(30).assign(shop="b", sold=1.5)])
    with pytest.raises(UserError, match=r"several series.*'shop'"):
        written(frame.drop(columns=dropped), task="forecast")
