"""The run folder: its settings, its metrics, and which of its checkpoints are whole. Imports no torch."""

import copy
import json
import math
import os
import re
import shlex
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from shoestring import atomic
from shoestring.config import RUN_SECTIONS, Config, Name
from shoestring.config.file import RECORD_KEY
from shoestring.errors import UserError
from shoestring.terminal import note

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
TRAINING_FILE = "shoestring.json"  # This lies beside any weights that a run saves.
_WRITTEN_AT_THE_END = {"test_loss", "average_bytes", "model_step"}  # A resumed run writes these lines again.


@dataclass(frozen=True)
class Checkpoint:
    """A Hugging Face model folder, with the optimizer's state in `optimizer/` and the rest in its manifest."""

    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def eval_loss(self) -> float | None:
        return self.manifest["eval_loss"]

    def is_intact(self) -> bool:
        found = checksums(self.path)
        for name, checksum in self.manifest["checksums"].items():
            if found.get(name) != checksum:
                note(f"Passing over the damaged checkpoint {self.path}: {name} is not as it was written.")
                return False
        return True


class RunFolder:
    def __init__(self, path: Name) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints_folder = self.path / "checkpoints"
        self.model_folder = self.path / "model"
        self.report_file = self.path / "report.html"

    @classmethod
    def to_create(cls, config: Config) -> Self:
        if not config.job.out:
            raise UserError("Name a folder for the run, as in --out runs/mine.")
        return cls(config.job.out)

    @property
    def exists(self) -> bool:
        return self.config_file.is_file() and not (self.path / "config.json").exists()

    def command(self, name: str) -> str:
        return f"shoestring {name} {shlex.quote(self.path.as_posix())}"

    def check_unused(self) -> None:
        if self.exists:
            raise UserError(
                f"{self.path} already holds a run. Give --out a new folder, add --if-exists new or resume "
                f"(`if_exists` in Python), or continue it: {self.command('resume')}"
            )
        own = (self.config_file, self.metrics_file, self.checkpoints_folder, self.model_folder, self.report_file)
        for path in (*own, self.path / "config.json"):
            if path.exists():
                raise UserError(f"{path} is in the way of the run. Give --out a new folder.")
        nearest = atomic.nearest_existing(self.path)
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(f"{nearest} is not a folder that you can write in. Give --out another place.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder, and clears away what a killed process left half-written."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another process is training in {self.path}.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}.") from None
        with lock:
            for parent in (self.path, self.checkpoints_folder):
                atomic.recover_from_kills(parent)
            for suffix in (atomic.PARTIAL, atomic.DISCARDED):
                for path in (*self.path.glob(f".model{suffix}"), *self.checkpoints_folder.glob(f".*{suffix}")):
                    shutil.rmtree(path, ignore_errors=True)
            yield

    def write_config(self, config: Config, recorded: Mapping[str, Any]) -> None:
        content = config.flat(*RUN_SECTIONS) | {RECORD_KEY: {"format": FORMAT_VERSION, **recorded}}
        atomic.write_text(self.config_file, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def config(self) -> Config:
        # This refuses another kind of folder, or a newer format.
        self.recorded()
        return Config.of_run(self.config_file)

    def recorded(self) -> dict[str, Any]:
        """Returns the facts in config.yaml that are not settings."""
        try:
            recorded = copy.deepcopy(_parsed_yaml(self.config_file.read_bytes())[RECORD_KEY])
            _check_format_version(recorded["format"], self.path)
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            around = next((run for run in map(RunFolder, self.path.parents) if run.metrics_file.exists()), None)
            reason = f"name {around.path} itself" if around else "it has no config.yaml written by a run"
            raise UserError(f"{self.path} is not a run folder: {reason}.") from None
        return recorded

    def metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics_file.read_bytes().splitlines() if self.metrics_file.exists() else []
        whole = []
        for line in lines:
            # A crash may have cut the last line short.
            with suppress(ValueError):
                whole.append(json.loads(line))
        return whole

    def log(self, line: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(_json_line(line))

    def rewind_metrics(self, step: int) -> None:
        """Drops what a later step wrote, since those steps will run again."""
        earlier = [line for line in self.metrics() if line["step"] <= step] if step > 0 else []
        kept = [line for line in earlier if _WRITTEN_AT_THE_END.isdisjoint(line)]
        atomic.write_text(self.metrics_file, "".join(map(_json_line, kept)))

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints_folder / f"step-{step:08d}"

    def checkpoint_of(self, manifest: dict[str, Any] | None) -> Checkpoint | None:
        """Returns the checkpoint whose manifest the first rank has sent. Its files need not be on this machine."""
        if manifest is None:
            return None
        return Checkpoint(self.checkpoint_path(manifest["step"]), manifest)

    def replica_path(self, rank: int, name: str) -> Path:
        """Returns where a rank keeps its own state for the checkpoint whose manifest gives this name."""
        return self.path / "replicas" / f"worker-{rank}" / name

    def replicas(self) -> list[tuple[int, Path]]:
        """Returns each saved state of a rank on this disk, whole or not, with that rank."""
        states = []
        for path in self.path.glob("replicas/worker-*/*step-*"):
            rank = path.parent.name.removeprefix("worker-")
            if rank.isdecimal():
                states.append((int(rank), path))
        return states

    def paths_file(self, machine: int) -> Path:
        return self.path / "paths" / f"machine-{machine}.json"

    def checkpoint_folders(self) -> list[Path]:
        """Returns the folders that are named as checkpoints are, which leaves out a user's own copies."""
        return [path for path in self.checkpoints_folder.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)]

    def checkpoints(self, report: bool = False) -> list[Checkpoint]:
        """Returns the checkpoints whose files all have their full size, oldest first."""
        whole = []
        for path in self.checkpoint_folders():
            try:
                whole.append(_open_checkpoint(path))
            except _Damaged as damage:
                if report:
                    note(f"Passing over the damaged checkpoint {path}: {damage}.")
        return sorted(whole, key=lambda checkpoint: checkpoint.step)

    def newest_intact(self) -> Checkpoint | None:
        """Reads its files through, and names each damaged one that it passes over."""
        return next((each for each in reversed(self.checkpoints(report=True)) if each.is_intact()), None)

    def score_checkpoint(self, step: int, eval_loss: float | None) -> None:
        checkpoint = _open_checkpoint(self.checkpoint_path(step))
        # The manifest gives up that file's size first, so that the checkpoint is whole between the two writes.
        checkpoint.manifest["files"].pop(TRAINING_FILE, None)
        training = json.loads((checkpoint.path / TRAINING_FILE).read_bytes())
        for name, content in ((MANIFEST, checkpoint.manifest), (TRAINING_FILE, training)):
            atomic.write_text(checkpoint.path / name, json.dumps(content | {"eval_loss": eval_loss}, indent=2))

    def best_checkpoint(self) -> Checkpoint | None:
        """Losses from before a change of the data were taken on other held-out rows, so they do not count."""
        changed_at = self.recorded().get("data_changed_at", -1)
        return _lowest_loss([each for each in self.checkpoints() if each.step > changed_at])

    def _best_before_data_change(self) -> Checkpoint | None:
        changed_at = self.recorded().get("data_changed_at", -1)
        return _lowest_loss([each for each in self.checkpoints() if each.step <= changed_at])

    def rotate(self, keep: int, step: int) -> None:
        """Removes all checkpoints up to `step` but the newest `keep` and the best. With a `keep` of 0, none stays."""
        older = [checkpoint for checkpoint in self.checkpoints() if checkpoint.step <= step]
        kept = [*older[-keep:], self.best_checkpoint(), self._best_before_data_change()] if keep else []
        for checkpoint in older:
            if checkpoint not in kept:
                _set_aside_users_files(checkpoint)
                atomic.discard(checkpoint.path)

    def weights_folder(self, which: str) -> Path:
        """Returns where the run's `last` or `best` weights are. `auto` is model/, unless a checkpoint is newer."""
        atomic.recover_from_kills(self.path)
        if which == "best":
            best = self.best_checkpoint() or self._best_before_data_change()
            if best and best.is_intact():
                return best.path
            raise UserError(f"{self.path} has no best checkpoint: that needs held-out data and --keep above 0.")

        recorded = self.recorded()
        has_result = self.model_folder.is_dir()
        if "ruined_at" in recorded and which == "auto":
            if has_result:
                return self.model_folder
            raise UserError(
                f"Training ruined the model of {self.path} at step {recorded['ruined_at']}, so it has no result. "
                "Start a new run with a lower --lr, or choose a checkpoint with --checkpoint best or last."
            )

        result_step = recorded.get("result_step") or 0
        checkpoints = self.checkpoints()
        has_trained_on = bool(checkpoints) and checkpoints[-1].step > result_step
        result_is_last = recorded.get("model_step", result_step) == result_step
        if has_result and not has_trained_on and (which == "auto" or result_is_last):
            return self.model_folder
        newest = self.newest_intact()
        if not newest:
            raise UserError(f"The run {self.path} has saved no weights yet. Continue it with: {self.command('resume')}")
        if has_result and which == "auto":
            note(f"Taking the unfinished run's step {newest.step}. For its earlier result, name {self.model_folder}.")
        return newest.path


@lru_cache(maxsize=4)
def _parsed_yaml(content: bytes) -> Any:
    """A run asks for its record at every save and evaluation, and PyYAML takes as long as a small model's step."""
    return yaml.safe_load(content)


def _lowest_loss(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.eval_loss is not None]
    return min(scored, key=lambda checkpoint: checkpoint.eval_loss or 0.0, default=None)


def _set_aside_users_files(checkpoint: Checkpoint) -> None:
    """Moves what the manifest does not list, such as a converted model, to a folder that is never rotated."""
    written = {MANIFEST, TRAINING_FILE, *checkpoint.manifest["files"]}
    half_written = {f".{name}{atomic.PARTIAL}" for name in (MANIFEST, TRAINING_FILE)}
    files = [path for path in checkpoint.path.rglob("*") if path.is_symlink() or not path.is_dir()]
    names = {path.relative_to(checkpoint.path).as_posix() for path in files} - written - half_written
    if not names:
        return
    kept = atomic.unused_name(checkpoint.path.with_name(f"{checkpoint.path.name}-kept"))
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        (checkpoint.path / name).rename(kept / name)
    note(f"Your own files in {checkpoint.path} are now in {kept}.")


def checksums(folder: Path) -> dict[str, int]:
    """Returns the CRC-32 of each file of tensors."""
    found = {}
    for path in folder.rglob("*.safetensors"):
        checksum = 0
        with path.open("rb") as file:
            for piece in iter(partial(file.read, 2**22), b""):
                checksum = zlib.crc32(piece, checksum)
        found[path.relative_to(folder).as_posix()] = checksum
    return found


class _Damaged(Exception):
    pass


def _open_checkpoint(path: Path) -> Checkpoint:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        _check_format_version(manifest["format"], path)
        for name, written_bytes in manifest["files"].items():
            found_bytes = (path / name).stat().st_size
            if found_bytes != written_bytes:
                raise _Damaged(f"{name} has {found_bytes:,} of its {written_bytes:,} bytes")
    except OSError as error:
        raise _Damaged(f"cannot read {Path(error.filename).name}") from None
    except (ValueError, KeyError, TypeError):
        raise _Damaged(f"{MANIFEST} is not whole") from None
    return Checkpoint(path, manifest)


def _check_format_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer shoestring (format {version}). Upgrade to open it.")


def _json_line(line: Mapping[str, Any]) -> str:
    """Writes a number that is not finite as null, since JSON has no NaN or infinity."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
    }
    return json.dumps(finite) + "\n"
