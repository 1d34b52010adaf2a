"""What `train` and `resume` return."""

from dataclasses import dataclass
from pathlib import Path

from shoestring.evaluate import Evaluation


@dataclass(frozen=True)
class Result:
    run: Path
    model: Path
    step: int
    finished: bool  # false when the time limit stopped it
    before: Evaluation | None = None
    after: Evaluation | None = None
    test: Evaluation | None = None
    is_main: bool = True  # false for the other processes under torchrun, whose machines may not have the folder
    model_step: int = (
        0  # whose weights are in `model`, and scored in `after`: an earlier step if that was clearly better
    )
