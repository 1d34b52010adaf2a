"""shoestring plan: will it fit, where does everything go, and how long will it take."""

import json
from collections.abc import Sequence
from typing import Any

from shoestring.config import Config, Name
from shoestring.models.probe import examine
from shoestring.models.source import find_model
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import detect
from shoestring.planning.planner import choose_numbers, make_plan
from shoestring.planning.team import Team, local_workers
from shoestring.planning.workload import Workload
from shoestring.run.setup import set_up
from shoestring.terminal import show

# Stand-ins for what the data would decide.
_SEQ_LEN, _BATCH_TOKENS, _STEPS = 2048, 16384, 1000


def plan(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Forecast:
    """From the model's config alone or, given `data`, exactly as `train` would plan it."""
    config = Config.load(model=model, data=data, **settings)
    source = find_model(config.job.model, config.model)
    workers = local_workers(config)
    if config.job.data:
        return set_up(config, source, workers, workers, hypothetical=True).forecast
    hardware, anatomy = detect(config.placement, hypothetical=True, out=config.job.out), examine(source)
    precision, compute = choose_numbers(config.numbers, hardware)
    batch_tokens = config.data.batch_tokens or _BATCH_TOKENS
    seq_len = config.data.seq_len or min(_SEQ_LEN, source.context_tokens or _SEQ_LEN, batch_tokens)
    work = Workload.of(
        source,
        0,
        anatomy,
        config,
        precision,
        Team.of(config, workers, workers),
        rows=max(1, batch_tokens // seq_len),
        seq_len=seq_len,
        packed=anatomy.packs and config.data.pack,
        steps=config.learning.steps or _STEPS,
    )
    return Forecast(work, hardware, config.placement, make_plan(work, hardware, config.placement, compute))


def display(forecast: Forecast, as_json: bool) -> None:
    if as_json:
        show(json.dumps(forecast.as_json()))
    else:
        show("\n".join([*forecast.lines(), "It fits." if forecast.fits else forecast.refusal()]))
