"""shoestring train: a model and the user's files in, a tuned model out."""

from collections.abc import Sequence
from typing import Any

from shoestring.config import Config, Name
from shoestring.run_dir import RunFolder
from shoestring.terminal import show, show_table
from shoestring.training import workers
from shoestring.training.trainer import Result, resume_command


def train(model: Name | None = None, data: Name | Sequence[Name] | None = None, **settings: Any) -> Result:
    """Fine-tune `model` on `data`, in the new run folder `out`."""
    return workers.train(Config.load(model=model, data=data, **settings))


def display(result: Result, _as_json: bool = False) -> None:
    if not result.is_main:
        return
    if result.before and result.after:
        pairs = list(zip(result.before.sources.values(), result.after.sources.values(), strict=True))
        rows = dict(zip(result.before.sources, pairs, strict=True))
        if len(rows) > 1:
            rows["all"] = (result.before, result.after)
        figures = [(name, *(f"{score.perplexity:.2f}" for score in scores)) for name, scores in rows.items()]
        show_table([("held-out perplexity", "before", "after"), *figures])
    if result.test:
        show(f"Test perplexity {result.test.perplexity:.2f}")
    folder = RunFolder(result.run)
    if not result.finished:
        show(f"The time limit stopped it at step {result.step}. Continue with: {resume_command(folder)}")
    show(f"Model in {result.model}. Try it: {folder.command('chat')}")
