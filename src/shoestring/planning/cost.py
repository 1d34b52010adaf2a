"""What a plan costs in memory and time. This mirrors what the engine holds at each stage."""

from dataclasses import dataclass

from shoestring.planning.hardware import CUDA_CONTEXT_BYTES
from shoestring.planning.plan import DTYPES, STORED_DTYPES, UPDATE_SLICE_VALUES, Plan
from shoestring.planning.workload import Workload

_MIB = 2**20
_PROCESS_BYTES = {"cpu": 500 * _MIB, "cuda": 1800 * _MIB}  # Python, torch, the tokenizer and CUDA's libraries
_COMPILER_BYTES = 250 * _MIB
_BACKWARD_GROWTH = 1.3  # a block's backward holds gradients of its activations beside them
_ALLOCATOR_SLACK = {"cpu": 1.1, "cuda": 1.03}
_UPDATE_TEMPORARIES = 16
CHECKPOINT_FILE_BYTES = 128 * _MIB  # or one larger tensor; a file is copied twice on its way to the disk


@dataclass(frozen=True)
class Memory:
    """Peak bytes by what they hold."""

    gpu: dict[str, int]
    host: dict[str, int]

    @property
    def gpu_bytes(self) -> int:
        return sum(self.gpu.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())


@dataclass(frozen=True)
class Speed:
    flops: float  # of a large matrix product
    memory_bytes_per_second: float
    bus_bytes_per_second: float  # each way, with both in use
    launch_seconds: float  # Python's share of one block on one micro-batch


# Plans are compared at these speeds, not at measured ones, so that the same command always makes the same choice.
NOMINAL_SPEED = {"cpu": Speed(300e9, 20e9, 5e9, 2e-3), "cuda": Speed(150e12, 800e9, 18e9, 1e-3)}
_MATMUL_SHARE = {False: 0.62, True: 0.75}  # of a block's time, by whether it is compiled
_UPDATE_BYTES_MOVED = {("exact", False): 70, ("exact", True): 28, ("compact", False): 170, ("compact", True): 24}


def memory(work: Workload, plan: Plan) -> Memory:
    stored_size = STORED_DTYPES[plan.precision].itemsize
    weights = [unit.parameters * stored_size for unit in work.units]
    states = [unit.state_bytes for unit in work.units]
    activations = _Activations(work, plan)
    resident = {
        "weights": sum(weights[plan.parked_weights :]),
        "optimizer state": sum(states[plan.parked_states :]),
        "working memory": _working_bytes(work, plan, activations, weights, states),
    }
    parked = {
        "weights": sum(weights[: plan.parked_weights]) + work.weight_bytes - sum(weights),
        "optimizer state": sum(states[: plan.parked_states]),
        "block inputs": plan.parked_inputs * activations.wave_input,
        "gradients": 4 * sum(unit.parameters for unit in work.units) * plan.parks_gradients,
        "program": _PROCESS_BYTES[plan.device] + _COMPILER_BYTES * plan.compiles_update,
    }
    largest_file = max(
        min(CHECKPOINT_FILE_BYTES, sum(weights)), *(unit.largest_tensor * stored_size for unit in work.units)
    )
    saving = 2 * largest_file * (work.rule is not None)
    if plan.device == "cpu":
        resident["working memory"] = max(resident["working memory"], saving)
        return Memory({}, _nonzero({name: resident.get(name, 0) + parked.get(name, 0) for name in resident | parked}))
    # The model passes through RAM on its way to the GPU, before anything else is parked.
    passing = max(saving, work.weight_bytes + largest_file + parked["program"] - sum(parked.values()))
    return Memory(_nonzero(resident | {"CUDA": CUDA_CONTEXT_BYTES}), _nonzero(parked | {"loading and saving": passing}))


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
        scores = (work.builds_scores and not plan.flex_attention) or (work.drops_attention and plan.device == "cpu")
        if scores:
            self.micro_block += tokens * plan.seq_len * work.heads * (4 + size * (1 + 2 * work.drops_attention))
        if work.packed and not plan.flex_attention:  # a mask for each pair of tokens
            self.micro_block += tokens * plan.seq_len * size
        if half and not native:  # autocast's copies of the weights
            self.micro_block += 2 * work.block_parameters_per_token / work.blocks
        self.wave_masks = plan.wave_size * tokens * plan.seq_len * (size if work.builds_scores else work.packed)
        self.logits = min(plan.head_tokens, tokens) * work.vocabulary * (2 * size if plan.compiles_update else 12)
        self.head_cast = 2 * work.head_parameters * (half and not native)


def _working_bytes(work: Workload, plan: Plan, sizes: _Activations, weights: list[int], states: list[int]) -> int:
    """The worst moment of a step: the head, some block's backward, or the embedding's update."""
    units, last = work.units, len(work.units) - 1
    widened = plan.precision == "compact" and plan.compute != "bf16"
    passing = [
        weights[index] * (index < plan.parked_weights)
        + states[index] * (index < plan.parked_states)
        + 4 * unit.parameters * plan.parks_gradients
        for index, unit in enumerate(units)
    ]
    tied = work.head_parameters - units[last].parameters
    tied_table = tied * STORED_DTYPES[plan.precision].itemsize * (plan.parked_weights > 0)
    everything = sum(unit.parameters for unit in units)
    head = sizes.logits + sizes.head_cast + tied_table + 4 * work.head_parameters * widened
    if work.rule is None:
        block = sizes.micro_block + 8 * max(unit.parameters for unit in units) * widened
        peak = max(head, block) + sum(sorted(passing)[-3:]) + 3 * sizes.wave_input + sizes.wave_masks
        return int(_ALLOCATOR_SLACK[plan.device] * (peak + 4 * everything * (widened and not plan.splits)))

    several_waves = work.rows > plan.micro_rows * plan.wave_size
    holds = several_waves or (work.rule.clip_by == "model" and not plan.parks_gradients) or not plan.splits
    summed = work.rows > plan.micro_rows

    def fresh_gradient(parameters: int, accumulates: bool) -> int:
        return parameters * (sizes.weight_size + 4 * (accumulates and not holds))

    def tape(depth: int) -> float:
        """What the blocks up to `depth` hold for their backward."""
        recomputed = min(depth, plan.recomputed_blocks)
        inputs = max(0, recomputed - plan.parked_inputs) + min(2, plan.parked_inputs) + 2
        return (depth - recomputed) * plan.wave_size * sizes.micro_block + inputs * sizes.wave_input + sizes.wave_masks

    chunked = summed or plan.head_tokens < plan.micro_rows * plan.seq_len
    moments = [
        tape(work.blocks) + head + fresh_gradient(work.head_parameters, chunked) + sum(passing[last - 1 :]),
        4 * units[0].parameters * (not holds) + 4 * units[0].parameters * widened + sum(passing[:2]) + tape(0),
    ]
    for depth in range(1, last):
        rebuilt = sizes.micro_block * (_BACKWARD_GROWTH - (depth > plan.recomputed_blocks))
        gradients = fresh_gradient(units[depth].parameters, summed) + 4 * tied * (not holds)
        window = sum(passing[depth - 1 : depth + 2]) + 4 * units[depth].parameters * widened
        moments.append(tape(depth) + rebuilt + gradients + window + tied_table * (depth == last - 1))
    whole = 0 if plan.splits else everything * (sizes.weight_size * summed + 4 * widened)
    update = UPDATE_SLICE_VALUES[plan.device] * 4 * _UPDATE_TEMPORARIES
    return int(_ALLOCATOR_SLACK[plan.device] * (max(moments) + 4 * everything * holds + whole + update))


def step_seconds(work: Workload, plan: Plan, speed: Speed) -> float:
    blocks, head = work.forward_flops_per_token
    passes = 3 if work.rule else 1
    flops = work.rows * plan.seq_len * (blocks * (passes + plan.recomputed_blocks / work.blocks) + head * passes)
    micro_batches = -(-work.rows // plan.micro_rows)
    parameters = sum(unit.parameters for unit in work.units)
    # Every micro-batch reads the weights and adds to the gradients.
    moved = parameters * micro_batches * 16
    moved += parameters * _UPDATE_BYTES_MOVED[plan.precision, plan.compiles_update] * (work.rule is not None)
    computing = flops / speed.flops / _MATMUL_SHARE[plan.compiles_blocks] + moved / speed.memory_bytes_per_second
    launching = speed.launch_seconds * work.blocks * micro_batches
    parked_weights = sum(unit.parameters for unit in work.units[: plan.parked_weights])
    crossing = (
        sum(unit.state_bytes for unit in work.units[: plan.parked_states])
        + parked_weights * STORED_DTYPES[plan.precision].itemsize
        + 4 * parameters * plan.parks_gradients
    ) / speed.bus_bytes_per_second
    if plan.device == "cpu":
        return computing + launching + 2 * crossing
    # State crosses during backward, which is about three quarters of a step.
    return max(computing, launching, computing / 4 + crossing)


def _nonzero(parts: dict[str, int]) -> dict[str, int]:
    return {name: count_bytes for name, count_bytes in parts.items() if count_bytes}
