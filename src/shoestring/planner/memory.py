"""What a plan costs in memory.

The device memory that a step takes beyond what is resident. This mirrors what the engine holds at each stage.
"""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from shoestring.planner.hardware import COSTS
from shoestring.planner.plan import DISK_STAGING_BYTES, DTYPES, STORED_DTYPES, UPDATE_SLICE_VALUES, Plan
from shoestring.planner.profile import ModelProfile

_BACKWARD_GROWTH = 0.3  # of what a block has saved: the gradients of its activations, held beside them
_ALLOCATOR_SLACK = 1.1
_UPDATE_TEMPORARIES = 16
_CUBLAS_BYTES = 64 * 2**20


class ActivationMemory:
    def __init__(self, profile: ModelProfile, plan: Plan) -> None:
        self._work, self._plan = profile, plan
        self._native = (plan.precision, plan.compute) == ("compact", "bf16")
        self._autocasts = plan.compute != "fp32" and not self._native
        self._weight_size, self._value_size = 2 if self._native else 4, DTYPES[plan.compute].itemsize
        self._micro_tokens = plan.micro_rows * plan.seq_len
        self._micro_input = self._micro_tokens * profile.width * self._weight_size
        self.group_input = (
            self._micro_input * min(profile.rows, plan.micro_rows * plan.microbatches_per_group) // plan.micro_rows
        )
        self._masks = plan.microbatches_per_group * self._micro_tokens * plan.seq_len * self._mask_size()
        # The memory of such blocks follows from their shapes. That of any others was measured on a narrow copy.
        self._is_fused = (
            plan.compiles_blocks and plan.device == "cuda" and self._native and not profile.structure.bridge
        )
        self._is_fused &= profile.heads > 0
        # A hybrid's blocks differ. The mean counts for all that are kept, and the largest for the one that is running.
        kinds = Counter(zip(profile.block_widths, profile.block_scans, strict=True))
        saved = {kind: self._saved_by_a_block(*kind) for kind in kinds}
        self._saved_mean = sum(saved[kind] * count for kind, count in kinds.items()) / kinds.total()
        self._saved = max(saved.values())
        # Bytes a parameter of the working copy: widened, or gathered from the shards for this stage and the next.
        widened = plan.precision == "compact" and plan.compute != "bf16"
        self._copy_size = self._weight_size * (3 if plan.sharded else widened)
        shards = plan.replicas if plan.sharded else 1
        self._weights = [count // shards for count in profile.offloaded_weight_bytes(plan.offloaded_weights)]
        self._states = [
            count // shards + 4 * unit.trained * plan.offloads_gradients
            for count, unit in zip(profile.offloaded_state_bytes(plan.offloaded_states), profile.units, strict=True)
        ]
        self._tied = profile.head_parameters - profile.units[-1].parameters
        self._tied_table = self._tied * STORED_DTYPES[plan.precision].itemsize * bool(self._weights[0])
        self._accumulates = profile.rows > plan.micro_rows
        self._holds_gradients = (
            profile.rows > plan.micro_rows * plan.microbatches_per_group
            or (profile.rule is not None and profile.rule.clip_by == "model" and not plan.offloads_gradients)
            or not plan.layerwise
            or profile.parallel_dims.stages > 1
        )

    def peak_bytes(self) -> int:
        """At the worst moment of a step: the head, some block's backward, or the embedding's update."""
        if self._work.rule is None:
            return int(_ALLOCATOR_SLACK * self._evaluating())
        blocks = map(self._at_block, range(1, len(self._work.units) - 1))
        return int(_ALLOCATOR_SLACK * (max(self._at_head(), self._at_entry(), *blocks) + self._throughout()))

    def _evaluating(self) -> float:
        parameters = [unit.parameters for unit in self._work.units]
        block = self._saved + 2 * max(parameters) * self._copy_size
        whole = sum(parameters) * self._copy_size * (not self._plan.layerwise)
        return (
            max(self._logits() + self._head_weights(), block)
            + sum(sorted(self._weights)[-3:])
            + 3 * self.group_input
            + self._masks
            + whole
        )

    def _at_head(self) -> float:
        profile, chunked = self._work, self._accumulates or self._plan.head_tokens < self._micro_tokens
        window = sum(self._weights[-2:]) + self._states[-1]
        fresh, summed = self._gradients(profile.head_parameters, chunked)
        # The logits are gone when the weight's gradient is made, and the first two of those meet to be summed.
        passing = max(self._logits(), self._logits() / 2 + fresh, 2 * fresh * chunked)
        return self._tape(profile.blocks) + self._head_weights() + passing + summed + 3 * self._micro_input + window

    def _at_block(self, depth: int) -> float:
        unit = self._work.units[depth]
        fresh, summed = self._gradients(unit.trained, self._accumulates)
        rebuilt = self._saved * (depth <= self._plan.recomputed_blocks)
        if self._is_fused:  # the activations are freed as the weights' gradients are made
            inner = self._micro_tokens * self._work.compiled_widths[1] * self._value_size
            passing = max(rebuilt + inner * (1 if rebuilt else 0.4), fresh * (1 + self._accumulates) + inner / 3)
        else:
            passing = rebuilt + _BACKWARD_GROWTH * self._saved + fresh
        gradients = summed + 4 * self._tied * (not self._holds_gradients)
        window = sum(self._weights[depth - 1 : depth + 2]) + sum(self._states[depth - (depth == 1) : depth + 2])
        window += unit.parameters * self._copy_size + self._tied_table * (depth == self._work.blocks)
        return self._tape(depth) + passing + gradients + window

    def _at_entry(self) -> float:
        unit = self._work.units[0]
        gradient = 4 * unit.trained * ((not self._holds_gradients) + (self._plan.replicas > 1))
        window = sum(self._weights[:2]) + sum(self._states[:2]) + unit.parameters * min(self._copy_size, 4)
        return self._tape(0) + gradient + 3 * self._micro_input + window

    def _throughout(self) -> float:
        profile, plan = self._work, self._plan
        held = 4 * sum(unit.trained for unit in profile.units) * profile.active_share * self._holds_gradients
        borrows = plan.stage_starts != (0,) and not profile.units[0].parameters
        whole_size = (self._weight_size * self._accumulates + min(self._copy_size, 4)) * (not plan.layerwise)
        return (
            held
            + self._tied * 2 * (self._weight_size + 4) * borrows
            + sum(unit.parameters for unit in profile.units) * whole_size
            + UPDATE_SLICE_VALUES[plan.device] * 4 * _UPDATE_TEMPORARIES * (not self._is_fused)
            + _CUBLAS_BYTES * (plan.device == "cuda")
        )

    def _tape(self, depth: int) -> float:
        """What the blocks up to `depth` hold for their backward, with the hidden states that are passing."""
        plan = self._plan
        # This block's input and the next one's are here even if they are parked.
        inputs = max(min(2, depth), depth - plan.offloaded_inputs) + (1 if self._is_fused else 2)
        kept = (
            max(0, depth - plan.recomputed_blocks)
            * plan.microbatches_per_group
            * (self._saved_mean - self._micro_input)
        )
        return self._work.groups_in_flight * (kept + inputs * self.group_input + self._masks)

    def _logits(self) -> int:
        """With their gradient."""
        count = min(self._plan.head_tokens, self._micro_tokens) * self._work.vocabulary
        copies = count * self._value_size * (2 + 2 * self._work.caps_logits)
        if self._plan.compiles_update:
            return copies
        return copies + 4 * count if self._plan.device == "cpu" else 12 * count  # a CPU widens them in slices

    def _head_weights(self) -> int:
        copy_size = 2 * self._autocasts + min(self._copy_size, self._weight_size)
        return self._work.head_parameters * copy_size + self._tied_table

    def _gradients(self, parameters: int, accumulates: bool) -> tuple[int, int]:
        """One micro-batch's, with its copies for other replicas, and their sum in fp32."""
        fresh = parameters * self._weight_size * (1 + 2 * (self._plan.replicas > 1))
        return fresh, 4 * parameters * (accumulates and not self._holds_gradients)

    def _mask_size(self) -> int:
        if self._plan.attention == "flex":
            return 0
        return self._value_size if self._work.builds_scores else self._work.packed

    def _saved_by_a_block(self, widths: float, scans: int) -> float:
        """For one micro-batch's backward."""
        profile, plan, size = self._work, self._plan, self._value_size
        half, fp32 = profile.structure.saved_bytes_half, profile.structure.saved_bytes_fp32
        per_token = widths * (half if self._native else (2 * half + fp32) / 3 if self._autocasts else fp32)
        per_token = profile.compiled_widths[0] * size if self._is_fused else per_token
        if (profile.builds_scores and plan.attention == "own") or (profile.drops_attention and plan.device == "cpu"):
            per_token += plan.seq_len * profile.heads * (4 + size * (1 + 2 * profile.drops_attention))
        if profile.packed and plan.attention == "own":  # a mask for each pair of tokens
            per_token += plan.seq_len * size
        if plan.repeats_kv:  # Keys and values are kept once for each query head.
            per_token += 2 * profile.width * size
        if plan.attention == "documents":  # short ones are attended in fp32
            per_token += 2 * profile.width * (4 - size)
        cast_weights = 2 * profile.block_parameters_per_token / profile.blocks * self._autocasts
        return self._micro_tokens * per_token + scans * self._saved_by_a_scan() + cast_weights

    def _saved_by_a_scan(self) -> float:
        structure, plan = self._work.structure, self._plan
        if not structure.scan_chunk_tokens:
            return 0
        padded_tokens = math.ceil(plan.seq_len / structure.scan_chunk_tokens) * structure.scan_chunk_tokens
        per_token = structure.scan_bytes_half if self._native else structure.scan_bytes_fp32
        return plan.micro_rows * padded_tokens * per_token


_MIB = 2**20
# Python, torch and the tokenizer. A CUDA build of torch loads its libraries even for a run on the CPU.
PROCESS_BYTES = {"cpu": (900 if torch.version.cuda else 550) * _MIB, "cuda": 1800 * _MIB}
_COMPILER_BYTES = 250 * _MIB
_CPU_KERNEL_BYTES = 300 * _MIB  # what oneDNN generates for matrix products
_HOLES = 1.1  # between the blocks of a heap that is kept
CHECKPOINT_FILE_BYTES = 128 * _MIB  # or one larger tensor


@dataclass(frozen=True)
class MemoryEstimate:
    """Peak bytes by what they hold."""

    gpu: dict[str, int]
    host: dict[str, int]
    disk: dict[str, int]

    @property
    def gpu_bytes(self) -> int:
        return sum(self.gpu.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    @property
    def disk_bytes(self) -> int:
        return sum(self.disk.values())


def memory(profile: ModelProfile, plan: Plan) -> MemoryEstimate:
    """The fullest GPU, and the RAM of all the workers on a machine."""
    each = [_worker_memory(share, plan) for share in profile.shares]
    local = [each[index % len(each)] for index in range(profile.parallel_dims.local_size)]
    if len(local) < len(each):  # this machine may get any part of the pipeline
        local = [max(each, key=lambda worker: worker.host_bytes + worker.disk_bytes)] * len(local)
    host = sum((Counter(worker.host) for worker in local), Counter[str]())
    disk = sum((Counter(worker.disk) for worker in local), Counter[str]())
    stored_size = STORED_DTYPES[plan.precision].itemsize
    largest_file = max(
        min(CHECKPOINT_FILE_BYTES, profile.weight_bytes), *(unit.largest_tensor * stored_size for unit in profile.units)
    )
    saving = (1 + bool(disk) + (plan.device == "cuda")) * largest_file * (profile.rule is not None)
    # Workers load one after another, and before any state is made.
    not_yet_held = sum(count for name, count in local[-1].host.items() if name != "program")
    host["loading and saving"] = max(
        saving - host["working memory"], profile.loaded_at_once * stored_size + largest_file - not_yet_held
    )
    return MemoryEstimate(max(each, key=lambda worker: worker.gpu_bytes).gpu, dict(+host), dict(disk))


def reusable_bytes(profile: ModelProfile, plan: Plan, host_budget_bytes: int) -> int:
    """What a worker on a CPU may keep of the memory that its steps free: about what the plan allows it to grow by.

    Nothing unless the budget has half of that to spare, since holes in what is kept can take a step past the plan.
    """
    needed = memory(profile, plan)
    growth = needed.host.get("working memory", 0) // profile.parallel_dims.local_size
    growth += _CPU_KERNEL_BYTES + _COMPILER_BYTES * plan.uses_compiler
    has_room = needed.host_bytes + growth * profile.parallel_dims.local_size // 2 <= host_budget_bytes
    return int(_HOLES * growth) if plan.device == "cpu" and not plan.uses_disk and has_room else 0


def _worker_memory(profile: ModelProfile, plan: Plan) -> MemoryEstimate:
    stored_size, shards = STORED_DTYPES[plan.precision].itemsize, plan.replicas if plan.sharded else 1
    step = ActivationMemory(profile, plan)

    def moved(weights: int, states: int, inputs: int) -> Counter[str]:
        return Counter(
            {
                "weights": sum(profile.offloaded_weight_bytes(weights)) // shards,
                "optimizer state": sum(profile.offloaded_state_bytes(states)) // shards,
                "block inputs": min(inputs, profile.blocks) * step.group_input * profile.groups_in_flight,
            }
        )

    parked = moved(plan.offloaded_weights, plan.offloaded_states, plan.offloaded_inputs)
    disk = moved(plan.weights_on_disk, plan.states_on_disk, plan.inputs_on_disk)
    resident = moved(len(profile.units), len(profile.units), 0) - parked
    resident["working memory"] = step.peak_bytes()
    parked += {
        "weights": profile.idle_parameters * stored_size,
        "gradients": 4 * sum(unit.trained for unit in profile.units) // shards * plan.offloads_gradients,
        "replica sync": profile.exchange_bytes,
        "program": PROCESS_BYTES[plan.device] + _COMPILER_BYTES * plan.uses_compiler,
    }
    if plan.device == "cpu":
        parked["program"] += _CPU_KERNEL_BYTES * (plan.compute == "bf16")
        return MemoryEstimate({}, dict(resident + parked - disk), dict(+disk))
    parked["program"] += DISK_STAGING_BYTES * any(disk.values())
    return MemoryEstimate(
        dict(resident + Counter(CUDA=COSTS[plan.device].context_bytes)), dict(parked - disk), dict(+disk)
    )
