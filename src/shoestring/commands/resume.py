"""shoestring resume: continue a run from its last whole checkpoint."""

import os
from collections.abc import Sequence
from typing import Any

from shoestring.commands.train import display
from shoestring.config import Name
from shoestring.run.launch import take_up
from shoestring.run.session import Result
from shoestring.run_folder import RunFolder
from shoestring.terminal import note

__all__ = ["display", "resume"]


def resume(run: Name, data: Name | Sequence[Name] | None = None, **settings: Any) -> Result:
    """`settings` may extend the run or change where it runs and how it saves. Name `data` only if it has moved."""
    folder = RunFolder(os.fspath(run))
    if result := take_up(folder, {"data": data, **settings}):
        return result
    step = folder.recorded()["result_step"]
    note(f"{folder.path} is already finished, at step {step}. To train it further, add a higher --steps or --epochs.")
    return Result(folder.path, folder.model_folder, step, finished=True)
