"""The plan as plain data, which the engine obeys, and the ways in which workers may divide a run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch

from shoestring.config import Config
from shoestring.config.settings import Compute, Precision
from shoestring.device import Backend, Device, backend_for, gpu_count, has_nccl
from shoestring.errors import UserError
from shoestring.modeling.attention import Attention

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STORED_DTYPES = {"exact": torch.float32, "compact": torch.bfloat16}
FP32_BYTES = 4
DISK_STAGING_BYTES = 64 * 2**20
_GROUPS_TO_FILL_A_STAGE = 4  # With so many micro-batch groups for each stage, a pipeline is seldom idle.

# A run's config.yaml and `plan --json` have these names for the plan's fields.
_SAVED_NAMES = {
    "layerwise": "splits",
    "microbatches_per_group": "wave_size",
    "offloaded_inputs": "parked_inputs",
    "offloaded_states": "parked_states",
    "offloaded_weights": "parked_weights",
    "offloads_gradients": "parks_gradients",
}
_SAVED_DEFAULT_ATTENTION = "own"


@dataclass(frozen=True)
class Plan:
    """Every choice that changes a run's speed and memory. Only the number formats change what it learns.

    Counts of blocks and of their inputs start at each worker's first block. Counts of weights and optimizer states are
    in parameter groups of the mean size, and `select_offloaded` turns them into tensors.
    """

    device: Device
    precision: Precision
    compute: Compute
    layerwise: bool  # This is false for a model that must run whole.
    seq_len: int
    micro_rows: int
    microbatches_per_group: int  # So many pass through each layer before the next layer starts.
    head_tokens: int  # The logits of at most so many positions exist at once.
    replicas: int = 1
    sharded: bool = False  # Each replica stores only its shard of every weight and its state.
    stage_starts: tuple[int, ...] = (0,)  # Each pipeline stage starts at this layer, where 0 is the embedding.
    recomputed_blocks: int = 0  # These run under activation checkpointing.
    offloaded_inputs: int = 0
    offloaded_states: int = 0
    offloaded_weights: int = 0
    states_on_disk: int = 0  # These three are among those that are offloaded, and the rest of those are in RAM.
    inputs_on_disk: int = 0
    weights_on_disk: int = 0
    offloads_gradients: bool = False
    attention: Attention = "default"
    flex_tile: int = 0  # Flex attention takes so many queries and keys at once. Zero leaves that to torch.
    repeats_kv: bool = False  # Grouped keys and values are copied for each query head before SDPA.
    fp8: bool = False  # The blocks' matrix products are in fp8, and `compute` is bf16 for the rest.
    compiles_blocks: bool = False  # This holds for every block, whichever of its weights are frozen.
    compiles_update: bool = False  # The loss is then compiled too.

    def as_saved(self) -> dict[str, Any]:
        """Returns the plan as a run folder records it."""
        saved = {_SAVED_NAMES.get(name, name): value for name, value in asdict(self).items()}
        if self.attention == "default":
            saved["attention"] = _SAVED_DEFAULT_ATTENTION
        return saved

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Plan":
        field_names = {saved_name: name for name, saved_name in _SAVED_NAMES.items()}
        fields = {field_names.get(name, name): value for name, value in saved.items()}
        fields["stage_starts"] = tuple(fields["stage_starts"])
        if fields.get("attention") == _SAVED_DEFAULT_ATTENTION:
            fields["attention"] = "default"
        return cls(**fields)

    def for_rows_of(self, tokens: int) -> "Plan":
        """Returns the plan for narrower rows, more of which fit in a micro-batch."""
        return replace(self, seq_len=tokens, micro_rows=self.micro_rows * (self.seq_len // tokens))

    def working_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Returns the type in which the model sees a weight. Only bf16 compute can take bf16 weights as they are."""
        return stored if self.compute == "bf16" else torch.float32

    @property
    def stored_dtype(self) -> torch.dtype:
        return STORED_DTYPES[self.precision]

    @property
    def asked_compute(self) -> Compute:
        """The value of `--compute` that gives this plan."""
        return "fp8" if self.fp8 else self.compute

    @property
    def backend(self) -> Backend:
        return backend_for(self.device)

    @property
    def autocasts(self) -> bool:
        """Whether the model runs under autocast. It need not in fp32, or where bf16 weights meet bf16 compute."""
        return self.compute != "fp32" and (self.precision, self.compute) != ("compact", "bf16")

    @property
    def fuses_group_update(self) -> bool:
        """Whether the update of a parameter group that trains whole is one compiled graph."""
        return self.compiles_update and self.backend.fuses_group_update

    @property
    def uses_compiler(self) -> bool:
        return self.compiles_update or self.compiles_blocks or self.attention == "flex"

    @property
    def uses_disk(self) -> bool:
        return bool(self.states_on_disk or self.inputs_on_disk or self.weights_on_disk)

    @property
    def shards(self) -> int:
        """Each weight and its state are cut into so many parts."""
        return self.replicas if self.sharded else 1

    @property
    def group_rows(self) -> int:
        """A full micro-batch group has so many rows."""
        return self.micro_rows * self.microbatches_per_group

    @property
    def rows_at_once(self) -> int:
        """So many rows keep every worker busy."""
        stages = len(self.stage_starts)
        groups = _GROUPS_TO_FILL_A_STAGE * stages if stages > 1 else 1
        return self.group_rows * groups * self.replicas


@dataclass(frozen=True)
class ParallelDims:
    replicas: int = 1
    stages: int = 1
    sharded: bool = False
    local_size: int = 1  # So many workers share this machine's RAM.

    @classmethod
    def of(cls, config: Config, size: int, local_size: int) -> Self:
        """Divides `size` workers into replicas of a pipeline, as the settings ask."""
        stages = config.workers.pipeline_stages
        if size % stages:
            raise UserError(f"{size} workers cannot form pipelines of {stages}. Change --workers or --pipeline-stages.")
        if config.syncing.sync_bits is not None and 8 < config.syncing.sync_bits < 32:
            raise UserError("--sync-bits must be 1 to 8, or 32.")
        sharded = config.workers.shard and size > 1 and stages == 1 and config.syncing.sync == "exact"
        return cls(size // stages, stages, sharded, local_size)

    @property
    def world_size(self) -> int:
        return self.replicas * self.stages

    def check_pipeline(self, blocks: int, layerwise: bool, has_router_loss: bool) -> None:
        if self.stages == 1:
            return
        if not layerwise:
            reason = "this model cannot be split into blocks"
        elif self.stages > blocks:
            reason = f"this model has only {blocks} blocks"
        elif has_router_loss:
            reason = "the router loss needs every block's routers at once (--router-loss 0 turns it off)"
        else:
            return
        raise UserError(f"--pipeline-stages {self.stages} is not possible: {reason}. Sharding works without it.")


def select_offloaded(param_groups: Sequence[Mapping[str, int]], count: int) -> set[str]:
    """Returns the names of tensors that together are as large as `count` parameter groups of the mean size.

    Each group maps its tensors' names to their sizes. Every group gives its largest first, so that the bus has as much
    to do at one layer as at the next. The embedding's come last, since no compute hides their trips.
    """
    candidates = []
    for layer, group in enumerate(param_groups):
        is_embedding = layer == 0
        largest_first = sorted(group, key=group.__getitem__, reverse=True)
        candidates += [(is_embedding, place, layer, name) for place, name in enumerate(largest_first)]

    total_size = sum(sum(group.values()) for group in param_groups)
    filled_groups = sum(1 for group in param_groups if group)
    lacking_size = count * total_size / max(1, filled_groups)
    chosen = set()
    for _, _, layer, name in sorted(candidates):
        if lacking_size <= 0:
            break
        chosen.add(name)
        lacking_size -= param_groups[layer][name]
    return chosen


def visible_gpus(config: Config) -> int:
    return 0 if config.placement.device == "cpu" else gpu_count()


def local_workers(config: Config) -> int:
    """Returns the number of workers on this machine. By default each GPU has one, if the GPUs can work together."""
    if config.workers.workers:
        return config.workers.workers
    gpus = visible_gpus(config)
    if gpus and has_nccl():
        return gpus
    return config.workers.pipeline_stages


def gpu_shortage(config: Config, local_size: int, option: str = "--workers") -> str | None:
    """Says why this machine's GPUs cannot serve a run of several workers, `local_size` of them here, if they cannot."""
    gpus = visible_gpus(config)
    if gpus and not has_nccl():
        return (
            "Several GPUs work together through NCCL, which this build of torch lacks. "
            "Use one worker, or on Windows run under WSL2."
        )
    if 0 < gpus < local_size:
        return f"{local_size} workers need a GPU each, and this machine has {gpus}. Lower {option}."
    return None
