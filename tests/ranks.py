"""Running a function on several workers. They are forked from a server that has done the imports, to start quickly."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from runs import PLAIN

import shoestring
from shoestring.config import Config
from shoestring.distributed.compressed_sync import CompressedSync
from shoestring.distributed.groups import RankInfo
from shoestring.run_dir import RunFolder
from shoestring.terminal import notes
from shoestring.training import run as launch

FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(["shoestring.training.workers", "pytest", "transformers.models.gpt2.modeling_gpt2"])
ENOUGH_GPUS = torch.cuda.device_count() >= 4
DEVICE = "cuda" if ENOUGH_GPUS else "cpu"


def on_workers(count, function, *args, **settings):
    """Calls `function(comm, *args, **settings)` on each, and returns their results."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, FORKING) as pool:
        seats = [RankInfo(rank, count, rank, count, f"{scratch}/meeting") for rank in range(count)]
        calls = [pool.submit(_seated, seat, os.environ["SHOESTRING_CACHE"], function, args, settings) for seat in seats]
        try:
            return [call.result(timeout=120) for call in calls]
        finally:
            for process in pool._processes.values():
                process.kill()


def _seated(seat, cache, function, args, settings):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SHOESTRING_CACHE=cache)
    torch.set_num_threads(1)
    comm = seat.join(ENOUGH_GPUS)
    notes.quiet = True
    result = function(comm, *args, **settings)
    comm.world.all_gather_object(None)
    return result


def train_on(comm, model, data, out, **settings):
    return launch.start_run(Config.load(model=model, data=data, out=out, **PLAIN | {"device": DEVICE} | settings), comm)


def resume_on(comm, run, **settings):
    """Returns what the first worker said."""
    notes.quiet = False
    with notes.capture() as said:
        launch.resume_run(RunFolder(run), settings, comm)
    return said.get()


# Workers cannot import test modules, so what they run is here.


def resume_with_no_shared_disk(comm, run, elsewhere):
    return resume_on(comm, run if comm.is_main else elsewhere, steps=3)


def refusal_with(comm, usual, odd):
    with pytest.raises(shoestring.UserError) as refusal:
        train_on(comm, **usual | (odd if comm.world.rank else {}))
    return str(refusal.value)


def exchange_random_steps(comm, method):
    comm, generator = comm.build_groups(1), torch.Generator().manual_seed(comm.world.rank)
    exchange, own = CompressedSync(method, comm.dp_async, {"w": 1001}), torch.zeros(1001)
    exchange.begin({"w": own}.get)
    stepped = torch.zeros(1001)
    for step in range(7):
        change = torch.randn(1001, generator=generator)
        own, stepped = own + change, stepped + change
        exchange.send(step, {"w": own})
        own = own + exchange.take_pending_delta("w", own)
    return [tensor.numpy() for tensor in (own, stepped, *map(exchange.tensors().get, ("w.shared", "w.residual")))]
