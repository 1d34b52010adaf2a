"""Cutting records to the length of a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import TokenCache
from shoestring.data.packing import Indices, pack_tightly
from shoestring.data.splits import Split

# `length` counts the BOS that a later piece of a document is given; `context` counts tokens that only give context.
EXAMPLE = np.dtype(
    [("store", "u2"), ("record", "u4"), ("start", "i8"), ("length", "i4"), ("context", "i4"), ("bos", "?")]
)
Examples = NDArray[Any]
Mask = NDArray[np.bool_]
TEXT_TOKENS, _LONGEST_DEFAULT_TOKENS = 1024, 8192


@dataclass(frozen=True)
class SourceSplit:
    """A source, or one of a dataset's own splits."""

    name: str
    role: Split
    notes: list[str]
    store: TokenCache
    examples: Examples
    chosen: dict[str, Mask]  # for each split, which examples are in it
    released: list[int] = field(default_factory=list)  # examples that could not stay held out, for their copies


def longest_row(seq_len: int | None, context_tokens: int | None) -> int:
    """The most tokens that a row can have, known before the data is read."""
    return seq_len or min(context_tokens or _LONGEST_DEFAULT_TOKENS, _LONGEST_DEFAULT_TOKENS)


def default_seq_len(
    stores: Sequence[TokenCache], context_tokens: int | None, batch_tokens: int | None, pack: bool
) -> int:
    """Enough for the longest conversation, and for text up to 1,024 tokens."""

    def longest(is_chat: bool) -> int:
        return max(int(s.records["length"].max(initial=2, where=s.records["is_chat"] == is_chat)) for s in stores)

    total = sum(len(store.tokens) for store in stores) if pack else 0
    roomy = min(TEXT_TOKENS, batch_tokens or TEXT_TOKENS)
    needed = max(longest(True), min(max(longest(False), total // 64), roomy))
    most = min(longest_row(None, context_tokens), max(batch_tokens or 2**62, needed))
    plain = min(1 << (needed - 1).bit_length() if needed <= TEXT_TOKENS else -(-needed // 256) * 256, most)
    if not total or max(longest(False), needed) >= min(roomy, most):
        return plain
    # Small data of like lengths can waste much of a row: examples of 300 tokens fill 60% of 512, but 99% of 608.
    lengths = np.concatenate([store.records["length"] for store in stores])
    choices = [plain, *range(-(-needed // 32) * 32, min(roomy, most, total // 20) + 1, 32)]
    return min(choices, key=lambda size: max(len(pack_tightly(lengths, size)[1]) * size / total, 1.02))


def cut(store: TokenCache, number: int, seq_len: int, stride: int | None = None) -> Examples:
    """Documents in as many pieces as they need, and the start of each conversation that has something to score."""
    records, bos = store.records, len(store.bos)
    lengths = records["length"]
    step = min(stride or seq_len, seq_len - bos)
    later = np.where(records["is_chat"], 0, -(-np.maximum(lengths - seq_len, 0) // step))
    counts = np.where((records["lead"] < seq_len) & (lengths > 1), later + 1, 0)
    examples = np.zeros(counts.sum(), EXAMPLE)
    examples["store"] = number
    examples["record"] = np.repeat(np.arange(len(records), dtype=np.uint32), counts)
    examples["start"] = np.repeat(np.cumsum(lengths) - lengths, counts)
    examples["length"] = np.repeat(np.minimum(lengths, seq_len), counts)

    at = np.flatnonzero(np.diff(examples["record"]) == 0) + 1  # every piece but a document's first
    record = examples["record"][at]
    offset = bos + step * (at - (np.cumsum(counts) - counts)[record])
    examples["start"][at] += offset
    examples["length"][at] = np.minimum(lengths[record] - offset + bos, seq_len)
    examples["context"][at] = seq_len - step
    examples["bos"][at] = bos
    if seq_len > 2:  # an EOS alone could not be learned, so it takes a token from the piece before
        alone = np.flatnonzero(examples["length"] == 1)
        examples["start"][alone] -= 1
        examples["length"][alone] += 1
        examples["length"][alone - 1] -= 1
    return examples if seq_len > 2 else examples[examples["length"] > 1]


def item_numbers(records: NDArray[Any]) -> Indices:
    """For each record, the number of its item. An item is a document, or a conversation with all of its records."""
    return np.cumsum(~records["continues"]) - 1


def item_checksums(records: NDArray[Any]) -> NDArray[np.uint32]:
    """For each record, the checksum of its whole item."""
    if not records["continues"].any():
        return records["checksum"]
    sums = np.add.reduceat(records["checksum"], np.flatnonzero(~records["continues"]), dtype=np.uint32)
    return sums[item_numbers(records)]


def opens_item(records: NDArray[Any], examples: Examples) -> Mask:
    """For each example, whether it is the first of its document or conversation."""
    return np.diff(item_numbers(records)[examples["record"]], prepend=-1) > 0


def unit_numbers(records: NDArray[Any], examples: Examples) -> Indices:
    """Numbers the examples from 0, with one number for all of a conversation's. A document's pieces each have one."""
    return np.cumsum(opens_item(records, examples) | ~records["is_chat"][examples["record"]]) - 1


def first_examples(records: NDArray[Any], examples: Examples, count: int | None) -> Examples:
    """The first `count`, where a conversation counts once."""
    return examples if count is None else examples[unit_numbers(records, examples) < count]
