"""The spec that adapts a published language model."""

from __future__ import annotations

from pathlib import Path

from compiler.families.design import Design, render
from compiler.starter.published import Published
from compiler.starter.request import Request

_TEMPLATE = Path(__file__).with_name("generation.tvmnet.jinja")


def write_generation(published: Published, request: Request) -> tuple[str, dict[str, str]]:
    """The spec, and each choice by its title."""
    family = published.family
    reason = "as asked" if request.task else "the source is a language model"
    choices = {"source": published.describe(), "task": f"generate: {reason}"}
    published.tokenizer(choices, request.data is not None, embeds=False)
    design = Design(
        family=family,
        constants=published.constants,
        name=request.name,
        input="input_ids",
        outputs=None,
        context=min(512, family.longest(published.constants)),
    )
    published.elaborate(design)
    origin = published.settings(request.out)
    return render(_TEMPLATE, design=design, origin=origin, request=request), choices
