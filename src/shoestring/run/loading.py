"""Loading a model's weights into an engine, on every worker."""

import zlib
from pathlib import Path

from shoestring.config import Config
from shoestring.engine.engine import Engine, Learner
from shoestring.engine.heap import Heap
from shoestring.models.chunked.stack import ChunkedStack
from shoestring.models.deferring import Unread
from shoestring.models.load import load_model
from shoestring.models.source import Source
from shoestring.models.stack import Stack
from shoestring.parallel.crew import Crew
from shoestring.planning.forecast import Forecast
from shoestring.planning.hardware import enforce
from shoestring.planning.plan import STORED_DTYPES

_SAMPLED_VALUES = 4096


def load_engine(source: Source, forecast: Forecast, config: Config, vocabulary: int, crew: Crew) -> tuple[Engine, bool]:
    """Also whether every worker has loaded the same weights."""
    work, seed = forecast.work, config.job.seed
    learner = Learner(work.rule, work.freezer, config.syncing, seed) if work.rule else None
    disk_folder, heap = Path(forecast.hardware.disk_folder), Heap(forecast.plan.device, forecast.reusable_bytes)
    enforce(forecast.hardware)
    for turn in range(max(crew.everyone.share(crew.local_size))):  # so that a machine holds the whole model only once
        with crew.together(), heap.sparing():
            if turn == crew.local_rank:
                unread: Unread = {}
                model = load_model(source, STORED_DTYPES[forecast.plan.precision], vocabulary, seed, unread)
                kind = ChunkedStack if work.anatomy.bridge else Stack
                stack = kind(model, work.anatomy, source.settings.router_loss)
                stack.unread = unread
                checksum = _sample_checksum(stack)
                engine = Engine(stack, forecast.plan, crew, learner, disk_folder, heap)
    crew.connect_pipeline(engine.device)
    return engine, len(set(crew.everyone.share(checksum))) == 1


def _sample_checksum(stack: Stack) -> int:
    """Of the first values of each weight in the embedding, the first block and the head."""
    units, checksum = stack.layout.units, 0
    for name in units[0] + units[1] + units[-1]:
        stack.read(name)
        sample = stack.weights[name].detach().flatten()[:_SAMPLED_VALUES].float().clone()
        checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
    return checksum
