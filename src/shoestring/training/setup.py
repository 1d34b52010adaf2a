"""Loading a model's weights into an engine, on every worker.

Everything that is worked out before any weight loads.
"""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from shoestring.config import Config
from shoestring.data.cache import TokenCache
from shoestring.data.corpus import Corpus, prepare
from shoestring.data.dataset import BatchSampler, PackedDataset
from shoestring.data.tokenize import IGNORED_BIT
from shoestring.device import MallocPolicy
from shoestring.distributed.compressed_sync import SyncMethod
from shoestring.distributed.groups import ProcessGroups
from shoestring.engine.engine import Engine, OptimSpec
from shoestring.errors import UserError
from shoestring.modeling.layered import LayeredModel
from shoestring.modeling.lazy_load import LazyWeights
from shoestring.modeling.load import load_model
from shoestring.modeling.probe import probe_model
from shoestring.modeling.resolve import ModelSource, load_tokenizer
from shoestring.models.chunked.layered import ChunkedLayeredModel
from shoestring.optim.freeze import FreezeSchedule
from shoestring.optim.rules import UpdateRule
from shoestring.planner.hardware import Hardware, detect, enforce
from shoestring.planner.plan import STORED_DTYPES, ParallelDims
from shoestring.planner.profile import BatchShape, ModelProfile, Workload
from shoestring.planner.report import PlanEstimate
from shoestring.planner.search import choose_numbers, make_plan

_SMALL_EPOCH_STEPS = 100
_RATE_TIMES_WIDTH = 0.06  # 1e-4 for a 135M model, 1.5e-5 for an 8B one


@dataclass(frozen=True)
class RunContext:
    config: Config  # settled: every default that follows the data or the machine has its value
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    vocabulary: int  # rows that the embeddings must have
    corpus: Corpus
    batches: BatchSampler
    held_out: dict[str, PackedDataset]
    test: dict[str, PackedDataset]
    estimate: PlanEstimate
    optim_spec: OptimSpec

    @property
    def steps(self) -> int:
        return self.config.learning.steps or 0


def gather_hardware(config: Config, comm: ProcessGroups) -> tuple[Hardware, ParallelDims]:
    """What every machine can do and the smallest can hold, so that all workers come to the same plan."""
    local_sizes = comm.world.all_gather_object(comm.local_size)
    with comm.raise_on_all_ranks():
        parallel_dims = ParallelDims.of(config, len(comm.world), local_sizes[0])
        own = detect(config.placement, False, comm.local_size, config.job.out)
    machines = comm.world.all_gather_object(asdict(own))
    least: dict[str, Any] = {
        name: min(machine[name] for machine in machines) for name, value in vars(own).items() if isinstance(value, int)
    }
    for name in ("host_budget_bytes", "disk_budget_bytes"):  # a machine's workers divide these among them
        shares = (machine[name] // size for machine, size in zip(machines, local_sizes, strict=True))
        least[name] = min(shares) * parallel_dims.local_size
    return replace(own, **least), parallel_dims


def set_up(
    config: Config, source: ModelSource, hardware: Hardware, parallel_dims: ParallelDims, resuming: bool = False
) -> RunContext:
    tokenizer = load_tokenizer(source)
    corpus = prepare(
        config.job.data,
        tokenizer,
        config.data,
        seed=config.job.seed,
        context_tokens=source.context_tokens,
        refuse_copies=not resuming,
    )
    if not resuming and config.job.out and (hidden := corpus.hidden_by(config.job.out)):
        raise UserError(
            f"--out {config.job.out} holds some of the data, such as {hidden}, and a run folder is never read as data. "
            "Give --out a new folder."
        )
    vocabulary = needed_vocabulary(source, tokenizer, [part.cache for part in corpus.parts])
    structure = probe_model(source)
    batches = corpus.batches(structure.supports_packing)
    if (
        config.syncing.sync != "exact" and batches.rows < parallel_dims.replicas
    ):  # an idle one would dilute the others' mean
        raise UserError(
            f"--sync {config.syncing.sync} needs a row a step for each of the {parallel_dims.replicas} replicas. "
            f"Set --batch-tokens {parallel_dims.replicas * corpus.seq_len} or more."
        )
    epochs = config.learning.epochs or (2 if batches.steps_per_epoch < _SMALL_EPOCH_STEPS else 1)
    profile = ModelProfile.of(source, structure, vocabulary)
    optim_spec = make_optim_spec(config, profile)
    batch = BatchShape(batches.rows, corpus.seq_len, batches.packed)
    steps = config.learning.steps or epochs * batches.steps_per_epoch
    estimate = make_estimate(config, profile, batch, hardware, parallel_dims, optim_spec, steps)
    held_out, cap = corpus.held_out("eval", structure.supports_packing), config.saving.eval_rows
    held_out = {name: replace(rows, edges=rows.edges[: cap and cap + 1]) for name, rows in held_out.items()}
    test = corpus.held_out("test", structure.supports_packing)
    return RunContext(
        resolve_defaults(config, estimate),
        source,
        tokenizer,
        vocabulary,
        corpus,
        batches,
        held_out,
        test,
        estimate,
        optim_spec,
    )


def make_optim_spec(config: Config, profile: ModelProfile) -> OptimSpec:
    """Builds the update rule and the freeze schedule. The planner prices them, and the engine applies them."""
    freeze_schedule = FreezeSchedule(
        config.freezing, profile.shapes, profile.fixed, config.job.seed, exempt=profile.structure.bridge
    )
    return OptimSpec.of(config, UpdateRule.of(config.learning), freeze_schedule)


def make_estimate(
    config: Config,
    profile: ModelProfile,
    batch: BatchShape,
    hardware: Hardware,
    parallel_dims: ParallelDims,
    optim_spec: OptimSpec | None = None,
    steps: int = 0,
) -> PlanEstimate:
    """Plans so many steps of that shape. With no `optim_spec`, the model is only evaluated."""
    precision, compute = choose_numbers(config.numbers, hardware, profile.family)
    workload = Workload(
        model=profile,
        batch=batch,
        precision=precision,
        parallel_dims=parallel_dims,
        steps=steps,
        rule=optim_spec.rule if optim_spec else None,
        freeze_schedule=optim_spec.freeze_schedule if optim_spec else None,
        compresses_sync=SyncMethod.of(config.syncing) is not None,
    )
    plan = make_plan(workload, hardware, config.placement, compute)
    return PlanEstimate(workload, hardware, config.placement, plan)


def needed_vocabulary(source: ModelSource, tokenizer: PreTrainedTokenizerBase, stores: Sequence[TokenCache]) -> int:
    """Many tokenizers know a few tokens that their model lacks. The model grows only if those are used or asked for."""
    rows = source.config.get_text_config().vocab_size
    if len(tokenizer) <= rows or source.settings.add_tokens or source.settings.tokenizer:
        return len(tokenizer)
    pieces = (piece for store in stores for piece in np.array_split(store.tokens, len(store.tokens) // 2**22 + 1))
    return len(tokenizer) if any((piece & ~IGNORED_BIT >= rows).any() for piece in pieces) else rows


def resolve_defaults(config: Config, estimate: PlanEstimate) -> Config:
    workload = estimate.workload
    defaults = {"lr": _default_rate(config, workload.model.width), "warmup": min(100, workload.steps * 3 // 100)}
    return config.replace(
        **{name: value for name, value in defaults.items() if getattr(config.learning, name) is None},
        steps=workload.steps,
        seq_len=workload.batch.seq_len,
        batch_tokens=config.data.batch_tokens or workload.batch.tokens,
        precision=workload.precision,
        compute=estimate.plan.asked_compute,
    )


def _default_rate(config: Config, width: int) -> float:
    rate = min(2e-4, _RATE_TIMES_WIDTH / width) * (10 if config.model.from_scratch else 1)
    # SGD's step is the clipped gradient itself, which is far shorter than AdamW's.
    return float(f"{rate * (100 if config.learning.optimizer == 'sgd' else 1):.1e}")


_SAMPLED_VALUES = 4096


def load_engine(
    source: ModelSource,
    estimate: PlanEstimate,
    config: Config,
    vocabulary: int,
    comm: ProcessGroups,
    optim_spec: OptimSpec | None = None,
) -> tuple[Engine, bool]:
    """Also whether every worker has loaded the same weights."""
    profile, seed = estimate.profile, config.job.seed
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
    engine.pipeline.connect()
    return engine, len(set(comm.world.all_gather_object(checksum))) == 1


def _sample_checksum(layered: LayeredModel) -> int:
    """Of the first values of each weight in the embedding, the first block and the head."""
    units, checksum = layered.layout.param_groups, 0
    for name in units[0] + units[1] + units[-1]:
        layered.read(name)
        sample = layered.weights[name].detach().flatten()[:_SAMPLED_VALUES].float().clone()
        checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
    return checksum
