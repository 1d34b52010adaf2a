"""Reads JSON and JSONL files one record at a time, each with its line.

A file that is one object may be a record, a holder of records, or a program's settings, which `shape_of` tells apart.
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
    BrokenFile,
    LeftOut,
    Numbered,
    ReadStats,
    WrittenFloat,
    plain_key,
    snake_case,
)
from shoestring.data.schemas import find_schema

_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None, strict=False)
_READ_CHARS = 2**20
_LONGEST_TOKEN_CHARS = 10  # A syntax error this close to the buffer's end may be a word such as "false" cut in two.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_FIRST_OBJECT = re.compile(r"[\s\[]*(?=\{)")
_SECRET_KEY = re.compile(
    "(^|_)((private|secret|api|access|account|signing|ssh)_?key"
    "|secret|pass(word|wd|phrase)|token|auth|authorization|credential)s?$"
)
_KEYS_OF_OTHER_RECORDS = {"chat_messages", "current_node", "paragraphs", "qas"}  # Chat exports and SQuAD have these.
_UNSPACED_SENTENCE_CHARS = 20
_QUESTION_END = ("?", "？", "؟")
_SENTENCE_END = (*_QUESTION_END, "!", "！", ".", "。")

Shape = Literal["record", "list", "values", "entries", "sections", "glossary", "tasks", "credentials", "settings"]


def json_lines(text: TextIO, wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    """Yields the records of a JSONL file. `wanted` is --columns."""
    lines = iter(lambda: text.readline(MAX_RECORD_CHARS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARS:
            yield number, BadRecord(TOO_LARGE)
            while line and not line.endswith("\n"):
                line = text.readline(_READ_CHARS)
            continue
        if number == 1 and line.strip() in ("[", "{"):  # This is indented JSON under the other name.
            yield from json_values(text, wanted, stats, already_read=line)
            return
        # Files that were joined with `cat` keep their byte order marks.
        line = line.lstrip("\ufeff").rstrip().removesuffix(",")
        if not line:
            continue
        try:
            value = _DECODER.decode(line)
            _check_nesting(value, line)
        except (ValueError, RecursionError) as error:
            yield number, BadRecord(_explain(error, getattr(error, "colno", 1)))
            continue
        is_list_of_records = isinstance(value, list) and not is_conversation(value)
        for record in value if is_list_of_records else [value]:
            yield number, record


def json_values(text: TextIO, wanted: tuple[str, ...], stats: ReadStats, already_read: str = "") -> Numbered:
    """Yields the records of an array, of an object that holds them, or of values that follow one another."""
    parser = _StreamParser(text, already_read)
    is_first = True
    while parser.peek():
        match parser.peek():
            case "[":
                yield from _array_records(parser, is_first)
            case "{":
                yield from _object_records(parser, is_first, wanted, stats)
            case _:
                yield parser.line, parser.read_value()
        is_first = False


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
    if find_schema(tuple(first), wanted) or _has_credentials(first):
        return True
    return shape_of(first, wanted) in ("entries", "sections")


def shape_of(whole: dict[str, Any], wanted: tuple[str, ...]) -> Shape:
    """Returns how to read a file that is this one object.

    | Shape | The object |
    | record | Is one record, or is refused as one with its keys listed |
    | list | Holds the records in one list |
    | values | Has a record or a document under each key, which is only its name |
    | entries | Has prompts as its keys and replies as its values |
    | sections | Has such entries under headings |
    | glossary | Has sentences under single words, so it could have either of the shapes "values" and "entries" |
    | tasks | Is a task of Natural Instructions |
    | credentials, settings | Is not training data |
    """
    schema = find_schema(tuple(whole), wanted)
    if schema and schema.is_named:
        return "record"
    list_keys = _keys_of_object_lists(whole)
    if isinstance(whole.get("Definition"), list | str) and "Instances" in list_keys:
        return "tasks"
    # A token beside a list of records, such as that of an API's next page, is never read.
    holds_records = any(_is_record(whole[key][0], wanted) for key in list_keys)
    if _has_credentials(whole) and not holds_records:
        return "credentials"
    if _is_prompts_and_replies(whole):
        return "entries"
    if schema or not _KEYS_OF_OTHER_RECORDS.isdisjoint(whole):
        return "record"
    if _list_key(whole):
        return "list"
    if holds_records:
        return "record"  # The lists may be splits, which must not be mixed.

    values = list(whole.values())
    if values and all(isinstance(value, dict) for value in values):
        if all(_is_prompts_and_replies(value) and not _has_credentials(value) for value in values):
            return "sections"
        is_table = len(values) > 1 and values[0].keys() == values[1].keys() and not _has_credentials(values[0])
        if is_table or any(_is_record(value, wanted) for value in values):
            return "values"
    if values and _names_entries(wanted) and all(map(_is_text_or_texts, values)):
        return "entries"
    if all(isinstance(value, str) for value in values) and _mostly(map(is_sentence, values)):
        if _mostly(map(_has_words, whole)):
            return "entries"
        return "glossary" if _mostly(key.replace("-", "").isalpha() for key in whole) else "values"
    return "settings"


def is_conversation(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = set(map(plain_key, value[0]))
    return "role" in keys or {"from", "value"} <= keys


def is_sentence(value: Any) -> bool:
    """Whether this is something that a person asks or says, rather than a field's name or a setting's value."""
    if not isinstance(value, str):
        return False
    has_four_words = len(value.split(maxsplit=3)) > 3
    is_long_without_spaces = not value.isascii() and len(value) > _UNSPACED_SENTENCE_CHARS
    return value.rstrip().endswith(_SENTENCE_END) or has_four_words or is_long_without_spaces


class _StreamParser:
    """Decodes one value at a time from a buffer that moves through the file, so that a huge array needs little memory.

    `line` and `column` are those of the next character. Each method that reads leaves the position after what it read.
    """

    def __init__(self, text: TextIO, buffer: str, line: int = 1) -> None:
        self.line = line
        self.column = 1
        self.last_value_text = ""
        self._text = text
        self._buffer = buffer
        self._position = 0

    def peek(self) -> str:
        """Skips whitespace and returns the next character, or the empty string at the end of the file."""
        while True:
            found = _NOT_SPACE.search(self._buffer, self._position)
            if found:
                self._move_to(found.start())
                return found[0]
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""

    def read_value(self) -> Any:
        """Decodes the next value, and reads more of the file for as long as the buffer ends inside it."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                value_text = self._buffer[self._position : end]
                _check_nesting(value, value_text)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _LONGEST_TOKEN_CHARS
                if is_near_end or error.msg.startswith("Unterminated"):
                    if len(self._buffer) - self._position > MAX_RECORD_CHARS:
                        raise BrokenFile(self.line, TOO_LARGE) from None
                    if self._read_more():
                        continue
                self._move_to(error.pos)
                raise BrokenFile(self.line, _explain(error, self.column)) from None
            except (ValueError, RecursionError) as error:
                raise BrokenFile(self.line, _explain(error, self.column)) from None

            if end == len(self._buffer) and self._read_more():  # A number may go on past the buffer.
                continue
            self.last_value_text = value_text
            self._move_to(end)
            return value

    def read_items(self) -> Numbered:
        """Yields each item of the array that comes next."""
        self._expect("[")
        while self.peek() != "]":
            yield self.line, self.read_value()
            if self.peek() != "]":
                self._expect(",")
        self._expect("]")

    def read_keys(self) -> Iterator[str]:
        """Yields each key of the object that comes next. The caller must read each key's value in turn."""
        self._expect("{")
        while self.peek() != "}":
            key = self.read_value()
            self._expect(":")
            yield key
            if self.peek() != "}":
                self._expect(",")
        self._expect("}")

    def read_value_or_items(self) -> Numbered:
        """Yields the next value, or each of its items if it is an array."""
        if self.peek() == "[":
            yield from self.read_items()
        else:
            yield self.line, self.read_value()

    def _expect(self, mark: str) -> None:
        found = self.peek()
        if found != mark:
            fault = f"expected {mark!r}" if found else "the file ends early"
            raise BrokenFile(self.line, f"not valid JSON at column {self.column}: {fault}.")
        self._move_to(self._position + 1)

    def _move_to(self, position: int) -> None:
        last_newline = self._buffer.rfind("\n", self._position, position)
        if last_newline >= 0:
            self.line += self._buffer.count("\n", self._position, position)
            self.column = position - last_newline
        else:
            self.column += position - self._position
        self._position = position

    def _read_more(self) -> bool:
        """Drops what has been parsed and doubles the rest, so that decoding a value again stays linear in its size."""
        unparsed_chars = len(self._buffer) - self._position
        allowed_chars = MAX_RECORD_CHARS + 1 - unparsed_chars
        more = self._text.read(max(_READ_CHARS, min(unparsed_chars, allowed_chars)))
        if not more:
            return False
        self._buffer = self._buffer[self._position :] + more
        self._position = 0
        return True


def _array_records(parser: _StreamParser, is_first: bool) -> Numbered:
    line = parser.line
    items = parser.read_items()
    head = list(islice(items, 1))
    if not is_first and is_conversation([item for _, item in head]):
        # These turns are yielded as one record, or they would be joined to those of the array before.
        yield line, [item for _, item in chain(head, items)]
    else:
        yield from chain(head, items)


def _object_records(parser: _StreamParser, is_first: bool, wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    line = parser.line
    try:
        value = parser.read_value()
    except BrokenFile as error:
        if error.reason != TOO_LARGE:
            raise
        stats.describe("a JSON object, entry by entry")
        yield from _huge_object_records(parser, wanted)
        return
    is_whole_file = is_first and not parser.peek()
    if is_whole_file:
        yield from _whole_file_records(value, _StreamParser(StringIO(), parser.last_value_text, line), wanted, stats)
    else:
        yield line, value


def _huge_object_records(parser: _StreamParser, wanted: tuple[str, ...]) -> Numbered:
    """Yields the records of an object that is too large to look at whole.

    It must hold one list, or values that all begin alike. Anything else is a single record, and is over the limit.
    """
    first_line = parser.line
    previous_opener = ""
    for key in parser.read_keys():
        opener = parser.peek()
        if previous_opener == "[" or previous_opener not in ("", opener):
            raise BrokenFile(first_line, TOO_LARGE)
        previous_opener = opener
        for line, value in parser.read_value_or_items():
            if isinstance(value, str) and _names_entries(wanted):
                yield line, {"key": key, "value": value}
            elif isinstance(value, str) and is_sentence(key):
                yield line, {key: value}
            else:
                yield line, value


def _whole_file_records(whole: Any, parser: _StreamParser, wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    """Yields the records of a file that is one object. `parser` reads it again, to give each record its own line."""
    match shape_of(whole, wanted):
        case "record":
            yield parser.line, whole
        case "list":
            yield from _items_under(parser, _list_key(whole))
        case "values":
            stats.describe("the values of a JSON object, without its keys")
            for _ in parser.read_keys():
                yield from parser.read_value_or_items()
        case "entries":
            stats.describe("the keys and values of a JSON object")
            yield from _entry_records(parser, wanted)
        case "sections":
            stats.describe("the keys and values of JSON objects, without the headings above them")
            for _ in parser.read_keys():
                yield from _entry_records(parser, wanted)
        case "glossary":
            reason = "the keys of this object may be prompts, or only the names of its texts."
            yield 0, BadRecord(f"{reason} Say which, with --columns key value or --columns value.")
        case "tasks":
            stats.describe("Natural Instructions")
            for line, instance in _items_under(parser, "Instances"):
                yield line, _task_record(whole["Definition"], instance)
        case "credentials":
            yield 0, LeftOut("skipped, as JSON that holds credentials")
        case "settings":
            yield 0, LeftOut("skipped, as JSON that looks like settings; see --columns key value")


def _items_under(parser: _StreamParser, wanted_key: str | None) -> Numbered:
    for key in parser.read_keys():
        if key == wanted_key:
            yield from parser.read_value_or_items()
        else:
            parser.read_value()


def _entry_records(parser: _StreamParser, wanted: tuple[str, ...]) -> Numbered:
    """Yields a record for each key and its value. A key with a list of replies gives a record for each of them."""
    key_column, value_column = ("key", "value") if _names_entries(wanted) else ("prompt", "reply")
    for key in parser.read_keys():
        for line, value in parser.read_value_or_items():
            yield line, {key_column: key, value_column: value}


def _task_record(definition: Any, instance: Any) -> Any:
    """Returns an instance of Natural Instructions as an Alpaca record."""
    match instance:
        case {"input": asked, "output": [answer, *_] | (str() as answer)}:
            parts = definition if isinstance(definition, list) else [definition]
            return {"instruction": "\n".join(map(str, parts)), "input": asked, "output": answer}
    return BadRecord(f"an instance needs an input and an output, not {instance!r:.60}.")


def _names_entries(wanted: tuple[str, ...]) -> bool:
    """Whether --columns asks for an object's entries, whose two columns are "key" and "value"."""
    return bool(wanted) and set(map(plain_key, wanted)) <= {"key", "value"}


def _is_prompts_and_replies(entries: dict[str, Any]) -> bool:
    values = entries.values()
    if not any(isinstance(value, dict | list) for value in values):
        return _mostly(map(is_sentence, entries))
    # A list of texts under a title is a chapter, so only questions may have lists of replies.
    return all(map(_is_text_or_texts, values)) and _mostly(key.rstrip().endswith(_QUESTION_END) for key in entries)


def _is_text_or_texts(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(isinstance(item, str) for item in items)


def _list_key(whole: dict[str, Any]) -> str | None:
    """Returns the key of the object's one list of records, or of its list of texts if it holds nothing else."""
    keys = _keys_of_object_lists(whole)
    if len(keys) == 1:
        return keys[0]
    if len(whole) == 1:
        [(key, value)] = whole.items()
        if isinstance(value, list) and _mostly(isinstance(item, list) or is_sentence(item) for item in value):
            return key
    return None


def _keys_of_object_lists(whole: dict[str, Any]) -> list[str]:
    return [key for key, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]


def _is_record(value: dict[str, Any], wanted: tuple[str, ...]) -> bool:
    return find_schema(tuple(value), wanted) is not None and not _has_credentials(value)


def _has_credentials(value: dict[str, Any]) -> bool:
    """Whether a key names a secret and its value looks like one, which the answer to "Reset password" does not."""
    for key, item in value.items():
        if not isinstance(item, str) or not item or is_sentence(key):
            continue
        if item.startswith("-----BEGIN") and "PRIVATE KEY" in item:
            return True
        is_one_word = not _has_words(item.removeprefix("Bearer "))
        if is_one_word and _SECRET_KEY.search(snake_case(key)):
            return True
    return False


def _has_words(text: str) -> bool:
    """Whether this is words, rather than a name, a path, an address or a key. Many scripts use no spaces."""
    return " " in text.strip() or not text.isascii()


def _mostly(answers: Iterable[bool]) -> bool:
    listed = list(answers)
    return listed.count(True) > len(listed) / 2


def _check_nesting(value: Any, text: str) -> None:
    """Raises RecursionError, as the decoder itself would a little deeper, for a value that is nested too deep."""
    if len(text) <= 2 * MAX_NESTING or text.count("[") + text.count("{") <= MAX_NESTING:
        return
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        deeper = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            deeper += [item for item in items if isinstance(item, dict | list)]
        containers = deeper
    if containers:
        raise RecursionError


def _explain(error: Exception, column: int) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return "a number has thousands of digits. Put it in quotes."
    fault = error.msg.removesuffix(" at")
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    where = repr(found) if found else "the end"
    return f"not valid JSON at column {column}: {fault[0].lower()}{fault[1:]}, at {where}."
