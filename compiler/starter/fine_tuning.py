"""The spec that fine-tunes a published model of texts or images."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from math import ceil
from pathlib import Path

from compiler.families.design import Design, render
from compiler.families.heads import Head, read_head
from compiler.families.pictures import PROCESSOR, read_pictures
from compiler.families.pooling import TRANSFORMER_SETTINGS, Pooling, read_pooling
from compiler.families.tokenizer import Complete
from compiler.network import Network
from compiler.starter.published import Published
from compiler.starter.request import Request
from compiler.starter.settings import HEAD_RATE, choose_context, choose_course, describe_course
from compiler.starter.tasks import Task, as_pairs, choose_task, describe_texts
from runtime.data import Options
from runtime.data.request import listed
from runtime.data.survey import Survey, survey

_TEMPLATE = Path(__file__).with_name("fine_tuning.tvmnet.jinja")
_MOST_MEASURED = 50_000  # texts, evenly spaced
# Biases, norms and tables of vectors, of which each family has some.
_UNDECAYED = (
    "*.bias",
    "*Norm*",
    "*norm*",
    "*_embeddings.weight",
    "*.position_embeddings",
    "*_token",
)


def write_fine_tuning(published: Published, request: Request) -> tuple[str, dict[str, str]]:
    """The spec, and each choice by its title."""
    found, repository, family = _survey(request), published.repository, published.family
    head = None if request.task == "embed" else read_head(repository, family)
    task = choose_task(request, family, head, found, published.source)
    design = Design(
        family=family,
        constants=published.constants,
        name=request.name,
        input="input_ids" if family.reads == "text" else "pixel_values",
        outputs=task.outputs,
        outputs_name="outputs" if task.name == "regress" else "classes",
        reads_pairs=task.reads_pairs,
    )
    choices = {
        "source": published.describe(),
        "task": f"{task.name}: {task.reason}",
    }
    if found:
        are_images = found.kind == "images"
        choices["data"] = f"{found.samples:,} images" if are_images else describe_texts(found)
    if task.outputs:
        choices["head"] = _describe_head(task, head)
    fit = _for_text if family.reads == "text" else _for_images
    design = fit(design, published, found, choices)
    network = published.elaborate(design)
    course = choose_course(
        network, family, found.samples if found else None, design.context, not task.outputs
    )
    if task.loss:
        size = f"{course.weights:,} weights" + (f" and {found.samples:,} samples" if found else "")
        training = describe_course(course.epochs, course.rate, course.batch)
        choices["training"] = f"{training}, to suit {size}"
    # With no labels and no pairs, the data can only be embedded.
    trains = bool(found and (task.outputs or len(found.texts) == 2))
    if found and found.kind == "table" and not trains:
        choices["note"] = (
            f"it cannot train on {request.data}, only embed its texts. To train, name a column "
            "of labels with --label, or two columns of texts with --columns"
        )
    choices["next"] = request.train_command if trains else request.build_command
    text = render(
        _TEMPLATE,
        command=choices["next"],
        request=request,
        design=design,
        task=task,
        found=found,
        course=course,
        origin=published.settings(request.out),
        head_rate=HEAD_RATE if task.outputs and not task.keeps_head else 0,
        undecayed=_undecayed(network),
    )
    return text, choices


def _survey(request: Request) -> Survey | None:
    if request.data is None:
        return None
    options = Options(columns=request.columns, **request.table)
    found = survey(request.data, request.label, request.ignore, options)
    return as_pairs(found) if request.task == "embed" else found


def _for_text(
    design: Design, published: Published, found: Survey | None, choices: dict[str, str]
) -> Design:
    repository, embeds = published.repository, design.outputs is None
    tokenizer = published.tokenizer(choices, found is not None, embeds)
    positions = design.family.longest(design.constants)
    limit = _within(positions, tokenizer and tokenizer.settings.get("model_max_length"))
    pooling = read_pooling(repository) if embeds else None
    if pooling:
        own = repository.json(TRANSFORMER_SETTINGS).get("max_seq_length")
        context = _within(positions, own or limit)
        reason = f"as in sentence-transformers; the source takes at most {positions}"
    else:
        lengths = _lengths(tokenizer, found, design.reads_pairs) if tokenizer and found else []
        context, reason = choose_context(lengths, limit)
    choices["context"] = f"{context} tokens: {reason}"
    if embeds:
        choices["vector"] = f"{pooling or Pooling()}{', as the source says' * bool(pooling)}"
    remarks = {"context": f"tokens; {reason}"}
    return replace(design, context=context, pooling=pooling or Pooling(), remarks=remarks)


def _for_images(
    design: Design, published: Published, found: Survey | None, choices: dict[str, str]
) -> Design:
    repository = published.repository
    pictures = read_pictures(repository, design.family, design.constants)
    has_processor = any(name.endswith("processor_config.json") for name in repository.names)
    manner = "as the source's processor says" if has_processor else f"as there is no {PROCESSOR}"
    normalised = "normalised" if has_processor else "not normalised"
    choices["images"] = f"{' x '.join(map(str, pictures.size))}, {normalised}, {manner}"
    return replace(design, pictures=pictures)


def _within(limit: int, other: object) -> int:
    return min(limit, int(other)) if isinstance(other, int | float) and other >= 1 else limit


def _lengths(complete: Complete, found: Survey, are_joined: bool) -> list[int]:
    columns = [cells[:: ceil(found.samples / _MOST_MEASURED)] for cells in found.texts.values()]
    texts = (
        zip(*columns, strict=True) if are_joined else (one for cells in columns for one in cells)
    )
    return list(map(len, complete.tokenizer.encode_batch_fast(list(texts))))


def _undecayed(network: Network) -> list[str]:
    return [one for one in _UNDECAYED if any(fnmatchcase(name, one) for name in network.parameters)]


def _describe_head(task: Task, head: Head | None) -> str:
    kind = "classes" if task.name == "classify" else "numbers"
    gives = "one number" if task.outputs == 1 else f"{task.outputs:,} {kind}"
    if not task.keeps_head:
        return f"a new one, for {gives}"
    names = f": {listed(head.classes, 4)}" if head and head.classes else ""
    return f"the source's own, for {gives}{' of a pair of texts' * task.reads_pairs}{names}"
