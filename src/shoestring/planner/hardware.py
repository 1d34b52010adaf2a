"""The machine that a plan is for: its device, its free memory and disk, its speed, and what work costs on it."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import psutil
import torch

from shoestring.atomic import nearest_existing
from shoestring.config.settings import Compute, MemoryConfig, Precision
from shoestring.device import ASSUMED_GPU, Capabilities, Device, Speed, backend_for, gpu_count
from shoestring.errors import UserError
from shoestring.planner.plan import DTYPES

_MIB = 2**20
# A control group's files for its limit and its usage, and the counter of the cache that would be reclaimed first.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_TIMED_COPY_BYTES = 64 * _MIB
_TWO_WAY_SHARE = 0.62  # The bus keeps this share of its one-way rate when both ways are in use.
_FP32_SLOWDOWN = 4  # A GPU's fp32 products take this many times as long as its 16-bit ones.


@dataclass(frozen=True, kw_only=True)
class DeviceCosts:
    """The figures of the planner's cost model and search that differ from one type of device to another."""

    process_bytes: int  # Python, torch and the tokenizer take this much RAM.
    context_bytes: int  # The driver and libraries hold this much device memory outside torch's allocator.
    workspace_bytes: int  # Matrix products take this much inside it.
    kernel_cache_bytes: int  # Kernels that are generated for each shape take this much RAM.
    matmul_share: float  # Matrix products take this share of a plain block's time.
    compiled_matmul_share: float
    update_bytes: dict[Precision, int]  # The plain update reads and writes this much for each parameter.
    compiled_update_bytes: dict[Precision, int]
    update_compile_seconds: float
    block_compile_seconds: float
    most_microbatch_tokens: int  # Larger micro-batches are no faster.
    most_head_tokens: int | None  # Nor are larger chunks at the head.
    logits_at_once: tuple[int, ...]  # These sizes of a chunk of logits are tried in order.
    training_logits_at_once: tuple[int, ...]  # Training tries these first. They spare passes over the head's gradient.
    tie_ratio: float  # A plan that takes this many times the fastest one's time counts as equally fast.


COSTS: dict[Device, DeviceCosts] = {
    "cpu": DeviceCosts(
        # A CUDA build of torch loads its libraries even for a run on the CPU.
        process_bytes=(900 if torch.version.cuda else 550) * _MIB,
        context_bytes=0,
        workspace_bytes=0,
        kernel_cache_bytes=300 * _MIB,
        matmul_share=0.62,
        compiled_matmul_share=0.66,
        update_bytes={"exact": 70, "compact": 150},  # These are low because a slice stays in the cache.
        compiled_update_bytes={"exact": 28, "compact": 36},
        update_compile_seconds=15,
        block_compile_seconds=200,
        most_microbatch_tokens=2048,
        most_head_tokens=1024,
        logits_at_once=(2**25, 2**22),
        training_logits_at_once=(2**28, 2**27),
        tie_ratio=1.005,
    ),
    "cuda": DeviceCosts(
        process_bytes=1800 * _MIB,
        context_bytes=896 * _MIB,  # It is 842 MiB on an H100.
        workspace_bytes=64 * _MIB,
        kernel_cache_bytes=0,
        matmul_share=0.68,
        compiled_matmul_share=0.85,
        update_bytes={"exact": 150, "compact": 500},
        compiled_update_bytes={"exact": 28, "compact": 24},
        update_compile_seconds=25,
        block_compile_seconds=35,
        most_microbatch_tokens=16384,
        most_head_tokens=None,
        logits_at_once=(2**31, 2**30, 2**29, 2**28, 2**27, 2**25),
        training_logits_at_once=(),
        tie_ratio=1.01,
    ),
}


@dataclass(frozen=True, kw_only=True)
class Hardware(Capabilities):
    """A device, with the budgets that a plan for it must keep to."""

    gpu_budget_bytes: int
    host_budget_bytes: int
    disk_budget_bytes: int
    disk_folder: str
    present: bool = True  # This is false for a GPU that is only being planned for.


def detect(
    placement: MemoryConfig, hypothetical: bool = False, local_size: int = 1, out: str | None = None
) -> Hardware:
    """Describes this machine. With `hypothetical`, budgets are taken at their word, even for a GPU that is not here.

    `local_size` is the number of this run's workers that are running on this machine, the caller among them.
    """
    if placement.disk_folder and not Path(placement.disk_folder).expanduser().is_dir():
        raise UserError(f"--disk-folder {placement.disk_folder} is not a folder.")
    folder = nearest_existing(Path(placement.disk_folder or out or ".").expanduser())

    def budget_bytes(asked_bytes: int | None, free_bytes: int) -> int:
        if asked_bytes is None:
            return free_bytes
        return asked_bytes if hypothetical else min(asked_bytes, free_bytes)

    host_bytes = budget_bytes(placement.host_memory, free_host_bytes(local_size))
    capabilities = _choose_device(placement, may_assume_gpu=hypothetical and placement.gpu_memory is not None)
    present = capabilities is not ASSUMED_GPU
    gpu_bytes = 0
    if capabilities.backend.has_own_memory:
        gpu_bytes = budget_bytes(placement.gpu_memory, capabilities.backend.free_bytes() if present else 0)
    return Hardware(
        **asdict(capabilities),
        gpu_budget_bytes=gpu_bytes,
        host_budget_bytes=host_bytes,
        disk_budget_bytes=shutil.disk_usage(folder).free,
        disk_folder=str(folder),
        present=present,
    )


def enforce(hardware: Hardware) -> None:
    """Holds a GPU to its budget. The command that calls this runs under `restoring_allocator_limit`."""
    hardware.backend.limit_memory(hardware.gpu_budget_bytes - COSTS[hardware.device].context_bytes)


def free_host_bytes(running_workers: int = 1) -> int:
    """Returns the RAM that a run's workers could hold in all: what they hold now, and what the machine has left.

    The libraries' pages are counted once, since all workers share them. So the answer is about the same before the
    workers start as after, and `plan` agrees with `train`.
    """
    held = psutil.Process().memory_info()
    shared_bytes = getattr(held, "shared", 0)  # Only Linux reports it.
    left_bytes = min([psutil.virtual_memory().available, *container_room_bytes()])
    return left_bytes + shared_bytes + running_workers * (held.rss - shared_bytes)


def container_room_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yields the room under each memory limit on this process's control group and on those above it."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if not controllers:
            top, names = root, _CGROUP_V2
        elif "memory" in controllers.split(","):
            top, names = root / "memory", _CGROUP_V1
        else:
            continue
        group = Path(group_name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                yield _group_room_bytes(top / folder, *names)


def peak_bytes(device: Device) -> tuple[int, int]:
    """Returns the most GPU memory and the most RAM that this process has held."""
    return backend_for(device).peak_bytes(), _peak_host_bytes()


def measured_speed(hardware: Hardware, compute: Compute) -> Speed:
    """Times a matrix product and a copy. Only the estimate of a run's time uses this, never the choice of a plan."""
    backend = hardware.backend
    speed = backend.nominal_speed(hardware)
    if not hardware.present:
        return replace(speed, flops=speed.flops / _FP32_SLOWDOWN) if compute == "fp32" else speed

    if backend.has_own_memory:
        side = 4096
    elif compute == "fp32" or hardware.has_bf16:
        side = 768
    else:  # This CPU emulates 16-bit products, very slowly.
        side = 128
    product_seconds = _product_seconds(hardware.device, DTYPES[compute], side, torch.get_num_threads())
    speed = replace(speed, flops=2 * side**3 / product_seconds)
    if not backend.has_own_memory:
        return speed

    on_device = torch.empty(_TIMED_COPY_BYTES, dtype=torch.uint8, device=hardware.device)
    in_ram = backend.host_allocator(on_device.device)(_TIMED_COPY_BYTES)
    copy_seconds = _fastest_seconds(lambda: on_device.copy_(in_ram, non_blocking=True), backend.has_streams)
    return replace(speed, bus_bytes_per_second=_TWO_WAY_SHARE * _TIMED_COPY_BYTES / copy_seconds)


@cache
def _product_seconds(device: Device, dtype: torch.dtype, side: int, _threads: int) -> float:
    """Times the product of two square matrices, once in a process for each number of threads."""
    # On a constant matrix a GPU would draw less power and run faster. A random one would move the generator.
    matrix = torch.arange(side**2, device=device).sin().view(side, side).to(dtype)
    return _fastest_seconds(lambda: torch.nn.functional.linear(matrix, matrix), backend_for(device).has_streams)


def _choose_device(placement: MemoryConfig, may_assume_gpu: bool) -> Capabilities:
    if placement.device == "cpu":
        backend = backend_for("cpu")
    elif gpu_count():
        backend = backend_for("cuda")
    elif may_assume_gpu:
        return ASSUMED_GPU
    elif placement.device == "auto":
        backend = backend_for("cpu")
    else:
        raise UserError(f"--device {placement.device} was asked for, but torch sees no GPU here.")
    backend.prepare_process()
    return backend.capabilities()


def _group_room_bytes(folder: Path, limit_file: str, usage_file: str, cache_counter: str) -> int:
    counters = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    limit_bytes = int((folder / limit_file).read_text())
    used_bytes = int((folder / usage_file).read_text())
    reclaimable_bytes = int(counters.get(cache_counter, 0))
    return limit_bytes - used_bytes + reclaimable_bytes


def _peak_host_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # On Linux getrusage would count the peak of the process that started this one. A sandbox may lack this line.
    with suppress(OSError, IndexError):
        _, _, after_label = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        return 1024 * int(after_label.split()[0])
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def _fastest_seconds(operation: Callable[[], torch.Tensor], is_queued: bool) -> float:
    repeats = 8 if is_queued else 1  # One call on a GPU is too short beside the wait for its result.
    timings = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            result = operation()
        result.view(-1)[0].item()
        timings.append((time.perf_counter() - start) / repeats)
    return min(timings)
