"""A Chrome trace of two steps, and a table of where their time and FLOPs go.

It records the engine's marks and the GPU's kernels. A step has so many operators that recording them too would run a
135M model out of memory.
"""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType, profiler

from shoestring.compat import start_tracing_marks, stop_tracing
from shoestring.report.page import figure
from shoestring.terminal import note

_FORWARD = ("compute: forward", "compute: loss")
_BACKWARD = ("compute: backward",)
_MARKS = (*_FORWARD, *_BACKWARD, "update", "transfer", "communication")
_STEP_END = "end of step"
_UNMARKED = "other"
_TRACED_STEPS = 2

Milliseconds = defaultdict[str | None, float]


class Profiler:
    """Traces the second and third steps. The first is left out, because it warms up and compiles."""

    def __init__(self, trace_file: Path) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The tracer would otherwise print its own start and stop.
        self._trace_file = trace_file
        self._steps: list[Mapping[str, Any]] = []
        self._tracing = False
        self._done = False

    def end_step(self, line: Mapping[str, Any]) -> None:
        """Takes a step's line of metrics.jsonl as soon as the step has ended."""
        if self._tracing:
            with profiler.record_function(_STEP_END):
                self._steps.append(line)
            if len(self._steps) == _TRACED_STEPS:
                self.close()
        elif not self._done:
            start_tracing_marks(on_gpu=bool(line["gpu_bytes"]))
            self._tracing = True

    def close(self) -> None:
        """Stops tracing, prints the table and saves the trace, unless that has been done."""
        if self._done:
            return
        was_tracing = self._tracing
        self._tracing = False
        self._done = True
        if was_tracing and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        trace: Any = stop_tracing() if was_tracing else None
        if not self._steps:
            note("No profile was taken: it needs at least two steps.")
            return
        note("\n".join(_table(trace.events(), self._steps)))
        trace.save(str(self._trace_file))
        note(f"Open {self._trace_file} in Perfetto or chrome://tracing.")


def _table(events: list[Any], steps: list[Mapping[str, Any]]) -> Iterator[str]:
    """Yields the lines of the table, whose times are those of the mean step."""
    host_ms, gpu_ms = _milliseconds_by_mark(events, [step["seconds"] for step in steps])
    step_ms = 1e3 * sum(step["seconds"] for step in steps) / len(steps)
    on_gpu = bool(gpu_ms)

    gpu_heading = f"{'GPU ms':>10}" if on_gpu else ""
    yield f"{'Profile of a step':20}{'ms':>10}{'share':>8}{gpu_heading}"
    for mark in (*_MARKS, _UNMARKED):
        if host_ms[mark]:
            gpu_cell = f"{gpu_ms[mark]:10,.1f}" if on_gpu else ""
            yield f"{mark:20}{host_ms[mark]:10,.1f}{host_ms[mark] / step_ms:8.0%}{gpu_cell}"

    # The logged "flops" are per second. Backward does twice the work of forward.
    step_gflop = sum(step["flops"] * step["seconds"] for step in steps) / len(steps) / 1e9
    compute_ms = gpu_ms if on_gpu else host_ms
    parts = (
        ("forward and loss", step_gflop / 3, sum(compute_ms[mark] for mark in _FORWARD)),
        ("backward", 2 * step_gflop / 3, sum(compute_ms[mark] for mark in _BACKWARD)),
        ("whole step", step_gflop, step_ms),
    )
    yield f"{'':20}{'GFLOP':>10}{'GFLOP/s':>12}"
    for name, gflop, part_ms in parts:
        if part_ms:
            yield f"{name:20}{figure(gflop):>10}{figure(1e3 * gflop / part_ms):>12}"


def _milliseconds_by_mark(events: list[Any], step_seconds: list[float]) -> tuple[Milliseconds, Milliseconds]:
    """Returns how long the mean step spends under each mark, on the host and in the GPU's kernels."""
    on_host = [event for event in events if event.device_type() == DeviceType.CPU]
    times_ns, marks = _timeline(on_host, step_seconds)
    host_ms: Milliseconds = defaultdict(float)
    for mark, start, stop in zip(marks, times_ns, times_ns[1:], strict=False):
        host_ms[mark] += (stop - start) / 1e6 / len(step_seconds)

    gpu_ms: Milliseconds = defaultdict(float)
    # A kernel goes by the time of its launch, because backward's are launched from another thread than its mark.
    launches = {event.correlation_id(): event.start_ns() for event in on_host if not event.is_user_annotation()}
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            mark = marks[bisect_right(times_ns, launches.get(event.correlation_id(), 0)) - 1]
            gpu_ms[mark] += event.duration_ns() / 1e6 / len(step_seconds)
    return host_ms, gpu_ms


def _timeline(events: list[Any], step_seconds: list[float]) -> tuple[list[int], list[str | None]]:
    """Returns times in nanoseconds, and the innermost mark from each on. The mark is None between steps."""
    ends = sorted(event.start_ns() for event in events if event.name() == _STEP_END)
    spans = [(end - int(seconds * 1e9), end, _UNMARKED) for end, seconds in zip(ends, step_seconds, strict=True)]
    spans += [(event.start_ns(), event.end_ns(), event.name()) for event in events if event.name() in _MARKS]
    entries = [(start, False, name) for start, _, name in spans]
    exits = [(stop, True, name) for _, stop, name in spans]

    times_ns = [0]
    marks: list[str | None] = [None]
    entered: list[str] = []
    for time_ns, is_exit, name in sorted(entries + exits):
        if is_exit:
            entered.remove(name)
        else:
            entered.append(name)
        times_ns.append(time_ns)
        marks.append(entered[-1] if _UNMARKED in entered else None)
    return times_ns, marks
