"""What a data set holds, for choosing a model before there is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Literal

from runtime.data import classes
from runtime.data.language import Language
from runtime.data.language.encoding import encode_examples, encode_text
from runtime.data.language.examples import Example
from runtime.data.options import Options
from runtime.data.readers import (
    blaming,
    folders,
    language_files,
    language_forms,
    require_readable,
    table_files,
)
from runtime.data.readers.finder import Finder
from runtime.data.readers.kinds import Kind, kind_of, label_column, text_columns
from runtime.data.readers.records import Records
from runtime.data.readers.text_files import open_text
from runtime.data.reading import Reading
from runtime.data.request import Request
from runtime.data.signature import Signature, Slot
from runtime.data.terms import Output
from runtime.errors import SampleError, UserError
from runtime.executors.base import OUTPUT, TARGET

_MEASURED_EXAMPLES, _MEASURED_CHARACTERS, _PASSAGE = 20_000, 1 << 21, 1 << 12


@dataclass(frozen=True)
class Survey:
    """Labels that are whole numbers could be classes or amounts, and are described as both."""

    kind: Literal["table", "images", "sounds"]
    samples: int
    texts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # cells, by column
    label: str | None = None  # the column; None for bare texts or pairs, and for images
    classes: tuple[str, ...] = ()  # the different labels, or the class folders
    are_numbers: bool = False  # whether all labels are
    left_out: tuple[str, ...] = ()  # the other columns
    has_validation_part: bool = False  # a valid or test folder, beside the one that is counted
    folder: Path | None = None  # the one that is counted

    @property
    def labels_seldom_repeat(self) -> bool:
        """Then they are ids or texts, and no classes. A handful of rows cannot show it."""
        return self.samples >= 10 and len(self.classes) > 0.9 * self.samples


@dataclass(frozen=True)
class LanguageSurvey:
    """What a language model would learn from. "windows" are those of a plain text."""

    kind: Literal["windows", "texts", "answers", "conversations"]
    examples: Sequence[Example] = field(repr=False)  # for windows, the whole text alone
    title: str = "a plain text"  # what is read, in words
    columns: tuple[str, ...] = ()  # as the spec's `data` section has them
    label: str | None = None
    left_out: tuple[str, ...] = ()
    path: Path = Path()
    numbers: Sequence[int] = field(default=(), repr=False)  # of each example's row or line
    unit: str = "row"

    @property
    def samples(self) -> int:
        return len(self.examples)

    def lengths(self, language: Language, limit: int) -> list[int]:
        """The context that each of some evenly spaced samples needs: `limit + 1` if it is more.

        For windows it is one number, the whole text's. What `train` would refuse is refused.
        """
        if self.kind == "windows":
            text = str(self.examples[0])
            step = 1 + len(text) // _MEASURED_CHARACTERS
            starts = range(0, len(text), step * _PASSAGE)
            some = "".join(text[start : start + _PASSAGE] for start in starts)
            return [len(encode_text(some, language)) * len(text) // len(some)]
        step = 1 + self.samples // _MEASURED_EXAMPLES
        with blaming(self.path):
            if self.kind == "conversations" or (self.kind == "answers" and language.has_template):
                language.require_template()
            try:
                each = encode_examples(self.examples[::step], language, limit, datetime.now())
                lengths = [limit + 1 if one.is_cut else len(one.tokens) - 1 for one in each]
            except SampleError as error:
                told = error.told(lambda sample: f"{self.unit} {self.numbers[sample * step]}")
                raise UserError(told) from error
            if max(lengths) < 1:
                raise UserError("no sample has a text or an answer to learn")
        return [length for length in lengths if length > 0]


def survey_language(
    path: str | PathLike[str],
    label: str | None = None,
    ignore: str | None = None,
    options: Options | None = None,
) -> LanguageSurvey:
    """As `survey`, for a language model."""
    path, options = Path(path), replace(options or Options(), label=label, ignore=ignore)
    with blaming(path):
        require_readable(path)
        if path.is_dir() or path.suffix.lower() not in language_files.SUFFIXES:
            raise UserError("a language model learns from a .txt or .jsonl file, or a table")
        if language_files.is_plain_text(path, options):
            with open_text(path, options.encoding) as file:
                if not (text := file.read()).strip():
                    raise UserError("the file is empty")
            return LanguageSurvey("windows", [text], path=path)
        table = language_files.records(path, options, _named(options))
        chosen, names = language_forms.choose(table, options), table.names
        columns, label = chosen.named(names)
        return LanguageSurvey(
            chosen.kind,
            language_forms.examples_of(table, chosen),
            chosen.describe(names),
            tuple(columns),
            label,
            tuple(name for i, name in enumerate(names) if i not in chosen.used),
            path,
            table.numbers,
            table.unit,
        )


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
            return survey_folders(path, options, "images")
        require_readable(path)
        if path.suffix.lower() not in table_files.SUFFIXES:
            raise UserError(
                "give a .csv, .tsv, .jsonl, .parquet or .xlsx file, or a folder of images"
            )
        return _of_table(table_files.records(path, options, _named(options)), options)


def _named(options: Options) -> list[str]:
    listings = filter(None, (options.label, options.columns))
    return [name for one in listings for name in (one, *one.split(","))]


def to_classify(options: Options, count: int = 2**31) -> Request:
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


def check_classes(labels: Sequence[str], options: Options, place: Callable[[int], str]) -> None:
    """What `train` would refuse must not size a head."""
    classes.numbering(labels, to_classify(options, len(classes.names_among(labels))), place)


def survey_folders(path: Path, options: Options, kind: Literal["images", "sounds"]) -> Survey:
    part = folders.find_part(path, to_classify(options))
    files = [one.relative_to(part.folder) for one in folders.walk(part.folder)]
    samples = list(filter(folders.is_image if kind == "images" else folders.is_sound, files))
    if not samples:
        raise UserError(f"found no {kind} here")
    labels = [sample.parts[0] for sample in samples if len(sample.parts) > 1]
    if labels:
        check_classes(labels, options, lambda sample: f"folder {labels[sample]!r}")
    return Survey(
        kind,
        len(labels or samples),
        classes=classes.names_among(labels),
        has_validation_part=bool(part.held_out and folders.subfolders(part.held_out)),
        folder=part.folder,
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
        check_classes(cells[label], options, lambda sample: table.place(sample, label))
    return found


def _texts(kinds: Mapping[int, Kind]) -> list[int]:
    """With nothing else to read, a few words that come again and again are the texts."""
    return text_columns(kinds) or [i for i, kind in kinds.items() if kind == "categories"]
