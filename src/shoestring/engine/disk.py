"""Parking in a scratch file, which one thread reads ahead and writes behind.

The file has no name, so it goes when the process does, however that ends. It is never a checkpoint.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shoestring.engine.parking import CopyStreams, Event
from shoestring.errors import ShoestringError
from shoestring.planning.plan import DISK_STAGING_BYTES


class Disk:
    def __init__(self, streams: CopyStreams, folder: Path) -> None:
        self._streams, self._folder, self._end = streams, folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        # There is one thread, so that a read never overtakes the write before it.
        self._thread = ThreadPoolExecutor(1, initializer=streams.enter_thread)
        self._staging = streams.host_buffer(DISK_STAGING_BYTES) if streams.device.type == "cuda" else None

    def shelf(self, count_bytes: int) -> "DiskBuffer":
        """Zeroed, and reserved now, so that the disk cannot fill up in the middle of a step."""
        start = self._end
        self._end += -(-count_bytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        try:
            self._file.truncate(self._end)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), start, self._end - start)
        except OSError as error:
            raise ShoestringError(f"Cannot park on the disk in {self._folder}: {error.strerror}.") from error
        return DiskBuffer(self, start, count_bytes)

    def move(self, tensor: Tensor, start: int, to_disk: bool) -> Event:
        return _Pending(self._thread.submit(self._move, tensor, start, to_disk, self._streams.mark()))

    def mapped(self, start: int, count_bytes: int) -> Tensor:
        """It takes RAM only as it is touched, and only for as long as the tensor lives."""
        self._thread.submit(lambda: None).result()  # after every write so far
        return torch.frombuffer(mmap.mmap(self._file.fileno(), count_bytes, offset=start), dtype=torch.uint8)

    def _move(self, tensor: Tensor, start: int, to_disk: bool, ready: torch.cuda.Event | None) -> None:
        self._file.seek(start)
        for piece in tensor.split(DISK_STAGING_BYTES):
            host = piece if self._staging is None else self._staging[: len(piece)]
            if to_disk:
                self._streams.copy_now(host, piece, ready)
            # Not `numpy()`, after which torch would refuse to free and refill the storage.
            window = memoryview((ctypes.c_char * len(host)).from_address(host.data_ptr())).cast("B")
            while window:
                window = window[(self._file.write if to_disk else self._file.readinto)(window) :]
            if not to_disk:
                self._streams.copy_now(piece, host, ready)


@dataclass(frozen=True)
class DiskBuffer:
    disk: Disk
    start: int
    count_bytes: int

    def load(self, target: Tensor) -> Event:
        return self.disk.move(target, self.start, to_disk=False)

    def save(self, source: Tensor) -> Event:
        return self.disk.move(source, self.start, to_disk=True)

    def contents(self) -> Tensor:
        return self.disk.mapped(self.start, self.count_bytes)


@dataclass(frozen=True)
class _Pending:
    job: Future[None]

    def wait(self) -> None:
        self.job.result()
