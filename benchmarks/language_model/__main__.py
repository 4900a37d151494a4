from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import command, language_model
from benchmarks.contest import Conditions
from benchmarks.fine_tuning.subject import Subject
from benchmarks.language_model.generating import measure_generating
from benchmarks.language_model.training import measure_training
from runtime.executors.words import BITS


def measure(options: Namespace, conditions: Conditions) -> command.Report:
    report = {}
    with TemporaryDirectory() as folder:
        own = replace(conditions, cache=Path(folder))
        subject = Subject(options.source, options.data, options.label, options.bf16, own)
        entry = subject.new("generate")
        if options.data:
            report["training"] = measure_training(subject, entry, options, conditions)
        for storage in options.generate:
            report[storage] = measure_generating(subject, entry, storage, options.tokens)
    return report


if __name__ == "__main__":
    parser = command.parser_for(language_model.__doc__, is_timed_by_clock=False)
    add = parser.add_argument
    add("source", help="a name on the Hugging Face Hub, or a folder")
    add("data", nargs="?", type=Path, help="to train on: JSON Lines of a prompt and an answer")
    add("--label", metavar="COLUMN", help="the answers")
    add("--steps", type=int, default=4, metavar="N", help="in each turn (default 4)")
    add("--also", action="append", default=[], metavar="NAME=VALUE,...", help="another build")
    add("--peers", nargs="*", default=["peft"], help="of peft, peft-checkpoint and peft-compile")
    add("--bf16", action="store_true", help="precision = bf16, against PyTorch's autocast")
    add("--generate", nargs="*", default=[], choices=BITS, help="with weights stored so")
    add("--tokens", type=int, default=128, metavar="N", help="to generate (default 128)")
    command.run(parser, measure)
