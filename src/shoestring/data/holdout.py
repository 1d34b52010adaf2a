"""Chooses which examples are held out, and keeps their copies out of the training data.

`draw` takes a share of each training source by the seed. `separate` then decontaminates all the sources together.
Both work on the `in_split` masks of the `SourceSplit`s that they are given.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.copies import Copies, find_copies
from shoestring.data.dataset import Examples, Indices, Mask, SourceSplit, group_numbers, item_checksums, opens_item
from shoestring.data.splits import SPLIT_NAMES, Split
from shoestring.errors import UserError

DEFAULT_HOLDOUT = 0.05
DEFAULT_HOLDOUT_TOKENS = 2**17
_FEW_DOCUMENTS = 20
_COPIES_PER_HELD_TOKEN = 3  # At most so many training tokens are given up for each token that was drawn.
_DRAWING_ORDER: tuple[Split, ...] = ("test", "eval")
_RANDOM_STREAM = 2**31  # This keeps these draws apart from those of the epochs and of packing.


def draw(part: SourceSplit, shares: Mapping[Split, float | None], seed: int) -> None:
    """Moves a share of a source's examples from training to each split. A share of None is the capped default."""
    for number, split in enumerate(_DRAWING_ORDER):
        remaining = np.flatnonzero(part.in_split["train"])
        share = shares[split]
        if share:  # The user means a share of the whole source, not of what the first draw has left.
            share = share * len(part.examples) / len(remaining)
        is_drawn = _draw_share(part.examples[remaining], part.cache.records, share, [seed, _RANDOM_STREAM, number])
        drawn = remaining[is_drawn]
        part.in_split["train"][drawn] = False
        part.in_split[split][drawn] = True


def cap(part: SourceSplit) -> None:
    """Keeps only the start of a dataset's own validation split, which can be huge, in whole conversations."""
    lengths = part.examples["length"]
    tokens_before = np.cumsum(lengths) - lengths
    groups = group_numbers(part.cache.records, part.examples)
    last_group = groups[tokens_before < DEFAULT_HOLDOUT_TOKENS][-1]
    part.in_split["eval"] &= groups <= last_group
    unscored = np.count_nonzero(groups > last_group)
    if unscored:
        part.notes.append(f"{unscored:,} later examples not scored, to keep evaluations short; --holdout F scores all")


def separate(
    parts: Sequence[SourceSplit],
    unscored: Sequence[SourceSplit],
    tokenizer: Any,
    *,
    refuse_copies: bool,
    keep_every_source: bool,
) -> None:
    """Leaves no copy or near copy of a held-out example in the training data.

    The copies leave the training data. Where that would cost too much of it, examples that were drawn go back to
    training instead, and data that was given to be held out is refused. `unscored` has the test splits that this run
    does not score. They are kept clean for a later `eval`.
    """
    all_parts = [*parts, *unscored]
    budget_tokens = None
    while True:
        held = _Side(all_parts, ("eval", "test"))
        if not len(held.lengths):
            return
        trained = _Side(all_parts, ("train",))
        copies = find_copies(held.selection, trained.selection, tokenizer)
        if not len(copies.held) and not len(copies.repeated):
            return

        # These masks have shape (held-out examples,).
        is_repeated = held.whole_groups(copies.repeated)
        is_copied = held.whole_groups(copies.held)
        is_drawn = np.array([part.role == "train" for part in all_parts])[held.part_numbers]
        stays_held = ~is_copied & ~is_repeated
        if budget_tokens is None:
            budget_tokens = _COPIES_PER_HELD_TOKEN * int(held.lengths[is_drawn].sum())

        # Data that was given to be held out stays so as a whole, unless that takes most of a training source.
        for number, part in enumerate(all_parts):
            if part.role == "train":
                continue
            with_this_part = stays_held | ((held.part_numbers == number) & ~is_repeated)
            lost_tokens = trained.tokens_by_part(_lost(copies, trained, with_this_part))
            mostly_lost = np.flatnonzero(2 * lost_tokens > trained.tokens_by_part())
            if not len(mostly_lost):
                stays_held = with_this_part
            elif refuse_copies and number < len(parts):
                raise UserError(_refusal(part, parts[mostly_lost[0]]))

        is_undecided = is_drawn & is_copied & ~is_repeated
        stays_held = _within_budget(copies, held, trained, stays_held, is_undecided, budget_tokens, keep_every_source)

        trained.remove(_lost(copies, trained, stays_held))
        for part, released in zip(all_parts, held.remove(~stays_held), strict=True):
            part.released.extend(released.tolist())
            if part.role == "train":
                part.in_split["train"][released] = True

        # What went back to training may be a copy of what is still held out, so it takes another round.
        if stays_held[is_drawn].all():
            return


def trained_on(scored: Sequence[SourceSplit], trained: Sequence[SourceSplit], tokenizer: Any) -> list[Mask]:
    """Returns a mask for each scored part, of its examples that have a copy among the training examples."""
    held = _Side(scored, ("eval",))
    copies = find_copies(held.selection, _Side(trained, ("train",)).selection, tokenizer)
    is_copied = held.whole_groups(np.concatenate([copies.held, copies.repeated]))
    return [is_copied[held.part_numbers == number] for number in range(len(scored))]


class _Side:
    """The held-out or the training examples of several parts, numbered in one sequence.

    `lengths`, `part_numbers`, `groups` and every mask that the methods take or return have one entry for each.
    """

    def __init__(self, parts: Sequence[SourceSplit], splits: Sequence[Split]) -> None:
        self._parts = parts
        self._splits = splits
        self._indices_by_part = []
        self.selection = []
        for part in parts:
            is_on_side = np.any([part.in_split[split] for split in splits], axis=0)
            indices = np.flatnonzero(is_on_side)
            self._indices_by_part.append(indices)
            self.selection.append((part.cache, part.examples[indices]))
        self.lengths = np.concatenate([examples["length"] for _, examples in self.selection])
        self.part_numbers = np.repeat(np.arange(len(parts)), [len(indices) for indices in self._indices_by_part])

    @cached_property
    def groups(self) -> Indices:
        """The examples of one conversation have the same number here, and all others have their own."""
        numbers = []
        first_number = 0
        for cache, examples in self.selection:
            numbers.append(first_number + group_numbers(cache.records, examples))
            first_number += len(examples)
        return np.concatenate(numbers)

    def whole_groups(self, examples: Indices) -> Mask:
        """Marks the numbered examples, and the other examples of their conversations."""
        is_group_marked = np.zeros(len(self.lengths), bool)
        is_group_marked[self.groups[examples]] = True
        return is_group_marked[self.groups]

    def tokens_by_part(self, is_counted: Mask | slice = slice(None)) -> NDArray[Any]:
        """Returns the tokens of the marked examples, with shape (parts,)."""
        return np.bincount(self.part_numbers[is_counted], self.lengths[is_counted], minlength=len(self._parts))

    def remove(self, is_removed: Mask) -> list[Indices]:
        """Takes the marked examples out of their splits, and returns their indices within each part."""
        removed_by_part = []
        for number, part in enumerate(self._parts):
            removed = self._indices_by_part[number][is_removed[self.part_numbers == number]]
            for split in self._splits:
                part.in_split[split][removed] = False
            removed_by_part.append(removed)
        return removed_by_part


def _lost(copies: Copies, trained: _Side, stays_held: Mask) -> Mask:
    """Marks the training examples that must go if the marked examples stay held out."""
    return trained.whole_groups(copies.trained_copies_of(stays_held))


def _within_budget(
    copies: Copies,
    held: _Side,
    trained: _Side,
    stays_held: Mask,
    is_undecided: Mask,
    budget_tokens: int,
    keep_every_source: bool,
) -> Mask:
    """Adds to `stays_held` as many undecided examples as can be held out without losing too much training data."""
    copies_per_hash = np.bincount(copies.trained_hash_ids)
    most_copies_per_group = np.zeros(len(held.lengths), np.int64)
    np.maximum.at(most_copies_per_group, held.groups[copies.held], copies_per_hash[copies.held_hash_ids])

    # Groups with the fewest copies come first. Among equals the last ones do, so that a text's end stays in one piece.
    candidates = np.unique(held.groups[is_undecided])[::-1]
    candidates = candidates[np.argsort(most_copies_per_group[candidates], kind="stable")]

    def holding(count: int) -> Mask:
        return stays_held | np.isin(held.groups, candidates[:count])

    def tokens_left_by_part(count: int) -> NDArray[Any]:
        return trained.tokens_by_part(~_lost(copies, trained, holding(count)))

    tokens_before = tokens_left_by_part(0)

    def costs_too_much(count: int) -> bool:
        tokens_left = tokens_left_by_part(count)
        empties_a_source = ((tokens_left == 0) & (tokens_before > 0)).any()
        if keep_every_source and empties_a_source:
            return True
        lost_tokens = tokens_before.sum() - tokens_left.sum()
        if lost_tokens > tokens_left.sum():
            return True
        # One group may exceed the budget, so that something is held out.
        return bool(count > 1 and lost_tokens > budget_tokens)

    if not costs_too_much(len(candidates)):
        return holding(len(candidates))
    # The cost only grows with the count, so a binary search finds how many counts are affordable.
    counts = range(1, len(candidates) + 1)
    return holding(bisect_left(counts, True, key=costs_too_much))


def _refusal(given: SourceSplit, trained: SourceSplit) -> str:
    is_own_split = given.name == trained.name and given.cache.files[0].name != trained.cache.files[0].name
    if is_own_split:
        return (
            f"The {SPLIT_NAMES[given.role]} split of {given.name} holds most of its training split, "
            "so its score would not be a held-out one. Name the training files themselves, or add --holdout 0."
        )
    data_flag = "--eval-data" if given.role == "eval" else "--test-data"
    share_flag = "--holdout" if given.role == "eval" else "--test-holdout"
    return (
        f"{data_flag} {given.name} is a copy of most or all of {trained.name}, which is trained on, so its score "
        f"would not be a held-out one. Name other data, or hold a share out with {share_flag} 0.05 instead."
    )


def _draw_share(examples: Examples, records: NDArray[Any], share: float | None, seed: list[int]) -> Mask:
    """Marks whole items drawn by the seed, or the end of the text where documents are too few or too long for that."""
    if share == 0 or len(examples) < 2:
        return np.zeros(len(examples), bool)
    most_tokens = DEFAULT_HOLDOUT_TOKENS if share is None else np.inf

    def count_to_take(candidate_tokens: NDArray[Any], total: int) -> int:
        """Returns how many of the candidates, taken in order, make the share of `total`. One is left to train on."""
        wanted = int(total * DEFAULT_HOLDOUT + 0.5) if share is None else max(1, round(total * share))
        reaching_the_cap = int(np.searchsorted(np.cumsum(candidate_tokens), most_tokens)) + 1
        return min(wanted, total - 1, reaching_the_cap)

    groups = group_numbers(records, examples)  # (examples,)
    group_tokens = np.bincount(groups, examples["length"])  # (groups,)
    first_examples = np.flatnonzero(opens_item(records, examples))  # (items,)
    item_tokens = np.add.reduceat(examples["length"], first_examples, dtype=np.int64)  # (items,)
    item_count = len(first_examples)

    # An item that is over twice the size of the whole draw is no candidate.
    wanted_tokens = min(most_tokens, (share or DEFAULT_HOLDOUT) * item_tokens.sum())
    largest_item_tokens = max(2 * wanted_tokens, group_tokens.max())
    shuffled = np.random.RandomState(seed).permutation(item_count)  # RandomState draws the same in every numpy.
    candidates = shuffled[item_tokens[shuffled] <= largest_item_tokens]

    has_cut_documents = item_count < len(group_tokens)
    is_mostly_too_long = 2 * item_tokens[candidates].sum() < item_tokens.sum()
    if has_cut_documents and (item_count < _FEW_DOCUMENTS or is_mostly_too_long):
        last_groups = count_to_take(group_tokens[::-1], len(group_tokens))
        return groups >= len(group_tokens) - last_groups

    drawn = candidates[: count_to_take(item_tokens[candidates], item_count)]
    checksums = item_checksums(records)[examples["record"][first_examples]]
    examples_per_item = np.diff(first_examples, append=len(examples))
    return np.repeat(_with_duplicates(drawn, checksums), examples_per_item)


def _with_duplicates(drawn: NDArray[Any], checksums: NDArray[np.uint32]) -> Mask:
    """Marks about as many items as were drawn, each with all of its exact duplicates.

    `drawn` has the numbers of the items in the order of the draw. `checksums` and the result have shape (items,).
    """
    # A text is one distinct checksum. These two have shape (drawn texts,), as `occurrences` has below.
    texts, first_drawn_at = np.unique(checksums[drawn], return_index=True)

    # A lookup table of the checksums' top 20 bits rules out nearly every item, far more quickly than a sort.
    maybe_duplicates = np.flatnonzero(np.isin(checksums >> 12, texts >> 12, kind="table"))
    duplicates = maybe_duplicates[np.isin(checksums[maybe_duplicates], texts)]
    _, occurrences = np.unique(checksums[duplicates], return_counts=True)

    # A text that would fill the draw by itself is passed over, unless it is the rarest and at most half of the data.
    rarest = occurrences.min(initial=len(checksums))
    most_occurrences = max(len(drawn), min(rarest, len(checksums) // 2))
    order = np.argsort(first_drawn_at)
    order = order[occurrences[order] <= most_occurrences]

    items_before = np.cumsum(occurrences[order]) - occurrences[order]
    taken_texts = texts[order[items_before < len(drawn)]]
    is_held = np.zeros(len(checksums), bool)
    is_held[duplicates[np.isin(checksums[duplicates], taken_texts)]] = True
    if is_held.all():  # Something must be left to train on.
        is_held[checksums == taken_texts[-1]] = False
    return is_held
