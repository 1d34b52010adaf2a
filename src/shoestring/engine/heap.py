"""What becomes of the memory that a step on a CPU frees. Only glibc's malloc is told.

Left to itself, malloc hands most of it back to the system, and each page costs a fault when the next step takes it
again: up to a third of that step's time. The rest it keeps for good, in holes that can take a run past its budget.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from shoestring.planning.plan import Device

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# Any change stops malloc from adjusting the thresholds itself. These are where it would have ended.
_ORDINARY = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25}
# Larger blocks still go back at once: kept, they would find no hole of their size, and the heap would grow for good.
_KEEPING = _ORDINARY | {_TRIM_THRESHOLD: -1}
_SPARING = {_TRIM_THRESHOLD: 2**24, _MMAP_THRESHOLD: 2**20}  # only slices' temporaries are kept


class Heap:
    def __init__(self, device: Device, reusable_bytes: int) -> None:
        """Make it before any weight is placed, since what is parked on the disk must not go on taking RAM."""
        self._libc = ctypes.CDLL(None) if device == "cpu" and platform.libc_ver()[0] == "glibc" else None
        self._reusable_bytes, self._limit_bytes = reusable_bytes, 0
        self._tell(_SPARING)

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """Within this, freed memory is kept until the process has grown by `reusable_bytes`."""
        if self._reusable_bytes:
            self._limit_bytes = psutil.Process().memory_info().rss + self._reusable_bytes
            self._tell(_KEEPING)
        try:
            yield
        finally:
            self._limit_bytes = 0
            self._tell(_ORDINARY)
            self.hand_back_excess()

    def hand_back_excess(self) -> None:
        if self._libc and psutil.Process().memory_info().rss > self._limit_bytes:
            self._libc.malloc_trim(0)

    def _tell(self, options: dict[int, int]) -> None:
        if self._libc:
            for option, value in options.items():
                self._libc.mallopt(option, value)
