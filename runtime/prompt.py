"""The prompt that `sample` is given, as an option or on standard input."""

from __future__ import annotations

import os
import sys
from array import array
from contextlib import suppress
from fcntl import ioctl
from termios import FIONREAD

from runtime.errors import UserError

_HELP = "give --prompt TEXT, or `--prompt -` to read standard input"


def read_prompt(given: str | None, chat: bool) -> str:
    """Standard input is read only on request: one that is inherited may never end."""
    prompt = _standard_input() if given == "-" else given or ""
    if chat and not prompt.strip():
        raise UserError(f"--chat needs a prompt to answer\nhelp: {_HELP}")
    if given is None and _has_input_waiting():
        print(f"note: there is no prompt; {_HELP}", file=sys.stderr)
    return prompt


def _standard_input() -> str:
    """Without the line break that ends it, which `echo` and editors add."""
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    except UnicodeDecodeError as error:
        raise UserError(f"standard input is not UTF-8, at byte {error.start}") from error
    return text.replace("\r\n", "\n").removesuffix("\n")


def _has_input_waiting() -> bool:
    size = array("i", [0])
    with suppress(OSError):  # it is closed, or a device
        ioctl(0, FIONREAD, size)
    return size[0] > 0 and not os.isatty(0)
