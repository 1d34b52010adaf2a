"""The trial exchange between GPUs, and turning off peer-to-peer copies when it fails."""

import os
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from ranks import DEVICE, on_workers

from shoestring import ShoestringError
from shoestring.distributed import rendezvous
from shoestring.distributed.groups import Group, ProcessGroups


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("NCCL_P2P_DISABLE", None)
        yield


@pytest.fixture
def trial_runs(monkeypatch):
    """Returns a function that puts a line of Python in the place of the trial."""

    def trial_runs(code):
        monkeypatch.setattr(rendezvous, "python_command", lambda *_: [sys.executable, "-S", "-c", code])

    return trial_runs


def first_of_two(other_passes=True):
    world = Group(ranks=(0, 1))
    world.all_gather_object = lambda value: [value, other_passes]
    return ProcessGroups(world, local_rank=0, local_size=2)


def test_the_real_trial_passes_between_sound_devices():
    assert on_workers(2, rendezvous._trial_passes_everywhere, DEVICE) == [True, True]


def test_the_trial_checks_the_sum(monkeypatch, tmp_path):
    monkeypatch.setattr(dist, "init_process_group", mock.Mock())
    monkeypatch.setattr(dist, "destroy_process_group", mock.Mock())
    monkeypatch.setattr(dist, "all_reduce", lambda values: values.add_(2))
    assert rendezvous._trial_sum_is_right(str(tmp_path / "store"), 0, 2, "cpu")
    monkeypatch.setattr(dist, "all_reduce", lambda values: values)
    assert not rendezvous._trial_sum_is_right(str(tmp_path / "store"), 0, 2, "cpu")


def test_the_trial_fails_on_a_hang_and_on_another_ranks_failure(trial_runs, monkeypatch):
    trial_runs("pass")
    assert rendezvous._trial_passes_everywhere(first_of_two(), "cuda")
    assert not rendezvous._trial_passes_everywhere(first_of_two(other_passes=False), "cuda")
    trial_runs("import time; time.sleep(60)")
    monkeypatch.setattr(rendezvous, "_TRIAL_START_SECONDS", 0)
    monkeypatch.setattr(rendezvous, "_TRIAL_SECONDS_PER_RANK", 0.05)
    assert not rendezvous._trial_passes_everywhere(first_of_two(), "cuda")


def test_peer_to_peer_copies_are_turned_off_only_if_they_fail(trial_runs, capsys):
    trial_runs("pass")
    rendezvous.avoid_broken_peer_to_peer(first_of_two(), "cuda")
    assert "NCCL_P2P_DISABLE" not in os.environ
    trial_runs("import os; os._exit('NCCL_P2P_DISABLE' not in os.environ)")
    rendezvous.avoid_broken_peer_to_peer(first_of_two(), "cuda")
    assert os.environ["NCCL_P2P_DISABLE"] == "1"
    assert "through RAM" in capsys.readouterr().err


def test_gpus_that_cannot_exchange_at_all_say_so_instead_of_training(trial_runs):
    trial_runs("raise SystemExit(1)")
    with pytest.raises(ShoestringError, match="even with NCCL_P2P_DISABLE=1"):
        rendezvous.avoid_broken_peer_to_peer(first_of_two(), "cuda")
