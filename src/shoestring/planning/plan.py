"""What will happen, as plain data. The engine obeys it and decides nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from shoestring.config.sections import Compute, Precision
from shoestring.device import Device
from shoestring.models.attention import Attention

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
    microbatches_per_group: int  # micro-batches that pass through each stage together
    head_tokens: int  # most positions whose logits exist at once
    replicas: int = 1
    sharded: bool = False  # each replica stores only its share of every weight and its state
    stage_starts: tuple[int, ...] = (0,)  # where each worker of a pipeline begins: 0 is the entry, 1 the first block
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
