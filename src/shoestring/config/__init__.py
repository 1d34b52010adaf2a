"""What was asked: one flat namespace of settings, held as frozen sections. Imports no torch."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_type_hints

from pydantic import ValidationError

from shoestring.config.file import read_settings
from shoestring.config.settings import (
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


@dataclass(frozen=True)
class Config:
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
        """Defaults, then the file `config`, then `settings`. None stands for a setting's default."""
        return cls._validated(*_gather(config, settings))

    @classmethod
    def of_run(cls, file: Path) -> Self:
        """A run's own settings, with the defaults that it settled on."""
        return cls._validated(*read_settings(file, with_settled_defaults=True))

    @classmethod
    def _validated(cls, values: Mapping[str, Any], places: Mapping[str, str]) -> Self:
        _check_names(values, places)
        return cls(**{part: _validate(section, values, places) for part, section in SECTIONS.items()})

    @staticmethod
    def given(config: Name | None = None, **settings: Any) -> dict[str, Any]:
        """Only what the file and `settings` name."""
        return _gather(config, settings)[0]

    def flat(self, *parts: str) -> dict[str, Any]:
        """The settings of the named sections, or of all."""
        dumps = (getattr(self, part).model_dump(mode="json") for part in parts or SECTIONS)
        return {name: value for dump in dumps for name, value in dump.items()}

    def replace(self, **settings: Any) -> Self:
        return self.load(**self.flat() | settings)


SECTIONS: dict[str, type[Section]] = get_type_hints(Config)
# These decide what a run learns.
LEARNING_SECTIONS = ("job", "model", "data", "learning", "numbers", "freezing", "syncing")
RUN_SECTIONS = (*LEARNING_SECTIONS, "placement", "workers", "saving", "reporting")
SECTION_OF = {name: section for section in SECTIONS.values() for name in section.model_fields}
# Each pair is two ways to decide one thing, so a flag for either overrides the other in a settings file.
_ALTERNATIVES = (("steps", "epochs"), ("order", "weights"), ("eval_data", "holdout"), ("test_data", "test_holdout"))
# What people type who come from another trainer.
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def unknown_setting(name: str, as_flag: bool = False) -> str:
    spell = flag if as_flag else str
    meanings = {alias: setting for setting, aliases in _NAMES_ELSEWHERE.items() for alias in aliases.split()}
    meanings |= {setting: setting for setting in SECTION_OF}
    nearest = difflib.get_close_matches(name, meanings, 1, 0.7)
    hint = f"Did you mean {spell(meanings[nearest[0]])}?" if nearest else "See --help for the list."
    return f"Unknown setting {spell(name)}. {hint}"


def _gather(file: Name | None, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    values, places = read_settings(Path(file)) if file is not None else ({}, {})
    for pair in _ALTERNATIVES:
        for name, other in (pair, pair[::-1]):
            if _is_in_use(settings.get(name)):
                values.pop(other, None)
    for name, value in settings.items():
        if value is not None or name not in ("model", "data"):  # the commands' optional arguments
            values[name] = _plain(value)
            places.pop(name, None)
    _check_names(values, places)
    return values, places


def _is_in_use(value: object) -> bool:
    """Flags arrive as text, and a share of 0 asks for nothing."""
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
        case "value_error":  # one of ours
            return message.removeprefix("Value error, ")
        case "int_parsing" | "int_from_float":
            return "give a whole number"
        case "float_parsing":
            return "give a number"
    return message[0].lower() + message[1:]
