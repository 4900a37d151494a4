"""The spec that adapts a published language model."""

from __future__ import annotations

from pathlib import Path

from compiler.families.design import Design, render
from compiler.families.language import describe_text
from compiler.starter.published import Published
from compiler.starter.request import Request
from compiler.starter.settings import (
    ADAPTER_RANK,
    MOST_CONTEXT,
    choose_adapter_course,
    choose_language_context,
    choose_window,
    describe_course,
)
from runtime.data import Options
from runtime.data.language import Language
from runtime.data.request import listed
from runtime.data.survey import LanguageSurvey, survey_language
from runtime.data.tokens import Tokenizer

_TEMPLATE = Path(__file__).with_name("generation.tvmnet.jinja")


def write_generation(published: Published, request: Request) -> tuple[str, dict[str, str]]:
    """The spec, and each choice by its title."""
    family, found = published.family, _survey(request)
    reason = "as asked" if request.task else "the source is a language model"
    choices = {"source": published.describe(), "task": f"generate: {reason}"}
    language = _language(published, found, choices)
    limit, samples = family.longest(published.constants), found.samples if found else None
    lengths = found.lengths(language, min(limit, MOST_CONTEXT)) if found and language else []
    if found and found.kind == "windows":
        context, reason = choose_window(lengths[0], limit)
        samples = max(lengths[0] // context, 1)
    else:
        context, reason = choose_language_context(lengths, limit)
    if found and language:
        choices |= _describe_data(found, language, lengths)
    choices["context"] = f"{context} tokens: {reason}"
    design = Design(
        family=family,
        constants=published.constants,
        name=request.name,
        input="input_ids",
        outputs=None,
        context=context,
        remarks={"context": f"tokens; {reason}"},
    )
    course = choose_adapter_course(published.elaborate(design), design.constants["width"], samples)
    choices["adapter"] = (
        f"LoRA of rank {ADAPTER_RANK} on every dense layer but the head; "
        f"the source's {course.weights:,} weights stay as they are"
    )
    choices["training"] = describe_course(course.epochs, course.rate, course.batch)
    choices["next"] = request.train_command if found else request.build_command
    text = render(
        _TEMPLATE,
        command=choices["next"],
        request=request,
        design=design,
        found=found,
        course=course,
        rank=ADAPTER_RANK,
        origin=published.settings(request.out),
    )
    return text, choices


def _survey(request: Request) -> LanguageSurvey | None:
    if request.data is None:
        return None
    options = Options(columns=request.columns, **request.table)
    return survey_language(request.data, request.label, request.ignore, options)


def _language(
    published: Published, found: LanguageSurvey | None, choices: dict[str, str]
) -> Language | None:
    """As the artifact will have it."""
    if (complete := published.tokenizer(choices, found is not None, embeds=False)) is None:
        return None
    tokenizer = Tokenizer(complete.tokenizer.to_str().encode())
    return Language(tokenizer, describe_text(published.repository, complete))


def _describe_data(found: LanguageSurvey, language: Language, lengths: list[int]) -> dict[str, str]:
    if found.kind == "windows":
        return {"data": f"a plain text of about {lengths[0]:,} tokens", "loss": "over every token"}
    others = f"; left out: {listed(found.left_out)}" if found.left_out else ""
    if found.kind == "texts":
        loss = "over every token"
    elif language.has_template:
        loss = "over the answers, which are the assistant's turns in the source's chat template"
    else:
        loss = "over the answers. The source has no chat template, so each follows its prompt"
    return {"data": f"{found.samples:,} samples: {found.title}{others}", "loss": loss}
