"""Decides what a model is to give, from the data and from the head that a published one has."""

from __future__ import annotations

from dataclasses import dataclass, replace

from compiler.families.family import Family
from compiler.families.heads import Head
from compiler.starter.request import Request
from runtime.data.classes import index_of
from runtime.data.readers.kinds import is_for_classes
from runtime.data.request import listed
from runtime.data.survey import Survey
from runtime.errors import UserError

_MOST_NUMBERED_CLASSES = 200  # more different whole numbers are taken for amounts
_FEW, _SMALL = 20, 100  # so many whole numbers below that size are classes, even with gaps


@dataclass(frozen=True)
class Task:
    name: str
    reason: str
    outputs: int | None = None  # of the head
    loss: str | None = None
    keeps_head: bool = False
    reads_pairs: bool = False


def as_pairs(found: Survey) -> Survey:
    """To `embed`, a label in words is the text that belongs with the other."""
    if found.label is None or found.are_numbers or len(found.texts) != 1:
        return found
    return replace(found, texts={**found.texts, found.label: found.classes}, label=None, classes=())


def choose_task(
    request: Request, family: Family, head: Head | None, found: Survey | None, source: str
) -> Task:
    if found is None:
        return _from_source(request.task, family, head, source)
    if (found.kind == "images") != (family.reads == "images"):
        holds = "images" if found.kind == "images" else "a table"
        raise UserError(f"{source} reads {family.reads}, but {request.data} is {holds}")
    if found.kind == "table":
        require_texts(found, request)
    name, reason = _named(request, found, _MOST_NUMBERED_CLASSES)
    if name == "embed":
        return _embedding(family, reason, found, request)
    task = supervised_task(request, found)
    if name == "classify" and head and head.loss == task.loss and _are_its_classes(found, head):
        return replace(task, keeps_head=True)
    return task


def supervised_task(
    request: Request, found: Survey, most_numbered: int = _MOST_NUMBERED_CLASSES
) -> Task:
    """To classify or to regress. More than `most_numbered` whole numbers are taken for amounts."""
    name, reason = _named(request, found, most_numbered)
    if name == "regress" and found.kind == "images":
        raise UserError("folders of images give classes, not numbers\nhelp: give --task classify")
    has_labels = found.label is not None or (found.kind == "images" and bool(found.classes))
    if not has_labels:
        help = "a folder for each class" if found.kind == "images" else "--label COLUMN"
        raise UserError(
            f"{request.data} has no labels to {request.task or 'learn'} by\nhelp: give {help}"
        )
    reads_pairs = len(found.texts) == 2
    if name == "regress":
        if not found.are_numbers:
            raise UserError(f"cannot regress on {_labels(found)}: not all are numbers")
        return Task(name, reason, 1, "mse", reads_pairs=reads_pairs)
    if len(found.classes) < 2:
        cause = "there is only one class" if found.classes else "they are amounts"
        help = "" if found.classes else "\nhelp: give --task regress"
        raise UserError(f"cannot classify by {_labels(found)}: {cause}{help}")
    if found.kind == "table" and found.labels_seldom_repeat:
        other = "--task regress" if found.are_numbers else "both texts of a pair with --columns"
        raise UserError(
            f"cannot classify by {_labels(found)}: {len(found.classes):,} of the {found.samples:,} "
            f"are different\nhelp: give the column of classes with --label, or {other}"
        )
    return Task(name, reason, len(found.classes), "cross_entropy", reads_pairs=reads_pairs)


def describe_texts(found: Survey) -> str:
    texts = " and ".join(map(repr, found.texts))
    label = "" if found.label is None else f", labelled by {found.label!r}"
    others = f"; left out: {listed(found.left_out)}" if found.left_out else ""
    kind = "pairs" if len(found.texts) == 2 else "texts"
    return f"{found.samples:,} {kind} in {texts}{label}{others}"


def _from_source(asked: str | None, family: Family, head: Head | None, source: str) -> Task:
    if asked == "embed" or (asked is None and head is None):
        return _embedding(family, "as asked" if asked else "the source has no head for classes")
    if head is None:
        raise UserError(f"{source} has no head to {asked} with\nhelp: give --data for a new one")
    own = "regress" if head.loss == "mse" else "classify"
    # One score is either an amount or the logit of a yes.
    if asked not in (None, own) and head.outputs > 1:
        raise UserError(f"the head of {source} is there to {own}\nhelp: give --data for a new one")
    loss = head.loss if asked in (None, own) else "mse" if asked == "regress" else "bce"
    reason = "as asked" if asked else "as the source's own head does"
    return Task(asked or own, reason, head.outputs, loss, True, head.reads_pairs)


def _embedding(
    family: Family, reason: str, found: Survey | None = None, request: Request | None = None
) -> Task:
    if found and request and found.label is not None:
        raise UserError(
            f"{request.data} has the labels {found.label!r}, and `embed` learns from pairs of texts"
            f"\nhelp: leave that column out with --ignore, or leave out --task to learn it"
        )
    return Task(
        "embed", reason, loss="contrastive(vector, other)" if family.reads == "text" else None
    )


def _named(request: Request, found: Survey, most_numbered: int) -> tuple[str, str]:
    """The task's name, and its reason."""
    if request.task:
        return request.task, "as asked"
    if found.kind == "images":
        return (
            ("classify", "the images lie in folders") if found.classes else ("embed", "no classes")
        )
    if found.label is None:
        return "embed", "the texts have no labels"
    if not found.are_numbers:
        return "classify", f"{_labels(found)} are names"
    count = len(found.classes)
    do_repeat = count <= min(most_numbered, found.samples / 2)
    if count and (is_for_classes(found.label) or (do_repeat and _are_codes(found.classes))):
        hint = "if they are amounts, give --task regress"
        return "classify", f"{_labels(found)} are {count:,} whole numbers; {hint}"
    could_classify = count and not found.labels_seldom_repeat
    hint = f"; if they are {count:,} classes, give --task classify" if could_classify else ""
    return "regress", f"{_labels(found)} look like amounts{hint}"


def _are_codes(numbers: tuple[str, ...]) -> bool:
    """Any two, a run such as 1 to 50, or a few small ones."""
    if len(numbers) <= 2:
        return True
    whole = sorted(int(number) for number in numbers if number.lstrip("+-").isdecimal())
    if len(whole) < len(numbers):
        return False
    are_few_and_small = len(whole) <= _FEW and max(map(abs, whole)) < _SMALL
    return are_few_and_small or len(whole) == whole[-1] - whole[0] + 1


def require_texts(found: Survey, request: Request) -> None:
    if not found.texts:
        others = f"; it has {listed(found.left_out)}" if found.left_out else ""
        raise UserError(
            f"{request.data} has no column of texts{others}\nhelp: name it with --columns"
        )
    if len(found.texts) > 2:
        raise UserError(
            f"{request.data} has texts in {listed(list(found.texts))}, and a model reads one or two"
            "\nhelp: name them with --columns, or leave the others out with --ignore"
        )


def _are_its_classes(found: Survey, head: Head) -> bool:
    numbers = {index_of(name, head.classes) for name in found.classes}
    return len(found.classes) == head.outputs and numbers == set(range(head.outputs))


def _labels(found: Survey) -> str:
    return "the folders' names" if found.label is None else f"the labels in {found.label!r}"
