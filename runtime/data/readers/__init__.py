"""One reader for each kind of data, chosen by what a path holds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from errno import ENOSPC
from pathlib import Path
from tempfile import gettempdir

from runtime.data.options import Options
from runtime.data.readers import (
    folders,
    idx,
    images,
    json_lines,
    language_files,
    numpy_files,
    sounds,
    table_files,
    text,
    text_rows,
    text_tables,
)
from runtime.data.readers.text_files import is_unicode
from runtime.data.request import Request, Samples
from runtime.errors import UserError

Reader = Callable[[Path, Request], Samples]

_BY_SUFFIX: dict[str, Reader] = {
    ".npz": numpy_files.read_archive,
    ".npy": numpy_files.read_array,
    **dict.fromkeys(table_files.SUFFIXES, table_files.read),
    **dict.fromkeys(folders.IMAGE_SUFFIXES, images.read),
    **dict.fromkeys(folders.SOUND_SUFFIXES, sounds.read),
}
_TEXT_SUFFIXES = (".txt", *text_tables.SUFFIXES, *json_lines.SUFFIXES)


def read(path: Path, request: Request) -> Samples:
    with blaming(path):
        reader = _reader(path, request)
        samples = reader(path, _with_encoding(path, request))
    summary = f"{path} ({samples.part})" if samples.part else str(path)
    return samples._replace(dataset=replace(samples.dataset, path=path, summary=summary))


def _with_encoding(path: Path, request: Request) -> Request:
    """The reading keeps an encoding that is given, and lends it to a file that is not UTF-8."""
    options, reading = request.options, request.reading
    if path.suffix.lower() not in _TEXT_SUFFIXES or not path.is_file():
        return request
    if options.encoding != Options.encoding:
        return replace(request, reading=replace(reading, encoding=options.encoding))
    if reading.encoding and not is_unicode(path):
        return replace(request, options=replace(options, encoding=reading.encoding))
    return request


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """A reader's errors get the path put before them."""
    try:
        yield
    except OSError as error:
        if error.errno == ENOSPC:
            raise UserError(
                f"{path}: there is no space in {gettempdir()} for a temporary copy; "
                "free some, or set TMPDIR to another folder"
            ) from error
        raise UserError(f"{error.filename or path}: {error.strerror or error}") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def require_readable(file: Path) -> None:
    if file.stat().st_size == 0 and file.is_file():
        raise UserError("the file is empty")
    if file.suffix.lower() == ".numbers":
        raise UserError("a Numbers workbook cannot be read; export it as .xlsx or CSV")


def _read_text_as_table(path: Path, request: Request) -> Samples:
    try:
        return table_files.read(path, request)
    except UserError as error:
        raise UserError(
            f"{error}\nhelp: it was read as a table, since a text needs an input i32[T]"
        ) from error


def _reader(path: Path, request: Request) -> Reader:
    if path.is_dir():
        if idx.is_in(path):
            return idx.read
        if numpy_files.is_in(path, request):
            return numpy_files.read_folder
        return sounds.read if sounds.is_in(path, request) else images.read
    require_readable(path)
    suffix = path.suffix.lower()
    if request.signature.language and suffix in language_files.SUFFIXES:
        return language_files.read
    if request.signature.tokenizer and suffix in table_files.SUFFIXES:
        return text_rows.read if suffix in text_tables.SUFFIXES else table_files.read_records
    if suffix == ".txt" and not (request.signature.data.layout or request.signature.data.series):
        is_text = request.signature.inputs[0].is_integer and not request.reading.columns
        return text.read if is_text else _read_text_as_table
    if suffix not in _BY_SUFFIX:
        raise UserError(
            "not a kind of data that can be read; give a .csv, .tsv, .data, .txt, .jsonl, "
            ".parquet, .xlsx, .npz or .npy file, or a folder of images, sounds, IDX files or "
            ".npy files"
        )
    return _BY_SUFFIX[suffix]
