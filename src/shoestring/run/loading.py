"""Loading a model's weights into an engine, on every worker."""

import zlib
from pathlib import Path

from shoestring.config import Config
from shoestring.engine.engine import Engine, OptimSpec
from shoestring.engine.heap import MallocPolicy
from shoestring.models.chunked.stack import ChunkedLayeredModel
from shoestring.models.deferring import LazyWeights
from shoestring.models.load import load_model
from shoestring.models.source import ModelSource
from shoestring.models.stack import LayeredModel
from shoestring.parallel.crew import ProcessGroups
from shoestring.planning.forecast import PlanEstimate
from shoestring.planning.hardware import enforce
from shoestring.planning.plan import STORED_DTYPES

_SAMPLED_VALUES = 4096


def load_engine(
    source: ModelSource, estimate: PlanEstimate, config: Config, vocabulary: int, comm: ProcessGroups
) -> tuple[Engine, bool]:
    """Also whether every worker has loaded the same weights."""
    profile, seed = estimate.profile, config.job.seed
    optim_spec = OptimSpec(profile.rule, profile.freeze_schedule, config.syncing, seed) if profile.rule else None
    disk_folder, malloc = (
        Path(estimate.hardware.disk_folder),
        MallocPolicy(estimate.plan.device, estimate.reusable_bytes),
    )
    enforce(estimate.hardware)
    for turn in range(
        max(comm.world.all_gather_object(comm.local_size))
    ):  # so that a machine holds the whole model only once
        with comm.raise_on_all_ranks(), malloc.low_memory():
            if turn == comm.local_rank:
                lazy_weights: LazyWeights = {}
                model = load_model(source, STORED_DTYPES[estimate.plan.precision], vocabulary, seed, lazy_weights)
                kind = ChunkedLayeredModel if profile.structure.bridge else LayeredModel
                layered = kind(model, profile.structure, source.settings.router_loss)
                layered.lazy_weights = lazy_weights
                checksum = _sample_checksum(layered)
                engine = Engine(layered, estimate.plan, comm, optim_spec, disk_folder, malloc)
    comm.connect_pipeline(engine.device)
    return engine, len(set(comm.world.all_gather_object(checksum))) == 1


def _sample_checksum(layered: LayeredModel) -> int:
    """Of the first values of each weight in the embedding, the first block and the head."""
    units, checksum = layered.layout.param_groups, 0
    for name in units[0] + units[1] + units[-1]:
        layered.read(name)
        sample = layered.weights[name].detach().flatten()[:_SAMPLED_VALUES].float().clone()
        checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
    return checksum
