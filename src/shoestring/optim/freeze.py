"""Which weights are frozen at each step.

The answer is a function of the seed and the step, so every rank and every resumed run agrees without being told.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from shoestring.config.settings import FreezeConfig
from shoestring.errors import UserError
from shoestring.optim.quantize import derive_seed

_MIN_FROZEN_MATRIX_VALUES = 32768

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class FreezeSchedule:
    settings: FreezeConfig
    param_groups: Sequence[Shapes]  # These are the embedding, each block and the head.
    fixed: frozenset[str]  # The model itself freezes these.
    seed: int
    exempt: frozenset[str] = frozenset()  # No draw takes these embeddings, which a chunked model has between blocks.

    @cached_property
    def never_trained(self) -> frozenset[str]:
        """The weights that are frozen for the whole run, and so have no optimizer state."""
        names = [name for group in self.param_groups for name in group]
        frozen = set(self.fixed)
        if self.settings.freeze == "static":
            frozen |= self._draw(0)
        for pattern in self.settings.freeze_names:
            matches = [name for name in names if fnmatchcase(name, pattern)]
            if not matches:
                example = names[len(names) // 2]
                raise UserError(f"--freeze-names {pattern} matches no weight. They have names such as {example}.")
            frozen.update(matches)
        if frozen.issuperset(names):
            raise UserError("Every weight is frozen, so there is nothing to train.")
        return frozenset(frozen)

    @property
    def redraws(self) -> bool:
        """Whether the frozen weights change during the run."""
        return self.settings.freeze in ("random", "blocks")

    def is_new_at(self, steps_done: int) -> bool:
        """Whether a new set of frozen weights takes effect at this step."""
        if self.redraws:
            return steps_done % self.settings.freeze_every == 0
        return steps_done == 0 and bool(self.never_trained)

    def frozen_at(self, steps_done: int) -> frozenset[str]:
        if not self.redraws:
            return self.never_trained
        return self.never_trained | self._draw(steps_done // self.settings.freeze_every)

    def summary_at(self, steps_done: int) -> dict[str, Any]:
        """Returns the counts of parameters, and the frozen share of each parameter group, for `metrics.jsonl`."""
        frozen_names = self.frozen_at(steps_done)
        sizes = []
        frozen_sizes = []
        for group in self.param_groups:
            sizes.append(sum(math.prod(shape) for shape in group.values()))
            frozen_sizes.append(sum(math.prod(shape) for name, shape in group.items() if name in frozen_names))
        shares = [round(frozen / max(1, size), 3) for frozen, size in zip(frozen_sizes, sizes, strict=True)]
        return {
            "active_parameters": sum(sizes) - sum(frozen_sizes),
            "frozen_parameters": sum(frozen_sizes),
            "frozen_shares": shares,
        }

    def _draw(self, draw_number: int) -> set[str]:
        rng = random.Random(derive_seed(self.seed, draw_number, "freezing"))
        blocks = [group for group in self.param_groups[1:-1] if self.exempt.isdisjoint(group)]
        if self.settings.freeze == "blocks":
            return self._draw_blocks(blocks, rng)
        return self._draw_matrices(blocks[1:-1], rng)

    def _draw_blocks(self, blocks: Sequence[Shapes], rng: random.Random) -> set[str]:
        """Freezes all the blocks but a few, as LISA does."""
        trainable = [block for block in blocks if not self.never_trained.issuperset(block)]
        num_frozen = max(0, len(trainable) - self.settings.train_blocks)
        return {name for block in rng.sample(trainable, num_frozen) for name in block}

    def _draw_matrices(self, blocks: Sequence[Shapes], rng: random.Random) -> set[str]:
        """Freezes each large matrix with a probability that changes linearly from the first block to the last."""
        first = self.settings.freeze_first
        last = self.settings.freeze_last
        frozen = set()
        for index, block in enumerate(blocks):
            probability = first + (last - first) * index / max(1, len(blocks) - 1)
            for name, shape in block.items():
                if len(shape) < 2 or math.prod(shape) < _MIN_FROZEN_MATRIX_VALUES:
                    continue
                if rng.random() < probability:
                    frozen.add(name)
        return frozen
