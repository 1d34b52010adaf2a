"""Where a saved run stands, what a resume asks of it, and whether it can go on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from shoestring.config import Config
from shoestring.config.sections import ModelSettings
from shoestring.errors import UserError
from shoestring.models.source import Source, find_model
from shoestring.parallel.crew import Crew
from shoestring.run import record
from shoestring.run.paths import portable
from shoestring.run_folder import Checkpoint, RunFolder

_SETTLED_ONCE = (("precision", "auto"), ("compute", "auto"))  # the run's own choice stands for "auto"


@dataclass(frozen=True)
class SavedRun:
    config: Config
    recorded: dict[str, Any]
    checkpoint: Checkpoint | None  # the newest whole one

    @classmethod
    def read(cls, folder: RunFolder, crew: Crew) -> Self:
        """Every worker calls it, since only the first need have the folder."""
        found = None
        with crew.together():
            if crew.leads:
                recorded, newest = folder.recorded(), folder.newest_intact()
                recorded["finished"] &= folder.model_folder.is_dir()
                found = folder.config().flat(), recorded, newest and newest.manifest
        settings, recorded, manifest = crew.from_leader(found)
        checkpoint = manifest and Checkpoint(folder.checkpoint_path(manifest["step"]), manifest)
        return cls(Config.load(**settings), recorded, checkpoint)

    @property
    def steps_done(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def satisfies(self, config: Config) -> bool:
        """Finished, and asked for nothing more."""
        recorded = self.recorded
        ran_to_the_end = recorded["result_step"] == recorded["steps"]
        same_target = config.saving.stop_at_loss == self.config.saving.stop_at_loss
        return recorded["finished"] and (ran_to_the_end or same_target) and config.learning.steps == recorded["steps"]

    def refuse_changed_settings(self, config: Config) -> None:
        record.refuse_changed_settings(record.fixed_settings(self.config), config)
        if self.checkpoint:  # config.yaml itself may have been edited
            record.refuse_changed_settings(self.checkpoint.manifest["settings"], config)

    def refuse_dead_ends(self, folder: RunFolder, config: Config) -> None:
        if not self.checkpoint and folder.checkpoint_folders():
            raise UserError(
                f"No checkpoint of {folder.path} is whole. Restore one, or move checkpoints/ away to start over."
            )
        if not self.checkpoint and folder.model_folder.exists():
            raise UserError(f"{folder.path} kept no checkpoint to continue from. Start a new run with it as the model.")
        target, reached = config.saving.stop_at_loss, self.checkpoint.eval_loss if self.checkpoint else None
        if self.recorded["finished"] and target and reached is not None and reached < target:
            raise UserError(
                f"{folder.path} has reached a held-out loss of {reached:.4f}. To go on, lower --stop-at-loss."
            )


def with_changes(saved: Config, settings: Mapping[str, Any]) -> Config:
    given = {
        name: value for name, value in settings.items() if value is not None and (name, value) not in _SETTLED_ONCE
    }
    if "epochs" in given:
        given.setdefault("steps", None)
    return portable(saved.replace(**given))


def source_at(checkpoint: Checkpoint | None, config: Config, recorded: Mapping[str, Any]) -> Source:
    """The checkpoint or, where there is none or this machine does not have it, the base model."""
    if checkpoint is None or not checkpoint.path.is_dir():
        pinned = config.model.model_copy(update={"revision": recorded["model_revision"]})
        return find_model(config.job.model, pinned, recorded.get("guide_revision"))
    kept = config.model.model_dump(include={"router_loss", "trust_remote_code"})
    return find_model(str(checkpoint.path), ModelSettings(**kept))
