"""What passes from files to the tokenizer, and the account that is kept of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_RECORD_CHARS = 64 * 2**20
MAX_NESTING = 100
TOO_LARGE = (
    f"the record is over the limit of {MAX_RECORD_CHARS // 2**20} MiB. Split it into JSONL records, or use a text file."
)
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels."

Message = dict[str, Any]
SourceLocation = tuple[int, int]  # the file's number in its source, and the line; line 0 is the whole file
Numbered = Iterator[tuple[int, Any]]  # a file's records, each with its line


class BadRecord(Exception):
    """Why one record cannot be used. Readers yield it in the record's place, so that reading can go on."""

    line = 0  # within a text file, which is one record


@dataclass(frozen=True)
class TextFile:
    blocks: Iterable[str]  # so that its size does not matter


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)


@dataclass
class ReadStats:
    """How a source was read, and what happened to which records, for the summary."""

    read_as: list[str] = field(default_factory=list)
    events: dict[str, tuple[int, SourceLocation]] = field(default_factory=dict)  # how often, and where first
    stop_token_ids: list[int] = field(default_factory=list)
    used_columns: bool = False
    used_flags: list[str] = field(default_factory=list)  # the settings that changed how something was read

    def use(self, flag: str) -> None:
        if flag not in self.used_flags:
            self.used_flags.append(flag)

    def describe(self, how: str) -> None:
        if how not in self.read_as and len(self.read_as) < 12:
            self.read_as.append(how)

    def count(self, event: str, place: SourceLocation) -> None:
        times, first = self.events.get(event, (0, place))
        self.events[event] = times + 1, first


def tally(count: int, event: str, first: str) -> str:
    return f"{count:,} {event} ({'first: ' if count > 1 else ''}{first})"


def check_characters(text: str, first_line: int = 0) -> None:
    """Files are opened so that undecodable bytes become lone surrogates, and are found here with their line."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        before = text[max(0, error.start - 30) : error.start]
        bad = BadRecord(
            f"there is a broken character after {before!r}. Save the file as UTF-8, or name its --encoding."
        )
        bad.line = first_line + text.count("\n", 0, error.start)
        raise bad from None
