"""Offloading tensors from the device to pinned RAM or to disk, with the copies hidden behind the compute.

An `OffloadedTensor` frees and refills its storage, so every view of it stays valid, including those that autograd has
saved. A `PrefetchWindow` keeps on the device only what the current layer and its two neighbours need.

Device memory is taken and freed on the compute stream alone, and events order every copy against that stream. So the
peak does not depend on how far Python runs ahead. On a CPU the same moves are plain copies.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.profiler import record_function

from shoestring.device import backend_for
from shoestring.errors import ShoestringError
from shoestring.planner.plan import DISK_STAGING_BYTES


class Event(Protocol):
    """The end of a copy that may still be running."""

    def wait(self) -> None:
        """Makes later compute wait for the copy."""


class Prefetchable(Protocol):
    """Something that is on the device only while a `PrefetchWindow` holds it."""

    def prefetch(self) -> None:
        """Starts bringing it to the device, unless it is there or on its way."""

    def wait(self) -> None:
        """Makes it ready for the compute that follows, whether or not it was prefetched."""

    def release(self) -> None:
        """Frees its device memory."""


class OffloadBuffer(Protocol):
    """The place in RAM or on disk that holds one offloaded tensor. All tensors here are flat bytes."""

    def load(self, target: Tensor) -> Event | None:
        """Starts filling `target` from the buffer. No event means that the copy is already done."""

    def save(self, source: Tensor) -> Event | None:
        """Starts filling the buffer from `source`. No event means that the copy is already done."""

    def contents(self) -> Tensor:
        """Returns a writable view of the buffer."""


class OffloadTarget(Protocol):
    """RAM or a disk."""

    def new_buffer(self, count_bytes: int) -> OffloadBuffer:
        """Reserves a zeroed buffer."""


class OffloadedTensor:
    """A device tensor whose bytes can move to a buffer and back. With no buffer it is resident, and nothing moves."""

    def __init__(self, tensor: Tensor, buffer: OffloadBuffer | None) -> None:
        self.tensor = tensor
        self._buffer = buffer
        self._bytes = alias(tensor, torch.uint8)
        self._prefetching: Event | None = None
        self._writing_back: Event | None = None

    @classmethod
    def allocate(
        cls, shape: Iterable[int], dtype: torch.dtype, device: torch.device, target: OffloadTarget | None
    ) -> "OffloadedTensor":
        """Returns zeros. With a target they are only in its buffer: make any views of the tensor, then release it."""
        if target is None:
            return cls(torch.zeros(tuple(shape), dtype=dtype, device=device), None)
        tensor = torch.empty(tuple(shape), dtype=dtype, device=device)
        return cls(tensor, target.new_buffer(tensor.nbytes))

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self._buffer, DiskBuffer)

    def prefetch(self) -> None:
        storage = self._bytes.untyped_storage()
        if self._buffer is not None and storage.size() == 0:
            storage.resize_(len(self._bytes))
            self._prefetching = self._buffer.load(self._bytes)

    def wait(self) -> None:
        self.prefetch()
        if self._prefetching is not None:
            self._prefetching.wait()
            self._prefetching = None

    def write_back(self) -> None:
        """Starts copying the device's values to the buffer."""
        if self._buffer is not None:
            self._writing_back = self._buffer.save(self._bytes)

    def release(self) -> None:
        if self._buffer is None:
            return
        # The memory may be reused at once, so no copy may still be reading or writing it.
        for copy in (self._prefetching, self._writing_back):
            if copy is not None:
                copy.wait()
        self._prefetching = None
        self._writing_back = None
        self._bytes.untyped_storage().resize_(0)

    def backing_tensor(self) -> Tensor:
        """Returns a view of where the values live between steps. Call `CopyStreams.synchronize` before using it."""
        if self._buffer is None:
            return self.tensor
        return self._buffer.contents().view(self.tensor.dtype).view(self.tensor.shape)


class PrefetchWindow:
    """What is on the device: the current layer's tensors, the next one's coming in, and the previous one's going out.

    Gathering sharded parameters is a collective, so every rank must advance its window in the same way.
    """

    def __init__(self) -> None:
        self._present: set[Prefetchable] = set()
        self._current: set[Prefetchable] = set()
        self._requested: list[Prefetchable] = []

    def advance(self, current: Iterable[Prefetchable], upcoming: Iterable[Prefetchable] = ()) -> None:
        """Moves on by one layer. What was current stays for this layer too, which hides its write-back."""
        current = [*current, *self._requested]
        upcoming = list(upcoming)
        self._requested = []
        present = {*self._current, *current, *upcoming}
        for item in self._present - present:
            item.release()
        self._present = present
        self._current = set(current)
        for item in (*current, *upcoming):
            item.prefetch()

    def request(self, items: Iterable[Prefetchable]) -> None:
        """Counts these among the next layer's. They are prefetched once the window has advanced and made room."""
        self._requested.extend(items)

    def track(self, items: Iterable[Prefetchable]) -> None:
        """Counts these among the current layer's, so that they stay on the device until the next layer ends."""
        items = set(items)
        self._present |= items
        self._current |= items

    def untrack(self, items: Iterable[Prefetchable]) -> None:
        """Leaves these to be freed with their last reference, since an autograd graph may still read them."""
        items = set(items)
        self._present -= items
        self._current -= items

    def clear(self) -> None:
        """Releases everything."""
        self._current = set()
        self._requested = []
        self.advance(())


class CopyStreams:
    """The streams that copy between the device and RAM. It is also the `OffloadTarget` that stands for RAM."""

    def __init__(self, device: torch.device) -> None:
        backend = backend_for(device)
        self.device = device
        self._runtime = backend.runtime
        self._allocate = backend.host_allocator(device)
        self._streams = {}
        if backend.has_streams:
            self._streams = {name: self._runtime.Stream(device) for name in ("h2d", "d2h", "disk")}

    def new_buffer(self, count_bytes: int) -> "PinnedBuffer":
        return PinnedBuffer(self, self.host_buffer(count_bytes))

    def host_buffer(self, count_bytes: int) -> Tensor:
        """Returns zeroed bytes of RAM that the device can copy to and from while it computes."""
        return self._allocate(count_bytes)

    def copy(self, target: Tensor, source: Tensor, direction: Literal["h2d", "d2h"]) -> Event | None:
        """Queues a copy that starts once the compute queued so far is done."""
        with record_function("transfer"):
            if not self._streams:
                target.copy_(source)
                return None
            stream = self._streams[direction]
            stream.wait_stream(self._runtime.current_stream(self.device))
            with self._runtime.stream(stream):
                target.copy_(source, non_blocking=True)
            return stream.record_event()

    def record_event(self) -> Event | None:
        """Marks the end of the compute queued so far."""
        if not self._streams:
            return None
        return self._runtime.current_stream(self.device).record_event()

    def synchronize(self) -> None:
        """Makes the host wait for every copy."""
        if self._streams:
            self._runtime.synchronize(self.device)

    def enter_thread(self) -> None:
        """Selects the device. A new thread starts on GPU 0, and would open a context in another rank's memory."""
        if self._streams:
            self._runtime.set_device(self.device)

    def copy_blocking(self, target: Tensor, source: Tensor, after: Event | None) -> None:
        """Copies for the disk's thread, once `after` has passed, and returns when the copy is done."""
        stream = self._streams["disk"]
        stream.wait_event(after)
        with self._runtime.stream(stream):
            target.copy_(source, non_blocking=True)
        stream.synchronize()


@dataclass(frozen=True)
class PinnedBuffer:
    """An `OffloadBuffer` in RAM. A tensor may be shorter than the buffer."""

    streams: CopyStreams
    buffer: Tensor

    def load(self, target: Tensor) -> Event | None:
        return self.streams.copy(target, self.buffer[: len(target)], "h2d")

    def save(self, source: Tensor) -> Event | None:
        return self.streams.copy(self.buffer[: len(source)], source, "d2h")

    def contents(self) -> Tensor:
        return self.buffer


class Disk:
    """An `OffloadTarget` in a scratch file, which one thread reads ahead and writes behind.

    The file has no name, so it goes when the process does, however that ends. It is never a checkpoint.
    """

    def __init__(self, streams: CopyStreams, folder: Path) -> None:
        self._streams = streams
        self._folder = folder
        self._size_bytes = 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        # There is one thread, so that a read never overtakes the write before it.
        self._thread = ThreadPoolExecutor(1, initializer=streams.enter_thread)
        self._staging: Tensor | None = None
        if backend_for(streams.device).has_own_memory:
            self._staging = streams.host_buffer(DISK_STAGING_BYTES)

    def new_buffer(self, count_bytes: int) -> "DiskBuffer":
        """Reserves the space now, so that the disk cannot fill up in the middle of a step."""
        start = self._size_bytes
        pages = -(-count_bytes // mmap.ALLOCATIONGRANULARITY)
        self._size_bytes += pages * mmap.ALLOCATIONGRANULARITY
        try:
            self._file.truncate(self._size_bytes)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), start, self._size_bytes - start)
        except OSError as error:
            raise ShoestringError(f"Cannot offload to the disk in {self._folder}: {error.strerror}.") from error
        return DiskBuffer(self, start, count_bytes)

    def transfer(self, tensor: Tensor, start: int, to_disk: bool) -> Event:
        """Queues a write or a read of flat bytes, which starts once the compute queued so far is done."""
        ready = self._streams.record_event()
        return _DiskTransfer(self._thread.submit(self._transfer, tensor, start, to_disk, ready))

    def mapped(self, start: int, count_bytes: int) -> Tensor:
        """Maps a part of the file. It takes RAM only as it is touched, and only for as long as the tensor lives."""
        self._thread.submit(lambda: None).result()  # This waits for every write so far.
        return torch.frombuffer(mmap.mmap(self._file.fileno(), count_bytes, offset=start), dtype=torch.uint8)

    def _transfer(self, tensor: Tensor, start: int, to_disk: bool, ready: Event | None) -> None:
        self._file.seek(start)
        for piece in tensor.split(DISK_STAGING_BYTES):
            if self._staging is None:
                self._write_or_read(piece, to_disk)
                continue
            staged = self._staging[: len(piece)]
            if to_disk:
                self._streams.copy_blocking(staged, piece, ready)
            self._write_or_read(staged, to_disk)
            if not to_disk:
                self._streams.copy_blocking(piece, staged, ready)

    def _write_or_read(self, in_ram: Tensor, to_disk: bool) -> None:
        # This avoids `numpy()`, after which torch would refuse to free and refill the storage.
        remaining = memoryview((ctypes.c_char * len(in_ram)).from_address(in_ram.data_ptr())).cast("B")
        while remaining:
            done_bytes = self._file.write(remaining) if to_disk else self._file.readinto(remaining)
            remaining = remaining[done_bytes:]


@dataclass(frozen=True)
class DiskBuffer:
    """An `OffloadBuffer` in the scratch file."""

    disk: Disk
    start: int
    count_bytes: int

    def load(self, target: Tensor) -> Event:
        return self.disk.transfer(target, self.start, to_disk=False)

    def save(self, source: Tensor) -> Event:
        return self.disk.transfer(source, self.start, to_disk=True)

    def contents(self) -> Tensor:
        return self.disk.mapped(self.start, self.count_bytes)


def alias(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the tensor's whole storage with a version counter of its own, so that autograd sees no refill of it."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


@dataclass(frozen=True)
class _DiskTransfer:
    job: Future[None]

    def wait(self) -> None:
        self.job.result()
