"""What a plan costs in time."""

from shoestring.planning.plan import DTYPES, Plan
from shoestring.planning.speed import Speed
from shoestring.planning.workload import Workload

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
_FP8_SPEED_UP = 1.5  # of the blocks


def step_seconds(work: Workload, plan: Plan, speed: Speed) -> float:
    """Without any time on the network. A pipeline's workers idle while it fills and empties."""
    micro_batches = -(-work.replica_rows // plan.micro_rows)
    slowest = max(_worker_seconds(share, plan, speed) for share in work.shares)
    return slowest * (1 + (work.team.stages - 1) / micro_batches)


def _worker_seconds(work: Workload, plan: Plan, speed: Speed) -> float:
    tokens, micro_batches = work.rows * plan.seq_len, -(-work.rows // plan.micro_rows)
    shards = plan.replicas if plan.sharded else 1
    updated = work.active_share / shards * (work.rule is not None)
    trained = sum(unit.trained for unit in work.units)

    blocks, head = work.forward_flops_per_token
    recomputed = min(1, plan.recomputed_blocks / work.blocks) * _RECOMPUTED_SHARE[plan.compiles_blocks]
    blocks /= _FP8_SPEED_UP if plan.fp8 and plan.compiles_blocks else 1
    flops = tokens * (blocks * (work.passes + recomputed) + head * work.passes)
    # Every micro-batch, and every chunk at the head, reads the weights and adds to the gradients.
    moved = 16 * sum(unit.parameters for unit in work.units) * micro_batches
    moved += 16 * work.head_parameters * (tokens // plan.head_tokens)
    moved += int(trained * updated) * _UPDATE_BYTES_MOVED[plan.device][plan.precision][plan.compiles_update]
    computing = flops / speed.flops / _MATMUL_SHARE[plan.device][plan.compiles_blocks]
    computing += moved / speed.memory_bytes_per_second
    launching = work.blocks * (
        micro_batches * _PASS_SECONDS[plan.compiles_blocks] + bool(updated) * _UPDATE_SECONDS[plan.compiles_update]
    )

    weights, states = work.spread_weight_bytes(plan.parked_weights), work.spread_state_bytes(plan.parked_states)
    inputs = tokens * work.width * DTYPES[plan.compute].itemsize
    crossing = sum(states) * updated + sum(weights) + 4 * trained * updated * plan.parks_gradients
    crossing = (crossing + plan.parked_inputs * inputs) / speed.bus_bytes_per_second
    # One thread reads and writes: state and inputs both ways, and weights in for each pass and out once.
    on_disk = 2 * updated * sum(work.spread_state_bytes(plan.states_on_disk)) + 2 * plan.inputs_on_disk * inputs
    on_disk = (on_disk + 3 * sum(work.spread_weight_bytes(plan.weights_on_disk))) / _DISK_BYTES_PER_SECOND
    if plan.device == "cpu":
        return computing + launching + max(2 * crossing, on_disk)
    # State crosses during backward, which is about three quarters of a step. The embedding's trips hide behind nothing.
    exposed = (2 * weights[0] + states[0] * updated) / speed.bus_bytes_per_second
    return max(computing, launching, computing / 4 + max(crossing, on_disk)) + exposed
