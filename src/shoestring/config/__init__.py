"""What the user asked for: one flat namespace of settings, validated and held as frozen sections.

Flags, the keys of a settings file and Python keywords all arrive here under the same names. This imports no torch.
"""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_type_hints

from pydantic import ValidationError

from shoestring.config.file import SettingsFile, read_settings
from shoestring.config.settings import (
    DATA_ALTERNATIVES,
    CheckpointConfig,
    DataConfig,
    EvalConfig,
    ExportConfig,
    FreezeConfig,
    JobConfig,
    MemoryConfig,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    PrecisionConfig,
    ReportConfig,
    ResumeConfig,
    SamplingConfig,
    Section,
    SyncConfig,
)
from shoestring.errors import UserError

Name = str | os.PathLike[str]
# Data is a source's name, a list of records, a DataFrame, a Dataset, or a list of several of these.
Data = Name | Iterable[Any]

# These sections decide what a run learns.
LEARNING_SECTIONS = ("job", "model", "data", "learning", "numbers", "freezing", "syncing")
RUN_SECTIONS = (*LEARNING_SECTIONS, "placement", "workers", "saving", "reporting")
# Each pair is two ways to decide one thing, so a flag for either overrides the other in a settings file.
_ALTERNATIVES = (("steps", "epochs"), *DATA_ALTERNATIVES)
# People who come from another trainer type these names for our settings.
_NAMES_ELSEWHERE = {
    "out": "output output_dir",
    "lr": "learning_rate",
    "steps": "max_steps",
    "epochs": "num_train_epochs",
    "schedule": "lr_scheduler_type",
    "warmup": "warmup_steps warmup_ratio",
    "seq_len": "max_length max_seq_length block_size cutoff_len context_length",
    "batch_tokens": "batch batch_size per_device_train_batch_size gradient_accumulation_steps",
    "clip": "max_grad_norm",
    "compute": "bf16 fp16 mixed_precision",
    "recompute": "gradient_checkpointing",
    "save_every": "save_steps",
    "keep": "save_total_limit",
    "eval_every": "eval_steps",
    "workers": "gpus num_gpus num_processes",
    "max_tokens": "max_new_tokens",
}


@dataclass(frozen=True)
class Config:
    """All settings. Each part of the product is given only the section that it reads."""

    job: JobConfig
    model: ModelConfig
    data: DataConfig
    learning: OptimizerConfig
    numbers: PrecisionConfig
    freezing: FreezeConfig
    syncing: SyncConfig
    placement: MemoryConfig
    workers: ParallelConfig
    saving: CheckpointConfig
    reporting: ReportConfig
    resuming: ResumeConfig
    evaluating: EvalConfig
    sampling: SamplingConfig
    exporting: ExportConfig

    @classmethod
    def load(cls, config: Name | None = None, **settings: Any) -> Self:
        """Applies the file `config` over the defaults, and `settings` over both. None stands for a default."""
        return cls._validated(*_gather(config, settings))

    @classmethod
    def of_run(cls, file: Path) -> Self:
        """Reads a run's own settings, with the values that it gave to those that were left open."""
        content = read_settings(file)
        return cls._validated(content.values, content.places)

    @classmethod
    def _validated(cls, values: Mapping[str, Any], places: Mapping[str, str]) -> Self:
        _check_names(values, places)
        return cls(**{part: _validate(section, values, places) for part, section in SECTIONS.items()})

    @staticmethod
    def given(config: Name | None = None, **settings: Any) -> dict[str, Any]:
        """Returns only the settings that the file `config` and `settings` name, with no defaults."""
        values, _ = _gather(config, settings)
        return values

    def flat(self, *parts: str) -> dict[str, Any]:
        """Returns the settings of the named sections, or of all sections, as JSON values by name."""
        settings: dict[str, Any] = {}
        for part in parts or SECTIONS:
            settings |= getattr(self, part).model_dump(mode="json")
        return settings

    def replace(self, **settings: Any) -> Self:
        """Returns a validated copy with these settings changed."""
        return self.load(**self.flat() | settings)


SECTIONS: dict[str, type[Section]] = get_type_hints(Config)
SECTION_OF = {name: section for section in SECTIONS.values() for name in section.model_fields}


def flag(name: str) -> str:
    """Spells a setting's name as on the command line."""
    return "--" + name.replace("_", "-")


def unknown_setting(name: str, as_flag: bool = False) -> str:
    """Returns the message for a name that is no setting, which suggests the nearest one."""
    spell = flag if as_flag else str
    meanings = {alias: setting for setting, aliases in _NAMES_ELSEWHERE.items() for alias in aliases.split()}
    meanings |= {setting: setting for setting in SECTION_OF}
    nearest = difflib.get_close_matches(name, meanings, 1, 0.7)
    hint = f"Did you mean {spell(meanings[nearest[0]])}?" if nearest else "See --help for the list."
    return f"Unknown setting {spell(name)}. {hint}"


def _gather(file: Name | None, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Merges `settings` over the file's. Also returns the "file:line: " of each value that came from the file."""
    # The commands' optional arguments are None where they are left to the file.
    given = {name: value for name, value in settings.items() if value is not None or name not in ("model", "data")}
    content = SettingsFile() if file is None else read_settings(Path(file))
    values = content.for_another_job(overridden=given)
    for first, second in _ALTERNATIVES:
        if _is_in_use(given.get(first)):
            values.pop(second, None)
        if _is_in_use(given.get(second)):
            values.pop(first, None)
    values |= {name: _plain(value) for name, value in given.items()}
    places = {name: place for name, place in content.places.items() if name not in given}
    _check_names(values, places)
    return values, places


def _is_in_use(value: object) -> bool:
    """Says whether a value asks for anything. A share of 0 does not, and from a flag it arrives as text."""
    return bool(value) and not re.fullmatch(r"[0.]+", str(value))


def _check_names(values: Mapping[str, Any], places: Mapping[str, str]) -> None:
    for name in values:
        if name not in SECTION_OF:
            raise UserError(places.get(name, "") + unknown_setting(name))


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate(section: type[Section], values: Mapping[str, Any], places: Mapping[str, str]) -> Any:
    try:
        return section(**{name: values[name] for name in section.model_fields if values.get(name) is not None})
    except ValidationError as error:
        first = error.errors()[0]
        reason = _reason(first["type"], first["msg"])
        if not first["loc"]:
            raise UserError(reason) from None
        name = str(first["loc"][0])
        where = places[name] + name if name in places else flag(name)
        raise UserError(f"{where} cannot be {values[name]!r:.80}: {reason}.") from None


def _reason(kind: str, message: str) -> str:
    match kind:
        case "value_error":  # One of our own validators raised it.
            return message.removeprefix("Value error, ")
        case "int_parsing" | "int_from_float":
            return "give a whole number"
        case "float_parsing":
            return "give a number"
    return message[0].lower() + message[1:]
