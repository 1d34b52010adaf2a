"""How often a run evaluates and saves, unless it is told."""

from shoestring.config.sections import CheckpointConfig
from shoestring.run.setup import RunContext

_FEWEST_STEPS_APART = 25
_SAVE_INTERVAL_SECONDS = 15 * 60
_TRAINING_TO_SAVING = 10


def eval_every(setup: RunContext) -> int:
    """By default up to five evaluations, or more for a loss target, in about a tenth of the training time at most."""
    saving, profile = setup.config.saving, setup.estimate.profile
    affordable = 3 * sum(map(len, setup.held_out.values())) // profile.rows + 1
    default = affordable if saving.stop_at_loss else max(affordable, -(-profile.steps // 5), _FEWEST_STEPS_APART)
    return saving.eval_every or default


def most_checkpoints(saving: CheckpointConfig, evaluates: bool) -> int:
    """On the disk at once: the newest, the best, and the one being written before the oldest goes."""
    return saving.keep + evaluates + 1 if saving.keep else 0


def save_interval_seconds(saving: CheckpointConfig, last_save_seconds: float = 0.0) -> float:
    """By default it grows where saving is slow: over a slow link, one save can take longer than the usual interval."""
    return saving.save_interval or max(_SAVE_INTERVAL_SECONDS, _TRAINING_TO_SAVING * last_save_seconds)
