"""What becomes of the memory that a step on a CPU frees. Only glibc's malloc is told.

Left to itself, malloc hands most of it back to the system, and each page costs a fault when the next step takes it
again: up to a third of that step's time. The rest it keeps for good, in holes that pile up where shapes vary.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Any change stops malloc from adjusting the thresholds itself. These are where it would have ended.
_ORDINARY = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25}
# Larger blocks still go back at once: kept, they would find no hole of their size, and the heap would grow for good.
_KEEPING = _ORDINARY | {_TRIM_THRESHOLD: -1}


class Heap:
    def __init__(self, reusable_bytes: int) -> None:
        """Freed memory is kept for the next step until the process has grown by so much."""
        self._reusable_bytes, self._limit_bytes = reusable_bytes, 0

    @contextmanager
    def reusing(self) -> Iterator[None]:
        if self._reusable_bytes:
            self._limit_bytes = psutil.Process().memory_info().rss + self._reusable_bytes
            _tell_malloc(_KEEPING)
        try:
            yield
        finally:
            if self._reusable_bytes:
                self._limit_bytes = 0
                _tell_malloc(_ORDINARY)
                self.hand_back_excess()

    def hand_back_excess(self) -> None:
        if _GLIBC and psutil.Process().memory_info().rss > self._limit_bytes:
            _GLIBC.malloc_trim(0)


def hand_back_at_once() -> None:
    """For the disk tier: malloc would keep freed blocks of up to 32 MiB, and what is parked would still take RAM."""
    _tell_malloc({_MMAP_THRESHOLD: 2**20})


def _tell_malloc(options: dict[int, int]) -> None:
    if _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)
