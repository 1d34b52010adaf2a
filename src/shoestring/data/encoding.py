"""From texts to tokens and masks: one thread reads and renders, while the tokenizer works on every core."""

import gc
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from shoestring.data.chat import Span
from shoestring.data.reading import Draft, Reading

UNSCORED_BIT = np.uint32(2**31)  # set on a stored token that is context only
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


class _Encoded(NamedTuple):
    drafts: list[Draft]
    tokens: NDArray[np.uint32]
    lengths: list[int]
    leads: list[int]


def encoded(reading: Reading) -> Iterator[tuple[NDArray[np.uint32], NDArray[Any]]]:
    """Arrays of tokens, and of the RECORDs that end in them."""
    open_tokens = checksum = 0
    for drafts, tokens, lengths, leads in _in_parallel(reading):
        records, view, start = [], tokens.data, 0
        for draft, length, lead in zip(drafts, lengths, leads, strict=True):
            checksum = crc32(view[start : start + length], checksum)
            open_tokens, start = open_tokens + length, start + length
            if draft.closes:
                records.append((open_tokens, lead, *draft.place, draft.replies is not None, checksum, False))
                open_tokens = checksum = 0
        yield tokens, np.array(records, RECORD)


def _in_parallel(reading: Reading) -> Iterator[_Encoded]:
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


def _batches(drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
    batch, chars = [], 0
    for draft in drafts:
        batch.append(draft)
        chars += len(draft.text) + 100  # each text also costs memory of its own
        if chars >= _BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    yield batch


def _encode(drafts: list[Draft], reading: Reading) -> _Encoded:
    encoder, stop_tokens = reading.encoder, reading.account.stop_token_ids
    documents = iter(encoder.encode([draft.text for draft in drafts if draft.replies is None]))
    chats = iter(encoder.encode([draft.text for draft in drafts if draft.replies is not None], offsets=True))
    added = set(encoder.added.values())
    tokens: list[int] = []
    unscored: list[Span] = []
    lengths, leads = [], []
    for draft in drafts:
        start, lead = len(tokens), 0
        if draft.replies is None:
            tokens += encoder.bos if draft.opens else []
            tokens += next(documents).ids[draft.repeated_tokens :]
            tokens += [encoder.eos] if draft.closes else []
        else:
            encoding = next(chats)
            tokens += encoding.ids
            edges = [start + edge for edge in _token_edges(encoding, draft.replies)]
            if (last := tokens[edges[-1] - 1]) in added and last not in stop_tokens:
                stop_tokens.append(last)
            if reading.settings.score == "replies":
                lead = edges[0] - start
                unscored += zip([start, *edges[1::2]], [*edges[::2], len(tokens)], strict=True)
        lengths.append(len(tokens) - start)
        leads.append(lead)
    array = np.array(tokens, np.uint32)
    for start, stop in unscored:
        array[start:stop] |= UNSCORED_BIT
    return _Encoded(drafts, array, lengths, leads)


def _token_edges(encoding: Any, replies: list[Span]) -> list[int]:
    """For each reply, its first token and the one past its last. A token that holds any of it belongs to it."""
    tokens, chars, edges = range(len(encoding)), encoding.token_to_chars, []
    for start, stop in replies:
        edges.append(bisect_right(tokens, start, key=lambda token: chars(token)[1]))
        edges.append(bisect_left(tokens, stop, key=lambda token: chars(token)[0]))
    return edges
