"""The runtime's command line. `tvmnet` takes its subcommands from here."""

from __future__ import annotations

import os
import signal
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from runtime.arguments import Once
from runtime.errors import MISTAKE_STATUS, UserError
from runtime.scores import KINDS

if TYPE_CHECKING:
    from argparse import _SubParsersAction

SIGNALLED = 128  # plus a signal's number, as an exit status
# The modules that a runtime-only install leaves out, and the package of each.
_PACKAGES = {
    "PIL": "pillow",
    "duckdb": "duckdb",
    "matplotlib": "matplotlib",
    "mpi4py": "mpi4py",
    "python_calamine": "python-calamine",
    **dict.fromkeys(("soundfile", "soxr"), "soundfile soxr"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m runtime", description="Train and run a built artifact.")
    add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    arguments = parser.parse_args(argv)
    return run(lambda: arguments.handler(arguments))


def run(command: Callable[[], object]) -> int:
    """Call `command`, and give its exit status. What a user can fix is a message, not a trace."""
    # Python makes a stream None if the process starts with it closed.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Python flushes both again as it exits.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return SIGNALLED + signal.SIGPIPE
    except UserError as error:
        return _refuse(str(error))
    except OSError as error:
        return _refuse(
            f"{error.filename}: {error.strerror}"
            if error.filename
            else error.strerror or str(error)
        )
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        remedy = (
            f"pip install {_PACKAGES[module]}" if module in _PACKAGES else "install all of tvmnet"
        )
        return _refuse(f"this command needs {module}, which is not installed\nhelp: {remedy}")
    except MemoryError as error:
        return _refuse(f"out of memory. {error}")
    return 0


def add_commands(commands: _SubParsersAction[ArgumentParser]) -> dict[str, ArgumentParser]:
    """Add the subcommands, each with an `artifact` and a `handler`, and return them by name."""
    from runtime.data.options import add_arguments as add_data_arguments

    def add(name: str, function: str, summary: str) -> ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        parser.add_argument("artifact", metavar="ARTIFACT", help="a built model's directory")
        parser.set_defaults(handler=partial(_dispatch, function))
        return parser

    parsers = {
        "train": add("train", "train", "train a model, saving into its artifact"),
        "eval": add("eval", "evaluate", "measure a model's scores"),
        "predict": add("predict", "predict", "write a model's outputs"),
        "sample": add("sample", "sample", "write text with a language model or a character model"),
        "plot": add("plot", "plot", "draw the training curves and the confusion matrix"),
        "revert": add("revert", "revert", "go back to the state before the last run or rebuild"),
    }
    for name in ("train", "eval", "predict", "plot"):
        parsers[name].add_argument(
            "--data",
            action=Once,
            required=name != "plot",
            metavar="D",
            help="a table, a .txt, .jsonl, .npz or .npy file, or a folder of images, sounds "
            "or arrays",
        )
        add_data_arguments(parsers[name], training=name == "train")
    _add_training_arguments(parsers["train"])
    _add_sampling_arguments(parsers["sample"])
    parsers["predict"].add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=".csv, .tsv, .jsonl, .npy or .npz, or a folder for masks "
        "(default: CSV on standard output)",
    )
    parsers["predict"].add_argument(
        "--id",
        action=Once,
        metavar="COLUMNS",
        help="a table's columns to copy beside the predictions",
    )
    parsers["plot"].add_argument(
        "-o", "--output", metavar="FILE", help=".png, .svg or .pdf (default: ARTIFACT/history.png)"
    )
    for name in ("train", "eval"):
        parsers[name].add_argument("--json", action="store_true", help="print the scores as JSON")
    parsers["eval"].add_argument(
        "--confusion",
        action=BooleanOptionalAction,
        help="whether to give the confusion matrix (default: yes, but not with --json)",
    )
    for name in ("train", "eval", "predict", "sample", "plot"):
        parsers[name].add_argument(
            "--threads", type=int, metavar="N", help="(default: every core this process may use)"
        )
    return parsers


def _add_training_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--valid", action=Once, metavar="D", help="data to validate on after each epoch")
    duration = parser.add_mutually_exclusive_group().add_argument
    duration("--epochs", type=int, metavar="N", help="passes over the data (default: the spec's)")
    duration("--steps", type=int, metavar="N", help="optimizer updates to make")
    add("--lr", type=float, metavar="X", help="this run's learning rate (default: the spec's)")
    add(
        "--patience",
        type=int,
        metavar="N",
        help="stop after N epochs with no better validation score, and keep the best weights",
    )
    add(
        "--monitor",
        metavar="SCORE",
        help=f"keep the weights that do best by this score: {', '.join(KINDS)} "
        "(default: the spec's, else with --patience the loss)",
    )
    add("--tensorboard", metavar="DIR", help="log each epoch's scores there, for TensorBoard")
    add(
        "--save-every",
        type=float,
        metavar="SECONDS",
        help="between saves (default: 30, or sooner as an epoch ends)",
    )


def _add_sampling_arguments(parser: ArgumentParser) -> None:
    from runtime.sampling import LENGTH, TEMPERATURE

    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="the text to continue, or - to read standard input")
    add("--chat", action="store_true", help="answer the prompt, as a user's turn in a chat")
    add("--system", metavar="TEXT", help="a system turn to start that chat with")
    add(
        "--length",
        type=int,
        default=LENGTH,
        metavar="N",
        help=f"the most tokens or characters to add (default: {LENGTH})",
    )
    add(
        "--temperature",
        type=float,
        default=TEMPERATURE,
        metavar="T",
        help=f"0 takes the likeliest token; higher is more varied (default: {TEMPERATURE})",
    )
    add("--top-k", type=int, metavar="K", help="choose among the K likeliest tokens only")
    add("--top-p", type=float, metavar="P", help="and among the likeliest that together reach P")
    add("--seed", type=int, metavar="N", help="to get the same text again")


def _dispatch(function: str, arguments: Namespace) -> None:
    # Imported late, so that the compiler's commands do not pay for these.
    from runtime import commands

    getattr(commands, function)(arguments)


def _refuse(message: str) -> int:
    # A spec's diagnostics carry their own headings.
    headed = message.startswith("error") or ": error" in message.partition("\n")[0]
    print(message if headed else f"error: {message}", file=sys.stderr)
    return MISTAKE_STATUS
