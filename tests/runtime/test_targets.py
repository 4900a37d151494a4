"""Several outputs and targets, none, and class weights, against PyTorch."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import compiler
import runtime
from runtime.cli import main
from runtime.errors import UserError
from runtime.plotting import draw_history
from tests.runtime.support import bits, clusters, loss_and_accuracies, three_targets, write_npz


def tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


def learnable(model):
    return {name: one.requires_grad_() for name, one in tensors(model.get_params()).items()}


def dense(params, name, x):
    return functional.linear(torch.as_tensor(x), params[f"{name}.weight"], params[f"{name}.bias"])


def heads(params, x):
    hidden = dense(params, "body", x).tanh()
    return {name: dense(params, name, hidden) for name in ("kind", "mark", "size")}


def heads_loss(params, x, y):
    out, y = heads(params, x), tensors(y)
    return (
        functional.cross_entropy(out["kind"], y["label"], torch.tensor([1, 3, 0.5]))
        + functional.binary_cross_entropy_with_logits(out["mark"], y["flag"])
        + 0.3 * functional.mse_loss(out["size"], y["width"])
    )


def part(y, rows):
    return {name: array[rows] for name, array in y.items()}


def assert_stepped(model, params, lr):
    for name, found in model.get_params().items():
        assert_allclose(found, (params[name] - lr * params[name].grad).detach(), atol=1e-6)


def test_a_step_takes_targets_by_name(load):
    model, (x, y) = load("heads"), three_targets(7)
    params = learnable(model)
    loss = heads_loss(params, x, y)
    loss.backward()
    for name, gradient in model.gradients(x, y).items():
        assert_allclose(gradient, params[name].grad, atol=1e-6)
    assert model.step(x, dict(reversed(y.items()))) == pytest.approx(loss.item(), rel=1e-5)
    assert_stepped(model, params, 0.1)


@pytest.mark.parametrize("count", [0, 3, 19])
def test_predict_gives_every_output_and_needs_no_target(load, count):
    model, x = load("heads"), clusters(count)[0]
    found, expected = model.predict(x), heads(tensors(model.get_params()), x)
    assert list(found) == ["kind", "mark", "size"]
    for name, output in found.items():
        assert_allclose(output, expected[name], atol=1e-6, strict=True)


def test_wrong_targets_are_refused_and_change_nothing(load):
    model, (x, y) = load("heads"), three_targets(4)
    before = bits(model.get_params())
    for wrong, message in [
        (None, "the targets y are missing: 'label', 'flag', 'width'"),
        (y["label"], r"a dict of the targets \['label', 'flag', 'width'\], not one array"),
        ({"label": y["label"]}, r"not a dict of \['label'\]"),
        (y | {"label": y["label"] + 3}, "target 'label' takes 0 to 2"),
        (y | {"flag": y["flag"] - 1}, "target 'flag' takes probabilities"),
        (y | {"width": x}, r"target 'width' has shape \[4, 6\]"),
    ]:
        for call in (model.step, model.gradients, model.evaluate, model.fit):
            with pytest.raises(UserError, match=message):
                call(x, wrong)
    assert bits(model.get_params()) == before


def test_a_formula_weighs_batches_by_samples_and_each_head_has_its_accuracy(load):
    model, (x, y) = load("heads"), three_targets(11)
    params = tensors(model.get_params())
    full, rest = (heads_loss(params, x[at], part(y, at)).item() for at in (slice(8), slice(8, 11)))
    out = model.predict(x)
    kind = np.mean((out["kind"].argmax(1) == y["label"])[y["label"] >= 0])
    assert loss_and_accuracies(model.evaluate(x, y)) == pytest.approx(
        {
            "loss": (8 * full + 3 * rest) / 11,
            "accuracy": kind,
            "accuracy_kind": kind,
            "accuracy_mark": np.mean((out["mark"] > 0) == y["flag"]),
        }
    )


def test_a_term_with_no_label_in_a_batch_does_not_end_a_run(load):
    model, (x, y) = load("heads"), three_targets(8)
    unlabelled, before = y | {"label": np.full(8, -100)}, model.get_params()
    (record,) = model.fit(x, unlabelled, 1, progress=False)
    assert record["loss"] > 0 and record["accuracy_kind"] is None
    assert np.array_equal(model.get_params()["kind.weight"], before["kind.weight"])
    assert np.isnan(model.step(x, unlabelled))


def test_the_commands_take_several_targets(fresh, tmp_path, capsys):
    directory, data = str(fresh("heads")), write_npz(tmp_path / "d.npz", three_targets(40))
    options = ["--valid-fraction", "0.25", "--patience", "2", "--epochs", "3", "--json"]
    assert main(["train", directory, "--data", data, *options]) == 0
    out, err = capsys.readouterr()
    of_each = [
        f"{kind}{own}" for kind in ("accuracy", "f1", "auc") for own in ("", "_kind", "_mark")
    ]
    assert list(json.loads(out)) == ["loss", *of_each, "rmse", "mae", "samples"]
    assert "  valid accuracy kind " in err and "  valid accuracy 0" not in err
    assert main(["eval", directory, "--data", data, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["held_out"] == pytest.approx(json.loads(out))

    assert main(["predict", directory, "--data", data, "-o", str(tmp_path / "p.npz")]) == 0
    with runtime.load(directory) as model, np.load(tmp_path / "p.npz") as written:
        assert bits(written) == bits(model.predict(three_targets(40)[0]))
        panels = [axes.get_ylabel() for axes in draw_history(model.history, "heads").axes]
    assert sorted(panels) == sorted(
        ["loss", "rmse", "mae", *(one for one in of_each if "_" in one)]
    )


def test_a_model_with_no_target_takes_none_or_nothing(load):
    model = load("coder")
    pixels = np.random.default_rng(0).integers(256, size=(8, 6), dtype=np.uint8)
    x, params = torch.tensor(pixels) / 255, learnable(model)
    code = dense(params, "code", x)
    back = dense(params, "back", code)
    loss = functional.binary_cross_entropy_with_logits(back, x) + 0.1 * (code**2).mean()
    loss.backward()
    scores = {"loss": loss.item()}
    assert model.evaluate(pixels) == model.evaluate(x, None) == pytest.approx(scores)
    assert model.gradients(x).keys() == params.keys()
    assert model.step(pixels, None) == pytest.approx(loss.item())
    assert_stepped(model, params, 0.5)
    for valid in (x, (x,), (x, None)):
        assert "valid_loss" in model.fit(pixels, epochs=1, valid=valid, progress=False)[0]

    with pytest.raises(UserError, match="this model has no targets"):
        model.step(x, np.zeros(8))
    with pytest.raises(UserError, match="input 'x' takes probabilities"):
        model.step(x - 1)
    assert model.predict(x - 1)["code"].shape == (8, 2)


def test_soft_targets_are_scored_as_one_batch_against_their_likeliest_class(load):
    model, x = load("soft"), clusters(19)[0]
    chances = torch.tensor(x[:, :3]).softmax(1)
    scores = torch.tensor(model.predict(x))
    assert loss_and_accuracies(model.evaluate(x, chances)) == pytest.approx(
        {
            "loss": functional.cross_entropy(scores, chances, torch.tensor([1, 3, 0.5])).item(),
            "accuracy": (scores.argmax(1) == chances.argmax(1)).float().mean().item(),
        }
    )


def test_balanced_weights_make_accumulated_batches_one_batch(fresh, capsys):
    directory, x = fresh("balanced"), clusters(13)[0] / 3
    y = np.repeat([0, 1, 2, -100], [8, 3, 1, 1])
    weight, model = torch.tensor([0.5, 4 / 3, 4]), runtime.load(directory)
    for call in (model.step, model.gradients, model.evaluate):
        with pytest.raises(UserError, match=r"(?s)balanced on the training data.*help: train with"):
            call(x[:8], y[:8])

    def loss_of(params):
        return functional.cross_entropy(dense(params, "scores", x), torch.tensor(y), weight)

    params = learnable(model)
    (loss := loss_of(params)).backward()
    (record,) = model.fit(x, y, 1, save=True)
    assert "class weights of target 'label': 0 = 0.5, 1 = 1.33, 2 = 4\n" in capsys.readouterr().err
    assert record["loss"] == pytest.approx(loss.item())
    assert_stepped(model, params, 0.1)

    model = runtime.load(directory)
    params = learnable(model)
    (loss := loss_of(params)).backward()
    assert model.evaluate(x, {"label": y})["loss"] == pytest.approx(loss.item())
    model.step(x[:8], y[:8])
    model.step(x[8:], {"label": y[8:]})
    assert_stepped(model, params, 0.1)


@pytest.mark.parametrize(
    ("declared", "loss", "outputs"),
    [("f32[]", "bce", 1), ("i32[1]", "cross_entropy", 2)],
)
def test_accuracy_where_shapes_differ_by_an_axis_of_one(declared, loss, outputs, tmp_path):
    text = f"""model m {{ input x: f32[3]; target t: {declared}; y: dense({outputs}) }}
        train {{ batch = 16; loss = {loss}(y, t); optimizer = sgd }}"""
    x = np.random.default_rng(0).standard_normal((16, 3), np.float32)
    with runtime.load(compiler.build(text, tmp_path / "m")) as model:
        scores = model.predict(x)
        chosen = scores.argmax(1) if outputs > 1 else (scores[:, 0] > 0).astype(np.float32)
        assert 0 < chosen.sum() < 16
        assert model.evaluate(x, chosen)["accuracy"] == 1
