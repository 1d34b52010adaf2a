"""From texts to tokens and masks: one thread reads and renders, while the tokenizer works on every core.

From a source's files to the texts that are tokenized, with an account of what happened on the way.
"""

import gc
import hashlib
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from shoestring.config.settings import DataConfig
from shoestring.data.chat_template import Template
from shoestring.data.items import Item, read_items
from shoestring.data.jsons import BrokenFile
from shoestring.data.readers import DAMAGE
from shoestring.data.records import (
    TOO_DEEP,
    BadRecord,
    Conversation,
    ReadStats,
    SourceLocation,
    TextFile,
    check_characters,
    is_reply,
)
from shoestring.data.replies import Span, Splitter
from shoestring.data.sources import File
from shoestring.data.text import PIECE_CHARS, Encoder, is_guarded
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
    turns_hash: int = 0


def place_name(files: Sequence[File], place: SourceLocation) -> str:
    return files[place[0]].place(place[1])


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
                place, self.encoder.escape_special_tokens(text)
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

        turns_hash = _turns_hash(conversation)
        yield RenderedText(place, *passages[0], turns_hash=turns_hash)
        for earlier, (text, replies) in pairwise(passages):
            repeated = ""
            if self.settings.score == "all":
                repeated = commonprefix([earlier.text, text[: replies[0][0]]])  # noqa: RUF071
            yield RenderedText(
                place, text, replies, continues=True, repeated_chars=len(repeated), turns_hash=turns_hash
            )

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
    except BrokenFile as error:
        raise UserError(f"{file.name}:{error.args[0]}: {error.args[1]}") from None
    except DAMAGE as error:
        raise UserError(f"Cannot read {file.name}: {error}.") from None


def _turns_hash(conversation: Conversation) -> int:
    """Hashes what is said, so that conversations which differ only in their system prompt or tools count as copies."""
    summed = hashlib.blake2b(digest_size=8)
    for message in conversation.messages:
        if message["role"] != "system":
            calls = [call["function"] for call in message.get("tool_calls", ())]
            summed.update(f"{message['role']}\0{message['content'].strip()}\0{calls}\0".encode("utf-8", "replace"))
    return int.from_bytes(summed.digest(), "big")


def _checked(blocks: Iterable[str]) -> Iterator[str]:
    line = 1
    for block in blocks:
        check_characters(block, line)
        line += block.count("\n")
        yield block


IGNORED_BIT = np.uint32(2**31)  # set on a stored token that is context only
# `lead` counts the tokens before a conversation's first scored one. Records that are copies share a `checksum`.
# A conversation may need several records, of which all but the first have `continues` set.
RECORD = np.dtype(
    [
        ("length", "i8"),
        ("prompt_len", "i4"),
        ("file", "i4"),
        ("line", "i8"),
        ("is_chat", "?"),
        ("checksum", "u4"),
        ("continues", "?"),
        ("turns_hash", "u8"),
    ]
)
_BATCH_CHARS = 2**20
_PROMPT_END_CHARS = 12  # This is enough to decide a prompt's last token, and short enough to be the same in most.


class _Encoded(NamedTuple):
    drafts: list[RenderedText]  # A draft is here once for each example that it gave.
    tokens: NDArray[np.uint32]
    lengths: list[int]
    leads: list[int]


def encoded(reading: RecordReader) -> Iterator[tuple[NDArray[np.uint32], NDArray[Any]]]:
    """Arrays of tokens, and of the RECORDs that end in them."""
    open_tokens = checksum = 0
    for drafts, tokens, lengths, leads in _in_parallel(reading):
        records, view, start = [], tokens.data, 0
        for draft, length, lead in zip(drafts, lengths, leads, strict=True):
            checksum = crc32(view[start : start + length], checksum)
            open_tokens, start = open_tokens + length, start + length
            if draft.closes:
                records.append(
                    (
                        open_tokens,
                        lead,
                        *draft.place,
                        draft.replies is not None,
                        checksum,
                        draft.continues,
                        draft.turns_hash,
                    )
                )
                open_tokens = checksum = 0
        yield tokens, np.array(records, RECORD)


def _in_parallel(reading: RecordReader) -> Iterator[_Encoded]:
    waiting: deque[Future[_Encoded]] = deque()
    gc.freeze()  # or short records would set off collection after collection over all that transformers has loaded
    try:
        with ThreadPoolExecutor(2) as pool:
            for batch in _batches(reading):
                waiting.append(pool.submit(_encode, batch, reading))
                if len(waiting) > 2:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)
    finally:
        gc.unfreeze()


def _batches(drafts: Iterable[RenderedText]) -> Iterator[list[RenderedText]]:
    batch, chars = [], 0
    for draft in drafts:
        batch.append(draft)
        chars += len(draft.text) + 100  # each text also costs memory of its own
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    yield batch


def _encode(drafts: list[RenderedText], reading: RecordReader) -> _Encoded:
    encoder, stop_tokens = reading.encoder, reading.stats.stop_token_ids
    documents = iter(encoder.encode([draft.text for draft in drafts if draft.replies is None]))
    chats = iter(encoder.encode([draft.text for draft in drafts if draft.replies is not None], offsets=True))
    seams = _Seams(encoder, reading.template.max_tokens)
    tokens: list[int] = []
    unscored: list[Span] = []
    examples, lengths, leads = [], [], []
    for draft in drafts:
        if draft.replies is None:
            start = len(tokens)
            tokens += encoder.bos if draft.opens else []
            tokens += next(documents).ids[draft.repeated_tokens :]
            tokens += [encoder.eos] if draft.closes else []
            examples.append(draft)
            lengths.append(len(tokens) - start)
            leads.append(0)
            continue

        encoding = next(chats)
        repeated_tokens = _token_at(encoding, draft.repeated_chars) if draft.repeated_chars else 0
        for ids, replies in seams.examples(draft.text, draft.replies, encoding):
            for _, stop in replies:
                if ids[stop - 1] in seams.added and ids[stop - 1] not in stop_tokens:
                    stop_tokens.append(ids[stop - 1])
            scored = replies if reading.settings.score == "replies" else [(repeated_tokens, len(ids))]
            position = len(tokens)
            for start, stop in scored:
                unscored.append((position, len(tokens) + start))
                position = len(tokens) + stop
            tokens += ids
            unscored.append((position, len(tokens)))
            examples.append(draft)
            lengths.append(len(ids))
            leads.append(scored[0][0])
            if replies[-1][1] == len(ids):  # Only then can the same draft give another example.
                draft = draft._replace(continues=True)
                repeated_tokens = replies[-1][1]
    array = np.array(tokens, np.uint32)
    for start, stop in unscored:
        array[start:stop] |= IGNORED_BIT
    return _Encoded(examples, array, lengths, leads)


class _Seams:
    """Keeps each prompt's tokens as they are at inference, where the prompt is tokenized without its reply."""

    def __init__(self, encoder: Encoder, max_tokens: int) -> None:
        self._encoder, self._max_tokens = encoder, max_tokens
        self.added = set(encoder.added.values())
        self._cached_ids = lru_cache(256)(encoder.ids)

    def examples(self, text: str, replies: list[Span], encoding: Any) -> Iterator[tuple[list[int], list[Span]]]:
        """Ids, with the first token of each reply and the one past its last.

        A reply that would change its prompt's last tokens, as a newline after a newline does, is tokenized apart and
        ends an example. The replies after it get another, because their prompts hold the merged tokens.
        """
        ids = encoding.ids
        spans: list[Span] = []
        for start, stop in replies:
            first = _token_at(encoding, start)
            if self._keeps_prompt(text, start, encoding, ids, first):
                end = bisect_left(range(len(ids)), stop, first, key=lambda token: encoding.token_to_chars(token)[0])
                spans.append((first, end))
                continue
            prompt = self._encoder.ids(text[:start])
            reply = self._encoder.continuation_ids(text[start:stop])
            yield prompt + reply, [*spans, (len(prompt), len(prompt) + len(reply))]
            if len(prompt) >= self._max_tokens:  # No later reply would fit in a row.
                return
            spans = []
        if spans:
            yield ids, spans

    def _keeps_prompt(self, text: str, start: int, encoding: Any, ids: list[int], first: int) -> bool:
        shared = text[encoding.token_to_chars(first)[0] : start]
        if shared:  # A space at the end of a prompt belongs to the next word, and the token with that word is scored.
            return shared == " " and ids[first] not in self.added
        if first == 0 or ids[first - 1] in self.added:
            return True
        if self._cached_ids(text[max(start - _PROMPT_END_CHARS, 0) : start])[-1:] == [ids[first - 1]]:
            return True
        return self._encoder.ids(text[:start]) == ids[:first]


def _token_at(encoding: Any, char: int) -> int:
    """The first token that holds this character or a later one."""
    holder = encoding.char_to_token(char)
    if holder is not None:
        return holder
    return bisect_right(range(len(encoding)), char, key=lambda token: encoding.token_to_chars(token)[1])
