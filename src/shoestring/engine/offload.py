"""Parking in a scratch file, which one thread reads ahead and writes behind.

The file has no name, so it goes when the process does, however that ends. It is never a checkpoint.

Parking device memory in pinned RAM, behind the compute. The only code that knows CUDA streams.

Device memory is taken and freed on the compute stream alone, and events order every copy against it. So the peak does
not depend on how far Python runs ahead. On a CPU the same moves are plain copies.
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

from shoestring.device import PinnedMemory
from shoestring.errors import ShoestringError
from shoestring.planner.plan import DISK_STAGING_BYTES


class Event(Protocol):
    def wait(self) -> None:
        """Makes later compute wait."""


class CopyStreams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pinned_memory = PinnedMemory(device)
        self._streams = (
            {way: torch.cuda.Stream(device) for way in ("h2d", "d2h", "disk")} if device.type == "cuda" else None
        )

    def host_buffer(self, count_bytes: int) -> Tensor:
        """Zeroed bytes that the device can copy to and from while it computes."""
        if self._streams is None:
            return torch.zeros(count_bytes, dtype=torch.uint8)
        return self._pinned_memory.buffer(count_bytes)

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, and would open a context there, in another worker's memory."""
        if self._streams is not None:
            torch.cuda.set_device(self.device)

    def copy(self, target: Tensor, source: Tensor, way: Literal["h2d", "d2h"]) -> Event | None:
        """Starts once the compute queued so far is done."""
        with record_function("transfer"):
            if self._streams is None:
                target.copy_(source)
                return None
            stream = self._streams[way]
            stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
            return stream.record_event()

    def new_buffer(self, count_bytes: int) -> "PinnedBuffer":
        return PinnedBuffer(self, self.host_buffer(count_bytes))

    def record_event(self) -> torch.cuda.Event | None:
        """The end of the compute queued so far."""
        return torch.cuda.current_stream(self.device).record_event() if self._streams else None

    def copy_now(self, target: Tensor, source: Tensor, after: torch.cuda.Event | None) -> None:
        """For another thread, which waits until it is done. On a CPU the two are one tensor."""
        if self._streams and after:
            stream = self._streams["disk"]
            stream.wait_event(after)
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
            stream.synchronize()

    def synchronize(self) -> None:
        """Makes the host wait for every copy."""
        if self._streams is not None:
            torch.cuda.synchronize(self.device)


class OffloadBuffer(Protocol):
    """Where parked bytes are kept."""

    def load(self, target: Tensor) -> Event | None: ...

    def save(self, source: Tensor) -> Event | None: ...

    def contents(self) -> Tensor: ...


class OffloadTarget(Protocol):
    def new_buffer(self, count_bytes: int) -> OffloadBuffer: ...


@dataclass(frozen=True)
class PinnedBuffer:
    streams: CopyStreams
    buffer: Tensor

    def load(self, target: Tensor) -> Event | None:
        return self.streams.copy(target, self.buffer[: len(target)], "h2d")

    def save(self, source: Tensor) -> Event | None:
        return self.streams.copy(self.buffer[: len(source)], source, "d2h")

    def contents(self) -> Tensor:
        return self.buffer


def alias(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor's whole storage with a version counter of its own: autograd must not see a refill as a write."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


class OffloadedTensor:
    """The bytes behind a device tensor, movable to a shelf while every view of them stays valid.

    With no shelf the tensor is resident, and nothing ever moves.
    """

    def __init__(self, tensor: Tensor, shelf: OffloadBuffer | None) -> None:
        self.tensor, self._shelf = tensor, shelf
        self.moves = shelf is not None
        self._bytes = alias(tensor, torch.uint8)
        self._fetched: Event | None = None
        self._stored: Event | None = None

    @classmethod
    def allocate(
        cls, shape: Iterable[int], dtype: torch.dtype, device: torch.device, tier: OffloadTarget | None
    ) -> "OffloadedTensor":
        """Zeros. If parked they are on the shelf: make any views of the tensor, then `drop` it."""
        tensor = (torch.empty if tier else torch.zeros)(tuple(shape), dtype=dtype, device=device)
        return cls(tensor, tier.new_buffer(tensor.nbytes) if tier else None)

    def prefetch(self) -> None:
        storage = self._bytes.untyped_storage()
        if self._shelf is not None and storage.size() == 0:
            storage.resize_(len(self._bytes))
            self._fetched = self._shelf.load(self._bytes)

    def wait(self) -> None:
        self.prefetch()
        if self._fetched is not None:
            self._fetched.wait()
            self._fetched = None

    def write_back(self) -> None:
        if self._shelf is not None:
            self._stored = self._shelf.save(self._bytes)

    def release(self) -> None:
        if self._shelf is not None:
            for event in (self._fetched, self._stored):
                if event is not None:
                    event.wait()
            self._fetched = self._stored = None
            self._bytes.untyped_storage().resize_(0)

    def backing_tensor(self) -> Tensor:
        """Where the value lives between steps, to read or write after `CopyStreams.drain`."""
        if self._shelf is None:
            return self.tensor
        return self._shelf.contents().view(self.tensor.dtype).view(self.tensor.shape)


class Prefetchable(Protocol):
    def prefetch(self) -> None:
        """Starts bringing it to the device."""

    def wait(self) -> None: ...

    def release(self) -> None: ...


class PrefetchWindow:
    """What is on the device: this stage's tensors, the next one's coming in, and the last one's going out."""

    def __init__(self) -> None:
        self._present: set[Prefetchable] = set()
        self._last: set[Prefetchable] = set()

    def advance(self, now: Iterable[Prefetchable], soon: Iterable[Prefetchable] = ()) -> None:
        now, soon = list(now), list(soon)
        present = {*self._last, *now, *soon}
        for item in self._present - present:
            item.release()
        self._present, self._last = present, set(now)
        for item in (*now, *soon):
            item.prefetch()

    def track(self, items: Iterable[Prefetchable]) -> None:
        """Counts these, which are on their way out, among this stage's tensors."""
        items = set(items)
        self._present |= items
        self._last |= items

    def untrack(self, items: Iterable[Prefetchable]) -> None:
        """Leaves these to be freed with their last reference, since a graph may still read them."""
        items = set(items)
        self._present -= items
        self._last -= items

    def clear(self) -> None:
        self._last = set()
        self.advance(())


class Disk:
    def __init__(self, streams: CopyStreams, folder: Path) -> None:
        self._streams, self._folder, self._end = streams, folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        # There is one thread, so that a read never overtakes the write before it.
        self._thread = ThreadPoolExecutor(1, initializer=streams.enter_thread)
        self._staging = streams.host_buffer(DISK_STAGING_BYTES) if streams.device.type == "cuda" else None

    def new_buffer(self, count_bytes: int) -> "DiskBuffer":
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
        return _Pending(self._thread.submit(self._move, tensor, start, to_disk, self._streams.record_event()))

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
