"""The learning rate of a step, by the conventions of transformers."""

import math

from shoestring.config.sections import OptimizerConfig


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
