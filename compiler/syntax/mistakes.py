"""Says what is wrong with text that lark could not parse, in the language's own words."""

import re

from lark import UnexpectedInput, UnexpectedToken

from compiler.diagnostics import Diagnostic, Source, Span, did_you_mean

_ITEMS = ("let", "block", "model", "train", "pretrained", "data")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BRACKETS = re.compile(r"""#.*|\be"(?:[^"\\\n]|\\.)*"|"[^"\n]*"|'[^'\n]*'|([][(){}])""")

# What lark expected, as the first set of terminals here that it includes.
_EXPECTATIONS: tuple[tuple[set[str], str], ...] = (
    ({"MODEL"}, "`let`, `block`, `model`, `train`, `pretrained` or `data`"),
    ({"REPEAT"}, "a layer, a block or a group"),
    ({"NUMBER"}, "a value"),
    ({"NAME"}, "a name"),
    ({"RPAR", "COMMA"}, "`,` or `)`"),
    ({"RPAR"}, "`)`"),
    ({"RSQB"}, "`,` or `]`"),
    ({"SEMICOLON"}, "a new line or `;`"),
    ({"LBRACE"}, "`{`"),
    ({"EQUAL"}, "`=`"),
    ({"COLON"}, "`:`"),
    ({"$END"}, "the end of the value"),
    ({"LSQB"}, "a shape such as `[3, 32, 32]`"),
    (set(), "nothing more"),
)

_NO_METHODS = "a value has no methods: write mean(it) for it.mean()"

# Habits from other languages: the text at the mistake, then what precedes it on its line.
_HABITS = (
    (r"/[/*]", r"", "a comment starts with `#`"),
    (r"[\"']", r"", "close the string on the line where it starts"),
    ("[\u2018\u2019\u201c\u201d]", r"", 'use straight quotes: "'),
    (r"\x00", r"", "save the file as UTF-8"),
    (r"<-", r"\w\s*=[^=].*", "a formula names its own values; to compare, write `a < -b`"),
    (r"[<>]|[=!]=", r"=.*[<>]", "comparisons do not chain: write (a < b) * (b < c)"),
    (r"\^", r"", "a power is written `**`"),
    (r"[&|~]", r"", "comparisons give 1 or 0: combine them with `*`, `maximum` and `1 - x`"),
    (r"\w", r"=.*\bnot\s+$", "comparisons give 1 or 0: for `not c`, write 1 - c"),
    (r"and\b", r"=", "comparisons give 1 or 0, so multiply the conditions: (a > 0) * (a < 1)"),
    (r"or\b", r"=", "comparisons give 1 or 0: write maximum(a < 0, a > 1)"),
    (r"if\b", r"=", "write where(condition, a, b)"),
    (r"\(", r"\b(torch|np|F|nn|math|jnp)(\.\w+)+$", "a function has no prefix: write exp(it)"),
    (r"\(", r"\w\.\w+$", _NO_METHODS),
    (r"\.[A-Za-z]", r"[])]$", _NO_METHODS),
    (
        r"[+*/@]|-(?!>)",
        r"^\s*$",
        "to go on for several lines, put the whole formula in parentheses",
    ),
    (r"->|<=|<", r"", "name a statement's sources like this: add <- first, second"),
    (r"\.\.", r"", "`..N` belongs only in an input's shape"),
    (r"\{", r"^\s*shortcut\s*$", "put `shortcut` on the line of the residual's closing `}`"),
    (r"\w", r"^\s*let\s+$", "constants are defined outside models and blocks"),
    (r":", r"^\s*(batch|loss|optimizer|epochs)\s*$", "a setting is written `name = value`"),
    (r"[-+*/@]", r"^\s*\w+\s*:.*$", "a formula is written `name = ...`"),
    (r",", r"\(\s*[0-9]+\s*$", "a list is written in square brackets"),
    (r"[A-Za-z]", r"[0-9] ?$", "a size's unit is B, KiB, MiB, GiB, TiB, kB, MB, GB or TB"),
)


def explain(mistake: UnexpectedInput, source: Source, is_override: bool) -> Diagnostic:
    text = source.text
    token = mistake.token if isinstance(mistake, UnexpectedToken) else None
    at_end = token is not None and token.type == "$END"
    start = len(text.rstrip()) if at_end else mistake.pos_in_stream or 0
    span = Span(source, start, start + (1 if token is None or at_end else len(token)))
    unclosed = _unclosed(text, start)
    if at_end and unclosed:
        return _never_closed(source, unclosed[-1])

    if token is None:
        character = text[start]
        shown = f"`{character}`" if "!" <= character <= "~" else f"U+{ord(character):04X}"
        message = f"unexpected character {shown}"
        accepted: set[str] = set()
    else:
        accepted = mistake.interactive_parser.accepts()  # type: ignore[no-untyped-call]
        wanted = next(words for terminals, words in _EXPECTATIONS if terminals <= accepted)
        found = (
            "the end" if at_end else "the end of the line" if token == "\n" else f"`{token[:40]}`"
        )
        message = f"expected {wanted}, found {found}"

    notes = []
    if unclosed and text[unclosed[-1]] != "{" and "\n" in text[unclosed[-1] : start]:
        opener = Span(source, unclosed[-1], unclosed[-1] + 1)
        if token is not None and ")" not in text[start:].partition("\n")[0].partition("(")[0]:
            return _never_closed(source, opener.start)
        notes.append(f"the `{text[opener.start]}` at {opener} is still open")
    help = _habit(text, span)
    if "MODEL" in accepted:
        help = did_you_mean(str(token), _ITEMS) or help
    if is_override and not help:
        help = "write the value as in a spec, and quote it for the shell: --set 'update=[\"fc.*\"]'"
    return Diagnostic(span, message, help, tuple(notes))


def without_line(text: str, mistake: Span) -> str | None:
    """The text with the mistake's line blanked, unless that would upset the lines around it."""
    start = mistake.start - mistake.column + 1
    line = text[start:].partition("\n")[0]
    stands_alone = not any(text[opener] != "{" for opener in _unclosed(text, start))
    opens_body = re.match(r"\s*\{", text[start + len(line) :])
    if stands_alone and line.strip() and not (opens_body or _unclosed(line) or "}" in line):
        return text[:start] + " " * len(line) + text[start + len(line) :]
    return None


def _never_closed(source: Source, position: int) -> Diagnostic:
    opener = source.text[position]
    span = Span(source, position, position + 1)
    return Diagnostic(span, f"this `{opener}` is never closed", f"add a `{_CLOSERS[opener]}`")


def _unclosed(text: str, stop: int | None = None) -> list[int]:
    """Where the brackets that are open at `stop` are, outermost first."""
    opened: list[int] = []
    for match in _BRACKETS.finditer(text[:stop]):
        if match[1] in _CLOSERS:
            opened.append(match.start())
        elif match[1] and opened:
            opened.pop()
    return opened


def _habit(text: str, span: Span) -> str | None:
    before = text[span.start - min(span.column - 1, 80) : span.start]
    for here, preceding, help in _HABITS:
        if re.match(here, text[span.start :]) and re.search(preceding, before):
            return help
    return None
