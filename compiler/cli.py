"""The `tvmnet` command, and `python -m compiler`, which is its `build`.

Each command imports what it needs as it starts. So `check` is quick, and the runtime's commands
work where the compiler's libraries are not installed.
"""

from __future__ import annotations

import logging
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import compiler
import runtime.cli
from compiler.package import EXECUTORS, FORMATS
from runtime.arguments import Once
from runtime.errors import UserError

if TYPE_CHECKING:
    from contextlib import ExitStack

    from compiler.package.recipe import Recipe
    from compiler.package.source import Source
    from runtime.artifact import ArtifactWriter
    from runtime.commands import Check

_STAGES = ("ast", "relax", "grad", "fused", "tir", "llvm", "asm")
# The arguments of `compiler.build`. One left out takes that function's default.
_RECIPE_OPTIONS = ("target", "overrides", "memory", "flash", "predict_only", "executor")
_BUILD_OPTIONS = (*_RECIPE_OPTIONS, "out", "params", "reinit", "force")
_SPEC_HELP = "a .tvmnet file, or an artifact's directory"


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="tvmnet", description="Compile, train and run neural networks.")
    parser.add_argument("--version", action="version", version=f"tvmnet {compiler.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, prepare in (
        ("new", "write a spec that suits your data, or fine-tunes a published model", _prepare_new),
        ("build", "compile a spec into an artifact", _prepare_build),
        ("check", "check a spec and list its layers", _prepare_check),
        ("inspect", "show each layer's arithmetic and memory", _prepare_inspect),
        ("export", "write an artifact's model for other tools", _prepare_export),
    ):
        prepare(commands.add_parser(name, help=summary, description=f"{summary.capitalize()}."))
    words = sys.argv[1:] if argv is None else argv
    # The runtime's commands load NumPy, which would double the time that `check` takes.
    if not words or words[0] not in commands.choices:
        _prepare_train(runtime.cli.add_commands(commands)["train"])
    return _run(parser, words)


def build_main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="python -m compiler", description="Compile a spec.")
    _prepare_build(parser)
    return _run(parser, argv)


def _run(parser: ArgumentParser, argv: Sequence[str] | None) -> int:
    arguments = parser.parse_args(argv)
    log, to_stderr = logging.getLogger(compiler.__name__), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(to_stderr)
    try:
        return runtime.cli.run(partial(arguments.handler, arguments))
    finally:
        log.removeHandler(to_stderr)


def _prepare_new(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--from", dest="source", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder"
    )
    add("--data", action=Once, metavar="D", help="what it will train on: a table, or a folder")
    add(
        "--task",
        metavar="T",
        help="classify, regress, embed, generate, forecast or segment (default: what suits)",
    )
    add(
        "--label",
        action=Once,
        metavar="COLUMN",
        help="the labels or the answers (default: as `train` finds them)",
    )
    add("--ignore", action=Once, metavar="COLUMNS", help="columns to leave out, comma-separated")
    add("--columns", action=Once, metavar="COLUMNS", help="the column of texts, or two for pairs")
    for name in ("separator", "decimal", "encoding", "sheet"):
        add(f"--{name}", help="as in `train`")
    for name in ("header", "day-first"):
        add(f"--{name}", action=BooleanOptionalAction, help="as in `train`")
    add("-o", "--out", metavar="SPEC", required=True, help="the .tvmnet file to write")
    add("--force", action="store_true", help="replace another file of that name")
    parser.set_defaults(handler=_new)


def _prepare_build(parser: ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help=_SPEC_HELP)
    _add_build_options(parser)
    _add_deployment_options(parser.add_argument_group("deploying").add_argument)
    parser.add_argument("--emit", choices=_STAGES, help="print this stage and write nothing")
    parser.set_defaults(handler=_build)


def _prepare_check(parser: ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help=_SPEC_HELP)
    _add_overrides(parser.add_argument)
    parser.set_defaults(handler=_check)


def _prepare_inspect(parser: ArgumentParser) -> None:
    parser.add_argument("spec", metavar="ARTIFACT", help="or a spec, to compile without writing")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw memory as .png, .svg or .pdf"
    )
    add = parser.add_argument_group("to compile first").add_argument
    _add_compile_options(add)
    _add_deployment_options(add)
    parser.set_defaults(handler=_inspect)


def _prepare_export(parser: ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", help="a built model's directory")
    parser.add_argument("--format", choices=FORMATS, default="onnx", help="(default: onnx)")
    parser.add_argument(
        "-o", "--out", metavar="PATH", help="(default: NAME.onnx, NAME-model or NAME-adapter)"
    )
    parser.set_defaults(handler=_export)


def _prepare_train(parser: ArgumentParser) -> None:
    parser.description = "Train a model. ARTIFACT may be a .tvmnet file, which is built first."
    _add_build_options(parser)
    parser.set_defaults(handler=_build_and_train)


def _add_overrides(add: Callable[..., object]) -> None:
    add(
        "--set",
        dest="overrides",
        action="append",
        type=_assignment,
        metavar="NAME=VALUE",
        help="override a `let` constant or a setting",
    )


def _add_compile_options(add: Callable[..., object]) -> None:
    _add_overrides(add)
    add("--target", metavar="T", help="such as x86-64-v3, aarch64, c or JSON (default: native)")
    add("--memory", metavar="SIZE", help="the most that a step may hold, such as 28MiB, or none")


def _add_deployment_options(add: Callable[..., object]) -> None:
    add(
        "--predict-only",
        action="store_true",
        default=None,
        help="leave out training's code and state; for target c, batch is then 1 unless set",
    )
    add("--flash", metavar="SIZE", help="the most that target c's code and constants may take")


def _add_build_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("building").add_argument
    add("-o", "--out", metavar="DIR", help="the artifact's directory (default: build/<model name>)")
    _add_compile_options(add)
    add("--executor", choices=EXECUTORS, help="(default: static)")
    add(
        "--params",
        action=Once,
        metavar="FILE",
        help="start from a safetensors or npz file, an artifact, or a device's state",
    )
    add("--reinit", action="append", metavar="PATTERN", help="draw matching parameters afresh")
    add(
        "--force",
        action="store_true",
        default=None,
        help="compile even if nothing changed, and discard trained weights that cannot be kept",
    )


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise ArgumentTypeError(f"write NAME=VALUE, not '{text}'")
    return name, value


def _given_options(arguments: Namespace, names: Sequence[str] = _BUILD_OPTIONS) -> dict[str, Any]:
    return {
        name: dict(value) if name == "overrides" else value
        for name in names
        if (value := getattr(arguments, name, None)) is not None
    }


def _source(arguments: Namespace) -> Source:
    from compiler.package.source import read_source

    return read_source(Path(arguments.spec), dict(arguments.overrides or ()))


def _recipe(arguments: Namespace) -> Recipe:
    from compiler.package.recipe import Recipe

    return Recipe.read(Path(arguments.spec), **_given_options(arguments, _RECIPE_OPTIONS))


def _recipe_as_built(arguments: Namespace) -> Recipe:
    from compiler.package.building import as_built

    return as_built(_recipe(arguments))


def _new(arguments: Namespace) -> None:
    compiler.new(**{name: one for name, one in vars(arguments).items() if name != "handler"})


def _build(arguments: Namespace) -> None:
    from compiler.package.apart import without_torch

    if arguments.emit is None:
        with without_torch():
            compiler.build(Path(arguments.spec), **_given_options(arguments))
    elif arguments.emit == "ast":
        print(_source(arguments).syntax_tree())
    else:
        print(_recipe_as_built(arguments).emit(arguments.emit))


def _check(arguments: Namespace) -> None:
    from compiler.package.metadata import describe
    from compiler.package.tables import layer_table

    print(layer_table(describe(_source(arguments).elaborate())))


def _inspect(arguments: Namespace) -> None:
    from compiler.package.flash import Flash
    from compiler.package.memory_chart import chart_text, save_chart
    from compiler.package.tables import cost_table
    from runtime.artifact import read_artifact

    if Path(arguments.spec).is_dir() and not _given_options(arguments):
        built = read_artifact(arguments.spec)
    else:
        from compiler.package.building import build_in_memory

        if arguments.target is None and _source(arguments).is_for_device:
            arguments.target = "c"  # a budget that is tried on a device's artifact is the device's
        built = build_in_memory(_recipe(arguments))
    if arguments.plot:
        save_chart(built.meta, arguments.plot)
    flash = Flash.of(built)
    print(cost_table(built.meta, flash.by_layer if flash else None), end="\n\n")
    if flash:
        print(f"flash {flash.breakdown}", end="\n\n")
    print(chart_text(built.meta))


def _export(arguments: Namespace) -> None:
    from compiler.export import export

    export(arguments.artifact, arguments.out, arguments.format)


def _build_and_train(arguments: Namespace) -> None:
    from runtime.commands import train

    given = Path(arguments.artifact)
    if given.is_dir() and _given_options(arguments):
        raise UserError(
            f"{given} is a directory, and the options for building apply only to a spec\n"
            "help: give them to `tvmnet build`, then train what it makes"
        )
    train(arguments, None if given.is_dir() else partial(_build_to_train, arguments))


def _build_to_train(arguments: Namespace, resources: ExitStack, check: Check) -> ArtifactWriter:
    from compiler.package.apart import compile_apart
    from compiler.package.building import Build, destination
    from compiler.package.metadata import describe
    from compiler.package.start import Start, Trial
    from runtime.artifact import ArtifactWriter
    from runtime.data import Options

    arguments.spec = arguments.artifact
    recipe = _recipe(arguments)
    start = Start.of(arguments.params, arguments.reinit or ())
    if start and (training := recipe.network.training):
        options = {**vars(Options.from_arguments(arguments)), "patience": None}
        options["lr"] = training.optimizer.lr if arguments.lr is None else arguments.lr
        data = [Path(path) for path in (arguments.data, arguments.valid) if path]
        given = {name: value for name, value in options.items() if value}
        start = Start(start.params, start.reinit, Trial.of(given, data))
    writer = resources.enter_context(ArtifactWriter(destination(recipe, arguments.out)))
    build = Build(writer, recipe, start, bool(arguments.force), resume=True)
    check(describe(build.recipe.network), build.learned, build.source_files)
    build.write(compile_apart)
    return writer
