"""Everything that depends on the type of device: what it can do, how to drive it, and how its memory is set up.

Other modules do not ask whether they run on CUDA. They call `backend_for` and ask the `Backend`, so a new type of
device is one more subclass here and one more row of costs in `planner/hardware.py`.

The planner reads `Backend.capabilities` once and writes what follows from them into the plan. So a missing kernel or
compiler is known before any weight loads.
"""

import ctypes
import importlib.util
import math
import mmap
import os
import platform
import shutil
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any, Literal

import psutil
import torch
from torch import Tensor

from shoestring.errors import UserError
from shoestring.terminal import note, size

Device = Literal["cpu", "cuda"]

_MIB = 2**20
_AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")
_AMD_WITHOUT_BF16 = ("gfx900", "gfx906", "gfx10")
_AMD_SERVERS = ("gfx94", "gfx95")
_BARE_CONTEXT_BYTES = 200 * _MIB  # A CUDA context has already taken this much when the free memory is read.
_SPARE_PINNED_BYTES = 128 * _MIB

# These are options of glibc's `mallopt`, and the three sets of values that `MallocPolicy` gives them.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
# Any change stops malloc from adjusting the thresholds itself. These values are where it would have ended.
_ORDINARY_MALLOC = {_TRIM_THRESHOLD: 64 * _MIB, _MMAP_THRESHOLD: 32 * _MIB}
# Larger blocks still go back at once: kept, they would find no hole of their size, and the heap would grow for good.
_CACHING_MALLOC = _ORDINARY_MALLOC | {_TRIM_THRESHOLD: -1}
# Only the temporaries of slices are kept.
_LOW_MEMORY_MALLOC = {_TRIM_THRESHOLD: 16 * _MIB, _MMAP_THRESHOLD: _MIB}


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What one processor can do with this driver and this build of torch.

    More is better in every number and flag, so the minimum over several machines is what they can all do.
    """

    device: Device
    name: str
    has_fp16: bool = False  # Its matrix products are faster in this type than in fp32. The next two mean the same.
    has_bf16: bool = False
    has_fp8: bool = False
    has_compiler: bool = False  # Everything that `torch.compile` needs is installed.
    compiles_bf16: bool = True  # On an older GPU, torch runs a graph uncompiled if it reads or writes bf16.
    has_flex_attention: bool = False
    has_flash_attention: bool = False
    shared_memory_bytes: int = 0  # One kernel may use this much. Zero leaves the size of tiles to torch.
    is_server_gpu: bool = False  # It is of the H100's generation or a later one.
    needs_no_kernel_cache: bool = False  # oneDNN has no bf16 kernels for this CPU, so it caches none in RAM.

    @property
    def backend(self) -> "Backend":
        return backend_for(self.device)


@dataclass(frozen=True)
class Speed:
    flops: float  # This is the rate of a large matrix product.
    memory_bytes_per_second: float
    bus_bytes_per_second: float  # This is the rate each way while both ways are in use.


# `plan` assumes this card, an RTX 4090, when it is given a GPU budget on a machine that has none.
ASSUMED_GPU = Capabilities(
    device="cuda",
    name="a GPU",
    has_fp16=True,
    has_bf16=True,
    has_fp8=True,
    has_compiler=True,
    has_flex_attention=True,
    has_flash_attention=True,
    shared_memory_bytes=101_376,
)
DESKTOP_GPU = Speed(150e12, 800e9, 18e9)  # This is a current 24 GB card.
_SERVER_GPU = Speed(720e12, 2800e9, 32e9)  # This is an H100, which has a third as much bus for each operation.
_CPU_SPEED = Speed(300e9, 20e9, 5e9)


class Backend(ABC):
    """One type of device. The attributes hold for every device of the type, even one that is only planned for."""

    device: Device
    runtime: ModuleType  # This module of torch has `Stream`, `stream`, `current_stream`, `synchronize`, `set_device`.
    process_group_backend: str  # `init_process_group` takes this.
    compiler_needs: str  # A message gives this as what `torch.compile` needs.
    has_own_memory: bool  # It has a budget apart from RAM, so offloading to RAM makes room.
    has_streams: bool  # Python only queues its work, and copies can overlap with compute.
    widens_in_kernel: bool  # A kernel can read bf16 and compute in fp32 without making an fp32 copy first.
    fuses_group_update: bool  # Launches are costly, so a compiled update is one graph for a whole parameter group.
    fuses_block_activations: bool  # A compiled block saves no more for backward than its shapes call for.
    attends_by_document: bool  # Packed rows are fastest when attention takes one document at a time.
    has_fused_attention_dropout: bool  # SDPA with dropout does not keep a score for every pair of tokens.
    needs_flash_for_grouped_heads: bool  # No other fused SDPA kernel takes fewer key heads than query heads.
    has_fp8_kernels: bool  # Without them, fp8 products can only be emulated.
    update_slice_values: int  # The plain update takes this many values at once, which bounds its temporaries.
    compiled_update_slice_values: float  # The compiled update takes this many.

    @abstractmethod
    def prepare_process(self) -> None:
        """Makes the settings that must be in place before the device is first used."""

    @abstractmethod
    def capabilities(self) -> Capabilities:
        """Describes this process's device, or refuses one for which torch has no kernels."""

    @abstractmethod
    def nominal_speed(self, capabilities: Capabilities) -> Speed:
        """Plans are compared at this speed, not a measured one, so that a command always makes the same choice."""

    @abstractmethod
    def host_allocator(self, device: torch.device) -> Callable[[int], Tensor]:
        """Returns a function that gives so many zeroed bytes of RAM, pinned if that helps copies to the device."""

    @abstractmethod
    def generator(self, device: torch.device) -> torch.Generator:
        """Returns the generator from which dropout draws on the device."""

    @abstractmethod
    def fork_rng(self, device: torch.device) -> AbstractContextManager[None]:
        """Restores the CPU's and the device's generators when the context ends."""

    # The rest concern the device's own memory, so a device that has none keeps these defaults.

    def free_bytes(self) -> int:
        """Returns what is free. What this process already holds counts as free, since a plan includes it."""
        return 0

    def peak_bytes(self) -> int:
        """Returns the most that tensors have taken since `limit_memory`."""
        return 0

    def limit_memory(self, limit_bytes: int) -> None:
        """Makes the allocator fail past the limit, instead of taking memory that is not ours."""
        return

    def empty_cache(self) -> None:
        """Gives the allocator's unused memory back to the driver."""
        return


class CpuBackend(Backend):
    device = "cpu"
    runtime = torch.cpu
    process_group_backend = "gloo"
    compiler_needs = "a C++ compiler"
    has_own_memory = False
    has_streams = False
    widens_in_kernel = False
    fuses_group_update = False
    fuses_block_activations = False
    attends_by_document = True
    has_fused_attention_dropout = False
    needs_flash_for_grouped_heads = False
    has_fp8_kernels = False
    update_slice_values = 2**17
    compiled_update_slice_values = 250_000  # In fp32 this is just under a MiB, which stays in the cache and the heap.

    def prepare_process(self) -> None:
        # oneDNN would keep 1,024 kernels of 0.6 MB each, and every new shape adds some.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "256")

    def capabilities(self) -> Capabilities:
        threads = torch.get_num_threads()
        usual_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
        features = torch.cpu.get_capabilities()
        return Capabilities(
            device="cpu",
            name="CPU (1 thread)" if threads == 1 else f"CPU ({threads} threads)",
            has_bf16=bool(features.get("avx512_bf16")),
            needs_no_kernel_cache=features.get("avx512_f") is False and not features.get("avx_ne_convert"),
            has_compiler=shutil.which(os.environ.get("CXX", usual_compiler)) is not None,
        )

    def nominal_speed(self, capabilities: Capabilities) -> Speed:
        return _CPU_SPEED

    def host_allocator(self, device: torch.device) -> Callable[[int], Tensor]:
        return partial(torch.zeros, dtype=torch.uint8)

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.default_generator

    def fork_rng(self, device: torch.device) -> AbstractContextManager[None]:
        return torch.random.fork_rng([])


class CudaBackend(Backend):
    """NVIDIA's GPUs, and AMD's under ROCm, which answers to `torch.cuda` too."""

    device = "cuda"
    runtime = torch.cuda
    process_group_backend = "cpu:gloo,cuda:nccl"
    compiler_needs = "Triton, a C compiler and a card of 2018 or later"
    has_own_memory = True
    has_streams = True
    widens_in_kernel = True
    fuses_group_update = True
    fuses_block_activations = True
    attends_by_document = False
    has_fused_attention_dropout = True
    needs_flash_for_grouped_heads = True
    has_fp8_kernels = True
    update_slice_values = 2**22
    compiled_update_slice_values = math.inf  # The graph makes no temporaries.

    def prepare_process(self) -> None:
        prefer_expandable_segments()

    def capabilities(self) -> Capabilities:
        return _amd_capabilities() if torch.version.hip else _nvidia_capabilities()

    def nominal_speed(self, capabilities: Capabilities) -> Speed:
        return _SERVER_GPU if capabilities.is_server_gpu else DESKTOP_GPU

    def host_allocator(self, device: torch.device) -> Callable[[int], Tensor]:
        return PinnedMemory(device).buffer

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index]

    def fork_rng(self, device: torch.device) -> AbstractContextManager[None]:
        return torch.random.fork_rng([device])

    def free_bytes(self) -> int:
        free_bytes, _ = torch.cuda.mem_get_info()
        return free_bytes + torch.cuda.memory_reserved() + _BARE_CONTEXT_BYTES

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()

    def limit_memory(self, limit_bytes: int) -> None:
        _, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes))
        torch.cuda.reset_peak_memory_stats()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


_BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "cuda": CudaBackend()}


def backend_for(device: Device | torch.device) -> Backend:
    return _BACKENDS[device if isinstance(device, str) else device.type]


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def has_nccl() -> bool:
    """Several GPUs work together only through NCCL, which builds for Windows lack."""
    return torch.distributed.is_available() and torch.distributed.is_nccl_available()


def prefer_expandable_segments() -> None:
    """Turns on expandable segments, without which tensors of many sizes fragment the GPU's memory.

    Call this before CUDA starts. Windows does not support them, and under WSL2 they can fail the very first allocation.
    """
    uses_windows_driver = sys.platform == "win32" or "microsoft" in platform.release().lower()
    user_has_chosen = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if not uses_windows_driver and not user_has_chosen:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


@contextmanager
def restoring_allocator_limit() -> Iterator[None]:
    """Gives the calling program back the limit that it had, however the command ends. This does not start CUDA."""
    fraction = torch.cuda.get_per_process_memory_fraction() if torch.cuda.is_initialized() else 1.0
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.set_per_process_memory_fraction(fraction)


@contextmanager
def fastest_fp32_products() -> Iterator[None]:
    """Sends fp32 matrix products to oneDNN on a CPU that has bf16 but no AMX, where it is faster than MKL.

    This serves `eval`, whose default is fp32. Training on such a CPU is in bf16 unless fp32 is asked for, and then
    keeps MKL's sums, which have half the rounding error.
    """
    with _through_onednn() if _onednn_keeps_fp32() else nullcontext():
        yield


class PinnedMemory:
    """Hands out RAM for transfers to and from a GPU. It is pinned for as long as the system allows.

    Windows and WSL2 cap pinned memory, on some machines at 1 GiB. Copies of unpinned memory are just as correct, but
    the host waits for them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned: list[tuple[int, weakref.finalize]] = []  # Each is a size, and the call that unpins.
        self._was_refused = False

    def buffer(self, count_bytes: int) -> Tensor:
        """Returns zeroed bytes, of shape (count_bytes,)."""
        # `pin_memory=True` would round the size up to a power of two, and pins six times slower than huge pages do.
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        pages = mmap.mmap(-1, count_bytes, **private)
        with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every kernel does.
            pages.madvise(mmap.MADV_HUGEPAGE)
        buffer = torch.frombuffer(pages, dtype=torch.uint8).zero_()
        if self._was_refused:
            return buffer
        status = torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), count_bytes, 0)
        if int(status) == 0:
            unpin = weakref.finalize(buffer, _unpin, self._device, buffer.data_ptr(), pages)
            unpin.atexit = False
            self._pinned.append((count_bytes, unpin))
        else:
            self._stop_pinning()
        return buffer

    def _stop_pinning(self) -> None:
        self._was_refused = True
        # CUDA keeps the refusal as its last error, and the next kernel would raise it as the GPU's "out of memory".
        # torch has no call that clears it, so a kernel that does not matter takes it.
        with suppress(RuntimeError):
            torch.ones(1, device=self._device)
        # torch and NCCL pin a little for themselves, and fail if they cannot. The first buffer is kept, because it
        # may be the one that the disk's thread is using.
        freed_bytes = 0
        while freed_bytes < _SPARE_PINNED_BYTES and len(self._pinned) > 1:
            count_bytes, unpin = self._pinned.pop()
            unpin()
            freed_bytes += count_bytes
        pinned_bytes = sum(count_bytes for count_bytes, _ in self._pinned)
        note(
            f"The system would pin little more than {size(pinned_bytes)} of RAM. The rest is left unpinned, "
            "so steps may be slower than planned."
        )


class MallocPolicy:
    """Decides what becomes of the memory that a step on a CPU frees. Only glibc's malloc can be told.

    Left to itself, malloc hands most of it back to the system, and each page costs a fault when the next step takes it
    again, which adds up to a quarter of that step's time. The rest it keeps for good, in holes that can take a run
    past its budget.
    """

    def __init__(self, device: Device, reusable_bytes: int) -> None:
        applies = not backend_for(device).has_own_memory and platform.libc_ver()[0] == "glibc"
        self._libc = ctypes.CDLL(None) if applies else None
        self._reusable_bytes = reusable_bytes
        self._limit_bytes = 0

    def low_memory(self) -> AbstractContextManager[None]:
        """Serves while weights are placed, since what is offloaded to the disk must not go on taking RAM."""
        return self._under(_LOW_MEMORY_MALLOC, 0)

    def caching(self) -> AbstractContextManager[None]:
        """Serves during steps. Freed memory is kept until the process has grown by `reusable_bytes`."""
        if not self._reusable_bytes:
            return self.low_memory()
        return self._under(_CACHING_MALLOC, psutil.Process().memory_info().rss + self._reusable_bytes)

    def hand_back_excess(self) -> None:
        if self._libc and psutil.Process().memory_info().rss > self._limit_bytes:
            self._libc.malloc_trim(0)

    @contextmanager
    def _under(self, options: dict[int, int], limit_bytes: int) -> Iterator[None]:
        self._limit_bytes = limit_bytes
        self._set_options(options)
        try:
            yield
        finally:
            self._limit_bytes = 0
            self._set_options(_ORDINARY_MALLOC)
            self.hand_back_excess()

    def _set_options(self, options: dict[int, int]) -> None:
        if self._libc:
            for option, value in options.items():
                self._libc.mallopt(option, value)


def _nvidia_capabilities() -> Capabilities:
    name = torch.cuda.get_device_name()
    capability = torch.cuda.get_device_capability()
    properties: Any = torch.cuda.get_device_properties()  # torch's stubs lack one of its fields.
    targets = torch.cuda.get_arch_list()
    if targets and not any(_runs_on(target, capability) for target in targets):
        raise _no_kernels(name, f"sm_{capability[0]}{capability[1]}", targets)
    is_volta_or_later = capability >= (7, 0)
    is_ampere_or_later = capability >= (8, 0)
    return Capabilities(
        device="cuda",
        name=name,
        has_fp16=is_volta_or_later,
        has_bf16=is_ampere_or_later,
        has_fp8=capability >= (8, 9),
        has_compiler=is_volta_or_later and _has_triton(),
        compiles_bf16=is_ampere_or_later,
        # Triton leaves the tensor cores of older cards unused.
        has_flex_attention=is_ampere_or_later,
        # Builds for Windows leave it out.
        has_flash_attention=is_ampere_or_later and torch.backends.cuda.is_flash_attention_available(),
        shared_memory_bytes=properties.shared_memory_per_block_optin,
        is_server_gpu=capability[0] in (9, 10),
    )


def _amd_capabilities() -> Capabilities:
    """Goes by the architecture's name, since ROCm's compute capability says nothing about number formats."""
    name = torch.cuda.get_device_name()
    architecture = torch.cuda.get_device_properties().gcnArchName.partition(":")[0]
    targets = [target.partition(":")[0] for target in torch.cuda.get_arch_list()]
    serves_whole_families = any(target.endswith("generic") for target in targets)
    if targets and architecture not in targets and not serves_whole_families:
        raise _no_kernels(name, architecture, targets)
    has_bf16 = not architecture.startswith(_AMD_WITHOUT_BF16)
    return Capabilities(
        device="cuda",
        name=name,
        has_fp16=True,
        has_bf16=has_bf16,
        has_fp8=architecture.startswith(_AMD_WITH_FP8),
        has_compiler=_has_triton(),
        has_flex_attention=has_bf16,
        is_server_gpu=architecture.startswith(_AMD_SERVERS),
    )


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm_86`) runs on later cards of its generation, and PTX (`compute_86`) on every later card."""
    kind, _, number = target.partition("_")
    built_for = divmod(int(number.rstrip("af")), 10)
    is_same_generation = built_for[0] == capability[0]
    return built_for <= capability and (kind == "compute" or is_same_generation)


def _no_kernels(name: str, architecture: str, targets: list[str]) -> UserError:
    return UserError(
        f"This build of torch has no kernels for the {name} ({architecture}), only for {', '.join(targets)}. "
        "Install a build that has them, or add --device cpu."
    )


def _has_triton() -> bool:
    """Triton builds its launchers with a C compiler, which only its Windows port brings along."""
    if importlib.util.find_spec("triton") is None:
        return False
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return sys.platform == "win32" or any(shutil.which(compiler) for compiler in compilers)


def _unpin(device: torch.device, address: int, _pages_kept_alive: mmap.mmap) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


@contextmanager
def _through_onednn() -> Iterator[None]:
    """torch takes this route only when it is allowed to round to bf16, which oneDNN does only with AMX."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    products.fp32_precision = "bf16"
    try:
        yield
    finally:
        products.fp32_precision = before


@cache
def _onednn_keeps_fp32() -> bool:
    """Tries a product as well as reading the CPU's features, since a later oneDNN might round on other processors."""
    features = torch.cpu.get_capabilities()
    if not features.get("avx512_bf16") or features.get("amx_bf16"):
        return False
    side = 256
    values = torch.arange(side**2).sin().view(side, side)
    with _through_onednn():
        return torch.equal(values @ torch.eye(side), values)
