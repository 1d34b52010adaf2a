"""Measuring the machine: its device, the memory that is free, and its speed."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from shoestring.atomic import nearest_existing
from shoestring.config.sections import Placement
from shoestring.errors import UserError
from shoestring.planning.plan import Device

CUDA_CONTEXT_BYTES = 896 * 2**20  # what the driver and libraries hold outside torch's allocator: 842 MiB on an H100
_BARE_CONTEXT_BYTES = 200 * 2**20  # the part of that which is already gone when the free memory is read

# The limit, the usage, and the counter of cache that would be reclaimed first.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@dataclass(frozen=True)
class Hardware:
    device: Device
    name: str
    has_bf16: bool
    gpu_budget_bytes: int
    host_budget_bytes: int
    disk_budget_bytes: int
    disk_folder: str
    has_fp8: bool = False
    is_server_gpu: bool = False  # of the H100's generation or a later one
    present: bool = True  # false for a GPU that is only being planned for


def detect(placement: Placement, hypothetical: bool = False, local_size: int = 1, out: str | None = None) -> Hardware:
    """With `hypothetical`, budgets are taken at their word, even for a GPU that is not here."""
    folder = nearest_existing(Path(placement.disk_folder or out or ".").expanduser())
    if placement.disk_folder and not Path(placement.disk_folder).expanduser().is_dir():
        raise UserError(f"--disk-folder {placement.disk_folder} is not a folder.")
    disk = shutil.disk_usage(folder).free, str(folder)
    host_bytes = placement.host_memory or free_host_bytes(local_size)
    if not hypothetical:
        host_bytes = min(host_bytes, free_host_bytes(local_size))
    if placement.device != "cpu" and torch.cuda.is_available():
        prefer_expandable_segments()
        free_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() + _BARE_CONTEXT_BYTES
        gpu_bytes = placement.gpu_memory or free_bytes
        return Hardware(
            "cuda",
            torch.cuda.get_device_name(),
            torch.cuda.is_bf16_supported(including_emulation=False),
            gpu_bytes if hypothetical else min(gpu_bytes, free_bytes),
            host_bytes,
            *disk,
            has_fp8=torch.cuda.get_device_capability() >= (8, 9),
            is_server_gpu=torch.cuda.get_device_capability()[0] in (9, 10),
        )
    if hypothetical and placement.device != "cpu" and placement.gpu_memory:
        return Hardware("cuda", "a GPU", True, placement.gpu_memory, host_bytes, *disk, has_fp8=True, present=False)
    if placement.device == "cuda":
        raise UserError("--device cuda was asked for, but torch sees no GPU here.")
    _limit_kernel_caches()
    name = f"CPU ({torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)})"
    return Hardware("cpu", name, bool(torch.cpu.get_capabilities().get("avx512_bf16")), 0, host_bytes, *disk)


def prefer_expandable_segments() -> None:
    """Before CUDA starts. Without them, tensors of many sizes coming and going fragment the GPU's memory."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def _limit_kernel_caches() -> None:
    """Before the first product. oneDNN would keep 1,024 kernels of 0.6 MB, and every new shape adds some."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def enforce(hardware: Hardware) -> None:
    """Past its budget the GPU's allocator then fails, instead of taking memory that is not ours."""
    if hardware.device == "cuda":
        total_bytes = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, (hardware.gpu_budget_bytes - CUDA_CONTEXT_BYTES) / total_bytes)
        )
        torch.cuda.reset_peak_memory_stats()


def free_host_bytes(local_size: int = 1) -> int:
    """What the workers could hold in all: what they hold now, and what the machine and its container have left."""
    return local_size * psutil.Process().memory_info().rss + min(
        [psutil.virtual_memory().available, *container_room_bytes()]
    )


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
