"""What a device holds in RAM and in flash, builds that only predict, and CMake projects."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import compiler
import runtime
from benchmarks.cortex_m.firmware import TOOLS, Firmware
from benchmarks.workload import Batch, draw_batch
from compiler.cli import main
from compiler.codegen.c.measuring import COMMAND_VARIABLE, measure
from compiler.elaborate import read_network
from compiler.package.recipe import Recipe
from runtime.artifact import read_artifact, read_learned, read_meta
from runtime.errors import UserError
from tests.backend.support import pipeline
from tests.targets.c_program import Library, RefusedError, build_library, needs, run
from tests.targets.test_c import assert_close

pytestmark = needs("gcc")
TUNED = """
    model tuned {
      input x: f32[2, 5]
      front: conv1d(8, 3); fixed: batch_norm; relu; flatten
      wide: dense(600); shifted: batch_norm(eps=0.01); relu; head: dense(2)
    }
    train {
      batch = 3; loss = mse; optimizer = adam(lr=0.01, eps=1e-3)
      update = ["shifted.bias", "head.*"]
    }
"""
SERVED = """
    model served { input x: f32[2]; dense(4); tanh; dense(3) }
    train { batch = 8; loss = cross_entropy; optimizer = adam(lr=0.1); ema = 0.9 }
"""
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(3, 2, 5)).astype("f4"), RNG.normal(size=(3, 2)).astype("f4")
AREAS = RNG.normal(3000, 900, (16, 2)).astype("f4")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Natively and as C, with norms that change their values."""
    folder, rng = tmp_path_factory.mktemp("tuned"), np.random.default_rng(1)
    with runtime.load(compiler.build(TUNED, folder / "native")) as model:
        norms = {n: one for n, one in model.get_params().items() if n.startswith(("fix", "shif"))}
        model.set_params(
            {n: rng.uniform(0.2, 1, one.shape).astype("f4") for n, one in norms.items()}
        )
        native = model.save()
    return native, compiler.build(native, folder / "c", target="c")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with runtime.load(compiler.build(SERVED, tmp_path_factory.mktemp("served") / "m")) as model:
        model.fit(AREAS, ["ash", "elm", "oak", "ash"] * 4, epochs=3)
        return model.save()


def test_frozen_tensors_take_no_ram_and_their_norms_are_folded(tuned, tmp_path):
    native, artifact = tuned
    memory = read_meta(artifact)["memory"]
    assert memory["params"] == 4 * (600 + 600 * 2 + 2) == memory["optimizer"] / 2
    assert memory["inputs"] < X.nbytes
    predicting = compiler.build(native, tmp_path / "p", target="c", predict_only=True)
    assert "sqrt" not in (predicting / "c/kernels.c").read_text()

    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    with runtime.load(native) as model:
        for _ in range(3):
            assert_close(library.loss("step", Batch({"x": X}, Y)), model.step(X, Y))
        assert_close(library.state(), model.get_params())
    for name, values in library.state().items():
        library.set(name, values)
    for name in ("wide.weight", "fixed.running_var", "shifted.running_mean"):
        with pytest.raises(RefusedError, match="FROZEN"):
            library.set(name, library.state()[name] + 1)


@pytest.mark.parametrize(("padding", "is_copied"), [(1, False), (0, True)])
def test_an_input_is_copied_only_if_a_tile_would_read_past_it(padding, is_copied):
    text = (
        f"model m {{ input x: f32[1, 13, 13]; conv2d(4, 3, padding={padding}); global_avg_pool }}"
    )
    memory = pipeline(text, "c", batch=1).program.memory
    assert (memory["inputs"] >= 13 * 13 * 4) == is_copied


@needs(*TOOLS)
def test_the_planned_ram_and_flash_are_the_linkers(tuned, tmp_path, capsys, monkeypatch):
    artifact = tuned[1]
    calls = re.findall(r"(tvmnet_tuned_\w+)\(", (artifact / "c/model.h").read_text())
    uses = "".join(f"call = (void (*)(void)){name};" for name in calls)
    body = f"void (*volatile call)(void); {uses} return !call;"
    program = f'#include "model.h"\nint main(void) {{ {body} }}'
    linked = Firmware(artifact, program, tmp_path).run()

    monkeypatch.delenv(COMMAND_VARIABLE, raising=False)
    assert main(["inspect", str(artifact)]) == 0
    printed = capsys.readouterr().out
    assert int(re.search(r"(\d+) bytes of static RAM", printed)[1]) == pytest.approx(
        linked.static, 0.01
    )
    assert int(re.search(r"flash .*\((\d+) bytes", printed)[1]) == pytest.approx(linked.flash, 0.02)
    # The norm has its bias and Adam's two in RAM, and its four tensors and its scale in flash.
    assert re.search(r"^wide +dense +\[600\] +15,000 +58\.6 KiB ", printed, re.M)
    assert re.search(r"^shifted +batch_norm +\[600\] +1,200 +7\.0 KiB +11\.7 KiB ", printed, re.M)


def test_a_flash_budget_is_exact_and_says_what_fills_it(tmp_path, monkeypatch):
    monkeypatch.setenv(COMMAND_VARIABLE, "gcc -O0")
    text = "model m { input x: f32[100]; big: dense(200); relu; dense(2) }\ntrain { flash = 80 kB }"
    with pytest.raises(UserError, match=r"(?s)frozen param.*kernels.*are big \(.*int8") as refusal:
        compiler.build(text, tmp_path / "m", target="c")
    assert not (tmp_path / "m").exists()
    assert "-Os" not in str(refusal.value)
    with pytest.raises(UserError, match="compile with -Os"):
        compiler.build(text.replace("200", "2"), tmp_path / "m", target="c", flash=1)
    least = int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])
    compiler.build(text, tmp_path / "m", target="c", flash=least)
    monkeypatch.setenv(COMMAND_VARIABLE, "no-such-compiler")
    compiler.build(text, tmp_path / "native")
    with pytest.raises(UserError, match="cannot measure the code's size: `no-such-compiler"):
        compiler.build(text, tmp_path / "m", target="c")


def test_the_bundled_compiler_stands_in_for_a_missing_one(tuned, monkeypatch):
    monkeypatch.delenv(COMMAND_VARIABLE, raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    artifact = read_artifact(tuned[1])
    sizes, data = measure(artifact.files), sum(artifact.meta["program"]["extents"].values())
    assert sizes.command is None and sizes.kernels > 1000
    assert sizes.weights == pytest.approx(data + artifact.meta["memory"]["params"], abs=200)


def test_a_build_that_only_predicts_has_the_averages_and_the_reading(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(served, "build/served")
    revision = read_meta(source)["revision"]
    assert main(["build", source, "--predict-only"]) == 0
    device = compiler.build(source, "c", target="c", predict_only=True)
    for artifact, batch in ("build/served-predict", 8), (device, 1):
        meta, learned = read_meta(artifact), read_learned(artifact)
        assert (meta["batch"], meta["training"], meta["memory"]["optimizer"]) == (batch, None, 0)
        assert not learned.optimizer and not learned.averages
    assert "_step" not in (device / "c/model.h").read_text()
    assert "elm" in (device / "c/legend.json").read_text()

    with runtime.load(source) as model, runtime.load("build/served-predict") as predicting:
        expected = model.predict(AREAS)
        assert_close(predicting.predict(AREAS), expected)
    library = Library(device, build_library(device, tmp_path / "model.so"))
    library["init"]()
    assert_close(library.predict(Batch({"x": AREAS[:1]}, None), (1, 3)), expected[:1])

    with pytest.raises(UserError, match="holds a training"):
        compiler.build(source, source, predict_only=True)
    assert read_meta(source)["revision"] == revision
    settings = {"batch": 2, "frozen": "int8"}
    meta = read_meta(compiler.build(source, "8", target="c", predict_only=True, overrides=settings))
    assert (meta["batch"], [one.get("storage") for one in meta["parameters"]]) == (
        2,
        ["int8", None] * 2,
    )


@needs("cmake", "make", "g++")
def test_several_models_drop_into_a_cmake_project_in_cpp(served, tuned, tmp_path):
    page = (Path(__file__).parents[2] / "docs/c-api.md").read_text()
    shutil.copytree(tuned[1] / "c", tmp_path / "tuned")
    device = compiler.build(served, tmp_path / "built", target="c", predict_only=True)
    shutil.copytree(device / "c", tmp_path / "served")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.13)\nproject(app CXX)\nadd_executable(app main.cpp)\n"
        "target_compile_options(app PRIVATE -std=c++11 -pedantic -Wall -Wextra -Werror)\n"
        + re.search(r"```cmake\n(.*?)```", page, re.S)[1]
    )
    (tmp_path / "main.cpp").write_text("""
        #include <cstdio>
        #include "tvmnet_served.h"
        #include "tvmnet_tuned.h"
        int main() {
            const float x[] = {3000, 2000};
            float y[3];
            tvmnet_served_init();
            tvmnet_tuned_init();
            const tvmnet_served_batch batch = {1, x};
            const tvmnet_storage storage{};
            if (tvmnet_served_predict(&batch, y, 3) || !tvmnet_tuned_save_state(&storage)) return 1;
            std::printf("%.9g %.9g %.9g %g", y[0], y[1], y[2], tvmnet_tuned_controls.lr);
        }""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out")
    run("cmake", "--build", tmp_path / "out")
    with runtime.load(served) as model:
        expected = [*model.predict(np.float32([[3000, 2000]]))[0], 0.01]
    assert_close(np.float32(run(tmp_path / "out/app").split()), expected)


def test_no_kernel_reads_past_an_input_that_it_borrows(tmp_path):
    """Each has an input of its own, which `Library` puts just before an unreadable page."""
    layers = [
        *("dense(3)", "gru(2)", "layer_norm", "softmax", "amax(0)", "attend(1) <- X, X, X"),
        'einsum("tc,uc->tu") <- X, X',
        *(
            f"transpose([1, 0]); {layer}"
            for layer in ("conv1d(2, 3)", "conv1d(5, 2, groups=5)", "max_pool1d(2)", "batch_norm")
        ),
    ]
    body = "".join(
        f"input x{n}: f32[7, 5]; y{n}: {{ {layer}; flatten }} <- x{n}\n".replace("X", f"x{n}")
        for n, layer in enumerate(layers)
    )
    joined = ", ".join(f"y{n}" for n in range(len(layers)))
    text = f"model m {{ {body} concat <- {joined} }}\n"
    text += "train { batch = 5; loss = mse; optimizer = sgd }"
    artifact = compiler.build(text, tmp_path / "c", target="c")
    library = Library(artifact, build_library(artifact, tmp_path / "model.so"))
    library["init"]()
    for samples in (1, 3, 5):
        assert np.isfinite(library.loss("step", draw_batch(read_network(text), RNG, samples, {})))
    assert (artifact / "c/model.c").read_text().count("as_words(batch->") >= 3 * 4


@pytest.mark.parametrize("is_written", [False, True], ids=["as an option", "in the spec"])
def test_a_devices_memory_budget_stays_with_target_c(is_written, tmp_path, capsys):
    text = "let memory = 90\nmodel m { input x: f32[memory]; dense(50); relu; dense(2) }\n"
    text += f"train {{ batch = 1{'; memory = 4 KiB' * is_written} }}"
    device = compiler.build(text, tmp_path / "c", target="c", memory=None if is_written else 4096)

    assert Recipe.read(device, "c").network.memory == 4096
    assert Recipe.read(device, memory="1 MiB").network.memory == 2**20
    assert Recipe.read(device, "c", memory="none", flash="none").network.memory is None
    assert "budget" not in capsys.readouterr().err
    native = read_meta(compiler.build(device, tmp_path / "native"))
    assert native["memory"]["total"] > 4096 and native["inputs"][0]["shape"] == [90]
    assert "budget of 4.0 KiB was the device's" in capsys.readouterr().err


def test_a_budget_that_is_tried_on_a_devices_artifact_is_the_devices(tuned, capsys):
    assert main(["inspect", str(tuned[1]), "--memory", "1"]) == 2
    # Natively, the frozen `wide` would be among them.
    assert re.search(r" 7\.0 KiB +parameters", capsys.readouterr().err)


def test_training_settings_for_a_build_that_only_predicts_get_a_warning(capsys):
    Recipe.read(SERVED, "c", overrides={"frozen": "int8"}, predict_only=True)
    Recipe.read(SERVED, "c", overrides={"update": ["0.*"]})
    assert "no use" not in capsys.readouterr().err
    Recipe.read(SERVED, "c", overrides={"update": ["0.*"], "batch": 2}, predict_only=True)
    assert "only predicts, so it has no use for `update`\n" in capsys.readouterr().err
