"""A Chrome trace of two steps, and a table of where their time and FLOPs go."""

import os
from bisect import bisect_right
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from shoestring.report.page import figure
from shoestring.terminal import note

_MARKS = ("compute: forward", "compute: loss", "compute: backward", "update", "transfer", "communication")
_STEP_END, _UNMARKED = "end of step", "other"
_TRACED_STEPS = 2


class Profiler:
    """Starts after the first step, which warms up and compiles."""

    def __init__(self, trace_file: Path) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the tracer prints its own start and stop
        self._trace_file = trace_file
        self._profile: profile | None = None
        self._step_seconds: list[float] = []
        self._done = False

    def end_step(self, seconds: float) -> None:
        if self._done:
            return
        if self._profile is None:
            on_gpu = [ProfilerActivity.CUDA] if torch.cuda.is_initialized() else []
            self._profile = profile(activities=[ProfilerActivity.CPU, *on_gpu], with_flops=True, acc_events=True)
            self._profile.start()
            return
        with record_function(_STEP_END):
            self._step_seconds.append(seconds)
        if len(self._step_seconds) == _TRACED_STEPS:
            self.close()

    def close(self) -> None:
        if self._done:
            return
        traced, self._profile, self._done = self._profile, None, True
        if traced:
            traced.stop()
        if not (traced and self._step_seconds):
            note("No profile was taken: it needs at least two steps.")
            return
        traced.export_chrome_trace(str(self._trace_file))
        note("\n".join(_table(list(traced.events() or ()), self._step_seconds)))
        note(f"Open {self._trace_file} in Perfetto or chrome://tracing.")


def _table(events: list[Any], step_seconds: list[float]) -> list[str]:
    events = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    times, marks = _timeline(events, step_seconds)
    seconds, gpu_seconds, flops = (defaultdict[str | None, float](float) for _ in range(3))
    for mark, start, stop in zip(marks, times, times[1:], strict=False):
        seconds[mark] += (stop - start) / 1e6
    # By the time of the call, because on a GPU backward's operations belong to another thread than its mark.
    for event in events:
        mark = marks[bisect_right(times, event.time_range.start) - 1]
        flops[mark] += event.flops or 0
        gpu_seconds[mark] += sum(kernel.duration for kernel in event.kernels) / 1e6
    on_gpu, count = any(gpu_seconds.values()), len(step_seconds)
    lines = [
        f"{'Profile, a step':20}{'ms':>10}{'share':>8}{'GPU ms' * on_gpu:>{10 * on_gpu}}{'GFLOP':>12}{'GFLOP/s':>12}"
    ]
    for mark in (mark for mark in (*_MARKS, _UNMARKED) if seconds[mark]):
        gpu = f"{gpu_seconds[mark] / count * 1e3:10,.1f}" if on_gpu else ""
        lines.append(
            f"{mark:20}{seconds[mark] / count * 1e3:10,.1f}{seconds[mark] / sum(step_seconds):8.0%}{gpu}"
            f"{figure(flops[mark] / count / 1e9):>12}{flops[mark] / (gpu_seconds[mark] or seconds[mark]) / 1e9:12,.1f}"
        )
    return lines


def _timeline(events: list[Any], step_seconds: list[float]) -> tuple[list[float], list[str | None]]:
    """The innermost mark from each time on, in microseconds. It is None between steps, where evaluations run."""
    ends = sorted(event.time_range.start for event in events if event.name == _STEP_END)
    spans = [(end - seconds * 1e6, end, _UNMARKED) for end, seconds in zip(ends, step_seconds, strict=True)]
    spans += [(event.time_range.start, event.time_range.end, event.name) for event in events if event.name in _MARKS]
    edges = sorted(edge for start, stop, name in spans for edge in ((start, False, name), (stop, True, name)))
    times: list[float] = [-float("inf")]
    marks: list[str | None] = [None]
    entered: list[str] = []
    for time, leaves, name in edges:
        if leaves:
            entered.remove(name)
        else:
            entered.append(name)
        times.append(time)
        marks.append(entered[-1] if _UNMARKED in entered else None)
    return times, marks
