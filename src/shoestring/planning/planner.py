"""Choosing the fastest plan that fits the budgets."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from shoestring.config.sections import Compute, Numbers, Placement, Precision
from shoestring.device import Backend, Device
from shoestring.errors import UserError, import_extra
from shoestring.planning.cost import memory
from shoestring.planning.hardware import Hardware
from shoestring.planning.kernel_choice import with_kernels
from shoestring.planning.plan import Plan
from shoestring.planning.speed import nominal_speed
from shoestring.planning.timing import step_seconds
from shoestring.planning.workload import Workload

_MOST_MICRO_TOKENS = {"cpu": 2048, "cuda": 16384}  # larger ones are no faster
_MOST_CPU_HEAD_TOKENS = 1024  # the same
_LOGITS_AT_ONCE = {"cpu": (2**25, 2**22), "cuda": (2**31, 2**30, 2**29, 2**28, 2**27, 2**25)}  # tried in this order
_CPU_TRAINING_LOGITS = (2**28, 2**27)  # tried first: they spare passes over the head's gradient
_AS_GOOD_AS_FASTEST = {"cpu": 1.005, "cuda": 1.01}  # among these the least RAM wins
_WORTH_PARKING_WEIGHTS = 1.04  # they take as much RAM again, so they must gain this much speed
_NEGLIGIBLE_BYTES = 256 * 2**20
# These are parts of a `model_type`. Such models' activations pass fp16's largest number, whatever the loss scale.
_OVERFLOW_FP16 = ("gemma", "glm4", "gpt_oss", "qwen3_5")


def choose_numbers(numbers: Numbers, backend: Backend, family: str = "") -> tuple[Precision, Compute]:
    """Settles `auto` for a model whose `model_type` is `family`."""
    if numbers.compute == "fp8":
        if not backend.has_fp8:
            raise UserError(
                "--compute fp8 needs a GPU that has it, such as an RTX 40, an H100 or an MI300. "
                f"This is {backend.name}."
            )
        import_extra("torchao.float8")

    precision: Precision
    if numbers.precision != "auto":
        precision = numbers.precision
    elif backend.has_bf16 or backend.device == "cuda":
        # A GPU without bf16 products can still store bf16, and it has no memory to spare.
        precision = "compact"
    else:
        precision = "exact"

    compute: Compute
    if numbers.compute != "auto":
        compute = numbers.compute
    elif backend.has_bf16:
        compute = "bf16"
    elif backend.has_fp16 and not any(name in family for name in _OVERFLOW_FP16):
        compute = "fp16"
    else:
        compute = "fp32"
    return precision, compute


def make_plan(work: Workload, hardware: Hardware, placement: Placement, compute: Compute) -> Plan:
    """The fastest plan that fits or, where none does, the one that comes nearest."""
    base = Plan(
        device=hardware.device,
        precision=work.precision,
        compute="bf16" if compute == "fp8" else compute,
        fp8=compute == "fp8",
        splits=work.anatomy.splits,
        seq_len=work.seq_len,
        micro_rows=work.replica_rows,
        wave_size=1,
        head_tokens=work.seq_len,
        replicas=work.team.replicas,
        sharded=work.team.sharded,
        stage_starts=work.stage_starts,
    )
    base = with_kernels(work, base, hardware, placement)
    speed = nominal_speed(hardware)
    options = [plan for shape in _shapes(work, base, placement) for plan in _fitted(work, shape, hardware, placement)]
    fitting = [plan for plan in options if fits(work, plan, hardware)]
    if not fitting:
        return min(options, key=lambda plan: shortfall_bytes(work, plan, hardware))
    seconds = {
        plan: step_seconds(work, plan, speed) * (_WORTH_PARKING_WEIGHTS if plan.parked_weights else 1)
        for plan in fitting
    }
    if in_memory := [plan for plan in fitting if not plan.uses_disk]:
        seconds = {plan: seconds[plan] for plan in in_memory}  # the disk wears, so it is the last resort
    fastest = [plan for plan in seconds if seconds[plan] <= _AS_GOOD_AS_FASTEST[base.device] * min(seconds.values())]
    least_bytes = min(memory(work, plan).host_bytes for plan in fastest)
    return next(plan for plan in fastest if memory(work, plan).host_bytes < least_bytes + _NEGLIGIBLE_BYTES)


def shortfall_bytes(work: Workload, plan: Plan, hardware: Hardware) -> tuple[int, ...]:
    """What the GPU, the host and the disk lack."""
    needed = memory(work, plan)
    budgets = hardware.gpu_budget_bytes, hardware.host_budget_bytes, hardware.disk_budget_bytes
    return tuple(
        max(0, need - budget)
        for need, budget in zip((needed.gpu_bytes, needed.host_bytes, needed.disk_bytes), budgets, strict=True)
    )


def fits(work: Workload, plan: Plan, hardware: Hardware) -> bool:
    return not any(shortfall_bytes(work, plan, hardware))


def _shapes(work: Workload, base: Plan, placement: Placement) -> Iterator[Plan]:
    """Ways to cut up a step, in the order of preference."""
    most_rows = max(1, _MOST_MICRO_TOKENS[base.device] // work.seq_len)
    even_sizes = {-(-work.replica_rows // count) for count in range(1, work.replica_rows + 1)}
    sizes = sorted((size for size in even_sizes if size <= most_rows), reverse=True)
    # Each at most three quarters of the one before, since near neighbours differ too little to be worth trying.
    spaced = sizes[:1]
    for size in sizes:
        spaced += [size] * (size <= 0.75 * spaced[-1])
    for head_tokens in _head_sizes(work, base.device):
        for rows in [min(placement.micro_batch, work.replica_rows)] if placement.micro_batch else spaced:
            count = -(-work.replica_rows // rows)
            wave_sizes = [count] if placement.offload in ("host", "disk") or base.sharded else [count, 1]
            for wave_size in dict.fromkeys(wave_sizes) if base.splits and work.team.stages == 1 else [1]:
                yield replace(base, micro_rows=rows, wave_size=wave_size, head_tokens=head_tokens)


def _head_sizes(work: Workload, device: Device) -> list[int]:
    """Positions whose logits exist at once, in the order of preference."""
    larger = _CPU_TRAINING_LOGITS if device == "cpu" and work.rule else ()
    sizes = [max(1, logits // work.vocabulary) for logits in (*larger, *_LOGITS_AT_ONCE[device])]
    if device == "cpu":
        sizes = [min(size, _MOST_CPU_HEAD_TOKENS) for size in sizes]
    return list(dict.fromkeys(sizes))


def _fitted(work: Workload, shape: Plan, hardware: Hardware, placement: Placement) -> Iterator[Plan]:
    """First, one that parks no more than recomputing every block would need. Then one that parks to recompute less."""
    can_recompute = work.blocks if shape.splits and work.rule and placement.recompute != "off" else 0
    ladder = list(_parking_ladder(work, replace(shape, recomputed_blocks=can_recompute)))
    if placement.offload in ("host", "disk"):
        ladder = ladder[-1:]
    elif placement.offload == "none" or shape.device == "cpu":
        ladder = ladder[:1]

    def first_with_room(plans: list[Plan], tier: int) -> Plan:
        """Or else the last. Each plan takes less of the tier than the one before."""
        index = bisect_left(plans, True, key=lambda plan: not shortfall_bytes(work, plan, hardware)[tier])
        return plans[min(index, len(plans) - 1)]

    device_tier, host_tier = 0 if shape.device == "cuda" else 1, 1
    least = first_with_room(ladder, device_tier)
    # Not the weights: they would double the RAM to spare a few blocks.
    more = [plan for plan in ladder[ladder.index(least) + 1 :] if not plan.parked_weights]
    for plan in [least, *more[-1:]]:
        if placement.offload in ("auto", "disk"):
            spilled = list(_disk_ladder(work, plan))
            plan = spilled[-1] if placement.offload == "disk" else first_with_room(spilled, host_tier)
        if placement.recompute != "on":
            counts = range(can_recompute + 1)
            plan = first_with_room([replace(plan, recomputed_blocks=count) for count in counts], device_tier)
        if placement.offload == "auto":  # the last blocks' inputs would be on the device anyway
            counts = range(plan.inputs_on_disk, plan.parked_inputs + 1)
            plan = first_with_room([replace(plan, parked_inputs=count) for count in counts], device_tier)
        yield plan
        if not plan.recomputed_blocks:
            return


def _disk_ladder(work: Workload, plan: Plan) -> Iterator[Plan]:
    """Moves what is parked from RAM to the disk: state, weights, inputs. On a CPU, what is resident is in RAM too."""
    yield plan
    on_cpu, units = plan.device == "cpu", len(work.units)
    states = units * bool(work.rule and work.rule.moments) if on_cpu else plan.parked_states
    for count in range(1, states + 1):
        yield (plan := replace(plan, states_on_disk=count, parked_states=max(count, plan.parked_states)))
    for count in range(1, (units * plan.splits if on_cpu else plan.parked_weights) + 1):
        yield (plan := replace(plan, weights_on_disk=count, parked_weights=max(count, plan.parked_weights)))
    for count in range(1, (work.blocks * bool(plan.splits and work.rule) if on_cpu else plan.parked_inputs) + 1):
        yield (plan := replace(plan, inputs_on_disk=count, parked_inputs=max(count, plan.parked_inputs)))


def _parking_ladder(work: Workload, plan: Plan) -> Iterator[Plan]:
    """From nothing parked to everything, a unit at a time: block inputs, optimizer state, gradients, weights."""
    yield plan
    if work.rule:
        for count in range(1, work.blocks + 1) if plan.splits else ():
            yield (plan := replace(plan, parked_inputs=count))
        for count in range(1, len(work.units) + 1) if work.rule.moments else ():
            yield (plan := replace(plan, parked_states=count))
        if (
            work.rule.clip_by == "model"
            and plan.splits
            and plan.micro_rows * plan.wave_size >= work.replica_rows
            and work.team.stages == 1
        ):
            yield (plan := replace(plan, parks_gradients=True))
    for count in range(1, len(work.units) + 1) if plan.splits else ():
        yield (plan := replace(plan, parked_weights=count))
