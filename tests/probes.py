"""Ways to watch and disturb the engine. They are here so that other ranks can import them."""

from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from ranks import train_on
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoestring.engine import engine, params
from shoestring.engine.offload import CopyStreams

PROCESS_IO = Path("/proc/self/io")


class LateCopyStreams(CopyStreams):
    """Copies as late as a GPU may: only when something waits. Until then a target on the device holds NaNs."""

    def __init__(self, device):
        super().__init__(device)
        self.queues = {"h2d": deque(), "d2h": deque()}

    def copy(self, target, source, direction):
        if direction == "h2d":
            target.fill_(255)
        return LateCopy(self.queues[direction], target, source)

    def synchronize(self):
        for queue in self.queues.values():
            if queue:
                queue[-1].wait()


class LateCopy:
    def __init__(self, queue, target, source):
        self.queue = queue
        self.target = target
        self.source = source
        queue.append(self)

    def wait(self):
        """Runs this copy and, as a stream would, those before it."""
        while self in self.queue:
            copy = self.queue.popleft()
            assert copy.target.untyped_storage().size(), "freed while being copied"
            assert copy.source.untyped_storage().size(), "freed while being copied"
            copy.target.copy_(copy.source)


def late_copies():
    return mock.patch.object(engine, "CopyStreams", LateCopyStreams)


def changed_specs(word, **changes):
    """Changes the spec of each parameter that has the word in its name."""
    planned_specs = params.param_specs

    def specs(*args):
        planned = planned_specs(*args)
        return {name: replace(spec, **changes) if word in name else spec for name, spec in planned.items()}

    return mock.patch.object(params, "param_specs", specs)


class Trace(TorchDispatchMode):
    """Records, in order, the collectives that reach torch's dispatcher and the profiler's named spans."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function.namespace == "c10d":
            tensor = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            self.events.append({"collective": function.__name__, "dtype": tensor.dtype, "values": tensor.numel()})
        elif function.namespace == "profiler" and isinstance(args[0], str):
            self.events.append({"span": args[0]})
        return function(*args, **kwargs or {})


def written_bytes():
    """Returns what the kernel says that this process has written, which includes its sockets."""
    if not PROCESS_IO.exists():
        return 0
    counters = dict(line.split(": ") for line in PROCESS_IO.read_text().splitlines())
    return int(counters["wchar"])


def trace_one_step(comm, model, data, out, **settings):
    """Returns the step's events, the bytes that it claims to have sent, and those that it wrote."""
    real_step = engine.Engine.step
    found = {}

    def step(self, *args):
        claimed_before = self.comm.sent_bytes
        written_before = written_bytes()
        with Trace() as trace:
            metrics = real_step(self, *args)
        self.comm.world.all_gather_object(None)  # Everything has arrived once all the ranks are here.
        found["events"] = trace.events
        found["sent_bytes"] = self.comm.sent_bytes - claimed_before
        found["written_bytes"] = written_bytes() - written_before
        return metrics

    with mock.patch.object(engine.Engine, "step", step):
        train_on(comm, model, data, out, steps=1, **settings)
    return found


def train_with_late_copies(comm, *args, **settings):
    with nullcontext() if torch.cuda.is_available() else late_copies():
        train_on(comm, *args, **settings)


def train_with_resident_replicated_mlps(comm, *args, **settings):
    with changed_specs(".mlp.", sharded=False, location="device", state_location="device"):
        train_on(comm, *args, **settings)


def train_with_plan(comm, changes, *args, **settings):
    """Gives the engine a plan with these fields changed."""
    real_init = engine.Engine.__init__

    def init(self, layered, plan, *rest, **options):
        real_init(self, layered, replace(plan, **changes), *rest, **options)

    with mock.patch.object(engine.Engine, "__init__", init):
        train_on(comm, *args, **settings)
