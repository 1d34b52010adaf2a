"""The public functions. Each turns its arguments into a Config and hands it to the file that does the work.

Those files are imported inside the functions, so that `import shoestring` and `--help` do not wait for torch.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

from shoestring import display
from shoestring.config import LEARNING_SECTIONS, RUN_SECTIONS, Config, Data, Name, flag
from shoestring.config.file import DEFAULTS_KEY
from shoestring.errors import UserError
from shoestring.keywords import (
    ChatSettings,
    EvalSettings,
    ExportSettings,
    GenerateSettings,
    ImportConfigSettings,
    PlanSettings,
    PreviewSettings,
    ResumeSettings,
    TrainSettings,
)
from shoestring.run_dir import RunFolder
from shoestring.terminal import note

if TYPE_CHECKING:
    from shoestring.contrib.foreign_config import Imported
    from shoestring.data.corpus import Corpus
    from shoestring.exporting import Export
    from shoestring.generation import Reply
    from shoestring.planner.report import PlanEstimate
    from shoestring.training.evaluate import Evaluation
    from shoestring.training.metrics import StepResult
    from shoestring.training.trainer import Result

_DATA_SETTINGS = ("data", "eval_data", "test_data")


def train(model: Name | None = None, data: Data | None = None, **settings: Unpack[TrainSettings]) -> Result:
    """Fine-tunes `model` on `data` in the run folder `out`, and returns the scores and where the tuned model is."""
    from shoestring.training import workers

    config = _load_config(model, data, settings)
    if _continues_a_run(config):
        return workers.resume(RunFolder.to_create(config), _settings_to_continue(config))
    return workers.train(_with_unused_folder(config))


def steps(
    model: Name | None = None, data: Data | None = None, **settings: Unpack[TrainSettings]
) -> Generator[StepResult, None, Result]:
    """Trains as `train` does, in this process, and yields a StepResult after each step.

    Leaving the loop early closes the generator, which saves a checkpoint and the model. `resume` goes on from there.
    """
    from shoestring.training.workers import run_steps

    config = _load_config(model, data, settings)
    if _continues_a_run(config):
        return run_steps(config, resume_with=_settings_to_continue(config))
    return run_steps(_with_unused_folder(config))


def resume(run: Name, data: Data | None = None, **settings: Unpack[ResumeSettings]) -> Result:
    """Continues a run from its last whole checkpoint.

    `settings` may extend the run, or change where it runs and how it saves. Give `data` only if it has moved.
    """
    from shoestring.training import workers

    named = _with_source_names({"data": data, **settings})
    return workers.resume(RunFolder(run), Config.given(**named))


def plan(model: Name | None = None, data: Data | None = None, **settings: Unpack[PlanSettings]) -> PlanEstimate:
    """Estimates a run's memory and time without loading any weights. With `data`, the plan is exactly `train`'s."""
    from shoestring.dry_run import plan_run

    return plan_run(_load_config(model, data, settings))


def preview(model: Name | None = None, data: Data | None = None, **settings: Unpack[PreviewSettings]) -> Corpus:
    """Returns the data as `train` would see it. `summary()` describes it, and `examples()` yields the tokens."""
    from shoestring.dry_run import preview_data

    return preview_data(_load_config(model, data, settings))


def eval(model: Name | None = None, data: Data | None = None, **settings: Unpack[EvalSettings]) -> Evaluation:
    """Scores `model` on all of `data`. The result is weighted by token, and its `sources` has each source's score."""
    from shoestring.scoring import score_model

    return score_model(_load_config(model, data, settings))


@overload
def generate(  # type: ignore[overload-overlap]  # A string is itself an iterable of strings.
    model: Name | None = None, prompt: str = "", *, echo: bool = True, **settings: Unpack[GenerateSettings]
) -> Reply: ...


@overload
def generate(
    model: Name | None, prompt: Iterable[str], *, echo: bool = True, **settings: Unpack[GenerateSettings]
) -> list[Reply]: ...


def generate(
    model: Name | None = None,
    prompt: str | Iterable[str] = "",
    *,
    echo: bool = True,
    **settings: Unpack[GenerateSettings],
) -> Reply | list[Reply]:
    """Returns the model's reply as a string, or a list of replies for a list of prompts.

    The model is loaded once, and each reply is the one that its prompt would get alone. With `echo` the replies are
    also printed as they are written.
    """
    from shoestring.generation import find_generators

    config = Config.load(model=model, **settings)
    if not config.job.model:
        raise UserError('Give the model and a prompt, as in: shoestring generate runs/mine "Hello"')
    prompts = [_checked_prompt(each) for each in _as_prompts(prompt)]
    generators = find_generators(config)
    replies = display.answer_separately(generators, prompts, echo)
    tuned = generators["tuned"]
    if echo and not all(replies) and not tuned.is_chat and tuned.tokenizer.chat_template:
        note("The model took that for a finished text. To ask it a question, add --prompt-format chat.")
    return replies[0] if isinstance(prompt, str) else replies


def chat(
    model: Name | None = None,
    prompts: Iterable[str] | None = None,
    *,
    echo: bool = True,
    **settings: Unpack[ChatSettings],
) -> list[Reply]:
    """Returns the replies to `prompts`, which are one conversation. By default they are the lines of standard input."""
    from shoestring.generation import find_generators

    generators = find_generators(Config.load(model=model, **settings), prefers_chat=True)
    if not generators["tuned"].is_chat:
        note("This model continues text, so each line is a fresh start. To chat anyway, add --prompt-format chat.")
    if prompts is None:
        return display.converse(generators, echo)
    return [display.answer(generators, _checked_prompt(prompt), echo) for prompt in _as_prompts(prompts)]


def export(model: Name | None = None, folder: Name | None = None, **settings: Unpack[ExportSettings]) -> Export:
    """Writes `model` to the new or empty `folder`, and uploads it if `push` names a repository."""
    from shoestring.exporting import export_model

    return export_model(Config.load(model=model, **settings), folder)


def import_config(file: Name, **settings: Unpack[ImportConfigSettings]) -> Imported:
    """Converts another trainer's config. The result's `settings` are ready for `train`.

    Pass `seq_len` and `workers` where the file leaves them open.
    """
    from shoestring.contrib.importers import convert

    return convert(Path(file), Config.load(**settings))


def _load_config(model: Name | None, data: Data | None, settings: Mapping[str, Any]) -> Config:
    return Config.load(**_with_source_names({"model": model, "data": data, **settings}))


def _with_source_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces data that is in memory with names of sources, which a config can hold and a worker can open."""
    from shoestring.data.in_memory import source_names

    named = dict(settings)
    for name in _DATA_SETTINGS:
        if named.get(name) is not None:
            named[name] = source_names(named[name])
    return named


def _continues_a_run(config: Config) -> bool:
    """Says whether `if_exists` makes this call continue the run that is in `out`."""
    from shoestring.distributed.groups import under_torchrun

    if config.resuming.if_exists != "refuse" and under_torchrun():
        # Each process would decide for itself, and only the first machine has the folder.
        raise UserError("--if-exists does not work under torchrun. Give --out a new folder, or use: shoestring resume")
    return config.resuming.if_exists == "resume" and RunFolder.to_create(config).exists


def _settings_to_continue(config: Config) -> dict[str, Any]:
    """Returns the settings with which a repeated call resumes its run.

    A resume refuses a setting that differs from the run's, but it keeps the run's value for one that is not given.
    Here a setting that is left out asks for its default, so that is refused too if the run was given a value.
    """
    folder = RunFolder.to_create(config)
    settled_defaults = folder.recorded().get(DEFAULTS_KEY, {})
    asked = config.flat(*RUN_SECTIONS, "resuming")
    gives_length = asked["steps"] or asked["epochs"]
    left_out = []
    for name, value in folder.config().flat(*LEARNING_SECTIONS).items():
        if name in ("steps", "epochs") and gives_length:
            continue
        was_given = value not in (None, "auto", settled_defaults.get(name))
        if was_given and asked[name] in (None, "auto"):
            left_out.append(f"{flag(name)} {value}")
    if left_out:
        raise UserError(
            f"The run in {folder.path} has {' '.join(left_out)}, which is now left out. "
            "Give it again, or start another run with --if-exists new."
        )
    return asked


def _with_unused_folder(config: Config) -> Config:
    """Under `if_exists="new"`, moves the run to the first free one of OUT-2, OUT-3 and so on if OUT holds a run."""
    if config.resuming.if_exists != "new":
        return config
    taken = RunFolder.to_create(config)
    if not taken.exists:
        return config
    path = taken.path if taken.path.name not in ("", "..") else taken.path.resolve()
    candidates = (path.with_name(f"{path.name}-{number}") for number in count(2))
    unused = next(candidate for candidate in candidates if not candidate.exists())
    note(f"{taken.path} already holds a run, so this one is in {unused}.")
    return config.replace(out=unused)


def _as_prompts(prompts: str | Iterable[str]) -> Iterable[Any]:
    """Wraps a single prompt in a list. A dict or a table is wrapped too, or its keys would be taken for prompts."""
    is_single = isinstance(prompts, str | Mapping) or hasattr(prompts, "columns")
    return [prompts] if is_single or not isinstance(prompts, Iterable) else prompts


def _checked_prompt(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise UserError(f"A prompt must be a string, and not a {type(prompt).__name__}. Give one or a list of them.")
    return prompt
