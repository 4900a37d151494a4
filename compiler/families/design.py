"""One model of a family, written out as a spec's constants, blocks and model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from compiler.elaborate import read_network
from compiler.families.family import DEFINITIONS, Family
from compiler.families.files import Json
from compiler.families.pictures import Pictures
from compiler.families.pooling import Pooling
from compiler.layers.arguments import show
from compiler.network import Network

TYPE_IDS = "token_type_ids"

_MOST_DROPOUT = 0.5  # that a multiple of `dropout` may grow to
_COMMENT_COLUMN = 30


@dataclass(frozen=True, kw_only=True)
class Design:
    family: Family
    constants: Json
    name: str = "m"
    input: str
    outputs: int | None  # of the head. Without one, the model gives a vector
    outputs_name: str = "classes"
    context: int | None = None
    reads_pairs: bool = False
    pooling: Pooling = field(default_factory=Pooling)
    pictures: Pictures | None = None
    remarks: Mapping[str, str] = field(default_factory=dict)  # on `let` constants, by name

    @property
    def dropouts(self) -> list[str]:
        return [name for name, one in self.family.constants.items() if one.kind == "dropout"]

    def network(self) -> Network:
        """For one sample, since a batch of a language model's scores may be past the limit."""
        return read_network(self.write(), self.family.title, {"batch": "1"})

    def write(self) -> str:
        used = [name for name in self.dropouts if self.outputs or not name.startswith("head")]
        rates = {name: self.constants[name] for name in used}
        common = next(filter(None, rates.values()), 0)
        # Every other rate is a multiple of `dropout`, so that setting it to 0 leaves none.
        others = {name: _multiple(rate, common) for name, rate in rates.items() if rate != common}
        return render(
            DEFINITIONS / self.family.spec,
            **vars(self),
            **self.constants | {name: name if name in others else "dropout" for name in rates},
            dropout=common,
            other_dropouts=others,
        )


def _multiple(rate: float, common: float) -> str:
    product = f"{rate / common:.6g} * dropout" if rate else "0"
    return f"minimum({product}, {max(rate, _MOST_DROPOUT)})" if rate > common else product


def render(template: Path, **values: Any) -> str:
    """Comments that follow code are lined up."""
    text = _environment(template.parent).get_template(template.name).render(values)
    lines = (code.partition("\0") for code in text.split("\n"))
    return "\n".join(
        f"{code:{_COMMENT_COLUMN}}  # {comment}" if comment else code for code, _, comment in lines
    )


def literal(value: Any) -> str:
    """As `show`, with numbers as people write them."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float):
        is_small = 0 < abs(value) <= 1e-3
        return re.sub(r"\.?0*e-0*", "e-", f"{value:.8e}") if is_small else f"{value:.9g}"
    return show(value)


def _remark(text: str | None) -> str:
    """No string that `show` writes holds a NUL, so one can mark the place."""
    return f"\0{text}" if text else ""


@cache
def _environment(folder: Path) -> Environment:
    environment = Environment(
        loader=FileSystemLoader(folder),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = literal
    environment.globals["remark"] = _remark
    return environment
