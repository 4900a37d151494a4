"""PyTorch, eager or compiled. Batches are put in its memory format before the timing."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.job import Call, Job
from benchmarks.twins.torch_model import TorchTwin
from benchmarks.twins.torch_training import Updater, loss_function
from benchmarks.workload import sole_loss, training_of


def calls(
    job: Job, channels_last: bool = False, compiled: bool = False, recompute: bool = False
) -> list[Call]:
    torch.set_flush_denormal(True)  # before any thread starts, so that all inherit it
    torch.set_num_threads(job.threads)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = job.network()
    training = training_of(network)
    twin = TorchTwin(network, recompute).to(memory_format=layout)  # type: ignore[call-overload]
    twin.load(job.parameters())
    precision = partial(torch.autocast, "cpu") if training.precision == "bf16" else nullcontext

    def tensor(array: NDArray[Any]) -> Tensor:
        shared = torch.from_numpy(array)
        return shared.to(memory_format=layout) if array.ndim == 4 else shared

    batches = [([*map(tensor, inputs.values())], tensor(y)) for inputs, y in job.batches()]
    prepare: Any = partial(torch.compile, dynamic=False) if compiled else lambda function: function

    if job.task == "predict":
        forward = prepare(twin.eval())

        def predict(inputs: list[Tensor]) -> NDArray[Any]:
            with torch.inference_mode(), precision():
                output: Tensor = forward(*inputs)
            return output.float().numpy()

        return [partial(predict, inputs) for inputs, _ in batches]

    criterion = loss_function(*sole_loss(network))
    loss_on = prepare(lambda inputs, target: criterion(twin(*inputs), target))
    updater = Updater(training, twin.trained_parameters().values())
    share = torch.tensor(1 / training.accumulate)

    def step(inputs: list[Tensor], target: Tensor) -> float:
        with precision():
            loss = loss_on(inputs, target)
        loss.backward(share)
        updater.finish_batch()
        return float(loss.item())

    return [partial(step, inputs, target) for inputs, target in batches]
