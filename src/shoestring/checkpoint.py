"""Saving an engine as a checkpoint or as the result, and restoring it.

Checkpoints use torch.distributed.checkpoint's safetensors storage, which holds no pickle. Tensors go to the disk from
where they live, a file at a time.
"""

import json
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from shoestring import atomic
from shoestring.engine.engine import Engine
from shoestring.errors import ShoestringError
from shoestring.models.save import (
    Training,
    in_shards,
    refuse_non_finite,
    without_ties,
    write_description,
    write_weights,
)
from shoestring.planning.cost import CHECKPOINT_FILE_BYTES
from shoestring.planning.plan import STORED_DTYPES
from shoestring.run_folder import FORMAT_VERSION, MANIFEST, Checkpoint
from shoestring.terminal import size


def save_checkpoint(
    path: Path, engine: Engine, tokenizer: PreTrainedTokenizerBase, training: Training, facts: Mapping[str, Any]
) -> None:
    weights, state = without_ties(engine.model_tensors()), engine.optimizer_tensors()
    with _new_model_folder(path, engine, tokenizer, training, weights | state) as folder:
        _write_tensors(folder, weights)
        _write_tensors(folder / "optimizer", state)
        files = {
            file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()
        }
        manifest = {"format": FORMAT_VERSION, "step": training.step, "eval_loss": training.eval_loss}
        (folder / MANIFEST).write_text(json.dumps({**manifest, **facts, "files": files}, indent=2))


def save_result(path: Path, engine: Engine, tokenizer: PreTrainedTokenizerBase, training: Training) -> None:
    weights = without_ties(engine.model_tensors())
    with _new_model_folder(path, engine, tokenizer, training, weights) as folder:
        write_weights(folder, engine.stack.model, weights)


def restore_optimizer(checkpoint: Checkpoint, engine: Engine) -> None:
    """The weights need no restoring: the engine's model is loaded from the checkpoint's folder."""
    reader = dcp.HuggingFaceStorageReader(str(checkpoint.path / "optimizer"))
    try:
        with _one_process():
            dcp.load(engine.optimizer_tensors(), storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        raise ShoestringError(
            f"Cannot read {checkpoint.path}: {_cause(error)}. Move it away to resume from the one before."
        ) from error


@contextmanager
def _new_model_folder(
    path: Path, engine: Engine, tokenizer: PreTrainedTokenizerBase, training: Training, tensors: Mapping[str, Tensor]
) -> Iterator[Path]:
    buffers = dict(engine.stack.model.named_buffers())  # a mask among them may hold infinities
    refuse_non_finite({name: tensor for name, tensor in tensors.items() if name not in buffers})
    try:
        with atomic.new_folder(path) as folder:
            write_description(folder, engine.stack.model, tokenizer, STORED_DTYPES[engine.plan.precision], training)
            yield folder
    except (Exception, dcp.CheckpointException) as error:
        if isinstance(cause := _cause(error), KeyboardInterrupt):
            raise cause from None
        # The Rust libraries report a failed write with no type of its own.
        if not isinstance(cause, OSError) and "os error" not in str(cause):
            raise
        free_bytes = shutil.disk_usage(next(parent for parent in path.absolute().parents if parent.exists())).free
        raise ShoestringError(
            f"Could not write {path}: {getattr(cause, 'strerror', None) or cause}. It needs "
            f"{size(sum(tensor.nbytes for tensor in tensors.values()))}, and {size(free_bytes)} is free. "
            "Earlier checkpoints are whole: make room, then resume."
        ) from error


def _write_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    files = in_shards(({name: tensor} for name, tensor in tensors.items()), CHECKPOINT_FILE_BYTES)
    numbers = {name: number for number, file in enumerate(files, 1) for name in file}
    with _one_process():
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), numbers), no_dist=True)


@contextmanager
def _one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        yield


def _cause(error: BaseException) -> BaseException:
    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
