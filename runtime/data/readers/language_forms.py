"""Which columns of a table a language model reads, and as what."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from shlex import quote
from typing import Any, Literal, NamedTuple

from runtime.data.language.examples import (
    Answered,
    Conversation,
    Example,
    is_conversation,
    list_of,
    messages_of,
    with_system,
)
from runtime.data.options import Options
from runtime.data.readers.finder import Finder
from runtime.data.readers.heading import title
from runtime.data.readers.kinds import kind_of
from runtime.data.readers.records import Records
from runtime.data.request import listed
from runtime.errors import SampleError, UserError, each_sample

_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEM, _TOOLS = ("system", "system_prompt"), ("tools",)
_BESIDE_INSTRUCTION = ("input", "context")
# The prompt and the answer in OpenAI's, Alpaca's and Dolly's formats.
_FORMATS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))
USUAL_NAMES = ("text", *_CONVERSATIONS, *(name for pair in _FORMATS for name in pair))


class Named(NamedTuple):
    """The columns that a spec or a training has chosen."""

    columns: Sequence[str]
    label: str | None


class Form(NamedTuple):
    kind: Literal["texts", "answers", "conversations"]
    columns: Sequence[int]  # of the texts or the conversations, or the one or two of the prompt
    label: int | None = None  # of the answers
    system: int | None = None
    tools: int | None = None

    @property
    def used(self) -> list[int]:
        return [i for i in (self.system, *self.columns, self.label, self.tools) if i is not None]

    def named(self, names: Sequence[str]) -> Named:
        label = None if self.label is None else names[self.label]
        return Named(tuple(names[i] for i in self.columns), label)

    def describe(self, names: Sequence[str]) -> str:
        columns = " and ".join(repr(names[i]) for i in self.columns)
        parts = [f"the {'prompts' if self.kind == 'answers' else self.kind} in {columns}"]
        others = (("answers", self.label), ("system turns", self.system), ("tools", self.tools))
        parts += [f"the {what} in {names[i]!r}" for what, i in others if i is not None]
        return " with ".join(parts)


def choose(
    table: Records, options: Options, earlier: Sequence[Named] = (), ignored: Sequence[str] = ()
) -> Form:
    """By the options, else by the first of `earlier` that the table has, else by its own names."""
    finder = Finder(table.names)
    given, labels = (
        finder.option("--columns", options.columns),
        finder.option("--label", options.label),
    )
    if len(labels) > 1:
        raise UserError(f"--label names {len(labels)} columns; give the one with the answers")
    unused = finder.option("--ignore", options.ignore)
    if clash := {*labels, *unused}.intersection(given):
        raise UserError(
            f"--columns names {table.names[min(clash)]!r}, and so does --label or --ignore"
        )
    unused += [i for name in ignored if options.ignore is None for i in finder.optional(name)]
    columns = _Columns(table, finder, table.heading.unused.union(unused, labels, given))

    earlier = [one for one in earlier if one.columns or one.label]
    for named in earlier:
        own = given or [i for i in columns.called(*named.columns) if i not in labels]
        label = labels or columns.called(named.label or "")
        has_columns = given or len(own) == len(named.columns)
        if has_columns and (label or not named.label) and not (label and columns.hold_turns(own)):
            return columns.form(own, label)
    if given or labels:
        return columns.form(given, labels)
    if earlier:
        names = [*earlier[0].columns, *filter(None, [earlier[0].label])]
        # A file in another format is welcome, and one that merely lacks a column is a mistake.
        if any(map(finder.optional, names)) or not columns.formats():
            try:
                finder.each(names, "which the model reads")
            except UserError as error:
                raise UserError(f"{error}\nhelp: name others with --columns and --label") from None
    return columns.form([], [])


def examples_of(table: Records, form: Form) -> list[Example]:
    """A row that lacks its text, its answer or its turns gives an example with nothing to learn."""

    def texts(column: int | None) -> list[str]:
        return [""] * len(table) if column is None else table.words(column)

    if form.kind == "texts":
        return list(texts(form.columns[0]))
    if form.kind == "answers":
        answers = texts(form.label)
        pairs = zip(table.columns[form.columns[0]], answers, strict=True)
        _each_row(table, form.columns[0], _require_prompt, pairs)
        parts = zip(*map(texts, form.columns), strict=True)
        prompts = ("\n\n".join(filter(str.strip, own)) for own in parts)
        return list(map(Answered, texts(form.system), prompts, answers))

    def lists(column: int | None, read: Callable[[Any], list[Any]]) -> list[list[Any]]:
        if column is None:
            return [[]] * len(table)
        return _each_row(table, column, read, table.columns[column])

    turns = map(with_system, lists(form.columns[0], messages_of), texts(form.system))
    return list(map(Conversation, turns, (own or None for own in lists(form.tools, list_of))))


def _require_prompt(pair: tuple[Any, str]) -> None:
    prompt, answer = pair
    if prompt is None and answer.strip():
        raise UserError("the field is missing")


def _each_row(
    table: Records, column: int, read: Callable[[Any], Any], cells: Iterable[Any]
) -> list[Any]:
    try:
        return list(each_sample(read, cells))
    except SampleError as error:
        raise UserError(error.told(lambda sample: table.place(sample, column))) from error


class _Columns:
    """Those of a table that no option has taken."""

    def __init__(self, table: Records, finder: Finder, taken: frozenset[int]) -> None:
        self._table, self._finder = table, finder
        self._free = [i for i in range(table.heading.width) if i not in taken]

    def called(self, *names: str) -> list[int]:
        return [i for name in names for i in self._finder.optional(name) if i in self._free]

    def hold_turns(self, columns: Sequence[int]) -> bool:
        return any(map(self._holds_turns, columns))

    def formats(self) -> list[tuple[list[int], list[int]]]:
        """The columns and the label of each well-known format whose names the table has."""
        own = [i for i in self.called(*_CONVERSATIONS) if self._holds_turns(i)]
        found: list[tuple[list[int], list[int]]] = [([i], []) for i in own + self.called("text")]
        for prompt, answer in _FORMATS:
            if self.called(prompt) and self.called(answer):
                found.append((self._with_input(self.called(prompt)), self.called(answer)))
        return found

    def form(self, columns: list[int], label: list[int]) -> Form:
        """With whatever of these is lacking found."""
        if not columns:
            columns, label = (self._prompts(label[0]), label) if label else self._evident()
        self._finder.refuse_repeats([*columns, *label])
        if len(columns) > 1 + len(label):
            raise UserError(
                f"{listed(self._names(columns))} are too many: --columns takes one, or the two "
                "parts of a prompt whose answer --label names"
            )
        if label and self.hold_turns([*columns, *label]):
            raise UserError(
                "a prompt and its answer are texts, and a conversation holds its own answers; "
                "give all the turns in one column, with no --label"
            )
        system, tools = (
            next((i for i in self.called(*names) if i not in (*columns, *label)), None)
            for names in (_SYSTEM, _TOOLS)
        )
        if not label:
            is_plain = not self.hold_turns(columns)
            return (
                Form("texts", columns)
                if is_plain
                else Form("conversations", columns, None, system, tools)
            )
        return Form("answers", columns, label[0], system)

    def _evident(self) -> tuple[list[int], list[int]]:
        found = self.formats()
        if not found:
            turns = [i for i in self._candidates() if self._holds_turns(i)]
            filled = [i for i in self._free if self._kind(i) != "other"]
            found = [([i], []) for i in turns or filled or self._free]
        if len(found) == 1:
            return found[0]
        if not found:
            raise UserError("no column is left to read")
        columns = sorted({i for own, label in found for i in (*own, *label)})
        last = next((label[0] for _, label in found if label), columns[-1])
        raise UserError(
            f"the samples could be in {listed(self._names(columns))}\n"
            f"help: for prompts with answers, name the answers, as in --label "
            f"{quote(self._table.names[last])}; "
            "for texts or conversations, name theirs with --columns"
        )

    def _prompts(self, label: int) -> list[int]:
        others = [i for i in self._candidates() if i != label]
        if instruction := [i for i in self.called("instruction") if i != label]:
            return [i for i in self._with_input(instruction) if i != label]
        prose = [i for i in others if self._kind(i) in ("named text", "text", "repeated")]
        found = prose or [i for i in others if self._kind(i) != "other"] or others
        if len(found) == 1:
            return found
        if not found:
            answers = title(self._table.names, label)
            raise UserError(f"no column holds prompts for {answers}; plain texts need no --label")
        raise UserError(
            f"the prompts could be in {listed(self._names(found))}; name their column with "
            "--columns, or two that are to be joined"
        )

    def _with_input(self, prompt: list[int]) -> list[int]:
        has_input = prompt == self.called("instruction")
        return prompt + self.called(*_BESIDE_INSTRUCTION)[:1] * has_input

    def _candidates(self) -> list[int]:
        return [i for i in self._free if i not in self.called(*_SYSTEM, *_TOOLS)]

    def _holds_turns(self, column: int) -> bool:
        """A CSV file has its lists as text."""
        cells = self._table.columns[column]
        if self._table.names[column].casefold() not in _CONVERSATIONS:
            return any(map(is_conversation, cells))
        first = next((cell for cell in cells if cell is not None), "")
        return not isinstance(first, str) or first.lstrip()[:1] == "["

    def _kind(self, column: int) -> str:
        return kind_of(self._table.names[column], self._table.columns[column])

    def _names(self, columns: Sequence[int]) -> list[str]:
        return [self._table.names[i] for i in columns]
