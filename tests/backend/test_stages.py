"""What each stage makes of each construct."""

import subprocess
import sys

import pytest
from tvm import relax

from compiler.optimise.printing import show_kernels
from compiler.pipeline import emit
from tests.backend.support import example, pipeline
from tests.parity.harness import built, spec

CONSTRUCTS = {
    "dense": spec("x: f32[4]", "dense(3); relu; dense(2)", loss="cross_entropy"),
    "convolution": spec("x: f32[1, 6, 6]", "conv2d(2, 3); max_pool2d(2)", optimizer="adam"),
    "batch_norm": spec("x: f32[4]", "dense(3, bias=false); batch_norm; relu; dense(2)"),
    "residual": spec("x: f32[4]", "dense(4); residual { layer_norm; dropout(0.5) }"),
    "checkpoint": spec("x: f32[4]", "checkpoint { dense(3); tanh; dense(3) }; dense(2)"),
    "sequence": spec("x: i32[..6]", "embedding(5, 4); attention(2); lstm(3); last"),
    "frozen": spec("x: f32[4]", "dense(3); batch_norm; head: dense(2)", update='["head.*"]'),
}


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_each_stage(construct, golden):
    compiled = pipeline(CONSTRUCTS[construct])
    forward, training = compiled.lowered.forward_module, compiled.lowered.training_module
    assert relax.analysis.check_well_formed(forward)
    assert relax.analysis.check_well_formed(training)
    golden(f"{construct}.relax", forward["forward"].script() + "\n")
    golden(f"{construct}.grad", training["step"].script() + "\n")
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
    print(*sorted(name.name_hint for name in tvm.ir.load_json(open(path).read()).functions))
"""
    with built(CONSTRUCTS["checkpoint"]) as artifact:
        paths = [artifact / "ir/forward.json", artifact / "ir/training.json"]
        printed = subprocess.check_output([sys.executable, "-c", program, *paths], text=True)
    assert printed == "evaluate forward predict\nstep\n"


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
