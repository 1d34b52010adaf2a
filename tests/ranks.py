"""Runs a function on several ranks. They are forked from a server that has done the imports, to start quickly."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
from runs import PLAIN

import shoestring
from shoestring import ShoestringError
from shoestring.config import Config
from shoestring.distributed import launch
from shoestring.distributed.compressed_sync import CompressedSync
from shoestring.distributed.rendezvous import RankInfo, init_distributed, use_loopback_only
from shoestring.run_dir import RunFolder
from shoestring.terminal import notes
from shoestring.training.run import resume_run, start_run

FORKING = multiprocessing.get_context("forkserver")
FORKING.set_forkserver_preload(["shoestring.training.workers", "pytest", "transformers.models.gpt2.modeling_gpt2"])
ENOUGH_GPUS = torch.cuda.device_count() >= 4
DEVICE = "cuda" if ENOUGH_GPUS else "cpu"


def on_workers(count, function, *args, **settings):
    """Calls `function(comm, *args, **settings)` on each of `count` ranks, and returns their results."""
    cache = os.environ["SHOESTRING_CACHE"]
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(count, FORKING) as pool:
        places = [RankInfo(rank, count, rank, count) for rank in range(count)]
        calls = [pool.submit(_join_and_call, place, scratch, cache, function, args, settings) for place in places]
        try:
            return [call.result(timeout=120) for call in calls]
        finally:
            for process in pool._processes.values():
                process.kill()


def _join_and_call(place, scratch, cache, function, args, settings):
    os.environ["SHOESTRING_CACHE"] = cache
    torch.set_num_threads(1)
    use_loopback_only()
    comm = init_distributed(place, torch.distributed.FileStore(f"{scratch}/store"), DEVICE)
    notes.quiet = True
    result = function(comm, *args, **settings)
    comm.barrier()
    return result


def train_on(comm, model, data, out, **settings):
    return start_run(Config.load(model=model, data=data, out=out, **PLAIN | {"device": DEVICE} | settings), comm)


def resume_on(comm, run, **settings):
    """Returns what the first worker said."""
    notes.quiet = False
    with notes.capture() as said:
        resume_run(RunFolder(run), settings, comm)
    return said.get()


# Workers cannot import test modules, so what they run is here.


def resume_with_no_shared_disk(comm, run, elsewhere):
    return resume_on(comm, run if comm.is_main else elsewhere, steps=3)


def refusal_with(comm, usual, odd):
    with pytest.raises(shoestring.UserError) as refusal:
        train_on(comm, **usual | (odd if comm.world.rank else {}))
    return str(refusal.value)


def exchange_random_steps(comm, method):
    """Returns this replica's weight, the sum of its own changes, and the exchange's shared copy and residual."""
    generator = torch.Generator().manual_seed(comm.world.rank)
    exchange = CompressedSync(method, comm.build_groups(1).dp_async, {"w": 1001})
    own = torch.zeros(1001)
    exchange.begin({"w": own}.get)
    stepped = torch.zeros(1001)
    for step in range(7):
        change = torch.randn(1001, generator=generator)
        own = own + change
        stepped = stepped + change
        exchange.send(step, {"w": own})
        own = own + exchange.take_pending_delta("w", own)
    state = exchange.tensors()
    return [tensor.numpy() for tensor in (own, stepped, state["w.shared"], state["w.residual"])]


def wait_for_a_slow_rank(comm):
    """Rank 1 takes longer than the usual timeout over work of its own, and then misses a collective."""
    hasty = torch.distributed.new_group(timeout=timedelta(seconds=0.3))
    comm = replace(comm, world=replace(comm.world, handle=hasty))
    with comm.raise_on_all_ranks():
        time.sleep(0.6 * comm.world.rank)
    if comm.is_main:
        with pytest.raises(ShoestringError) as failure, launch._explaining_lost_peers():
            comm.world.all_reduce(torch.ones(1))
        return str(failure.value)
    return None
