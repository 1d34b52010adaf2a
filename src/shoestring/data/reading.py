"""From a source's files to the texts that are tokenized, with an account of what happened on the way."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from os.path import commonprefix
from typing import BinaryIO, NamedTuple

from rich.progress import Progress

from shoestring.config.data import DataConfig
from shoestring.data.chat import Template
from shoestring.data.files import DAMAGE
from shoestring.data.items import Item, read_items
from shoestring.data.jsons import BrokenJson
from shoestring.data.messages import is_reply
from shoestring.data.records import (
    TOO_DEEP,
    BadRecord,
    Conversation,
    ReadStats,
    SourceLocation,
    TextFile,
    check_characters,
)
from shoestring.data.replies import Span, Splitter
from shoestring.data.sources import File
from shoestring.data.tokens import PIECE_CHARS, is_guarded
from shoestring.errors import UserError
from shoestring.terminal import notes

_PROGRESS_CHARS = 2**20


class RenderedText(NamedTuple):
    """One example of a conversation, or one piece of a document."""

    place: SourceLocation
    text: str
    replies: list[Span] | None = None
    repeated_tokens: int = 0
    opens: bool = True
    closes: bool = True
    continues: bool = False  # An earlier draft holds an earlier reply of the same conversation.
    repeated_chars: int = 0  # So many characters at the start are also in that draft.


def place_name(files: Sequence[File], place: SourceLocation) -> str:
    return files[place[0]].name + (f":{place[1]}" if place[1] else "")


class RecordReader:
    """One pass over a source's files."""

    def __init__(self, files: Sequence[File], template: Template, settings: DataConfig) -> None:
        self.files, self.template, self.encoder, self.settings = files, template, template.encoder, settings
        self.stats = ReadStats()
        self._splitter = Splitter(template)

    def __iter__(self) -> Iterator[RenderedText]:
        kept = chars = 0
        with Progress(console=notes, transient=True, disable=not notes.is_terminal) as bar:
            task = bar.add_task("Tokenizing", total=len(self.files))
            for number, file in enumerate(self.files):
                with _opened(file) as (raw, size_bytes):
                    for line, item in read_items(raw, file.name, number, self.settings, self.stats):
                        for draft in self._drafts_or_skip(item, (number, line)):
                            yield draft
                            kept += draft.closes and not draft.continues
                            chars += len(draft.text)
                            if chars > _PROGRESS_CHARS:
                                chars = 0
                                bar.update(task, completed=number + raw.tell() / size_bytes)
                        if kept == self.settings.max_examples:
                            return

    def _drafts_or_skip(self, item: Item | BadRecord, place: SourceLocation) -> Iterator[RenderedText]:
        begun = False
        try:
            if isinstance(item, BadRecord):
                raise item
            guarded = False
            for draft in self._chat(item, place) if isinstance(item, Conversation) else self._document(item, place):
                begun, guarded = True, guarded or is_guarded(draft.text)
                yield draft
            if guarded:
                self.stats.count("with special tokens' strings kept as text; see --special-tokens", place)
        except (BadRecord, RecursionError) as error:
            if begun or not self.settings.skip_bad:  # half a document cannot be taken back
                is_everything = len(self.files) == 1 and (not place[1] or "--columns" in str(error))
                hint = "" if begun or is_everything else " To skip such records, add --skip-bad."
                place = place[0], place[1] or getattr(error, "line", 0)
                reason = TOO_DEEP if isinstance(error, RecursionError) else error
                raise UserError(f"{place_name(self.files, place)}: {reason}{hint}") from None
            self.stats.count("skipped, unreadable", place)
            self.stats.use("skip_bad")

    def _document(self, text: str | TextFile, place: SourceLocation) -> Iterator[RenderedText]:
        if self.settings.special_tokens:
            text = (
                self._noting_specials(text)
                if isinstance(text, str)
                else TextFile(map(self._noting_specials, text.blocks))
            )
        if isinstance(text, str) and len(text) <= PIECE_CHARS and text.strip() and not self.settings.clean_text:
            check_characters(text)
            yield RenderedText(
                place, self.encoder.guard(text)
            )  # most records; the rest of this costs them as much again
            return
        blocks = _checked([text] if isinstance(text, str) else text.blocks)
        if self.settings.clean_text:
            from shoestring.data.cleaning import cleaned

            blocks = cleaned(blocks)
            self.stats.use("clean_text")
        for index, (piece, following) in enumerate(pairwise(chain(self.encoder.pieces(blocks), [None]))):
            assert piece
            if index or following or piece[0].strip():
                yield RenderedText(place, piece[0], None, piece[1], index == 0, following is None)
            else:
                self.stats.count("skipped, empty", place)

    def _chat(self, conversation: Conversation, place: SourceLocation) -> Iterator[RenderedText]:
        if not any(map(is_reply, conversation.messages)):
            self.stats.count("skipped, with no reply", place)
            return
        if conversation.messages[0] == {"role": "user", "content": ""}:  # as under a merged cell
            self.stats.count("skipped, with no prompt", place)
            return
        if self.settings.clean_text:
            from shoestring.data.cleaning import repaired

            given, conversation = conversation, repaired(conversation)
            if conversation != given:
                self.stats.use("clean_text")
        if self.settings.special_tokens:
            self._noting_specials(repr(conversation))

        passages, changes = self._splitter.passages(conversation)
        if len(passages) > 1:
            changes.append("split into several examples, so that each reply follows the prompt it gets at inference")
        last = conversation.messages[-1]
        if not is_reply(last) and self.settings.score == "replies":
            changes.append("with turns after the last reply, which teach nothing")
        if any(message.get("weight") for message in conversation.messages):
            changes.append("with a reply whose weight is neither 0 nor 1, learned as any other")
        for change in changes:
            self.stats.count(change, place)

        yield RenderedText(place, *passages[0])
        for earlier, (text, replies) in pairwise(passages):
            repeated = ""
            if self.settings.score == "all":
                repeated = commonprefix([earlier.text, text[: replies[0][0]]])  # noqa: RUF071
            yield RenderedText(place, text, replies, continues=True, repeated_chars=len(repeated))

    def _noting_specials(self, text: str) -> str:
        if self.encoder.holds_special(text):
            self.stats.use("special_tokens")
        return text


@contextmanager
def _opened(file: File) -> Iterator[tuple[BinaryIO, int]]:
    """Its bytes and their number. Damage that no record survives is named here."""
    try:
        path = file.fetch()
        with path.open("rb") as raw:
            yield raw, path.stat().st_size
    except BrokenJson as error:
        raise UserError(f"{file.name}:{error.args[0]}: {error.args[1]}") from None
    except DAMAGE as error:
        raise UserError(f"Cannot read {file.name}: {error}.") from None


def _checked(blocks: Iterable[str]) -> Iterator[str]:
    line = 1
    for block in blocks:
        check_characters(block, line)
        line += block.count("\n")
        yield block
