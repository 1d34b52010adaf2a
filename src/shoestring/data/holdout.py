"""Choosing which examples are held out, and keeping their copies out of training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.examples import Examples, Mask, Part, firsts_of_records
from shoestring.data.splits import Split

DEFAULT_HOLDOUT = 0.05
DEFAULT_HOLDOUT_TOKENS = 2**17
_FEW_RECORDS = 20
_DRAWN_IN_TURN: tuple[Split, ...] = ("test", "eval")
_STREAM = 2**31  # keeps these draws apart from those of the epochs and of packing


def draw(part: Part, shares: Mapping[Split, float | None], seed: int) -> None:
    """Moves a share of a source's examples from training to each split."""
    for index, split in enumerate(_DRAWN_IN_TURN):
        left, share = np.flatnonzero(part.chosen["train"]), shares[split]
        share = share and share * len(part.examples) / len(left)  # of the whole, not of what is left
        held = left[_hold_out(part.examples[left], part.store.records["checksum"], share, [seed, _STREAM, index])]
        part.chosen["train"][held], part.chosen[split][held] = False, True


def cap(part: Part) -> None:
    """A dataset's own validation split can be huge."""
    lengths = part.examples["length"]
    part.chosen["eval"] &= np.cumsum(lengths) - lengths < DEFAULT_HOLDOUT_TOKENS


def drop_copies(parts: Sequence[Part]) -> None:
    """No source trains on a record that another holds out whole, unless it would be left with nothing."""
    if len(parts) == 1:
        return
    held = []
    for part in parts:
        records, is_held = part.examples["record"], part.chosen["eval"] | part.chosen["test"]
        whole = records[is_held][~np.isin(records[is_held], records[part.chosen["train"]])]
        held.append(_identities(part.store.records[whole]))
    everywhere = np.concatenate(held)
    for part in parts:
        kept = part.chosen["train"] & ~np.isin(_identities(part.store.records), everywhere)[part.examples["record"]]
        if kept.any():
            part.chosen["train"] = kept


def _identities(records: NDArray[Any]) -> NDArray[np.int64]:
    return records["length"] << 32 | records["checksum"]


def _hold_out(examples: Examples, checksums: NDArray[np.uint32], share: float | None, seed: list[int]) -> Mask:
    """Whole records drawn by the seed, or the end of the text where documents are too few or too long for that."""
    held = np.zeros(len(examples), bool)
    if share == 0 or len(examples) < 2:
        return held
    lengths = examples["length"]
    most_tokens = DEFAULT_HOLDOUT_TOKENS if share is None else np.inf

    def how_many(sizes: NDArray[Any], among: int) -> int:
        wanted = int(among * DEFAULT_HOLDOUT + 0.5) if share is None else max(1, round(among * share))
        return min(wanted, among - 1, int(np.searchsorted(np.cumsum(sizes), most_tokens)) + 1)

    firsts = firsts_of_records(examples)
    sizes = np.add.reduceat(lengths, firsts, dtype=np.int64)
    drawn = np.random.RandomState(seed).permutation(len(firsts))  # RandomState's draws are the same in every numpy
    largest = max(2 * min(most_tokens, (share or DEFAULT_HOLDOUT) * sizes.sum()), lengths.max())
    drawn = drawn[sizes[drawn] <= largest]
    if len(firsts) < len(examples) and (len(firsts) < _FEW_RECORDS or 2 * sizes[drawn].sum() < sizes.sum()):
        held[len(held) - how_many(lengths[::-1], len(held)) :] = True
        return held
    chosen = _with_copies(drawn[: how_many(sizes[drawn], len(firsts))], checksums[examples["record"][firsts]])
    return np.repeat(chosen, np.diff(firsts, append=len(held)))


def _with_copies(drawn: NDArray[Any], checksums: NDArray[np.uint32]) -> Mask:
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
