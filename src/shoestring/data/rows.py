"""Rows of examples, and the batch of any step as a function of the data, the seed and the step."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoestring.data.batch import IGNORE_INDEX, Batch
from shoestring.data.cache import TokenCache
from shoestring.data.encoding import IGNORED_BIT
from shoestring.data.examples import Examples, SourceSplit
from shoestring.data.packing import Indices
from shoestring.errors import UserError

_NARROWEST_TOKENS = 32


def example_tokens(stores: Sequence[TokenCache], example: Any) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """An example's ids, and whether each is a prediction target."""
    number, _, start, length, context, bos = example.item()
    stored = stores[number].tokens[start : start + length - bos]
    if bos:
        stored = np.concatenate([np.array(stores[number].bos, np.uint32), stored])
    scored = stored < IGNORED_BIT
    scored[: max(1, context)] = False
    return (stored & ~IGNORED_BIT).astype(np.int64), scored


@dataclass(frozen=True)
class PackedDataset:
    stores: Sequence[TokenCache]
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
                tokens, scored = example_tokens(self.stores, example)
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
