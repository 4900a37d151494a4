"""PEFT's LoRA on a language model of Transformers, with fused AdamW and no attention mask."""

from functools import partial
from typing import Any

import peft
import torch
import transformers

from benchmarks.job import Call, Job
from benchmarks.runners.with_transformers import set_up, updater


def calls(job: Job, compiled: bool = False, recompute: bool = False) -> list[Call]:
    set_up(job)
    settings = job.settings()
    # Under autocast, float32 weights would be rounded again in every step.
    dtype = torch.bfloat16 if settings["is_bf16"] else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(settings["source"], dtype=dtype)
    if recompute:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(
        r=settings["rank"],
        lora_alpha=settings["alpha"],
        lora_dropout=settings["dropout"],
        target_modules=settings["layers"],
    )
    model = peft.get_peft_model(base, config).train()
    update = updater([one for one in model.parameters() if one.requires_grad])
    forward = torch.compile(model, dynamic=True) if compiled else model

    def step(tokens: Any, labels: Any) -> float:
        fed = {"input_ids": torch.from_numpy(tokens), "labels": torch.from_numpy(labels)}
        with torch.autocast("cpu", enabled=settings["is_bf16"]):
            loss = forward(**fed, use_cache=False).loss
        return update(loss)

    return [partial(step, *batch) for batch in job.batches()]
