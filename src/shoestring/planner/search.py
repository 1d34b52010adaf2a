"""Choosing the fastest plan that fits the budgets.

Choosing the attention kernel and what is compiled, from what the model and the device allow.

This is the only place where either is decided. The engine does as the plan says, so the plan's memory is the run's.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from shoestring.config.settings import Compute, MemoryConfig, Precision, PrecisionConfig
from shoestring.device import Capabilities, Device
from shoestring.errors import UserError, import_extra
from shoestring.modeling.attention import FLEX_TILES
from shoestring.planner.hardware import Hardware
from shoestring.planner.memory import memory
from shoestring.planner.plan import DTYPES, Plan
from shoestring.planner.profile import ModelProfile
from shoestring.planner.timing import step_seconds

_UPDATE_COMPILING_SECONDS = {"cpu": 15, "cuda": 25}
_BLOCK_COMPILING_SECONDS = {"cpu": 200, "cuda": 35}
_MOST_FROZEN_PATTERNS = 4  # each is one more graph to compile

# The shared memory that flex attention takes with torch's own tiles, by the bytes in one head of one token. These
# figures, and the rule for smaller tiles below, come from compiling its kernels with Triton for Ampere cards.
_TORCH_TILES_SHARED_BYTES = {256: 99_328, 512: 152_576}
_TILES_IN_SHARED_MEMORY = 4
_OTHER_SHARED_BYTES = 4096


def with_kernels(profile: ModelProfile, plan: Plan, backend: Capabilities, placement: MemoryConfig) -> Plan:
    """Under `--compile auto`, the plan compiles as much as the run is long enough to repay."""
    options = kernel_options(profile, plan, backend)
    speed = backend.backend.nominal_speed(backend)

    def run_seconds(option: Plan) -> float:
        seconds = profile.steps * step_seconds(profile, option, speed)
        if option.compiles_update:
            seconds += _UPDATE_COMPILING_SECONDS[plan.device]
        if option.compiles_blocks or option.attention == "flex":
            seconds += _BLOCK_COMPILING_SECONDS[plan.device]
        return seconds

    if placement.compile == "off":
        return options[0]
    if placement.compile == "on":
        return options[-1]
    return min(options, key=run_seconds)


def kernel_options(profile: ModelProfile, plan: Plan, backend: Capabilities) -> list[Plan]:
    """The plan with each choice of kernels that can run here, from compiling nothing to compiling the most."""
    # On a CPU, attending a document at a time saves more than compiled blocks would.
    by_document = plan.device == "cpu" and profile.packed and profile.can_split_documents
    # Only the flash kernel takes grouped heads. Without it SDPA would keep a score for every pair of tokens.
    lacks_flash = plan.device == "cuda" and (plan.compute == "fp32" or not backend.has_flash_attention)
    plain = replace(
        plan,
        attention="documents" if by_document else "own",
        flex_tile=0,
        repeats_kv=lacks_flash and profile.can_split_documents,
        compiles_blocks=False,
        compiles_update=False,
    )
    options = [plain]
    can_compile = backend.has_compiler and (backend.compiles_bf16 or plan.compute != "bf16")
    if profile.rule is None or not can_compile:
        return options

    # The update reads the weights as they are stored, where the blocks read a working copy.
    if backend.compiles_bf16 or plan.precision == "exact":
        options.append(replace(plain, compiles_update=True))

    # Routers are watched through hooks, and experts take shapes that follow the data: neither compiles.
    if not plan.layerwise or profile.routed or by_document:
        return options
    most = replace(options[-1], compiles_blocks=_has_few_frozen_patterns(profile))
    if backend.has_flex_attention and profile.can_flex and (profile.packed or profile.builds_scores):
        tile = _flex_tile(profile.head_size, DTYPES[plan.compute].itemsize, backend.shared_memory_bytes)
        if tile is not None:
            most = replace(most, attention="flex", flex_tile=tile, repeats_kv=False)
    if most != options[-1]:
        options.append(most)
    return options


def _has_few_frozen_patterns(profile: ModelProfile) -> bool:
    """Blocks share a compiled graph if the same weights of theirs are frozen, as they are under `--freeze-names`."""
    freeze_schedule = profile.freeze_schedule
    if freeze_schedule.settings.freeze == "random":
        return False
    patterns = {tuple(name in freeze_schedule.never_trained for name in block) for block in profile.shapes[1:-1]}
    partly_frozen = [pattern for pattern in patterns if any(pattern) and not all(pattern)]
    return len(partly_frozen) <= _MOST_FROZEN_PATTERNS


def _flex_tile(head_size: int, value_bytes: int, shared_memory_bytes: int) -> int | None:
    """The largest tile that fits in shared memory: 0 for torch's own, and None if not even the smallest does."""
    if not shared_memory_bytes:
        return 0
    padded_size = 1 << (head_size - 1).bit_length()  # the kernel rounds a head up to a power of two
    head_bytes = padded_size * value_bytes
    for most_head_bytes, needed_bytes in _TORCH_TILES_SHARED_BYTES.items():
        if head_bytes <= most_head_bytes and needed_bytes <= shared_memory_bytes:
            return 0
    for tile in FLEX_TILES:
        if _TILES_IN_SHARED_MEMORY * tile * head_bytes + _OTHER_SHARED_BYTES <= shared_memory_bytes:
            return tile
    return None


_MOST_MICRO_TOKENS = {"cpu": 2048, "cuda": 16384}  # larger ones are no faster
_MOST_CPU_HEAD_TOKENS = 1024  # the same
_LOGITS_AT_ONCE = {"cpu": (2**25, 2**22), "cuda": (2**31, 2**30, 2**29, 2**28, 2**27, 2**25)}  # tried in this order
_CPU_TRAINING_LOGITS = (2**28, 2**27)  # tried first: they spare passes over the head's gradient
_AS_GOOD_AS_FASTEST = {"cpu": 1.005, "cuda": 1.01}  # among these the least RAM wins
_WORTH_PARKING_WEIGHTS = 1.04  # they take as much RAM again, so they must gain this much speed
_NEGLIGIBLE_BYTES = 256 * 2**20
# These are parts of a `model_type`. Such models' activations pass fp16's largest number, whatever the loss scale.
_OVERFLOW_FP16 = ("gemma", "glm4", "gpt_oss", "qwen3_5")


def choose_numbers(numbers: PrecisionConfig, backend: Capabilities, family: str = "") -> tuple[Precision, Compute]:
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


def make_plan(profile: ModelProfile, hardware: Hardware, placement: MemoryConfig, compute: Compute) -> Plan:
    """The fastest plan that fits or, where none does, the one that comes nearest."""
    base = Plan(
        device=hardware.device,
        precision=profile.precision,
        compute="bf16" if compute == "fp8" else compute,
        fp8=compute == "fp8",
        layerwise=profile.structure.layerwise,
        seq_len=profile.seq_len,
        micro_rows=profile.replica_rows,
        microbatches_per_group=1,
        head_tokens=profile.seq_len,
        replicas=profile.parallel_dims.replicas,
        sharded=profile.parallel_dims.sharded,
        stage_starts=profile.stage_starts,
    )
    base = with_kernels(profile, base, hardware, placement)
    speed = hardware.backend.nominal_speed(hardware)
    options = [
        plan for shape in _shapes(profile, base, placement) for plan in _fitted(profile, shape, hardware, placement)
    ]
    fitting = [plan for plan in options if fits(profile, plan, hardware)]
    if not fitting:
        return min(options, key=lambda plan: shortfall_bytes(profile, plan, hardware))
    seconds = {
        plan: step_seconds(profile, plan, speed) * (_WORTH_PARKING_WEIGHTS if plan.offloaded_weights else 1)
        for plan in fitting
    }
    if in_memory := [plan for plan in fitting if not plan.uses_disk]:
        seconds = {plan: seconds[plan] for plan in in_memory}  # the disk wears, so it is the last resort
    fastest = [plan for plan in seconds if seconds[plan] <= _AS_GOOD_AS_FASTEST[base.device] * min(seconds.values())]
    least_bytes = min(memory(profile, plan).host_bytes for plan in fastest)
    return next(plan for plan in fastest if memory(profile, plan).host_bytes < least_bytes + _NEGLIGIBLE_BYTES)


def shortfall_bytes(profile: ModelProfile, plan: Plan, hardware: Hardware) -> tuple[int, ...]:
    """What the GPU, the host and the disk lack."""
    needed = memory(profile, plan)
    budgets = hardware.gpu_budget_bytes, hardware.host_budget_bytes, hardware.disk_budget_bytes
    return tuple(
        max(0, need - budget)
        for need, budget in zip((needed.gpu_bytes, needed.host_bytes, needed.disk_bytes), budgets, strict=True)
    )


def fits(profile: ModelProfile, plan: Plan, hardware: Hardware) -> bool:
    return not any(shortfall_bytes(profile, plan, hardware))


def _shapes(profile: ModelProfile, base: Plan, placement: MemoryConfig) -> Iterator[Plan]:
    """Ways to cut up a step, in the order of preference."""
    most_rows = max(1, _MOST_MICRO_TOKENS[base.device] // profile.seq_len)
    even_sizes = {-(-profile.replica_rows // count) for count in range(1, profile.replica_rows + 1)}
    sizes = sorted((size for size in even_sizes if size <= most_rows), reverse=True)
    # Each at most three quarters of the one before, since near neighbours differ too little to be worth trying.
    spaced = sizes[:1]
    for size in sizes:
        spaced += [size] * (size <= 0.75 * spaced[-1])
    for head_tokens in _head_sizes(profile, base.device):
        for rows in [min(placement.micro_batch, profile.replica_rows)] if placement.micro_batch else spaced:
            count = -(-profile.replica_rows // rows)
            wave_sizes = [count] if placement.offload in ("host", "disk") or base.sharded else [count, 1]
            for microbatches_per_group in (
                dict.fromkeys(wave_sizes) if base.layerwise and profile.parallel_dims.stages == 1 else [1]
            ):
                yield replace(
                    base, micro_rows=rows, microbatches_per_group=microbatches_per_group, head_tokens=head_tokens
                )


def _head_sizes(profile: ModelProfile, device: Device) -> list[int]:
    """Positions whose logits exist at once, in the order of preference."""
    larger = _CPU_TRAINING_LOGITS if device == "cpu" and profile.rule else ()
    sizes = [max(1, logits // profile.vocabulary) for logits in (*larger, *_LOGITS_AT_ONCE[device])]
    if device == "cpu":
        sizes = [min(size, _MOST_CPU_HEAD_TOKENS) for size in sizes]
    return list(dict.fromkeys(sizes))


def _fitted(profile: ModelProfile, shape: Plan, hardware: Hardware, placement: MemoryConfig) -> Iterator[Plan]:
    """First, one that parks no more than recomputing every block would need. Then one that parks to recompute less."""
    can_recompute = profile.blocks if shape.layerwise and profile.rule and placement.recompute != "off" else 0
    ladder = list(_parking_ladder(profile, replace(shape, recomputed_blocks=can_recompute)))
    if placement.offload in ("host", "disk"):
        ladder = ladder[-1:]
    elif placement.offload == "none" or shape.device == "cpu":
        ladder = ladder[:1]

    def first_with_room(plans: list[Plan], tier: int) -> Plan:
        """Or else the last. Each plan takes less of the tier than the one before."""
        index = bisect_left(plans, True, key=lambda plan: not shortfall_bytes(profile, plan, hardware)[tier])
        return plans[min(index, len(plans) - 1)]

    device_tier, host_tier = 0 if shape.device == "cuda" else 1, 1
    least = first_with_room(ladder, device_tier)
    # Not the weights: they would double the RAM to spare a few blocks.
    more = [plan for plan in ladder[ladder.index(least) + 1 :] if not plan.offloaded_weights]
    for plan in [least, *more[-1:]]:
        if placement.offload in ("auto", "disk"):
            spilled = list(_disk_ladder(profile, plan))
            plan = spilled[-1] if placement.offload == "disk" else first_with_room(spilled, host_tier)
        if placement.recompute != "on":
            counts = range(can_recompute + 1)
            plan = first_with_room([replace(plan, recomputed_blocks=count) for count in counts], device_tier)
        if placement.offload == "auto":  # the last blocks' inputs would be on the device anyway
            counts = range(plan.inputs_on_disk, plan.offloaded_inputs + 1)
            plan = first_with_room([replace(plan, offloaded_inputs=count) for count in counts], device_tier)
        yield plan
        if not plan.recomputed_blocks:
            return


def _disk_ladder(profile: ModelProfile, plan: Plan) -> Iterator[Plan]:
    """Moves what is parked from RAM to the disk: state, weights, inputs. On a CPU, what is resident is in RAM too."""
    yield plan
    on_cpu, units = plan.device == "cpu", len(profile.units)
    states = units * bool(profile.rule and profile.rule.moments) if on_cpu else plan.offloaded_states
    for count in range(1, states + 1):
        yield (plan := replace(plan, states_on_disk=count, offloaded_states=max(count, plan.offloaded_states)))
    for count in range(1, (units * plan.layerwise if on_cpu else plan.offloaded_weights) + 1):
        yield (plan := replace(plan, weights_on_disk=count, offloaded_weights=max(count, plan.offloaded_weights)))
    for count in range(
        1, (profile.blocks * bool(plan.layerwise and profile.rule) if on_cpu else plan.offloaded_inputs) + 1
    ):
        yield (plan := replace(plan, inputs_on_disk=count, offloaded_inputs=max(count, plan.offloaded_inputs)))


def _parking_ladder(profile: ModelProfile, plan: Plan) -> Iterator[Plan]:
    """From nothing parked to everything, a unit at a time: block inputs, optimizer state, gradients, weights."""
    yield plan
    if profile.rule:
        for count in range(1, profile.blocks + 1) if plan.layerwise else ():
            yield (plan := replace(plan, offloaded_inputs=count))
        for count in range(1, len(profile.units) + 1) if profile.rule.moments else ():
            yield (plan := replace(plan, offloaded_states=count))
        if (
            profile.rule.clip_by == "model"
            and plan.layerwise
            and plan.micro_rows * plan.microbatches_per_group >= profile.replica_rows
            and profile.parallel_dims.stages == 1
        ):
            yield (plan := replace(plan, offloads_gradients=True))
    for count in range(1, len(profile.units) + 1) if plan.layerwise else ():
        yield (plan := replace(plan, offloaded_weights=count))
