"""Cutting records to the length of a row, and choosing which examples are held out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import Store

# `length` counts the BOS that a later piece of a document is given; `context` counts tokens that only give context.
EXAMPLE = np.dtype(
    [("store", "u2"), ("record", "u4"), ("start", "i8"), ("length", "i4"), ("context", "i4"), ("bos", "?")]
)
Examples = NDArray[Any]
DEFAULT_HOLDOUT = 0.05
DEFAULT_HOLDOUT_TOKENS = 2**17
_FEW_RECORDS = 20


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


def hold_out(examples: Examples, share: float | None, seed: list[int]) -> NDArray[np.bool_]:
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
    chosen = np.zeros(len(firsts), bool)
    chosen[drawn[: how_many(sizes[drawn], len(firsts))]] = True
    return np.repeat(chosen, np.diff(firsts, append=len(held)))
