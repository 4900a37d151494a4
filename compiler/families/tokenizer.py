"""Makes one complete tokenizer.json of whatever files a published model has.

Transformers takes only the vocabulary from that file, if it knows the tokenizer's class. The rest
comes from the class and from tokenizer_config.json, and so it does here.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, normalizers

from compiler.families.family import Family
from compiler.families.files import CONFIG, Files, Json, encode_json, setting, unhonoured
from compiler.families.pooling import TRANSFORMER_SETTINGS
from compiler.families.tokenizer_classes import KINDS, Kind, content_of, enclose
from runtime.errors import UserError

TOKENIZER = "tokenizer.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"

_CHAT_TEMPLATE = "chat_template.jinja"
_AS_IN_FILE = "PreTrainedTokenizerFast"  # the class that takes all of tokenizer.json
_FIXED = {"truncation_side": "right", "split_special_tokens": False, "auto_map": {}}
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Complete(NamedTuple):
    tokenizer: Tokenizer
    settings: Json  # with which Transformers makes the same of it

    @property
    def special_tokens(self) -> dict[str, str]:
        """By their roles, as a chat template sees them."""
        return {role: content_of(token) for role, token in _with_roles(self.settings).items()}

    def files(self) -> dict[str, bytes]:
        content = self.tokenizer.to_str().encode()
        return {TOKENIZER: content, TOKENIZER_SETTINGS: encode_json(self.settings)}


def read_tokenizer(files: Files, family: Family, embeds: bool) -> Complete | None:
    """None if the source has no such files. Where it `embeds`, sentence-transformers has a say."""
    given = files.json(TOKENIZER_SETTINGS)
    if "added_tokens_decoder" not in given:
        given |= {key: _typed(one) for key, one in files.json("special_tokens_map.json").items()}
    unread = ["truncation_side"] * family.generates  # its samples always keep their start
    files.refuse(TOKENIZER_SETTINGS, unhonoured(given, _FIXED, unread, ["*"]))
    if _CHAT_TEMPLATE in files.names:
        given["chat_template"] = files.text(_CHAT_TEMPLATE)
    named = given.get("tokenizer_class") or files.json(CONFIG).get("tokenizer_class")
    named = family.tokenizer if family.overrules_tokenizer else named
    kind = KINDS.get(str(named or family.tokenizer).removesuffix("Fast"))
    settings = {key: one for key, one in given.items() if not key.endswith(("_file", "_or_path"))}
    try:
        tokenizer = _open(files, kind, named)
        if tokenizer is None:
            return None
        is_of_kind = kind is not None and kind.suits(tokenizer)
        settings = (kind.special if kind and is_of_kind else {}) | settings
        _add_tokens(tokenizer, files, settings)
        if TOKENIZER not in files.names:
            enclose(tokenizer, settings)
        if kind and is_of_kind:
            kind.prepare(tokenizer, settings)
    except UserError:
        raise
    except Exception as error:  # the library raises no narrower kind
        raise files.damaged("the tokenizer", error) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    settings["tokenizer_class"] = (named or family.tokenizer) if is_of_kind else _AS_IN_FILE
    if embeds and files.json(TRANSFORMER_SETTINGS).get("do_lower_case"):
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
        settings["tokenizer_class"] = _AS_IN_FILE
    return Complete(tokenizer, settings)


def _open(files: Files, kind: Kind | None, named: object) -> Tokenizer | None:
    if TOKENIZER in files.names:
        return Tokenizer.from_str(files.text(TOKENIZER))
    if kind and kind.read and all(name in files.names for name in kind.files):
        return Tokenizer(kind.read(files))
    found = [
        one for one in sorted(files.names) if one.startswith("vocab") or one.endswith(".model")
    ]
    if not found:
        return None
    of_class = f", and {setting('tokenizer_class', named)}" if named and not kind else ""
    raise UserError(
        f"{files.title} has {found[0]} but no {TOKENIZER}{of_class}\n"
        "help: load its tokenizer with Transformers, and `save_pretrained` it beside the model"
    )


def _add_tokens(tokenizer: Tokenizer, files: Files, settings: Json) -> None:
    """Those that are never split."""
    numbered = {
        int(number): one for number, one in settings.get("added_tokens_decoder", {}).items()
    }
    if not numbered and TOKENIZER not in files.names:
        numbered = {number: one for one, number in files.json("added_tokens.json").items()}
    extra = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    special = [*_with_roles(settings).values(), *(() if isinstance(extra, dict) else extra)]
    contents = set(map(content_of, special))
    tokenizer.add_tokens([_token(numbered[number], contents) for number in sorted(numbered)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([_token(one, contents) for one in special if content_of(one) not in known])


def _with_roles(settings: Json) -> Json:
    named = {key: one for key, one in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra := settings.get("extra_special_tokens"), dict) else {}
    return {role: one for role, one in named.items() if one and isinstance(one, str | dict)}


def _typed(written: Any) -> Any:
    """As tokenizer_config.json must have a token with options, or a list of them."""
    if isinstance(written, list):
        return list(map(_typed, written))
    has_options = isinstance(written, dict) and "content" in written
    return written | {"__type": "AddedToken"} if has_options else written


def _token(written: Any, special: set[str]) -> AddedToken:
    given = written if isinstance(written, dict) else {}
    options = {key: given[key] for key in _TOKEN_OPTIONS if key in given}
    options["special"] = options.get("special") or content_of(written) in special
    return AddedToken(content_of(written), **options)
