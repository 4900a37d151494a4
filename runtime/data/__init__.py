"""Data sets: from files, arrays and data frames to checked batches, and from outputs to files.

    signature = Signature.from_meta(meta)
    reading = Reading.of_learned(learned, meta)
    data = open_training(path, signature, reading, options, valid=None)
    store(data=data.reading.to_json(), data_files=data.reading.files)
    for batch in data.train.shuffled(signature.batch, seed=seed, epoch=epoch, start=position):
        executor.run("step", batch.feeds, batch.sizes, controls)

Everything is checked when it is opened, so a batch can go to an executor as it is. Every mistake
is a `UserError`. The libraries that read tables and images are imported only to read them.
"""

from runtime.data.arrays import from_arrays
from runtime.data.dataset import Dataset
from runtime.data.given import Given
from runtime.data.opening import (
    TrainingData,
    held_out_part,
    open_evaluation,
    open_prediction,
    open_training,
)
from runtime.data.options import Options, add_arguments
from runtime.data.predictions import write_predictions
from runtime.data.reading import Reading
from runtime.data.signature import Batch, Signature

__all__ = [
    "Batch",
    "Dataset",
    "Given",
    "Options",
    "Reading",
    "Signature",
    "TrainingData",
    "add_arguments",
    "from_arrays",
    "held_out_part",
    "open_evaluation",
    "open_prediction",
    "open_training",
    "write_predictions",
]
