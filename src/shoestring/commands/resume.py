"""shoestring resume: continue a run from its last whole checkpoint."""

from collections.abc import Sequence
from typing import Any

from shoestring.commands.train import display
from shoestring.config import Config, Name
from shoestring.run import dispatch
from shoestring.run.result import Result
from shoestring.run_folder import RunFolder

__all__ = ["display", "resume"]


def resume(run: Name, data: Name | Sequence[Name] | None = None, **settings: Any) -> Result:
    """`settings` may extend the run or change where it runs and how it saves. Name `data` only if it has moved."""
    return dispatch.resume(RunFolder(run), Config.given(data=data, **settings))
