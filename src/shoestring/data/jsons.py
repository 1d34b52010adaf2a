"""JSON and JSONL files, one record at a time, each with its line.

What a JSON file means where all of it is one object: a record, a holder of records, or a program's settings.
"""

import json
import re
from collections.abc import Iterable, Iterator
from io import StringIO
from itertools import chain, islice
from typing import Any, Literal, TextIO

from shoestring.data.records import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    BadRecord,
    Numbered,
    ReadStats,
    WrittenFloat,
)
from shoestring.data.schemas import LeftOut, find_layout, plain_key

Shape = Literal["record", "list", "values", "entries", "tasks", "credentials", "settings"]

_SECRET_KEY = re.compile(
    "(^|_)((private|secret|api|access|account|signing|ssh)_?key"
    "|secret|pass(word|wd|phrase)|token|auth|authorization|credential)s?$"
)
_KEYS_OF_OTHER_RECORDS = {"chat_messages", "current_node", "paragraphs", "qas"}  # Of exports, and of SQuAD.
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")
_UNSPACED_SENTENCE_CHARS = 20
_SENTENCE_END = ("?", "？", "؟", "!", "！", ".", "。")


def shape_of(whole: dict[str, Any], wanted: tuple[str, ...]) -> Shape:
    """How to read the object.

    | Shape | The object |
    | record | Is one record, or is refused as one with its keys listed |
    | list | Holds the records in the list under `list_key` |
    | values | Has a record or a document under each key, which is only its name |
    | entries | Has prompts as its keys and replies as its values |
    | tasks | Is a task of Natural Instructions |
    | credentials, settings | Is not training data |
    """
    layout = find_layout(tuple(whole), wanted)
    values = list(whole.values())
    if layout and layout.is_named:
        return "record"
    if isinstance(whole.get("Definition"), list | str) and "Instances" in _record_lists(whole):
        return "tasks"
    # A token beside a list of records, such as that of an API's next page, is never read.
    if has_credentials(whole) and not any(_is_record(whole[key][0], wanted) for key in _record_lists(whole)):
        return "credentials"
    if not any(isinstance(value, dict | list) for value in values) and _mostly(map(is_sentence, whole)):
        return "entries"
    if layout or not _KEYS_OF_OTHER_RECORDS.isdisjoint(whole):
        return "record"
    if list_key(whole):
        return "list"
    if any(_is_record(whole[key][0], wanted) for key in _record_lists(whole)):
        return "record"  # These may be splits, which must not be mixed.
    if values and all(isinstance(value, dict) for value in values):
        is_table = len(values) > 1 and values[0].keys() == values[1].keys() and not has_credentials(values[0])
        if is_table or any(_is_record(value, wanted) for value in values):
            return "values"
    if values and all(isinstance(value, str) for value in values):
        if names_entries(wanted):
            return "entries"
        if _mostly(map(is_sentence, values)):
            return "entries" if _mostly(map(_has_words, whole)) else "values"
    return "settings"


def names_entries(wanted: tuple[str, ...]) -> bool:
    """Whether --columns asks for an object's entries, whose two columns are "key" and "value"."""
    return bool(wanted) and set(map(plain_key, wanted)) <= {"key", "value"}


def list_key(whole: dict[str, Any]) -> str | None:
    """The key of the object's one list of records, or of texts if it holds nothing else."""
    keys = _record_lists(whole)
    if len(whole) == 1 and not keys:
        [(key, value)] = whole.items()
        if isinstance(value, list) and _mostly(isinstance(item, list) or is_sentence(item) for item in value):
            return key
    return keys[0] if len(keys) == 1 else None


def has_credentials(value: dict[str, Any]) -> bool:
    """Whether a key names a secret and its value looks like one, which the answer to "Reset password" does not."""
    for key, item in value.items():
        if not isinstance(item, str) or not item or is_sentence(key):
            continue
        if item.startswith("-----BEGIN") and "PRIVATE KEY" in item:
            return True
        is_one_word = not _has_words(item.removeprefix("Bearer "))
        if is_one_word and _SECRET_KEY.search(plain_key(_CAMEL_HUMP.sub("_", key))):
            return True
    return False


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = set(map(plain_key, value[0]))
    return "role" in keys or {"from", "value"} <= keys


def is_sentence(value: Any) -> bool:
    """Whether this is something that a person asks or says, rather than a field's name or a setting's value."""
    if not isinstance(value, str):
        return False
    is_long_without_spaces = not value.isascii() and len(value) > _UNSPACED_SENTENCE_CHARS
    return value.rstrip().endswith(_SENTENCE_END) or len(value.split(maxsplit=3)) > 3 or is_long_without_spaces


def task_record(definition: Any, instance: Any) -> Any:
    """An instance of Natural Instructions, as an Alpaca record."""
    match instance:
        case {"input": asked, "output": [answer, *_] | (str() as answer)}:
            parts = definition if isinstance(definition, list) else [definition]
            return {"instruction": "\n".join(map(str, parts)), "input": asked, "output": answer}
    return BadRecord(f"an instance needs an input and an output, not {instance!r:.60}.")


def _record_lists(whole: dict[str, Any]) -> list[str]:
    return [key for key, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]


def _is_record(value: dict[str, Any], wanted: tuple[str, ...]) -> bool:
    return find_layout(tuple(value), wanted) is not None and not has_credentials(value)


def _has_words(value: Any) -> bool:
    """Whether this is words, rather than a name, a path, an address or a key. Many scripts use no spaces."""
    return isinstance(value, str) and (" " in value.strip() or not value.isascii())


def _mostly(answers: Iterable[bool]) -> bool:
    listed = list(answers)
    return 2 * sum(listed) > len(listed)


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None, strict=False)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_FIRST_OBJECT = re.compile(r"[\s\[]*(?=\{)")


class BrokenFile(Exception):
    """A fault after which no later record can be found. Its arguments are the line and the reason."""


def starts_with_records(head: str, wanted: tuple[str, ...]) -> bool:
    """Whether a file whose name promises plain text is JSON that must not be learned with its syntax."""
    opening = _FIRST_OBJECT.match(head)
    if not opening:
        return False
    try:
        first, end = _DECODER.raw_decode(head, opening.end())
    except (ValueError, RecursionError):
        return False
    following = _NOT_SPACE.search(head, end)
    if following and following[0] not in ",[]{":  # A note may begin with an example, or with front matter.
        return False
    return bool(find_layout(tuple(first), wanted) or has_credentials(first) or shape_of(first, wanted) == "entries")


def json_lines(text: TextIO, wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            yield number, BadRecord(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(2**20)
        elif number == 1 and line.strip() in ("[", "{"):  # indented JSON under the other name
            yield from json_values(text, wanted, stats, line)
            return
        elif line := line.lstrip("\ufeff").rstrip().removesuffix(","):  # files joined by `cat` keep their marks
            try:
                value = _DECODER.decode(line)
                _check_nesting(value, line)
            except (ValueError, RecursionError) as error:
                yield number, BadRecord(_reason(error, getattr(error, "colno", 1)))
                continue
            for record in value if isinstance(value, list) and not is_conversation(value) else [value]:
                yield number, record


def json_values(text: TextIO, wanted: tuple[str, ...], stats: ReadStats, already_read: str = "") -> Numbered:
    """The records of an array, of an object that holds them, or of values that follow one another."""
    cursor = _Cursor(text, already_read)
    first = True
    while opener := cursor.peek():
        line = cursor.line
        try:
            value = None if opener == "[" else cursor.value()
        except BrokenFile as error:
            if opener != "{" or error.args[1] != TOO_LARGE:
                raise
            stats.describe("a JSON object, entry by entry")
            for line, key, value in cursor.entries():
                is_reply = isinstance(value, str) and is_sentence(key)
                yield line, {key: value} if is_reply else value
            continue
        if opener == "[":
            items = cursor.items()
            top = list(islice(items, 1))
            if not first and is_conversation([item for _, item in top]):  # not more turns of the one before
                yield line, [item for _, item in chain(top, items)]
            else:
                yield from chain(top, items)
        elif first and opener == "{":
            again = _Cursor(StringIO(), cursor.window[cursor.start : cursor.at], line)
            yield from [(line, value)] if cursor.peek() else _unwrapped(value, again, wanted, stats)
        else:
            yield line, value
        first = False


def _unwrapped(whole: Any, cursor: "_Cursor", wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    """The records of a file that is one object. `cursor` reads it again, to give each record inside its own line."""
    match shape_of(whole, wanted):
        case "record":
            yield cursor.line, whole
        case "list":
            yield from ((line, item) for line, _, item in cursor.entries(list_key(whole)))
        case "values":
            stats.describe("the values of a JSON object, without its keys")
            yield from ((line, value) for line, _, value in cursor.entries())
        case "entries":
            stats.describe("the keys and values of a JSON object")
            names = ("key", "value") if names_entries(wanted) else ("prompt", "reply")
            yield from ((line, dict(zip(names, entry, strict=True))) for line, *entry in cursor.entries(mixed=True))
        case "tasks":
            stats.describe("Natural Instructions")
            for line, _, instance in cursor.entries("Instances"):
                yield line, task_record(whole["Definition"], instance)
        case "credentials":
            yield 0, LeftOut("skipped, as JSON that holds credentials")
        case "settings":
            yield 0, LeftOut("skipped, as JSON that looks like settings; see --columns")


class _Cursor:
    """Decodes one value at a time from a window of the file, so that a huge array needs little memory."""

    def __init__(self, text: TextIO, window: str, line: int = 1) -> None:
        self.text, self.window, self.line, self.column = text, window, line, 1
        self.at = self.start = 0  # the next character, and the first of the last value

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self.window, self.at)):
            self._advance(len(self.window))
            if not self._widen():
                return ""
        self._advance(found.start())
        return found[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.at)
                _check_nesting(value, self.window[self.at : end])
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.window) - 10
                if cut_short and len(self.window) - self.at > MAX_RECORD_CHARS:
                    raise BrokenFile(self.line, TOO_LARGE) from None
                if cut_short and self._widen():
                    continue
                self._advance(error.pos)
                raise BrokenFile(self.line, _reason(error, self.column)) from None
            except (ValueError, RecursionError) as error:
                raise BrokenFile(self.line, _reason(error, self.column)) from None
            if end < len(self.window) or not self._widen():  # a number may go on past the window
                self.start = self.at
                self._advance(end)
                return value

    def items(self) -> Numbered:
        for _ in self._members("]"):
            yield self.line, self.value()

    def entries(self, only: str | None = None, mixed: bool = False) -> Iterator[tuple[int, str, Any]]:
        """Yields the line, key and value of each entry of an object, with a list taken apart into its items.

        `only` names the one key to read. Without it, the object must hold one list or values of one kind, unless they
        may be `mixed`: anything else is a single record, and is read this way only because it is too large.
        """
        first_line = self.line
        kind = ""
        for _ in self._members("}"):
            key = self.value()
            self._expect(":")
            if only is None and not mixed and kind and (kind == "[" or self.peek() != kind):
                raise BrokenFile(first_line, TOO_LARGE)
            kind = self.peek()
            if only not in (None, key):
                self.value()
            elif kind == "[":
                yield from ((line, key, item) for line, item in self.items())
            else:
                yield self.line, key, self.value()

    def _members(self, closer: str) -> Iterator[None]:
        self._advance(self.at + 1)
        while self.peek() != closer:
            yield None
            if self.peek() != closer:
                self._expect(",")
        self._advance(self.at + 1)

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            found = "the file ends early" if not self.peek() else f"expected {mark!r}"
            raise BrokenFile(self.line, f"not valid JSON at column {self.column}: {found}.")
        self._advance(self.at + 1)

    def _advance(self, to: int) -> None:
        newline = self.window.rfind("\n", self.at, to)
        self.line += self.window.count("\n", self.at, to)
        self.column = to - newline if newline >= 0 else self.column + to - self.at
        self.at = to

    def _widen(self) -> bool:
        held = len(self.window) - self.at
        if more := self.text.read(max(2**20, min(held, MAX_RECORD_CHARS + 1 - held))):
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)


def _check_nesting(value: Any, text: str) -> None:
    if len(text) <= 2 * MAX_NESTING or text.count("[") + text.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise RecursionError


def _reason(error: Exception, column: int) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has thousands of digits. Put it in quotes."
    fault, found = error.msg.removesuffix(" at"), error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return (
        f"not valid JSON at column {column}: {fault[0].lower()}{fault[1:]}, at {repr(found) if found else 'the end'}."
    )
