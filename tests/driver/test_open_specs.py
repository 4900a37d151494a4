"""Building from text, and rebuilding or importing where a spec has heads or shared parameters."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import compiler
import runtime
from compiler.cli import main
from runtime.artifact import read_meta
from runtime.errors import UserError
from tests.driver.support import SPEC, same, train_a_little, weights

pytestmark = pytest.mark.usefixtures("compilations")

TIED = """
model tied {
  input tokens: i32[3]
  wte: embedding(5, 4); head: dense(5, bias=false, weight="wte.weight")
}
"""
HEADS = """
let kinds = 3
model heads {
  input x: f32[4]; target kind: i32[]; target size: i32[]
  body: dense(5); a: dense(kinds); b: dense(2) <- body
  output a, b
}
train {
  batch = 8; optimizer = adam
  loss = cross_entropy(a, kind, weight="balanced") + cross_entropy(b, size)
}
"""
X = np.random.default_rng(0).random((6, 4))
Y = {"kind": ["ash", "ash", "ash", "elm", "elm", "oak"], "size": ["big", "small"] * 3}


def test_a_text_is_built_as_its_file_would_be(spec):
    built = compiler.build(SPEC)
    assert built == Path("build/tiny")
    assert read_meta(built)["revision"] == read_meta(compiler.build(spec, "other"))["revision"]
    train_a_little(built)
    learned = weights(built)
    assert same(weights(compiler.build(SPEC)), learned)
    with pytest.raises(UserError, match="holds trained weights that do not fit"):
        compiler.build("model tiny { input x: f32[4]; dense(2) }")
    assert same(weights(built), learned)


def test_a_text_is_told_from_a_path():
    Path("model {a}.tvmnet").write_text(SPEC)
    assert compiler.build("model {a}.tvmnet") == Path("build/tiny")
    for path in ("absent.tvmnet", "my specs/absent", "{seed}.tvmnet", Path("model m { }")):
        with pytest.raises(UserError, match="cannot read"):
            compiler.build(path)
    with pytest.raises(UserError, match="<spec>:1:"):
        compiler.build("model m { input x: f32[4]; dens(2) }" + " " * 5000)


def test_a_model_that_only_predicts_takes_a_batch_and_a_budget(capsys):
    Path("m.tvmnet").write_text("model m { input x: f32[64]; dense(64); relu; dense(2) }")
    assert main(["build", "m.tvmnet", "--set", "batch=2", "--memory", "1MiB"]) == 0
    with runtime.load("build/m") as model:
        assert (model.meta["batch"], model.meta["training"]) == (2, None)
        assert model.predict(np.ones((5, 64))).shape == (5, 2)
    assert main(["build", "m.tvmnet", "--memory", "1KiB"]) == 2
    assert main(["build", "m.tvmnet", "--set", "precision=bf16", "--target", "x86-64-v3"]) == 0
    assert "has no bfloat16 instructions" in capsys.readouterr().err


def test_a_tied_tensor_loads_under_any_of_its_names_unless_they_differ():
    table = np.arange(20, dtype=np.float32).reshape(5, 4)
    for number, (names, metadata) in enumerate(
        [
            (["wte.weight", "head.weight"], None),
            (["wte.weight"], {"head.weight": "wte.weight"}),
            (["head.weight"], {"wte.weight": "head.weight"}),
            (["head.weight"], None),
        ]
    ):
        save_file(dict.fromkeys(names, table), "w.safetensors", metadata)
        built = compiler.build(TIED, f"out{number}", params="w.safetensors")
        assert same(weights(built), {"wte.weight": table})
    np.savez("w.npz", **{"wte.weight": table, "head.weight": table + 1})
    with pytest.raises(UserError, match=r"head.weight differs from wte.weight"):
        compiler.build(TIED, params="w.npz")
    assert same(
        weights(compiler.build(TIED, params="w.npz", reinit="head.*")), {"wte.weight": table}
    )


@pytest.fixture
def rebuilt():
    model = runtime.load(compiler.build(HEADS))
    model.fit(X, Y, 1, progress=False)
    model.save()

    def rebuild(text, **options):
        reading = runtime.load(compiler.build(text, **options)).description
        return {name: one.classes for name, one in reading.targets.items()}, reading.class_weights

    return rebuild


KIND, SIZE = {"kind": ("ash", "elm", "oak")}, {"size": ("big", "small")}
WEIGHTS = {"kind": pytest.approx([2 / 3, 1, 2])}


@pytest.mark.parametrize(
    ("old", "new", "options", "expected"),
    [
        ("", "", {"executor": "vm"}, (KIND | SIZE, WEIGHTS)),
        ("output a, b", "output b, body, a", {}, (KIND | SIZE, WEIGHTS)),
        ("", "", {"reinit": "b.*"}, (KIND, WEIGHTS)),
        ("", "", {"reinit": "a.*"}, (SIZE, {})),
        ("", "", {"reinit": "a.*", "overrides": {"kinds": 4}}, (SIZE, {})),
        ("size", "girth", {}, (KIND, WEIGHTS)),
    ],
)
def test_a_rebuild_keeps_what_it_knows_of_each_target_that_stays(
    rebuilt, old, new, options, expected
):
    assert rebuilt(HEADS.replace(old, new), **options) == expected


def test_another_loss_formula_is_another_experiment(caplog):
    np.savez("d.npz", x=X, kind=[0, 1, 2] * 2, size=[0, 1] * 3)
    for factor, verdict in (("2", ""), ("(2)", "so it goes on"), ("3", "have changed")):
        Path("m.tvmnet").write_text(HEADS.replace("+ cross", f"+ {factor} * cross"))
        caplog.clear()
        assert main(["train", "m.tvmnet", "--data", "d.npz", "--reinit", "*"]) == 0
        assert verdict in caplog.text


def test_a_target_that_gains_a_name_keeps_its_classes(spec):
    model = runtime.load(compiler.build(spec))
    model.fit(X, Y["kind"], 1, progress=False)
    model.save()
    text = SPEC.replace("  body:", "  target kind: i32[]\n  body:")
    model = runtime.load(compiler.build(text.replace("cross_entropy", "cross_entropy(head, kind)")))
    assert model.description.targets["kind"].classes == KIND["kind"]
    assert model.evaluate(X, {"kind": Y["kind"]}) == model.evaluate(X, Y["kind"])


def test_a_layer_that_renumbers_others_is_named_as_the_cause():
    text = SPEC.replace("head: ", "")
    train_a_little(compiler.build(text))
    with pytest.raises(UserError, match=r"2\.\w+ may have become 3\.\w+: .* Labels"):
        compiler.build(text.replace("relu", "relu; dropout"))


def test_sample_finds_the_scores_of_which_the_loss_reads_a_part(capsys):
    Path("m.tvmnet").write_text("""
        model m { input t: i32[..4]; h: embedding(3, 5); z: dense(3); output h, z }
        train { batch = 8; loss = cross_entropy(z[:-1], t[1:]); optimizer = adam(lr=0.1) }""")
    Path("t.txt").write_text("abc" * 200)
    assert main(["train", "m.tvmnet", "--data", "t.txt", "--steps", "40"]) == 0
    capsys.readouterr()
    assert main(["sample", "build/m", "--prompt", "ab", "--length", "7", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "abcabcabc\n"
