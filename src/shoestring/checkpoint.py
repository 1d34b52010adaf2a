"""Saving an engine as a checkpoint or as the result, and restoring it. Every worker calls these.

Whole tensors come to the first worker a file at a time, so a checkpoint is the same for any number of workers and needs
no shared disk.
"""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from shoestring import atomic
from shoestring.engine.engine import Engine
from shoestring.errors import ShoestringError
from shoestring.models import save
from shoestring.models.deferring import LazyTensor
from shoestring.models.description import Description, TrainingMetadata
from shoestring.models.load import open_safetensors
from shoestring.optim.formats import derive_seed
from shoestring.planning.cost import CHECKPOINT_FILE_BYTES
from shoestring.run_folder import FORMAT_VERSION, MANIFEST, Checkpoint, checksums
from shoestring.terminal import size

Shards = Iterator[dict[str, Tensor]]


def save_checkpoint(
    path: Path,
    engine: Engine,
    description: Description,
    training: TrainingMetadata,
    unused: Mapping[str, LazyTensor],
    facts: Mapping[str, Any],
) -> None:
    """Where the replicas differ, it holds the mean of their weights and the first one's optimizer state."""
    weights, state = engine.params.model_shapes, engine.params.state_shapes
    mean_seed = mean_seed_at(training.step) if engine.replicas_differ else None
    weight_files, state_files = _files(weights), _files(state)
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
    weights = engine.params.model_shapes
    files = save.published_files(weights)
    with _collecting(engine, files, None) as shards:
        if engine.comm.is_main:
            with _new_folder(path, weights) as folder:
                description.write(folder, training)
                save.write_shards(folder, engine.layered.model, shards, len(files), unused)


def restore(checkpoint: Checkpoint, engine: Engine, with_weights: bool) -> None:
    """The first worker reads, and hands out. A model that was loaded from the checkpoint has its weights already."""
    params, comm = engine.params, engine.comm
    for folder, shapes in {
        "optimizer": params.state_shapes,
        "": params.model_shapes if with_weights else {},
    }.items():
        with comm.raise_on_all_ranks():
            tensors = open_tensors(checkpoint.path / folder, shapes) if comm.is_main else {}
        for name, like in shapes.items():
            whole = tensors[name].read() if comm.is_main else torch.empty(like.shape, dtype=like.dtype)
            comm.world.broadcast(whole.view(-1).view(torch.uint8))
            params.load_full_tensor(name, whole)


def save_replica(path: Path, engine: Engine) -> None:
    """What only this worker knows, on its own disk: sending it would cost more than training does."""
    shapes, tensor_named = _replica_tensors(engine)
    files = _files(shapes)
    with engine.comm.raise_on_all_ranks(), _new_folder(path, shapes) as folder:
        save.write_files(folder, ({name: tensor_named(name) for name in names} for names in files), len(files))


def restore_replica(path: Path, engine: Engine, written: Mapping[str, int]) -> bool:
    """False, with nothing changed, unless every worker finds its own."""
    (shapes, tensor_named), saved = _replica_tensors(engine), {}
    with suppress(ShoestringError):
        saved = open_tensors(path, shapes) if checksums(path) == written else {}
    if not all(engine.comm.world.all_gather_object(bool(saved))):
        return False
    for name in shapes:
        tensor_named(name).copy_(saved[name].read())
    engine.replicas_differ = True
    return True


def mean_seed_at(step: int) -> int:
    return derive_seed(step, "mean")


def _replica_tensors(engine: Engine) -> tuple[dict[str, Tensor], Callable[[str], Tensor]]:
    """Their shapes, and a way to each."""
    exchanged = engine.exchange.tensors() if engine.exchange else {}

    def tensor_named(name: str) -> Tensor:
        return exchanged[name] if name in exchanged else engine.params.local_tensor(name)

    return {name: tensor_named(name).to("meta") for name in (*engine.params.local_names(), *exchanged)}, tensor_named


def _files(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    return list(map(list, save.in_shards(({name: tensor} for name, tensor in tensors.items()), CHECKPOINT_FILE_BYTES)))


@contextmanager
def _collecting(engine: Engine, files: list[list[str]], mean_seed: int | None) -> Iterator[Shards]:
    """Yields each file's tensors in turn. The workers stay in step even if the first one fails to write them."""
    buffers = dict(engine.layered.model.named_buffers())  # a mask among them may hold infinities
    collected = ({name: engine.params.full_tensor(name, mean_seed) for name in names} for names in files)

    def checked() -> Shards:
        for shard in collected:
            save.check_finite({name: tensor for name, tensor in shard.items() if name not in buffers})
            yield shard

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
