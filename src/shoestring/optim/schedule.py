"""The two numbers that change from step to step: the learning rate, and fp16's loss scale.

The rate is a function of the step alone, by the conventions of transformers. The loss scale follows from which steps
were skipped, so it is saved with each checkpoint.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from shoestring.config.settings import OptimizerConfig

FIRST_FP16_SCALE = 2.0**16
_GROWTH_INTERVAL_STEPS = 1000
_MAX_CONSECUTIVE_NONFINITE = 5


def learning_rate(config: OptimizerConfig, steps_done: int) -> float:
    assert config.lr is not None and config.steps is not None and config.warmup is not None, "defaults are unresolved"
    if steps_done < config.warmup:
        if config.warmup_shape == "log":  # This is DeepSpeed's warm-up.
            return config.lr * math.log(steps_done + 1) / math.log(max(2, config.warmup))
        return config.lr * steps_done / config.warmup

    total_steps = config.schedule_steps or config.steps
    decay_steps = max(1, total_steps - config.warmup)
    progress = min(1, (steps_done - config.warmup) / decay_steps)
    factor = _decay_factor(config, progress)
    return config.lr * (factor + config.final_lr_share * (1 - factor))


def _decay_factor(config: OptimizerConfig, progress: float) -> float:
    """Returns 1 for the peak rate and 0 for the final one. `progress` runs from 0 to 1 after the warm-up."""
    match config.schedule:
        case "constant":
            return 1.0
        case "linear":
            return 1 - progress
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "cosine-restarts":
            if progress == 1:
                return 0.0
            cycle_progress = (progress * config.cycles) % 1
            return (1 + math.cos(math.pi * cycle_progress)) / 2
        case "polynomial":
            return (1 - progress) ** config.power


@dataclass(frozen=True)
class LossScaler:
    """Dynamic loss scaling for fp16. In every precision, it also counts skipped steps and says when to give up."""

    loss_scale: float = 1.0
    dynamic: bool = False
    clean_steps: int = 0  # These are the steps since the last skip or growth.
    consecutive_nonfinite: int = 0  # These are the skips in a row that no lower scale would have avoided.
    skipped_steps: int = 0

    @classmethod
    def for_compute(cls, compute: str, fixed_scale: float | None = None) -> Self:
        if compute != "fp16":
            return cls()
        if fixed_scale:
            return cls(fixed_scale)
        return cls(FIRST_FP16_SCALE, dynamic=True)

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
        return self.consecutive_nonfinite >= _MAX_CONSECUTIVE_NONFINITE

    def after(self, skipped: bool, finite_loss: bool) -> Self:
        """Returns the state for the next step. `skipped` says whether any gradient of this step was not finite."""
        return self._after_skipped_step(finite_loss) if skipped else self._after_clean_step()

    def _after_clean_step(self) -> Self:
        clean_steps = self.clean_steps + 1
        if self.dynamic and clean_steps >= _GROWTH_INTERVAL_STEPS:
            return replace(self, loss_scale=self.loss_scale * 2, clean_steps=0, consecutive_nonfinite=0)
        return replace(self, clean_steps=clean_steps, consecutive_nonfinite=0)

    def _after_skipped_step(self, finite_loss: bool) -> Self:
        counted = replace(self, clean_steps=0, skipped_steps=self.skipped_steps + 1)
        # The scale applies only to backward, so a lower one cannot mend a loss that is itself not finite.
        if self.dynamic and self.loss_scale > 1 and finite_loss:
            return replace(counted, loss_scale=self.loss_scale / 2)
        return replace(counted, consecutive_nonfinite=self.consecutive_nonfinite + 1)
