"""Kills, full disks and damaged files lose nothing that was whole."""

import errno
import os
import random
import resource
import shutil
import signal
import stat
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest
from ranks import FORKING
from runs import PLAIN, SEQ_LEN, assert_same, column, saved_steps, signalled_at, stop_at, train

import shoestring
from shoestring.training import trainer
from shoestring.training.evaluate import Evaluation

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


def test_damage_that_keeps_a_files_size_is_found(dropping, chats, tmp_path, unbroken, capsys):
    run = stop_at(8, dropping, chats, tmp_path / "run", **SETTINGS)
    (file,) = run.glob("checkpoints/step-00000008/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1000] + bytes(1000))
    shoestring.resume(run)
    assert "is not as it was written" in capsys.readouterr().err
    assert_same(run, unbroken)


def test_resume_never_starts_over_on_top_of_trained_work(llama, chats, tmp_path):
    run = train(llama, chats, tmp_path / "run", time_limit=1e-6)
    (run / "checkpoints" / "step-00000001" / "config.json").unlink()
    with pytest.raises(shoestring.UserError, match=r"No checkpoint .* is whole"):
        shoestring.resume(run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(shoestring.UserError, match="kept no checkpoint"):
        shoestring.resume(run)
    assert column(run, "step") == [1]


def test_a_closed_terminal_still_saves(llama, chats, tmp_path, monkeypatch):
    closed = mock.Mock(encoding="utf-8", spec=["write", "flush", "isatty", "encoding"])
    closed.write.side_effect = closed.flush.side_effect = BrokenPipeError
    closed.isatty.return_value = False
    monkeypatch.setattr(sys, "stderr", closed)
    with signalled_at(2, signal.SIGTERM), pytest.raises(shoestring.ShoestringError, match="Saved step 2"):
        train(llama, chats, tmp_path / "run")
    assert closed.write.called and saved_steps(tmp_path / "run") == [2]


def test_the_last_step_is_saved_before_it_is_evaluated(llama, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "evaluate", mock.Mock(side_effect=[Evaluation(1.0, 0, 1), KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt):
        train(llama, chats, tmp_path / "run", holdout=0.2, keep=1, steps=3)
    assert saved_steps(tmp_path / "run") == [3]


def test_rotation_leaves_a_users_own_copy(llama, chats, tmp_path):
    run = stop_at(1, llama, chats, tmp_path / "run", keep=1)
    copy = shutil.copytree(run / "checkpoints" / "step-00000001", run / "checkpoints" / "step-00000001-mine")
    shoestring.resume(run)
    assert sorted(path.name for path in copy.parent.iterdir()) == [copy.name, "step-00000003"]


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


def test_a_disk_that_cannot_sync_a_folder_still_saves(llama, chats, tmp_path, monkeypatch):
    real_fsync = os.fsync

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    assert saved_steps(train(llama, chats, tmp_path / "run", keep=1)) == [3]


def test_no_file_is_open_in_a_folder_that_is_renamed(llama, chats, tmp_path, monkeypatch):
    """Windows would refuse."""
    run, real_rename, renamed = stop_at(1, llama, chats, tmp_path / "run", keep=1), Path.rename, []

    def rename(folder, target):
        held = [*psutil.Process().open_files(), *psutil.Process().memory_maps()]
        assert not [file.path for file in held if Path(file.path).is_relative_to(folder)]
        renamed.append(folder.name)
        return real_rename(folder, target)

    monkeypatch.setattr(Path, "rename", rename)
    shoestring.resume(run)
    shoestring.export(run, tmp_path / "exported")
    assert {"step-00000001", ".model.partial", ".exported.partial"} <= set(renamed)


def test_too_little_disk_is_refused_before_step_one_as_plan_foretells(llama, chats, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    foretold = shoestring.plan(llama, chats, out=tmp_path / "run", **PLAIN | {"keep": 2}).refusal()
    with pytest.raises(shoestring.UserError, match=r"needs .* of disk") as refusal:
        train(llama, chats, tmp_path / "run", keep=2)
    assert str(refusal.value) in foretold
    assert not (tmp_path / "run").exists()
