"""The plan, after every pass has had its way."""

import re
from itertools import combinations
from random import Random

import pytest

from compiler.plan.arena import pack
from compiler.plan.launches import Buffer, live_bytes
from compiler.primitives.base import TensorType
from runtime.errors import UserError
from tests.backend.support import MIB, example, pipeline, step_kernels
from tests.parity.harness import assert_matches_pytorch, spec


@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_live_together_never_overlap(seed):
    random = Random(seed)
    starts = [random.randrange(50) for _ in range(120)]
    buffers = [Buffer(random.randint(1, 5000), at, at + random.randrange(20)) for at in starts]
    size = pack(buffers, alignment=64)
    for one, other in combinations(buffers, 2):
        if one.first <= other.last and other.first <= one.last:
            assert (
                one.offset + one.bytes <= other.offset or other.offset + other.bytes <= one.offset
            )
    assert all(
        buffer.offset % 64 == 0 and buffer.offset + buffer.bytes <= size for buffer in buffers
    )
    assert size <= 1.25 * max(live_bytes(buffers, 70))


def test_equal_buffers_are_packed_without_waste():
    random = Random(0)
    starts = [random.randrange(200) for _ in range(150)]
    buffers = [Buffer(640, at, at + random.randrange(20)) for at in starts]
    assert pack(buffers, alignment=64) == max(live_bytes(buffers, 220))


def test_segments_save_memory():
    assert example("deep_resnet", segments=1).program.memory["total"] > 200 * MIB
    assert example("deep_resnet").program.memory["total"] <= 56 * MIB


def test_nested_checkpoints_save_more_than_flat_ones():
    def arena(body):
        return pipeline(spec("x: f32[64, 32]", body, batch=64)).program.memory["arena"]

    layers = "repeat 4 { dense(32); tanh }"
    flat = f"repeat 2 {{ checkpoint {{ repeat 4 {{ {layers} }} }} }}"
    nested = f"repeat 2 {{ checkpoint {{ repeat 4 {{ checkpoint {{ {layers} }} }} }} }}"
    assert arena(nested) < 0.7 * arena(flat) < 0.5 * arena(f"repeat 8 {{ {layers} }}")


def test_a_budget_is_met_with_little_extra_arithmetic():
    plain, tight = (
        example("deep_resnet", segments=1, **more) for more in ({}, {"memory": "28MiB"})
    )
    flops = [sum(kernel.flops for kernel in step_kernels(compiled)) for compiled in (plain, tight)]
    assert tight.program.memory["total"] <= 28 * MIB
    assert flops[0] < flops[1] < 1.6 * flops[0]


def test_a_residual_chain_needs_only_six_of_its_tensors():
    """Five for a unit's backward pass, and one checkpoint."""
    with pytest.raises(UserError, match=r"12\.0 MiB  activations and gradients") as refusal:
        _ = example("deep_resnet", target="x86-64-v3", memory=1).program
    assert int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1]) <= 14 * MIB


def test_a_generous_budget_recomputes_nothing():
    kernels = step_kernels(example("resnet8", memory="1GiB"))
    assert not [kernel for kernel in kernels if kernel.phase == "recompute"]


@pytest.mark.parametrize("name", ["resnet8", "gpt", "mlp"])
def test_the_least_budget_that_a_refusal_gives_is_exact(name):
    with pytest.raises(UserError, match=r"(?s)cannot fit.*parameters.*activations") as refusal:
        _ = example(name, memory=1000).program
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert example(name, memory=least).program.memory["total"] == least
    with pytest.raises(UserError, match=f"{least} bytes"):
        _ = example(name, memory=least - 1).program


def test_weight_gradients_are_never_stored():
    memory = example("wide_mlp", batch=4).program.memory
    assert memory["arena"] < memory["params"] / 100


def test_frozen_layers_keep_nothing_and_do_not_run_backward():
    full = example("mobilenet_v2").program
    tuned = example("mobilenet_v2", update='["10.*", "11.*", "classifier.*"]')
    first = next(i for i, node in enumerate(tuned.network.nodes) if node.path.startswith("10."))
    backward = [kernel for kernel in step_kernels(tuned) if kernel.phase == "backward"]
    assert min(kernel.layer for kernel in backward if kernel.layer is not None) == first
    assert not [name for name in tuned.program.stored if re.match(r"optimizer/\w+/[0-9]\.", name)]
    assert tuned.program.memory["arena"] * 8 <= full.memory["arena"]


def test_a_frozen_batch_norm_runs_in_its_neighbours_kernel():
    kernels = example("resnet8").scheduled["predict"]
    normalising = [k for k in kernels if any(op.primitive.name == "rescale" for op in k.ops)]
    assert len(normalising) >= 8
    assert all(kernel.anchor for kernel in normalising)


def kept_for_backward(text, *target):
    kernels = step_kernels(pipeline(text, *target))
    forward = {value for kernel in kernels if kernel.phase == "forward" for value in kernel.writes}
    later = {
        value for kernel in kernels if kernel.phase != "forward" for value in kernel.read_roots
    }
    return sorted(
        str(value.type) for value in forward & later if len(value.shape) == 4 and value.shape[1] > 1
    )


def test_a_pooled_activation_keeps_only_its_winners():
    text = spec(
        "x: f32[1, 8, 8]", "conv2d(4, 1); relu; max_pool2d(2); conv2d(1, 1); flatten; dense(1)"
    )
    assert kept_for_backward(text) == [
        "float32[batch, 4, 4, 1]",
        "float32[batch, 4, 4, 4]",
        "uint8[batch, 4, 4, 4]",
    ]


def test_a_gate_is_worked_out_again_from_its_kept_source():
    body = "a: dense(6); gate: silu; b: dense(6) <- x; mul <- gate, b; flatten; dense(1)"
    text = spec("x: f32[2, 3, 4]", body, update='["a.*", "b.*"]')
    assert kept_for_backward(text) == ["float32[batch, 2, 3, 6]"] * 2
    assert_matches_pytorch(text)


def test_a_relu_before_a_frozen_layer_keeps_one_byte():
    body = "first: conv2d(4, 1); relu; conv2d(5, 1); relu6; conv2d(1, 1); global_avg_pool"
    text = spec("x: f32[1, 8, 8]", body, update='["first.*"]')
    assert kept_for_backward(text) == ["uint8[batch, 8, 8, 4]", "uint8[batch, 8, 8, 5]"]


def test_in_c_the_biases_of_frozen_norms_keep_one_bit_for_each_relu():
    body = "conv2d(6, 1); batch_norm; relu6; conv2d(6, 3, groups=6); batch_norm; relu6"
    text = spec("x: f32[2, 8, 8]", f"{body}; global_avg_pool", update='["[14].bias"]', batch=1)
    assert kept_for_backward(text, "c") == ["uint1[batch, 6, 6, 6]", "uint1[batch, 8, 8, 6]"]
    assert TensorType((8, 8, 6), "uint1").bytes == 48


@pytest.mark.parametrize(
    ("target", "columns", "is_in_place"),
    [
        ("x86-64-v4", 12, False),
        ("x86-64-v3", 12, True),
        ("x86-64-v3", 11, False),
        ("c", 11, True),
    ],
)
def test_work_is_in_place_unless_the_targets_masked_stores_would_stall_it(
    target, columns, is_in_place
):
    text = f"model m {{ input x: f32[3]; dense({columns}); softmax; dense(2) }}"
    product, softmax, *_ = pipeline(text, target).program.entries["predict"].launches
    (scores,), results = product.kernel.writes, softmax.kernel.writes
    assert (product.buffer(scores) in map(softmax.buffer, results)) == is_in_place


def test_a_model_that_only_predicts_is_held_to_its_budget():
    text = "model m { input x: f32[1000]; dense(1000); relu; dense(2) }"
    with pytest.raises(UserError, match=r"(?s)a prediction cannot fit.*`batch` from 32") as refusal:
        _ = pipeline(text, memory=1000).program
    assert "optimizer" not in str(refusal.value)
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    assert pipeline(text, memory=least).program.memory["total"] == least
    assert pipeline(text, memory=least - 1, batch=1).program.memory["total"] < least


def test_averages_count_as_the_optimizers_memory():
    plain, averaged = (example("mlp", **more).program.memory for more in ({}, {"ema": 0.9}))
    assert averaged["optimizer"] - plain["optimizer"] == plain["params"] == averaged["params"]


@pytest.mark.parametrize(
    ("inputs", "layers", "settings", "remark"),
    [
        (8, "dense(8)", "", " (that saves only scratch and, at 1, the summed gradients)"),
        (8, "dense(8)", "clip_norm = 1", " (that saves only scratch)"),
        (8, "dense(8)", "accumulate = 2", " (that saves only scratch)"),
        (8, "dense(8); batch_norm", "", " (`accumulate` makes up for it)"),
        (4096, "dense(512); dense(8)", "", ""),
    ],
)
def test_a_refusal_says_what_a_smaller_batch_would_save(inputs, layers, settings, remark):
    text = f"""model m {{ input x: f32[{inputs}]; {layers} }}
        train {{ batch = 64; loss = mse; optimizer = sgd; {settings} }}"""
    with pytest.raises(UserError, match=re.escape(f"lower `batch` from 64{remark}, or train")):
        _ = pipeline(text, memory=1).program
