"""Two machines, played by two processes with a directory each, which meet over the loopback as under torchrun."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict, replace
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
from runs import column, saved_steps

from shoestring import ShoestringError
from shoestring.config import Config
from shoestring.distributed import launch
from shoestring.distributed.groups import ProcessGroups, RankInfo
from shoestring.distributed.launch import News
from shoestring.planner.hardware import detect
from shoestring.training import setup

TRAIN = "train model chats.jsonl --out run --steps 100000 --device cpu --compile off --holdout 0"


@pytest.fixture
def start_both(tied, eleven, tmp_path):
    """Returns the two processes, and the port of their store."""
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
        return *started[-2:], port

    yield start_both
    for machine in started:
        if machine.poll() is None:
            machine.kill()


def test_a_machine_that_goes_down_ends_the_other(start_both):
    first, second, _ = start_both(TRAIN)
    assert any(line.startswith("step 1/") for line in first.stderr)
    first.kill()
    _, said = second.communicate(timeout=60)
    assert second.returncode == 1 and "another machine has stopped" in said and said.count("\n") < 300


def test_a_save_outlasts_its_launcher_and_a_resume_looks_for_each_machines_own_files(start_both, tmp_path):
    first, second, port = start_both(TRAIN)
    assert any(line.startswith("step 1/") for line in first.stderr)
    (worker,) = first.children()
    worker.suspend()  # stands for a long step
    try:
        first.send_signal(signal.SIGINT)
        dist.TCPStore("127.0.0.1", port).wait(["shoestring/0/1/1/stop"])
        time.sleep(2)  # for the second machine to hear of it
        first.kill()  # as torchrun does
        time.sleep(3)  # for the second machine to give up, if it would
    finally:
        worker.resume()
    said = first.stderr.read()
    (step,) = saved_steps(tmp_path / "0" / "run")
    assert f"Saved step {step}. Continue with: torchrun" in said and second.wait(60) == 130

    (tmp_path / "1" / "chats.jsonl").rename(tmp_path / "1" / "moved.jsonl")
    first, second, _ = start_both(f"resume run --steps {step + 1}")
    assert str(tmp_path / "1" / "chats.jsonl") in first.communicate(timeout=120)[1] and second.wait(60) == 2
    assert json.loads((tmp_path / "1/run/paths/machine-1.json").read_text())["model"] == str(tmp_path / "1" / "model")
    assert column(tmp_path / "0" / "run", "step")[-1] == step


def test_a_silent_machine_is_noted_and_then_given_up(capsys):
    news = News(heard_at=time.monotonic() - 3600)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as waiting:
        assert launch._watch([waiting], [], news) == [None]
        waiting.kill()
    assert "does not answer" in capsys.readouterr().err
    with pytest.raises(ShoestringError, match="has not answered"):
        launch._raise_unless_a_restart_may_help([{}], news)


def test_a_worker_that_only_lost_its_peer_is_not_blamed():
    crash = {"time": 0, "crash": "Traceback:\nRuntimeError: [pair.cc:553] Connection closed by peer [10.0.0.2]:1746.\n"}
    assert launch._cause([RankInfo(0, 2, 0, 1, "")], [1], [crash]) == ("Another worker died", "")


def test_the_interface_follows_the_route():
    address = launch.address_toward("127.0.0.1")
    assert address in [entry.address for entry in psutil.net_if_addrs()[launch.interface_with(address)]]


def test_unlike_machines_plan_for_what_both_have(monkeypatch):
    config = Config.load(device="cpu")
    own = replace(detect(config.placement), has_bf16=True, host_budget_bytes=8000)
    other = asdict(own) | {"has_bf16": False, "host_budget_bytes": 9000}
    monkeypatch.setattr(setup, "detect", lambda *_: own)
    world = mock.MagicMock(**{"__len__.return_value": 4})
    # The first worker has a machine to itself, and three share the other.
    world.share.side_effect = [[1, 3, 3, 3], [None] * 4, [asdict(own), other, other, other]]
    hardware, _ = setup.gather_hardware(config, ProcessGroups(world))
    assert (hardware.has_bf16, hardware.host_budget_bytes) == (False, 3000)
