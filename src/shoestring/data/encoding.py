"""From a source's files to tokens: one thread reads and renders, while the tokenizer works on every core."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from shoestring.config.data import DataSettings
from shoestring.data.chat import Span, Template, is_reply
from shoestring.data.files import DAMAGE, format_of, read_file
from shoestring.data.jsons import BrokenJson, is_conversation
from shoestring.data.layouts import find_layout, no_layout, read_record
from shoestring.data.records import TOO_DEEP, Account, BadRecord, Conversation, Place, TextFile, check_characters
from shoestring.data.sources import File
from shoestring.data.tokens import PIECE_CHARS, is_guarded
from shoestring.data.turns import joined_turns
from shoestring.errors import UserError
from shoestring.terminal import notes

UNSCORED_BIT = np.uint32(2**31)  # set on a stored token that is context only
# `lead` counts the tokens before a conversation's first scored one. Records that are copies share a `checksum`.
RECORD = np.dtype(
    [("length", "i8"), ("lead", "i4"), ("file", "i4"), ("line", "i8"), ("is_chat", "?"), ("checksum", "u4")]
)
_BATCH_CHARS = 2**20


class _Draft(NamedTuple):
    """A conversation, or one piece of a document."""

    place: Place
    text: str
    replies: list[Span] | None = None
    repeated_tokens: int = 0
    opens: bool = True
    closes: bool = True


def place_name(files: Sequence[File], place: Place) -> str:
    return files[place[0]].name + (f":{place[1]}" if place[1] else "")


class Reading:
    """One pass over a source's files. Iterating gives arrays of tokens, and of the RECORDs that end in them."""

    def __init__(self, files: Sequence[File], template: Template, settings: DataSettings) -> None:
        self.files, self.template, self.encoder, self.settings = files, template, template.encoder, settings
        self.account = Account()

    def __iter__(self) -> Iterator[tuple[NDArray[np.uint32], NDArray[Any]]]:
        open_tokens = checksum = 0
        for drafts, (tokens, lengths, leads) in self._encoded_batches():
            records, view, start = [], tokens.data, 0
            for draft, length, lead in zip(drafts, lengths, leads, strict=True):
                checksum = crc32(view[start : start + length], checksum)
                open_tokens, start = open_tokens + length, start + length
                if draft.closes:
                    records.append((open_tokens, lead, *draft.place, draft.replies is not None, checksum))
                    open_tokens = checksum = 0
            yield tokens, np.array(records, RECORD)

    def _encoded_batches(self) -> Iterator[tuple[list[_Draft], Any]]:
        waiting: deque[tuple[list[_Draft], Future[Any]]] = deque()
        with ThreadPoolExecutor(2) as pool:
            batch, chars = [], 0
            for draft in self._drafts():
                batch.append(draft)
                chars += len(draft.text) + 100  # each text also costs memory of its own
                if chars >= _BATCH_CHARS:
                    waiting.append((batch, pool.submit(self._encode, batch)))
                    batch, chars = [], 0
                if len(waiting) > 2:
                    done, future = waiting.popleft()
                    yield done, future.result()
            waiting.append((batch, pool.submit(self._encode, batch)))
            yield from ((done, future.result()) for done, future in waiting)

    def _encode(self, drafts: list[_Draft]) -> tuple[NDArray[np.uint32], list[int], list[int]]:
        documents = iter(self.encoder.encode([draft.text for draft in drafts if draft.replies is None]))
        chats = iter(self.encoder.encode([draft.text for draft in drafts if draft.replies is not None], offsets=True))
        tokens: list[int] = []
        unscored: list[Span] = []
        lengths, leads = [], []
        for draft in drafts:
            start, lead = len(tokens), 0
            if draft.replies is None:
                tokens += self.encoder.bos if draft.opens else []
                tokens += next(documents).ids[draft.repeated_tokens :]
                tokens += [self.encoder.eos] if draft.closes else []
            else:
                encoding = next(chats)
                tokens += encoding.ids
                edges = [start + edge for edge in _token_edges(encoding, draft.replies)]
                if edges and tokens[edges[-1] - 1] not in self.account.stop_token_ids:
                    self._note_stop(tokens[edges[-1] - 1])
                if self.settings.score == "replies":
                    lead = edges[0] - start
                    unscored += zip([start, *edges[1::2]], [*edges[::2], len(tokens)], strict=True)
            lengths.append(len(tokens) - start)
            leads.append(lead)
        array = np.array(tokens, np.uint32)
        for start, stop in unscored:
            array[start:stop] |= UNSCORED_BIT
        return array, lengths, leads

    def _note_stop(self, token: int) -> None:
        if token in self.encoder.added.values():
            self.account.stop_token_ids.append(token)

    def _drafts(self) -> Iterator[_Draft]:
        kept = 0
        with Progress(console=notes, transient=True, disable=not notes.is_terminal) as bar:
            task = bar.add_task("Tokenizing", total=len(self.files))
            for number, file in enumerate(self.files):
                try:
                    path = file.fetch()
                    size_bytes, chars = path.stat().st_size, 0
                    with path.open("rb") as raw:
                        values = read_file(raw, file.name, self.settings, self.account)
                        is_json = format_of(file.name) == "json"
                        for line, value in joined_turns(values, is_json, self.settings.columns, self.account):
                            for draft in self._drafts_or_skip(value, (number, line)):
                                yield draft
                                kept, chars = kept + draft.closes, chars + len(draft.text)
                                if kept == self.settings.max_examples:
                                    return
                                if chars > _BATCH_CHARS:
                                    chars = 0
                                    bar.update(task, completed=number + raw.tell() / size_bytes)
                except BrokenJson as error:
                    raise UserError(f"{file.name}:{error.args[0]}: {error.args[1]}") from None
                except DAMAGE as error:
                    raise UserError(f"Cannot read {file.name}: {error}.") from None
                bar.update(task, completed=number + 1)

    def _drafts_or_skip(self, value: Any, place: Place) -> Iterator[_Draft]:
        begun = False
        try:
            item, guarded = self._item(value), False
            for draft in self._chat(item, place) if isinstance(item, Conversation) else self._document(item, place):
                begun, guarded = True, guarded or is_guarded(draft.text)
                yield draft
            if guarded:
                self.account.count("with special tokens' strings kept as text; see --special-tokens", place)
        except (BadRecord, RecursionError) as error:
            if begun or not self.settings.skip_bad:  # half a document cannot be taken back
                hint = "" if begun or "--columns" in str(error) else " To skip such records, add --skip-bad."
                place = place[0], place[1] or getattr(error, "line", 0)
                reason = TOO_DEEP if isinstance(error, RecursionError) else error
                raise UserError(f"{place_name(self.files, place)}: {reason}{hint}") from None
            self.account.count("skipped, unreadable", place)

    def _item(self, value: Any) -> str | TextFile | Conversation:
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, (str, TextFile)):
            return value
        record = {"messages": value} if is_conversation(value) else value
        if not isinstance(record, dict):
            raise BadRecord(f'a record must be an object such as {{"text": "..."}}, not {value!r:.60}.')
        if not (layout := find_layout(tuple(record), self.settings.columns)):
            raise no_layout(tuple(record), self.settings.columns)
        self.account.describe(layout.description)
        self.account.used_columns |= layout.chosen
        return read_record(record, layout)

    def _document(self, text: str | TextFile, place: Place) -> Iterator[_Draft]:
        if isinstance(text, str) and len(text) <= PIECE_CHARS and text.strip() and not self.settings.clean_text:
            check_characters(text)
            yield _Draft(place, self.encoder.guard(text))  # most records; the rest of this costs them as much again
            return
        blocks = _checked([text] if isinstance(text, str) else text.blocks)
        if self.settings.clean_text:
            from shoestring.data.cleaning import cleaned

            blocks = cleaned(blocks)
        for index, (piece, following) in enumerate(pairwise(chain(self.encoder.pieces(blocks), [None]))):
            assert piece
            if index or following or piece[0].strip():
                yield _Draft(place, piece[0], None, piece[1], index == 0, following is None)
            else:
                self.account.count("skipped, empty", place)

    def _chat(self, conversation: Conversation, place: Place) -> Iterator[_Draft]:
        if not any(map(is_reply, conversation.messages)):
            self.account.count("skipped, with no reply", place)
            return
        if conversation.messages[0] == {"role": "user", "content": ""}:  # as under a merged cell
            self.account.count("skipped, with no prompt", place)
            return
        if self.settings.clean_text:
            from shoestring.data.cleaning import repaired

            conversation = repaired(conversation)
        text, replies, changes = self.template.text_and_replies(conversation)
        for change in changes:
            self.account.count(change, place)
        yield _Draft(place, text, replies)


def _checked(blocks: Iterable[str]) -> Iterator[str]:
    line = 1
    for block in blocks:
        check_characters(block, line)
        line += block.count("\n")
        yield block


def _token_edges(encoding: Any, replies: list[Span]) -> list[int]:
    """For each reply, its first token and the one past its last. A token that holds any of it belongs to it."""
    tokens, chars, edges = range(len(encoding)), encoding.token_to_chars, []
    for start, stop in replies:
        edges.append(bisect_right(tokens, start, key=lambda token: chars(token)[1]))
        edges.append(bisect_left(tokens, stop, key=lambda token: chars(token)[0]))
    return edges
