"""What to do about gradients that are not finite: lower fp16's loss scale, and give up if that cannot help."""

from dataclasses import dataclass, replace
from typing import Self

FIRST_FP16_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000
_MOST_HOPELESS_STEPS = 5


@dataclass(frozen=True)
class Guard:
    loss_scale: float = 1.0
    dynamic: bool = False
    clean_steps: int = 0  # since the last skip or growth
    hopeless_steps: int = 0  # skips in a row that no lower scale would have avoided
    skipped_steps: int = 0

    @classmethod
    def for_compute(cls, compute: str, fixed_scale: float | None = None) -> Self:
        return cls(fixed_scale or FIRST_FP16_SCALE, dynamic=not fixed_scale) if compute == "fp16" else cls()

    @property
    def gave_up(self) -> bool:
        return self.hopeless_steps >= _MOST_HOPELESS_STEPS

    def after(self, skipped: bool, finite_loss: bool) -> Self:
        if not skipped:
            grows = self.dynamic and self.clean_steps + 1 >= _STEPS_BEFORE_GROWTH
            scale, clean_steps = (self.loss_scale * 2, 0) if grows else (self.loss_scale, self.clean_steps + 1)
            return replace(self, loss_scale=scale, clean_steps=clean_steps, hopeless_steps=0)
        can_lower = self.dynamic and self.loss_scale > 1 and finite_loss
        return replace(
            self,
            loss_scale=self.loss_scale / 2 if can_lower else self.loss_scale,
            clean_steps=0,
            hopeless_steps=self.hopeless_steps + (not can_lower),
            skipped_steps=self.skipped_steps + 1,
        )
