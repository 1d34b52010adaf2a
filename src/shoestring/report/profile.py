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

_FORWARD, _BACKWARD = ("compute: forward", "compute: loss"), ("compute: backward",)
_MARKS = (*_FORWARD, *_BACKWARD, "update", "transfer", "communication")
_STEP_END, _UNMARKED = "end of step", "other"
_TRACED_STEPS = 2


class Profiler:
    """Starts after the first step, which warms up and compiles."""

    def __init__(self, trace_file: Path) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the tracer prints its own start and stop
        self._trace_file = trace_file
        self._steps: list[Mapping[str, Any]] = []
        self._tracing = self._done = False

    def end_step(self, line: Mapping[str, Any]) -> None:
        if self._tracing:
            with profiler.record_function(_STEP_END):
                self._steps.append(line)
            if len(self._steps) == _TRACED_STEPS:
                self.close()
        elif not self._done:
            start_tracing_marks(on_gpu=bool(line["gpu_bytes"]))
            self._tracing = True

    def close(self) -> None:
        if self._done:
            return
        was_tracing, self._tracing, self._done = self._tracing, False, True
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
    on_host = [event for event in events if event.device_type() == DeviceType.CPU]
    times_ns, marks = _timeline(on_host, [step["seconds"] for step in steps])
    ms, gpu_ms = (defaultdict[str | None, float](float) for _ in range(2))  # of the mean step
    for mark, start, stop in zip(marks, times_ns, times_ns[1:], strict=False):
        ms[mark] += (stop - start) / 1e6 / len(steps)
    # A kernel goes by the time of its launch, because backward's are launched from another thread than its mark.
    launches = {event.correlation_id(): event.start_ns() for event in on_host if not event.is_user_annotation()}
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            mark = marks[bisect_right(times_ns, launches.get(event.correlation_id(), 0)) - 1]
            gpu_ms[mark] += event.duration_ns() / 1e6 / len(steps)
    on_gpu, step_ms = bool(gpu_ms), 1e3 * sum(step["seconds"] for step in steps) / len(steps)
    yield f"{'Profile of a step':20}{'ms':>10}{'share':>8}" + f"{'GPU ms':>10}" * on_gpu
    for mark in (*_MARKS, _UNMARKED):
        if ms[mark]:
            yield f"{mark:20}{ms[mark]:10,.1f}{ms[mark] / step_ms:8.0%}" + f"{gpu_ms[mark]:10,.1f}" * on_gpu
    gflop = sum(step["flops"] * step["seconds"] for step in steps) / len(steps) / 1e9
    spent = gpu_ms if on_gpu else ms
    yield f"{'':20}{'GFLOP':>10}{'GFLOP/s':>12}"
    for name, share, part_ms in (
        ("forward and loss", 1 / 3, sum(spent[mark] for mark in _FORWARD)),
        ("backward", 2 / 3, sum(spent[mark] for mark in _BACKWARD)),
        ("whole step", 1, step_ms),
    ):
        if part_ms:
            yield f"{name:20}{figure(share * gflop):>10}{figure(1e3 * share * gflop / part_ms):>12}"


def _timeline(events: list[Any], step_seconds: list[float]) -> tuple[list[int], list[str | None]]:
    """The innermost mark from each nanosecond on. It is None between steps, where evaluations run."""
    ends = sorted(event.start_ns() for event in events if event.name() == _STEP_END)
    spans = [(end - int(seconds * 1e9), end, _UNMARKED) for end, seconds in zip(ends, step_seconds, strict=True)]
    spans += [(event.start_ns(), event.end_ns(), event.name()) for event in events if event.name() in _MARKS]
    edges = sorted(edge for start, stop, name in spans for edge in ((start, False, name), (stop, True, name)))
    times_ns = [0]
    marks: list[str | None] = [None]
    entered: list[str] = []
    for time_ns, leaves, name in edges:
        if leaves:
            entered.remove(name)
        else:
            entered.append(name)
        times_ns.append(time_ns)
        marks.append(entered[-1] if _UNMARKED in entered else None)
    return times_ns, marks
