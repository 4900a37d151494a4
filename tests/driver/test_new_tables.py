"""The specs that `tvmnet new --data` writes for tables and for texts."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tvmnet
from compiler.cli import main
from compiler.elaborate import read_network
from runtime.errors import UserError

WORDS = "red green blue small large round flat old new wooden steel soft".split()  # noqa: SIM905


def columns(rows=300, seed=0):
    random = np.random.default_rng(seed)
    return {
        "size": random.normal(5000, 1000, rows).round(1),
        "town": random.choice(["Ely", "Rye", "Wem"], rows),
        "remark": [" ".join(random.choice(WORDS, 5)) for _ in range(rows)],
        "reply": [" ".join(random.choice(WORDS, 5)) for _ in range(rows)],
        "kind": random.choice(["a", "b", "c"], rows),
    }


def saved(table, name="data.csv"):
    pd.DataFrame(table).to_csv(name, index=False)
    return name


def written(table, **options):
    spec = tvmnet.new("m.tvmnet", data=saved(table), force=True, **options)
    return read_network(spec.read_text(encoding="utf-8"))


def scores_on(name, capsys):
    assert main(["new", "--data", "data.csv", "-o", "m.tvmnet"]) == 0
    assert main(["train", "m.tvmnet", "--data", "data.csv"]) == 0
    said = capsys.readouterr().err
    assert main(["eval", "build/m", "--data", name, "--json"]) == 0
    return json.loads(capsys.readouterr().out), said


def test_a_table_trains_unedited_and_predicts_in_its_own_units(capsys):
    def houses(seed):
        table = {"id": range(300), **columns(seed=seed)}
        table["price"] = 20 * table["size"] + 30_000 * (table["town"] == "Rye")
        table["size"][:3] = np.nan
        return table

    saved(houses(0))
    scores, said = scores_on(saved(houses(1), "test.csv"), capsys)
    assert scores["rmse"] < 0.3 * houses(1)["price"].std()
    for words in ("regress", "'id': an id", "categories: 'town'", "missing cells: 'size'"):
        assert words in said


def test_pairs_of_texts_train_unedited(capsys):
    def pairs(seed):
        table = columns(seed=seed)
        label = ["red" in text for text in table["reply"]]
        return {"remark": table["remark"], "reply": table["reply"], "label": label}

    saved(pairs(0))
    scores, said = scores_on(saved(pairs(1), "test.csv"), capsys)
    assert scores["accuracy"] > 0.95 and "learned a vocabulary" in said


def test_each_member_learns_as_if_it_were_alone():
    table = columns()
    written({"town": table["town"], "kind": table["kind"]})
    model = tvmnet.load(tvmnet.build(Path("m.tvmnet")))
    votes = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    model.set_params({"head": np.zeros((8, 128, 3), np.float32), "bias": votes})
    own = np.exp(votes) / np.exp(votes).sum(axis=1, keepdims=True) - [0, 1, 0]
    gradients = model.gradients(np.array([[1]]), np.array([1]))
    np.testing.assert_allclose(gradients["bias"], own / 8, atol=1e-6)


@pytest.mark.parametrize("label", ["kind", "amount"])
@pytest.mark.parametrize(
    "names", [own for n in (1, 2, 3) for own in combinations(("size", "town", "remark"), n)]
)
def test_any_mix_of_columns_makes_a_spec_without_warnings(names, label):
    table = {**columns(), "amount": np.linspace(0, 1, 300)}
    network = written({name: table[name] for name in (*names, label)})
    inputs = {"size": "numbers", "town": "categories", "remark": "words"}
    expected = ["tokens"] if names == ("remark",) else [inputs[name] for name in names]
    assert [one.name for one in network.inputs] == expected and not network.notes


def test_named_columns_are_texts_and_the_rest_is_left_out():
    network = written(columns(), columns="reply", label="kind")
    assert (network.data.columns, network.data.tokenizer) == (("reply",), "bpe")


def test_the_names_of_a_pair_may_hold_commas():
    table = columns()
    pair = {"What, and why?": table["remark"], "So, then?": table["reply"]}
    assert written({**pair, "label": table["kind"]}).data.columns == tuple(pair)


def test_names_stay_text_in_a_long_list():
    names = [f'{i} "quoted" ] # {{x}}\\ é' for i in range(300)]
    table = dict(zip(names, np.random.default_rng(0).normal(size=(300, 30)), strict=True))
    network = written({**table, "label": ["a", "b"] * 15})
    assert network.data.numbers == tuple(names)
    assert sum(np.prod(one.shape) for one in network.parameters.values()) < 150_000


@pytest.mark.parametrize(("count", "outputs"), [(5, 5), (40, 1)])
def test_a_long_run_of_whole_numbers_is_an_amount(count, outputs):
    network = written({"size": columns()["size"], "rings": np.arange(300) % count})
    assert network.parameters["bias"].shape == (8, outputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "embed"}, "give --task classify or regress, or start from a published model"),
        ({"task": "regress"}, "not all are numbers"),
        ({"label": "remark"}, "give the column of classes with --label"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        written(columns(), **options)


def test_it_needs_data_or_a_source():
    with pytest.raises(UserError, match="give --data, or --from"):
        tvmnet.new("m.tvmnet")
