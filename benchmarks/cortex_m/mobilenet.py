"""Trains specs/mobilenet_v2_mcu.tvmnet under QEMU, beside the native build and PyTorch."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

import compiler
import runtime
from benchmarks.command import print_table
from benchmarks.contest import ROOT
from benchmarks.cortex_m.firmware import Firmware
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.workload import training_of
from compiler.elaborate import read_network
from compiler.network import Network

Array = NDArray[Any]

_PROGRAM = """
#include "model.h"
#include "probe.h"

static uint8_t image[TVMNET_MOBILENET_V2_MCU_SIZE_input_image];

int main(void) {
    int32_t label;
    const tvmnet_mobilenet_v2_mcu_batch batch = {1, image, &label};
    tvmnet_mobilenet_v2_mcu_init();
    while (probe_read(image, sizeof image) && probe_read(&label, sizeof label)) {
        float loss;
        probe_start();
        probe_require(tvmnet_mobilenet_v2_mcu_step(&batch, &loss));
        probe_stop();
        probe_write(&loss, sizeof loss);
    }
    return 0;
}
"""


def draw_stripes(rng: np.random.Generator, count: int, side: int) -> tuple[Array, Array]:
    """Noisy images [count, side, side, 3] of bytes, whose class is the direction of the stripes."""
    labels = rng.integers(2, size=count, dtype=np.int32)
    places = np.indices((side, side))[labels, ..., None]
    frequencies, phases = (
        rng.uniform(0.1, 0.6, (count, 1, 1, 1)),
        rng.uniform(0, 6, (count, 1, 1, 3)),
    )
    levels = 128 + 80 * np.sin(places * frequencies + phases)
    return rng.normal(levels, 20).clip(0, 255).astype(np.uint8), labels


def healthy_weights(network: Network, images: Array) -> dict[str, Array]:
    """Random, with the running statistics of these images: no layer's values die or saturate."""
    torch.manual_seed(0)
    twin = TorchTwin(network)
    with torch.no_grad():
        for norm in twin.frozen_norms:
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(1, 0.3)  # nearer to 0, so deep a random network is chaotic
            norm.momentum = 1
            norm.train()
        twin(_as_floats(images))
    return {name: tensor.numpy() for name, tensor in twin.state_dict().items()}


def pytorch_losses(
    network: Network, weights: Mapping[str, Array], images: Array, labels: Array, fixed: str = "?"
) -> Array:
    """In float64. The parameters whose names end with `fixed` are not trained."""
    twin, losses = TorchTwin(network).double(), []
    twin.load(weights)
    trained = [one for name, one in twin.trained_parameters().items() if not name.endswith(fixed)]
    optimizer = torch.optim.SGD(trained, lr=training_of(network).optimizer.lr)
    for image, label in zip(_as_floats(images).double(), torch.tensor(labels).long(), strict=True):
        twin.zero_grad()
        loss = twin.loss(image[None], label[None])
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def _as_floats(images: Array) -> torch.Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255


def measure(spec: Path, budgets: list[str], steps: int, folder: Path) -> list[dict[str, Any]]:
    network, rng = read_network(spec.read_text()), np.random.default_rng(0)
    weights = folder / "weights.safetensors"
    safetensors.numpy.save_file(healthy_weights(network, draw_stripes(rng, 16, 128)[0]), weights)
    images, labels = draw_stripes(rng, steps, 128)
    with runtime.load(compiler.build(spec, folder / "native", params=weights)) as model:
        rounded, planes = model.get_params(), images.transpose(0, 3, 1, 2)
        native = np.array([model.step(planes[[n]], labels[[n]]) for n in range(steps)])
    pytorch = pytorch_losses(network, rounded, images, labels)
    print("PyTorch's losses:", *pytorch.round(4))
    for fixed in ("conv.weight", "norm.bias"):
        change = np.abs(pytorch_losses(network, rounded, images, labels, fixed) - pytorch).max()
        print(f"with no *.{fixed} trained, they would differ by up to {change:.2g}")

    data = b"".join(one.tobytes() for pair in zip(images, labels, strict=True) for one in pair)
    rows = []
    for budget in budgets:
        artifact = compiler.build(spec, folder / budget, target="c", memory=budget, params=weights)
        run = Firmware(artifact, _PROGRAM, folder / "firmware").run(data, timeout=600)
        losses = np.frombuffer(run.output, "<f4")
        errors = {
            f"from {title}": f"{np.abs(losses - theirs).max():.1e}"
            for title, theirs in (("native", native), ("PyTorch", pytorch))
        }
        rows.append({"budget": budget, **run.figures, **errors})
    return rows


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--spec", type=Path, default=ROOT / "specs/mobilenet_v2_mcu.tvmnet")
    parser.add_argument(
        "--memory", nargs="+", default=["74916", "90000"], help="budgets, less the image"
    )
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        print_table(measure(options.spec, options.memory, options.steps, Path(name)))
