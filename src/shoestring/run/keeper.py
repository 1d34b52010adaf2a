"""A run's checkpoints: writing them, rotating them, and putting an engine back where one left it."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from shoestring import atomic, checkpoint
from shoestring.config.sections import Saving
from shoestring.engine.engine import Engine
from shoestring.models.save import Training
from shoestring.run_folder import Checkpoint, RunFolder, checksums
from shoestring.terminal import note


class Keeper:
    """Every worker calls `restore`, `save` and `rotate`."""

    def __init__(self, folder: RunFolder, engine: Engine, tokenizer: PreTrainedTokenizerBase, saving: Saving) -> None:
        self._folder, self._engine, self._tokenizer, self._saving = folder, engine, tokenizer, saving
        self._crew, self._layout = engine.crew, [engine.plan.replicas, *engine.plan.stage_starts]
        self._saved: tuple[int, float | None] = (0, None)  # the step and its held-out loss
        self._saved_at = time.monotonic()

    def restore(self, saved: Checkpoint, has_weights: bool) -> None:
        self._saved, replicas = (saved.step, saved.eval_loss), saved.manifest["replicas"]
        if replicas and replicas["layout"] == self._layout:
            rank = self._crew.everyone.index
            if checkpoint.restore_replica(
                self._folder.replica_path(rank, replicas["name"]), self._engine, replicas["checksums"][rank]
            ):
                return
            note("A worker's own state is missing or damaged, so this starts from the replicas' mean.")
        elif replicas:
            note(
                f"The workers are laid out anew, so this starts from the {replicas['layout'][0]} saved replicas' mean."
            )
        checkpoint.restore(saved, self._engine, with_weights=not has_weights)

    def is_due(self, step: int, eval_loss: float | None) -> bool:
        saving = self._saving
        if not saving.keep:
            return False
        if saving.save_every and step % saving.save_every == 0:
            return True
        if eval_loss is not None:
            best = self._folder.best_checkpoint()
            if best is None or eval_loss < (best.eval_loss or 0.0):
                return True
        return time.monotonic() - self._saved_at > saving.save_interval

    def save(self, training: Training, facts: Mapping[str, Any]) -> None:
        folder, crew, step = self._folder, self._crew, training.step
        if step == 0 or self._saved == (step, training.eval_loss):
            return
        if crew.leads:
            atomic.sync(folder.metrics_file)
        if self._saved[0] != step:
            replicas = None
            if self._engine.replicas_differ:
                # The name ties the workers' files to this very checkpoint, not to another of the same step.
                name = crew.from_leader(f"{folder.checkpoint_path(step).name}-{secrets.token_hex(4)}")
                checkpoint.save_replica(path := folder.replica_path(crew.everyone.index, name), self._engine)
                replicas = {"name": name, "layout": self._layout, "checksums": crew.everyone.share(checksums(path))}
            facts = {**facts, "replicas": replicas}
            checkpoint.save_checkpoint(folder.checkpoint_path(step), self._engine, self._tokenizer, training, facts)
        elif crew.leads:  # only its score is new
            folder.score_checkpoint(step, training.eval_loss)
        self._saved, self._saved_at = (step, training.eval_loss), time.monotonic()

    def rotate(self, keep: int, step: int) -> None:
        names = None
        if self._crew.leads:
            self._folder.rotate(keep, step)
            names = [(each.manifest["replicas"] or {}).get("name") for each in self._folder.checkpoints()]
        names = self._crew.from_leader(names)
        ranks = f"worker-{self._crew.everyone.index}", *(f"worker-{rank}" for rank in range(len(self._crew.everyone)))
        for path in list(self._folder.path.glob("replicas/worker-*/*step-*")):
            is_left_over = path.parent.name not in ranks and self._crew.leads  # from a run on more workers
            if path.name not in names and (path.parent.name == ranks[0] or is_left_over):
                atomic.discard(path)
