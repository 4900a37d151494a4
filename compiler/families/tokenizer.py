"""Makes one complete tokenizer.json of whatever files a published model has.

Transformers takes only the vocabulary from that file, if it knows the tokenizer's class. The rest
comes from the class and from tokenizer_config.json, and so it does here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from compiler.families.family import Family
from compiler.families.files import CONFIG, Files, Json, encode_json, setting, unhonoured
from compiler.families.pooling import TRANSFORMER_SETTINGS
from runtime.errors import UserError

TOKENIZER = "tokenizer.json"
TOKENIZER_SETTINGS = "tokenizer_config.json"

_AS_IN_FILE = "PreTrainedTokenizerFast"  # the class that takes all of tokenizer.json
_FIXED = {"truncation_side": "right", "split_special_tokens": False, "auto_map": {}}
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BRACKETED = {f"{one}_token": f"[{one.upper()}]" for one in ("unk", "sep", "pad", "cls", "mask")}
_ANGLED = {f"{one}_token": f"<{one}>" for one in ("unk", "pad", "mask")} | {
    "bos_token": "<s>",
    "cls_token": "<s>",
    "eos_token": "</s>",
    "sep_token": "</s>",
}


class Complete(NamedTuple):
    tokenizer: Tokenizer
    settings: Json  # with which Transformers makes the same of it

    def files(self) -> dict[str, bytes]:
        content = self.tokenizer.to_str().encode()
        return {TOKENIZER: content, TOKENIZER_SETTINGS: encode_json(self.settings)}


def read_tokenizer(files: Files, family: Family, embeds: bool) -> Complete | None:
    """None if the source has no such files. Where it `embeds`, sentence-transformers has a say."""
    given = files.json(TOKENIZER_SETTINGS)
    if "added_tokens_decoder" not in given:
        given |= {key: _typed(one) for key, one in files.json("special_tokens_map.json").items()}
    files.refuse(TOKENIZER_SETTINGS, unhonoured(given, _FIXED, (), ["*"]))
    named = given.get("tokenizer_class") or files.json(CONFIG).get("tokenizer_class")
    kind = _KINDS.get(str(named or family.tokenizer).removesuffix("Fast"))
    settings = {key: one for key, one in given.items() if not key.endswith(("_file", "_or_path"))}
    try:
        tokenizer = _open(files, kind, named)
        if tokenizer is None:
            return None
        is_of_kind = kind is not None and isinstance(tokenizer.model, kind.model)
        settings = (kind.special if kind and is_of_kind else {}) | settings
        _add_tokens(tokenizer, files, settings)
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


def _open(files: Files, kind: _Kind | None, named: object) -> Tokenizer | None:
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
    special = [one for key, one in settings.items() if key in _ANGLED and one]
    special += extra.values() if isinstance(extra, dict) else extra
    contents = set(map(_content, special))
    tokenizer.add_tokens([_token(numbered[number], contents) for number in sorted(numbered)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([_token(one, contents) for one in special if _content(one) not in known])


def _typed(written: Any) -> Any:
    """As tokenizer_config.json must have a token with options, or a list of them."""
    if isinstance(written, list):
        return list(map(_typed, written))
    has_options = isinstance(written, dict) and "content" in written
    return written | {"__type": "AddedToken"} if has_options else written


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _token(written: Any, special: set[str]) -> AddedToken:
    given = written if isinstance(written, dict) else {}
    options = {key: given[key] for key in _TOKEN_OPTIONS if key in given}
    options["special"] = options.get("special") or _content(written) in special
    return AddedToken(_content(written), **options)


def _numbered(tokenizer: Tokenizer, settings: Json, *roles: str) -> list[tuple[str, int]]:
    tokens = (_content(settings[f"{role}_token"]) for role in roles)
    return [(token, tokenizer.token_to_id(token) or 0) for token in tokens]


def _read_word_pieces(files: Files) -> models.Model:
    lines = files.text("vocab.txt").replace("\r\n", "\n").removesuffix("\n").split("\n")
    return models.WordPiece({piece: number for number, piece in enumerate(lines)})


def _prepare_word_pieces(tokenizer: Tokenizer, settings: Json) -> None:
    tokenizer.model.unk_token = _content(settings["unk_token"])
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = splitters.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(
        *_numbered(tokenizer, settings, "sep", "cls")
    )


def _read_byte_pairs(files: Files) -> models.Model:
    lines = (line.rstrip("\r") for line in files.text("merges.txt").split("\n"))
    merges: list[Any] = [
        tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")
    ]
    return models.BPE(files.json("vocab.json"), merges)


def _prepare_byte_pairs(tokenizer: Tokenizer, settings: Json) -> None:
    adds_space = bool(settings.get("add_prefix_space"))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=adds_space)
    tokenizer.decoder = decoders.ByteLevel()
    end, start = _numbered(tokenizer, settings, "sep", "cls")
    tokenizer.post_processor = processors.RobertaProcessing(end, start, True, adds_space)


def _prepare_unigrams(tokenizer: Tokenizer, settings: Json) -> None:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    steps: Any = tokenizer.normalizer
    steps = steps if isinstance(steps, normalizers.Sequence) else [steps]
    tokenizer.normalizer = next((s for s in steps if isinstance(s, normalizers.Precompiled)), None)
    tokenizer.pre_tokenizer = splitters.Sequence(
        [splitters.WhitespaceSplit(), splitters.Metaspace(prepend_scheme=scheme)]
    )
    end, start = _numbered(tokenizer, settings, "eos", "bos")
    tokenizer.post_processor = processors.RobertaProcessing(end, start, False, False)


class _Kind(NamedTuple):
    model: type
    special: Json
    prepare: Callable[[Tokenizer, Json], None]
    files: tuple[str, ...] = ()  # that do in place of tokenizer.json
    read: Callable[[Files], models.Model] | None = None


_WORD_PIECES = _Kind(
    models.WordPiece, _BRACKETED, _prepare_word_pieces, ("vocab.txt",), _read_word_pieces
)
_KINDS = {
    "BertTokenizer": _WORD_PIECES,
    "DistilBertTokenizer": _WORD_PIECES,
    "RobertaTokenizer": _Kind(
        models.BPE, _ANGLED, _prepare_byte_pairs, ("vocab.json", "merges.txt"), _read_byte_pairs
    ),
    "XLMRobertaTokenizer": _Kind(models.Unigram, _ANGLED, _prepare_unigrams),
}
