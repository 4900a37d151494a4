import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import runtime
from runtime.artifact import ArtifactWriter
from runtime.cli import main
from runtime.plotting import draw_history
from tests.runtime.support import bits, clusters, line, saved_state, write_npz


@pytest.fixture
def command(capsys):
    """Runs a command that must succeed, and gives its standard output."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def data(tmp_path):
    return write_npz(tmp_path / "data.npz", clusters(50))


def test_train_matches_fit_and_trains_more_when_run_again(command, fresh, load, data):
    directory, twin = fresh("classifier"), load("classifier")
    for _ in range(2):
        scores = json.loads(command("train", directory, "--data", data, "--json"))
        last = twin.fit(*clusters(50))[-1]
        assert scores == {name: last[name] for name in ("loss", "accuracy", "f1", "samples")}
    assert saved_state(directory) == saved_state(twin.save())


@pytest.mark.parametrize("options", [[], ["--patience", "2", "--epochs", "30"]])
def test_train_reports_what_eval_then_measures(command, fresh, data, tmp_path, options):
    directory, valid = fresh("classifier"), write_npz(tmp_path / "valid.npz", clusters(21, seed=1))
    reported = command("train", directory, "--data", data, "--valid", valid, "--json", *options)
    assert reported == command("eval", directory, "--data", valid, "--json")
    expected = runtime.load(directory).evaluate(*clusters(21, seed=1))
    assert json.loads(reported) == {**expected, "samples": 21}


def test_real_targets_have_no_accuracy(command, fresh, tmp_path):
    data = write_npz(tmp_path / "line.npz", line(20))
    printed = command("train", fresh("linear"), "--data", data)
    assert printed.split()[::2] == ["loss", "rmse", "mae", "samples"]


def test_predict_writes_what_the_api_gives(command, fresh, data, tmp_path):
    directory = fresh("classifier")
    command("predict", directory, "--data", data, "-o", tmp_path / "out.npy")
    expected = runtime.load(directory).predict(clusters(50)[0])
    assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_class_names_are_kept_for_predict(command, fresh, tmp_path):
    directory, table, (x, y) = fresh("classifier"), tmp_path / "pets.csv", clusters(200)
    names = np.array(["cat", "dog", "eel"])
    rows = [",".join([*map(str, row), name]) for row, name in zip(x, names[y], strict=True)]
    table.write_text("\n".join(["a,b,c,d,e,f,pet", *rows]))
    command("train", directory, "--data", table)
    model = runtime.load(directory)
    assert model.description.classes == tuple(names)
    rows = command("predict", directory, "--data", table).splitlines()[1:]
    for row, name in zip(rows, names[model.predict(x).argmax(1)], strict=True):
        assert name in row.split(",")


def test_sample_continues_the_text_that_was_learned(command, fresh, tmp_path):
    directory, corpus = fresh("characters"), tmp_path / "corpus.txt"
    corpus.write_text("abcdé\n" * 200, encoding="utf-8")
    command("train", directory, "--data", corpus, "--steps", 60)
    greedy = ("sample", directory, "--length", 8, "--temperature", 0)
    assert command(*greedy) == "abcdé\nab\n"
    assert command(*greedy, "--prompt", "abcdé\nabc") == "abcdé\nabcdé\nabcdé\n"
    wild = ("sample", directory, "--length", 200, "--temperature", 50, "--seed")
    assert command(*wild, 1) == command(*wild, 1) != command(*wild, 2)
    assert set(command(*wild, 1)) == set("abcdé\n")


@pytest.mark.parametrize("option", ["--data", "--valid", "--label", "--ignore", "--columns"])
def test_an_option_that_would_drop_its_first_value_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "artifact", option, "a", option, "b"])
    assert f"{option}: given twice, as 'a' and 'b'" in capsys.readouterr().err


def test_plot_draws_the_history(command, fresh, data):
    directory = fresh("classifier")
    command("train", directory, "--data", data)
    command("train", directory, "--data", data, "--valid", data)
    assert command("plot", directory) == f"{directory / 'history.png'}\n"
    assert (directory / "history.png").read_bytes().startswith(b"\x89PNG")
    history = runtime.load(directory).history
    loss, accuracy, *_ = draw_history(history, "title").axes
    assert loss.lines[0].get_xydata().tolist() == [[one["epoch"], one["loss"]] for one in history]
    assert list(accuracy.lines[1].get_xdata()) == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train {missing} --data {data}", "does not exist"),
        ("train {data} --data {data}", "is not an artifact"),
        ("eval {folder} --data {data}", "is not an artifact"),
        ("train {model} --data {missing}", "missing"),
        ("train {model} --data {data} --epochs 0", "epochs must be"),
        ("train {model} --data {data} --steps -1", "steps must be"),
        ("train {model} --data {data} --lr inf", "lr must be"),
        ("train {model} --data {data} --threads 0", "threads must be"),
        ("train {model} --data {data} --save-every nan", "--save-every must be"),
        ("train {model} --data {data} --patience 2", "needs validation data"),
        ("train {model} --data {data} --lr 1e38", "non-finite at step"),
        ("train {pair} --data {data}", "no train section"),
        ("eval {pair} --data {data}", "no train section"),
        ("predict {model} --data {data} -o {data}", "the data itself"),
        ("predict {model} --data {data} -o {data}/out.csv", "out.csv"),
        ("sample {model}", "no vocabulary"),
        ("sample {model} --temperature -1", "--temperature must be"),
        ("plot {model}", "no history"),
    ],
)
def test_a_mistake_is_a_message_and_loses_nothing(
    fresh, data, tmp_path, capsys, arguments, message
):
    model = fresh("classifier")
    before = bits(runtime.load(model).get_params())
    paths = {"model": model, "pair": fresh("pair"), "data": data, "folder": tmp_path}
    words = [word.format(missing=tmp_path / "missing", **paths) for word in arguments.split()]
    assert main(words) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.splitlines()[-1].startswith("error: ")
    assert message in printed.err
    assert bits(runtime.load(model).get_params()) == before


def test_a_second_training_is_refused(fresh, data, capsys):
    directory = fresh("classifier")
    with ArtifactWriter(directory):
        assert main(["train", str(directory), "--data", data]) == 2
    assert "another writer" in capsys.readouterr().err
