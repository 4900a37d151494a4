"""What a source's files say is honoured or refused. The spec's PyTorch twin computes it here."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch.nn import functional

import tvmnet
from benchmarks.twins.torch_model import TorchTwin
from compiler.elaborate import read_network
from compiler.export import export
from compiler.families.design import Design
from compiler.families.family import definition, family_of, model_types
from compiler.families.files import Held
from runtime.artifact import read_learned
from tests.families import tiny
from tests.families.tiny import OTHERS, TEXTS, assert_close

pytestmark = pytest.mark.usefixtures("uncompiled")

TWO_LAYERS = {"num_hidden_layers": 2}
STAGES = {"hidden_sizes": [4, 8, 8], "depths": [1, 2, 1]}


def twin(**options):
    spec = tvmnet.new("m.tvmnet", source="source", force=True, **options)
    model = TorchTwin(read_network(spec.read_text())).eval()
    model.load(read_learned(tvmnet.build(spec)).parameters)
    return model


def pixels_for(kind, reference):
    processor = tiny.preparer(kind, reference.config)
    images = list(map(Image.open, tiny.write_pictures()))
    return [
        processor(images, do_normalize=normalises, return_tensors="pt").pixel_values
        for normalises in (False, True)
    ]


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", TWO_LAYERS | {"layer_norm_eps": 0.1, "pad_token_id": None, "type_vocab_size": 3}),
        ("distilbert", {"n_layers": 2, "activation": "relu", "sinusoidal_pos_embds": True}),
        ("roberta", TWO_LAYERS | {"pad_token_id": 3, "hidden_act": "gelu_new"}),
        ("xlm-roberta", TWO_LAYERS),
        ("vit", TWO_LAYERS | {"qkv_bias": False, "image_size": [9, 12], "patch_size": [4, 3]}),
        ("resnet", STAGES | {"layer_type": "basic", "hidden_act": "silu"}),
        ("resnet", STAGES | {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
    ],
)
def test_a_spec_and_its_export_are_the_sources_model(kind, settings, has_head):
    reference = tiny.publish(kind, classes=tiny.CLASSES if has_head else None, **settings)
    ours = theirs = torch.randint(5, 300, (2, 9))
    if kind in tiny.IMAGE_FAMILIES:
        ours, theirs = pixels_for(kind, reference)
    given = reference(theirs)
    if has_head:
        expected = given.logits
    elif kind == "resnet":
        expected = given.pooler_output.flatten(1)
    else:
        states = given.last_hidden_state
        expected = states[:, 0] if kind == "vit" else states.mean(1)
    assert_close(twin()(ours), expected)

    names = {name for name in reference.state_dict() if not name.endswith("num_batches_tracked")}
    own = set(read_learned("build/m").parameters)
    assert own == {name for name in names if not name.startswith("pooler.")}
    exported, report = tiny.auto_class(kind, has_head).from_pretrained(
        export("build/m", format="transformers"), output_loading_info=True
    )
    assert not any(report.values())
    assert [one.dtype for one in exported.buffers()] == [one.dtype for one in reference.buffers()]
    assert all(map(torch.equal, exported(theirs).to_tuple(), given.to_tuple()))


def test_every_activation():
    ids = torch.randint(5, 300, (2, 9))
    for number, name in enumerate(definition("common")["choices"]["activation"]):
        reference = tiny.publish("bert", hidden_act=name, seed=number)
        assert_close(twin()(ids), reference(ids).logits, name)


@pytest.mark.parametrize(("mode", "later"), [("cls_token", ["Normalize"]), ("max_tokens", [])])
def test_pooling(mode, later):
    ids, reference = torch.randint(5, 300, (2, 9)), tiny.publish("bert", classes=None)
    tiny.add_modules("source", mode, *later, context=21)
    states = reference(ids).last_hidden_state
    assert_close(twin()(ids), functional.normalize(states[:, 0]) if later else states.amax(1))
    again = tvmnet.new("again/m.tvmnet", source=export("build/m", format="transformers"))
    models = [path.read_text().partition("let rate")[2] for path in (again, Path("m.tvmnet"))]
    assert models[0] == models[1] and "context = 21" in models[0]


@pytest.mark.parametrize("kind", model_types())
def test_the_defaults_are_those_of_transformers(kind):
    def constants(config):
        files = Held(kind, {"config.json": config.encode()})
        family = family_of(files)
        read = family.read_constants(files)
        # A language model derives some of its sizes, where a full config spells them out.
        design = Design(family=family, constants=read, input="ids", outputs=None)
        return design.write() if family.generates else read

    full = transformers.AutoConfig.for_model(kind).to_json_string(use_diff=False)
    assert constants(json.dumps({"model_type": kind})) == constants(full)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"model_type": "mpnet"}),
        ("config.json", {"position_embedding_type": "relative_key"}),
        ("config.json", {"is_decoder": True}),
        ("config.json", {"hidden_act": "mish"}),
        ("config.json", {"problem_type": "ranking"}),
        ("config.json", {"id2label": {"1": "a", "2": "b"}}),
        ("config.json", {"hidden_size": "8\nlet x = 1"}),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}),
        ("config.json", {"pruned_heads": {"0": [1]}}),
        ("config.json", {"rope_theta": 1000}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("preprocessor_config.json", {"image_processor_type": "DonutImageProcessor"}),
        ("preprocessor_config.json", {"do_flip_channel_order": True}),
        ("preprocessor_config.json", {"size": {"longest_edge": 12}}),
        ("preprocessor_config.json", {"size": 16}),
    ],
)
def test_what_is_not_honoured_is_named(file, changes):
    tiny.publish("vit" if file.startswith("preprocessor") else "bert")
    tiny.edit(f"source/{file}", **changes)
    with pytest.raises(tvmnet.UserError, match=f"(?s){file}.*{next(iter(changes))}"):
        tvmnet.new("m.tvmnet", source="source")
    assert not Path("m.tvmnet").exists()


@pytest.mark.parametrize(
    ("modules", "named"), [(["mean_tokens", "Dense"], "Dense"), (["lasttoken"], "lasttoken")]
)
def test_other_modules_are_refused(modules, named):
    tiny.publish("bert", classes=None)
    tiny.add_modules("source", *modules)
    with pytest.raises(tvmnet.UserError, match=named):
        tvmnet.new("m.tvmnet", source="source")


def test_the_keys_that_old_releases_left_do_no_harm():
    tiny.publish("bert")
    before = tvmnet.new("m.tvmnet", source="source").read_text()
    strays = {"_num_labels": 3, "directionality": "bidi", "pooler_fc_size": 768, "top_k": 50}
    tiny.edit("source/config.json", **strays, output_past=True, pruned_heads={}, anything=None)
    assert tvmnet.new("m.tvmnet", source="source", force=True).read_text() == before


@pytest.mark.parametrize(
    ("kind", "vocabulary_only", "changes"),
    [
        ("bert", False, {"do_lower_case": False}),
        ("bert", True, {"strip_accents": False}),
        ("bert", False, {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": False}),
        ("distilbert", True, {}),
        ("roberta", False, {"add_prefix_space": True}),
        ("roberta", True, {}),
        ("xlm-roberta", False, {}),
    ],
)
def test_tokens_are_those_of_transformers(kind, vocabulary_only, changes):
    tiny.publish(kind)
    tiny.edit("source/tokenizer_config.json", **changes)
    mask = json.loads(Path("source/tokenizer_config.json").read_text())["mask_token"]
    tiny.edit("source/special_tokens_map.json", mask_token={"content": mask, "lstrip": True})
    if vocabulary_only:
        Tokenizer.from_file("source/tokenizer.json").model.save("source")
        Path("source/tokenizer.json").unlink()
    twin()
    ours = Tokenizer.from_file("build/m/source/tokenizer.json")
    texts = [*TEXTS[1:], "  two  blanks [MASK] <mask> \u4e2d\u6587 "]
    for folder in ("source", export("build/m", format="transformers")):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert [one.ids for one in ours.encode_batch(texts)] == theirs(texts).input_ids
        pair = ours.encode(TEXTS[0], OTHERS[0])
        expected = theirs(TEXTS[0], OTHERS[0], return_token_type_ids=True)
        assert (pair.ids, pair.type_ids) == (expected.input_ids, expected.token_type_ids)


@pytest.mark.parametrize(
    "settings",
    [
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 20, "crop_pct": 0.7},
        {"image_processor_type": "ConvNextImageProcessor", "do_normalize": False},
        {"image_processor_type": "ViTImageProcessor", "size": 18, "rescale_factor": 0.01},
        {"image_processor_type": "DeiTImageProcessor", "size": 24, "crop_size": 17},
        {"image_processor_type": "BitImageProcessor", "size": 19, "crop_size": 16, "resample": 1},
    ],
)
def test_a_processor_is_read_and_written_as_it_works(settings):
    tiny.publish("resnet")
    Path("source/preprocessor_config.json").write_text(json.dumps(settings))
    twin()
    image = Image.open(tiny.write_pictures()[0])
    theirs, ours = (
        transformers.pipeline("image-classification", str(folder)).image_processor(image)
        for folder in ("source", export("build/m", format="transformers"))
    )
    assert_close(np.asarray(ours.pixel_values[0]), np.asarray(theirs.pixel_values[0]))
