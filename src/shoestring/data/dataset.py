"""Rows of examples, and the batch of any step as a function of the data, the seed and the step.

Cutting records to the length of a row.

Deciding which examples share a row. No example is ever cut to fill one.

The rows of one optimizer step, as the engine receives them.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import TokenCache
from shoestring.data.splits import Split
from shoestring.data.tokenize import IGNORED_BIT
from shoestring.errors import UserError

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Batch:
    """Arrays of shape (rows, seq_len), but for `lengths`. Padding is at the end of a row."""

    ids: NDArray[np.int64]
    targets: NDArray[np.int64]  # the token to predict at each position, or UNSCORED; never one of another example
    positions: NDArray[np.int64]  # restart at 0 with each example, and count on through the padding
    lengths: NDArray[np.int64]  # real tokens in each row

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def scored_tokens(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum())

    def rows(self, start: int, stop: int) -> "Batch":
        return Batch(*(array[start:stop] for array in (self.ids, self.targets, self.positions, self.lengths)))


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


# `length` counts the BOS that a later piece of a document is given; `context` counts tokens that only give context.
EXAMPLE = np.dtype(
    [("cache", "u2"), ("record", "u4"), ("start", "i8"), ("length", "i4"), ("context", "i4"), ("bos", "?")]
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
    cache: TokenCache
    examples: Examples
    chosen: dict[str, Mask]  # for each split, which examples are in it
    released: list[int] = field(default_factory=list)  # examples that could not stay held out, for their copies


def longest_row(seq_len: int | None, context_tokens: int | None) -> int:
    """The most tokens that a row can have, known before the data is read."""
    return seq_len or min(context_tokens or _LONGEST_DEFAULT_TOKENS, _LONGEST_DEFAULT_TOKENS)


def default_seq_len(
    caches: Sequence[TokenCache], context_tokens: int | None, batch_tokens: int | None, pack: bool
) -> int:
    """Enough for the longest conversation, and for text up to 1,024 tokens."""

    def longest(is_chat: bool) -> int:
        return max(int(s.records["length"].max(initial=2, where=s.records["is_chat"] == is_chat)) for s in caches)

    total = sum(len(cache.tokens) for cache in caches) if pack else 0
    roomy = min(TEXT_TOKENS, batch_tokens or TEXT_TOKENS)
    needed = max(longest(True), min(max(longest(False), total // 64), roomy))
    most = min(longest_row(None, context_tokens), max(batch_tokens or 2**62, needed))
    plain = min(1 << (needed - 1).bit_length() if needed <= TEXT_TOKENS else -(-needed // 256) * 256, most)
    if not total or max(longest(False), needed) >= min(roomy, most):
        return plain
    # Small data of like lengths can waste much of a row: examples of 300 tokens fill 60% of 512, but 99% of 608.
    lengths = np.concatenate([cache.records["length"] for cache in caches])
    choices = [plain, *range(-(-needed // 32) * 32, min(roomy, most, total // 20) + 1, 32)]
    return min(choices, key=lambda size: max(len(pack_tightly(lengths, size)[1]) * size / total, 1.02))


def cut(cache: TokenCache, number: int, seq_len: int, stride: int | None = None) -> Examples:
    """Documents in as many pieces as they need, and the start of each conversation that has something to score."""
    records, bos = cache.records, len(cache.bos)
    lengths = records["length"]
    step = min(stride or seq_len, seq_len - bos)
    later = np.where(records["is_chat"], 0, -(-np.maximum(lengths - seq_len, 0) // step))
    counts = np.where((records["prompt_len"] < seq_len) & (lengths > 1), later + 1, 0)
    examples = np.zeros(counts.sum(), EXAMPLE)
    examples["cache"] = number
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


_NARROWEST_TOKENS = 32


def example_tokens(caches: Sequence[TokenCache], example: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """An example's ids, and whether each is a prediction target."""
    number, _, start, length, context, bos = example.item()
    stored = caches[number].tokens[start : start + length - bos]
    if bos:
        stored = np.concatenate([np.array(caches[number].bos, np.uint32), stored])
    scored = stored < IGNORED_BIT
    scored[: max(1, context)] = False
    return (stored & ~IGNORED_BIT).astype(np.int64), scored


@dataclass(frozen=True)
class PackedDataset:
    caches: Sequence[TokenCache]
    examples: Examples
    edges: Indices  # row i holds examples[edges[i] : edges[i + 1]]
    seq_len: int
    pad_id: int

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def tokens(self) -> int:
        return int(self.examples["length"].sum())

    def by_length(self) -> list["PackedDataset"]:
        """Of unpacked rows: sorted by length, in groups whose rows are a half, a quarter and so on as wide."""
        examples, seq_len, groups = self.examples[np.argsort(self.examples["length"], kind="stable")], self.seq_len, []
        while len(examples):
            narrower = seq_len // 2 if seq_len >= 2 * _NARROWEST_TOKENS else 0
            examples, group = np.split(examples, [examples["length"].searchsorted(narrower, "right")])
            if len(group):
                groups.append(replace(self, examples=group[::-1], edges=np.arange(len(group) + 1), seq_len=seq_len))
            seq_len = narrower
        return groups

    def batch(self, start: int, stop: int) -> Batch:
        return self.gather(range(len(self))[start:stop])

    def gather(self, rows: Iterable[int]) -> Batch:
        members = [self.examples[self.edges[row] : self.edges[row + 1]] for row in rows]
        ids, targets, positions = (
            np.full((len(members), self.seq_len), fill, np.int64) for fill in (self.pad_id, IGNORE_INDEX, 0)
        )
        lengths = np.zeros(len(members), np.int64)
        for row, examples in enumerate(members):
            start = stop = 0
            for example in examples:
                tokens, scored = example_tokens(self.caches, example)
                start, stop = stop, stop + len(tokens)
                ids[row, start:stop] = tokens
                targets[row, start : stop - 1] = np.where(scored, tokens, IGNORE_INDEX)[1:]
                positions[row, start:stop] = np.arange(len(tokens))
            positions[row, stop:] = np.arange(stop - start, self.seq_len - start)
            lengths[row] = stop
        return Batch(ids, targets, positions, lengths)


class BatchSampler:
    """`all_rows` holds runs of `sizes` rows, one for each weight. A run is dealt out in full before any row repeats."""

    def __init__(
        self,
        all_rows: PackedDataset,
        sizes: Sequence[int],
        weights: Sequence[float],
        batch_tokens: int | None,
        seed: int | None,
    ) -> None:
        self._all, self._sizes, self._seed = all_rows, sizes, seed
        self._shares = np.cumsum([0, *weights]) / np.cumsum(weights)[-1]
        self._last_epoch: tuple[int, Indices] = -1, np.empty(0, np.int64)
        self.rows = max(1, batch_tokens // all_rows.seq_len if batch_tokens else _default_rows(all_rows))
        self.rows = min(self.rows, len(all_rows))
        self.packed = len(all_rows) < len(all_rows.examples)
        self.steps_per_epoch = -(-len(all_rows) // self.rows)

    def batch_at(self, step: int) -> Batch:
        epoch, index = divmod(step, self.steps_per_epoch)
        known, order = self._last_epoch
        if known != epoch:
            self._last_epoch = _, order = epoch, self._order(epoch)
        return self._all.gather(order[index * self.rows : (index + 1) * self.rows])

    def _order(self, epoch: int) -> Indices:
        before, after = self._dealt(epoch), self._dealt(epoch + 1)
        rows, times = [], []
        for run, (size, start, stop) in enumerate(zip(self._sizes, before, after, strict=True)):
            if stop > start:
                deals = np.concatenate([self._deal(run, deal) for deal in range(start // size, -(-stop // size))])
                rows.append(sum(self._sizes[:run]) + deals[start % size :][: stop - start])
                times.append((np.arange(stop - start) + 0.5) / (stop - start))  # spreads each source evenly
        return np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")]

    def _dealt(self, epochs: int) -> list[int]:
        """Rows drawn from each run in so many epochs. Every run gets at least one an epoch, however light it is."""
        spare = len(self._all) - len(self._sizes)
        exact = np.diff(np.round(self._shares * len(self._all)))
        each = exact if exact.min() >= 1 else 1 + np.diff(np.round(self._shares * spare))
        return [int(count) * epochs for count in each]

    def _deal(self, run: int, deal: int) -> Indices:
        size = self._sizes[run]
        return (
            np.arange(size) if self._seed is None else np.random.RandomState([self._seed, run, deal]).permutation(size)
        )


def _default_rows(rows: PackedDataset) -> int:
    """Steps grow with the root of the data: about 2k tokens for 50k, 8k for a million, and 64k at most."""
    wanted = 8 * rows.tokens**0.5 / (rows.tokens / len(rows))
    count = min(2 ** round(np.log2(max(wanted, 1))), len(rows) // 20, 2**16 // rows.seq_len)
    return 1 << max(count, 1).bit_length() - 1  # a power of two divides evenly among workers


def read_order(name: str, parts: Sequence[SourceSplit]) -> Indices:
    count = sum(len(part.examples) for part in parts if part.role == "train")
    path = Path(name).expanduser()
    try:
        text = "\n".join(map(str, np.load(path).ravel())) if path.suffix == ".npy" else path.read_text("utf-8-sig")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read the order in {name}: {error}") from None
    order = []
    for word in re.finditer(r"[^\s,\[\]]+", text):
        if not (word[0].isdecimal() and len(word[0]) < 19 and int(word[0]) < count):
            line = text.count("\n", 0, word.start()) + 1
            raise UserError(f"{name}:{line}: {word[0][:40]!r} is not an example's number, from 0 to {count - 1}.")
        order.append(int(word[0]))
    if not order:
        raise UserError(f"{name} is empty. It should list examples' numbers, from 0 to {count - 1}.")
    return np.array(order, np.int64)
