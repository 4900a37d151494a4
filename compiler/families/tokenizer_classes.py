"""What each of Transformers' tokenizer classes puts around a vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from compiler.families.files import Files, Json

_BRACKETED = {f"{one}_token": f"[{one.upper()}]" for one in ("unk", "sep", "pad", "cls", "mask")}
_ANGLED = {f"{one}_token": f"<{one}>" for one in ("unk", "pad", "mask")} | {
    "bos_token": "<s>",
    "cls_token": "<s>",
    "eos_token": "</s>",
    "sep_token": "</s>",
}
_END_OF_TEXT = "<|endoftext|>"
_BLANK = "\u2581"  # as SentencePiece writes one
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def content_of(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _numbered(tokenizer: Tokenizer, settings: Json, *roles: str) -> list[tuple[str, int]]:
    tokens = (content_of(settings[f"{role}_token"]) for role in roles)
    return [(token, tokenizer.token_to_id(token) or 0) for token in tokens]


def _read_word_pieces(files: Files) -> models.Model:
    lines = files.text("vocab.txt").replace("\r\n", "\n").removesuffix("\n").split("\n")
    return models.WordPiece({piece: number for number, piece in enumerate(lines)})


def _prepare_word_pieces(tokenizer: Tokenizer, settings: Json) -> None:
    tokenizer.model.unk_token = content_of(settings["unk_token"])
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


def _prepare_merges(tokenizer: Tokenizer, falls_back_on_bytes: bool = False) -> None:
    model = tokenizer.model
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.byte_fallback = model.fuse_unk = falls_back_on_bytes
    tokenizer.normalizer = None


def _prepare_byte_pairs(tokenizer: Tokenizer, settings: Json) -> None:
    _prepare_merges(tokenizer)
    adds_space = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=adds_space)
    tokenizer.decoder = decoders.ByteLevel()


def _prepare_split_byte_pairs(tokenizer: Tokenizer, settings: Json) -> None:
    _prepare_byte_pairs(tokenizer, settings)
    words = splitters.Split(Regex(_QWEN_WORDS), "isolated")
    adds_space = bool(settings.get("add_prefix_space"))
    to_bytes = splitters.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = splitters.Sequence([words, to_bytes])


def _prepare_sentence_pieces(tokenizer: Tokenizer, settings: Json) -> None:
    _prepare_merges(tokenizer, falls_back_on_bytes=True)
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    tokenizer.pre_tokenizer = splitters.Metaspace(_BLANK, scheme, split=False)
    steps = [decoders.Replace(_BLANK, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)


def _prepare_enclosed_byte_pairs(tokenizer: Tokenizer, settings: Json) -> None:
    _prepare_byte_pairs(tokenizer, settings)
    adds_space = bool(settings.get("add_prefix_space"))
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


def enclose(tokenizer: Tokenizer, settings: Json) -> None:
    """As `add_bos_token` and `add_eos_token` ask. They count only without a tokenizer.json."""
    start, end = (
        _numbered(tokenizer, settings, role)
        if settings.get(f"add_{role}_token") and settings.get(f"{role}_token")
        else []
        for role in ("bos", "eos")
    )
    # A template would take a token's own blanks and colons for its syntax.
    special = [
        {"id": name, "ids": [number], "tokens": [token]}
        for name, found in (("start", start), ("end", end))
        for token, number in found
    ]
    pieces = ["start"] * len(start) + ["$A"] + ["end"] * len(end)
    tokenizer.post_processor = processors.TemplateProcessing(pieces, special_tokens=special)


class Kind(NamedTuple):
    model: type
    special: Json
    prepare: Callable[[Tokenizer, Json], None]
    files: tuple[str, ...] = ()  # that do in place of tokenizer.json
    read: Callable[[Files], models.Model] | None = None
    takes_byte_level: bool = True

    def suits(self, tokenizer: Tokenizer) -> bool:
        """Otherwise the files name the wrong class, and tokenizer.json counts as it is."""
        is_byte_level = "ByteLevel" in f"{tokenizer.pre_tokenizer} {tokenizer.decoder}"
        return isinstance(tokenizer.model, self.model) and (
            self.takes_byte_level or not is_byte_level
        )


def _byte_pairs(special: Json, prepare: Callable[[Tokenizer, Json], None]) -> Kind:
    return Kind(models.BPE, special, prepare, ("vocab.json", "merges.txt"), _read_byte_pairs)


_WORD_PIECES = Kind(
    models.WordPiece, _BRACKETED, _prepare_word_pieces, ("vocab.txt",), _read_word_pieces
)
KINDS = {
    "BertTokenizer": _WORD_PIECES,
    "DistilBertTokenizer": _WORD_PIECES,
    "RobertaTokenizer": _byte_pairs(_ANGLED, _prepare_enclosed_byte_pairs),
    "GPT2Tokenizer": _byte_pairs(
        dict.fromkeys(["unk_token", "bos_token", "eos_token"], _END_OF_TEXT), _prepare_byte_pairs
    ),
    "Qwen2Tokenizer": _byte_pairs(
        dict.fromkeys(["unk_token", "eos_token", "pad_token"], _END_OF_TEXT),
        _prepare_split_byte_pairs,
    ),
    "LlamaTokenizer": Kind(
        models.BPE,
        {role: _ANGLED[role] for role in ("unk_token", "bos_token", "eos_token")},
        _prepare_sentence_pieces,
        takes_byte_level=False,
    ),
    "XLMRobertaTokenizer": Kind(models.Unigram, _ANGLED, _prepare_unigrams),
}
