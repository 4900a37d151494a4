"""What the folders of images or sounds stand for: parts of the set, classes, or only a wrapping."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from runtime.data.classes import encode, refuse_doubtful_order
from runtime.data.request import Request, listed
from runtime.data.signature import Array
from runtime.errors import UserError

# Pillow cannot read HEIC. Listing it turns a phone's photos into an error, not a smaller data set.
IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp gif heic heif jfif jpeg jpg pbm pgm png ppm tif tiff webp".split()  # noqa: SIM905
)
# Likewise for AAC and WMA, which libsndfile cannot read.
SOUND_SUFFIXES = frozenset(
    f".{name}"
    for name in "aac aif aiff au flac m4a mp3 oga ogg opus wav wma".split()  # noqa: SIM905
)
Role = Literal["train", "valid", "test"]
# A name such as Train, training_set, seg_test or val2017.
_PART = r"(?i)(.*[\W_])?({})[\W_]?(set|data|images|imgs|split|\d*)"
_ROLES: dict[Role, re.Pattern[str]] = {
    "train": re.compile(_PART.format("train|training")),
    "valid": re.compile(_PART.format("valid|val|validation|dev")),
    "test": re.compile(_PART.format("test|testing|eval|evaluation")),
}
_TELLING_FILES = 1000
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")  # of macOS's archives, and of Synology's thumbnails


class Part(NamedTuple):
    folder: Path
    held_out: Path | None = None  # beside a training part
    held_out_role: Literal["valid", "test"] | None = None


def find_part(path: Path, request: Request) -> Part:
    """The folder to read for the request's purpose."""
    inner, folders = path, subfolders(path)
    while len(folders) == 1 and _is_wrapping(folders[0], request):
        inner, folders = folders[0], subfolders(folders[0])
    by_role = {
        role: sorted((one for one in folders if name.fullmatch(one.name)), key=_preference)
        for role, name in _ROLES.items()
    }
    if not _are_parts(by_role, folders, request):
        return Part(inner if request.takes_one_class else path)
    role: Literal["valid", "test"] = "valid" if by_role["valid"] else "test"
    held_out = next(iter(by_role[role]), None)
    if request.purpose != "train":
        if not held_out:
            train = by_role["train"][0]
            raise UserError(
                f"has a train folder and no valid or test folder; to read it, give {train}"
            )
        return Part(_unwrapped(held_out, request))
    exact = [one for one in by_role["train"] if one.name == "train"]
    if len(trains := exact or by_role["train"]) != 1:
        names = listed(one.name for one in folders)
        raise UserError(f"has the parts {names}; give the folder of the one to train on")
    return Part(_unwrapped(trains[0], request), held_out, role if held_out else None)


def folder_classes(
    files: Sequence[Path], root: Path, request: Request, kind: Literal["image", "sound"]
) -> tuple[Array, tuple[str, ...]]:
    """Each file's target, by its top folder, and the classes to remember."""
    if not request.takes_one_class:
        masks = "; for a target at each pixel, give a folder that holds images/ and masks/"
        raise UserError(
            f"folders give each {kind} one class, which is not this model's target"
            + masks * (kind == "image")
        )
    if not files:
        raise UserError(f"these {kind}s have no labels; put them in a folder for each class")
    folders = [file.relative_to(root).parts[0] for file in files]
    refuse_doubtful_order(set(folders), request)
    targets, names = encode(folders, request, lambda i: f"folder {folders[i]!r}")
    if len(names) == 1:
        raise UserError(f"all {kind}s are in {names[0]!r}; put them in a folder for each class")
    return targets, names


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in _visible(folder) if entry.is_dir())


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every visible file, through symbolic links but not round a loop of them."""
    real = folder.resolve()
    if real in ancestors:
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from walk(Path(entry), ancestors | {real})
        else:
            yield Path(entry)


def is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def has_images(folder: Path) -> bool:
    return any(map(is_image, walk(folder)))


def is_sound(file: Path) -> bool:
    return file.suffix.lower() in SOUND_SUFFIXES


def has_sounds(folder: Path) -> bool:
    return any(map(is_sound, walk(folder)))


def is_mostly_sounds(folder: Path) -> bool:
    """Beside images, such as a cover or a chart. The first files show it."""
    files = [*islice(walk(folder), _TELLING_FILES)]
    return sum(map(is_sound, files)) > sum(map(is_image, files))


def has_samples(folder: Path) -> bool:
    return any(is_image(file) or is_sound(file) for file in walk(folder))


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS]


def _preference(folder: Path) -> tuple[int, int]:
    usual = ("valid", "val", "validation", "test", folder.name)
    return usual.index(folder.name), len(folder.name)


def _is_wrapping(folder: Path, request: Request) -> bool:
    """For a lone folder, as unpacking an archive leaves one, or else of a single class."""
    is_class = folder.name in request.reading.classes or folder.name.isdecimal()
    return not is_class and not folder.is_symlink() and bool(subfolders(folder))


def _unwrapped(part: Path, request: Request) -> Path:
    folders = subfolders(part)
    is_repeated = len(folders) == 1 and folders[0].name == part.name
    return folders[0] if is_repeated and _is_wrapping(folders[0], request) else part


def _are_parts(by_role: dict[Role, list[Path]], folders: list[Path], request: Request) -> bool:
    """A class may be called train too: the kind that runs on rails."""
    named = {one for group in by_role.values() for one in group}
    classes = request.reading.classes
    if not named or all(one.name in classes for one in named):
        return False
    if request.reading.is_of_first_release and not classes and not request.takes_one_class:
        return any(one.name == "train" and subfolders(one) for one in named)
    if not by_role["train"]:
        return len(named) == len(folders) and all(map(subfolders, folders))
    others = [one for one in folders if one not in named and has_samples(one)]
    has_held_out = bool(by_role["valid"] or by_role["test"])
    inner = subfolders(by_role["train"][0])
    if not others:
        return has_held_out or bool(inner)
    if not inner:
        return has_held_out and not request.takes_one_class
    room = request.target.class_count if request.takes_one_class else len(inner)
    if classes or has_held_out or len(inner) == room != len(named) + len(others):
        return True
    if len(inner) != room == len(named) + len(others):
        return False
    train = by_role["train"][0]
    raise UserError(
        f"{train.name!r} could be the training set, or a class beside "
        f"{listed(one.name for one in others)}; give {train} for the first, or for the second "
        "move its files out of their subfolders"
    )
