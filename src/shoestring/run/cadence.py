"""How often a run evaluates and saves, unless it is told."""

from shoestring.config.sections import Saving
from shoestring.run.setup import Setup

_FEWEST_STEPS_APART = 25
_SAVE_INTERVAL_SECONDS = 15 * 60
_TRAINING_TO_SAVING = 10


def eval_every(setup: Setup) -> int:
    """By default up to five evaluations, or more for a loss target, in about a tenth of the training time at most."""
    saving, work = setup.config.saving, setup.forecast.work
    affordable = 3 * sum(map(len, setup.held_out.values())) // work.rows + 1
    default = affordable if saving.stop_at_loss else max(affordable, -(-work.steps // 5), _FEWEST_STEPS_APART)
    return saving.eval_every or default


def most_checkpoints(saving: Saving, evaluates: bool) -> int:
    """On the disk at once: the newest, the best, and the one being written before the oldest goes."""
    return saving.keep + evaluates + 1 if saving.keep else 0


def save_interval_seconds(saving: Saving, last_save_seconds: float = 0.0) -> float:
    """By default it grows where saving is slow: over a slow link, one save can take longer than the usual interval."""
    return saving.save_interval or max(_SAVE_INTERVAL_SECONDS, _TRAINING_TO_SAVING * last_save_seconds)
