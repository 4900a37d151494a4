"""Adapters come, change and go, and nothing that was learned is lost or changed."""

import numpy as np
import pytest

import compiler
import runtime
from compiler.elaborate import read_network
from runtime.artifact import read_learned, read_meta
from runtime.errors import UserError
from tests.driver.support import SPEC, contents, same, samples, train_a_little, weights
from tests.parity.harness import spec as spec_of

ADAPTER = "lora(2, alpha=6)"


def build(out, adapter=ADAPTER, **options):
    overrides = {"ema": 0.5} | ({"adapter": adapter} if adapter else {})
    return compiler.build(SPEC, out, overrides=overrides, **options)


def predictions(artifact):
    with runtime.load(artifact) as model:
        return model.predict(samples()[0])


def base_of(artifact):
    return {name: one for name, one in weights(artifact).items() if "lora" not in name}


@pytest.fixture
def adapted(trained):
    train_a_little(build(trained))
    return trained


def test_a_new_adapter_keeps_the_model_and_alone_trains(trained):
    before, base, reading = predictions(trained), base_of(trained), read_learned(trained).data
    build(trained)
    np.testing.assert_array_equal(predictions(trained), before)
    assert read_learned(trained).data == reading
    described = {"rank": 2, "alpha": 6, "dropout": 0, "layers": ["body", "head"]}
    assert read_meta(trained)["training"]["adapter"] == described
    assert 0.3 < np.abs(weights(trained)["body.lora_A.weight"]).max() <= 4**-0.5

    train_a_little(trained)
    assert same(base_of(trained), base)
    assert np.abs(predictions(trained) - before).max() > 0.1


def test_weights_without_adapters_can_be_imported_again_and_again(trained):
    np.savez("base.npz", **weights(trained))
    for adapter in ADAPTER, ADAPTER, 'lora(1, on="head")', None:
        np.testing.assert_array_equal(
            predictions(build("new", adapter, params="base.npz")), predictions(trained)
        )
    np.savez("half.npz", **weights(trained), **{"head.lora_B.weight": np.ones((3, 2), np.float32)})
    with pytest.raises(UserError, match=r"missing: head\.lora_A\.weight"):
        build("other", params="half.npz")


@pytest.mark.parametrize("is_imported", [False, True])
def test_another_alpha_and_a_higher_rank_change_no_prediction(adapted, is_imported, caplog):
    before = predictions(adapted)
    grown = build("new", "lora(3)", params=adapted) if is_imported else build(adapted, "lora(3)")
    np.testing.assert_allclose(predictions(grown), before, atol=1e-5)
    assert "converted to the new rank and alpha" in caplog.text
    assert not read_learned(grown).counters.updates

    train_a_little(grown)
    assert weights(grown)["head.lora_B.weight"][:, 2].all()


def test_a_lower_rank_is_refused_with_both_ranks(adapted):
    with pytest.raises(UserError, match="the trained rank 2, where the spec's is 1"):
        build(adapted, "lora(1)")


@pytest.mark.parametrize("adapter", [None, 'lora(1, on="head")'])
def test_trained_adapters_go_only_when_discarded(adapted, adapter):
    files, base = contents(adapted), base_of(adapted)
    with pytest.raises(UserError, match=r"on body, head: .*--reinit '\*\.lora_\*'"):
        build(adapted, adapter)
    assert contents(adapted) == files
    assert same(base_of(build(adapted, adapter, reinit="*.lora_*")), base)


@pytest.mark.parametrize("adapter", [None, 'lora(1, on="head")'])
def test_untrained_adapters_go_freely(trained, adapter):
    before = predictions(trained)
    np.testing.assert_array_equal(predictions(build(build(trained), adapter)), before)


def test_a_model_that_only_predicts_keeps_its_adapters(adapted):
    before = predictions(adapted)
    compiler.build(SPEC[: SPEC.index("train {")], adapted, overrides={"adapter": ADAPTER})
    np.testing.assert_allclose(predictions(adapted), before, atol=1e-6)


def test_tied_layers_get_none():
    body = 'a: dense(4); b: dense(4, weight="a.weight"); c: dense(4); d: reuse(c)'
    network = read_network(spec_of("x: f32[4]", body, adapter="lora(2)"))
    assert network.trained == {"c.lora_A.weight", "c.lora_B.weight"}


def test_dropout_is_only_on_the_way_into_the_adapter():
    text = spec_of("x: f32[2000]", "a: dense(1)", adapter="lora(1, 3, dropout=0.25)", batch=1)
    x, values = np.ones((1, 2000), np.float32), {"weight": 2e-3, "bias": 0, "lora_A.weight": 1e-3}
    with runtime.load(compiler.build(text, "dropping")) as model:
        ones = {name: np.ones_like(one) for name, one in model.get_params().items()}
        model.set_params({name: one * values.get(name[2:], 1) for name, one in ones.items()})
        assert model.predict(x) == pytest.approx(4 + 3 * 2, rel=1e-4)
        is_kept = model.gradients(x, 0 * x[:, :1])["a.lora_A.weight"] != 0
        assert is_kept.mean() == pytest.approx(0.75, abs=0.05)
        output = 4 + 3 * 2 * is_kept.mean() / 0.75
        assert model.step(x, 0 * x[:, :1]) == pytest.approx(output**2, rel=1e-4)
