"""From labels as people write them to class indices."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np

from runtime.data.request import Request, listed, suggestion
from runtime.data.signature import Array
from runtime.errors import UserError

Mistake = Callable[[str, str], UserError]  # from a label and its problem

_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})[.,]0+", re.ASCII)
_INTEGER = re.compile(r"[+-]?\d{1,18}", re.ASCII)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+", re.ASCII)
_GAP = re.compile(r"nan|#.*", re.IGNORECASE)
# Among class numbers, these are a gap or a slip, unless the model's class count bears them out.
_DOUBTFUL = re.compile(rf"{_GAP.pattern}|n/?a|null|none|\?|-|{_FRACTION.pattern}", re.IGNORECASE)


def tidy(name: str) -> str:
    """A label or column name, without the differences that nobody can see."""
    return unicodedata.normalize("NFC", name).strip().strip("\0")


def are_two(values: Array) -> bool:
    """Whether these are two numbers that are not probabilities, and so name `bce`'s classes."""
    low, high = values.min(), values.max()
    is_outside = low < high and (low < 0 or high > 1)
    return bool(is_outside and ((values == low) | (values == high)).all())


def is_word(cell: str) -> bool:
    """Whether a cell that is no number is a name, and not a gap or a slip among numbers."""
    name = tidy(cell)
    return any(map(str.isalpha, name)) and not _DOUBTFUL.fullmatch(name)


def could_be_labels(cells: Sequence[str]) -> bool:
    """A column of measurements has fractions, and a picture's corner never changes."""
    names = set(map(name_of, set(cells)))
    return (len(names) > 1 or len(cells) == 1) and not any(map(_FRACTION.fullmatch, names))


def names_among(labels: Sequence[str]) -> tuple[str, ...]:
    """The different classes that these labels name."""
    return tuple(sorted(set(map(name_of, set(labels)))))


def encode(
    labels: Sequence[str], request: Request, place: Callable[[int], str]
) -> tuple[Array, tuple[str, ...]]:
    """Each label's target, and the classes to remember. `place` says where a sample is."""
    target = request.target
    index, classes = numbering(labels, request, place)
    targets = np.fromiter(map(index.__getitem__, labels), np.int32, len(labels))
    targets = targets.reshape(-1, *target.sized(request.signature.longest))
    return targets if target.is_integer else targets.astype(np.float32), classes


def numbering(
    labels: Sequence[str], request: Request, place: Callable[[int], str]
) -> tuple[dict[str, int], tuple[str, ...]]:
    """The class index for each different label, and the classes to remember."""
    names: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for label, count in Counter(labels).items():
        names[label] = name_of(label)
        counts[names[label]] += count

    def mistake(name: str, problem: str) -> UserError:
        sample = next(number for number, label in enumerate(labels) if names[label] == name)
        return UserError(f"{place(sample)}: {problem}")

    if "" in counts:
        raise mistake("", "the label is empty")
    classes = request.stored.classes or _find_classes(counts, request, mistake)
    if not request.stored.classes and any(map(_FRACTION.fullmatch, classes)):
        # Beside 0.5 and 1.5, the name 1.0 is left as it is written.
        written = {name: tidy(label) for label, name in names.items()}
        classes = tuple(written[name] for name in classes)
    exact = {name: number for number, name in enumerate(classes)}
    index = {}
    for label, name in names.items():
        number = exact.get(name) if classes else int(name)
        number = index_of(name, classes) if number is None else number
        if number is None:
            raise mistake(
                name,
                f"{name!r} is not a class{suggestion(name, classes)}; "
                f"the {'model' if request.signature.data.classes else 'training data'} has "
                f"{listed(classes)}{_relearning(counts, classes, request)}",
            )
        index[label] = number
    return index, classes


def _relearning(found: Collection[str], classes: Sequence[str], request: Request) -> str:
    """How a model comes to have other classes."""
    if request.purpose != "train":
        return ""
    new = sum(index_of(name, classes) is None for name in found)
    if request.signature.data.classes:
        change = "change the spec's `classes` and its outputs to match, "
    elif len(found) == request.target.class_count:
        change = ""
    else:
        count = len(found) if new == len(found) else len(classes) + new
        change = f"give the spec {count} outputs, " * (count != request.target.class_count)
    return (
        f"\nhelp: for new classes, {change}build with {request.reinit_of_head} to draw a new head, "
        "and train on samples of all the classes"
    )


def index_of(label: str, classes: Sequence[str]) -> int | None:
    """The class of that name, or else the only one that is the same number or word."""
    if label in classes:
        return classes.index(label)
    value = _value(label)
    if value is not None:
        equal = [i for i, name in enumerate(classes) if _value(name) == value]
    else:
        equal = [i for i, name in enumerate(classes) if _word(name) == _word(label)]
    return equal[0] if len(equal) == 1 else None


def _word(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def name_of(label: str) -> str:
    name = tidy(label)
    whole = _WHOLE_NUMBER.fullmatch(name)
    return whole[1] if whole else name


def _value(name: str) -> float | None:
    if _INTEGER.fullmatch(name):
        return int(name)
    return float(name.replace(",", ".")) if _FRACTION.fullmatch(name) else None


def _find_classes(counts: Counter[str], request: Request, mistake: Mistake) -> tuple[str, ...]:
    """The class names in order, or none where the labels are class indices already."""
    room = request.target.class_count
    ignored = request.target.ignored
    numbers = {name: int(name) for name in counts if _INTEGER.fullmatch(name)}
    words = [name for name in counts if name not in numbers]
    # Labels seen before, with no classes stored, were indices; these must be too.
    were_indices = bool(request.stored.columns)
    # As many different labels as classes, such as 1 to 3, or -1 and 1, are names.
    are_names = len(counts) == room and not were_indices and request.purpose == "train"
    are_slips = bool(numbers) and all(map(_DOUBTFUL.fullmatch, words))
    is_borne_out = are_names and not any(map(_GAP.fullmatch, words))
    if words and (were_indices or (are_slips and not is_borne_out)):
        raise mistake(words[0], f"{words[0]!r} is not a class number")
    if not words and not _are_spelled_apart(numbers, request):
        outside = [name for name, n in numbers.items() if not 0 <= n < room and n != ignored]
        if not outside:
            return _in_order(counts, request) if _is_in_text_order(counts, request) else ()
        if not are_names:
            problem = f"label {outside[0]} is out of range; the model takes 0 to {room - 1}"
            raise mistake(outside[0], problem)
    # Short codes, such as letters, may differ by case alone if the class count bears that out.
    if len(counts) != room or max(map(len, counts)) > 2:
        _refuse_respellings(counts, mistake)
    rarest = [name for name, _ in reversed(counts.most_common())]
    if len(counts) > room:
        raise mistake(
            rarest[0],
            f"there are {len(counts)} classes, and the model has room for {room}; "
            f"from the rarest, which is here, they are {listed(rarest)}",
        )
    if len(counts) < room and request.purpose != "train":
        raise _not_all(counts, room)
    return _in_order(counts, request)


def _are_spelled_apart(numbers: dict[str, int], request: Request) -> bool:
    """Codes such as 1 and 01 are two classes."""
    spellings = {name.lstrip("+") for name in numbers}
    return not request.stored.columns and len(spellings) > len(set(numbers.values()))


def _is_in_text_order(names: Collection[str], request: Request) -> bool:
    if request.options.class_order != "text":
        return False
    if len(names) < (room := request.target.class_count):
        raise _not_all(names, room)
    return True


def _not_all(names: Collection[str], room: int) -> UserError:
    return UserError(
        f"the model has no class names yet, and {listed(sorted(names))} are not all {room} "
        "of its classes; train it on named classes, or give class numbers"
    )


def _in_order(names: Collection[str], request: Request) -> tuple[str, ...]:
    values = {name: value for name in sorted(names) if (value := _value(name)) is not None}
    if len(values) < len(names) or request.options.class_order == "text":
        return tuple(sorted(names))
    return tuple(sorted(values, key=values.__getitem__))


def refuse_doubtful_order(folders: Collection[str], request: Request) -> None:
    """Weights from elsewhere may have been trained with folder 10 before folder 2."""
    reading = request.reading
    is_open = reading.is_open(request.target)
    if (
        reading.stage != "unknown"
        or is_open
        or request.stored.classes
        or request.options.class_order
    ):
        return
    if not all(map(_INTEGER.fullmatch, folders)):
        return
    numbers = [int(name) for name in sorted(folders)]
    # Whatever folders are here, the model's other classes may be folders too.
    has_others = len(folders) < request.target.class_count > 10
    is_padded = any(name.startswith("0") and len(name) > 1 for name in folders)
    if numbers != sorted(numbers) or (has_others and not is_padded):
        raise UserError(
            "the model's weights came with no order of classes, and these folders have two: "
            "give --class-order text for torchvision's, which has 10 before 2, "
            "or --class-order numeric"
        )


def _refuse_respellings(counts: Counter[str], mistake: Mistake) -> None:
    commonest: dict[str, str] = {}
    for name, _ in counts.most_common():
        usual = commonest.setdefault(_word(name), name)
        if usual != name:
            raise mistake(name, f"{name!r} and {usual!r} look like one class; spell it one way")
