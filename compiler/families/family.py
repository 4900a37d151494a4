"""A family's table: from config.json to its constants, and from a file's names to its own."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from compiler.families.files import CONFIG, UNKNOWN, Files, Json, setting, unhonoured
from compiler.layers import arguments
from compiler.layers.arguments import Refusal, Value
from runtime.errors import UserError

DEFINITIONS = Path(__file__).with_name("definitions")

_UNKNOWN_HELP = "if one changes nothing, take it out of a copy of the model, and give that folder"


def _read_sides(value: Value) -> Value:
    sides = arguments.one_or_more(arguments.whole(1))(value)
    if len(sides) > 2:
        raise arguments.expected("one size or two", value)
    return sides[0] if len(set(sides)) == 1 else sides


def _count_full_layers(value: Value) -> int:
    kinds = arguments.list_of(arguments.text)(value)
    count = kinds.count("full_attention")
    if set(kinds[count:]) - {"sliding_attention"} or "sliding_attention" in kinds[:count]:
        raise Refusal("must list any full_attention first, and then only sliding_attention")
    return count


_READERS: dict[str, Callable[[Value], Any]] = {
    "count": arguments.whole(1),
    "counts": arguments.list_of(arguments.whole(1)),
    "sides": _read_sides,
    "index": arguments.whole(0),
    "integer": arguments.any_integer,
    "full_then_sliding": _count_full_layers,
    "dropout": arguments.below_one,
    "number": arguments.positive,
    "flag": arguments.flag,
}


@cache
def definition(name: str) -> Json:
    """A table, on top of the one that it `extends`. Lists are joined, and tables merged."""
    own = tomllib.loads((DEFINITIONS / f"{name}.toml").read_text(encoding="utf-8"))
    merged = dict(definition(own.pop("extends"))) if "extends" in own else {}
    for key, value in own.items():
        if isinstance(value, list):
            value = merged.get(key, []) + value
        elif isinstance(value, dict):
            value = merged.get(key, {}) | value
        merged[key] = value
    return merged


@dataclass(frozen=True)
class Constant:
    key: str  # in config.json
    default: Any = None  # Transformers' own
    kind: str = "count"  # one of the readers, or of the family's `choices`
    otherwise: str | None = None  # the earlier constant whose value a null takes
    may_be_null: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    """definitions/common.toml says what each field is."""

    title: str
    spec: str
    reads: str
    prefix: str
    body_class: str
    head_class: str
    body: Sequence[str]
    last_layer: str
    constants: Mapping[str, Constant]
    choices: Mapping[str, Mapping[str, str]]
    fixed: Json
    head_keys: Sequence[str]
    irrelevant: Sequence[str]
    legacy_names: Mapping[str, str]
    generates: bool = False
    sections: Sequence[str] = ()
    per_layer: Sequence[str] = ()
    buffers: Sequence[str] = ()
    overrules_tokenizer: bool = False
    saved_names: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    spare: Sequence[str] = ()
    positions_follow_padding: bool = False
    tokenizer: str | None = None
    processor: str | None = None
    rate_factor: float = 1

    def read_constants(self, files: Files, config: Json | None = None) -> Json:
        """Refuses a config that would be another model than the spec's."""
        given = files.json(CONFIG) if config is None else config
        given = given | given.get(self._section(given), {})
        given = given | {own: given[alias] for alias, own in self.aliases.items() if alias in given}
        values: Json = {}
        faults = []
        for name, constant in self.constants.items():
            value = given.get(constant.key, constant.default)
            try:
                values[name] = self._read(constant, value, values)
            except Refusal as refusal:
                faults.append(f"{setting(constant.key, value)}: it {refusal.message}")
        known = {*(one.key for one in self.constants.values()), *self.aliases, *self.head_keys}
        known |= {key for key in self.sections if isinstance(given.get(key), dict)}
        others = unhonoured(given, self.fixed, known, self.irrelevant)
        is_unknown = any(fault.endswith(UNKNOWN) for fault in others)
        files.refuse(CONFIG, faults + others, _UNKNOWN_HELP if is_unknown else None)
        return values

    def with_constants(self, config: Json, values: Mapping[str, Any]) -> Json:
        """With fewer layers or another dropout, a model is still of the family."""
        config = {self.aliases.get(key, key): value for key, value in config.items()}
        for name, constant in self.constants.items():
            shared = values.get("dropout") if constant.kind == "dropout" else None
            value = values.get(name, shared)
            if value is not None and constant.kind not in self.choices:
                config[constant.key] = value
        for key in self.per_layer:
            if (entries := config.get(key)) and isinstance(layers := values.get("layers"), int):
                config[key] = (entries + entries[-1:] * layers)[:layers]
        return config

    def _section(self, config: Json) -> str:
        filled = (key for key in self.sections if isinstance(config.get(key), dict) and config[key])
        return next(filled, "")

    def _read(self, constant: Constant, value: Any, earlier: Json) -> Any:
        if value is None and (constant.otherwise or constant.may_be_null):
            return earlier.get(constant.otherwise or "")
        if constant.kind in _READERS:
            return _READERS[constant.kind](tuple(value) if isinstance(value, list) else value)
        choices = self.choices[constant.kind]
        if not isinstance(value, str) or value not in choices:
            raise Refusal(f"must be one of {', '.join(choices)}")
        return choices[value]

    def longest(self, constants: Json) -> int:
        """The most tokens that its position table has rows for."""
        skipped = (constants["padding"] or 0) + 1 if self.positions_follow_padding else 0
        return int(constants["positions"] - skipped)

    def bare_name(self, name: str) -> str:
        """The same for a tensor whichever class saved it, and whichever release of Transformers."""
        for old, new in {**self.legacy_names, **self.saved_names}.items():
            name = f".{name}.".replace(f".{old}.", f".{new}.")[1:-1]
        return name.removeprefix(f"{self.prefix}.")

    def saved_name(self, name: str) -> str:
        """As `save_pretrained` writes it."""
        for old, new in self.saved_names.items():
            name = f".{name}.".replace(f".{new}.", f".{old}.")[1:-1]
        return name

    def is_body(self, name: str) -> bool:
        return self._matches(name, self.body)

    def is_spare(self, name: str) -> bool:
        return self._matches(name, self.spare)

    def is_buffer(self, name: str) -> bool:
        return self._matches(name, self.buffers)

    def _matches(self, name: str, patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(self.bare_name(name), pattern) for pattern in patterns)


def model_types() -> list[str]:
    names = sorted(path.stem for path in DEFINITIONS.glob("*.toml"))
    return [name for name in names if "title" in definition(name)]


def family_of(files: Files) -> Family:
    config, known = files.json(CONFIG), model_types()
    kind = config.get("model_type")
    if kind not in known:
        found = "has no model_type" if kind is None else f"has {setting('model_type', kind)}"
        raise UserError(
            f"{files.title} is of a family that tvmnet does not know: its {CONFIG} {found}\n"
            f"help: the families are {', '.join(known)}"
        )
    table = definition(kind)
    read: Json = {"constants": {name: Constant(**one) for name, one in table["constants"].items()}}
    return Family(**table | read)
