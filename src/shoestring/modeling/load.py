"""Loading a model's weights from its files, a tensor at a time."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from shoestring.contrib import legacy_checkpoints
from shoestring.contrib.legacy_checkpoints import load_torch_file
from shoestring.errors import UserError
from shoestring.modeling import hub
from shoestring.modeling.attention import choose_attention
from shoestring.modeling.build import ParallelInit, for_training, from_config, grow_embeddings, meta_model
from shoestring.modeling.hub import loading, no_progress_bars
from shoestring.modeling.layered import RouterAuxLoss
from shoestring.modeling.lazy_load import (
    LazyTensor,
    LazyWeights,
    Reader,
    check_float_weights,
    check_tensors_match,
    deferred,
    some_of,
    take_readers,
    unused_names,
)
from shoestring.modeling.quantized import dequantized, read_quantization
from shoestring.modeling.resolve import ModelSource
from shoestring.models.chunked import ChunkedForCausalLM
from shoestring.models.h3 import published
from shoestring.terminal import note

_WEIGHT_FILES = [f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_LFS_POINTER = b"version https://git-lfs"  # what a clone holds where Git LFS is not installed
_SAFETENSORS_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
}

Readers = dict[nn.Parameter, Reader]


def load_model(
    source: ModelSource, dtype: torch.dtype, vocabulary: int = 0, seed: int = 0, lazy_weights: LazyWeights | None = None
) -> PreTrainedModel:
    """The model in RAM, with embeddings for at least `vocabulary` tokens.

    Given `lazy_weights`, it may leave its blocks' weights on the disk, and put there the way to read each.
    """
    with torch.random.fork_rng(devices=[]), loading("weights of", source.name):
        torch.default_generator.manual_seed(seed)
        readers: Readers = {}
        if source.settings.from_scratch:
            with ParallelInit():
                model = from_config(source.config, dtype)
        else:
            model, readers = _pretrained(source, dtype, defer=lazy_weights is not None)
        grow_embeddings(model, vocabulary)
        if source.home and (path := hub.fetch_optional(source.home, source.revision, "generation_config.json")):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    if source.settings.router_loss and not RouterAuxLoss(model, source.settings.router_loss).weight:
        note(f"--router-loss changes nothing, since transformers has no balancing loss for {source.name}.")
    if lazy_weights is not None:
        lazy_weights |= {name: readers[weight] for name, weight in model.named_parameters() if weight in readers}
    return model


def streams(source: ModelSource) -> bool:
    """Whether its blocks can be expected to stay on the disk until they are needed."""
    is_whole = source.settings.from_scratch or source.files or source.h3_file
    return not is_whole and (source.guide is None or streams(source.guide))


def unused_tensors(source: ModelSource, dtype: torch.dtype) -> dict[str, LazyTensor]:
    """The checkpoint's weights that the model has no place for, such as its multi-token prediction layers.

    They keep their published names, and quantized ones are given as `dtype`. Only the files' headers are read.
    """
    if source.settings.from_scratch or source.guide or source.files or source.h3_file:
        return {}
    with loading("weights of", source.name):
        blank = meta_model(source.config)
        tensors = _tensors(source, blank, dtype)
    return {name: tensors[name] for name in unused_names(blank, tensors)}


def _pretrained(source: ModelSource, dtype: torch.dtype, defer: bool) -> tuple[PreTrainedModel, Readers]:
    if source.guide:
        halves = source.guide, replace(source, config=source.config.small, guide=None)
        (large, large_readers), (small, small_readers) = (_pretrained(half, dtype, defer) for half in halves)
        return ChunkedForCausalLM(for_training(source.config), large, small), large_readers | small_readers
    blank = meta_model(source.config)
    tensors = _tensors(source, blank, dtype)
    check_float_weights(source.name, blank, tensors)
    # Given a folder, transformers maps its files, and every page then counts as a second copy until the last is read.
    try:
        with no_progress_bars():
            model, report = type(blank).from_pretrained(
                None,
                config=for_training(source.config),
                state_dict=deferred(tensors, blank) if defer else tensors,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # or it would download code from the Hub, wherever `kernels` is installed
            )
    except RuntimeError:
        if not defer:
            raise
        return _pretrained(source, dtype, defer=False)  # this family's loading looks at the values
    check_tensors_match(source.name, model, blank, report, has_own_config=not (source.files or source.h3_file))
    if unused := unused_names(blank, tensors):
        note(f"{source.name} has tensors that transformers neither runs nor trains: {some_of(unused)}.")
    if "adapter_config.json" in hub.list_files(source.name, source.revision):
        note(f"{source.name} also holds an adapter, which is not applied. To use it, merge it and name the result.")
    choose_attention(model)
    return model, take_readers(model)


def _tensors(source: ModelSource, blank: PreTrainedModel, dtype: torch.dtype) -> dict[str, Any]:
    if source.files:
        return legacy_checkpoints.read(source.files, blank)
    if file := source.h3_file:
        return published.read(Path(file) if Path(source.name).exists() else _required(source, file))
    quantization = read_quantization(source.name, source.revision)
    tensors: dict[str, LazyTensor] = {}
    for path in _weight_files(source):
        tensors |= _open_lazily(path)
    return dequantized(tensors, quantization, dtype, source.name)


def _weight_files(source: ModelSource) -> list[Path]:
    if not (found := hub.fetch(source.name, source.revision, *_WEIGHT_FILES)):
        raise UserError(f"{source.name} has no weights. To start from random ones, add --from-scratch.")
    if found.suffix != ".json":
        return [found]
    with loading("file", str(found), Exception):
        shards = json.loads(found.read_bytes())["weight_map"].values()
    return [_required(source, shard) for shard in sorted(set(shards))]


def _required(source: ModelSource, file: str) -> Path:
    if not (path := hub.fetch(source.name, source.revision, file)):
        raise UserError(f"{source.name} is not whole: it has no {file}.")
    return path


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    file = safe_open(path, framework="pt", backend="pread")
    tensors = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)  # reading through it is several times slower than `get_tensor`
        dtype = _SAFETENSORS_DTYPES.get(header.get_dtype())
        like = torch.empty(header.get_shape(), dtype=dtype, device="meta") if dtype else None
        tensors[name] = LazyTensor(partial(file.get_tensor, name), like)
    return tensors


def _open_lazily(path: Path) -> dict[str, LazyTensor]:
    if path.suffix != ".safetensors":
        mapped = load_torch_file(path, path, mmap=True).items()
        return {
            name: LazyTensor(each.detach, each.to("meta")) for name, each in mapped if isinstance(each, torch.Tensor)
        }
    try:
        return open_safetensors(path)
    except (SafetensorError, RuntimeError) as error:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UserError(f"{path} is only a pointer to the weights. In its folder, run: git lfs pull") from None
        raise UserError(f"{path} is damaged: {error}") from error
