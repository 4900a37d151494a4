"""Where a model's starting weights come from. None of this needs compiled code."""

import json
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from benchmarks.twins.torch_model import TorchTwin
from compiler.elaborate import read_network
from compiler.package.initial import initial_parameters
from compiler.package.metadata import describe
from compiler.package.saved import Saved
from compiler.package.start import Start
from compiler.package.weights import choose_weights
from runtime.artifact import Counters, Learned
from runtime.artifact.streams import Streamed
from runtime.errors import UserError
from tests.driver.support import SPEC, same
from tests.runtime.support import bits

NETWORK = read_network(SPEC)
EVERY_KIND = """model m {
  input tokens: i32[48]
  embedding(64, 48); position_embedding; attention(2); layer_norm; rms_norm
  lstm(40); gru(36, bidirectional=true); dense(64); conv1d(96, 3, groups=2); batch_norm
  reshape([96, 2, 31]); conv2d(64, 2); group_norm(4); conv_transpose2d(80, 3, groups=4)
}"""


def imported(path, *reinit, network=NETWORK):
    return choose_weights(network, Start(Path(path), reinit), None, None, force=False)


EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}


def header_only(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def records(learned):
    """All but the parameters, in a form that `==` compares."""
    others = {name: one for name, one in learned.streams.items() if name not in learned.parameters}
    return learned.plain_files(), bits(Streamed(others))


def test_initial_parameters_have_pytorchs_distributions():
    torch.manual_seed(0)
    network = read_network(EVERY_KIND)
    theirs = TorchTwin(network).state_dict()
    for name, ours in initial_parameters(network).items():
        reference = theirs[name].numpy()
        assert (ours.shape, ours.dtype) == (reference.shape, np.float32)
        # The two-sample Kolmogorov-Smirnov statistic, against its bound at p = 1e-4.
        both = np.concatenate([ours, reference], axis=None)
        first, second = (
            np.sort(one, None).searchsorted(both, "right") for one in (ours, reference)
        )
        assert np.abs(first - second).max() / ours.size < 2.23 * (2 / ours.size) ** 0.5, name


def test_initial_parameters_depend_on_the_seed_and_the_name_alone():
    drawn = initial_parameters(NETWORK)
    reseeded, wider = (
        initial_parameters(read_network(SPEC, overrides=one))
        for one in ({"seed": "1"}, {"classes": "5"})
    )
    assert not any(np.array_equal(drawn[name], reseeded[name]) for name in drawn)
    assert np.array_equal(wider["body.weight"], drawn["body.weight"])
    assert not np.array_equal(np.sign(wider["body.bias"]), np.sign(wider["head.bias"]))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_weights_are_imported_exactly(dtype, suffix):
    tensors = {
        name: torch.from_numpy(array).to(getattr(torch, dtype))
        for name, array in initial_parameters(NETWORK).items()
    }
    expected = {name: tensor.float().numpy() for name, tensor in tensors.items()}
    counter = "body.num_batches_tracked"
    if suffix == "npz":
        kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
        stored = {name: np.asfortranarray(array, kind) for name, array in expected.items()}
        np.savez("weights.npz", **stored, **{counter: 7})
    else:
        safetensors.torch.save_file({**tensors, counter: torch.tensor(7)}, "weights.safetensors")
    learned = imported(f"weights.{suffix}")
    assert same(learned.parameters, expected)
    assert learned.is_trained


def test_every_fault_in_a_weights_file_is_listed():
    tensors = initial_parameters(NETWORK)
    tensors["fc.bias"] = tensors.pop("head.bias")
    tensors["body.weight"] = tensors["body.weight"].T
    tensors["body.bias"][2] = np.nan
    np.savez("weights.npz", **tensors)
    with pytest.raises(UserError) as raised:
        imported("weights.npz")
    assert str(raised.value).splitlines()[:-1] == [
        "weights.npz does not fit model tiny",
        "  missing: head.bias",
        "  extra: fc.bias",
        "  misshapen: body.weight is [4, 5], but the model takes [5, 4]",
        "  not finite: body.bias",
    ]


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda name: f"module.{name}",
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("body.", "body._orig_mod."),
    ],
)
def test_the_prefixes_of_pytorchs_wrappers_are_dropped(wrapped):
    tensors = initial_parameters(NETWORK)
    np.savez("weights.npz", **{wrapped(name): tensor for name, tensor in tensors.items()})
    assert same(imported("weights.npz").parameters, tensors)


def test_a_layer_may_be_called_module():
    network = read_network("model m { input x: f32[2]; module: dense(2) }")
    tensors = initial_parameters(network)
    for prefix in ("", "module."):
        np.savez("weights.npz", **{prefix + name: tensor for name, tensor in tensors.items()})
        assert same(imported("weights.npz", network=network).parameters, tensors)


def test_another_prefix_is_named_and_not_blamed_on_the_head():
    tensors = initial_parameters(NETWORK)
    np.savez("weights.npz", **{f"net.inner.{name}": one for name, one in tensors.items()})
    with pytest.raises(UserError, match=r"start with 'net.inner.'.*`net: { inner: { ... } }`$"):
        imported("weights.npz")
    np.savez("weights.npz", weight=np.ones((2, 2)), bias=np.ones(2))
    with pytest.raises(UserError, match=r"names lack 'fc.'"):
        imported("weights.npz", network=read_network("model m { input x: f32[2]; fc: dense(2) }"))


@pytest.mark.parametrize("reinit", [[], ["position_ids"]])
def test_integer_buffers_are_passed_over(reinit):
    tensors = initial_parameters(NETWORK)
    buffers = {"position_ids": np.arange(4), "mask": np.ones(2, bool)}
    safetensors.numpy.save_file(tensors | buffers, "weights.safetensors")
    assert same(imported("weights.safetensors", *reinit).parameters, tensors)


@pytest.mark.parametrize(
    "body", ["wte: embedding(9, 4); head: dense(9, bias=false)", "wte: embedding(9, 4)"]
)
def test_ties_are_followed(body):
    tied = torch.nn.ModuleDict(
        {"wte": torch.nn.Embedding(9, 4), "head": torch.nn.Linear(4, 9, False)}
    )
    tied.head.weight = tied.wte.weight
    safetensors.torch.save_model(tied, "weights.safetensors")
    network = read_network(f"model m {{ input x: i32[4]; {body} }}")
    expected = dict.fromkeys(network.parameters, tied.wte.weight.detach().numpy())
    assert same(imported("weights.safetensors", network=network).parameters, expected)


def test_reinit_swaps_a_head_for_one_of_another_name():
    body = {"body.weight": np.ones((5, 4), np.float32), "body.bias": np.ones(5, np.float32)}
    np.savez("weights.npz", **body, **{"fc.weight": np.ones((1000, 5))})
    learned = imported("weights.npz", "fc.*", "head.*")
    assert same(learned.parameters, initial_parameters(NETWORK) | body)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "safetensors or npz"),
        (lambda path: torch.save({"a": torch.ones(1)}, path), "not NumPy arrays"),
        (lambda path: np.savez(path, a=np.array([{}])), "a is object"),
        (lambda path: np.savez(path, **{"head.bias": np.arange(3)}), "head.bias is int64"),
        (lambda path: safetensors.numpy.save_file({"head.bias": np.ones(3, "i1")}, path), "is I8"),
        (lambda path: path.write_bytes(header_only([])), "not a safetensors file"),
        (lambda path: path.write_bytes(header_only({"a": {**EMPTY, "shape": [-1]}})), "not valid"),
        (lambda path: path.write_bytes(header_only({"a": {**EMPTY, "shape": [2]}})), "not fit"),
        (lambda path: path.write_bytes(b"PK\x03\x04 and no more"), "not a zip file"),
        (
            lambda path: path.write_bytes(safetensors.numpy.save({"a": np.ones(9)})[:-1]),
            "incomplete",
        ),
        (lambda path: path.mkdir(), "directory"),
    ],
)
def test_an_unreadable_weights_file_is_named(write, message):
    write(Path("weights.npz"))
    with pytest.raises(UserError, match=f"(?s)weights.npz.*{message}"):
        imported("weights.npz")


MID_RUN = Learned(
    initial_parameters(NETWORK),
    is_trained=True,
    optimizer={"optimizer/exp_avg/head.bias": np.ones(3)},
    gradients={"gradient/head.bias": np.ones(3)},
    counters=Counters(updates=4, batches=9, accumulated=1),
    run={"done": 9},
    history=({"epoch": 1},),
    data={"columns": ["a", "b", "c", "d"], "classes": ["x", "y", "z"]},
)
RUN_ENDED = {"run": None, "gradients": {}, "counters": Counters(updates=4, batches=9)}
OPTIMIZER_RESTARTED = {**RUN_ENDED, "optimizer": {}, "counters": Counters(batches=9)}


@pytest.mark.parametrize(
    ("before", "after", "reinit", "changes"),
    [
        ({}, {"memory": "1 MiB", "precision": "bf16"}, [], {}),
        ({}, {"batch": "4"}, [], RUN_ENDED),
        ({}, {"optimizer": "adam(lr=1e-4)"}, [], RUN_ENDED),
        ({}, {"update": '["head.*"]'}, [], RUN_ENDED),
        ({"update": '["head.*"]'}, {}, [], OPTIMIZER_RESTARTED),
        ({}, {"optimizer": "sgd(lr=0.1)"}, [], OPTIMIZER_RESTARTED),
        ({}, {}, ["body.*"], OPTIMIZER_RESTARTED),
        ({}, {}, ["head.weight"], {**OPTIMIZER_RESTARTED, "data": {"columns": list("abcd")}}),
    ],
)
def test_progress_is_kept_as_far_as_it_still_applies(before, after, reinit, changes):
    existing = Saved(Path("old"), describe(read_network(SPEC, overrides=before)), MID_RUN)
    network = read_network(SPEC, overrides=after)
    learned = choose_weights(network, Start(reinit=reinit), None, existing, force=False)
    assert records(learned) == records(replace(MID_RUN, **changes))


def test_importing_an_artifacts_own_weights_over_it_keeps_its_progress():
    np.savez("weights.npz", **MID_RUN.parameters)
    existing = Saved(Path("old"), describe(NETWORK), MID_RUN)
    learned = choose_weights(NETWORK, Start(Path("weights.npz")), None, existing, force=False)
    assert records(learned) == records(MID_RUN)
    assert same(learned.parameters, MID_RUN.parameters)


@pytest.mark.parametrize(
    ("reinit", "data"),
    [([], MID_RUN.data), (["head.*"], {"columns": list("abcd")}), (["*"], None)],
)
def test_weights_that_come_back_to_an_artifact_keep_its_names(reinit, data):
    np.savez("weights.npz", **{name: one + 1 for name, one in MID_RUN.parameters.items()})
    source = Saved(Path("old"), describe(NETWORK), MID_RUN)
    learned = choose_weights(NETWORK, Start(Path("weights.npz"), reinit), source, None, force=False)
    assert learned.data == data
    assert (learned.optimizer, learned.counters, learned.run) == ({}, Counters(), None)
