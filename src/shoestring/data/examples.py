"""Cutting records to the length of a row, and choosing which examples are held out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import Store
from shoestring.data.packing import pack_tightly

# `length` counts the BOS that a later piece of a document is given; `context` counts tokens that only give context.
EXAMPLE = np.dtype(
    [("store", "u2"), ("record", "u4"), ("start", "i8"), ("length", "i4"), ("context", "i4"), ("bos", "?")]
)
Examples = NDArray[Any]
DEFAULT_HOLDOUT = 0.05
DEFAULT_HOLDOUT_TOKENS = 2**17
TEXT_TOKENS, _LONGEST_DEFAULT_TOKENS = 1024, 8192
_FEW_RECORDS = 20


def default_seq_len(stores: Sequence[Store], context_tokens: int | None, batch_tokens: int | None, pack: bool) -> int:
    """Enough for the longest conversation, and for text up to 1,024 tokens."""

    def longest(is_chat: bool) -> int:
        return max(int(s.records["length"].max(initial=2, where=s.records["is_chat"] == is_chat)) for s in stores)

    total = sum(len(store.tokens) for store in stores) if pack else 0
    roomy = min(TEXT_TOKENS, batch_tokens or TEXT_TOKENS)
    needed = max(longest(True), min(max(longest(False), total // 64), roomy))
    most = min(context_tokens or _LONGEST_DEFAULT_TOKENS, _LONGEST_DEFAULT_TOKENS, max(batch_tokens or 2**62, needed))
    plain = min(1 << (needed - 1).bit_length() if needed <= TEXT_TOKENS else -(-needed // 256) * 256, most)
    if not total or max(longest(False), needed) >= min(roomy, most):
        return plain
    # Small data of like lengths can waste much of a row: examples of 300 tokens fill 60% of 512, but 94% of 640.
    lengths = np.concatenate([store.records["length"] for store in stores])
    choices = [plain, *range(-(-needed // 64) * 64, min(roomy, most, total // 20) + 1, 64)]
    return min(choices, key=lambda size: max(len(pack_tightly(lengths, size)[1]) * size / total, 1.03))


def cut(store: Store, number: int, seq_len: int, stride: int | None = None) -> Examples:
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


def hold_out(
    examples: Examples, checksums: NDArray[np.uint32], share: float | None, seed: list[int]
) -> NDArray[np.bool_]:
    """Whole records drawn by the seed, or the end of the text where documents are too few or too long for that."""
    held = np.zeros(len(examples), bool)
    if share == 0 or len(examples) < 2:
        return held
    lengths = examples["length"]
    most_tokens = DEFAULT_HOLDOUT_TOKENS if share is None else np.inf

    def how_many(sizes: NDArray[Any], among: int) -> int:
        wanted = int(among * DEFAULT_HOLDOUT + 0.5) if share is None else max(1, round(among * share))
        return min(wanted, among - 1, int(np.searchsorted(np.cumsum(sizes), most_tokens)) + 1)

    firsts = np.flatnonzero(np.r_[True, np.diff(examples["record"]) > 0])
    sizes = np.add.reduceat(lengths, firsts, dtype=np.int64)
    drawn = np.random.RandomState(seed).permutation(len(firsts))  # RandomState's draws are the same in every numpy
    largest = max(2 * min(most_tokens, (share or DEFAULT_HOLDOUT) * sizes.sum()), lengths.max())
    drawn = drawn[sizes[drawn] <= largest]
    if len(firsts) < len(examples) and (len(firsts) < _FEW_RECORDS or 2 * sizes[drawn].sum() < sizes.sum()):
        held[len(held) - how_many(lengths[::-1], len(held)) :] = True
        return held
    chosen = _with_copies(drawn[: how_many(sizes[drawn], len(firsts))], checksums[examples["record"][firsts]])
    return np.repeat(chosen, np.diff(firsts, append=len(held)))


def _with_copies(drawn: NDArray[Any], checksums: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """About as many records as were drawn, each with all of its copies, so that none of them is trained on."""
    kinds, firsts = np.unique(checksums[drawn], return_index=True)
    suspects = np.flatnonzero(np.isin(checksums >> 12, kinds >> 12, kind="table"))  # far quicker than a sort
    copies = suspects[np.isin(checksums[suspects], kinds)]
    counts = np.unique(checksums[copies], return_counts=True)[1]
    order = np.argsort(firsts)
    most_copies = max(len(drawn), min(counts.min(initial=len(checksums)), len(checksums) // 2))
    order = order[counts[order] <= most_copies]
    taken = kinds[order[np.cumsum(counts[order]) - counts[order] < len(drawn)]]
    chosen = np.zeros(len(checksums), bool)
    chosen[copies[np.isin(checksums[copies], taken)]] = True
    if chosen.all():  # leave something to train on
        chosen[checksums == taken[-1]] = False
    return chosen
