"""Kills, full disks and damaged files lose nothing that was whole."""

import random
import resource
import shutil
import signal
import time
from contextlib import contextmanager

import pytest
from crews import FORKING
from runs import PLAIN, SEQ_LEN, assert_same, column, saved_steps, stop_at, train

import shoestring

SETTINGS = PLAIN | {
    "shuffle": True,
    "batch_tokens": 2 * SEQ_LEN,
    "steps": 12,
    "precision": "compact",
    "holdout": 0.2,
    "eval_every": 3,
    "save_every": 2,
    "keep": 2,
}


@pytest.fixture(scope="module")
def unbroken(dropping, chats, tmp_path_factory):
    return train(dropping, chats, tmp_path_factory.mktemp("unbroken") / "run", **SETTINGS)


def wait_for(child, path, lines=0):
    deadline = time.monotonic() + 120
    while child.is_alive() and not (path.exists() and (not lines or path.read_text().count("\n") >= lines)):
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def test_kills_at_twenty_moments_lose_nothing(dropping, chats, tmp_path, unbroken):
    rng, killed, killed_saving = random.Random(0), 0, 0
    for moment in range(20):
        run = tmp_path / str(moment)
        child = FORKING.Process(target=shoestring.train, args=(dropping, chats), kwargs={"out": run, **SETTINGS})
        child.start()
        step = 2 * rng.randint(1, 6)
        if moment < 2:
            wait_for(child, run / (".model.partial", "config.yaml")[moment])
        elif moment % 2:
            wait_for(child, run / "checkpoints" / f".step-{step:08d}.partial")
        else:
            wait_for(child, run / "metrics.jsonl", lines=step)
        time.sleep(rng.uniform(0, 0.008))
        child.kill()
        child.join()
        killed += child.exitcode == -signal.SIGKILL
        killed_saving += any(run.rglob(".*.partial"))
        shoestring.resume(run)
        assert_same(run, unbroken)
        assert column(run, "step") == column(unbroken, "step")
        assert not list(run.rglob(".*.partial"))
    assert killed >= 15 and killed_saving >= 3


@pytest.mark.parametrize("victim", ["model-*.safetensors", "optimizer/*.safetensors", "checkpoint.json"])
def test_a_truncated_checkpoint_is_named_and_passed_over(dropping, chats, tmp_path, unbroken, capsys, victim):
    run = stop_at(8, dropping, chats, tmp_path / "run", **SETTINGS)
    (file,) = (run / "checkpoints" / "step-00000008").glob(victim)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    shoestring.resume(run)
    said = capsys.readouterr().err
    assert "damaged checkpoint" in said and "step-00000008" in said and "Continuing from step 6" in said
    assert_same(run, unbroken)


@contextmanager
def files_limited_to(count_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (count_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("stopped_at", "keep", "target"), [(3, 1, "step-00000004"), (11, 0, "model")])
def test_a_failed_write_keeps_what_was_saved(dropping, chats, tmp_path, unbroken, capsys, stopped_at, keep, target):
    run = stop_at(stopped_at, dropping, chats, tmp_path / "run", **SETTINGS | {"keep": keep})
    with files_limited_to(50_000), pytest.raises(shoestring.ShoestringError, match=rf"{target}: .*needs .* MiB"):
        shoestring.resume(run)
    assert saved_steps(run) == [stopped_at]
    assert not list(run.rglob(".*.partial"))
    shoestring.resume(run)
    assert_same(run, unbroken)


def test_too_little_disk_is_refused_before_step_one(llama, chats, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(shoestring.UserError, match=r"needs .* of disk"):
        train(llama, chats, tmp_path / "run", keep=2)
    assert not (tmp_path / "run").exists()
