"""Transformers at its best: fused AdamW, PyTorch's fused attention, and images channels last."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.job import RUN_LENGTH, Call, Job


def set_up(job: Job) -> None:
    torch.set_flush_denormal(True)  # before any thread starts, so that all inherit it
    torch.set_num_threads(job.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def updater(parameters: list[Tensor]) -> Callable[[Tensor], float]:
    """What follows the forward pass, from the loss to its value."""
    groups = [
        {"params": [one for one in parameters if one.ndim > 1], "weight_decay": 0.01},
        {"params": [one for one in parameters if one.ndim <= 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-5, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, RUN_LENGTH // 10, RUN_LENGTH)

    def update(loss: Any) -> float:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return float(loss.item())

    return update


def calls(job: Job, compiled: bool = False) -> list[Call]:
    set_up(job)
    settings, batches = job.settings(), job.batches()
    kind = "Image" if "pixel_values" in batches[0][0] else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
        settings["source"],
        num_labels=settings["classes"],
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )
    update = updater([*model.train().to(memory_format=torch.channels_last).parameters()])
    # Texts come in many lengths, and each would otherwise be compiled for.
    forward = torch.compile(model, dynamic=kind == "Sequence") if compiled else model

    def step(inputs: dict[str, Any], labels: Any) -> float:
        fed = {name: _tensor(array) for name, array in inputs.items()}
        with torch.autocast("cpu", enabled=settings["is_bf16"]):
            loss = forward(**fed, labels=_tensor(labels)).loss
        return update(loss)

    return [partial(step, *batch) for batch in batches]


def _tensor(array: Any) -> Tensor:
    shared = torch.from_numpy(array)
    return shared.to(memory_format=torch.channels_last) if array.ndim == 4 else shared
