"""The public functions. Each turns its arguments into a Config and hands it to the file that does the work.

Those files are imported inside the functions, so that `import shoestring` and `--help` do not wait for torch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoestring import display
from shoestring.config import Config, Name
from shoestring.errors import UserError
from shoestring.run_dir import RunFolder
from shoestring.terminal import note

if TYPE_CHECKING:
    from shoestring.contrib.importers import Imported
    from shoestring.data import Corpus
    from shoestring.exporting import Export
    from shoestring.generation import Reply
    from shoestring.planner.report import PlanEstimate
    from shoestring.training.evaluate import Evaluation
    from shoestring.training.trainer import Result

Data = Name | Sequence[Name]


def train(model: Name | None = None, data: Data | None = None, **settings: Any) -> Result:
    """Fine-tunes `model` on `data` in the run folder `out`, and returns the scores and where the tuned model is."""
    from shoestring.training import workers

    return workers.train(Config.load(model=model, data=data, **settings))


def resume(run: Name, data: Data | None = None, **settings: Any) -> Result:
    """Continues a run from its last whole checkpoint.

    `settings` may extend the run, or change where it runs and how it saves. Give `data` only if it has moved.
    """
    from shoestring.training import workers

    return workers.resume(RunFolder(run), Config.given(data=data, **settings))


def plan(model: Name | None = None, data: Data | None = None, **settings: Any) -> PlanEstimate:
    """Estimates a run's memory and time without loading any weights. With `data`, the plan is exactly `train`'s."""
    from shoestring.dry_run import plan_run

    return plan_run(Config.load(model=model, data=data, **settings))


def preview(model: Name | None = None, data: Data | None = None, **settings: Any) -> Corpus:
    """Returns the data as `train` would see it. `summary()` describes it, and `examples()` yields the tokens."""
    from shoestring.dry_run import preview_data

    return preview_data(Config.load(model=model, data=data, **settings))


def eval(model: Name | None = None, data: Data | None = None, **settings: Any) -> Evaluation:
    """Scores `model` on all of `data`. The result is weighted by token, and its `sources` has each source's score."""
    from shoestring.scoring import score_model

    return score_model(Config.load(model=model, data=data, **settings))


def generate(model: Name | None = None, prompt: str = "", *, echo: bool = True, **settings: Any) -> Reply:
    """Returns the model's reply, as a string. With `echo` it is also printed as it is written."""
    from shoestring.generation import find_generators

    config = Config.load(model=model, **settings)
    if not config.job.model:
        raise UserError('Give the model and a prompt, as in: shoestring generate runs/mine "Hello"')
    generators = find_generators(config)
    reply = display.answer(generators, prompt, echo)
    if echo and not reply and not generators["tuned"].is_chat and generators["tuned"].tokenizer.chat_template:
        note("The model took that for a finished text. To ask it a question, add --prompt-format chat.")
    return reply


def chat(
    model: Name | None = None, prompts: Iterable[str] | None = None, *, echo: bool = True, **settings: Any
) -> list[Reply]:
    """Returns the replies to `prompts`, which are one conversation. By default they are the lines of standard input."""
    from shoestring.generation import find_generators

    generators = find_generators(Config.load(model=model, **settings), prefers_chat=True)
    if not generators["tuned"].is_chat:
        note("This model continues text, so each line is a fresh start. To chat anyway, add --prompt-format chat.")
    if prompts is None:
        return display.converse(generators, echo)
    if isinstance(prompts, str):
        prompts = [prompts]
    return [display.answer(generators, prompt, echo) for prompt in prompts]


def export(model: Name | None = None, folder: Name | None = None, **settings: Any) -> Export:
    """Writes `model` to the new or empty `folder`, and uploads it if `push` names a repository."""
    from shoestring.exporting import export_model

    return export_model(Config.load(model=model, **settings), folder)


def import_config(file: Name, **settings: Any) -> Imported:
    """Converts another trainer's config. The result's `settings` are ready for `train`.

    Pass `seq_len` and `workers` where the file leaves them open.
    """
    from shoestring.contrib.importers import convert

    return convert(Path(file), Config.load(**settings))
