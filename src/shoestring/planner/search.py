"""Choosing the number formats, the kernels, and the fastest plan that fits the budgets.

The search first settles what is compiled and which attention kernel runs. For each way to cut up a step, it then
offloads and recomputes just enough to fit, and of the plans that result it takes the fastest.

Nothing else decides any of that. The engine does as the plan says, so the plan's memory is the run's.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from shoestring.config.settings import Compute, MemoryConfig, Precision, PrecisionConfig
from shoestring.device import Capabilities
from shoestring.errors import UserError, import_extra
from shoestring.modeling.attention import FLEX_TILES
from shoestring.planner.hardware import COSTS, Hardware
from shoestring.planner.memory import memory
from shoestring.planner.plan import DTYPES, Plan
from shoestring.planner.profile import Workload
from shoestring.planner.timing import step_seconds

# These are parts of a `model_type`. Such models' activations pass fp16's largest number, whatever the loss scale.
_OVERFLOW_FP16 = ("gemma", "glm4", "gpt_oss", "qwen3_5")
_MOST_FROZEN_PATTERNS = 4  # Each is one more graph to compile.
_WORTH_OFFLOADING_WEIGHTS = 1.04  # They take as much RAM again, so they must gain this much speed.
_NEGLIGIBLE_BYTES = 256 * 2**20
_MICROBATCH_SPACING = 0.75  # Each size tried is at most this share of the last, since near neighbours hardly differ.

# The shared memory that flex attention takes with torch's own tiles, by the bytes in one head of one token. These
# figures, and the rule for smaller tiles, come from compiling its kernels with Triton for Ampere cards.
_TORCH_TILES_SHARED_BYTES = {256: 99_328, 512: 152_576}
_TILES_IN_SHARED_MEMORY = 4
_OTHER_SHARED_BYTES = 4096


class Shortfall(NamedTuple):
    """The bytes that each tier lacks. Shortfalls compare in this order, so the GPU matters most."""

    gpu: int
    host: int
    disk: int


def choose_numbers(numbers: PrecisionConfig, capabilities: Capabilities, family: str = "") -> tuple[Precision, Compute]:
    """Settles `auto` for a model whose `model_type` is `family`."""
    if numbers.compute == "fp8":
        if not capabilities.has_fp8:
            raise UserError(
                "--compute fp8 needs a GPU that has it, such as an RTX 40, an H100 or an MI300. "
                f"This is {capabilities.name}."
            )
        import_extra("torchao.float8")

    precision: Precision
    if numbers.precision != "auto":
        precision = numbers.precision
    elif capabilities.has_bf16 or capabilities.backend.has_own_memory:
        # A GPU without bf16 products can still store bf16, and it has no memory to spare.
        precision = "compact"
    else:
        precision = "exact"

    compute: Compute
    if numbers.compute != "auto":
        compute = numbers.compute
    elif capabilities.has_bf16:
        compute = "bf16"
    elif capabilities.has_fp16 and not any(name in family for name in _OVERFLOW_FP16):
        compute = "fp16"
    else:
        compute = "fp32"
    return precision, compute


def make_plan(workload: Workload, hardware: Hardware, placement: MemoryConfig, compute: Compute) -> Plan:
    """Returns the fastest plan that fits or, where none does, the one that comes nearest."""
    model, parallel_dims = workload.model, workload.parallel_dims
    parallel_dims.check_pipeline(model.blocks, model.structure.layerwise, model.has_router_loss)
    base = Plan(
        device=hardware.device,
        precision=workload.precision,
        compute="bf16" if compute == "fp8" else compute,
        fp8=compute == "fp8",
        layerwise=model.structure.layerwise,
        seq_len=workload.batch.seq_len,
        micro_rows=workload.replica_rows,
        microbatches_per_group=1,
        head_tokens=workload.batch.seq_len,
        replicas=parallel_dims.replicas,
        sharded=parallel_dims.sharded,
        stage_starts=workload.stage_starts,
    )
    base = _choose_kernels(workload, base, hardware, placement)
    candidates: list[Plan] = []
    for split in _batch_splits(workload, base, placement):
        candidates.extend(_placements(workload, split, hardware, placement))

    fitting = [plan for plan in candidates if fits(workload, plan, hardware)]
    if not fitting:
        return min(candidates, key=lambda plan: shortfall_bytes(workload, plan, hardware))
    # The disk wears, so it is the last resort.
    in_memory = [plan for plan in fitting if not plan.uses_disk]
    return _fastest(workload, in_memory or fitting, hardware)


def fits(workload: Workload, plan: Plan, hardware: Hardware) -> bool:
    return not any(shortfall_bytes(workload, plan, hardware))


def shortfall_bytes(workload: Workload, plan: Plan, hardware: Hardware) -> Shortfall:
    needed = memory(workload, plan)
    return Shortfall(
        gpu=max(0, needed.gpu_bytes - hardware.gpu_budget_bytes),
        host=max(0, needed.host_bytes - hardware.host_budget_bytes),
        disk=max(0, needed.disk_bytes - hardware.disk_budget_bytes),
    )


def kernel_options(workload: Workload, plan: Plan, capabilities: Capabilities) -> list[Plan]:
    """Returns the plan with each choice of kernels that can run here, from compiling nothing to compiling the most."""
    model, packed = workload.model, workload.batch.packed
    by_document = plan.backend.attends_by_document and packed and model.can_split_documents
    # On a GPU only the flash kernel takes grouped heads. Without it SDPA would keep a score for every pair of tokens.
    can_use_flash = capabilities.has_flash_attention and plan.compute != "fp32"
    lacks_grouped_heads = plan.backend.needs_flash_for_grouped_heads and not can_use_flash
    uncompiled = replace(
        plan,
        attention="documents" if by_document else "default",
        flex_tile=0,
        repeats_kv=lacks_grouped_heads and model.can_split_documents,
        compiles_blocks=False,
        compiles_update=False,
    )
    options = [uncompiled]
    can_compile = capabilities.has_compiler and (capabilities.compiles_bf16 or plan.compute != "bf16")
    if not workload.trains or not can_compile:
        return options

    # The update reads the weights as they are stored, where the blocks read a working copy.
    if capabilities.compiles_bf16 or plan.precision == "exact":
        options.append(replace(uncompiled, compiles_update=True))

    # Routers are watched through hooks, and experts take shapes that follow the data, so neither compiles. Attending a
    # document at a time does not either, and saves more than compiled blocks would.
    if not plan.layerwise or model.routed or by_document:
        return options
    most_compiled = replace(options[-1], compiles_blocks=_has_few_frozen_patterns(workload))
    if capabilities.has_flex_attention and model.can_flex and (packed or model.builds_scores):
        tile = _flex_tile(model.head_size, DTYPES[plan.compute].itemsize, capabilities.shared_memory_bytes)
        if tile is not None:
            most_compiled = replace(most_compiled, attention="flex", flex_tile=tile, repeats_kv=False)
    if most_compiled != options[-1]:
        options.append(most_compiled)
    return options


def _choose_kernels(workload: Workload, plan: Plan, hardware: Hardware, placement: MemoryConfig) -> Plan:
    """Under `--compile auto`, the plan compiles as much as the run is long enough to repay."""
    options = kernel_options(workload, plan, hardware)
    if placement.compile == "off":
        return options[0]
    if placement.compile == "on":
        return options[-1]

    costs = COSTS[plan.device]
    speed = hardware.backend.nominal_speed(hardware)

    def run_seconds(option: Plan) -> float:
        seconds = workload.steps * step_seconds(workload, option, speed)
        if option.compiles_update:
            seconds += costs.update_compile_seconds
        if option.compiles_blocks or option.attention == "flex":
            seconds += costs.block_compile_seconds
        return seconds

    return min(options, key=run_seconds)


def _has_few_frozen_patterns(workload: Workload) -> bool:
    """Blocks share a compiled graph if the same weights of theirs are frozen, as they are under `--freeze-names`."""
    if workload.freeze_schedule and workload.freeze_schedule.settings.freeze == "random":
        return False
    blocks = workload.model.shapes[1:-1]
    patterns = {tuple(name in workload.never_trained for name in block) for block in blocks}
    partly_frozen = [pattern for pattern in patterns if any(pattern) and not all(pattern)]
    return len(partly_frozen) <= _MOST_FROZEN_PATTERNS


def _flex_tile(head_size: int, value_bytes: int, shared_memory_bytes: int) -> int | None:
    """Returns the largest tile that fits in shared memory: 0 for torch's own, and None if none fits."""
    if not shared_memory_bytes:
        return 0
    padded_size = 1 << (head_size - 1).bit_length()  # The kernel rounds a head up to a power of two.
    head_bytes = padded_size * value_bytes
    for most_head_bytes, needed_bytes in _TORCH_TILES_SHARED_BYTES.items():
        if head_bytes <= most_head_bytes and needed_bytes <= shared_memory_bytes:
            return 0
    for tile in FLEX_TILES:
        if _TILES_IN_SHARED_MEMORY * tile * head_bytes + _OTHER_SHARED_BYTES <= shared_memory_bytes:
            return tile
    return None


def _fastest(workload: Workload, plans: list[Plan], hardware: Hardware) -> Plan:
    """Of the plans that are about as fast as any, returns the first that takes about as little RAM as any."""
    speed = hardware.backend.nominal_speed(hardware)
    seconds = {}
    for plan in plans:
        handicap = _WORTH_OFFLOADING_WEIGHTS if plan.offloaded_weights else 1
        seconds[plan] = step_seconds(workload, plan, speed) * handicap
    most_seconds = COSTS[hardware.device].tie_ratio * min(seconds.values())
    host_bytes = {plan: memory(workload, plan).host_bytes for plan in plans if seconds[plan] <= most_seconds}
    least_bytes = min(host_bytes.values())
    return next(plan for plan in host_bytes if host_bytes[plan] < least_bytes + _NEGLIGIBLE_BYTES)


def _batch_splits(workload: Workload, base: Plan, placement: MemoryConfig) -> Iterator[Plan]:
    """Yields the ways to cut a step into micro-batches, groups of them and chunks at the head, best first."""
    for head_tokens in _head_sizes(workload, base):
        for rows in _microbatch_sizes(workload, base, placement):
            microbatches = math.ceil(workload.replica_rows / rows)
            for group_size in _group_sizes(workload, base, placement, microbatches):
                yield replace(base, micro_rows=rows, microbatches_per_group=group_size, head_tokens=head_tokens)


def _head_sizes(workload: Workload, base: Plan) -> list[int]:
    """Returns the numbers of positions whose logits may exist at once."""
    costs = COSTS[base.device]
    logit_counts = costs.logits_at_once
    if workload.trains:
        logit_counts = costs.training_logits_at_once + logit_counts
    sizes = [max(1, logits // workload.model.vocabulary) for logits in logit_counts]
    if costs.most_head_tokens is not None:
        sizes = [min(size, costs.most_head_tokens) for size in sizes]
    return list(dict.fromkeys(sizes))


def _microbatch_sizes(workload: Workload, base: Plan, placement: MemoryConfig) -> list[int]:
    """Returns numbers of rows that divide a replica's rows about evenly, largest first."""
    rows = workload.replica_rows
    if placement.micro_batch:
        return [min(placement.micro_batch, rows)]
    even_sizes = {math.ceil(rows / count) for count in range(1, rows + 1)}
    most_rows: float = max(1, COSTS[base.device].most_microbatch_tokens // base.seq_len)
    sizes = []
    for size in sorted(even_sizes, reverse=True):
        if size <= most_rows:
            sizes.append(size)
            most_rows = _MICROBATCH_SPACING * size
    return sizes


def _group_sizes(workload: Workload, base: Plan, placement: MemoryConfig, microbatches: int) -> list[int]:
    """A group of all micro-batches moves each weight once a pass. Groups of one are plain gradient accumulation."""
    if microbatches == 1 or not base.layerwise or workload.parallel_dims.stages > 1:
        return [1]
    if base.sharded or placement.offload in ("host", "disk"):
        return [microbatches]
    return [microbatches, 1]


def _placements(workload: Workload, split: Plan, hardware: Hardware, placement: MemoryConfig) -> Iterator[Plan]:
    """Yields a plan that offloads no more than it would need to if it recomputed every block.

    If that plan does recompute, a second follows, which offloads more in order to recompute less.
    """
    device_tier: Literal["gpu", "host"] = "gpu" if split.backend.has_own_memory else "host"

    def first_with_room(plans: list[Plan], tier: Literal["gpu", "host"]) -> Plan:
        """Each of the plans takes less of the tier than the one before. If none has room, this returns the last."""
        index = bisect_left(plans, True, key=lambda plan: getattr(shortfall_bytes(workload, plan, hardware), tier) == 0)
        return plans[min(index, len(plans) - 1)]

    can_recompute = split.layerwise and workload.trains and placement.recompute != "off"
    most_recomputed = workload.model.blocks if can_recompute else 0
    levels = _offload_levels(workload, replace(split, recomputed_blocks=most_recomputed))
    if placement.offload in ("host", "disk"):
        levels = levels[-1:]
    elif placement.offload == "none" or not split.backend.has_own_memory:
        levels = levels[:1]

    least_offloaded = first_with_room(levels, device_tier)
    # The second plan leaves the weights resident, since they would double the RAM to spare a few blocks.
    higher_levels = [plan for plan in levels[levels.index(least_offloaded) + 1 :] if not plan.offloaded_weights]
    for plan in [least_offloaded, *higher_levels[-1:]]:
        if placement.offload == "disk":
            plan = _disk_levels(workload, plan)[-1]
        elif placement.offload == "auto":
            plan = first_with_room(_disk_levels(workload, plan), "host")
        if placement.recompute != "on":
            counts = range(most_recomputed + 1)
            plan = first_with_room([replace(plan, recomputed_blocks=count) for count in counts], device_tier)
        if placement.offload == "auto":  # The last blocks' inputs would be on the device anyway.
            counts = range(plan.inputs_on_disk, plan.offloaded_inputs + 1)
            plan = first_with_room([replace(plan, offloaded_inputs=count) for count in counts], device_tier)
        yield plan
        if not plan.recomputed_blocks:
            return


def _offload_levels(workload: Workload, plan: Plan) -> list[Plan]:
    """Goes from offloading nothing to everything, a layer at a time: block inputs, state, gradients and weights."""
    inputs, states, weights = _offloadable_counts(workload, plan)
    levels = [plan]
    for count in range(1, inputs + 1):
        levels.append(replace(levels[-1], offloaded_inputs=count))
    for count in range(1, states + 1):
        levels.append(replace(levels[-1], offloaded_states=count))
    # A gradient can leave the device only once it is whole, which here is when its layer's backward ends.
    is_one_group = plan.group_rows >= workload.replica_rows
    if workload.clips_by_model and plan.layerwise and is_one_group and workload.parallel_dims.stages == 1:
        levels.append(replace(levels[-1], offloads_gradients=True))
    for count in range(1, weights + 1):
        levels.append(replace(levels[-1], offloaded_weights=count))
    return levels


def _disk_levels(workload: Workload, plan: Plan) -> list[Plan]:
    """Moves what is in RAM to the disk, a layer at a time: optimizer state, weights and block inputs."""
    if plan.backend.has_own_memory:
        inputs, states, weights = plan.offloaded_inputs, plan.offloaded_states, plan.offloaded_weights
    else:  # What is resident is in RAM too.
        inputs, states, weights = _offloadable_counts(workload, plan)
    levels = [plan]
    for count in range(1, states + 1):
        levels.append(replace(levels[-1], states_on_disk=count, offloaded_states=max(count, plan.offloaded_states)))
    for count in range(1, weights + 1):
        levels.append(replace(levels[-1], weights_on_disk=count, offloaded_weights=max(count, plan.offloaded_weights)))
    for count in range(1, inputs + 1):
        levels.append(replace(levels[-1], inputs_on_disk=count, offloaded_inputs=max(count, plan.offloaded_inputs)))
    return levels


def _offloadable_counts(workload: Workload, plan: Plan) -> tuple[int, int, int]:
    """Returns the most block inputs, optimizer states and weights that a plan can offload."""
    param_groups = len(workload.param_groups)
    inputs = workload.model.blocks if plan.layerwise and workload.trains else 0
    states = param_groups if workload.keeps_state else 0
    weights = param_groups if plan.layerwise else 0
    return inputs, states, weights
