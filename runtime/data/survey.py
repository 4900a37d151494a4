"""What a data set holds, for choosing a model before there is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Literal

from runtime.data import classes
from runtime.data.options import Options
from runtime.data.readers import blaming, folders, json_lines, require_readable, text_tables
from runtime.data.readers.finder import Finder
from runtime.data.readers.kinds import Kind, kind_of, label_column, text_columns
from runtime.data.readers.records import Records
from runtime.data.reading import Reading
from runtime.data.request import Request
from runtime.data.signature import Signature, Slot
from runtime.data.terms import Output
from runtime.errors import UserError
from runtime.executors.base import OUTPUT, TARGET


@dataclass(frozen=True)
class Survey:
    """Labels that are whole numbers could be classes or amounts, and are described as both."""

    kind: Literal["table", "images"]
    samples: int
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # cells, by column
    label: str | None = None  # the column; None for bare texts or pairs, and for images
    classes: tuple[str, ...] = ()  # the different labels, or the class folders
    are_numbers: bool = False  # whether all labels are
    left_out: tuple[str, ...] = ()  # the other columns
    has_validation_part: bool = False  # a valid or test folder, beside the one that is counted

    @property
    def labels_seldom_repeat(self) -> bool:
        """Then they are ids or texts, and no classes. A handful of rows cannot show it."""
        return self.samples >= 10 and len(self.classes) > 0.9 * self.samples


def survey(
    path: str | PathLike[str],
    label: str | None = None,
    ignore: str | None = None,
    options: Options | None = None,
) -> Survey:
    """`label` and `ignore` are as their options take them. `options` may give the others."""
    path, options = Path(path), replace(options or Options(), label=label, ignore=ignore)
    with blaming(path):
        if path.is_dir():
            return _of_images(path, options)
        require_readable(path)
        if path.suffix.lower() in json_lines.SUFFIXES:
            return _of_table(json_lines.records(path, options), options)
        if path.suffix.lower() not in text_tables.SUFFIXES:
            raise UserError("give a .csv, .tsv or .jsonl file, or a folder of images")
        listings = filter(None, (label, options.columns))
        known = [name for one in listings for name in (one, *one.split(","))]
        return _of_table(text_tables.read(path, options, known), options)


def _to_classify(options: Options, count: int = 2**31) -> Request:
    """What `train` asks of the data for any model that gives a sample one of so many classes."""
    signature = Signature(
        inputs=(Slot("image", False, (3, 1, 1)),),
        targets=(Slot(TARGET, True, (), limit=count, is_target=True),),
        outputs=(Output(OUTPUT, ()),),
        lengths={},
        batch=1,
        layers=(),
    )
    return Request(signature, Reading(), options, "train")


def _check_classes(labels: Sequence[str], options: Options, place: Callable[[int], str]) -> None:
    """What `train` would refuse must not size a head."""
    classes.numbering(labels, _to_classify(options, len(classes.names_among(labels))), place)


def _of_images(path: Path, options: Options) -> Survey:
    part = folders.find_part(path, _to_classify(options))
    files = [one.relative_to(part.folder) for one in folders.walk(part.folder)]
    images = list(filter(folders.is_image, files))
    if not images:
        raise UserError("found no images here")
    labels = [image.parts[0] for image in images if len(image.parts) > 1]
    if labels:
        _check_classes(labels, options, lambda sample: f"folder {labels[sample]!r}")
    return Survey(
        "images",
        len(labels or images),
        classes=classes.names_among(labels),
        has_validation_part=bool(part.held_out and folders.subfolders(part.held_out)),
    )


def _of_table(table: Records, options: Options) -> Survey:
    names, finder = table.names, Finder(table.names)
    given = finder.option("--label", options.label)
    if len(given) > 1:
        raise UserError(f"--label names {len(given)} columns; give one")
    texts = finder.option("--columns", options.columns)
    ignored = finder.option("--ignore", options.ignore)
    if clash := {*given, *ignored}.intersection(texts):
        raise UserError(f"--columns names {names[min(clash)]!r}, and so does --label or --ignore")
    taken = table.heading.unused.union(given, texts, ignored)
    kinds = {i: kind_of(names[i], table.columns[i]) for i in range(len(names)) if i not in taken}
    label = given[0] if given else label_column(names, kinds) if len(names) > 1 else None
    texts = texts or _texts({i: kind for i, kind in kinds.items() if i != label})
    used = [*texts, *([] if label is None else [label])]
    finder.refuse_repeats(used)
    cells = {i: column.tolist() for i, column in table.read([], used).items()}
    found = Survey(
        "table",
        len(table),
        {names[i]: cells[i] for i in texts},
        left_out=tuple(name for i, name in enumerate(names) if i not in used),
    )
    if label is None:
        return found
    for sample, cell in enumerate(cells[label]):
        if not cell.strip():
            raise UserError(
                f"{table.place(sample, label)}: the label is empty; fill it in, or remove the row"
            )
    are_numbers = kind_of("label", cells[label]) == "numbers"
    are_classes = not are_numbers or classes.could_be_labels(cells[label])
    named = classes.names_among(cells[label]) if are_classes else ()
    found = replace(found, label=names[label], classes=named, are_numbers=are_numbers)
    if not are_numbers and not found.labels_seldom_repeat:
        _check_classes(cells[label], options, lambda sample: table.place(sample, label))
    return found


def _texts(kinds: Mapping[int, Kind]) -> list[int]:
    """With nothing else to read, a few words that come again and again are the texts."""
    return text_columns(kinds) or [i for i, kind in kinds.items() if kind == "categories"]
