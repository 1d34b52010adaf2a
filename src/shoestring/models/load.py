"""Loading a model's weights from its files, a tensor at a time."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from shoestring.errors import UserError
from shoestring.models import formats, hub
from shoestring.models.attention import choose_attention
from shoestring.models.build import for_training, from_config, grow_embeddings, skeleton
from shoestring.models.chunked import ChunkedForCausalLM
from shoestring.models.deferring import Reader, Stored, Unread, deferred, take_readers
from shoestring.models.failures import loading, no_progress_bars
from shoestring.models.formats.files import load_torch_file
from shoestring.models.h3 import published
from shoestring.models.random_start import DrawingInParallel
from shoestring.models.source import Source

_WEIGHT_FILES = [f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_LFS_POINTER = b"version https://git-lfs"  # what a clone holds where Git LFS is not installed
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}  # as safetensors names them

Readers = dict[nn.Parameter, Reader]


def load_model(
    source: Source, dtype: torch.dtype, vocabulary: int = 0, seed: int = 0, unread: Unread | None = None
) -> PreTrainedModel:
    """The model in RAM, with embeddings for at least `vocabulary` tokens.

    Given `unread`, it may leave its blocks' weights on the disk, and put there the way to read each.
    """
    with torch.random.fork_rng(devices=[]), loading("weights of", source.name):
        torch.default_generator.manual_seed(seed)
        readers: Readers = {}
        if source.settings.from_scratch:
            with DrawingInParallel():
                model = from_config(source.config, dtype)
        else:
            model, readers = _pretrained(source, dtype, defer=unread is not None)
        grow_embeddings(model, vocabulary)
        if source.home and (path := hub.fetch_optional(source.home, source.revision, "generation_config.json")):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    if unread is not None:
        unread |= {name: readers[weight] for name, weight in model.named_parameters() if weight in readers}
    return model


def streams(source: Source) -> bool:
    """Whether its blocks can be expected to stay on the disk until they are needed."""
    is_whole = source.settings.from_scratch or source.files or source.h3_file
    return not is_whole and (source.guide is None or streams(source.guide))


def _pretrained(source: Source, dtype: torch.dtype, defer: bool) -> tuple[PreTrainedModel, Readers]:
    if source.guide:
        halves = source.guide, replace(source, config=source.config.small, guide=None)
        (large, large_readers), (small, small_readers) = (_pretrained(half, dtype, defer) for half in halves)
        return ChunkedForCausalLM(for_training(source.config), large, small), large_readers | small_readers
    blank = skeleton(source.config)
    tensors = _tensors(source, blank)
    # Given a folder, transformers maps its files, and every page then counts as a second copy until the last is read.
    try:
        with no_progress_bars():
            model, report = type(blank).from_pretrained(
                None,
                config=for_training(source.config),
                state_dict=deferred(tensors) if defer else tensors,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # or it would download code from the Hub, wherever `kernels` is installed
            )
    except RuntimeError:
        if not defer:
            raise
        return _pretrained(source, dtype, defer=False)  # this family's loading looks at the values
    _refuse_mismatch(source, model, blank, report)
    choose_attention(model)
    return model, take_readers(model)


def _refuse_mismatch(source: Source, model: PreTrainedModel, blank: PreTrainedModel, report: dict[str, Any]) -> None:
    known = dict(blank.named_parameters()).keys()
    unfilled = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    if unfilled:
        raise UserError(
            f"The weights of {source.name} do not match its config: {len(unfilled)} tensors, such as {unfilled[0]}, "
            "are missing or have another shape. For random weights, add --from-scratch."
        )
    # transformers unties them in silence, and the head would then belong to no stage and never train.
    if untied := dict(model.named_parameters()).keys() - known:
        raise UserError(
            f"The config of {source.name} ties {min(untied)} to the embeddings, but their values differ. "
            'Set "tie_word_embeddings": false in its config.json.'
        )
    # These come without a config, so what is left over shows that the one in use is another model's.
    if (source.files or source.h3_file) and (unused := sorted(report["unexpected_keys"])):
        raise UserError(f"{source.name} holds {len(unused)} tensors that its config has no place for: {unused[0]}.")
    # Some models are published with one more block, for predicting further ahead.
    parts = (re.split(r"\.(\d+)\.", name, maxsplit=1) for name in report["unexpected_keys"])
    extra = {part[1] for part in parts if len(part) == 3 and f"{part[0]}.0.{part[2]}" in known}
    if len(extra) > (not source.settings.architecture):
        raise UserError(f"The weights of {source.name} do not match its config: they have {len(extra)} more blocks.")


def _tensors(source: Source, blank: PreTrainedModel) -> dict[str, Any]:
    if source.files:
        return formats.read(source.files, blank)
    if file := source.h3_file:
        return published.read(Path(file) if Path(source.name).exists() else _required(source, file))
    return {name: tensor for path in _weight_files(source) for name, tensor in _open_lazily(path).items()}


def _weight_files(source: Source) -> list[Path]:
    if not (found := hub.fetch(source.name, source.revision, *_WEIGHT_FILES)):
        raise UserError(f"{source.name} has no weights. To start from random ones, add --from-scratch.")
    if found.suffix != ".json":
        return [found]
    with loading("file", str(found), Exception):
        shards = json.loads(found.read_bytes())["weight_map"].values()
    return [_required(source, shard) for shard in sorted(set(shards))]


def _required(source: Source, file: str) -> Path:
    if not (path := hub.fetch(source.name, source.revision, file)):
        raise UserError(f"{source.name} is not whole: it has no {file}.")
    return path


def open_safetensors(path: Path) -> dict[str, Stored]:
    file, tensors = safe_open(path, framework="pt", backend="pread"), {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)  # reading through it is several times slower than `get_tensor`
        dtype = _FLOATS.get(header.get_dtype())
        like = torch.empty(header.get_shape(), dtype=dtype, device="meta") if dtype else None
        tensors[name] = Stored(partial(file.get_tensor, name), like)
    return tensors


def _open_lazily(path: Path) -> dict[str, Stored]:
    if path.suffix != ".safetensors":
        mapped = load_torch_file(path, path, mmap=True).items()
        return {name: Stored(each.detach, each.to("meta")) for name, each in mapped if isinstance(each, torch.Tensor)}
    try:
        return open_safetensors(path)
    except (SafetensorError, RuntimeError) as error:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UserError(f"{path} is only a pointer to the weights. In its folder, run: git lfs pull") from None
        raise UserError(f"{path} is damaged: {error}") from error
