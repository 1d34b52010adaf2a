"""Loads a model's weights from its files, a tensor at a time, or draws them at random."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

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
    load_torch_file,
    some_of,
    take_readers,
    unused_names,
)
from shoestring.modeling.quantized import dequantized, read_quantization
from shoestring.modeling.resolve import ModelSource
from shoestring.terminal import note

_WEIGHT_FILES = [f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
_LFS_POINTER = b"version https://git-lfs"  # A clone holds this where Git LFS is not installed.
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
    """Returns the model in RAM, with embeddings for at least `vocabulary` tokens.

    Given an empty `lazy_weights`, it may leave its blocks' weights on the disk, and fills in the way to read each.
    """
    with torch.random.fork_rng(devices=[]), loading("weights of", source.name):
        torch.default_generator.manual_seed(seed)
        readers: Readers = {}
        if source.settings.from_scratch:
            with ParallelInit():
                model = from_config(source.config, dtype)
        else:
            parts = []
            for part_source in source.parts():
                part, part_readers = _load_part(part_source, dtype, defer=lazy_weights is not None)
                parts.append(part)
                readers |= part_readers
            model = source.join(parts)
        grow_embeddings(model, vocabulary)
        path = hub.fetch_optional(source.home, source.revision, "generation_config.json") if source.home else None
        if path:
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    if source.settings.router_loss and not RouterAuxLoss(model, source.settings.router_loss).weight:
        note(f"--router-loss changes nothing, since transformers has no balancing loss for {source.name}.")
    if lazy_weights is not None:
        lazy_weights |= {name: readers[weight] for name, weight in model.named_parameters() if weight in readers}
    return model


def streams(source: ModelSource) -> bool:
    """Whether its blocks can be expected to stay on the disk until they are needed."""
    return not source.settings.from_scratch and not any(part.has_other_layout for part in source.parts())


def unused_tensors(source: ModelSource, dtype: torch.dtype) -> dict[str, LazyTensor]:
    """Returns the checkpoint's weights that the model has no place for, such as its multi-token prediction layers.

    They keep their published names, and quantized ones are given as `dtype`. Only the files' headers are read.
    """
    if source.settings.from_scratch or source.guide or source.has_other_layout:
        return {}
    with loading("weights of", source.name):
        meta = meta_model(source.config)
        tensors = _tensors(source, meta, dtype)
    return {name: tensors[name] for name in unused_names(meta, tensors)}


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    file = safe_open(path, framework="pt", backend="pread")
    tensors = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)  # Reading through it is several times slower than `get_tensor`.
        dtype = _SAFETENSORS_DTYPES.get(header.get_dtype())
        like = torch.empty(header.get_shape(), dtype=dtype, device="meta") if dtype else None
        tensors[name] = LazyTensor(partial(file.get_tensor, name), like)
    return tensors


def _load_part(source: ModelSource, dtype: torch.dtype, defer: bool) -> tuple[PreTrainedModel, Readers]:
    """Loads one transformers model. With `defer`, its blocks' weights are placeholders, each with a reader."""
    meta = meta_model(source.config)
    tensors = _tensors(source, meta, dtype)
    check_float_weights(source.name, meta, tensors)
    # Given a folder, transformers maps its files, and every page then counts as a second copy until the last is read.
    try:
        with no_progress_bars():
            model, report = type(meta).from_pretrained(
                None,
                config=for_training(source.config),
                state_dict=deferred(tensors, meta) if defer else tensors,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # Or it would download code from the Hub, wherever `kernels` is installed.
            )
    except RuntimeError:
        if not defer:
            raise
        return _load_part(source, dtype, defer=False)  # This family's loading looks at the values.
    check_tensors_match(source.name, model, meta, report, has_own_config=not source.has_other_layout)
    unused = unused_names(meta, tensors)
    if unused:
        note(f"{source.name} has tensors that transformers neither runs nor trains: {some_of(unused)}.")
    if "adapter_config.json" in hub.list_files(source.name, source.revision):
        note(f"{source.name} also holds an adapter, which is not applied. To use it, merge it and name the result.")
    choose_attention(model)
    return model, take_readers(model)


def _tensors(source: ModelSource, meta: PreTrainedModel, dtype: torch.dtype) -> Mapping[str, Any]:
    if source.has_other_layout:
        return source.read_other_layout(meta)
    quantization = read_quantization(source.name, source.revision)
    tensors: dict[str, LazyTensor] = {}
    for path in _weight_files(source):
        tensors |= _open_lazily(path)
    return dequantized(tensors, quantization, dtype, source.name)


def _weight_files(source: ModelSource) -> list[Path]:
    found = hub.fetch(source.name, source.revision, *_WEIGHT_FILES)
    if not found:
        raise UserError(f"{source.name} has no weights. To start from random ones, add --from-scratch.")
    if found.suffix != ".json":
        return [found]
    with loading("file", str(found), Exception):
        shards = json.loads(found.read_bytes())["weight_map"].values()
    return [hub.fetch_required(source.name, source.revision, shard) for shard in sorted(set(shards))]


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
