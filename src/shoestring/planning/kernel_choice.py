"""Choosing the attention kernel and what is compiled, from what the model and the device allow.

This is the only place where either is decided. The engine does as the plan says, so the plan's memory is the run's.
"""

from dataclasses import replace

from shoestring.config.sections import MemoryConfig
from shoestring.device import Backend
from shoestring.models.attention import FLEX_TILES
from shoestring.planning.plan import DTYPES, Plan
from shoestring.planning.speed import nominal_speed
from shoestring.planning.timing import step_seconds
from shoestring.planning.workload import ModelProfile

_UPDATE_COMPILING_SECONDS = {"cpu": 15, "cuda": 25}
_BLOCK_COMPILING_SECONDS = {"cpu": 200, "cuda": 35}
_MOST_FROZEN_PATTERNS = 4  # each is one more graph to compile

# The shared memory that flex attention takes with torch's own tiles, by the bytes in one head of one token. These
# figures, and the rule for smaller tiles below, come from compiling its kernels with Triton for Ampere cards.
_TORCH_TILES_SHARED_BYTES = {256: 99_328, 512: 152_576}
_TILES_IN_SHARED_MEMORY = 4
_OTHER_SHARED_BYTES = 4096


def with_kernels(profile: ModelProfile, plan: Plan, backend: Backend, placement: MemoryConfig) -> Plan:
    """Under `--compile auto`, the plan compiles as much as the run is long enough to repay."""
    options = kernel_options(profile, plan, backend)
    speed = nominal_speed(backend)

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


def kernel_options(profile: ModelProfile, plan: Plan, backend: Backend) -> list[Plan]:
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
