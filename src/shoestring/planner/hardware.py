"""How fast a machine is: nominally, to choose a plan, and as measured, to estimate its time.

Measuring the machine: its device, and the memory and disk that are free.
"""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil
import torch

from shoestring.atomic import nearest_existing
from shoestring.config.settings import Compute, MemoryConfig
from shoestring.device import (
    ASSUMED_GPU,
    Backend,
    Device,
    PinnedMemory,
    cpu_backend,
    gpu_backend,
    limit_allocator,
    limit_cpu_kernel_caches,
    prefer_expandable_segments,
)
from shoestring.errors import UserError
from shoestring.planner.plan import DTYPES

CUDA_CONTEXT_BYTES = 896 * 2**20  # what the driver and libraries hold outside torch's allocator: 842 MiB on an H100
_BARE_CONTEXT_BYTES = 200 * 2**20  # the part of that which is already gone when the free memory is read

# The limit, the usage, and the counter of cache that would be reclaimed first.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@dataclass(frozen=True, kw_only=True)
class Hardware(Backend):
    """A device, with the budgets that a plan for it must keep to."""

    gpu_budget_bytes: int
    host_budget_bytes: int
    disk_budget_bytes: int
    disk_folder: str
    present: bool = True  # false for a GPU that is only being planned for


def detect(
    placement: MemoryConfig, hypothetical: bool = False, local_size: int = 1, out: str | None = None
) -> Hardware:
    """With `hypothetical`, budgets are taken at their word, even for a GPU that is not here.

    `local_size` is the number of this run's workers that are running on this machine, with the caller.
    """
    if placement.disk_folder and not Path(placement.disk_folder).expanduser().is_dir():
        raise UserError(f"--disk-folder {placement.disk_folder} is not a folder.")
    folder = nearest_existing(Path(placement.disk_folder or out or ".").expanduser())

    def budget_bytes(asked_bytes: int | None, free_bytes: int) -> int:
        if asked_bytes is None:
            return free_bytes
        return asked_bytes if hypothetical else min(asked_bytes, free_bytes)

    host_bytes = budget_bytes(placement.host_memory, free_host_bytes(local_size))
    backend = _find_backend(placement, may_assume_gpu=hypothetical and placement.gpu_memory is not None)
    present = backend is not ASSUMED_GPU
    gpu_bytes = 0
    if backend.device == "cuda":
        gpu_bytes = budget_bytes(placement.gpu_memory, _free_gpu_bytes() if present else 0)
    return Hardware(
        **asdict(backend),
        gpu_budget_bytes=gpu_bytes,
        host_budget_bytes=host_bytes,
        disk_budget_bytes=shutil.disk_usage(folder).free,
        disk_folder=str(folder),
        present=present,
    )


def _find_backend(placement: MemoryConfig, may_assume_gpu: bool) -> Backend:
    if placement.device != "cpu":
        if torch.cuda.is_available():
            prefer_expandable_segments()
            return gpu_backend()
        if may_assume_gpu:
            return ASSUMED_GPU
        if placement.device == "cuda":
            raise UserError("--device cuda was asked for, but torch sees no GPU here.")
    limit_cpu_kernel_caches()
    return cpu_backend()


def _free_gpu_bytes() -> int:
    """What this process already holds counts as free, since a plan includes it."""
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes + torch.cuda.memory_reserved() + _BARE_CONTEXT_BYTES


def enforce(hardware: Hardware) -> None:
    """Holds a GPU to its budget. The command that calls this runs under `restoring_allocator_limit`."""
    if hardware.device == "cuda":
        limit_allocator(hardware.gpu_budget_bytes - CUDA_CONTEXT_BYTES)


def free_host_bytes(running_workers: int = 1) -> int:
    """What a run's workers could hold in all: what those that are running hold now, and what the machine has left.

    The libraries' pages are counted once, since all workers share them. So the answer is about the same before the
    workers start as after, and `plan` agrees with `train`.
    """
    held = psutil.Process().memory_info()
    shared_bytes = getattr(held, "shared", 0)  # only Linux reports it
    left_bytes = min([psutil.virtual_memory().available, *container_room_bytes()])
    return left_bytes + shared_bytes + running_workers * (held.rss - shared_bytes)


def container_room_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The room under each memory limit on this process's control group and on those above it."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, (limit, usage, cache) = (root / "memory", _CGROUP_V1) if controllers else (root, _CGROUP_V2)
        own = Path(group.lstrip("/"))
        for folder in (top / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                counters = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield (
                    int((folder / limit).read_text()) - int((folder / usage).read_text()) + int(counters.get(cache, 0))
                )


def peak_bytes(device: Device) -> tuple[int, int]:
    """The most GPU memory and RAM that this process has held."""
    gpu_bytes = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    if sys.platform == "win32":
        return gpu_bytes, psutil.Process().memory_info().peak_wset
    # On Linux getrusage would count the peak of the process that started this one. A sandbox may lack this line.
    with suppress(OSError, IndexError):
        return gpu_bytes, 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
    import resource

    return gpu_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_COPIED_BYTES = 64 * 2**20
_TWO_WAY_SHARE = 0.62  # of the bus's one-way rate, when both ways are in use


@dataclass(frozen=True)
class Speed:
    flops: float  # of a large matrix product
    memory_bytes_per_second: float
    bus_bytes_per_second: float  # each way, with both in use


_CPU = Speed(300e9, 20e9, 5e9)
DESKTOP_GPU = Speed(150e12, 800e9, 18e9)  # a current 24 GB card
_SERVER_GPU = Speed(720e12, 2800e9, 32e9)  # an H100, which has a third as much bus for each operation


def nominal_speed(backend: Backend) -> Speed:
    """Plans are compared at these, not at measured ones, so that the same command always makes the same choice."""
    if backend.device == "cpu":
        return _CPU
    return _SERVER_GPU if backend.is_server_gpu else DESKTOP_GPU


def measured_speed(hardware: Hardware, compute: Compute) -> Speed:
    speed = nominal_speed(hardware)
    if not hardware.present:
        return replace(speed, flops=speed.flops / (4 if compute == "fp32" else 1))
    on_gpu = hardware.device == "cuda"
    side = 4096 if on_gpu else 768 if compute == "fp32" or hardware.has_bf16 else 128
    # Not a constant, on which a GPU draws less power and runs faster. Nor random, which would move the generator.
    matrix = torch.arange(side**2, device=hardware.device).sin().view(side, side).to(DTYPES[compute])
    speed = replace(speed, flops=2 * side**3 / _seconds(lambda: torch.nn.functional.linear(matrix, matrix), on_gpu))
    if not on_gpu:
        return speed
    host = PinnedMemory(matrix.device).buffer(_COPIED_BYTES)
    device = torch.empty_like(host, device="cuda")
    one_way = _COPIED_BYTES / _seconds(lambda: device.copy_(host, non_blocking=True), on_gpu)
    return replace(speed, bus_bytes_per_second=_TWO_WAY_SHARE * one_way)


def _seconds(profile: Callable[[], torch.Tensor], on_gpu: bool) -> float:
    repeats, timings = 8 if on_gpu else 1, []  # a GPU's one call is too short beside the wait for it
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            result = profile()
        result.view(-1)[0].item()
        timings.append((time.perf_counter() - start) / repeats)
    return min(timings)
