"""What a plan costs in time, and the bytes that it moves between the device and where they are offloaded."""

import math
from dataclasses import dataclass

from shoestring.device import Speed
from shoestring.planner.hardware import COSTS
from shoestring.planner.plan import FP32_BYTES, Plan
from shoestring.planner.profile import Workload

_DISK_BYTES_PER_SECOND = 1.5e9
_FORWARD_SHARE = 0.25  # Forward takes this share of a training step's compute.
_FP8_SPEED_UP = 1.5  # Compiled blocks are this much faster in fp8.
_COMPILED_RECOMPUTE_SHARE = 0.8  # When it recomputes a block, the compiler leaves out the last product.
_PASS_BYTES_PER_PARAMETER = 16  # A micro-batch reads each weight and adds to its gradient.

# Python takes this long to launch one block's kernels, for a micro-batch and for the update.
_PASS_LAUNCH_SECONDS = 4e-3
_UPDATE_LAUNCH_SECONDS = 7e-3
_COMPILED_LAUNCH_SECONDS = 2.2e-3  # This holds for either.


@dataclass(frozen=True)
class Traffic:
    """The bytes that one worker moves in a step, to the device during each pass and away from it."""

    forward_in_bytes: float
    backward_in_bytes: float
    out_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.forward_in_bytes + self.backward_in_bytes + self.out_bytes


def step_seconds(workload: Workload, plan: Plan, speed: Speed) -> float:
    """Returns the time of a step, without any wait for the network."""
    slowest_seconds = max(_worker_seconds(stage, plan, speed) for stage in workload.per_stage)
    # A pipeline's workers idle while it fills and empties.
    microbatches = math.ceil(workload.replica_rows / plan.micro_rows)
    bubble_share = (workload.parallel_dims.stages - 1) / microbatches
    return slowest_seconds * (1 + bubble_share)


def bus_traffic(stage: Workload, plan: Plan) -> Traffic:
    """Everything that is offloaded crosses the bus, wherever it is kept. `stage` is one worker's workload."""
    return _traffic(
        stage, plan, plan.offloaded_weights, plan.offloaded_states, plan.offloaded_inputs, plan.offloads_gradients
    )


def disk_traffic(stage: Workload, plan: Plan) -> Traffic:
    return _traffic(stage, plan, plan.weights_on_disk, plan.states_on_disk, plan.inputs_on_disk, gradients=False)


def _worker_seconds(stage: Workload, plan: Plan, speed: Speed) -> float:
    compute_seconds = _compute_seconds(stage, plan, speed)
    launch_seconds = _launch_seconds(stage, plan)
    bus = bus_traffic(stage, plan)
    disk = disk_traffic(stage, plan)
    bus_rate = speed.bus_bytes_per_second
    if not plan.backend.has_streams:  # Nothing overlaps.
        transfer_seconds = max(bus.total_bytes / bus_rate, disk.total_bytes / _DISK_BYTES_PER_SECOND)
        return compute_seconds + launch_seconds + transfer_seconds

    # Each pass takes as long as the slowest of its compute, its bus and its disk.
    forward_compute_seconds = compute_seconds * _FORWARD_SHARE if stage.trains else compute_seconds
    forward_seconds = max(
        forward_compute_seconds,
        bus.forward_in_bytes / bus_rate,
        disk.forward_in_bytes / _DISK_BYTES_PER_SECOND,
    )
    # The bus carries both ways at once, but the disk has one thread for reading and writing.
    backward_seconds = max(
        compute_seconds - forward_compute_seconds,
        max(bus.backward_in_bytes, bus.out_bytes) / bus_rate,
        (disk.backward_in_bytes + disk.out_bytes) / _DISK_BYTES_PER_SECOND,
    )

    # No compute hides the embedding's trips at the two ends of a step.
    embedding_weight_bytes = stage.offloaded_weight_bytes(plan.offloaded_weights)[0]
    embedding_state_bytes = int(stage.offloaded_state_bytes(plan.offloaded_states)[0] * stage.active_share)
    exposed_seconds = (2 * embedding_weight_bytes + embedding_state_bytes) / plan.shards / bus_rate
    return max(forward_seconds + backward_seconds, launch_seconds) + exposed_seconds


def _compute_seconds(stage: Workload, plan: Plan, speed: Speed) -> float:
    """Adds the time of the arithmetic to that of the passes over weights, which the memory's speed limits."""
    costs = COSTS[plan.device]
    tokens = stage.batch.rows * plan.seq_len

    recomputed_passes = min(1.0, plan.recomputed_blocks / stage.model.blocks)
    block_flops = stage.block_flops_per_token
    matmul_share = costs.matmul_share
    if plan.compiles_blocks:
        recomputed_passes *= _COMPILED_RECOMPUTE_SHARE
        matmul_share = costs.compiled_matmul_share
        if plan.fp8:
            block_flops /= _FP8_SPEED_UP
    flops_per_token = block_flops * (stage.passes + recomputed_passes) + stage.head_flops_per_token * stage.passes
    arithmetic_seconds = tokens * flops_per_token / speed.flops / matmul_share

    microbatches = math.ceil(stage.batch.rows / plan.micro_rows)
    head_chunks = tokens // plan.head_tokens
    memory_bytes = _PASS_BYTES_PER_PARAMETER * stage.used_parameters * microbatches
    memory_bytes += _PASS_BYTES_PER_PARAMETER * stage.model.head_parameters * head_chunks
    if stage.trains:
        updated_parameters = int(stage.trained_parameters * stage.active_share / plan.shards)
        update_bytes = costs.compiled_update_bytes if plan.compiles_update else costs.update_bytes
        memory_bytes += updated_parameters * update_bytes[plan.precision]
    return arithmetic_seconds + memory_bytes / speed.memory_bytes_per_second


def _launch_seconds(stage: Workload, plan: Plan) -> float:
    microbatches = math.ceil(stage.batch.rows / plan.micro_rows)
    block_seconds = microbatches * (_COMPILED_LAUNCH_SECONDS if plan.compiles_blocks else _PASS_LAUNCH_SECONDS)
    if stage.trains:
        block_seconds += _COMPILED_LAUNCH_SECONDS if plan.compiles_update else _UPDATE_LAUNCH_SECONDS
    return stage.model.blocks * block_seconds


def _traffic(stage: Workload, plan: Plan, weights: int, states: int, inputs: int, gradients: bool) -> Traffic:
    """Takes the plan's counts for one tier. Weights come in for both passes of every micro-batch group."""
    microbatch_groups = math.ceil(stage.batch.rows / plan.group_rows)
    is_pipelined = stage.parallel_dims.stages > 1
    layer_bytes = [size / plan.shards for size in stage.offloaded_weight_bytes(weights)]
    # A head that is tied to the embedding fetches that table once more.
    tied_head_bytes = layer_bytes[0] if stage.model.tied_parameters > 0 else 0
    forward_in = microbatch_groups * (sum(layer_bytes) + tied_head_bytes)
    if not stage.trains:
        return Traffic(forward_in, 0, 0)

    # Backward stops at the lowest layer that trains. A tied table is the embedding's, so then it goes all the way.
    trained_layers = [layer for layer, group in enumerate(stage.param_groups) if group.trained]
    lowest = min(trained_layers, default=len(stage.param_groups))
    # The last block and the head are still on the device when backward starts.
    backward_in = microbatch_groups * sum(layer_bytes[lowest:-2])
    if not is_pipelined:
        # Likewise the embedding and the first block are still there when the next group starts.
        forward_in -= (microbatch_groups - 1) * sum(layer_bytes[lowest:2])

    # The update writes back the weights that it has changed. Offloaded gradients go out before it.
    written_bytes = []
    for size, group in zip(layer_bytes, stage.param_groups, strict=True):
        updated_parameters = group.trained * stage.active_share
        weight_bytes = size * updated_parameters / max(1, group.parameters)
        gradient_bytes = FP32_BYTES * updated_parameters / plan.shards if gradients else 0
        written_bytes.append(weight_bytes + gradient_bytes)
    if stage.clips_by_model or is_pipelined:
        # The update is then a pass of its own. It starts with the two layers that backward has left on the device.
        backward_in += sum(written_bytes[lowest + 2 :])

    # Optimizer state and block inputs go out once and come back once.
    state_bytes = sum(stage.offloaded_state_bytes(states)) * stage.active_share / plan.shards
    blocks_without_backward = max(0, lowest - 1)
    saved_inputs = max(0, min(inputs, stage.model.blocks) - blocks_without_backward)
    is_last_input_offloaded = saved_inputs > 0 and inputs >= stage.model.blocks
    # The last block's input is written out too, but it has not yet left the device when backward needs it.
    fetched_inputs = saved_inputs - 1 if is_last_input_offloaded and not is_pipelined else saved_inputs
    hidden_values = stage.batch.rows * plan.seq_len * stage.model.width
    input_bytes = hidden_values * plan.working_dtype(plan.stored_dtype).itemsize

    backward_in += state_bytes + fetched_inputs * input_bytes
    out = sum(written_bytes) + state_bytes + saved_inputs * input_bytes
    return Traffic(forward_in, backward_in, out)
