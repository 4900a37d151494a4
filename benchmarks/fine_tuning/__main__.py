from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import command, fine_tuning
from benchmarks.contest import Conditions
from benchmarks.fine_tuning.embedding import measure_embedding
from benchmarks.fine_tuning.subject import Subject
from benchmarks.fine_tuning.training import measure_training


def measure(options: Namespace, conditions: Conditions) -> command.Report:
    report = {}
    with TemporaryDirectory() as folder:
        # Our builds always start cold. Only `torch.compile` keeps its cache, unless --cold.
        own = replace(conditions, cache=Path(folder))
        subject = Subject(options.source, options.data, options.label, options.bf16, own)
        if options.steps:
            peers = ["transformers", *["transformers-compile"] * options.compile]
            report["training"] = measure_training(subject, peers, options.steps, conditions)
        if options.texts and subject.texts:
            report["embedding"] = measure_embedding(subject, options.texts, options.onnx)
    return report


if __name__ == "__main__":
    parser = command.parser_for(fine_tuning.__doc__, is_timed_by_clock=False)
    add = parser.add_argument
    add("source", help="a name on the Hugging Face Hub, or a folder")
    add("data", nargs="?", type=Path, help="labelled texts; an image model needs none")
    add("--label", metavar="COLUMN")
    add("--steps", type=int, default=16, metavar="N", help="in each turn (default 16; 0 for none)")
    add("--texts", type=int, default=3000, metavar="N", help="to embed (default 3000; 0 for none)")
    add("--onnx", metavar="NAME", help="its ONNX export on the Hub, for ONNX Runtime to embed with")
    add("--bf16", action="store_true", help="precision = bf16, against PyTorch's autocast")
    add("--compile", action="store_true", help="also train Transformers under torch.compile")
    command.run(parser, measure)
