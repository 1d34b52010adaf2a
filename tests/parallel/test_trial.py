"""The trial exchange between GPUs, and starting again without peer-to-peer copies when it fails."""

import io
import json
import os
import sys
import threading
from unittest import mock

import pytest
import torch

from shoestring import ShoestringError
from shoestring.config.settings import ParallelConfig
from shoestring.distributed import groups, launch
from shoestring.distributed.groups import Group, ProcessGroups
from shoestring.training import workers

# A worker on a board where nothing arrives unless the variable is set, or on one where nothing ever does.
STAND_IN_WORKER = """
import json, os, pathlib, sys
job = json.loads(sys.stdin.readline())
works = os.environ.get("NCCL_P2P_DISABLE") == "1" and job["curable"]
outcome = {"result": {"again": job["again"]}} if works else {"cannot_exchange": True}
pathlib.Path(job["outcome"]).write_text(json.dumps(outcome))
"""


def first_of_two(sum_over_gpus, other_succeeds=True):
    group = Group(ranks=(0, 1))
    group.sum = sum_over_gpus
    group.share = lambda value: [value, other_succeeds]
    return group


def test_the_trial_fails_on_a_hang_on_wrong_values_and_on_another_workers_failure(monkeypatch):
    cpu, released = torch.device("cpu"), threading.Event()
    assert groups.can_exchange(first_of_two(lambda own: own + 2), cpu)
    assert not groups.can_exchange(first_of_two(lambda own: own), cpu)
    assert not groups.can_exchange(first_of_two(lambda own: own + 2, other_succeeds=False), cpu)
    monkeypatch.setattr(groups, "_TRIAL_SECONDS_A_WORKER", 0.05)
    assert not groups.can_exchange(first_of_two(lambda own: own + 2 * released.wait()), cpu)
    released.set()


def test_a_worker_whose_gpus_cannot_exchange_says_so_instead_of_training(tmp_path, monkeypatch):
    job = {"seat": vars(groups.RankInfo(0, 2, 0, 2, "")), "on_gpu": True, "outcome": str(tmp_path / "outcome.json")}
    monkeypatch.setattr(io, "FileIO", lambda *_, **__: io.BytesIO(json.dumps(job).encode()))
    monkeypatch.setattr(sys, "stdin", mock.Mock())
    monkeypatch.setattr(workers, "_heed_the_supervisor", lambda *_: None)
    monkeypatch.setattr(os, "_exit", lambda _status: None)
    monkeypatch.setattr(groups.RankInfo, "join", lambda *_: ProcessGroups(first_of_two(lambda own: own)))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _device: None)
    monkeypatch.setattr(torch, "full", lambda shape, value, device: torch.zeros(shape) + value)
    workers.main()
    assert json.loads((tmp_path / "outcome.json").read_text()) == {"cannot_exchange": True}


def test_the_workers_start_again_without_peer_to_peer_copies(tmp_path, monkeypatch, capsys):
    (tmp_path / "stand_in_worker.py").write_text(STAND_IN_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)

    def supervise(curable):
        return launch.supervise("stand_in_worker", {"curable": curable}, 2, ParallelConfig(max_restarts=0), [])

    assert supervise(curable=True) == {"again": False}
    assert "through RAM" in capsys.readouterr().err
    with pytest.raises(ShoestringError, match="even with NCCL_P2P_DISABLE=1"):
        supervise(curable=False)
