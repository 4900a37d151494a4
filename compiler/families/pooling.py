"""How sentence-transformers makes one vector of a text's hidden states: its module files."""

from __future__ import annotations

from typing import NamedTuple

from compiler.families.files import Files, encode_json, setting, unhonoured

MODULES = "modules.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
MODES = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens"}

_KINDS = ("Transformer", "Pooling", "Normalize")
_FLAG = "pooling_mode_"


class Pooling(NamedTuple):
    mode: str = "mean"
    normalises: bool = False

    def __str__(self) -> str:
        pooled = {"mean": "the mean of", "cls": "the first of", "max": "the maximum of"}[self.mode]
        return f"{pooled} the last hidden states{', scaled to length 1' * self.normalises}"

    def files(self, width: int, context: int) -> dict[str, bytes]:
        modules = [
            {
                "idx": number,
                "name": str(number),
                "path": f"{number}_{kind}" if number else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for number, kind in enumerate(_KINDS[: 2 + self.normalises])
        ]
        flags = {_FLAG + flag: mode == self.mode for mode, flag in MODES.items()}
        return {
            MODULES: encode_json(modules),
            "1_Pooling/config.json": encode_json({"word_embedding_dimension": width, **flags}),
            TRANSFORMER_SETTINGS: encode_json({"max_seq_length": context, "do_lower_case": False}),
        }


def read_pooling(files: Files) -> Pooling | None:
    """None for a model that sentence-transformers did not save."""
    modules = files.json(MODULES, list)
    if not modules:
        return None
    if not all(isinstance(module, dict) for module in modules):
        raise files.damaged(MODULES, "each module should be a JSON object")
    kinds = tuple(str(module.get("type")).rpartition(".")[2] for module in modules)
    if kinds not in (_KINDS, _KINDS[:2]):
        supported = "only Transformer, Pooling and, if wanted, Normalize are supported"
        files.refuse(MODULES, [f"the modules are {', '.join(kinds)}: {supported}"])
    if (prompt := files.json(PROMPTS).get("default_prompt_name")) is not None:
        files.refuse(PROMPTS, [f"{setting('default_prompt_name', prompt)}: no prompt is added"])
    return Pooling(_read_mode(files, f"{modules[1].get('path')}/config.json"), kinds == _KINDS)


def _read_mode(files: Files, name: str) -> str:
    if name not in files.names:
        raise files.damaged(name, f"{MODULES} names it, and it is missing")
    settings = files.json(name)
    by_flag = {_FLAG + flag: mode for mode, flag in MODES.items()}
    flagged = [by_flag.get(key, key) for key in settings if key.startswith(_FLAG) and settings[key]]
    named = settings.get("pooling_mode") or flagged
    modes = named if isinstance(named, list) else [named]
    # With no prompt, it makes no difference whether one would be pooled.
    faults = unhonoured(settings, {}, (), ["pooling_mode*", "*_dimension", "include_prompt"])
    if len(modes) != 1 or modes[0] not in tuple(MODES):
        faults.append(f"{setting('pooling_mode', modes)}: it must be one of {', '.join(MODES)}")
    files.refuse(name, faults)
    return str(modes[0])
