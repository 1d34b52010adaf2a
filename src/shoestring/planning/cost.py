"""What a plan costs in memory and time. This mirrors what the engine holds at each stage."""

from collections import Counter
from dataclasses import dataclass

from shoestring.planning.hardware import CUDA_CONTEXT_BYTES
from shoestring.planning.plan import DISK_STAGING_BYTES, DTYPES, STORED_DTYPES, UPDATE_SLICE_VALUES, Plan
from shoestring.planning.workload import Workload

_MIB = 2**20
_PROCESS_BYTES = {"cpu": 550 * _MIB, "cuda": 1800 * _MIB}  # Python, torch, the tokenizer and CUDA's libraries
_COMPILER_BYTES = 250 * _MIB
_BACKWARD_GROWTH = 1.3  # a block's backward holds gradients of its activations beside them
_ALLOCATOR_SLACK = 1.1
_UPDATE_TEMPORARIES = 16
CHECKPOINT_FILE_BYTES = 128 * _MIB  # or one larger tensor; a file is copied twice on its way to the disk


@dataclass(frozen=True)
class Memory:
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


@dataclass(frozen=True)
class Speed:
    flops: float  # of a large matrix product
    memory_bytes_per_second: float
    bus_bytes_per_second: float  # each way, with both in use
    launch_seconds: float  # Python's share of one block on one micro-batch


# Plans are compared at these speeds, not at measured ones, so that the same command always makes the same choice.
NOMINAL_SPEED = {"cpu": Speed(300e9, 20e9, 5e9, 2e-3), "cuda": Speed(150e12, 800e9, 18e9, 1e-3)}
_DISK_BYTES_PER_SECOND = 1.5e9
_MATMUL_SHARE = {False: 0.62, True: 0.75}  # of a block's time, by whether it is compiled
_UPDATE_BYTES_MOVED = {("exact", False): 70, ("exact", True): 28, ("compact", False): 170, ("compact", True): 24}


def memory(work: Workload, plan: Plan) -> Memory:
    """The fullest GPU, and the RAM of all the workers on a machine."""
    each = [_worker_memory(share, plan) for share in work.shares]
    local = [each[index % len(each)] for index in range(work.team.local_size)]
    if len(local) < len(each):  # this machine may get any part of the pipeline
        local = [max(each, key=lambda worker: worker.host_bytes + worker.disk_bytes)] * len(local)
    host = sum((Counter(worker.host) for worker in local), Counter[str]())
    disk = sum((Counter(worker.disk) for worker in local), Counter[str]())
    stored_size = STORED_DTYPES[plan.precision].itemsize
    largest_file = max(
        min(CHECKPOINT_FILE_BYTES, work.weight_bytes), *(unit.largest_tensor * stored_size for unit in work.units)
    )
    saving = (2 + bool(disk) + (plan.device == "cuda")) * largest_file * (work.rule is not None)
    # Workers load one after another, and before any state is made.
    not_yet_held = sum(count for name, count in local[-1].host.items() if name != "program")
    host["loading and saving"] = max(
        saving - host["working memory"], work.loaded_at_once * stored_size + largest_file - not_yet_held
    )
    return Memory(max(each, key=lambda worker: worker.gpu_bytes).gpu, dict(+host), dict(disk))


def _worker_memory(work: Workload, plan: Plan) -> Memory:
    stored_size, shards = STORED_DTYPES[plan.precision].itemsize, plan.replicas if plan.sharded else 1
    weights = [unit.parameters * stored_size // shards for unit in work.units]
    states = [unit.state_bytes // shards for unit in work.units]
    activations = _Activations(work, plan)
    resident = Counter(
        {
            "weights": sum(weights[plan.parked_weights :]),
            "optimizer state": sum(states[plan.parked_states :]),
            "working memory": _working_bytes(work, plan, activations, weights, states),
        }
    )
    parked = Counter(
        {
            "weights": sum(weights[: plan.parked_weights]) + work.idle_parameters * stored_size,
            "optimizer state": sum(states[: plan.parked_states]),
            "block inputs": min(plan.parked_inputs, work.blocks) * activations.wave_input * work.waves_under_way,
            "gradients": 4 * sum(unit.trained for unit in work.units) // shards * plan.parks_gradients,
            "replica sync": work.exchange_bytes,
            "program": _PROCESS_BYTES[plan.device] + _COMPILER_BYTES * plan.compiles_update,
        }
    )
    disk = Counter(
        {"weights": sum(weights[: plan.weights_on_disk]), "optimizer state": sum(states[: plan.states_on_disk])}
    )
    disk["block inputs"] = min(plan.inputs_on_disk, work.blocks) * activations.wave_input * work.waves_under_way
    if plan.device == "cpu":
        return Memory({}, dict(resident + parked - disk), dict(+disk))
    parked["program"] += DISK_STAGING_BYTES * any(disk.values())
    return Memory(dict(resident + Counter(CUDA=CUDA_CONTEXT_BYTES)), dict(parked - disk), dict(+disk))


class _Activations:
    """Bytes of hidden states, for a whole wave or for one micro-batch."""

    def __init__(self, work: Workload, plan: Plan) -> None:
        half, native = plan.compute != "fp32", (plan.precision, plan.compute) == ("compact", "bf16")
        tokens, size = plan.micro_rows * plan.seq_len, DTYPES[plan.compute].itemsize
        self.weight_size = 2 if native else 4
        self.wave_input = (
            min(work.rows, plan.micro_rows * plan.wave_size) * plan.seq_len * work.width * self.weight_size
        )
        saved_half, saved_fp32 = work.anatomy.saved_bytes_half, work.anatomy.saved_bytes_fp32
        saved = saved_half if native else (2 * saved_half + saved_fp32) / 3 if half else saved_fp32
        self.micro_block = tokens * work.block_widths * saved
        scores = (work.builds_scores and plan.attention == "own") or (work.drops_attention and plan.device == "cpu")
        if scores:
            self.micro_block += tokens * plan.seq_len * work.heads * (4 + size * (1 + 2 * work.drops_attention))
        if work.packed and plan.attention == "own":  # a mask for each pair of tokens
            self.micro_block += tokens * plan.seq_len * size
        if half and not native:  # autocast's copies of the weights
            self.micro_block += 2 * work.block_parameters_per_token / work.blocks
        self.wave_masks = plan.wave_size * tokens * plan.seq_len * (size if work.builds_scores else work.packed)
        self.logits = min(plan.head_tokens, tokens) * work.vocabulary * (2 * size if plan.compiles_update else 12)
        self.head_cast = 2 * work.head_parameters * (half and not native)


def _working_bytes(work: Workload, plan: Plan, sizes: _Activations, weights: list[int], states: list[int]) -> int:
    """The worst moment of a step: the head, some block's backward, or the embedding's update."""
    units, last = work.units, len(work.units) - 1
    # Bytes a parameter of the working copy: widened, or gathered from the shards for this stage and the next.
    copied = sizes.weight_size * (3 if plan.sharded else plan.precision == "compact" and plan.compute != "bf16")
    passing = [
        weights[index] * (index < plan.parked_weights)
        + states[index] * (index < plan.parked_states)
        + 4 * unit.trained * plan.parks_gradients
        for index, unit in enumerate(units)
    ]
    tied = work.head_parameters - units[last].parameters
    tied_table = tied * STORED_DTYPES[plan.precision].itemsize * (plan.parked_weights > 0)
    everything = sum(unit.parameters for unit in units)
    head = sizes.logits + sizes.head_cast + tied_table + work.head_parameters * min(copied, sizes.weight_size)
    if work.rule is None:
        block = sizes.micro_block + 2 * max(unit.parameters for unit in units) * copied
        peak = max(head, block) + sum(sorted(passing)[-3:]) + 3 * sizes.wave_input + sizes.wave_masks
        return int(_ALLOCATOR_SLACK * (peak + everything * copied * (not plan.splits)))

    several_waves = work.rows > plan.micro_rows * plan.wave_size
    holds = several_waves or (work.rule.clip_by == "model" and not plan.parks_gradients) or not plan.splits
    holds = holds or work.team.stages > 1
    summed = work.rows > plan.micro_rows

    def fresh_gradient(parameters: int, accumulates: bool) -> int:
        return parameters * (sizes.weight_size * (1 + 2 * (plan.replicas > 1)) + 4 * (accumulates and not holds))

    def tape(depth: int) -> float:
        """What the blocks up to `depth` hold for their backward."""
        recomputed = min(depth, plan.recomputed_blocks)
        inputs = max(0, recomputed - plan.parked_inputs) + min(2, plan.parked_inputs) + 2
        kept = (depth - recomputed) * plan.wave_size * sizes.micro_block
        return work.waves_under_way * (kept + inputs * sizes.wave_input + sizes.wave_masks)

    chunked = summed or plan.head_tokens < plan.micro_rows * plan.seq_len
    moments = [
        tape(work.blocks) + head + fresh_gradient(work.head_parameters, chunked) + sum(passing[last - 1 :]),
        4 * units[0].trained * ((not holds) + (plan.replicas > 1))
        + units[0].parameters * min(copied, 4)
        + sum(passing[:2])
        + tape(0),
    ]
    for depth in range(1, last):
        rebuilt = sizes.micro_block * (_BACKWARD_GROWTH - (depth > plan.recomputed_blocks))
        gradients = fresh_gradient(units[depth].trained, summed) + 4 * tied * (not holds)
        window = sum(passing[depth - 1 : depth + 2]) + units[depth].parameters * copied
        moments.append(tape(depth) + rebuilt + gradients + window + tied_table * (depth == last - 1))
    whole = 0 if plan.splits else everything * (sizes.weight_size * summed + min(copied, 4))
    update = UPDATE_SLICE_VALUES[plan.device] * 4 * _UPDATE_TEMPORARIES
    held = 4 * sum(unit.trained for unit in units) * work.active_share * holds
    borrowed = tied * 2 * (sizes.weight_size + 4) * (plan.stage_starts != (0,) and not units[0].parameters)
    return int(_ALLOCATOR_SLACK * (max(moments) + held + borrowed + whole + update))


def step_seconds(work: Workload, plan: Plan, speed: Speed) -> float:
    """Without any time on the network. A pipeline's workers idle while it fills and empties."""
    micro_batches = -(-work.replica_rows // plan.micro_rows)
    return max(_worker_seconds(share, plan, speed) for share in work.shares) * (
        1 + (work.team.stages - 1) / micro_batches
    )


def _worker_seconds(work: Workload, plan: Plan, speed: Speed) -> float:
    blocks, head = work.forward_flops_per_token
    recomputed = min(1, plan.recomputed_blocks / work.blocks)
    flops = work.rows * plan.seq_len * (blocks * (work.passes + recomputed) + head * work.passes)
    updated = work.active_share / (plan.replicas if plan.sharded else 1)
    micro_batches = -(-work.rows // plan.micro_rows)
    parameters = sum(unit.parameters for unit in work.units)
    # Every micro-batch, and every chunk at the head, reads the weights and adds to the gradients.
    moved = parameters * micro_batches * 16 + work.head_parameters * (work.rows * plan.seq_len // plan.head_tokens) * 16
    trained = sum(unit.trained for unit in work.units) * (work.rule is not None)
    moved += int(trained * updated) * _UPDATE_BYTES_MOVED[plan.precision, plan.compiles_update]
    computing = flops / speed.flops / _MATMUL_SHARE[plan.compiles_blocks] + moved / speed.memory_bytes_per_second
    launching = speed.launch_seconds * work.blocks * micro_batches
    parked_weights = sum(unit.parameters for unit in work.units[: plan.parked_weights])
    crossing = (
        sum(unit.state_bytes for unit in work.units[: plan.parked_states]) * updated
        + parked_weights * STORED_DTYPES[plan.precision].itemsize
        + 4 * trained * updated * plan.parks_gradients
    ) / speed.bus_bytes_per_second
    # One thread reads and writes: state both ways, and weights in for each pass and out once.
    on_disk = 2 * updated * sum(unit.state_bytes for unit in work.units[: plan.states_on_disk])
    on_disk += (
        3 * STORED_DTYPES[plan.precision].itemsize * sum(unit.parameters for unit in work.units[: plan.weights_on_disk])
    )
    on_disk += 2 * plan.inputs_on_disk * work.rows * plan.seq_len * work.width * DTYPES[plan.compute].itemsize
    crossing = max(crossing * (2 if plan.device == "cpu" else 1), on_disk / _DISK_BYTES_PER_SECOND)
    if plan.device == "cpu":
        return computing + launching + crossing
    # State crosses during backward, which is about three quarters of a step.
    # Nothing hides a parked embedding's trip at the two ends of a step.
    exposed = 2 * work.units[0].parameters * STORED_DTYPES[plan.precision].itemsize * (plan.parked_weights > 0)
    return max(computing, launching, computing / 4 + crossing) + exposed / speed.bus_bytes_per_second
