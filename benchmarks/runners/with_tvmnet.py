"""The public API, on plain NumPy arrays: every check and copy is timed."""

from functools import partial

import runtime
from benchmarks.job import RUN_LENGTH, Call, Job


def calls(job: Job) -> list[Call]:
    model = runtime.load(job.artifact, job.threads)
    if job.task == "predict":
        return [partial(model.predict, inputs) for inputs, _ in job.batches()]
    if job.task == "generate":
        greedy = partial(model.generate, temperature=0, end_tokens=())
        return [partial(greedy, prompt, length) for prompt, length in job.batches()]
    model._engine.set_run_length(RUN_LENGTH)  # as `fit` would
    return [partial(model.step, inputs, target) for inputs, target in job.batches()]
