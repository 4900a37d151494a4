"""What `tvmnet new` chooses, and what it refuses."""

import shutil
from pathlib import Path

import pytest

import tvmnet
from compiler.cli import main
from compiler.diagnostics import SpecError
from compiler.elaborate import read_network
from compiler.starter.settings import choose_context
from tests.families import tiny
from tests.families.tiny import TEXTS


def written(overrides=None, **options):
    spec = tvmnet.new("m.tvmnet", source="source", force=True, **options)
    return read_network(spec.read_text(encoding="utf-8"), overrides=overrides)


def loss_of(network):
    return network.objective.value.layer.loss.name


def test_the_command_says_what_it_chose(capsys):
    tiny.publish("bert", classes=None)
    data = tiny.labelled_texts(id=range(20))
    assert main(["new", "--from", "source", "--data", data, "-o", "specs/2 kinds.tvmnet"]) == 0
    said = capsys.readouterr().err
    for words in ("classify", "a new one, for 3 classes", "the longest text has", "left out: 'id'"):
        assert words in said
    assert "tvmnet train 'specs/2 kinds.tvmnet' --data data.csv" in said
    network = read_network(Path("specs/2 kinds.tvmnet").read_text())
    assert (network.name, network.pretrained.source) == ("model_2_kinds", "../source")
    assert len(network.inputs) == 1 and not network.notes
    assert (network.data.columns, network.data.label) == (("text",), "label")


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "vit", "resnet"])
def test_only_the_weights_of_layers_decay(kind):
    tiny.publish(kind)
    network = written()
    assert network.training.clip_norm and network.training.schedule.warmup and network.data.holdout
    for node in network.nodes:
        for name, one in node.parameters.items():
            decays = node.layer.name in ("dense", "conv2d") and name == "weight"
            assert one.is_statistic or (one.group.weight_decay is None) == decays, one.name


def test_dropouts_are_the_sources_and_follow_one_constant():
    def rates(**overrides):
        layers = [node.layer for node in written(overrides).nodes]
        found = (getattr(layer, "p", getattr(layer, "dropout", None)) for layer in layers)
        return [rate for rate in found if rate is not None]

    tiny.publish("distilbert", attention_dropout=0.05)
    assert rates() == [0.1, 0.05, 0.1, 0.2]
    assert rates(dropout="0") == [0] * 4 and rates(dropout="0.6") == [0.6, 0.3, 0.6, 0.5]


@pytest.mark.parametrize(
    ("labels", "task", "loss", "outputs"),
    [
        ([0, 1], None, "cross_entropy", 2),
        ([1, 2, 3, 4, 5], None, "cross_entropy", 5),
        ([1, 2, 3, 4, 5], "regress", "mse", 1),
        ([0, 1, 2, 4], None, "cross_entropy", 4),
        ([0.5, 1.5, 2.25], None, "mse", 1),
        ([10, 250, 31, 4000], None, "mse", 1),
        ([10, 250, 31, 4000], "classify", "cross_entropy", 4),
    ],
)
def test_the_task_follows_from_the_labels(labels, task, loss, outputs):
    tiny.publish("bert")
    network = written(data=tiny.labelled_texts(labels), task=task)
    assert (loss_of(network), network.output.shape) == (loss, (outputs,))


@pytest.mark.parametrize(
    ("settings", "loss", "inputs"),
    [
        ({"problem_type": "multi_label_classification"}, "bce", 1),
        ({"classes": ["LABEL_0"], "sbert_ce_default_activation_function": "none"}, "mse", 2),
        ({"classes": ["ENTAILMENT", "NEUTRAL"]}, "cross_entropy", 2),
        ({"classes": None}, "contrastive", 1),
    ],
)
def test_without_data_it_follows_from_the_source(settings, loss, inputs):
    tiny.publish("bert", **settings)
    network = written()
    assert (loss_of(network), len(network.inputs)) == (loss, inputs)


def test_names_stay_text():
    folder, column, label = 'it\'s "a" {{ 1 }}\n#', 'say "x" \\ it\'s', "}\nlet width = 1 # \u00e9"
    tiny.publish("bert", folder)
    data = tiny.write_table({column: TEXTS, label: list("ababa")}, "a\nb.csv")
    spec = tvmnet.new("m.tvmnet", source=folder, data=data, header=True)
    network = read_network(spec.read_text(encoding="utf-8"))
    assert (network.data.columns, network.data.label) == ((column,), label)
    assert network.pretrained.source == f"./{folder}"
    assert "  header = true\n" in spec.read_text(encoding="utf-8")


def test_whole_numbers_come_with_the_other_task_as_a_hint(capsys):
    tiny.publish("bert")
    for name, labels, task, other in (
        ("label", [0, 1, 2, 4], "classify", "regress"),
        ("label", [101, 205, 310, 999], "regress", "classify"),
        ("category_id", [101, 205, 310, 999], "classify", "regress"),
    ):
        data = tiny.write_table({"text": TEXTS * 4, name: labels * 5}, "codes.csv")
        assert main(["new", "--from", "source", "--data", data, "-o", "m.tvmnet", "--force"]) == 0
        said = capsys.readouterr().err
        assert f"{task}: the labels" in said and f"give --task {other}" in said


def test_columns_and_labels_as_they_are_given(capsys):
    tiny.publish("bert")
    tickets = [f"T-{i}" for i in range(20)]
    data = tiny.write_table({"ticket": tickets, "a\nb": TEXTS * 4, "c": TEXTS * 4}, "t.csv")
    assert written(data=data, columns=["c", "ticket"]).data.columns == ("c", "ticket")
    with pytest.raises(tvmnet.UserError, match="20 of the 20 are different"):
        written(data=data, label="ticket")
    options = ["--data", data, "--header", "--columns", "2", "--ignore", "c", "-o", "n.tvmnet"]
    assert main(["new", "--from", "source", *options]) == 0
    said = capsys.readouterr().err
    assert "texts in 'a\\nb'" in said and "cannot train on t.csv" in said and "--label" in said


def test_context():
    assert choose_context([5, 98], 512)[0] == 128 and choose_context([5], 40)[0] == 40
    assert choose_context([5, 5, 5, 600], 512) == (
        512,
        "the source takes at most 512, so 25% of the texts are cut",
    )
    tiny.publish("roberta")
    assert written().constants["context"] == 64


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_a_context_beyond_the_sources_positions(task):
    tiny.publish("bert")
    limit = written(task=task).constants["context"]
    assert f"the source takes at most {limit}" in Path("m.tvmnet").read_text()
    with pytest.raises(SpecError, match=f"can reach 256, and axis 0 .* has only {limit}"):
        written({"context": "256"}, task=task)


def test_a_moved_spec_says_where_its_source_is_looked_for():
    tiny.publish("bert")
    Path("moved").mkdir()
    spec = tvmnet.new("m.tvmnet", source="source").rename("moved/m.tvmnet")
    with pytest.raises(tvmnet.UserError, match=r"(?s)moved/source does not.*relative to the spec"):
        tvmnet.build(spec)


def test_a_file_is_replaced_only_with_force():
    tiny.publish("bert")
    spec = tvmnet.new("m.tvmnet", source="source")
    assert tvmnet.new(spec, source="source") == spec
    spec.write_text("mine")
    with pytest.raises(tvmnet.UserError, match="--force"):
        tvmnet.new(spec, source="source")
    assert spec.read_text() == "mine"


def test_refusals():
    tiny.publish("bert", classes=None)
    tiny.write_pictures()
    shutil.copytree("source", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    numbered = tiny.write_table({"text": TEXTS, "label": [0, 1, 0, 1, 1]}, "numbered.csv")
    named = tiny.labelled_texts()
    three = tiny.write_table({"a": TEXTS, "b": TEXTS, "c": TEXTS, "label": list("ababa")}, "3.csv")
    for options, words in (
        ({"source": None}, "--from"),
        ({"task": "clasify"}, "did you mean `classify`"),
        ({"task": "classify"}, "no head to classify with"),
        ({"label": "label"}, "--data"),
        ({"data": "pictures"}, "reads text"),
        ({"data": named, "task": "regress"}, "not all are numbers"),
        ({"data": numbered, "task": "embed"}, "--ignore"),
        ({"data": named, "source": "bare"}, "no tokenizer"),
        ({"data": three}, "--ignore"),
    ):
        with pytest.raises(tvmnet.UserError, match=words):
            tvmnet.new("m.tvmnet", **{"source": "source"} | options)
    assert not Path("m.tvmnet").exists()
    assert written(data=three, ignore=["b"]).data.columns == ("a", "c")
