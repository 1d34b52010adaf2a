"""shoestring resume: continue a run from its last whole checkpoint."""

from collections.abc import Sequence
from typing import Any

from shoestring.commands.train import display
from shoestring.config import Config, Name
from shoestring.run_dir import RunFolder
from shoestring.training import workers
from shoestring.training.trainer import Result

__all__ = ["display", "resume"]


def resume(run: Name, data: Name | Sequence[Name] | None = None, **settings: Any) -> Result:
    """`settings` may extend the run or change where it runs and how it saves. Name `data` only if it has moved."""
    return workers.resume(RunFolder(run), Config.given(data=data, **settings))
