"""Choosing which examples are held out, and keeping their copies out of training."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.copies import Copies, find_copies
from shoestring.data.dataset import Examples, Indices, Mask, SourceSplit, item_checksums, opens_item, unit_numbers
from shoestring.data.splits import SPLIT_NAMES, Split
from shoestring.errors import UserError

DEFAULT_HOLDOUT = 0.05
DEFAULT_HOLDOUT_TOKENS = 2**17
_FEW_RECORDS = 20
_COPIES_PER_HELD_TOKEN = 3  # the most training tokens that are given up for each one drawn
_DRAWN_IN_TURN: tuple[Split, ...] = ("test", "eval")
_STREAM = 2**31  # keeps these draws apart from those of the epochs and of packing


def draw(part: SourceSplit, shares: Mapping[Split, float | None], seed: int) -> None:
    """Moves a share of a source's examples from training to each split."""
    for index, split in enumerate(_DRAWN_IN_TURN):
        left, share = np.flatnonzero(part.chosen["train"]), shares[split]
        share = share and share * len(part.examples) / len(left)  # of the whole, not of what is left
        held = left[_hold_out(part.examples[left], part.cache.records, share, [seed, _STREAM, index])]
        part.chosen["train"][held], part.chosen[split][held] = False, True


def cap(part: SourceSplit) -> None:
    """A dataset's own validation split can be huge. Only its start is scored, in whole conversations."""
    lengths = part.examples["length"]
    units = unit_numbers(part.cache.records, part.examples)
    last_unit = units[np.cumsum(lengths) - lengths < DEFAULT_HOLDOUT_TOKENS][-1]
    part.chosen["eval"] &= units <= last_unit
    if unscored := np.count_nonzero(units > last_unit):
        part.notes.append(f"{unscored:,} later examples not scored, to keep evaluations short; --holdout F scores all")


class _Side:
    """The held-out or the training examples of several parts, numbered in one sequence."""

    def __init__(self, parts: Sequence[SourceSplit], splits: Sequence[Split]) -> None:
        self.parts, self._splits = parts, splits
        self._places = [np.flatnonzero(np.any([part.chosen[split] for split in splits], axis=0)) for part in parts]
        self.selection = [(part.cache, part.examples[at]) for part, at in zip(parts, self._places, strict=True)]
        self.lengths = np.concatenate([examples["length"] for _, examples in self.selection])
        self.part_numbers = np.repeat(np.arange(len(parts)), [len(at) for at in self._places])

    @cached_property
    def units(self) -> Indices:
        """Examples that belong to one conversation have the same number."""
        numbers, first = [], 0
        for cache, examples in self.selection:
            numbers.append(first + unit_numbers(cache.records, examples))
            first += len(examples)
        return np.concatenate(numbers)

    def with_their_conversations(self, examples: Indices) -> Mask:
        is_marked = np.zeros(len(self.lengths), bool)
        is_marked[self.units[examples]] = True
        return is_marked[self.units]

    def tokens_by_part(self, which: Mask | slice = slice(None)) -> NDArray[Any]:
        return np.bincount(self.part_numbers[which], self.lengths[which], len(self.parts))

    def remove(self, which: Mask) -> list[Indices]:
        """Takes the marked examples out of their splits, and returns their places in each part."""
        removed = [at[which[self.part_numbers == number]] for number, at in enumerate(self._places)]
        for part, at in zip(self.parts, removed, strict=True):
            for split in self._splits:
                part.chosen[split][at] = False
        return removed


def separate(
    parts: Sequence[SourceSplit],
    unscored: Sequence[SourceSplit],
    tokenizer: Any,
    *,
    refuse_copies: bool,
    keep_every_source: bool,
) -> None:
    """Leaves no copy or near copy of a held-out example in training.

    The copies leave the training data. Where that would cost too much of it, examples that were drawn go back to
    training instead, and data that was given to be held out is refused. `unscored` has the test splits that this run
    does not score. They are kept clean for a later `eval`.
    """
    allowance_tokens = None
    while True:
        held = _Side([*parts, *unscored], ("eval", "test"))
        if not len(held.lengths):
            return
        trained = _Side([*parts, *unscored], ("train",))
        copies = find_copies(held.selection, trained.selection, tokenizer)
        if not len(copies.held) and not len(copies.repeated):
            return
        is_repeated = held.with_their_conversations(copies.repeated)
        is_copied = held.with_their_conversations(copies.held)
        is_drawn = np.array([part.role == "train" for part in held.parts])[held.part_numbers]
        if allowance_tokens is None:
            allowance_tokens = _COPIES_PER_HELD_TOKEN * int(held.lengths[is_drawn].sum())

        is_kept = ~is_copied & ~is_repeated
        for number, part in enumerate(held.parts):
            if part.role == "train":
                continue
            with_part = is_kept | ((held.part_numbers == number) & ~is_repeated)
            lost = trained.tokens_by_part(_lost(copies, trained, with_part))
            mostly_lost = np.flatnonzero(2 * lost > trained.tokens_by_part())
            if not len(mostly_lost):
                is_kept = with_part
            elif refuse_copies and number < len(parts):
                raise UserError(_refusal(part, parts[mostly_lost[0]]))
        is_open = is_drawn & is_copied & ~is_repeated
        is_kept = _affordable(copies, held, trained, is_kept, is_open, allowance_tokens, keep_every_source)

        trained.remove(_lost(copies, trained, is_kept))
        for part, released in zip(held.parts, held.remove(~is_kept), strict=True):
            if len(released):
                part.chosen["train"][released] = part.role == "train"
                part.released.extend(released.tolist())
        if is_kept[is_drawn].all():  # otherwise, what went back to training may be a copy of what is still held out
            return


def trained_on(scored: Sequence[SourceSplit], trained: Sequence[SourceSplit], tokenizer: Any) -> list[Mask]:
    """For each scored part, which of its examples share their text with the training examples of the other parts."""
    held = _Side(scored, ("eval",))
    copies = find_copies(held.selection, _Side(trained, ("train",)).selection, tokenizer)
    is_copied = held.with_their_conversations(np.r_[copies.held, copies.repeated])
    return [is_copied[held.part_numbers == number] for number in range(len(scored))]


def _lost(copies: Copies, trained: _Side, is_kept: Mask) -> Mask:
    """The training examples that must go if the marked examples stay held out."""
    return trained.with_their_conversations(copies.trained_copies_of(is_kept))


def _affordable(
    copies: Copies,
    held: _Side,
    trained: _Side,
    is_kept: Mask,
    is_open: Mask,
    allowance_tokens: int,
    keep_every_source: bool,
) -> Mask:
    """`is_kept`, and as many of the `is_open` examples as can stay held out without costing too much training data."""
    # Those with the fewest copies come first, and then the last ones, so that the end of a text stays in one piece.
    passage_copies = np.bincount(copies.trained_passages)
    most_copies = np.zeros(len(held.lengths), np.int64)
    np.maximum.at(most_copies, held.units[copies.held], passage_copies[copies.held_passages])
    units = np.unique(held.units[is_open])[::-1]
    units = units[np.argsort(most_copies[units], kind="stable")]

    def keeping(count: int) -> Mask:
        return is_kept | np.isin(held.units, units[:count])

    def tokens_left(count: int) -> NDArray[Any]:
        return trained.tokens_by_part(~_lost(copies, trained, keeping(count)))

    before = tokens_left(0)

    def costs_too_much(count: int) -> bool:
        left = tokens_left(count)
        if keep_every_source and ((left == 0) & (before > 0)).any():
            return True
        lost_tokens = before.sum() - left.sum()
        return bool(lost_tokens > left.sum() or (count > 1 and lost_tokens > allowance_tokens))

    if not costs_too_much(len(units)):
        return keeping(len(units))
    return keeping(bisect_left(range(1, len(units) + 1), True, key=costs_too_much))


def _refusal(given: SourceSplit, trained: SourceSplit) -> str:
    if given.name == trained.name and given.cache.files[0].name != trained.cache.files[0].name:
        return (
            f"The {SPLIT_NAMES[given.role]} split of {given.name} holds most of its training split, "
            "so its score would not be a held-out one. Name the training files themselves, or add --holdout 0."
        )
    flag, drawn = ("--eval-data", "--holdout") if given.role == "eval" else ("--test-data", "--test-holdout")
    return (
        f"{flag} {given.name} is a copy of most or all of {trained.name}, which is trained on, so its score "
        f"would not be a held-out one. Name other data, or hold a share out with {drawn} 0.05 instead."
    )


def _hold_out(examples: Examples, records: NDArray[Any], share: float | None, seed: list[int]) -> Mask:
    """Whole items drawn by the seed, or the end of the text where documents are too few or too long for that."""
    held = np.zeros(len(examples), bool)
    if share == 0 or len(examples) < 2:
        return held
    lengths = examples["length"]
    most_tokens = DEFAULT_HOLDOUT_TOKENS if share is None else np.inf

    def how_many(sizes: NDArray[Any], among: int) -> int:
        wanted = int(among * DEFAULT_HOLDOUT + 0.5) if share is None else max(1, round(among * share))
        return min(wanted, among - 1, int(np.searchsorted(np.cumsum(sizes), most_tokens)) + 1)

    firsts = np.flatnonzero(opens_item(records, examples))
    units = unit_numbers(records, examples)
    unit_sizes = np.bincount(units, lengths)
    sizes = np.add.reduceat(lengths, firsts, dtype=np.int64)
    drawn = np.random.RandomState(seed).permutation(len(firsts))  # RandomState's draws are the same in every numpy
    largest = max(2 * min(most_tokens, (share or DEFAULT_HOLDOUT) * sizes.sum()), unit_sizes.max())
    drawn = drawn[sizes[drawn] <= largest]
    has_long_documents = len(firsts) < len(unit_sizes)
    if has_long_documents and (len(firsts) < _FEW_RECORDS or 2 * sizes[drawn].sum() < sizes.sum()):
        return units >= len(unit_sizes) - how_many(unit_sizes[::-1], len(unit_sizes))
    checksums = item_checksums(records)[examples["record"][firsts]]
    chosen = _with_copies(drawn[: how_many(sizes[drawn], len(firsts))], checksums)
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
