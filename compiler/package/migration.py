"""Rewrites the spec inside an older artifact, so that it means what it meant when it was built."""

import re

from compiler.layers.normalization import RmsNorm
from compiler.syntax import ast, parse

_RMS_NORM = re.compile(rf"{RmsNorm.name}(?:[^\S\r\n]*\()?")


def from_format_1(text: str, filename: str) -> str:
    """There, the `eps` of `rms_norm` defaulted to 1e-5. Comments and layout stay as they are."""
    file = parse(text, filename)
    bodies = (item.body for item in file.items if isinstance(item, ast.Block | ast.Model))
    bare_calls = {
        entry.thing.callee.span.start
        for body in bodies
        for entry in body.walk()
        if isinstance(entry, ast.Statement)
        and isinstance(entry.thing, ast.Call)
        and entry.thing.callee.text == RmsNorm.name
        and not entry.thing.arguments
    }
    # The parser's copy has other line endings, but the same mentions in the same order.
    parsed = _RMS_NORM.finditer(file.span.source.text)

    def with_eps(mention: re.Match[str]) -> str:
        if next(parsed).start() not in bare_calls:
            return mention[0]
        return mention[0] + ("eps=1e-5" if mention[0].endswith("(") else "(eps=1e-5)")

    return _RMS_NORM.sub(with_eps, text)
