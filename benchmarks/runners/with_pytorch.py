"""PyTorch, eager or compiled. Batches are put in its memory format before the timing."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.job import Call, Job
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.twins.torch_training import Updater
from benchmarks.workload import Batch, training_of


def calls(
    job: Job, channels_last: bool = False, compiled: bool = False, recompute: bool = False
) -> list[Call]:
    torch.set_flush_denormal(True)  # before any thread starts, so that all inherit it
    torch.set_num_threads(job.threads)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = job.network()
    twin = TorchTwin(network, recompute).to(memory_format=layout)  # type: ignore[call-overload]
    twin.load(job.parameters())
    precision = partial(torch.autocast, "cpu") if network.precision == "bf16" else nullcontext

    def tensor(array: NDArray[Any]) -> Tensor:
        shared = torch.from_numpy(array)
        return shared.to(memory_format=layout) if array.ndim == 4 else shared

    batches = [[*map(tensor, Batch(*batch).feeds.values())] for batch in job.batches()]
    prepare: Any = partial(torch.compile, dynamic=False) if compiled else lambda function: function

    if job.task == "predict":
        forward = prepare(twin.eval())

        def predict(inputs: list[Tensor]) -> Any:
            with torch.inference_mode(), precision():
                output = forward(*inputs)
            if isinstance(output, dict):
                return {name: one.float().numpy() for name, one in output.items()}
            return output.float().numpy()

        return [partial(predict, fed[: len(network.inputs)]) for fed in batches]

    loss_on = prepare(twin.loss)
    updater = Updater.of(network, twin.trained_parameters())
    share = torch.tensor(1 / training_of(network).accumulate)

    def step(fed: list[Tensor]) -> float:
        with precision():
            loss = loss_on(*fed)
        loss.backward(share)
        updater.finish_batch()
        return float(loss.item())

    return [partial(step, fed) for fed in batches]
