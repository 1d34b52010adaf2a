"""Deciding which examples share a row. No example is ever cut to fill one."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def pack_in_order(lengths: NDArray[np.integer], seq_len: int) -> Indices:
    """How many examples each row holds, when each goes in the current row or starts the next."""
    ends, edges = np.cumsum(lengths, dtype=np.int64), [0]
    while edges[-1] < len(ends):
        edges.append(int(ends.searchsorted((ends[edges[-1] - 1] if edges[-1] else 0) + seq_len, "right")))
    return np.diff(edges)


def pack_tightly(lengths: NDArray[np.integer], seq_len: int) -> tuple[Indices, Indices]:
    """The examples' indices row by row, and how many each row holds.

    A row takes the longest example left and the others that fill it best. That pattern of lengths is then repeated
    while they last, so the search grows with the number of different lengths, not with the number of examples.
    """
    left: list[int] = np.bincount(lengths).tolist()
    by_length, taken = np.argsort(lengths, kind="stable"), (np.cumsum(left) - left).tolist()
    available = np.flatnonzero(left).tolist()
    order, counts = [], []
    while available:
        longest = available[-1]
        left[longest] -= 1
        pattern = _best_fill(available, left, seq_len - longest)
        left[longest] += 1
        pattern[longest] = pattern.get(longest, 0) + 1
        rows = min(left[length] // uses for length, uses in pattern.items())
        columns = []
        for length, uses in pattern.items():
            columns.append(by_length[taken[length] : taken[length] + rows * uses].reshape(rows, uses))
            taken[length] += rows * uses
            left[length] -= rows * uses
            if not left[length]:
                available.remove(length)
        order.append(np.hstack(columns).ravel())
        counts.append(np.full(rows, sum(pattern.values())))
    return np.concatenate(order), np.concatenate(counts)


def _best_fill(available: list[int], left: list[int], room: int) -> dict[int, int]:
    """Subset sum, with bit n of an integer saying that n tokens of room can be left. Longer examples go first."""
    reachable, tried = 1 << room, []
    for index in reversed(range(bisect_right(available, room))):
        length = available[index]
        for _ in range(min(left[length], room // length)):
            tried.append((length, reachable))
            reachable |= reachable >> length
        if reachable & 1:
            break
    gap = (reachable & -reachable).bit_length() - 1
    pattern: dict[int, int] = {}
    for length, before in reversed(tried):
        if not before >> gap & 1:
            pattern[length] = pattern.get(length, 0) + 1
            gap += length
    return pattern
