"""Two machines, played by two processes with a directory each, which meet over the loopback as under torchrun."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import asdict, replace
from unittest import mock

import psutil
import pytest
from ranks import on_workers, wait_for_a_slow_rank
from runs import column, saved_steps

from shoestring.config import Config
from shoestring.distributed import rendezvous
from shoestring.distributed.groups import Group, ProcessGroups
from shoestring.planner.hardware import detect
from shoestring.training import setup

TRAIN = "train model chats.jsonl --out run --steps 100000 --device cpu --compile off --holdout 0"


@pytest.fixture
def start_both(tied, eleven, tmp_path):
    """Returns a function that starts a command on both machines, and returns the two processes."""
    started = []
    for rank in "01":
        shutil.copytree(tied, tmp_path / rank / "model")
        shutil.copy(eleven, tmp_path / rank / "chats.jsonl")

    def start_both(words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        place = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        command = [sys.executable, "-m", "shoestring", *words.split()]
        for rank in "01":
            options = {"env": place | {"RANK": rank}, "cwd": tmp_path / rank, "stderr": subprocess.PIPE, "text": True}
            started.append(psutil.Popen(command, **options))
        return started[-2:]

    yield start_both
    for machine in started:
        if machine.poll() is None:
            machine.kill()


def test_a_machine_that_goes_down_ends_the_other(start_both):
    first, second = start_both(TRAIN)
    assert any(line.startswith("step 1/") for line in first.stderr)
    first.kill()
    _, said = second.communicate(timeout=60)
    assert second.returncode == 1 and "another machine has stopped" in said and said.count("\n") < 300


def test_ctrl_c_stops_both_and_a_resume_looks_for_each_machines_own_files(start_both, tmp_path):
    first, second = start_both(TRAIN)
    assert any(line.startswith("step 1/") for line in first.stderr)
    first.send_signal(signal.SIGINT)
    said = first.stderr.read()
    (step,) = saved_steps(tmp_path / "0" / "run")
    assert f"Saved step {step}. Continue with: torchrun" in said and second.wait(60) == 130

    (tmp_path / "1" / "chats.jsonl").rename(tmp_path / "1" / "moved.jsonl")
    first, second = start_both(f"resume run --steps {step + 1}")
    assert str(tmp_path / "1" / "chats.jsonl") in first.communicate(timeout=120)[1] and second.wait(60) == 2
    assert json.loads((tmp_path / "1/run/paths/machine-1.json").read_text())["model"] == str(tmp_path / "1" / "model")
    assert column(tmp_path / "0" / "run", "step")[-1] == step


def test_a_rank_that_works_alone_is_waited_for_and_a_silent_one_is_given_up():
    message, _ = on_workers(2, wait_for_a_slow_rank)
    assert "has not answered" in message


def test_the_interface_follows_the_route():
    address = rendezvous.address_toward("127.0.0.1")
    assert address in [entry.address for entry in psutil.net_if_addrs()[rendezvous.interface_with(address)]]


def test_unlike_machines_plan_for_what_both_have(monkeypatch):
    config = Config.load(device="cpu")
    own = replace(detect(config.placement), has_bf16=True, host_budget_bytes=8000)
    other = asdict(own) | {"has_bf16": False, "host_budget_bytes": 9000}
    monkeypatch.setattr(setup, "detect", lambda *_: own)
    # The first worker has a machine to itself, and three share the other.
    world = Group(ranks=(0, 1, 2, 3))
    world.all_gather_object = mock.Mock(side_effect=[[1, 3, 3, 3], [asdict(own), other, other, other]])
    hardware, _ = setup.gather_hardware(config, ProcessGroups(world))
    assert (hardware.has_bf16, hardware.host_budget_bytes) == (False, 3000)
