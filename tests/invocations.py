"""What worker processes run in order to stop and resume runs. Workers cannot import test modules, so it is here."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
from ranks import resume_on, train_on
from runs import signalled_at

import shoestring


def run_in_turn(comm, invocations):
    """Starts or resumes each run in turn. Where there is a step to stop at, the last worker alone gets the signal."""
    for run, settings, stop_step in invocations:
        if stop_step:
            signals = [signal.SIGTERM] if comm.world.rank == len(comm.world) - 1 else []
            stopped = pytest.raises(shoestring.ShoestringError, match=f"Saved step {stop_step}\\.")
            with signalled_at(stop_step, *signals), stopped:
                train_on(comm, out=run, **settings)
        elif "model" in settings:
            train_on(comm, out=run, **settings)
        else:
            resume_on(comm, run, **settings)
        comm.barrier()


def call_until_rename(name, function, args, settings):
    """Ends the process at once where it would rename the file or folder called `name`."""
    real_rename = Path.rename

    def rename(path, target):
        if path.name == name:
            os._exit(9)
        return real_rename(path, target)

    with mock.patch.object(Path, "rename", rename):
        function(*args, **settings)
