"""Cuts tokenized records into examples, packs the examples into rows, and gives the batch of any step.

A record is a whole document or conversation in a token cache. An example is a slice of a record that fits in a row.
Examples are described by an array of dtype `EXAMPLE`, and their tokens stay on disk until a batch is gathered. A step's
batch is computed from the data, the seed and the step's number, so resuming needs no saved state.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.cache import TokenCache
from shoestring.data.splits import Split
from shoestring.data.tokenize import IGNORED_BIT

IGNORE_INDEX = -100
DEFAULT_TEXT_TOKENS = 1024  # Documents get rows of at most this length by default.
_LONGEST_DEFAULT_TOKENS = 8192  # Conversations get rows of at most this length by default.
_NARROWEST_TOKENS = 32
_LEAST_STEPS_PER_EPOCH = 20
_MOST_DEFAULT_BATCH_TOKENS = 2**16

EXAMPLE = np.dtype(
    [
        ("cache", "u2"),  # This is the number of its token cache in the corpus.
        ("record", "u4"),
        ("start", "i8"),  # This is the position of its first stored token in the cache.
        ("length", "i4"),  # This includes the BOS token that `bos` adds.
        ("context", "i4"),  # So many tokens at the start are not scored, since the piece before has scored them.
        ("bos", "?"),  # A later piece of a document is given a BOS token, if the tokenizer uses one.
    ]
)
Examples = NDArray[Any]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Batch:
    """The rows of one optimizer step. Padding is at the end of a row.

    Attributes:
        ids: The input tokens, of shape (rows, seq_len).
        targets: The token to predict at each position, or `IGNORE_INDEX`, of shape (rows, seq_len). The targets are
            already shifted, and never reach into the next example.
        positions: Of shape (rows, seq_len). They restart at 0 with each example, and count on through the padding.
        lengths: The number of real tokens in each row, of shape (rows,).
    """

    ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def scored_tokens(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum())

    def rows(self, start: int, stop: int) -> "Batch":
        rows = slice(start, stop)
        return Batch(self.ids[rows], self.targets[rows], self.positions[rows], self.lengths[rows])


@dataclass(frozen=True)
class SourceSplit:
    """The examples of one source, or of one of a dataset's own splits."""

    name: str
    role: Split  # A training source may also give some of its examples to the other splits.
    notes: list[str]
    cache: TokenCache
    examples: Examples
    in_split: dict[str, Mask]  # For each split, this marks the examples that are in it. An example may be in none.
    released: list[int] = field(default_factory=list)  # These could not stay held out, because of their copies.


@dataclass(frozen=True)
class PackedDataset:
    """Rows of `seq_len` tokens. Row i holds `examples[edges[i] : edges[i + 1]]`."""

    caches: Sequence[TokenCache]
    examples: Examples
    edges: Indices
    seq_len: int
    pad_id: int

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def tokens(self) -> int:
        return int(self.examples["length"].sum())

    def by_length(self) -> list["PackedDataset"]:
        """Sorts unpacked rows into buckets that are each half as wide as the one before, to save padding."""
        remaining = self.examples[np.argsort(self.examples["length"], kind="stable")]
        width = self.seq_len
        buckets = []
        while len(remaining):
            next_width = width // 2 if width >= 2 * _NARROWEST_TOKENS else 0
            first_too_long = remaining["length"].searchsorted(next_width, "right")
            longest_first = remaining[first_too_long:][::-1]
            if len(longest_first):
                edges = np.arange(len(longest_first) + 1)
                buckets.append(replace(self, examples=longest_first, edges=edges, seq_len=width))
            remaining = remaining[:first_too_long]
            width = next_width
        return buckets

    def batch(self, start: int, stop: int) -> Batch:
        return self.gather(range(len(self))[start:stop])

    def gather(self, rows: Iterable[int]) -> Batch:
        """Reads the tokens of the numbered rows from the caches."""
        examples_by_row = [self.examples[self.edges[row] : self.edges[row + 1]] for row in rows]
        shape = (len(examples_by_row), self.seq_len)
        ids = np.full(shape, self.pad_id, np.int64)
        targets = np.full(shape, IGNORE_INDEX, np.int64)
        positions = np.zeros(shape, np.int64)
        lengths = np.zeros(len(examples_by_row), np.int64)
        for row, examples in enumerate(examples_by_row):
            start = stop = 0
            for example in examples:
                tokens, is_scored = example_tokens(self.caches, example)
                start = stop
                stop = start + len(tokens)
                ids[row, start:stop] = tokens
                targets[row, start : stop - 1] = np.where(is_scored, tokens, IGNORE_INDEX)[1:]
                positions[row, start:stop] = np.arange(len(tokens))
            # The padding continues the last example's positions.
            positions[row, stop:] = np.arange(stop - start, self.seq_len - start)
            lengths[row] = stop
        return Batch(ids, targets, positions, lengths)


class BatchSampler:
    """Gives the batch of any step.

    `dataset` holds the rows of one source after another, `source_rows` of each. Every source is an endless stream of
    permutations of its rows, so it is used up before any row repeats. An epoch takes the next rows of each stream, in
    the proportions of `weights`. With a `seed` of None, the rows stay in their order.
    """

    def __init__(
        self,
        dataset: PackedDataset,
        source_rows: Sequence[int],
        weights: Sequence[float],
        batch_tokens: int | None,
        seed: int | None,
    ) -> None:
        self._dataset = dataset
        self._source_rows = source_rows
        self._rows_per_epoch = _rows_per_epoch(len(dataset), weights)
        self._seed = seed
        self._cached_order: tuple[int, Indices] | None = None

        wanted_rows = batch_tokens // dataset.seq_len if batch_tokens else _default_batch_rows(dataset)
        self.rows = min(max(1, wanted_rows), len(dataset))
        self.packed = len(dataset) < len(dataset.examples)
        self.steps_per_epoch = _ceil_div(len(dataset), self.rows)

    def batch_at(self, step: int) -> Batch:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        cached = self._cached_order
        if cached is None or cached[0] != epoch:
            cached = (epoch, self._epoch_order(epoch))
            self._cached_order = cached
        first = step_in_epoch * self.rows
        return self._dataset.gather(cached[1][first : first + self.rows])

    def _epoch_order(self, epoch: int) -> Indices:
        """Returns the row numbers of an epoch, of shape (len(dataset),), with each source spread evenly over it."""
        rows = []
        times = []
        for source, count in enumerate(self._rows_per_epoch):
            first_row = sum(self._source_rows[:source])
            rows.append(first_row + self._stream(source, epoch * count, count))
            times.append((np.arange(count) + 0.5) / count)
        by_time = np.argsort(np.concatenate(times), kind="stable")
        return np.concatenate(rows)[by_time]

    def _stream(self, source: int, start: int, count: int) -> Indices:
        """Returns `count` row numbers of a source's stream, from the position `start` on."""
        size = self._source_rows[source]
        first_pass, skipped = divmod(start, size)
        stop_pass = _ceil_div(start + count, size)
        permutations = [self._permutation(source, number) for number in range(first_pass, stop_pass)]
        return np.concatenate(permutations)[skipped : skipped + count]

    def _permutation(self, source: int, pass_number: int) -> Indices:
        size = self._source_rows[source]
        if self._seed is None:
            return np.arange(size)
        return np.random.RandomState([self._seed, source, pass_number]).permutation(size)


def _rows_per_epoch(total_rows: int, weights: Sequence[float]) -> list[int]:
    """Divides an epoch's rows among the sources. Each gets at least one, however small its weight is."""
    running_weights = np.cumsum([0, *weights])
    share_edges = running_weights / running_weights[-1]
    counts = np.diff(np.round(share_edges * total_rows))
    if counts.min() < 1:
        spare_rows = total_rows - len(weights)
        counts = 1 + np.diff(np.round(share_edges * spare_rows))
    return [int(count) for count in counts]


def _default_batch_rows(dataset: PackedDataset) -> int:
    """Lets a step grow with the square root of the data: about 2k tokens for 50k, and 8k for a million."""
    wanted_tokens = 8 * dataset.tokens**0.5
    tokens_per_row = dataset.tokens / len(dataset)
    wanted_rows = max(wanted_tokens / tokens_per_row, 1)
    nearest_power_of_two = 2 ** round(np.log2(wanted_rows))
    most_rows = min(len(dataset) // _LEAST_STEPS_PER_EPOCH, _MOST_DEFAULT_BATCH_TOKENS // dataset.seq_len)
    rows = max(min(nearest_power_of_two, most_rows), 1)
    # Rounding down to a power of two lets the rows divide evenly among the workers.
    return 2 ** (rows.bit_length() - 1)


def example_tokens(caches: Sequence[TokenCache], example: Any) -> tuple[NDArray[np.int64], Mask]:
    """Returns an example's token ids and whether each is a prediction target, both of shape (length,)."""
    cache_number, _, start, length, context, bos = example.item()
    cache = caches[cache_number]
    stored = cache.tokens[start : start + length - bos]
    if bos:
        stored = np.concatenate([np.array(cache.bos, np.uint32), stored])
    is_scored = stored < IGNORED_BIT
    is_scored[: max(1, context)] = False  # Nothing predicts the first token.
    return (stored & ~IGNORED_BIT).astype(np.int64), is_scored


def cut(cache: TokenCache, cache_number: int, seq_len: int, stride: int | None = None) -> Examples:
    """Returns the examples of a cache, in the order of its records.

    A document is cut into as many pieces as it needs, whose starts are `stride` tokens apart if that is given. A
    conversation keeps its first `seq_len` tokens, and is dropped if none of those is scored.
    """
    records = cache.records
    bos_tokens = len(cache.bos)
    step = min(stride or seq_len, seq_len - bos_tokens)

    # These have shape (records,).
    lengths = records["length"]
    record_starts = np.cumsum(lengths) - lengths
    overflow_tokens = np.maximum(lengths - seq_len, 0)
    later_pieces = np.where(records["is_chat"], 0, _ceil_div(overflow_tokens, step))
    has_target = (records["prompt_len"] < seq_len) & (lengths > 1)
    pieces = np.where(has_target, later_pieces + 1, 0)
    first_examples = np.cumsum(pieces) - pieces

    # Every example starts out as the first piece of its record.
    examples = np.zeros(pieces.sum(), EXAMPLE)
    examples["cache"] = cache_number
    examples["record"] = np.repeat(np.arange(len(records), dtype=np.uint32), pieces)
    examples["start"] = np.repeat(record_starts, pieces)
    examples["length"] = np.repeat(np.minimum(lengths, seq_len), pieces)

    # The later pieces are then moved along their record. These have shape (later pieces,).
    later = np.flatnonzero(np.diff(examples["record"]) == 0) + 1
    record = examples["record"][later]
    piece_number = later - first_examples[record]
    offset = bos_tokens + step * piece_number
    examples["start"][later] += offset
    examples["length"][later] = np.minimum(lengths[record] - offset + bos_tokens, seq_len)
    examples["context"][later] = seq_len - step
    examples["bos"][later] = bos_tokens

    # A last piece that is only the EOS token has no target, so it takes a token from the piece before it.
    if seq_len <= 2:
        return examples[examples["length"] > 1]
    alone = np.flatnonzero(examples["length"] == 1)
    examples["start"][alone] -= 1
    examples["length"][alone] += 1
    examples["length"][alone - 1] -= 1
    return examples


def item_numbers(records: NDArray[Any]) -> Indices:
    """Returns the number of each record's item. An item is a document, or a conversation with all of its records."""
    return np.cumsum(~records["continues"]) - 1


def item_checksums(records: NDArray[Any]) -> NDArray[np.uint32]:
    """Returns the checksum of each record's whole item, with shape (records,)."""
    if not records["continues"].any():
        return records["checksum"]
    first_records = np.flatnonzero(~records["continues"])
    checksums = np.add.reduceat(records["checksum"], first_records, dtype=np.uint32)
    return checksums[item_numbers(records)]


def opens_item(records: NDArray[Any], examples: Examples) -> Mask:
    """Marks the examples that are the first of their document or conversation."""
    items = item_numbers(records)[examples["record"]]
    return np.diff(items, prepend=-1) > 0


def group_numbers(records: NDArray[Any], examples: Examples) -> Indices:
    """Returns each example's group, counted from 0. A group is counted, held out and dropped as a whole.

    All the examples of a conversation are one group, while each piece of a document is a group of its own.
    """
    is_document = ~records["is_chat"][examples["record"]]
    return np.cumsum(opens_item(records, examples) | is_document) - 1


def longest_row(seq_len: int | None, context_tokens: int | None) -> int:
    """Returns the most tokens that a row can have, which is known before the data is read."""
    if seq_len:
        return seq_len
    return min(context_tokens or _LONGEST_DEFAULT_TOKENS, _LONGEST_DEFAULT_TOKENS)


def default_seq_len(
    caches: Sequence[TokenCache], context_tokens: int | None, batch_tokens: int | None, pack: bool
) -> int:
    """Returns a row length that holds the longest conversation, and documents up to 1,024 tokens."""
    longest_chat = _longest_record(caches, is_chat=True)
    longest_document = _longest_record(caches, is_chat=False)
    packed_tokens = sum(len(cache.tokens) for cache in caches) if pack else 0

    # Short records share longer rows, as long as that leaves 64 rows.
    text_limit = min(DEFAULT_TEXT_TOKENS, batch_tokens or DEFAULT_TEXT_TOKENS)
    wanted_for_text = min(max(longest_document, packed_tokens // 64), text_limit)
    needed = max(longest_chat, wanted_for_text)

    limit = longest_row(None, context_tokens)
    if batch_tokens:
        limit = min(limit, max(batch_tokens, needed))
    next_power_of_two = 2 ** (needed - 1).bit_length()
    rounded = next_power_of_two if needed <= DEFAULT_TEXT_TOKENS else _round_up(needed, 256)
    seq_len = min(rounded, limit)

    has_room_to_choose = max(longest_document, needed) < min(text_limit, limit)
    if not (packed_tokens and has_room_to_choose):
        return seq_len

    # Small data of like lengths can waste much of a row: examples of 300 tokens fill 60% of 512, but 99% of 608.
    lengths = np.concatenate([cache.records["length"] for cache in caches])

    def padded_ratio(width: int) -> float:
        _, examples_per_row = pack_tightly(lengths, width)
        ratio = len(examples_per_row) * width / packed_tokens
        return max(ratio, 1.02)  # Among the widths that waste under 2%, the first one wins.

    widest = min(text_limit, limit, packed_tokens // _LEAST_STEPS_PER_EPOCH)
    return min([seq_len, *range(_round_up(needed, 32), widest + 1, 32)], key=padded_ratio)


def _longest_record(caches: Sequence[TokenCache], is_chat: bool) -> int:
    longest = 2  # A row needs an input and a target.
    for cache in caches:
        is_of_kind = cache.records["is_chat"] == is_chat
        longest = int(cache.records["length"].max(initial=longest, where=is_of_kind))
    return longest


def pack_in_order(lengths: NDArray[np.integer], seq_len: int) -> Indices:
    """Returns how many examples each row holds, when each example goes in the current row or starts the next."""
    ends = np.cumsum(lengths, dtype=np.int64)
    edges = [0]
    packed_tokens = 0
    while edges[-1] < len(ends):
        stop = int(ends.searchsorted(packed_tokens + seq_len, "right"))
        edges.append(stop)
        packed_tokens = ends[stop - 1]
    return np.diff(edges)


def pack_tightly(lengths: NDArray[np.integer], seq_len: int) -> tuple[Indices, Indices]:
    """Returns the examples' indices row after row, of shape (examples,), and the count in each row, of shape (rows,).

    A row takes the longest example left and the others that fill it best. That pattern of lengths is then repeated
    while they last, so the search grows with the number of different lengths, not with the number of examples.
    """
    by_length = np.argsort(lengths, kind="stable")
    # These two are indexed by length: how many examples are left, and where the next one is in `by_length`.
    remaining: list[int] = np.bincount(lengths).tolist()
    next_index = (np.cumsum(remaining) - remaining).tolist()
    available_lengths = np.flatnonzero(remaining).tolist()

    order = []
    examples_per_row = []
    while available_lengths:
        longest = available_lengths[-1]
        remaining[longest] -= 1
        pattern = _best_fill(available_lengths, remaining, seq_len - longest)
        remaining[longest] += 1
        pattern[longest] = pattern.get(longest, 0) + 1

        rows = min(remaining[length] // uses for length, uses in pattern.items())
        columns = []  # Each has shape (rows, uses).
        for length, uses in pattern.items():
            start = next_index[length]
            columns.append(by_length[start : start + rows * uses].reshape(rows, uses))
            next_index[length] += rows * uses
            remaining[length] -= rows * uses
            if not remaining[length]:
                available_lengths.remove(length)
        order.append(np.hstack(columns).ravel())
        examples_per_row.append(np.full(rows, sum(pattern.values())))
    return np.concatenate(order), np.concatenate(examples_per_row)


def _best_fill(available_lengths: list[int], remaining: list[int], room: int) -> dict[int, int]:
    """Returns how many examples of each length fill `room` tokens best. Longer examples are tried first.

    This is the subset-sum problem, solved with a bit set: bit n of `gaps` says that some choice leaves n tokens empty.
    """
    gaps = 1 << room
    tried = []
    for index in reversed(range(bisect_right(available_lengths, room))):
        length = available_lengths[index]
        for _ in range(min(remaining[length], room // length)):
            tried.append((length, gaps))
            gaps |= gaps >> length
        if gaps & 1:  # The row can be filled exactly.
            break

    # Going back from the smallest gap, an example is needed if the gap could not be reached before it was tried.
    lowest_bit = gaps & -gaps
    gap = lowest_bit.bit_length() - 1
    pattern: dict[int, int] = {}
    for length, gaps_before in reversed(tried):
        was_reachable = (gaps_before >> gap) & 1
        if not was_reachable:
            pattern[length] = pattern.get(length, 0) + 1
            gap += length
    return pattern


def _ceil_div(dividend: Any, divisor: int) -> Any:
    return (dividend + divisor - 1) // divisor


def _round_up(value: int, multiple: int) -> int:
    return _ceil_div(value, multiple) * multiple
