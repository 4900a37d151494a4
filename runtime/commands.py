"""What train, eval, predict, sample, plot and revert do with their parsed arguments."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from runtime import data
from runtime.artifact import ArtifactWriter, Learned, Meta
from runtime.artifact.reader import open_learned, require_artifact
from runtime.artifact.reader import reading as reading_artifact
from runtime.cli import SIGNALLED
from runtime.data.report import report
from runtime.data.request import listed
from runtime.data.vocabulary import tokenizer_of
from runtime.engine import Engine
from runtime.errors import UserError, require_amount, require_count
from runtime.files import save_figure
from runtime.generating import generate
from runtime.parallel import Ranks, launched_ranks
from runtime.parallel.engine import engine_for
from runtime.prompt import read_prompt
from runtime.sampling import Sampling
from runtime.scores import Scores, as_json, format_scores
from runtime.scores.confusion import Confusion
from runtime.scores.tally import Results
from runtime.settings import Settings
from runtime.store import Save, Store, open_engine

if TYPE_CHECKING:
    from runtime.training import Run

# Refuses a model that the data or the options do not fit. Of its files, it needs the source's.
Check = Callable[[Meta, Learned, Mapping[str, bytes]], None]


def _with_model(command: Callable[[Namespace, Engine, Store], None]) -> Callable[[Namespace], None]:
    def opening(arguments: Namespace) -> None:
        engine, store = open_engine(arguments.artifact, arguments.threads)
        with closing(engine.executor):
            command(arguments, engine, store)

    return opening


class Builder(Protocol):
    """Makes the artifact that `train` trains."""

    def __call__(self, resources: ExitStack, check: Check) -> ArtifactWriter:
        """Call `check` before changing anything. The writer lasts as long as `resources`."""


def train(arguments: Namespace, build: Builder | None = None) -> None:
    # Imported late, since its progress bar would slow the start of the other commands.
    from runtime.training import Interrupts, Progress, Supervisor, logs

    ranks = launched_ranks()
    with ranks.job(), ExitStack() as resources:
        with ranks.together():
            log = logs(arguments.tensorboard if ranks.is_leader else None)
        run, save, opened = _prepare_run(arguments, ranks, resources, build)
        with ranks.together():
            callbacks = resources.enter_context(log)
        progress = Progress(run, quiet=not ranks.is_leader)
        if ranks.size > 1:
            progress.say(f"{ranks.size} ranks share each batch of {run.engine.signature.batch}")
        for line in report(opened, run.engine.signature):
            progress.say(line)
        if not run.engine.is_trained and (frozen := run.engine.frozen):
            progress.say(
                f"note: {listed(frozen)} will stay as drawn at random; `--params` loads weights"
            )
        with Interrupts(under_mpi=ranks.size > 1) as interrupts:
            Supervisor(run, progress, save, arguments.save_every).train(interrupts, callbacks)
            # A signal that comes too late to stop the run must not make it look unfinished.
            if run.is_finished:
                result = json.dumps(run.result()) if arguments.json else _line(run.result())
                ranks.on_leader(lambda: print(result, flush=True))
                return
    progress.say(
        f"interrupted and saved after batch {run.position.done} of {run.position.batches}: "
        "the same command finishes the run"
    )
    if ranks.size > 1:
        # To mpiexec, a rank that dies of a signal has crashed.
        sys.exit(SIGNALLED + interrupts.received)
    interrupts.deliver()


def _prepare_run(
    arguments: Namespace, ranks: Ranks, resources: ExitStack, build: Builder | None
) -> tuple[Run, Save, data.TrainingData]:
    from runtime.training import Plan, Run

    threads = ranks.threads() if arguments.threads is None else arguments.threads
    writer: ArtifactWriter | None = None
    opened: data.TrainingData | None = None

    def check(meta: Meta, learned: Learned, files: Mapping[str, bytes]) -> None:
        nonlocal opened
        signature = data.Signature.from_meta(meta, tokenizer_of(meta, files, threads))
        reading = data.Reading.of_learned(learned, meta)
        signature.require_loss()
        settings = Settings.from_meta(meta)
        plan.following(settings).require_score(signature)
        options = plan.for_reading(data.Options.from_arguments(arguments), settings)
        opened = data.open_training(arguments.data, signature, reading, options, arguments.valid)
        counters = None if learned.run else learned.counters
        plan.extent(settings, counters, opened.train, opened.valid)

    with ranks.together():
        plan = Plan.checked(**{one.name: getattr(arguments, one.name) for one in fields(Plan)})
        require_count("threads", threads)
        if arguments.save_every is not None:
            require_amount("--save-every", arguments.save_every)
        if build and ranks.is_leader:
            writer = build(resources, check)
    directory = ranks.on_leader(lambda: writer and writer.directory) or arguments.artifact
    with ranks.together():
        engine, store = open_engine(directory, threads, engine_for(ranks))
        resources.callback(engine.executor.close)
        if ranks.is_leader:
            save = store.saving_with(writer) if writer else resources.enter_context(store.writing())
        if opened is None:
            check(store.meta, engine.records, store.files)
    assert opened
    ranks.require_same("artifact", store.meta["revision"])
    ranks.require_same("options", (plan, threads))
    ranks.require_same("data", [one and one.fingerprint for one in (opened.train, opened.valid)])
    with ranks.together():
        run = Run(engine, plan, opened, resumable=True)
    engine.adopt(opened.reading)
    return run, lambda *state: ranks.on_leader(lambda: save(*state)), opened


@_with_model
def evaluate(arguments: Namespace, engine: Engine, _: Store) -> None:
    whole, held_out = _results(arguments, engine)
    confusions = (held_out or whole).confusions
    if arguments.json:
        more: dict[str, object] = {"held_out": _scores(held_out)} if held_out else {}
        if arguments.confusion:
            more["confusion"] = [one.to_json() for one in confusions]
        print(json.dumps({**_scores(whole), **more}))
        return
    print(_line(_scores(whole)))
    if held_out:
        print(f"held out: {_line(_scores(held_out))}")
    heading = "\nof the samples held out:\n" if held_out else "\n"
    for confusion in () if arguments.confusion is False else confusions:
        _write(f"{heading}{confusion}\n")


def _results(arguments: Namespace, engine: Engine) -> tuple[Results, Results | None]:
    """On all of the data, and on those of its samples that training held out."""
    signature, reading = engine.signature, data.Reading.of(engine)
    options = data.Options.from_arguments(arguments)
    dataset = data.open_evaluation(arguments.data, signature, reading, options)
    _warn(engine, dataset)
    held_out = data.held_out_part(dataset, signature, reading)
    whole = engine.evaluate(dataset.joined(signature.batch), reading)
    return whole, engine.evaluate(held_out.joined(signature.batch), reading) if held_out else None


@_with_model
def predict(arguments: Namespace, engine: Engine, _: Store) -> None:
    reading = data.Reading.of(engine)
    dataset = data.open_prediction(
        arguments.data, engine.signature, reading, data.Options.from_arguments(arguments)
    )
    _warn(engine, dataset)
    data.write_predictions(
        engine.predictions(dataset), dataset, engine.signature, reading, arguments.output
    )


@_with_model
def sample(arguments: Namespace, engine: Engine, store: Store) -> None:
    options = (arguments.length, arguments.temperature, arguments.top_k, arguments.top_p)
    sampling = Sampling.checked(*options, arguments.seed, as_options=True)
    if arguments.system is not None and not arguments.chat:
        raise UserError("--system is a turn of a chat, so it needs --chat")
    prompt, is_silent = read_prompt(arguments.prompt, arguments.chat), True
    pieces = generate(engine, store.meta, prompt, sampling, arguments.chat, system=arguments.system)
    _write("" if arguments.chat else prompt)
    for piece in map(str, pieces):
        _write(piece)
        is_silent &= not piece.strip()
    print(flush=True)
    if is_silent and engine.signature.language:
        print("note: the model ended without writing any text", file=sys.stderr)


def plot(arguments: Namespace) -> None:
    with reading_artifact(arguments.artifact) as meta:
        learned = open_learned(arguments.artifact, meta)
    stored = learned.confusion or {"caption": "", "matrices": []}
    confusions, caption = list(map(Confusion.from_stored, stored["matrices"])), stored["caption"]
    if arguments.data:
        engine, _ = open_engine(arguments.artifact, arguments.threads)
        with closing(engine.executor):
            whole, held_out = _results(arguments, engine)
        confusions = (held_out or whole).confusions
        caption = f"{'held out of ' if held_out else ''}{Path(arguments.data).resolve().name}"
    if not (learned.history or confusions):
        raise UserError(f"{arguments.artifact} has no history yet: train it for an epoch first")
    from runtime.plotting import draw_history

    destination = Path(arguments.output or Path(arguments.artifact, "history.png"))
    save_figure(draw_history(learned.history, meta["name"], confusions, caption), destination)
    print(destination)


def revert(arguments: Namespace) -> None:
    require_artifact(Path(arguments.artifact))
    with ArtifactWriter(arguments.artifact) as writer:
        learned = writer.revert().learned
    if learned.history:
        state = f"as it was after epoch {len(learned.history)}"
    else:
        state = "with the weights that it was given" if learned.is_trained else "untrained"
    print(f"{arguments.artifact} is back {state}\nanother `revert` undoes this", file=sys.stderr)


def _warn(engine: Engine, dataset: data.Dataset) -> None:
    for note in dataset.notes:
        print(f"note: {note}", file=sys.stderr)
    if engine.shapes and not engine.is_trained:
        print("warning: this model has not been trained", file=sys.stderr)


def _scores(results: Results) -> Scores:
    return {**as_json(results.scores), "samples": results.samples}


def _line(scores: Scores) -> str:
    return f"{format_scores(scores)}  samples {scores['samples']}"


def _write(text: str) -> None:
    """A user's words, which the terminal's encoding may lack."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
