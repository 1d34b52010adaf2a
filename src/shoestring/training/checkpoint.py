"""Saving an engine as a checkpoint or as the result, and restoring it. Every rank calls all of this.

Whole tensors come to the first rank a file at a time, so a checkpoint is the same for any number of ranks, needs no
shared disk, and never takes a second copy of the model in RAM.
"""

import json
import secrets
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from shoestring import atomic
from shoestring.engine.engine import Engine
from shoestring.errors import ShoestringError
from shoestring.modeling import save
from shoestring.modeling.lazy_load import LazyTensor
from shoestring.modeling.load import open_safetensors, unused_tensors
from shoestring.modeling.save import Description, TrainingMetadata, describe
from shoestring.optim.quantize import derive_seed
from shoestring.optim.schedule import LossScaler
from shoestring.planner.memory import CHECKPOINT_FILE_BYTES
from shoestring.planner.plan import STORED_DTYPES
from shoestring.run_dir import FORMAT_VERSION, MANIFEST, Checkpoint, RunFolder, checksums
from shoestring.terminal import note, size
from shoestring.training.checks import save_interval_seconds
from shoestring.training.evaluate import Evaluation
from shoestring.training.resume import fixed_settings, portable
from shoestring.training.setup import RunContext

Shards = Iterator[dict[str, Tensor]]


class CheckpointManager:
    """Decides when a run's checkpoints are due, and writes, rotates and restores them."""

    def __init__(self, context: RunContext, engine: Engine, folder: RunFolder, base_revision: str | None) -> None:
        self._context = context
        self._engine = engine
        self._folder = folder
        self._base_revision = base_revision
        self._config = portable(context.config)
        self._comm = engine.comm
        self._layout = [engine.plan.replicas, *engine.plan.stage_starts]
        self._saved_step = 0
        self._saved_eval_loss: float | None = None
        self._due_at = time.monotonic() + save_interval_seconds(self._config.saving)
        # Only the first rank writes these: the files beside the weights, and tensors that the model never runs.
        self._description = Description({}, {})
        self._unused: Mapping[str, LazyTensor] = {}
        with self._comm.raise_on_all_ranks():
            if self._comm.is_main:
                dtype = STORED_DTYPES[engine.plan.precision]
                self._description = describe(context.source, engine.layered.model, context.tokenizer, dtype)
                self._unused = unused_tensors(context.source, dtype)

    def restore(self, saved: Checkpoint, same_weights: bool) -> None:
        """Gives the engine a checkpoint's state. `same_weights` is whether all ranks have loaded the same model."""
        self._saved_step = saved.step
        self._saved_eval_loss = saved.eval_loss
        replicas = saved.manifest["replicas"]
        if replicas and replicas["layout"] == self._layout:
            rank = self._comm.world.rank
            path = self._folder.replica_path(rank, replicas["name"])
            with self._engine.malloc.low_memory():
                if restore_replica(path, self._engine, replicas["checksums"][rank]):
                    return
            note("A worker's own state is missing or damaged, so this starts from the replicas' mean.")
        elif replicas:
            count = replicas["layout"][0]
            note(f"The workers are laid out anew, so this starts from the {count} saved replicas' mean.")
        # Another machine may have loaded the base model, or a checkpoint of another run at that path.
        from_checkpoint = all(self._comm.world.all_gather_object(Path(self._context.source.name) == saved.path))
        with self._engine.malloc.low_memory():
            restore(saved, self._engine, with_weights=not (same_weights and from_checkpoint))

    def clearly_better_than(self, last: Evaluation, step: int) -> Checkpoint | None:
        """Returns the best checkpoint, if it is whole and the weights of `step` score clearly worse."""
        manifest = None
        with self._comm.raise_on_all_ranks():
            best = self._folder.best_checkpoint() if self._comm.is_main else None
            if best and best.step < step and last.is_clearly_above(best.eval_loss or 0.0) and best.is_intact():
                manifest = best.manifest
        return self._folder.checkpoint_of(self._comm.broadcast_object(manifest))

    def load_weights(self, saved: Checkpoint) -> None:
        """Gives every replica a checkpoint's weights."""
        with self._engine.malloc.low_memory():
            restore(saved, self._engine, with_weights=True)

    def is_due(self, step: int, eval_loss: float | None) -> bool:
        """Whether to save after this step: by its number, for a new best loss, or by time. Only the first rank asks."""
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
        """Writes the checkpoint of this step or, if it is there already, adds its held-out loss."""
        folder = self._folder
        started = time.monotonic()
        if step == 0 or (step == self._saved_step and eval_loss == self._saved_eval_loss):
            return
        if self._comm.is_main:
            atomic.sync(folder.metrics_file)
        if step != self._saved_step:
            facts = {
                "guard": scaler.as_saved(),
                "settings": fixed_settings(self._config),
                "replicas": self._save_replicas(step) if self._engine.replicas_differ else None,
            }
            training = self._training(step, eval_loss)
            path = folder.checkpoint_path(step)
            save_checkpoint(path, self._engine, self._description, training, self._unused, facts)
            # These may have been read from an older checkpoint, which is about to be removed.
            if self._unused:
                self._unused = open_tensors(path, self._unused)
            self._due_at = time.monotonic() + save_interval_seconds(self._config.saving, time.monotonic() - started)
        elif self._comm.is_main:
            folder.score_checkpoint(step, eval_loss)
        self._saved_step = step
        self._saved_eval_loss = eval_loss

    def save_result(self, step: int, eval_loss: float | None) -> None:
        training = self._training(step, eval_loss)
        path = self._folder.model_folder
        set_aside_before = set(path.glob("*.previous*"))
        save_result(path, self._engine, self._description, training, self._unused)
        for file in sorted(set(path.glob("*.previous*")) - set_aside_before):
            note(f"{file.with_suffix('')} was written anew. As it was before, it is now {file.name}.")

    def rotate(self, keep: int, step: int) -> None:
        """Removes old checkpoints, and then the replicas' own states that no remaining checkpoint names."""
        folder = self._folder
        comm = self._comm
        names = None
        with comm.raise_on_all_ranks():
            if comm.is_main:
                folder.rotate(keep, step)
                names = [(each.manifest["replicas"] or {}).get("name") for each in folder.checkpoints()]
        names = comm.broadcast_object(names)
        for rank, path in folder.replicas():
            # The first rank also clears up after ranks that only an earlier, larger layout had.
            is_left_over = comm.is_main and rank >= len(comm.world)
            if path.name not in names and (rank == comm.world.rank or is_left_over):
                atomic.discard(path)

    def _save_replicas(self, step: int) -> dict[str, Any]:
        """Returns what the checkpoint's manifest must say of them."""
        world = self._comm.world
        # The name ties the ranks' files to this very checkpoint, not to another of the same step.
        name = self._comm.broadcast_object(f"{self._folder.checkpoint_path(step).name}-{secrets.token_hex(4)}")
        path = self._folder.replica_path(world.rank, name)
        save_replica(path, self._engine)
        return {"name": name, "layout": self._layout, "checksums": world.all_gather_object(checksums(path))}

    def _training(self, step: int, eval_loss: float | None) -> TrainingMetadata:
        return TrainingMetadata(
            base_model="" if self._config.model.from_scratch else str(self._config.job.model),
            base_revision=self._base_revision,
            format="chat" if self._context.corpus.is_chat else "text",
            step=step,
            eval_loss=eval_loss,
        )


def save_checkpoint(
    path: Path,
    engine: Engine,
    description: Description,
    training: TrainingMetadata,
    unused: Mapping[str, LazyTensor],
    facts: Mapping[str, Any],
) -> None:
    """Where the replicas differ, it holds the mean of their weights and the first one's optimizer state."""
    weights = engine.params.model_shapes
    state = engine.params.state_shapes
    mean_seed = mean_seed_at(training.step) if engine.replicas_differ else None
    weight_files = _files(weights)
    state_files = _files(state)
    with _collecting(engine, weight_files + state_files, mean_seed) as shards:
        if engine.comm.is_main:
            with _new_folder(path, weights | state) as folder:
                description.write(folder, training)
                save.write_files(folder, shards, len(weight_files), unused)
                save.write_files(folder / "optimizer", shards, len(state_files))
                _write_manifest(folder, {"step": training.step, "eval_loss": training.eval_loss, **facts})


def save_result(
    path: Path, engine: Engine, description: Description, training: TrainingMetadata, unused: Mapping[str, LazyTensor]
) -> None:
    """Writes model/, under the tensor names that the model's family is published with."""
    weights = engine.params.model_shapes
    files = save.published_files(weights)
    with _collecting(engine, files, None) as shards:
        if engine.comm.is_main:
            with _new_folder(path, weights) as folder:
                description.write(folder, training)
                save.write_shards(folder, engine.layered.model, shards, len(files), unused)


def restore(checkpoint: Checkpoint, engine: Engine, with_weights: bool) -> None:
    """Loads the optimizer's state. A model that was loaded from this checkpoint has its weights already."""
    _load_and_broadcast(checkpoint.path / "optimizer", engine.params.state_shapes, engine)
    if with_weights:
        _load_and_broadcast(checkpoint.path, engine.params.model_shapes, engine)


def _load_and_broadcast(folder: Path, shapes: Mapping[str, Tensor], engine: Engine) -> None:
    """The first rank reads each whole tensor, and every rank keeps its own part of it."""
    comm = engine.comm
    with comm.raise_on_all_ranks():
        tensors = open_tensors(folder, shapes) if comm.is_main else {}
    for name, like in shapes.items():
        whole = tensors[name].read() if comm.is_main else torch.empty(like.shape, dtype=like.dtype)
        # It travels as bytes, since gloo cannot send every type.
        comm.world.broadcast(whole.view(-1).view(torch.uint8))
        engine.params.load_full_tensor(name, whole)


def save_replica(path: Path, engine: Engine) -> None:
    """Saves what only this rank knows on its own disk, since sending it would cost more than training does."""
    shapes, tensor_named = engine.replica_state()
    files = _files(shapes)
    with engine.comm.raise_on_all_ranks(), _new_folder(path, shapes) as folder:
        save.write_files(folder, ({name: tensor_named(name) for name in names} for names in files), len(files))


def restore_replica(path: Path, engine: Engine, written: Mapping[str, int]) -> bool:
    """Loads this rank's own state. Returns False, with nothing changed, unless every rank finds its own."""
    shapes, _ = engine.replica_state()
    saved = {}
    with suppress(ShoestringError):
        saved = open_tensors(path, shapes) if checksums(path) == written else {}
    if not all(engine.comm.world.all_gather_object(bool(saved))):
        return False
    engine.load_replica_state(lambda name: saved[name].read())
    return True


def mean_seed_at(step: int) -> int:
    """Returns the seed with which the replicas' mean is rounded, so that a checkpoint and the result agree."""
    return derive_seed(step, "mean")


def _files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Returns the names of the tensors that go in each file."""
    singles = ({name: tensor} for name, tensor in tensors.items())
    return [list(shard) for shard in save.in_shards(singles, CHECKPOINT_FILE_BYTES)]


@contextmanager
def _collecting(engine: Engine, files: list[list[str]], mean_seed: int | None) -> Iterator[Shards]:
    """Yields each file's tensors in turn. The ranks stay in step even if the first one fails to write them."""
    # Buffers are not checked, since a mask among them may hold infinities.
    buffers = dict(engine.layered.model.named_buffers())
    collected = ({name: engine.params.full_tensor(name, mean_seed) for name in names} for names in files)

    def checked() -> Shards:
        for shard in collected:
            save.check_finite({name: tensor for name, tensor in shard.items() if name not in buffers})
            yield shard

    # Each tensor is gathered by all ranks together, so every rank must go through the ones that are left.
    with engine.comm.raise_on_all_ranks():
        try:
            yield checked()
        except ShoestringError:
            deque(collected, maxlen=0)
            raise
        deque(collected, maxlen=0)


@contextmanager
def _new_folder(path: Path, tensors: Mapping[str, Tensor]) -> Iterator[Path]:
    try:
        with atomic.new_folder(path) as folder:
            yield folder
    except Exception as error:
        # The Rust libraries report a failed write with no type of its own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        free_bytes = shutil.disk_usage(atomic.nearest_existing(path)).free
        raise ShoestringError(
            f"Could not write {path}: {getattr(error, 'strerror', None) or error}. It needs "
            f"{size(sum(tensor.nbytes for tensor in tensors.values()))}, and {size(free_bytes)} is free. "
            "Earlier checkpoints are whole: make room, then resume."
        ) from error


def _write_manifest(folder: Path, facts: Mapping[str, Any]) -> None:
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    manifest = {"format": FORMAT_VERSION, **facts, "files": sizes, "checksums": checksums(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def open_tensors(folder: Path, names: Iterable[str]) -> dict[str, Any]:
    try:
        found = {
            name: tensor
            for file in map(open_safetensors, folder.glob("*.safetensors"))
            for name, tensor in file.items()
        }
        return {name: found[name] for name in names}
    except (KeyError, OSError, SafetensorError) as error:
        raise ShoestringError(
            f"Cannot read {error} in {folder}. Move it away to resume from the one before."
        ) from error
