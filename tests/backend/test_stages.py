"""What each stage makes of each construct."""

# ruff: noqa: E501  (a case reads best as one line)

import subprocess
import sys

import pytest
from tvm import relax
from tvm.ir import assert_structural_equal
from tvm.script import from_source

from compiler.optimise.printing import show_kernels
from compiler.pipeline import emit
from tests.backend.support import example, pipeline
from tests.parity.harness import built, spec

# fmt: off
CONSTRUCTS = {
    "dense": spec("x: f32[4]", "dense(3); relu; dense(2)", loss="cross_entropy"),
    "convolution": spec("x: f32[1, 6, 6]", "conv2d(2, 3); max_pool2d(2)", optimizer="adam"),
    "batch_norm": spec("x: f32[4]", "dense(3, bias=false); batch_norm; relu; dense(2)"),
    "residual": spec("x: f32[4]", "dense(4); residual { layer_norm; dropout(0.5) }"),
    "checkpoint": spec("x: f32[4]", "checkpoint { dense(3); tanh; dense(3) }; dense(2)"),
    "sequence": spec("x: i32[..6]", "embedding(5, 4); attention(2); lstm(3); last"),
    "frozen": spec("x: f32[4]", "dense(3); batch_norm; head: dense(2)", update='["head.*"]'),
    "adapter": spec("x: f32[4]", "dense(3); dense(2)", adapter="lora(2, alpha=4, dropout=0.1)"),
    "stored": spec("x: i32[3]", 'e: embedding(5, 4); a: dense(4); dense(5, weight="e.weight"); y = it * mean(e.weight)', update='["a.*"]', frozen="int4"),
    "formula": spec("x: f32[4]", "dense(4); y = it * (1 + erf(it / sqrt(2))) - amax(it[1:])"),
    "param": spec("x: f32[4]", "param w: f32[4, 3] = normal(0.1); y = x @ w; z = y @ transpose(w, [1, 0])"),
    "einsum": spec("x: f32[..5, 4]", 'q: dense(4); s = einsum("td,sd->ts", q, x)'),
    "reuse": spec("x: f32[4]", "a: { dense(4); batch_norm }; reuse(a)"),
    "tied": spec("x: i32[3]", 'e: embedding(5, 4); dense(5, weight="e.weight")', loss="cross_entropy"),
    "wide_head": spec("x: f32[..64, 4]", "dense(8); dense(1024)", loss="cross_entropy"),
    "heads": spec(
        "x: f32[4]",
        "target kind: i32[]; target size: f32[1]; a: dense(3); b: dense(1) <- x; output a, b",
        loss='cross_entropy(a, kind, weight="balanced") + 0.3 * mse(b, size)',
    ),
    "contrastive": spec("x: f32[4]; y: f32[4]", "a: dense(3); b: reuse(a) <- y", loss="contrastive(a, b)"),
    "attend": spec("x: f32[..6, 8]", "dense(8); q: rotary(2); k: dense(4) <- x; attend(2, kv_heads=1, causal=true) <- q, k, k"),
    "noise": spec("x: f32[4]", "dense(2); y = it + randn_like(it)"),
    "groups": spec("x: f32[4]", "dense(2)", schedule='linear(warmup=0.1); for "*.bias" { lr = 0.5 }', ema=0.9),
}
# fmt: on


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_each_stage(construct, golden):
    compiled = pipeline(CONSTRUCTS[construct])
    forward, training = compiled.lowered.forward_module, compiled.training_module
    assert relax.analysis.check_well_formed(forward)
    assert relax.analysis.check_well_formed(training)
    golden(f"{construct}.relax", forward["forward"].script() + "\n")
    golden(f"{construct}.grad", training["step"].script() + "\n")
    for module in forward, training:
        assert_structural_equal(from_source(module.script(show_meta=True)), module)
    golden(f"{construct}.fused", show_kernels({"step": compiled.scheduled["step"]}))


def test_a_kernels_tir(golden):
    program = pipeline("model m { input x: f32[20]; relu }", "x86-64-v3").program
    (routine,) = program.entries["predict"].routines
    golden("relu.tir", routine.subroutines[0].function.script() + "\n")


@pytest.mark.parametrize(
    ("target", "stage", "expected"),
    [
        ("x86-64-v4", "tir", "T.Ramp("),
        ("x86-64-v4", "llvm", "<16 x float> @llvm.fmuladd"),
        ("x86-64-v4", "asm", "%zmm"),
        ("x86-64-v3", "asm", "vfmadd231ps\t%ymm"),
        ("aarch64", "asm", "fmla\tv"),
    ],
)
def test_products_use_the_targets_vectors(target, stage, expected):
    compiled = pipeline("model m { input x: f32[64]; dense(64) }", target)
    assert expected in emit(compiled.network, compiled.target, stage)


def test_plain_tvm_loads_the_stored_modules():
    program = """
import sys
sys.modules["torch"] = None  # TVM would import it, slowly
import tvm
for path in sys.argv[1:]:
    print(*sorted(
        name.name_hint
        for name, function in tvm.ir.load_json(open(path).read()).functions.items()
        if "Primitive" not in function.attrs
    ))
"""
    with built(CONSTRUCTS["checkpoint"]) as artifact:
        paths = [artifact / "ir/forward.json", artifact / "ir/training.json"]
        printed = subprocess.check_output([sys.executable, "-c", program, *paths], text=True)
    assert printed == "evaluate forward predict\nstep\n"


def test_the_stored_step_shows_what_runs():
    def step(body, target="x86-64-v3", **settings):
        compiled = pipeline(spec("x: f32[64]", body, batch=64, **settings), target)
        function = compiled.training_module["step"]
        bindings = function.body.blocks[0].bindings
        return function.attrs, sum(one.var.name.startswith("recompute") for one in bindings)

    body = "repeat 8 { dense(64); tanh }"
    assert step(body)[1] == 0
    assert step(f"checkpoint {{ {body} }}; dense(2)")[1] == 7
    total = pipeline(spec("x: f32[64]", body, batch=64), "c").program.memory["total"]
    attributes, replays = step(body, "c", memory=total - 1)
    assert replays > 0
    assert (attributes["memory_budget"], attributes["precision"]) == (total - 1, "f32")


def test_a_recurrences_size_does_not_depend_on_its_length():
    def sizes(context):
        compiled = example("char_lstm", context=context)
        bindings = compiled.lowered.training["step"].body.blocks[0].bindings
        return len(bindings), len(compiled.scheduled["step"])

    assert sizes(16) == sizes(1024)


def test_identical_kernels_are_generated_once():
    def routines(depth):
        entries = example("deep_resnet", depth=depth, segments=1).program.entries
        return {routine for entry in entries.values() for routine in entry.routines}

    assert len(routines(3)) == len(routines(30))
