"""What a plan costs in time."""

from shoestring.planning.plan import DTYPES, Plan
from shoestring.planning.speed import Speed
from shoestring.planning.workload import Workload

_DISK_BYTES_PER_SECOND = 1.5e9
_MATMUL_SHARE = {False: 0.62, True: 0.8}  # of a block's time, by whether it is compiled
_UPDATE_BYTES_MOVED = {("exact", False): 70, ("exact", True): 28, ("compact", False): 170, ("compact", True): 24}
# Python's share of one block, by whether it is compiled: for each micro-batch, and for its update.
_PASS_SECONDS = {False: 2e-3, True: 1e-3}
_UPDATE_SECONDS = {False: 5e-3, True: 1e-3}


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
    flops = tokens * (blocks * (work.passes + min(1, plan.recomputed_blocks / work.blocks)) + head * work.passes)
    # Every micro-batch, and every chunk at the head, reads the weights and adds to the gradients.
    moved = 16 * sum(unit.parameters for unit in work.units) * micro_batches
    moved += 16 * work.head_parameters * (tokens // plan.head_tokens)
    moved += int(trained * updated) * _UPDATE_BYTES_MOVED[plan.precision, plan.compiles_update]
    computing = flops / speed.flops / _MATMUL_SHARE[plan.compiles_blocks] + moved / speed.memory_bytes_per_second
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
