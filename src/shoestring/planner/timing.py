"""What a plan costs in time, and the bytes that it moves."""

import math
from dataclasses import dataclass

from shoestring.device import Speed
from shoestring.planner.plan import STORED_DTYPES, Plan
from shoestring.planner.profile import ModelProfile

_DISK_BYTES_PER_SECOND = 1.5e9
# Each pair is for plain code and for compiled code.
_MATMUL_SHARE = {"cpu": (0.62, 0.66), "cuda": (0.68, 0.85)}  # of a block's time
_RECOMPUTED_SHARE = (1.0, 0.8)  # of a block's forward: the compiler leaves out the last product
_UPDATE_BYTES_MOVED = {
    "cpu": {"exact": (70, 28), "compact": (150, 36)},  # a slice stays in the cache
    "cuda": {"exact": (150, 28), "compact": (500, 24)},
}
# Launching one block's kernels: for each micro-batch, and for its update.
_PASS_SECONDS, _UPDATE_SECONDS = (4e-3, 2.2e-3), (7e-3, 2.2e-3)
_FORWARD_SHARE = 0.25  # of a training step's compute
_FP8_SPEED_UP = 1.5  # of the blocks


@dataclass(frozen=True)
class Traffic:
    """The bytes that one worker moves in a step, between the device and the place where they are parked."""

    forward_in_bytes: float
    backward_in_bytes: float
    out_bytes: float

    @property
    def total_bytes(self) -> float:
        return self.forward_in_bytes + self.backward_in_bytes + self.out_bytes


def step_seconds(profile: ModelProfile, plan: Plan, speed: Speed) -> float:
    """Without any time on the network. A pipeline's workers idle while it fills and empties."""
    micro_batches = -(-profile.replica_rows // plan.micro_rows)
    slowest = max(_worker_seconds(share, plan, speed) for share in profile.shares)
    return slowest * (1 + (profile.parallel_dims.stages - 1) / micro_batches)


def _worker_seconds(profile: ModelProfile, plan: Plan, speed: Speed) -> float:
    tokens, micro_batches = profile.rows * plan.seq_len, -(-profile.rows // plan.micro_rows)
    shards = plan.replicas if plan.sharded else 1
    updated = profile.active_share / shards * (profile.rule is not None)
    trained = sum(unit.trained for unit in profile.units)

    blocks, head = profile.forward_flops_per_token
    recomputed = min(1, plan.recomputed_blocks / profile.blocks) * _RECOMPUTED_SHARE[plan.compiles_blocks]
    blocks /= _FP8_SPEED_UP if plan.fp8 and plan.compiles_blocks else 1
    flops = tokens * (blocks * (profile.passes + recomputed) + head * profile.passes)
    # Every micro-batch, and every chunk at the head, reads the weights and adds to the gradients.
    moved = 16 * sum(unit.parameters for unit in profile.units) * micro_batches
    moved += 16 * profile.head_parameters * (tokens // plan.head_tokens)
    moved += int(trained * updated) * _UPDATE_BYTES_MOVED[plan.device][plan.precision][plan.compiles_update]
    computing = flops / speed.flops / _MATMUL_SHARE[plan.device][plan.compiles_blocks]
    computing += moved / speed.memory_bytes_per_second
    launching = profile.blocks * (
        micro_batches * _PASS_SECONDS[plan.compiles_blocks] + bool(updated) * _UPDATE_SECONDS[plan.compiles_update]
    )

    bus, disk = bus_traffic(profile, plan), disk_traffic(profile, plan)
    bus_rate = speed.bus_bytes_per_second
    if plan.device == "cpu":
        return computing + launching + max(bus.total_bytes / bus_rate, disk.total_bytes / _DISK_BYTES_PER_SECOND)

    # The bus carries both ways at once, but the disk has one thread for reading and writing.
    forward_moving = max(bus.forward_in_bytes / bus_rate, disk.forward_in_bytes / _DISK_BYTES_PER_SECOND)
    backward_moving = max(
        max(bus.backward_in_bytes, bus.out_bytes) / bus_rate,
        (disk.backward_in_bytes + disk.out_bytes) / _DISK_BYTES_PER_SECOND,
    )
    forward = computing * _FORWARD_SHARE if profile.rule else computing
    overlapped = max(forward, forward_moving) + max(computing - forward, backward_moving)
    # No compute hides the embedding's trips at the two ends of a step.
    embedding_bytes = 2 * profile.offloaded_weight_bytes(plan.offloaded_weights)[0]
    embedding_bytes += int(profile.offloaded_state_bytes(plan.offloaded_states)[0] * profile.active_share)
    return max(overlapped, launching) + embedding_bytes / shards / bus_rate


def bus_traffic(profile: ModelProfile, plan: Plan) -> Traffic:
    """Everything that is parked crosses the bus, wherever it is kept. `profile` is one worker's share."""
    return _traffic(
        profile, plan, plan.offloaded_weights, plan.offloaded_states, plan.offloaded_inputs, plan.offloads_gradients
    )


def disk_traffic(profile: ModelProfile, plan: Plan) -> Traffic:
    return _traffic(profile, plan, plan.weights_on_disk, plan.states_on_disk, plan.inputs_on_disk, gradients=False)


def _traffic(profile: ModelProfile, plan: Plan, weights: int, states: int, inputs: int, gradients: bool) -> Traffic:
    """The counts are those of the plan for one tier. Weights come in for both passes of every wave."""
    shards = plan.replicas if plan.sharded else 1
    waves = math.ceil(profile.rows / (plan.micro_rows * plan.microbatches_per_group))
    unit_bytes = [count / shards for count in profile.offloaded_weight_bytes(weights)]
    # A head that is tied to the embedding fetches that table once more.
    is_tied = profile.head_parameters > profile.units[-1].parameters
    forward_in = waves * (sum(unit_bytes) + (unit_bytes[0] if is_tied else 0))
    if profile.rule is None:
        return Traffic(forward_in, 0, 0)

    # Backward stops at the lowest unit that trains. A tied table is the embedding's, so then it goes all the way.
    lowest = next((depth for depth, unit in enumerate(profile.units) if unit.trained), len(profile.units))
    # The last block and the head are still on the device when backward starts.
    backward_in = waves * sum(unit_bytes[lowest:-2])
    if profile.parallel_dims.stages == 1:
        # Likewise the embedding and the first block are still there when the next wave starts.
        forward_in -= (waves - 1) * sum(unit_bytes[lowest:2])

    updated_weights = []
    parked_gradients = []
    for count_bytes, unit in zip(unit_bytes, profile.units, strict=True):
        trained = unit.trained * profile.active_share
        updated_weights.append(count_bytes * trained / max(1, unit.parameters))
        parked_gradients.append(4 * trained / shards if gradients else 0)
    if profile.rule.clip_by == "model" or profile.parallel_dims.stages > 1:
        # The update is then a pass of its own. It starts with the two units that backward has left on the device.
        backward_in += sum(updated_weights[lowest + 2 :]) + sum(parked_gradients[lowest + 2 :])
    out = sum(updated_weights) + sum(parked_gradients)

    # State and inputs go out once and come back once.
    round_trip = sum(profile.offloaded_state_bytes(states)) * profile.active_share / shards
    hidden_dtype = plan.working_dtype(STORED_DTYPES[plan.precision])
    traced_inputs = max(0, min(inputs, profile.blocks) - max(0, lowest - 1))
    round_trip += traced_inputs * profile.rows * plan.seq_len * profile.width * hidden_dtype.itemsize
    return Traffic(forward_in, backward_in + round_trip, out + round_trip)
