"""The choices that a user makes about a data set, and their command-line flags."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from runtime.data.tables.layout import Layout
from runtime.errors import UserError

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace


@dataclass(frozen=True)
class Stated:
    """A spec's `data` section. An option of the same meaning wins over it."""

    label: str | None = None
    ignore: Sequence[str] = ()
    columns: Sequence[str] = ()  # of texts
    tokenizer: str | None = None  # the kind that the first training learns
    holdout: float | None = None
    classes: Sequence[str] = ()
    resize: int | Sequence[int] | None = None  # an image's shorter side, or its height and width
    resample: str | None = None
    sample_rate: int | None = None  # of sounds: the setting, or else that of `log_mel`
    series: Sequence[str] = ()  # the columns of a table in time order
    time: Sequence[str] = ()
    missing: Sequence[str] = ()
    layout: Layout = field(default_factory=Layout)  # of a described table
    flip: bool = False
    crop: int = 0
    # How the training file is written.
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    day_first: bool | None = None

    @staticmethod
    def from_meta(meta: Mapping[str, Any]) -> Stated:
        section = meta.get("data", {})
        plain = {f.name: section[f.name] for f in fields(Stated) if f.name in section}
        return Stated(**plain, layout=Layout.of(section))


@dataclass(frozen=True)
class Options:
    label: str | None = None
    ignore: str | None = None
    columns: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    day_first: bool | None = None
    id: str | None = None  # columns to copy beside the predictions
    class_order: str | None = None
    valid_fraction: float | None = None
    patience: int | None = None  # as the user gave it, which needs enough samples held out
    keeps_best: bool = False  # validation chooses the weights, so a test set must not serve
    flip: bool | None = None
    crop: int | None = None

    def __post_init__(self) -> None:
        if self.valid_fraction is not None and not 0 <= self.valid_fraction < 1:
            raise UserError(
                f"--valid-fraction must be at least 0 and below 1, not {self.valid_fraction}"
            )

    @staticmethod
    def from_arguments(arguments: Namespace) -> Options:
        """The options among those parsed by a parser that `add_arguments` prepared."""
        given = vars(arguments)
        return Options(**{f.name: given[f.name] for f in fields(Options) if f.name in given})


def add_arguments(parser: ArgumentParser, *, training: bool) -> None:
    """Add a flag for each option. `--data` and `--valid` are the command's own."""
    from argparse import BooleanOptionalAction

    from runtime.arguments import Once

    add = parser.add_argument_group("reading data").add_argument
    add(
        "--label",
        action=Once,
        metavar="COLUMN",
        help="a table's target columns, comma-separated (default: the last), or the target "
        "array of a .npz file (default: y); for declared targets, TARGET=COLUMN,... "
        "(default: their own names)",
    )
    add(
        "--ignore",
        action=Once,
        metavar="COLUMNS",
        help="a table's columns to leave out, comma-separated",
    )
    add(
        "--columns",
        action=Once,
        metavar="COLUMNS",
        help="the column of texts, or two for pairs (default: the spec's, else detected)",
    )
    add("--separator", metavar="CHAR", help="between a table's cells (default: detected)")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',' (default: detected)")
    add(
        "--header",
        action=BooleanOptionalAction,
        help="whether a table's first row names its columns (default: detected)",
    )
    add("--encoding", default="utf-8", help="of a table or text (default: utf-8)")
    add("--sheet", metavar="NAME", help="of a workbook (default: the first)")
    add(
        "--day-first",
        action=BooleanOptionalAction,
        help="whether 01/02/2024 is in February (default: as other dates show)",
    )
    add(
        "--class-order",
        choices=["numeric", "text"],
        help="of classes named by numbers: 2 before 10, or 10 before 2 as in torchvision",
    )
    if training:
        add("--valid-fraction", type=float, metavar="F", help="validate on this share of --data")
        add(
            "--flip",
            action=BooleanOptionalAction,
            help="mirror half of the training images at random",
        )
        add(
            "--crop",
            type=int,
            metavar="PIXELS",
            help="pad training images by this much, and crop them back at random",
        )
