"""What a language model needs besides its tokenizer: a chat template, and where a text ends."""

from __future__ import annotations

from compiler.families.files import CONFIG, Files, Json, setting
from compiler.families.tokenizer import TOKENIZER_SETTINGS, Complete

GENERATION = "generation_config.json"


def describe_text(files: Files, complete: Complete) -> Json:
    """The content of an artifact's text.json."""
    special = complete.special_tokens
    own = [complete.tokenizer.token_to_id(special["eos_token"])] if "eos_token" in special else []
    ends = own + _end_tokens(files, GENERATION) + _end_tokens(files, CONFIG)
    return {
        "chat_template": _chat_template(files, complete.settings.get("chat_template")),
        "special_tokens": special,
        "end_tokens": list(dict.fromkeys(ends)),
    }


def _end_tokens(files: Files, name: str) -> list[int]:
    given = files.json(name).get("eos_token_id")
    tokens = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in tokens):
        raise files.damaged(name, f"{setting('eos_token_id', given)} is not a token's number")
    return tokens


def _chat_template(files: Files, given: object) -> str | None:
    if isinstance(given, list) and all(isinstance(one, dict) for one in given):
        given = {str(one.get("name")): one.get("template") for one in given}
    template = given.get("default", given) if isinstance(given, dict) else given
    if template and not isinstance(template, str):
        cause = "its chat_template is neither a text nor a list with one named `default`"
        raise files.damaged(TOKENIZER_SETTINGS, cause)
    return template if template and isinstance(template, str) else None
