"""Where a saved run stands, what a resume asks of it, and whether it can go on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from shoestring.config import Config
from shoestring.config.sections import ModelConfig
from shoestring.errors import UserError
from shoestring.models.source import ModelSource, find_model
from shoestring.parallel.crew import ProcessGroups
from shoestring.run import record
from shoestring.run.paths import portable
from shoestring.run.setup import RunContext
from shoestring.run_folder import Checkpoint, RunFolder

_COMPARED_STEPS = 200
_SETTLED_ONCE = (("precision", "auto"), ("compute", "auto"))  # the run's own choice stands for "auto"


@dataclass(frozen=True)
class SavedRun:
    config: Config
    recorded: dict[str, Any]
    checkpoint: Checkpoint | None  # the newest whole one
    step_sizes: list[list[int]]  # for the first steps: the step, its tokens, and how many of them were scored

    @classmethod
    def read(cls, folder: RunFolder, comm: ProcessGroups) -> Self:
        """Every worker calls it, since only the first need have the folder."""
        found = None
        with comm.raise_on_all_ranks():
            if comm.is_main:
                recorded, newest = folder.recorded(), folder.newest_intact()
                recorded["finished"] &= folder.model_folder.is_dir()
                found = folder.config().flat(), recorded, newest and newest.manifest, _step_sizes(folder)
        settings, recorded, manifest, step_sizes = comm.broadcast_object(found)
        checkpoint = manifest and Checkpoint(folder.checkpoint_path(manifest["step"]), manifest)
        return cls(Config.load(**settings), recorded, checkpoint, step_sizes)

    @property
    def steps_done(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def satisfies(self, config: Config) -> bool:
        """Finished, and asked for nothing more."""
        recorded = self.recorded
        ran_to_the_end = recorded["result_step"] == recorded["steps"]
        same_target = config.saving.stop_at_loss == self.config.saving.stop_at_loss
        return recorded["finished"] and (ran_to_the_end or same_target) and config.learning.steps == recorded["steps"]

    def check_same_settings(self, config: Config) -> None:
        record.check_same_settings(record.fixed_settings(self.config), config)
        if self.checkpoint:  # config.yaml itself may have been edited
            record.check_same_settings(self.checkpoint.manifest["settings"], config)

    def data_change(self, setup: RunContext) -> str | None:
        """Says how the data differs from what the run began with, if it does."""
        corpus, recorded = setup.corpus, self.recorded
        if recorded.get("tokens_digest") == corpus.tokens_digest:
            return None
        before, now = recorded["data_fingerprints"], corpus.fingerprints
        if len(before) != len(now):
            return f"This run began with {', '.join(before)}, and is now given {', '.join(now)}."
        upgraded = recorded["versions"].get("shoestring") != record.versions().get("shoestring")
        for (name, fingerprint), old in zip(now.items(), before.values(), strict=True):
            if fingerprint != old:
                also = ", or this version of shoestring reads other files of it" if upgraded else ""
                return f"{name} has changed since the run began{also}."
        if setup.config.data.encoding != self.config.data.encoding:
            return "The data may not give the tokens that the run began with, since --encoding has changed."
        if "tokens_digest" not in recorded and self._has_same_counts(setup):
            return None
        cause = "this version of shoestring reads them differently" if upgraded else "the tokenizer or template changed"
        return f"The same files no longer give the tokens that the run began with: {cause}."

    def _has_same_counts(self, setup: RunContext) -> bool:
        """Runs of version 0.2 recorded no hash of their tokens, only how many there were in all and in each step."""
        if setup.corpus.train_tokens != self.recorded["train_tokens"]:
            return False
        for step, *sizes in self.step_sizes:
            batch = setup.batches.batch_at(step - 1)
            if [batch.tokens, batch.scored_tokens] != sizes:
                return False
        held_out = self.recorded["before"] or {}
        scored_before = sorted(score["tokens"] for score in held_out.values())
        scored_now = sorted(rows.batch(0, len(rows)).scored_tokens for rows in setup.held_out.values())
        return scored_before == scored_now or not self.checkpoint

    def check_resumable(self, folder: RunFolder, config: Config) -> None:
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


def _step_sizes(folder: RunFolder) -> list[list[int]]:
    lines = [line for line in folder.metrics() if "scored_tokens" in line]
    return [[line["step"], line["tokens"], line["scored_tokens"]] for line in lines[:_COMPARED_STEPS]]


def with_changes(saved: Config, settings: Mapping[str, Any]) -> Config:
    given = {
        name: value for name, value in settings.items() if value is not None and (name, value) not in _SETTLED_ONCE
    }
    if "epochs" in given:
        given.setdefault("steps", None)
    return portable(saved.replace(**given))


def source_at(checkpoint: Checkpoint | None, config: Config, recorded: Mapping[str, Any]) -> ModelSource:
    """The checkpoint or, where there is none or this machine does not have it, the base model."""
    if checkpoint is None or not checkpoint.path.is_dir():
        pinned = config.model.model_copy(update={"revision": recorded["model_revision"]})
        source = find_model(config.job.model, pinned, recorded.get("guide_revision"))
    else:
        kept = config.model.model_dump(include={"router_loss", "trust_remote_code"})
        source = find_model(str(checkpoint.path), ModelConfig(**kept))
    if recorded.get("router_loss_follows_config") or source.settings.router_loss is not None:
        return source
    # A run of version 0.2 applied the balancing loss even where transformers would not, and goes on as it began.
    weight = getattr(source.config.get_text_config(), "router_aux_loss_coef", None)
    return replace(source, settings=source.settings.model_copy(update={"router_loss": weight}))
