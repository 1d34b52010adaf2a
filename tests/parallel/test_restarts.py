"""What follows a failure: who is blamed, whether there is another attempt, and what that attempt is told."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from shoestring import ShoestringError, UserError
from shoestring.config import Config
from shoestring.distributed import launch, rendezvous
from shoestring.distributed.groups import ProcessGroups
from shoestring.distributed.rendezvous import RankInfo
from shoestring.training import workers

LOST_PEER = "Traceback:\nRuntimeError: [pair.cc:553] Connection closed by peer [10.0.0.2]:1746.\n"
OUT_OF_MEMORY = "Traceback:\nOutOfMemoryError: CUDA out of memory.\n"


def failure(rank, second, exit_code=1, traceback=None):
    failed = ProcessFailure(rank, pid=0, exitcode=exit_code, error_file="")
    failed.timestamp = second
    if traceback:
        failed.message = {"extraInfo": {"py_callstack": traceback}}
    return failed


def test_a_worker_that_only_lost_its_peer_or_was_ended_after_it_is_not_blamed():
    lost = failure(0, second=0, traceback=LOST_PEER)
    assert launch._root_cause([lost]) == ("Another worker died", "")
    assert launch._root_cause([lost, failure(1, 1, -signal.SIGKILL)]) == ("Worker 1 was killed by SIGKILL", "")
    crashed = failure(2, second=1, traceback=OUT_OF_MEMORY)
    ended = [failure(1, 1, -signal.SIGTERM), failure(3, 31, -signal.SIGKILL)]
    cause = "Worker 2 failed: OutOfMemoryError: CUDA out of memory"
    assert launch._root_cause([lost, *ended, crashed]) == (cause, OUT_OF_MEMORY)


def test_the_next_attempt_gets_the_remedy_until_the_restarts_run_out(monkeypatch):
    jobs = []

    def run_out_of_memory(_module, folder, _count):
        jobs.append(json.loads((folder / "job.json").read_text()))
        (folder / "outcome.json").write_text('{"remedy": "smaller"}')
        return [failure(0, 0, traceback=OUT_OF_MEMORY)]

    monkeypatch.setattr(launch, "_elastic_launch", run_out_of_memory)
    with pytest.raises(ShoestringError, match="Worker 0 failed: OutOfMemoryError"):
        launch.launch_workers("unused", launch.Job({}, "cpu"), 2, max_restarts=2, signals=[])
    assert [(job["is_restart"], job["remedy"]) for job in jobs] == [(False, None), (True, "smaller"), (True, "smaller")]


def test_a_stop_is_passed_on_without_a_deadline_and_is_not_restarted(monkeypatch):
    def save_slowly(_module, folder, _count):
        time.sleep(0.3)
        assert sorted(path.name for path in folder.iterdir()) == ["job.json", "save-and-stop"]
        return [failure(0, 0, -signal.SIGTERM)]

    monkeypatch.setattr(launch, "_elastic_launch", save_slowly)
    with pytest.raises(ShoestringError, match="Stopped with nothing new saved") as stopped:
        launch.launch_workers("unused", launch.Job({}, "cpu"), 2, max_restarts=3, signals=[signal.SIGINT])
    assert stopped.value.exit_status == 130


@pytest.fixture
def torchrun_attempt(monkeypatch, tmp_path):
    """Returns a function that sets up this process as torchrun would after so many restarts, with no other rank."""
    monkeypatch.setattr(rendezvous, "meet_under_torchrun", lambda *_: dist.HashStore())
    monkeypatch.setattr(rendezvous, "init_distributed", lambda *_: ProcessGroups())
    monkeypatch.setattr(dist, "destroy_process_group", mock.Mock())

    def torchrun_attempt(restarts):
        os.environ.update(RANK="0", WORLD_SIZE="2", TORCHELASTIC_MAX_RESTARTS="3")
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(tmp_path / f"attempt_{restarts}" / "0" / "error.json")
        return workers.joined_ranks(Config.load(device="cpu"))

    with mock.patch.dict(os.environ):
        yield torchrun_attempt


def test_a_restart_by_torchrun_repeats_a_mistake_without_trying_again(torchrun_attempt):
    with pytest.raises(UserError), torchrun_attempt(0):
        raise UserError("The folder is in use.")
    for restarts in (1, 2):
        with pytest.raises(UserError, match="The folder is in use"), torchrun_attempt(restarts):
            pytest.fail("It was tried again.")


def test_a_restart_by_torchrun_gets_the_remedy_and_keeps_the_clock(torchrun_attempt):
    first_began_at = time.time()
    with pytest.raises(torch.OutOfMemoryError), torchrun_attempt(0):
        raise torch.OutOfMemoryError
    with torchrun_attempt(1) as comm:
        attempt = workers._current_attempt(comm)
    assert attempt.remedy == "smaller" and attempt.began_at < first_began_at


def test_restarted_ranks_never_meet_in_the_dead_workers_part_of_the_store():
    store = dist.HashStore()
    for address in ("dead", "alive"):
        with ThreadPoolExecutor(2) as pool:
            early = pool.submit(rendezvous._join_round, store, RankInfo(1, 2, 0, 1), address)
            time.sleep(0.1)
            late = pool.submit(rendezvous._join_round, store, RankInfo(0, 2, 0, 1), address)
        assert early.result().get("address/0") == late.result().get("address/1") == address.encode()
