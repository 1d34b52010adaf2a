"""Faster fp32 products on a CPU that has bf16 but no AMX. On AMD's, oneDNN runs them twice as fast as MKL.

They serve `eval`, whose default is fp32. Training on such a CPU is in bf16 unless fp32 is asked for, and then keeps
MKL's sums, which have half the rounding error.

What becomes of the memory that a step on a CPU frees. Only glibc's malloc is told.

Left to itself, malloc hands most of it back to the system, and each page costs a fault when the next step takes it
again: up to a quarter of that step's time. The rest it keeps for good, in holes that can take a run past its budget.

What the device, its driver and this build of torch can do, and the settings that a process makes for them.

The planner asks once, through `cpu_backend` or `gpu_backend`, and writes what follows into the plan. So a missing
kernel or compiler is known before any weight loads.
"""

import ctypes
import importlib.util
import mmap
import os
import platform
import shutil
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import psutil
import torch
from torch import Tensor

from shoestring.errors import UserError
from shoestring.terminal import note, size

Device = Literal["cpu", "cuda"]

_AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")
_AMD_WITHOUT_BF16 = ("gfx900", "gfx906", "gfx10")
_AMD_SERVERS = ("gfx94", "gfx95")
_SPARE_PINNED_BYTES = 128 * 2**20


@dataclass(frozen=True, kw_only=True)
class Backend:
    """More is better in every number and flag, so the minimum over several machines is what they can all do."""

    device: Device
    name: str
    has_fp16: bool = False  # matrix products that are faster than in fp32, as for the next two
    has_bf16: bool = False
    has_fp8: bool = False
    has_compiler: bool = False  # all that torch.compile needs
    compiles_bf16: bool = True  # on an older GPU, torch runs a graph uncompiled if it reads or writes bf16
    has_flex_attention: bool = False
    has_flash_attention: bool = False  # the one fused SDPA kernel that takes grouped heads
    shared_memory_bytes: int = 0  # the most that one kernel may use; 0 leaves the size of tiles to torch
    is_server_gpu: bool = False  # of the H100's generation or a later one


# `plan` assumes this card, an RTX 4090, when it is given a GPU budget on a machine that has none.
ASSUMED_GPU = Backend(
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


def cpu_backend() -> Backend:
    threads = torch.get_num_threads()
    usual_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return Backend(
        device="cpu",
        name="CPU (1 thread)" if threads == 1 else f"CPU ({threads} threads)",
        has_bf16=bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        has_compiler=shutil.which(os.environ.get("CXX", usual_compiler)) is not None,
    )


def gpu_backend() -> Backend:
    """Describes this process's current GPU, or refuses one for which torch has no kernels."""
    return _amd_backend() if torch.version.hip else _nvidia_backend()


def _nvidia_backend() -> Backend:
    name = torch.cuda.get_device_name()
    capability = torch.cuda.get_device_capability()
    properties: Any = torch.cuda.get_device_properties()  # torch's stubs lack one of its fields
    targets = torch.cuda.get_arch_list()
    if targets and not any(_runs_on(target, capability) for target in targets):
        raise _no_kernels(name, f"sm_{capability[0]}{capability[1]}", targets)
    is_volta_or_later = capability >= (7, 0)
    is_ampere_or_later = capability >= (8, 0)
    return Backend(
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


def _amd_backend() -> Backend:
    """ROCm answers to `torch.cuda` too, but its compute capability says nothing about number formats."""
    name = torch.cuda.get_device_name()
    architecture = torch.cuda.get_device_properties().gcnArchName.partition(":")[0]
    targets = [target.partition(":")[0] for target in torch.cuda.get_arch_list()]
    serves_whole_families = any(target.endswith("generic") for target in targets)
    if targets and architecture not in targets and not serves_whole_families:
        raise _no_kernels(name, architecture, targets)
    has_bf16 = not architecture.startswith(_AMD_WITHOUT_BF16)
    return Backend(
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


def has_nccl() -> bool:
    """Several GPUs work together only through NCCL, which builds for Windows lack."""
    return torch.distributed.is_available() and torch.distributed.is_nccl_available()


def prefer_expandable_segments() -> None:
    """Call this before CUDA starts. Without them, tensors of many sizes that come and go fragment the GPU's memory.

    Windows does not support them, and under WSL2 they can fail the very first allocation.
    """
    uses_windows_driver = sys.platform == "win32" or "microsoft" in platform.release().lower()
    user_has_chosen = "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    if not uses_windows_driver and not user_has_chosen:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def limit_cpu_kernel_caches() -> None:
    """Call this before the first product. oneDNN would keep 1,024 kernels of 0.6 MB, and every new shape adds some."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")


def limit_allocator(limit_bytes: int) -> None:
    """Past the limit the GPU's allocator fails, instead of taking memory that is not ours."""
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes))
    torch.cuda.reset_peak_memory_stats()


@contextmanager
def restoring_allocator_limit() -> Iterator[None]:
    """Gives the calling program back the limit that it had, however the command ends. This does not start CUDA."""
    fraction = torch.cuda.get_per_process_memory_fraction() if torch.cuda.is_initialized() else 1.0
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.set_per_process_memory_fraction(fraction)


class PinnedMemory:
    """Hands out RAM for transfers to and from a GPU. It is pinned for as long as the system allows.

    Windows and WSL2 cap pinned memory, on some machines at 1 GiB. Copies of unpinned memory are just as correct, but
    the host waits for them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned: list[tuple[int, weakref.finalize]] = []  # each buffer's size, and the call that unpins it
        self._was_refused = False

    def buffer(self, count_bytes: int) -> Tensor:
        """Returns zeroed bytes, of shape (count_bytes,)."""
        # `pin_memory=True` would round the size up to a power of two, and pins six times slower than huge pages do.
        private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
        pages = mmap.mmap(-1, count_bytes, **private)
        with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every kernel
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


def _unpin(device: torch.device, address: int, _pages_kept_alive: mmap.mmap) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Any change stops malloc from adjusting the thresholds itself. These are where it would have ended.
_ORDINARY = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25}
# Larger blocks still go back at once: kept, they would find no hole of their size, and the heap would grow for good.
_KEEPING = _ORDINARY | {_TRIM_THRESHOLD: -1}
_SPARING = {_TRIM_THRESHOLD: 2**24, _MMAP_THRESHOLD: 2**20}  # only slices' temporaries are kept


class MallocPolicy:
    def __init__(self, device: Device, reusable_bytes: int) -> None:
        self._libc = ctypes.CDLL(None) if device == "cpu" and platform.libc_ver()[0] == "glibc" else None
        self._reusable_bytes, self._limit_bytes = reusable_bytes, 0

    def low_memory(self) -> AbstractContextManager[None]:
        """For placing weights: what is parked on the disk must not go on taking RAM."""
        return self._under(_SPARING, 0)

    def caching(self) -> AbstractContextManager[None]:
        """For steps: freed memory is kept until the process has grown by `reusable_bytes`."""
        if not self._reusable_bytes:
            return self.low_memory()
        return self._under(_KEEPING, psutil.Process().memory_info().rss + self._reusable_bytes)

    def hand_back_excess(self) -> None:
        if self._libc and psutil.Process().memory_info().rss > self._limit_bytes:
            self._libc.malloc_trim(0)

    @contextmanager
    def _under(self, options: dict[int, int], limit_bytes: int) -> Iterator[None]:
        self._limit_bytes = limit_bytes
        self._tell(options)
        try:
            yield
        finally:
            self._limit_bytes = 0
            self._tell(_ORDINARY)
            self.hand_back_excess()

    def _tell(self, options: dict[int, int]) -> None:
        if self._libc:
            for option, value in options.items():
                self._libc.mallopt(option, value)


_SIDE = 256


def fastest_fp32_products() -> AbstractContextManager[None]:
    return _through_onednn(_computes_in_fp32())


@contextmanager
def _through_onednn(wanted: bool) -> Iterator[None]:
    """torch takes that route only when it is allowed to round to bf16, which oneDNN does only with AMX."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = products.fp32_precision
    products.fp32_precision = "bf16" if wanted else before
    try:
        yield
    finally:
        products.fp32_precision = before


@cache
def _computes_in_fp32() -> bool:
    """Tried too, since a later oneDNN might round on other processors."""
    features = torch.cpu.get_capabilities()
    if not features.get("avx512_bf16") or features.get("amx_bf16"):
        return False
    values = torch.arange(_SIDE**2).sin().view(_SIDE, _SIDE)
    with _through_onednn(True):
        return torch.equal(values @ torch.eye(_SIDE), values)
