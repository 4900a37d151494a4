"""ONNX Runtime with all its graph optimisations, on the model that `tvmnet export` writes."""

from functools import partial

import numpy as np
import onnxruntime

from benchmarks.job import Arrays, Call, Job
from compiler.export import to_onnx


def calls(job: Job) -> list[Call]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    model = to_onnx(job.network(), job.parameters())
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def narrowed(inputs: Arrays) -> Arrays:
        return {
            name: x.astype(np.int32) if x.dtype == np.int64 else x for name, x in inputs.items()
        }

    def predict(inputs: Arrays) -> object:
        return session.run(None, inputs)[0]

    return [partial(predict, narrowed(inputs)) for inputs, _ in job.batches()]
