"""What becomes of the memory that a step on a CPU frees. Only glibc's malloc is told.

Left to itself, malloc hands most of it back to the system, and each page costs a fault when the next step takes it
again: up to a quarter of that step's time. The rest it keeps for good, in holes that can take a run past its budget.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import psutil

from shoestring.device import Device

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
