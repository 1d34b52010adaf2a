"""Takes a source from its files to tokens and loss masks, and counts what happens to its records on the way.

`RecordReader` reads and renders on the calling thread. `encoded` tokenizes its texts in batches on other threads, where
the tokenizer works on every core.
"""

import gc
import hashlib
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from os.path import commonprefix
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress
from tokenizers import Encoding

from shoestring.config.settings import DataConfig
from shoestring.data.chat_template import Template
from shoestring.data.items import Item, read_items
from shoestring.data.readers import DAMAGE
from shoestring.data.records import (
    TOO_DEEP,
    AmbiguousRecord,
    BadRecord,
    BrokenFile,
    Conversation,
    ReadStats,
    SourceLocation,
    TextFile,
    check_characters,
    is_reply,
)
from shoestring.data.replies import Span, Splitter
from shoestring.data.sources import File
from shoestring.data.text import PIECE_CHARS, Encoder, clean_conversation, clean_document, is_escaped
from shoestring.errors import UserError
from shoestring.terminal import notes

IGNORED_BIT = np.uint32(2**31)  # This is set on a stored token that is only context, and has no loss.
# There is a record for each document, and for each example of a conversation.
RECORD = np.dtype(
    [
        ("length", "i8"),
        ("prompt_len", "i4"),  # This counts the tokens before the first loss token, and is 0 for a document.
        ("file", "i4"),
        ("line", "i8"),
        ("is_chat", "?"),
        ("checksum", "u4"),  # This is of the tokens and their mask, so exact copies share it.
        ("continues", "?"),  # This is set on all of a conversation's records but the first.
        ("turns_hash", "u8"),  # This is of a conversation without its system turns, and is 0 for a document.
    ]
)
_PROGRESS_CHARS = 2**20
_BATCH_CHARS = 2**20
_TEXT_OVERHEAD_CHARS = 100  # Each text costs about as much memory as this many characters do.
_THREADS = 2
_PROMPT_END_CHARS = 12  # This is enough to decide a prompt's last token, and short enough to be the same in most.
_SPLIT_BY_TEMPLATE = "split into several examples, so that each reply follows the prompt it gets at inference"
_SPLIT_BY_TOKENIZER = "split after a reply whose first characters would merge into its prompt's last token"
_REPEATED_CONTEXT = "tokens of context in the later examples of split conversations, which cost time and are not scored"


class DocumentPiece(NamedTuple):
    """A document, or a part of a long one. Its first `overlap_tokens` repeat the part before, and are dropped."""

    place: SourceLocation
    text: str
    overlap_tokens: int = 0
    is_first: bool = True
    is_last: bool = True


class RenderedChat(NamedTuple):
    """A conversation as its template writes it, up to some reply. `replies` are spans of characters.

    It `continues` if the one before holds earlier replies of the same conversation. Under --score all,
    `repeated_chars` says how much of the start has been scored there already.
    """

    place: SourceLocation
    text: str
    replies: list[Span]
    turns_hash: int
    continues: bool = False
    repeated_chars: int = 0


RenderedText = DocumentPiece | RenderedChat


class RecordReader:
    """One pass over a source's files, which yields the texts to tokenize and fills in `stats`."""

    def __init__(self, files: Sequence[File], template: Template, settings: DataConfig) -> None:
        self.files = files
        self.template = template
        self.settings = settings
        self.stats = ReadStats()
        self._encoder = template.encoder
        self._splitter = Splitter(template)

    def __iter__(self) -> Iterator[RenderedText]:
        kept_items = 0
        unreported_chars = 0
        with Progress(console=notes, transient=True, disable=not notes.is_terminal) as progress:
            task = progress.add_task("Tokenizing", total=len(self.files))
            for file_number, file in enumerate(self.files):
                with _opened(file) as (raw, size_bytes):
                    for line, item in read_items(raw, file.name, file_number, self.settings, self.stats):
                        is_kept = False
                        for rendered in self._render_or_skip(item, (file_number, line)):
                            yield rendered
                            is_kept = True
                            unreported_chars += len(rendered.text)
                            if unreported_chars > _PROGRESS_CHARS:
                                progress.update(task, completed=file_number + raw.tell() / size_bytes)
                                unreported_chars = 0
                        if is_kept:
                            kept_items += 1
                        if kept_items == self.settings.max_examples:
                            return

    def _render_or_skip(self, item: Item | BadRecord, place: SourceLocation) -> Iterator[RenderedText]:
        has_begun = False
        has_escapes = False
        try:
            if isinstance(item, BadRecord):
                raise item
            texts = self._chat(item, place) if isinstance(item, Conversation) else self._document(item, place)
            for rendered in texts:
                has_begun = True
                if is_escaped(rendered.text):
                    has_escapes = True
                yield rendered
        except RecursionError:
            self._skip_or_stop(BadRecord(TOO_DEEP), place, has_begun)
        except BadRecord as error:
            self._skip_or_stop(error, place, has_begun)
        if has_escapes:
            self.stats.count("with special tokens' strings kept as text; see --special-tokens", place)

    def _skip_or_stop(self, error: BadRecord, place: SourceLocation, has_begun: bool) -> None:
        # The part of a document that has been yielded cannot be taken back.
        can_skip = not has_begun and not isinstance(error, AmbiguousRecord)
        if can_skip and self.settings.skip_bad:
            self.stats.count("skipped, unreadable", place)
            self.stats.use("skip_bad")
            return
        file_number, line = place
        concerns_whole_file = line == 0 or "--columns" in str(error)
        would_skip_everything = concerns_whole_file and len(self.files) == 1
        hint = " To skip such records, add --skip-bad." if can_skip and not would_skip_everything else ""
        raise UserError(f"{self.files[file_number].place(line or error.line)}: {error}{hint}") from None

    def _document(self, document: str | TextFile, place: SourceLocation) -> Iterator[DocumentPiece]:
        if isinstance(document, str) and len(document) <= PIECE_CHARS and not self.settings.clean_text:
            # Most records come this way, and the general way below would take twice as long for them.
            check_characters(document)
            self._note_special_tokens(document)
            pieces = iter([(self._encoder.escape_special_tokens(document), 0)])
        else:
            blocks = self._checked([document] if isinstance(document, str) else document.blocks)
            if self.settings.clean_text:
                blocks = clean_document(blocks)
                self.stats.use("clean_text")
            pieces = self._encoder.pieces(blocks)

        # A piece is held back until the next one comes, since only then is it known not to be the last.
        text, overlap_tokens = next(pieces)
        is_first = True
        for following in pieces:
            yield DocumentPiece(place, text, overlap_tokens, is_first, is_last=False)
            text, overlap_tokens = following
            is_first = False
        if is_first and not text.strip():
            self.stats.count("skipped, empty", place)
        else:
            yield DocumentPiece(place, text, overlap_tokens, is_first, is_last=True)

    def _chat(self, conversation: Conversation, place: SourceLocation) -> Iterator[RenderedChat]:
        if not any(map(is_reply, conversation.messages)):
            self.stats.count("skipped, with no reply", place)
            return
        if conversation.messages[0] == {"role": "user", "content": ""}:  # A spreadsheet's merged cells give this.
            self.stats.count("skipped, with no prompt", place)
            return
        if self.settings.clean_text:
            cleaned = clean_conversation(conversation)
            if cleaned != conversation:
                self.stats.use("clean_text")
            conversation = cleaned
        if self.settings.special_tokens:
            self._note_special_tokens(repr(conversation))

        passages, changes = self._splitter.passages(conversation)
        if len(passages) > 1:
            changes.append(_SPLIT_BY_TEMPLATE)
        if not is_reply(conversation.messages[-1]) and self.settings.score == "replies":
            changes.append("with turns after the last reply, which teach nothing")
        if any(message.get("weight") for message in conversation.messages):
            changes.append("with a reply whose weight is neither 0 nor 1, learned as any other")
        for change in changes:
            self.stats.count(change, place)

        turns_hash = _turns_hash(conversation)
        for index, (text, replies) in enumerate(passages):
            repeated_chars = 0
            if index > 0 and self.settings.score == "all":
                prompt = text[: replies[0][0]]
                repeated_chars = len(commonprefix([passages[index - 1].text, prompt]))  # noqa: RUF071
            yield RenderedChat(place, text, replies, turns_hash, index > 0, repeated_chars)

    def _checked(self, blocks: Iterable[str]) -> Iterator[str]:
        line = 1
        for block in blocks:
            check_characters(block, line)
            self._note_special_tokens(block)
            line += block.count("\n")
            yield block

    def _note_special_tokens(self, text: str) -> None:
        if self.settings.special_tokens and self._encoder.holds_special(text):
            self.stats.use("special_tokens")


class _Segment(NamedTuple):
    """A run of a batch's tokens: one piece of a document, or one example of a conversation."""

    source: RenderedText
    length: int
    prompt_len: int = 0
    follows_cut: bool = False  # The same text has given an example before this one.


class _EncodedBatch(NamedTuple):
    tokens: NDArray[np.uint32]  # This has the shape [sum of the segments' lengths].
    segments: list[_Segment]
    reply_end_ids: list[int]  # These are the added tokens that ended a reply, in the order of their first use.


def encoded(reader: RecordReader) -> Iterator[tuple[NDArray[np.uint32], NDArray[Any]]]:
    """Yields each batch's tokens, with the RECORDs that end in them. A long document spans several batches."""
    stats = reader.stats
    length = 0
    checksum = 0
    last_cut_source = None
    for batch in _encode_in_threads(reader):
        stats.stop_token_ids += [token for token in batch.reply_end_ids if token not in stats.stop_token_ids]
        token_view = batch.tokens.data
        records = []
        start = 0
        for source, segment_length, prompt_len, follows_cut in batch.segments:
            checksum = crc32(token_view[start : start + segment_length], checksum)
            start += segment_length
            length += segment_length
            if isinstance(source, RenderedChat):
                continues = source.continues or follows_cut
                records.append((length, prompt_len, *source.place, True, checksum, continues, source.turns_hash))
                if follows_cut and source is not last_cut_source:
                    stats.count(_SPLIT_BY_TOKENIZER, source.place)
                    last_cut_source = source
                if continues:
                    stats.count(_REPEATED_CONTEXT, source.place, times=prompt_len)
            elif source.is_last:
                records.append((length, 0, *source.place, False, checksum, False, 0))
            else:
                continue
            length = 0
            checksum = 0
        yield batch.tokens, np.array(records, RECORD)


def _encode_in_threads(reader: RecordReader) -> Iterator[_EncodedBatch]:
    in_flight: deque[Future[_EncodedBatch]] = deque()
    scores_all = reader.settings.score == "all"
    # Short records would set off one garbage collection after another, each over all that transformers has loaded.
    gc.freeze()
    try:
        with ThreadPoolExecutor(_THREADS) as pool:
            for texts in _batches(reader):
                encoder = _BatchEncoder(reader.template.encoder, reader.template.max_tokens, scores_all)
                in_flight.append(pool.submit(encoder.encode, texts))
                if len(in_flight) > _THREADS:
                    yield in_flight.popleft().result()
            for future in in_flight:
                yield future.result()
    finally:
        gc.unfreeze()


def _batches(texts: Iterable[RenderedText]) -> Iterator[list[RenderedText]]:
    batch = []
    batch_chars = 0
    for rendered in texts:
        batch.append(rendered)
        batch_chars += len(rendered.text) + _TEXT_OVERHEAD_CHARS
        if batch_chars >= _BATCH_CHARS:
            yield batch
            batch = []
            batch_chars = 0
    yield batch


class _BatchEncoder:
    """Tokenizes one batch, and keeps each prompt's tokens as they are at inference, where no reply follows them."""

    def __init__(self, encoder: Encoder, max_tokens: int, scores_all: bool) -> None:
        self._encoder = encoder
        self._max_tokens = max_tokens
        self._scores_all = scores_all
        self._added_ids = set(encoder.added.values())
        self._cached_ids = lru_cache(256)(encoder.ids)
        self._tokens: list[int] = []
        self._ignored: list[Span] = []
        self._segments: list[_Segment] = []
        self._reply_end_ids: list[int] = []

    def encode(self, texts: list[RenderedText]) -> _EncodedBatch:
        document_texts = [rendered.text for rendered in texts if isinstance(rendered, DocumentPiece)]
        chat_texts = [rendered.text for rendered in texts if isinstance(rendered, RenderedChat)]
        document_encodings = iter(self._encoder.encode(document_texts))
        chat_encodings = iter(self._encoder.encode(chat_texts, offsets=True))
        for rendered in texts:
            if isinstance(rendered, DocumentPiece):
                self._add_piece(rendered, next(document_encodings))
            else:
                self._add_chat(rendered, next(chat_encodings))

        tokens = np.array(self._tokens, np.uint32)
        for start, stop in self._ignored:
            if start < stop:
                tokens[start:stop] |= IGNORED_BIT
        return _EncodedBatch(tokens, self._segments, self._reply_end_ids)

    def _add_piece(self, piece: DocumentPiece, encoding: Encoding) -> None:
        start = len(self._tokens)
        if piece.is_first:
            self._tokens += self._encoder.bos
        self._tokens += encoding.ids[piece.overlap_tokens :]
        if piece.is_last:
            self._tokens.append(self._encoder.eos)
        self._segments.append(_Segment(piece, len(self._tokens) - start))

    def _add_chat(self, chat: RenderedChat, encoding: Encoding) -> None:
        already_scored = _token_at(encoding, chat.repeated_chars) if chat.repeated_chars else 0
        for index, (ids, replies) in enumerate(self._examples(chat, encoding)):
            for _, stop in replies:
                last_id = ids[stop - 1]
                if last_id in self._added_ids and last_id not in self._reply_end_ids:
                    self._reply_end_ids.append(last_id)

            loss_spans = [(already_scored, len(ids))] if self._scores_all else replies
            offset = len(self._tokens)
            ignored_from = 0
            for start, stop in loss_spans:
                self._ignored.append((offset + ignored_from, offset + start))
                ignored_from = stop
            self._ignored.append((offset + ignored_from, offset + len(ids)))
            self._tokens += ids
            self._segments.append(_Segment(chat, len(ids), prompt_len=loss_spans[0][0], follows_cut=index > 0))
            already_scored = len(ids)

    def _examples(self, chat: RenderedChat, encoding: Encoding) -> Iterator[tuple[list[int], list[Span]]]:
        """Yields each example's ids, with the span of tokens that each of its replies takes.

        A reply that would change its prompt's last tokens, as a newline after a newline does, is tokenized apart and
        ends an example. The replies after it get another, because their prompts hold the merged tokens.
        """
        ids = encoding.ids
        spans: list[Span] = []
        for start_char, stop_char in chat.replies:
            first_token = _token_at(encoding, start_char)
            if self._keeps_prompt(chat.text, start_char, encoding, ids, first_token):
                spans.append((first_token, _first_token_from(encoding, stop_char)))
                continue
            prompt = self._encoder.ids(chat.text[:start_char])
            reply = self._encoder.continuation_ids(chat.text[start_char:stop_char])
            yield prompt + reply, [*spans, (len(prompt), len(prompt) + len(reply))]
            if len(prompt) >= self._max_tokens:  # No later reply would fit in a row.
                return
            spans = []
        if spans:
            yield ids, spans

    def _keeps_prompt(self, text: str, start_char: int, encoding: Encoding, ids: list[int], first_token: int) -> bool:
        """Whether the tokens before a reply's first are those that its prompt has alone. Cheap tests come first."""
        token_start_char, _ = _chars_of(encoding, first_token)
        taken_from_prompt = text[token_start_char:start_char]
        if taken_from_prompt:
            # A space at the end of a prompt belongs to the next word, and the token with that word is scored.
            return taken_from_prompt == " " and ids[first_token] not in self._added_ids
        if first_token == 0 or ids[first_token - 1] in self._added_ids:
            return True
        prompt_end = text[max(start_char - _PROMPT_END_CHARS, 0) : start_char]
        if self._cached_ids(prompt_end)[-1:] == [ids[first_token - 1]]:
            return True
        return self._encoder.ids(text[:start_char]) == ids[:first_token]


def _chars_of(encoding: Encoding, token: int) -> Span:
    span = encoding.token_to_chars(token)
    assert span, "Only a post-processor adds tokens that have no characters, and the encoder has none."
    return span


def _token_at(encoding: Encoding, char: int) -> int:
    """Returns the first token that holds this character or a later one."""
    holder = encoding.char_to_token(char)
    if holder is not None:
        return holder
    return bisect_right(range(len(encoding)), char, key=lambda token: _chars_of(encoding, token)[1])


def _first_token_from(encoding: Encoding, char: int) -> int:
    """Returns the first token that starts at this character or after it, or the number of tokens if none does."""
    return bisect_left(range(len(encoding)), char, key=lambda token: _chars_of(encoding, token)[0])


def _turns_hash(conversation: Conversation) -> int:
    """Hashes what is said, so that conversations which differ only in their system prompt or tools count as copies."""
    summed = hashlib.blake2b(digest_size=8)
    for message in conversation.messages:
        if message["role"] != "system":
            calls = [call["function"] for call in message.get("tool_calls", ())]
            summed.update(f"{message['role']}\0{message['content'].strip()}\0{calls}\0".encode("utf-8", "replace"))
    return int.from_bytes(summed.digest(), "big")


@contextmanager
def _opened(file: File) -> Iterator[tuple[BinaryIO, int]]:
    """Gives a file's bytes and their number, and names the file in any error that no later record survives."""
    try:
        path = file.fetch()
        with path.open("rb") as raw:
            yield raw, path.stat().st_size
    except BrokenFile as error:
        raise UserError(f"{file.place(error.line)}: {error.reason}") from None
    except DAMAGE as error:
        raise UserError(f"Cannot read {file.name}: {error}.") from None
