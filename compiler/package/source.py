"""Finds the spec that a command names: a file, its text, or the one inside an artifact."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from compiler import limits
from compiler.diagnostics import SpecError
from compiler.elaborate import elaborate, read_network
from compiler.elaborate.definitions import SETTING_PREFIX
from compiler.layers.arguments import show
from compiler.network import Network
from compiler.package.metadata import storage_of
from compiler.package.migration import from_format_1
from compiler.syntax import ast, decode, format_ast, parse
from runtime.errors import UserError

Location: TypeAlias = str | os.PathLike[str]

_TEXT_NAME = "<spec>"  # in messages, for a spec that has no file


@dataclass(frozen=True)
class Source:
    text: str
    filename: str
    overrides: Mapping[str, str]  # each value as a spec would write it
    artifact: Path | None = None  # the one that holds this spec
    is_format_1: bool = False  # then it was built before losses were checked
    exact_in_bfloat16: frozenset[str] = frozenset()  # as that artifact's build found
    is_for_device: bool = False  # whether that artifact's target is c

    def with_setting(self, setting: str, value: object) -> Source:
        """In place of any override of it, by either name. A constant of that name is left alone."""
        name = _setting_name(self, setting)
        kept = {n: one for n, one in self.overrides.items() if n != SETTING_PREFIX + setting}
        return replace(self, overrides=kept | {name: _as_written(value)})

    def syntax_tree(self) -> str:
        return format_ast(parse(self.text, self.filename))

    def elaborate(self) -> Network:
        """Whatever an artifact was built from is accepted, so that it can still be exported."""
        try:
            return replace(self.elaborate_to_build(), exact_in_bfloat16=self.exact_in_bfloat16)
        except SpecError as refusal:
            if not self.is_format_1:
                raise
            network = elaborate(parse(self.text, self.filename), self.overrides, checks_loss=False)
            note = f"note: this artifact runs, but building it again would be refused:\n{refusal}"
            return replace(network, notes=(note,))

    def elaborate_to_build(self) -> Network:
        return read_network(self.text, self.filename, self.overrides)


def read_source(
    spec: Location, overrides: Mapping[str, object] | None = None, **settings: object
) -> Source:
    """Read a spec. An artifact's own overrides apply unless these replace them.

    `settings` are overrides that never mean a constant. Those that are None are passed over.
    """
    if isinstance(spec, str) and _is_text(spec):
        source = Source(decode(spec.encode(errors="surrogatepass"), _TEXT_NAME), _TEXT_NAME, {})
    elif (path := Path(spec)).is_dir():
        source = _read_stored(path)
    else:
        source = Source(_read_text(path), str(path), {})
    written = {name: _as_written(value) for name, value in (overrides or {}).items()}
    source = replace(source, overrides={**source.overrides, **written})
    for setting, value in settings.items():
        if value is not None:
            source = source.with_setting(setting, value)
    return source


def _is_text(spec: str) -> bool:
    """Every spec has a blank and a brace, or several lines. A file of such a name still counts."""
    return ("\n" in spec or ("{" in spec and len(spec.split()) > 1)) and not os.path.lexists(spec)


def _setting_name(source: Source, setting: str) -> str:
    """The override that reaches a setting and no constant. Only a clash needs the long form."""
    items = parse(source.text, source.filename).items
    clashes = any(isinstance(item, ast.Binding) and item.name.text == setting for item in items)
    return SETTING_PREFIX + setting if clashes else setting


def _read_stored(path: Path) -> Source:
    from runtime.artifact import SPEC
    from runtime.artifact.reader import read_file, reading

    with reading(path) as meta:
        text = read_file(path, meta, SPEC).decode()
    filename, is_format_1 = str(path / SPEC), meta["format_version"] == 1
    text = from_format_1(text, filename) if is_format_1 else text
    exact = frozenset(() if meta.get("frozen") else storage_of(meta))
    is_for_device = meta["target"]["backend"] == "c"
    return Source(text, filename, meta["overrides"], path, is_format_1, exact, is_for_device)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # One byte past the limit is enough to refuse a file of any size.
            return decode(file.read(limits.FILE_SIZE + 1), str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def _as_written(value: object) -> str:
    """A Python value in the language's notation. A string is taken to be in it already."""
    if isinstance(value, list | tuple):
        items = (show(item) if isinstance(item, str) else _as_written(item) for item in value)
        return f"[{', '.join(items)}]"
    return show(value) if isinstance(value, bool) else str(value)
