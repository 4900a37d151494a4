"""What a data set holds, for choosing a model before there is one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Literal

from runtime.data import classes
from runtime.data.options import Options
from runtime.data.readers import blaming, folders, json_lines, require_readable, text_tables
from runtime.data.readers.finder import Finder
from runtime.data.readers.kinds import kind_of, label_column, text_columns
from runtime.data.readers.records import Records
from runtime.data.reading import Reading
from runtime.data.request import Request
from runtime.data.signature import Signature, Slot
from runtime.data.terms import Output
from runtime.errors import UserError
from runtime.executors.base import OUTPUT, TARGET

# Folders are told apart as for any model that gives an image one class.
_CLASSIFIER = Signature(
    inputs=(Slot("image", False, (3, 1, 1)),),
    targets=(Slot(TARGET, True, (), limit=2**31, is_target=True),),
    outputs=(Output(OUTPUT, ()),),
    lengths={},
    batch=1,
    layers=(),
)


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


def survey(
    path: str | PathLike[str],
    label: str | None = None,
    ignore: str | None = None,
    options: Options | None = None,
) -> Survey:
    """`label` and `ignore` are as their options take them. `options` may give an encoding."""
    path, options = Path(path), replace(options or Options(), label=label, ignore=ignore)
    with blaming(path):
        if path.is_dir():
            return _of_images(path, options)
        require_readable(path)
        if path.suffix.lower() in json_lines.SUFFIXES:
            return _of_table(json_lines.records(path, options), options)
        if path.suffix.lower() not in text_tables.SUFFIXES:
            raise UserError("give a .csv, .tsv or .jsonl file, or a folder of images")
        return _of_table(text_tables.read(path, options, [label] if label else []), options)


def _of_images(path: Path, options: Options) -> Survey:
    part = folders.find_part(path, Request(_CLASSIFIER, Reading(), options, "train"))
    files = [one.relative_to(part.folder) for one in folders.walk(part.folder)]
    images = list(filter(folders.is_image, files))
    if not images:
        raise UserError("found no images here")
    labels = [image.parts[0] for image in images if len(image.parts) > 1]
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
    taken = table.heading.unused.union(given, finder.option("--ignore", options.ignore))
    kinds = {i: kind_of(names[i], table.columns[i]) for i in range(len(names)) if i not in taken}
    label = given[0] if given else label_column(names, kinds)
    texts = text_columns({i: kind for i, kind in kinds.items() if i != label})
    # With nothing else to read, a few texts that come again and again are the texts.
    texts = texts or [i for i, kind in kinds.items() if i != label and kind == "categories"]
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
            raise UserError(f"{table.place(sample, label)}: the label is empty")
    are_numbers = kind_of("", cells[label]) == "numbers"
    are_classes = not are_numbers or classes.could_be_labels(cells[label])
    named = classes.names_among(cells[label]) if are_classes else ()
    return replace(found, label=names[label], classes=named, are_numbers=are_numbers)
