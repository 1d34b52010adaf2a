"""What to do about gradients that are not finite: lower fp16's loss scale, and give up if that cannot help.

The learning rate of a step, by the conventions of transformers.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from shoestring.config.settings import OptimizerConfig


def learning_rate(learning: OptimizerConfig, steps_done: int) -> float:
    assert learning.lr is not None and learning.steps is not None and learning.warmup is not None, "not settled"
    if steps_done < learning.warmup:
        if learning.warmup_shape == "log":  # as DeepSpeed's
            return learning.lr * math.log(steps_done + 1) / math.log(max(2, learning.warmup))
        return learning.lr * steps_done / learning.warmup
    progress = min(
        1, (steps_done - learning.warmup) / max(1, (learning.schedule_steps or learning.steps) - learning.warmup)
    )
    match learning.schedule:
        case "constant":
            share = 1.0
        case "linear":
            share = 1 - progress
        case "cosine":
            share = (1 + math.cos(math.pi * progress)) / 2
        case "cosine-restarts":
            share = (1 + math.cos(math.pi * (progress * learning.cycles % 1))) / 2 * (progress < 1)
        case "polynomial":
            share = (1 - progress) ** learning.power
    return learning.lr * (share + learning.final_lr_share * (1 - share))


FIRST_FP16_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000
_MOST_HOPELESS_STEPS = 5


@dataclass(frozen=True)
class LossScaler:
    loss_scale: float = 1.0
    dynamic: bool = False
    clean_steps: int = 0  # since the last skip or growth
    consecutive_nonfinite: int = 0  # skips in a row that no lower scale would have avoided
    skipped_steps: int = 0

    @classmethod
    def for_compute(cls, compute: str, fixed_scale: float | None = None) -> Self:
        return cls(fixed_scale or FIRST_FP16_SCALE, dynamic=not fixed_scale) if compute == "fp16" else cls()

    def as_saved(self) -> dict[str, Any]:
        """Returns the state as a checkpoint's manifest records it, where one field has another name."""
        saved = asdict(self)
        saved["hopeless_steps"] = saved.pop("consecutive_nonfinite")
        return saved

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        fields = dict(saved)
        fields["consecutive_nonfinite"] = fields.pop("hopeless_steps")
        return cls(**fields)

    @property
    def diverged(self) -> bool:
        return self.consecutive_nonfinite >= _MOST_HOPELESS_STEPS

    def after(self, skipped: bool, finite_loss: bool) -> Self:
        if not skipped:
            grows = self.dynamic and self.clean_steps + 1 >= _STEPS_BEFORE_GROWTH
            scale, clean_steps = (self.loss_scale * 2, 0) if grows else (self.loss_scale, self.clean_steps + 1)
            return replace(self, loss_scale=scale, clean_steps=clean_steps, consecutive_nonfinite=0)
        can_lower = self.dynamic and self.loss_scale > 1 and finite_loss
        return replace(
            self,
            loss_scale=self.loss_scale / 2 if can_lower else self.loss_scale,
            clean_steps=0,
            consecutive_nonfinite=self.consecutive_nonfinite + (not can_lower),
            skipped_steps=self.skipped_steps + 1,
        )
