"""shoestring plan: will it fit, where does everything go, and how long will it take."""

import json
from collections.abc import Sequence
from typing import Any

from shoestring.config import Config, Name
from shoestring.models.probe import examine
from shoestring.models.source import Source, find_model
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import Hardware, detect
from shoestring.planning.team import Team, local_workers
from shoestring.run.cadence import most_checkpoints
from shoestring.run.disk_room import disk_shortage, further_checkpoints
from shoestring.run.setup import make_forecast, set_up
from shoestring.run_folder import RunFolder
from shoestring.terminal import note, show

# Stand-ins for what the data would decide.
_SEQ_LEN, _BATCH_TOKENS, _STEPS = 2048, 16384, 1000


def plan(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Forecast:
    """From the model's config alone or, given `data`, exactly as `train` would plan it."""
    config = Config.load(model=model, data=data, **settings)
    source, workers = find_model(config.job.model, config.model), local_workers(config)
    hardware = detect(config.placement, hypothetical=True, local_size=workers, out=config.job.out)
    team = Team.of(config, workers, workers)
    if config.job.data:
        setup = set_up(config, source, hardware, team)
        forecast, checkpoints = setup.forecast, further_checkpoints(setup, setup.forecast.work.steps)
    else:
        forecast = _forecast_without_data(config, source, hardware, team)
        checkpoints = most_checkpoints(config.saving, evaluates=config.data.holdout != 0)
    if shortage := disk_shortage(forecast, config, RunFolder(config.job.out or ".").path, checkpoints):
        note(shortage)
    return forecast


def _forecast_without_data(config: Config, source: Source, hardware: Hardware, team: Team) -> Forecast:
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
