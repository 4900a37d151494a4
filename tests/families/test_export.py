"""Which edited specs still export for Transformers, and what an export may replace."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import tvmnet
from compiler.export import export
from runtime.artifact import ArtifactWriter, read_artifact
from runtime.executors.base import average_name
from tests.driver.support import contents, same
from tests.driver.test_first_use import files_of_at_most
from tests.families import tiny

pytestmark = pytest.mark.usefixtures("uncompiled")


def built(old="", new="", kind="bert", **overrides):
    tiny.publish(kind, num_hidden_layers=2)
    spec = tvmnet.new("m.tvmnet", source="source")
    assert old in spec.read_text()
    spec.write_text(spec.read_text().replace(old, new))
    return tvmnet.build(spec, overrides=overrides)


def test_constants_reach_the_config():
    artifact = built("input_ids", "words", layers=1, dropout=0.25, context=17, heads=4)
    folder = export(artifact, format="transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    assert (config.num_hidden_layers, config.num_attention_heads) == (1, 4)
    assert config.hidden_dropout_prob == 0.25 and [*config.id2label.values()] == tiny.CLASSES
    assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 17


def test_the_file_is_as_save_pretrained_writes_it():
    folder = export(built(kind="vit"), format="transformers")
    assert same(*(load_file(Path(one, "model.safetensors")) for one in (folder, "source")))


def test_averages_are_exported():
    saved = read_artifact(artifact := built(ema=0.9))
    averages = {average_name("classifier.bias"): np.float32([1, 2, 3])}
    with ArtifactWriter(artifact) as writer:
        writer.write(saved.meta, saved.files, replace(saved.learned, averages=averages))
    tensors = load_file(export(artifact, format="transformers") / "model.safetensors")
    assert tensors["classifier.bias"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("gelu", "relu", r"intermediate.1: relu` at .*, where BERT has .*gelu"),
        ("dense(classes)", "dense(classes); softmax", r"softmax.* is not part of BERT"),
        ("it[0]", "it[-1]", r"pooler\.first"),
        ("attend(heads,", "attend(heads, causal=true,", "causal=true"),
        ("query, key, value", "key, query, value", "other sources"),
        ("rows = weight[:dim(ids, 0)]", "rows = weight[0]", "position_embeddings"),
    ],
)
def test_another_model_is_refused(old, new, why):
    with pytest.raises(tvmnet.UserError, match=f"no longer a BERT: .*{why}"):
        export(built(old, new), "out", "transformers")
    assert not Path("out").exists()


def test_a_spec_with_no_source_is_refused():
    with pytest.raises(tvmnet.UserError, match="no `pretrained` section"):
        export(tvmnet.build("model m { input x: f32[2]; dense(2) }"), "out", "transformers")


def test_only_an_earlier_export_is_replaced():
    artifact = built()
    export(artifact, "out", "transformers")
    Path("out/README.md").write_text("mine")
    tvmnet.build("m.tvmnet", overrides={"context": 9})
    before = contents(".")
    for place in ("source", "m.tvmnet", artifact):
        with pytest.raises(tvmnet.UserError, match="left alone"):
            export(artifact, place, "transformers")
    with files_of_at_most(5000), pytest.raises(tvmnet.UserError, match="cannot write out"):
        export(artifact, "out", "transformers")
    assert contents(".") == before
    export(artifact, "out", "transformers")
    assert Path("out/README.md").read_text() == "mine"
    assert json.loads(Path("out/tokenizer_config.json").read_text())["model_max_length"] == 9


def test_a_replaced_export_is_told_of_and_leaves_no_empty_folder(caplog):
    caplog.set_level("INFO", "compiler")
    tiny.publish("bert")
    embedder = tvmnet.build(tvmnet.new("e.tvmnet", source="source", task="embed"))
    out = export(embedder, format="transformers", out="out")
    assert (out / "1_Pooling").is_dir() and "replaced" not in caplog.text
    (out / "mine").mkdir()
    export(tvmnet.build(tvmnet.new("c.tvmnet", source="source")), format="transformers", out="out")
    assert "replaced an earlier export" in caplog.text
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["mine"]
    Path("old.onnx").touch()
    export(embedder, "old.onnx")
    assert "old.onnx; it replaced an earlier file" in caplog.text
