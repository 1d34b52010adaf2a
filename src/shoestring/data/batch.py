"""The rows of one optimizer step, as the engine receives them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
