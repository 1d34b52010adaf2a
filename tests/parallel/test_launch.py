"""Real worker processes, started by the command and by torchrun."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from ranks import DEVICE, on_workers, train_on
from runs import PLAIN, SEQ_LEN, assert_same, column, saved_steps

import shoestring

SETTINGS = PLAIN | {
    "batch_tokens": 5 * SEQ_LEN,
    "steps": 40,
    "save_every": 5,
    "keep": 1,
    "precision": "compact",
    "device": DEVICE,
    "compile": "off",
}


@pytest.fixture(scope="module")
def unbroken(tied, eleven, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    on_workers(2, train_on, tied, eleven, run, **SETTINGS)
    return run


@pytest.fixture
def launch(tied, eleven, tmp_path):
    """Starts `train`, and returns once it has done seven steps."""
    (tmp_path / "settings.json").write_text(json.dumps(SETTINGS))
    started = []

    def launch(*flags, through=()):
        words = ["train", tied, eleven, "--out", tmp_path / "run", "--config", tmp_path / "settings.json", *flags]
        command = [sys.executable, *through, "-m", "shoestring", *map(str, words)]
        started.append(process := psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        deadline, metrics = time.monotonic() + 120, tmp_path / "run" / "metrics.jsonl"
        while not metrics.exists() or metrics.read_text().count("\n") < 7:
            assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
            time.sleep(0.005)
        workers = process.children()
        assert len(workers) == 2
        return process, workers

    yield launch
    for process in started:
        if process.poll() is None:
            process.terminate()
            process.communicate(timeout=60)


@pytest.mark.parametrize("torchrun", [False, True])
def test_a_killed_worker_ends_with_the_weights_of_the_unbroken_run(launch, tmp_path, unbroken, torchrun):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    through = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--max-restarts", "3", *address]
    process, workers = launch(through=through) if torchrun else launch("--workers", 2)
    workers[1].kill()
    printed, said = process.communicate(timeout=120)
    assert process.returncode == 0, said
    assert said.count("Restarting from the last checkpoint (1 of 3)") == 1 and printed.count("Model in") == 1
    assert_same(tmp_path / "run", unbroken)
    assert column(tmp_path / "run", "step") == list(range(1, 41))


def test_a_dead_worker_ends_the_others(launch, tmp_path):
    process, workers = launch("--workers", 2, "--max-restarts", 0, "--steps", 100000)
    sockets = [entry for each in (process, *workers) for entry in each.net_connections()]
    assert {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    workers[0].kill()
    _, said = process.communicate(timeout=60)
    assert process.returncode == 1 and "was killed by SIGKILL" in said and "Traceback" not in said
    assert not workers[1].is_running()


def test_ctrl_c_saves_and_python_resumes_on_the_saved_workers(launch, tmp_path, unbroken):
    process, _ = launch("--workers", 2, "--steps", 100000)
    process.send_signal(signal.SIGINT)
    _, said = process.communicate(timeout=60)
    (step,) = saved_steps(tmp_path / "run")
    assert process.returncode == 130 and f"Saved step {step}." in said
    handler = signal.getsignal(signal.SIGTERM)
    result = shoestring.resume(tmp_path / "run", steps=max(40, step + 1))
    assert signal.getsignal(signal.SIGTERM) is handler
    assert (result.finished, result.model) == (True, tmp_path / "run" / "model")
    assert column(tmp_path / "run", "loss")[:40] == pytest.approx(column(unbroken, "loss"), rel=1e-6)
    assert column(tmp_path / "run", "sent_bytes")[-1]


def test_the_workers_of_a_killed_launcher_save_and_end(launch, tmp_path):
    process, _ = launch("--workers", 2, "--steps", 100000, "--save-every", 100000)
    process.kill()
    _, said = process.communicate(timeout=60)  # The pipes close only when the last worker has ended.
    (step,) = saved_steps(tmp_path / "run")
    assert said.count(f"Saved step {step}.") == 1 and "Traceback" not in said


def test_a_mistake_is_not_retried_and_reaches_the_calling_thread(tied, tmp_path, capfd):
    with ThreadPoolExecutor(1) as thread:
        settings = {"out": tmp_path / "run", "workers": 2, "device": DEVICE}
        call = thread.submit(shoestring.train, tied, tmp_path / "missing.txt", **settings)
    with pytest.raises(shoestring.UserError, match=r"missing\.txt"):
        call.result()
    assert not capfd.readouterr().err
