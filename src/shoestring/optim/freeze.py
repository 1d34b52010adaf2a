"""Which weights are frozen at a step: a function of the seed and the step, the same on every worker."""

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

_SMALLEST_FROZEN_MATRIX = 32768  # values


@dataclass(frozen=True)
class FreezeSchedule:
    settings: FreezeConfig
    param_groups: Sequence[Mapping[str, Sequence[int]]]  # the shapes in the embedding, each block and the head
    fixed: frozenset[str]  # by the model itself
    seed: int
    exempt: frozenset[str] = frozenset()  # embeddings that lie between blocks, as a chunked model's do

    @cached_property
    def never_trained(self) -> frozenset[str]:
        """These have no optimizer state."""
        names = [name for unit in self.param_groups for name in unit]
        frozen = set(self.fixed) | (self._draw(0) if self.settings.freeze == "static" else set())
        for pattern in self.settings.freeze_names:
            if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
                example = names[len(names) // 2]
                raise UserError(f"--freeze-names {pattern} matches no weight. They have names such as {example}.")
            frozen.update(matches)
        if frozen.issuperset(names):
            raise UserError("Every weight is frozen, so there is nothing to train.")
        return frozenset(frozen)

    @property
    def redraws(self) -> bool:
        return self.settings.freeze in ("random", "blocks")

    def is_new_at(self, steps_done: int) -> bool:
        return (
            steps_done % self.settings.freeze_every == 0
            if self.redraws
            else steps_done == 0 and bool(self.never_trained)
        )

    def frozen_at(self, steps_done: int) -> frozenset[str]:
        drawn = self._draw(steps_done // self.settings.freeze_every) if self.redraws else set()
        return self.never_trained | drawn

    def summary_at(self, steps_done: int) -> dict[str, Any]:
        """The totals, and the frozen share of each unit."""
        names = self.frozen_at(steps_done)
        sizes = [sum(map(math.prod, unit.values())) for unit in self.param_groups]
        frozen = [sum(math.prod(shape) for name, shape in unit.items() if name in names) for unit in self.param_groups]
        return {
            "active_parameters": sum(sizes) - sum(frozen),
            "frozen_parameters": sum(frozen),
            "frozen_shares": [round(part / max(1, whole), 3) for part, whole in zip(frozen, sizes, strict=True)],
        }

    def _draw(self, number: int) -> set[str]:
        settings, blocks = self.settings, [unit for unit in self.param_groups[1:-1] if self.exempt.isdisjoint(unit)]
        lots = random.Random(derive_seed(self.seed, number, "freezing"))
        if settings.freeze == "blocks":
            trainable = [block for block in blocks if block.keys() - self.never_trained]
            resting = lots.sample(trainable, max(0, len(trainable) - settings.train_blocks))
            return {name for block in resting for name in block}
        inner, frozen = blocks[1:-1], set[str]()
        for place, block in enumerate(inner):
            chance = settings.freeze_first + (settings.freeze_last - settings.freeze_first) * place / max(
                1, len(inner) - 1
            )
            large = (
                name for name, shape in block.items() if len(shape) > 1 and math.prod(shape) >= _SMALLEST_FROZEN_MATRIX
            )
            frozen.update(name for name in large if lots.random() < chance)
        return frozen
