"""shoestring plan: will it fit, where does everything go, and how long will it take."""

import json
import shutil
from collections.abc import Sequence
from typing import Any

from shoestring.atomic import nearest_existing
from shoestring.config import Config, Name
from shoestring.models.probe import examine
from shoestring.models.source import find_model
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import detect
from shoestring.planning.team import Team, local_workers
from shoestring.run.cadence import most_checkpoints
from shoestring.run.setup import make_forecast, set_up
from shoestring.run_folder import RunFolder
from shoestring.terminal import note, show, size

# Stand-ins for what the data would decide.
_SEQ_LEN, _BATCH_TOKENS, _STEPS = 2048, 16384, 1000


def plan(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Forecast:
    """From the model's config alone or, given `data`, exactly as `train` would plan it."""
    config = Config.load(model=model, data=data, **settings)
    forecast = _forecast(config)
    work, free_bytes = forecast.work, shutil.disk_usage(nearest_existing(RunFolder(config.job.out or ".").path)).free
    checkpoints = most_checkpoints(config.saving, evaluates=config.data.holdout != 0)
    if (folder_bytes := checkpoints * work.checkpoint_bytes + work.weight_bytes) > free_bytes:
        note(
            f"The run folder takes up to {size(folder_bytes)} with --keep {config.saving.keep}, "
            f"and this disk has {size(free_bytes)} free."
        )
    return forecast


def _forecast(config: Config) -> Forecast:
    source = find_model(config.job.model, config.model)
    workers = local_workers(config)
    hardware = detect(config.placement, hypothetical=True, local_size=workers, out=config.job.out)
    team = Team.of(config, workers, workers)
    if config.job.data:
        return set_up(config, source, hardware, team).forecast
    anatomy, batch_tokens = examine(source), config.data.batch_tokens or _BATCH_TOKENS
    seq_len = config.data.seq_len or min(_SEQ_LEN, source.context_tokens or _SEQ_LEN, batch_tokens)
    return make_forecast(
        config,
        source,
        anatomy,
        hardware,
        team,
        rows=max(1, batch_tokens // seq_len),
        seq_len=seq_len,
        packed=anatomy.packs and config.data.pack,
        steps=config.learning.steps or _STEPS,
    )


def display(forecast: Forecast, as_json: bool) -> None:
    if as_json:
        show(json.dumps(forecast.as_json()))
    else:
        show("\n".join([*forecast.lines(), "It fits." if forecast.fits else forecast.refusal()]))
