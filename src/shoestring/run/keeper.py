"""A run's saved weights: when a checkpoint is due, writing and rotating them, and going back to one."""

import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoestring import atomic, checkpoint
from shoestring.engine.engine import Engine
from shoestring.models.deferring import LazyTensor
from shoestring.models.description import Description, TrainingMetadata, describe
from shoestring.models.load import unused_tensors
from shoestring.optim.guard import LossScaler
from shoestring.planning.plan import STORED_DTYPES
from shoestring.run.cadence import save_interval_seconds
from shoestring.run.paths import portable
from shoestring.run.record import fixed_settings
from shoestring.run.setup import RunContext
from shoestring.run_folder import Checkpoint, RunFolder, checksums
from shoestring.terminal import note


class CheckpointManager:
    """Every worker calls all but `is_due`."""

    def __init__(self, setup: RunContext, engine: Engine, folder: RunFolder, base_revision: str | None) -> None:
        self._setup, self._engine, self._folder, self._base_revision = setup, engine, folder, base_revision
        self._config, self._comm = portable(setup.config), engine.comm
        self._layout = [engine.plan.replicas, *engine.plan.stage_starts]
        self._saved: tuple[int, float | None] = (0, None)  # the step and its held-out loss
        self._due_at = time.monotonic() + save_interval_seconds(self._config.saving)
        # Only the first worker writes these.
        self._description = Description({}, {})
        self._unused: Mapping[str, LazyTensor] = {}
        with self._comm.raise_on_all_ranks():
            if self._comm.is_main:
                dtype = STORED_DTYPES[engine.plan.precision]
                self._description = describe(setup.source, engine.layered.model, setup.tokenizer, dtype)
                self._unused = unused_tensors(setup.source, dtype)

    def restore(self, saved: Checkpoint, same_weights: bool) -> None:
        """`same_weights` is whether all workers have loaded the same model."""
        self._saved, replicas = (saved.step, saved.eval_loss), saved.manifest["replicas"]
        if replicas and replicas["layout"] == self._layout:
            rank = self._comm.world.rank
            path = self._folder.replica_path(rank, replicas["name"])
            if checkpoint.restore_replica(path, self._engine, replicas["checksums"][rank]):
                return
            note("A worker's own state is missing or damaged, so this starts from the replicas' mean.")
        elif replicas:
            count = replicas["layout"][0]
            note(f"The workers are laid out anew, so this starts from the {count} saved replicas' mean.")
        # Another machine may have loaded the base model, or a checkpoint of another run at that path.
        from_checkpoint = all(self._comm.world.all_gather_object(Path(self._setup.source.name) == saved.path))
        checkpoint.restore(saved, self._engine, with_weights=not (same_weights and from_checkpoint))

    def is_due(self, step: int, eval_loss: float | None) -> bool:
        saving = self._config.saving
        if not saving.keep:
            return False
        if saving.save_every and step % saving.save_every == 0:
            return True
        if eval_loss is not None:
            best = self._folder.best_checkpoint()
            if best is None or eval_loss < (best.eval_loss or 0.0):
                return True
        return time.monotonic() > self._due_at

    def save(self, step: int, eval_loss: float | None, scaler: LossScaler) -> None:
        folder, started = self._folder, time.monotonic()
        if step == 0 or self._saved == (step, eval_loss):
            return
        if self._comm.is_main:
            atomic.sync(folder.metrics_file)
        if self._saved[0] != step:
            facts = {
                "guard": scaler.as_saved(),
                "settings": fixed_settings(self._config),
                "replicas": self._save_replicas(step) if self._engine.replicas_differ else None,
            }
            training = self._training(step, eval_loss)
            path = folder.checkpoint_path(step)
            checkpoint.save_checkpoint(path, self._engine, self._description, training, self._unused, facts)
            if self._unused:  # they may have come from an older checkpoint, which is about to be removed
                self._unused = checkpoint.open_tensors(path, self._unused)
            self._due_at = time.monotonic() + save_interval_seconds(self._config.saving, time.monotonic() - started)
        elif self._comm.is_main:  # only its score is new
            folder.score_checkpoint(step, eval_loss)
        self._saved = step, eval_loss

    def save_result(self, step: int, eval_loss: float | None) -> None:
        training = self._training(step, eval_loss)
        checkpoint.save_result(self._folder.model_folder, self._engine, self._description, training, self._unused)

    def rotate(self, keep: int, step: int) -> None:
        folder, comm, names = self._folder, self._comm, None
        if comm.is_main:
            folder.rotate(keep, step)
            names = [(each.manifest["replicas"] or {}).get("name") for each in folder.checkpoints()]
        names = comm.broadcast_object(names)
        for worker, path in folder.replicas():
            is_left_over = comm.is_main and worker >= len(comm.world)  # from a run on more workers
            if path.name not in names and (worker == comm.world.rank or is_left_over):
                atomic.discard(path)

    def _save_replicas(self, step: int) -> dict[str, Any]:
        """Returns what the checkpoint's manifest must say of them."""
        world = self._comm.world
        # The name ties the workers' files to this very checkpoint, not to another of the same step.
        name = self._comm.broadcast_object(f"{self._folder.checkpoint_path(step).name}-{secrets.token_hex(4)}")
        checkpoint.save_replica(path := self._folder.replica_path(world.rank, name), self._engine)
        return {"name": name, "layout": self._layout, "checksums": world.all_gather_object(checksums(path))}

    def _training(self, step: int, eval_loss: float | None) -> TrainingMetadata:
        return TrainingMetadata(
            base_model="" if self._config.model.from_scratch else str(self._config.job.model),
            base_revision=self._base_revision,
            format="chat" if self._setup.corpus.is_chat else "text",
            step=step,
            eval_loss=eval_loss,
        )
