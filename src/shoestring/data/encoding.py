"""From texts to tokens and masks: one thread reads and renders, while the tokenizer works on every core."""

import gc
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from shoestring.data.reading import RecordReader, RenderedText
from shoestring.data.replies import Span
from shoestring.data.tokens import Encoder

IGNORED_BIT = np.uint32(2**31)  # set on a stored token that is context only
# `lead` counts the tokens before a conversation's first scored one. Records that are copies share a `checksum`.
# A conversation may need several records, of which all but the first have `continues` set.
RECORD = np.dtype(
    [
        ("length", "i8"),
        ("lead", "i4"),
        ("file", "i4"),
        ("line", "i8"),
        ("is_chat", "?"),
        ("checksum", "u4"),
        ("continues", "?"),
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
                records.append((open_tokens, lead, *draft.place, draft.replies is not None, checksum, draft.continues))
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
