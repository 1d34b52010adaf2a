"""How workers divide a run, and the layouts that are refused.

What will happen, as plain data. The engine obeys it and decides nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch

from shoestring.config import Config
from shoestring.config.settings import Compute, Precision
from shoestring.device import Backend, Device, backend_for, has_nccl
from shoestring.errors import UserError
from shoestring.modeling.attention import Attention

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STORED_DTYPES = {"exact": torch.float32, "compact": torch.bfloat16}
DISK_STAGING_BYTES = 64 * 2**20
UPDATE_SLICE_VALUES = {"cpu": 2**17, "cuda": 2**22}

# A run's config.yaml and `plan --json` have these names for the plan's fields.
_SAVED_NAMES = {
    "layerwise": "splits",
    "microbatches_per_group": "wave_size",
    "offloaded_inputs": "parked_inputs",
    "offloaded_states": "parked_states",
    "offloaded_weights": "parked_weights",
    "offloads_gradients": "parks_gradients",
}


@dataclass(frozen=True)
class Plan:
    """Counts of blocks are from each worker's first one on. Weights and states count in units' worth: see `select_offloaded`."""

    device: Device
    precision: Precision
    compute: Compute
    layerwise: bool  # false for a model that must run whole
    seq_len: int
    micro_rows: int
    microbatches_per_group: int  # they pass through each layer together
    head_tokens: int  # most positions whose logits exist at once
    replicas: int = 1
    sharded: bool = False  # each replica stores only its share of every weight and its state
    stage_starts: tuple[int, ...] = (0,)  # the first layer of each pipeline stage: 0 is the embedding
    recomputed_blocks: int = 0
    offloaded_inputs: int = 0
    offloaded_states: int = 0
    offloaded_weights: int = 0
    states_on_disk: int = 0  # of those that are parked
    inputs_on_disk: int = 0
    weights_on_disk: int = 0
    offloads_gradients: bool = False
    attention: Attention = "own"
    flex_tile: int = 0  # queries and keys that flex attention takes at once; 0 leaves that to torch
    repeats_kv: bool = False  # grouped keys and values are copied for each query head before SDPA
    fp8: bool = False  # the blocks' matrix products; `compute` is then bf16, for the rest
    compiles_blocks: bool = False  # all of them, whichever of their weights are frozen
    compiles_update: bool = False  # and the loss

    def as_saved(self) -> dict[str, Any]:
        """Returns the plan as a run folder records it."""
        return {_SAVED_NAMES.get(name, name): value for name, value in asdict(self).items()}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Plan":
        field_names = {saved_name: name for name, saved_name in _SAVED_NAMES.items()}
        fields = {field_names.get(name, name): value for name, value in saved.items()}
        fields["stage_starts"] = tuple(fields["stage_starts"])
        return cls(**fields)

    def working_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The type in which the model sees a weight. Only bf16 compute can take bf16 weights as they are."""
        return stored if self.compute == "bf16" else torch.float32

    def for_rows_of(self, tokens: int) -> "Plan":
        """More of narrower rows fit in a micro-batch."""
        return replace(self, seq_len=tokens, micro_rows=self.micro_rows * (self.seq_len // tokens))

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
    def asked_compute(self) -> Compute:
        return "fp8" if self.fp8 else self.compute

    @property
    def rows_at_once(self) -> int:
        """Enough to keep every worker busy."""
        stages = len(self.stage_starts)
        return self.micro_rows * self.microbatches_per_group * self.replicas * (4 * stages if stages > 1 else 1)


def select_offloaded(units: Sequence[Mapping[str, int]], count: int) -> set[str]:
    """The tensors that make up `count` units' worth, given each one's size.

    Every unit gives its largest first, so that the bus has as much to do at one stage as at the next. The embedding's
    come last, since no compute hides their trip at the two ends of a step.
    """
    ranked = sorted(
        (depth == 0, rank, depth, name)
        for depth, unit in enumerate(units)
        for rank, name in enumerate(sorted(unit, key=unit.__getitem__, reverse=True))
    )
    lacking = count * sum(sum(unit.values()) for unit in units) / max(1, sum(map(bool, units)))
    chosen = set()
    for *_, depth, name in ranked:
        if lacking > 0:
            chosen.add(name)
            lacking -= units[depth][name]
    return chosen


@dataclass(frozen=True)
class ParallelDims:
    replicas: int = 1
    stages: int = 1
    sharded: bool = False
    local_size: int = 1  # workers that share this machine's RAM

    @classmethod
    def of(cls, config: Config, size: int, local_size: int) -> Self:
        stages = config.workers.pipeline_stages
        if size % stages:
            raise UserError(f"{size} workers cannot form pipelines of {stages}. Change --workers or --pipeline-stages.")
        if (config.syncing.sync_bits or 1) in range(9, 32):
            raise UserError("--sync-bits must be 1 to 8, or 32.")
        sharded = config.workers.shard and size > 1 and stages == 1 and config.syncing.sync == "exact"
        return cls(size // stages, stages, sharded, local_size)

    def check_pipeline(self, blocks: int, splits: bool, has_router_loss: bool) -> None:
        reasons = {
            "this model cannot be split into blocks": not splits,
            f"this model has only {blocks} blocks": self.stages > blocks,
            "the router loss needs every block's routers at once (--router-loss 0 turns it off)": has_router_loss,
        }
        for reason, holds in reasons.items():
            if holds and self.stages > 1:
                raise UserError(
                    f"--pipeline-stages {self.stages} is not possible: {reason}. Sharding works without it."
                )


def visible_gpus(config: Config) -> int:
    return torch.cuda.device_count() if config.placement.device != "cpu" else 0


def local_workers(config: Config) -> int:
    """By default there is one for each GPU, if the GPUs can work together."""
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
