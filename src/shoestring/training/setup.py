"""From a config to an engine: the data, the model's structure and the plan are worked out, and then the weights load.

Everything up to `load_engine` reads no weights, so a run that cannot work is refused within seconds.
"""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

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
from shoestring.modeling.resolve import ModelSource, load_tokenizer, probe_model
from shoestring.optim.freeze import FreezeSchedule
from shoestring.optim.rules import UpdateRule
from shoestring.planner.hardware import Hardware, detect, enforce
from shoestring.planner.plan import STORED_DTYPES, ParallelDims
from shoestring.planner.profile import BatchShape, ModelProfile, Workload
from shoestring.planner.report import PlanEstimate
from shoestring.planner.search import choose_numbers, make_plan

_SMALL_EPOCH_STEPS = 100  # Data with fewer steps in an epoch is trained on twice by default.
_RATE_TIMES_WIDTH = 0.06  # This gives 1e-4 for a 135M model, and 1.5e-5 for an 8B one.
_HIGHEST_DEFAULT_RATE = 2e-4
_WARMUP_PERCENT = 3
_MOST_WARMUP_STEPS = 100
_SCANNED_TOKENS = 2**22  # The token cache is searched in pieces of this size, to keep the temporaries small.
_SAMPLED_VALUES = 4096


@dataclass(frozen=True)
class RunContext:
    """All that is known of a run before its weights load."""

    config: Config  # Every default that follows from the data or the machine has its value here.
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    vocabulary: int  # The embeddings must have this many rows.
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
    """Returns what every machine can do and the smallest can hold, so that all ranks come to the same plan."""
    local_sizes = comm.world.all_gather_object(comm.local_size)
    with comm.raise_on_all_ranks():
        parallel_dims = ParallelDims.of(config, len(comm.world), local_sizes[0])
        own = detect(config.placement, False, comm.local_size, config.job.out)
    machines = comm.world.all_gather_object(asdict(own))

    # A bool is an int too, so an ability counts only if every machine has it.
    least: dict[str, Any] = {}
    for name, value in vars(own).items():
        if isinstance(value, int):
            least[name] = min(machine[name] for machine in machines)
    # A machine's ranks divide its RAM and its disk among them.
    for name in ("host_budget_bytes", "disk_budget_bytes"):
        shares = [machine[name] // size for machine, size in zip(machines, local_sizes, strict=True)]
        least[name] = min(shares) * parallel_dims.local_size
    return replace(own, **least), parallel_dims


def set_up(
    config: Config, source: ModelSource, hardware: Hardware, parallel_dims: ParallelDims, resuming: bool = False
) -> RunContext:
    """Reads the data, probes the model and plans the run."""
    tokenizer = load_tokenizer(source)
    corpus = prepare(
        config.job.data,
        tokenizer,
        config.data,
        seed=config.job.seed,
        context_tokens=source.context_tokens,
        refuse_copies=not resuming,
    )
    if not resuming:
        _check_no_data_is_hidden(corpus, config.job.out)
    vocabulary = needed_vocabulary(source, tokenizer, [part.cache for part in corpus.parts])

    structure = probe_model(source)
    batches = corpus.batches(structure.supports_packing)
    # A replica with no rows would dilute the others' mean.
    if config.syncing.sync != "exact" and batches.rows < parallel_dims.replicas:
        raise UserError(
            f"--sync {config.syncing.sync} needs a row a step for each of the {parallel_dims.replicas} replicas. "
            f"Set --batch-tokens {parallel_dims.replicas * corpus.seq_len} or more."
        )
    default_epochs = 2 if batches.steps_per_epoch < _SMALL_EPOCH_STEPS else 1
    epochs = config.learning.epochs or default_epochs
    steps = config.learning.steps or epochs * batches.steps_per_epoch

    profile = ModelProfile.of(source, structure, vocabulary)
    optim_spec = make_optim_spec(config, profile)
    batch = BatchShape(batches.rows, corpus.seq_len, batches.packed)
    estimate = make_estimate(config, profile, batch, hardware, parallel_dims, optim_spec, steps)

    held_out = corpus.held_out("eval", structure.supports_packing)
    if config.saving.eval_rows:
        edge_count = config.saving.eval_rows + 1
        held_out = {name: replace(rows, edges=rows.edges[:edge_count]) for name, rows in held_out.items()}
    return RunContext(
        config=resolve_defaults(config, estimate),
        source=source,
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        corpus=corpus,
        batches=batches,
        held_out=held_out,
        test=corpus.held_out("test", structure.supports_packing),
        estimate=estimate,
        optim_spec=optim_spec,
    )


def _check_no_data_is_hidden(corpus: Corpus, out: str | None) -> None:
    hidden = corpus.hidden_by(out) if out else None
    if hidden:
        raise UserError(
            f"--out {out} holds some of the data, such as {hidden}, and a run folder is never read as data. "
            "Give --out a new folder."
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
        caches_kernels=not hardware.needs_no_kernel_cache,
        compresses_sync=SyncMethod.of(config.syncing) is not None,
    )
    plan = make_plan(workload, hardware, config.placement, compute)
    return PlanEstimate(workload, hardware, config.placement, plan)


def needed_vocabulary(source: ModelSource, tokenizer: PreTrainedTokenizerBase, caches: Sequence[TokenCache]) -> int:
    """Many tokenizers know a few tokens that their model lacks. The model grows only if those are used or asked for."""
    embedding_rows = source.config.get_text_config().vocab_size
    if len(tokenizer) <= embedding_rows or source.settings.add_tokens or source.settings.tokenizer:
        return len(tokenizer)
    for cache in caches:
        for start in range(0, len(cache.tokens), _SCANNED_TOKENS):
            token_ids = cache.tokens[start : start + _SCANNED_TOKENS] & ~IGNORED_BIT
            if token_ids.max() >= embedding_rows:
                return len(tokenizer)
    return embedding_rows


def resolve_defaults(config: Config, estimate: PlanEstimate) -> Config:
    """Gives a value to each setting whose default follows from the data, the model or the machine."""
    workload = estimate.workload
    lr = config.learning.lr
    if lr is None:
        lr = _default_rate(config, workload.model.width)
    warmup = config.learning.warmup
    if warmup is None:
        warmup = min(_MOST_WARMUP_STEPS, workload.steps * _WARMUP_PERCENT // 100)
    return config.replace(
        lr=lr,
        warmup=warmup,
        steps=workload.steps,
        seq_len=workload.batch.seq_len,
        batch_tokens=config.data.batch_tokens or workload.batch.tokens,
        precision=workload.precision,
        compute=estimate.plan.asked_compute,
    )


def _default_rate(config: Config, width: int) -> float:
    rate = min(_HIGHEST_DEFAULT_RATE, _RATE_TIMES_WIDTH / width)
    if config.model.from_scratch:
        rate *= 10
    # SGD's step is the clipped gradient itself, which is far shorter than AdamW's.
    if config.learning.optimizer == "sgd":
        rate *= 100
    return float(f"{rate:.1e}")


def load_engine(
    source: ModelSource,
    estimate: PlanEstimate,
    config: Config,
    vocabulary: int,
    comm: ProcessGroups,
    optim_spec: OptimSpec | None = None,
) -> tuple[Engine, bool]:
    """Loads the weights into an engine. Returns it, and whether every rank has loaded the same weights."""
    profile = estimate.profile
    seed = config.job.seed
    disk_folder = Path(estimate.hardware.disk_folder)
    malloc = MallocPolicy(estimate.plan.device, estimate.reusable_bytes)
    enforce(estimate.hardware)
    # A machine's ranks load in turn, so that it never holds the whole model more than once.
    turns = max(comm.world.all_gather_object(comm.local_size))
    for turn in range(turns):
        with comm.raise_on_all_ranks(), malloc.low_memory():
            if turn == comm.local_rank:
                lazy_weights: LazyWeights = {}
                model = load_model(source, STORED_DTYPES[estimate.plan.precision], vocabulary, seed, lazy_weights)
                layered = source.layered(model, profile.structure, lazy_weights)
                checksum = _sample_checksum(layered)
                engine = Engine(layered, estimate.plan, comm, optim_spec, disk_folder, malloc)
    engine.pipeline.connect()
    checksums = comm.world.all_gather_object(checksum)
    return engine, len(set(checksums)) == 1


def _sample_checksum(layered: LayeredModel) -> int:
    """Returns a checksum of the first values of each weight in the embedding, the first block and the head."""
    groups = layered.layout.param_groups
    checksum = 0
    for name in groups[0] + groups[1] + groups[-1]:
        layered.read(name)
        sample = layered.weights[name].detach().flatten()[:_SAMPLED_VALUES].float().clone()
        checksum = zlib.crc32(sample.numpy().tobytes(), checksum)
    return checksum
