"""Where a build's weights come from, and that nothing trained is lost to them."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import tvmnet
from compiler.export import export
from runtime.artifact import ArtifactWriter, read_artifact, read_learned, read_meta
from runtime.data import Reading
from tests.driver.support import same, weights
from tests.families import tiny

pytestmark = pytest.mark.usefixtures("uncompiled")

WEIGHTS = "source/model.safetensors"
QUERY = "bert.encoder.layer.0.attention.self.query.weight"
COMMIT = "0123456789" * 4


def spec_for(**options):
    return tvmnet.new("m.tvmnet", **{"source": "source", "force": True} | options)


def arrays(model):
    return {name: one.float().numpy() for name, one in model.state_dict().items()}


def pretend_to_train(directory="build/m"):
    saved = read_artifact(directory)
    changed = {name: one + 1 for name, one in saved.learned.parameters.items()}
    with ArtifactWriter(directory) as writer:
        writer.write(saved.meta, saved.files, replace(saved.learned, parameters=changed))
    return changed


def classes_of(artifact):
    return Reading.of_learned(read_learned(artifact), read_meta(artifact)).classes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_shards_of_any_float_type(dtype):
    model = tiny.publish("bert").to(dtype)
    Path(WEIGHTS).unlink()
    model.save_pretrained("source", max_shard_size=2000)
    spec = spec_for()
    assert same(weights(tvmnet.build(spec)), arrays(model))
    next(Path("source").glob("model-00002*")).unlink()
    with pytest.raises(tvmnet.UserError, match="lacks model-00002"):
        tvmnet.build(spec, "other")


def test_old_names_and_another_head(caplog):
    model = tiny.publish("bert", auto=transformers.AutoModelForMaskedLM, initializer_range=0.5)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(WEIGHTS).items()
    }
    save_file(old | {"bert.embeddings.position_ids": torch.arange(66)}, WEIGHTS)
    found = weights(tvmnet.build(spec_for(data=tiny.labelled_texts())))
    assert same(
        {n: one for n, one in found.items() if n in arrays(model)},
        {name: one for name, one in arrays(model).items() if name.startswith("bert.")},
    )
    drawn = "bert.pooler.dense.weight, bert.pooler.dense.bias, classifier.weight, classifier.bias"
    assert (
        f"drew afresh: {drawn}\n" in caplog.text and "not used from ./source: cls." in caplog.text
    )
    assert (
        not found["classifier.bias"].any() and 0.3 < found["bert.pooler.dense.weight"].std() < 0.7
    )
    bare = weights(tvmnet.build(spec_for(task="embed"), "bare"))
    assert same(bare, arrays(model.bert))


def test_a_head_is_kept_only_for_its_own_classes():
    own = arrays(tiny.publish("bert", classes=["dog", "Bird", "cat"]))["classifier.weight"]
    for labels, is_kept in ((tiny.CLASSES, True), (["a", "b", "c"], False)):
        artifact = tvmnet.build(spec_for(data=tiny.labelled_texts(labels)))
        assert np.array_equal(weights(artifact)["classifier.weight"], own) == is_kept
        assert classes_of(artifact) == (("dog", "Bird", "cat") if is_kept else ())


@pytest.mark.parametrize(
    ("tensor", "fault"),
    [(None, "missing"), (torch.ones(8, 9), "misshapen"), (torch.ones(8, 8) / 0, "not finite")],
)
def test_a_faulty_tensor_of_the_body(tensor, fault):
    tiny.publish("bert")
    tensors = load_file(WEIGHTS) | {QUERY: tensor}
    save_file({name: one for name, one in tensors.items() if one is not None}, WEIGHTS)
    with pytest.raises(tvmnet.UserError, match=f"{fault}: {QUERY}"):
        tvmnet.build(spec_for())
    assert QUERY in weights(tvmnet.build("m.tvmnet", reinit=QUERY))


def test_the_source_can_give_only_its_tokenizer_but_not_by_accident():
    published = arrays(tiny.publish("bert"))
    artifact = tvmnet.build(spec_for(), reinit="*")
    assert not np.array_equal(weights(artifact)[QUERY], published[QUERY])
    assert (artifact / "source/tokenizer.json").exists()
    with pytest.raises(tvmnet.UserError, match="no parameter has a name that BERT gives"):
        tvmnet.build('pretrained { source = "source" }; model own { input x: f32[2]; dense(2) }')


def test_a_rebuild_keeps_what_was_trained_and_needs_no_source():
    tiny.publish("bert")
    tvmnet.build(spec_for())
    trained, tokenizer = pretend_to_train(), Path("build/m/source/tokenizer.json").read_bytes()
    assert same(weights(tvmnet.build("m.tvmnet", force=True)), trained)
    shutil.move("source", "moved")
    for artifact in (
        tvmnet.build("m.tvmnet"),
        tvmnet.build("m.tvmnet", overrides={"context": 9}),
        tvmnet.build("build/m", "copy"),
        tvmnet.build("m.tvmnet", "given", params="build/m"),
        tvmnet.build("m.tvmnet", overrides={"pretrained.source": '"./moved"'}),
    ):
        assert same(weights(artifact), trained)
        assert (artifact / "source/tokenizer.json").read_bytes() == tokenizer
    redrawn = weights(tvmnet.build("build/m", "copy", reinit="classifier.*"))
    assert np.array_equal(redrawn[QUERY], trained[QUERY]) and not redrawn["classifier.bias"].any()
    assert export("copy", format="transformers").is_dir()


def test_another_source_replaces_only_what_was_never_trained():
    tiny.publish("bert")
    tvmnet.build(spec_for())
    second = arrays(tiny.publish("bert", seed=1))
    assert same(weights(tvmnet.build("m.tvmnet")), second)
    trained, third = pretend_to_train(), arrays(tiny.publish("bert", seed=2))
    with pytest.raises(tvmnet.UserError, match="would discard them"):
        tvmnet.build("m.tvmnet")
    assert same(weights("build/m"), trained)
    assert same(weights(tvmnet.build("m.tvmnet", force=True)), third)


def test_a_layer_that_is_added_back_is_never_drawn_at_random(caplog):
    published = arrays(tiny.publish("bert", num_hidden_layers=2))
    tvmnet.build(spec_for(), overrides={"layers": 1})
    assert "this model has layers = 1, where ./source has 2\n" in caplog.text
    pretend_to_train()
    with pytest.raises(tvmnet.UserError, match=r"missing: bert\.encoder\.layer\.1"):
        tvmnet.build("m.tvmnet")
    assert same(weights(tvmnet.build("m.tvmnet", force=True)), published)


def test_folders_that_hold_no_usable_model():
    tiny.publish("bert")
    Path(WEIGHTS).write_bytes(Path(WEIGHTS).read_bytes()[:-9])
    with pytest.raises(tvmnet.UserError, match="the file is incomplete"):
        tvmnet.build(spec_for())
    Path(WEIGHTS).rename("source/pytorch_model.bin")
    for source, cause in (
        ("source", "pytorch_model.bin but no model.safetensors"),
        ("./absent", "does not exist"),
        (".", "no config.json"),
    ):
        with pytest.raises(tvmnet.UserError, match=cause):
            spec_for(source=source)


@pytest.fixture
def hub(monkeypatch):
    """Serves ./source in place of the Hub, and caches as its client does, until it fails."""
    state = SimpleNamespace(failure=None, downloads=[])
    cache = Path("cache/models--owner--name").absolute()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache.parent))

    def model_info(name, **_):
        if state.failure:
            raise state.failure
        files = [SimpleNamespace(rfilename=path.name) for path in Path("source").iterdir()]
        return SimpleNamespace(siblings=files)

    def download(name, file, revision):
        state.downloads.append((file, revision))
        for folder in ("refs", f"snapshots/{COMMIT}"):
            (cache / folder).mkdir(parents=True, exist_ok=True)
        (cache / "refs/main").write_text(COMMIT)
        return shutil.copy(Path("source", file), cache / "snapshots" / COMMIT)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_the_hub_gives_only_what_is_needed_and_then_the_cache_does(hub):
    published = arrays(tiny.publish("bert"))
    Path("source/pytorch_model.bin").touch()
    assert f'revision = "{COMMIT}"' in spec_for(source="owner/name").read_text()
    assert all(file.endswith(".json") for file, _ in hub.downloads)
    hub.downloads.clear()
    tvmnet.build("m.tvmnet")
    assert hub.downloads == [("config.json", COMMIT), ("model.safetensors", COMMIT)]
    hub.failure = errors.OfflineModeIsEnabled()
    assert same(weights(tvmnet.build(spec_for(source="owner/name"), "offline")), published)


def refusal(kind, status):
    response = SimpleNamespace(headers={}, request=None, status_code=status, reason_phrase="No")
    return kind("refused", response=response)


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (ConnectionError("no route"), "cannot reach the Hugging Face Hub for owner/name"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (refusal(errors.GatedRepoError, 403), "owner/name is gated"),
        (refusal(errors.RepositoryNotFoundError, 401), "neither a folder nor a model"),
        (refusal(errors.RevisionNotFoundError, 404), "has no revision"),
        (refusal(errors.HfHubHTTPError, 503), "does not give owner/name: 503"),
    ],
)
def test_the_hubs_refusals(hub, failure, words):
    hub.failure = failure
    with pytest.raises(tvmnet.UserError, match=words):
        spec_for(source="owner/name")


def test_checking_loads_no_library_for_sources():
    tiny.publish("bert")
    spec_for()
    code = "import sys, compiler.cli as c; c.main(['check', 'm.tvmnet']); print(*sys.modules)"
    code = f"import sys; sys.path.insert(0, {str(Path(tvmnet.__file__).parents[1])!r}); {code}"
    said = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "classifier" in said
    assert not {"huggingface_hub", "tokenizers", "jinja2", "numpy", "tvm"} & set(said)
