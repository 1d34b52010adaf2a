"""How fast a machine is: nominally, to choose a plan, and as measured, to estimate its time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shoestring.config.sections import Compute
from shoestring.device import Backend, PinnedMemory
from shoestring.planning.hardware import Hardware
from shoestring.planning.plan import DTYPES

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
