"""Dequantizes checkpoints that are published in fp8 or MXFP4, a tensor at a time as they load.

Each quantized tensor and its scales become one lazy tensor of plain floats, under the name that an unquantized release
would give it. That happens before transformers sees them, so it renames and fuses them as it does any others.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shoestring.errors import UserError
from shoestring.modeling import hub
from shoestring.modeling.hub import loading
from shoestring.modeling.lazy_load import LazyTensor

# The keys of config.json that say how weights are quantized. A dequantized model's config must have neither.
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"

_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_USUAL_BLOCK = (128, 128)
_MX_BLOCK_VALUES = 32
# The four bits of an MXFP4 value are a sign and an index into these.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SLICE_VALUES = 2**18  # decoded at a time, so that no tensor is ever held whole in a wider type

# Scales of activations and of the attention cache. They serve only to compute in fp8, and change no weight.
_ACTIVATION_SCALE = re.compile(
    r"[._](input_scale|input_scale_ub|input_zero_point|output_scale|activation_scale|qscale_act)$"
    r"|(attn|attention|mixer|_proj)\.(q|k|v|kv|prob)_scale$"
)

Block = tuple[int, int]  # the rows and columns of a matrix that share a scale


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's config says of its weights."""

    method: str | None = None
    blocks: frozenset[Block] = frozenset({_USUAL_BLOCK})


def check_quantization(config: PreTrainedConfig, origin: str, commit: str | None) -> None:
    """Refuses a format that cannot be dequantized, before any weight is downloaded.

    Otherwise it changes `config` into that of the dequantized model.
    """
    quantization = _quantization_in(config.to_dict(), origin, commit)
    _remove_quantization_keys(config)
    # Such a config may name no type, as gpt-oss's does not, or the type of the quantized values.
    if quantization.method and (config.dtype is None or _is_fp8(config.dtype)):
        config.dtype = torch.bfloat16


def read_quantization(origin: str, commit: str | None) -> Quantization:
    """Reads the config that is published with the weights, which need not be the one that the model is built from."""
    return _quantization_in(_read_json(origin, commit, "config.json"), origin, commit)


def _remove_quantization_keys(config: PreTrainedConfig) -> None:
    for key in QUANTIZATION_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _remove_quantization_keys(part)


def _read_json(origin: str, commit: str | None, file: str) -> dict[str, Any]:
    path = hub.fetch_optional(origin, commit, file)
    if path is None:
        return {}
    with loading("file", str(path), Exception):
        return dict(json.loads(path.read_bytes()))


def _quantization_in(config: Mapping[str, Any], origin: str, commit: str | None) -> Quantization:
    parts = (config, config.get("text_config") or {})
    settings = next((part[key] for part in parts for key in QUANTIZATION_KEYS if part.get(key)), None)
    if settings is None:
        modelopt = _read_json(origin, commit, _MODELOPT_FILE)
        if not modelopt:
            return Quantization()
        settings = modelopt.get("quantization", modelopt)
    with loading("quantization settings of", origin, (AttributeError, KeyError, TypeError, ValueError)):
        return _understand(settings, config, origin)


def _understand(settings: Mapping[str, Any], config: Mapping[str, Any], origin: str) -> Quantization:
    method = "modelopt" if "quant_algo" in settings else settings.get("quant_method")
    match method:
        case "fp8":
            if "fp4" in (settings.get("expert_dtype"), config.get("expert_dtype")):
                raise _unsupported(origin, "fp8 with fp4 experts")
            rows, columns = settings.get("weight_block_size") or _USUAL_BLOCK
            return Quantization(method, frozenset({(rows, columns)}))
        case "fbgemm_fp8":
            return Quantization(method)
        case "mxfp4" if config.get("model_type") == "gpt_oss":
            return Quantization(method)
        case "compressed-tensors":
            return Quantization(method, _compressed_tensors_blocks(settings, origin))
        case "modelopt":
            algorithm = settings["quant_algo"]  # None if only the attention cache is quantized
            if algorithm and algorithm.upper() not in _MODELOPT_FP8:
                raise _unsupported(origin, f"ModelOpt's {algorithm}")
            return Quantization(method)
        case None if "load_in_4bit" in settings or "load_in_8bit" in settings:
            raise _unsupported(origin, "bitsandbytes")
        case None if "bits" in settings:
            raise _unsupported(origin, f"{settings['bits']} bits a weight")
        case _:
            raise _unsupported(origin, method or "a method that its config does not name")


def _compressed_tensors_blocks(settings: Mapping[str, Any], origin: str) -> frozenset[Block]:
    """It also refuses everything but plain float8 weights."""
    if settings.get("transform_config"):
        raise _unsupported(origin, "compressed-tensors and rotated weights")
    sparse_format = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        raise _unsupported(origin, f"compressed-tensors' {sparse_format}")
    blocks = set()
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights")
        if not weights:
            continue
        number_format = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if number_format != "float8":
            raise _unsupported(origin, f"compressed-tensors' {number_format}")
        if not weights.get("symmetric", True):
            raise _unsupported(origin, "compressed-tensors' asymmetric float8")
        if weights.get("block_structure"):
            rows, columns = weights["block_structure"]
            blocks.add((rows, columns))
        elif (weights.get("group_size") or 0) > 0:
            blocks.add((1, weights["group_size"]))
    return frozenset(blocks)


def _unsupported(origin: str, method: str) -> UserError:
    return UserError(
        f"{origin} is quantized with {method}, and only fp8 and gpt-oss's MXFP4 can be dequantized. "
        "Name the model that it was made from."
    )


def dequantized(
    tensors: Mapping[str, LazyTensor], quantization: Quantization, dtype: torch.dtype, origin: str
) -> dict[str, LazyTensor]:
    """Returns the tensors without their scales, and with the quantized ones as `dtype`. Nothing is read yet.

    Scales are looked for even if no config mentions them, since a repository may have lost the file that did.
    """
    plain = dict(tensors)
    for name, stored in tensors.items():
        if stored.like is None:
            continue
        if quantization.method == "mxfp4" and name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            scales = plain.pop(f"{weight}_scales", None)
            plain[weight] = _lazy_mxfp4(plain.pop(name), scales, dtype, f"{name} of {origin}")
        elif _is_fp8(stored.like.dtype):
            scale_name = next((each for each in _scale_names(name) if each in tensors), None)
            if scale_name:
                plain[name] = _lazy_fp8(stored, plain.pop(scale_name), quantization, dtype, f"{name} of {origin}")
    for name, stored in plain.items():
        # With no method named, fp8 values may be a plain cast. If they have scales under names that are unknown
        # here, the load is refused for those.
        if quantization.method and stored.like is not None and _is_fp8(stored.like.dtype):
            raise UserError(f"{name} of {origin} is stored in fp8, but its scales are missing.")
    if quantization.method or len(plain) < len(tensors):
        return {name: stored for name, stored in plain.items() if not _ACTIVATION_SCALE.search(name)}
    return plain


def _is_fp8(dtype: torch.dtype | str) -> bool:
    return "float8" in str(dtype)


def _scale_names(weight: str) -> list[str]:
    """Returns what publishers call a weight's scales. All multiply the stored values, even those named `_inv`."""
    names = [weight + ending for ending in ("_scale_inv", "_scale", "_weight_scale_inv", "_weight_scale")]
    if weight.endswith(".weight"):
        module = weight.removesuffix(".weight")
        names += [f"{module}.scale", f"{module}.qscale_weight"]
    return names


def _as_factors(scales: Tensor) -> Tensor:
    """Scales that are stored as bytes are exponents of two, with a bias of 127."""
    if scales.dtype == torch.uint8:
        return torch.exp2(scales.float() - 127)
    return scales.float()


def _lazy_fp8(
    values: LazyTensor, scales: LazyTensor, quantization: Quantization, dtype: torch.dtype, what: str
) -> LazyTensor:
    """`values` are a matrix or a stack of experts' matrices: [rows, columns] or [experts, rows, columns]."""
    assert values.like is not None
    shape = values.like.shape
    if scales.like is None or len(shape) not in (2, 3):
        raise UserError(f"{what} has scales of an unknown kind. Name the model that it was made from.")
    grid = _scale_grid(shape, scales.like.shape, quantization)
    block = _block_of(shape, grid, quantization)
    if block is None:
        raise UserError(
            f"{what} has the shape {list(shape)}, and its config does not explain scales of the shape "
            f"{list(scales.like.shape)}. Name the model that it was made from."
        )

    def read() -> Tensor:
        return _decode_fp8(values.read(), _as_factors(scales.read()).reshape(grid), block, dtype)

    return LazyTensor(read, torch.empty(shape, dtype=dtype, device="meta"))


def _scale_grid(shape: torch.Size, scale_shape: torch.Size, quantization: Quantization) -> tuple[int, ...]:
    """Returns the shape that gives the scales one dimension for each of the weight's."""
    if scale_shape.numel() == 1:
        return (1,) * len(shape)
    if len(scale_shape) == 1:  # one for each row of a matrix, or for each expert of a stack
        return (scale_shape[0],) + (1,) * (len(shape) - 1)
    if len(shape) == 2 and len(scale_shape) == 4 and scale_shape[1] == scale_shape[3] == 1:  # ModelOpt's blocks
        return scale_shape[0], scale_shape[2]
    if len(shape) == 3 and quantization.method == "fbgemm_fp8":
        # These are for the columns of Llama 4's experts, even where their shape suggests the rows.
        return scale_shape[0], 1, scale_shape[1:].numel()
    return tuple(scale_shape)


def _block_of(shape: torch.Size, grid: tuple[int, ...], quantization: Quantization) -> Block | None:
    """Returns the rows and columns that share a scale, or None if that is in doubt.

    The shapes alone cannot tell, since the last block may be short: 192 rows with two scales are 128 and 64.
    """
    if len(grid) != len(shape):
        return None
    if len(shape) == 3 and grid[0] not in (1, shape[0]):
        return None
    rows, columns = shape[-2:]

    def fits(block: Block) -> bool:
        return grid[-2:] == (math.ceil(rows / block[0]), math.ceil(columns / block[1]))

    for block in ((rows, columns), (1, columns), (rows, 1)):
        if fits(block):
            return block
    declared = [block for block in quantization.blocks if fits(block)]
    return declared[0] if len(declared) == 1 else None


def _decode_fp8(values: Tensor, factors: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """`values` are [..., rows, columns], and `factors` are [... or 1, row blocks, column blocks]."""
    rows, columns = values.shape[-2:]
    matrices = values.reshape(-1, rows, columns)
    grids = factors.reshape(-1, *factors.shape[-2:]).expand(len(matrices), -1, -1)
    block_of_row = torch.arange(rows) // block[0]
    block_of_column = torch.arange(columns) // block[1]
    slice_rows = max(1, _SLICE_VALUES // columns)
    result = torch.empty(matrices.shape, dtype=dtype)
    for matrix, grid, decoded in zip(matrices, grids, result, strict=True):
        for start in range(0, rows, slice_rows):
            part = slice(start, start + slice_rows)
            part_factors = grid[block_of_row[part]].index_select(1, block_of_column)
            decoded[part] = matrix[part].float() * part_factors
    return result.view(values.shape)


def _lazy_mxfp4(blocks: LazyTensor, scales: LazyTensor | None, dtype: torch.dtype, what: str) -> LazyTensor:
    assert blocks.like is not None
    is_packed = blocks.like.dtype == torch.uint8 and blocks.like.shape[3:] == (_MX_BLOCK_VALUES // 2,)
    if not is_packed or scales is None or scales.like is None or scales.like.shape != blocks.like.shape[:3]:
        raise UserError(f"{what} is not in MXFP4's layout, or its scales are missing.")
    experts, outputs, block_count = scales.like.shape
    like = torch.empty(experts, block_count * _MX_BLOCK_VALUES, outputs, dtype=dtype, device="meta")
    return LazyTensor(partial(_decode_mxfp4, blocks, scales, like), like)


def _decode_mxfp4(blocks: LazyTensor, scales: LazyTensor, like: Tensor) -> Tensor:
    """gpt-oss's experts, as [experts, inputs, outputs].

    `blocks` are [experts, outputs, inputs / 32, 16] bytes, and `scales` are [experts, outputs, inputs / 32]. A byte
    holds two values, the first in its low four bits.
    """
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])
    every_byte = torch.arange(256)
    pairs = torch.stack([values[every_byte % 16], values[every_byte // 16]], dim=1)
    result = torch.empty(like.shape, dtype=like.dtype)
    _, inputs, outputs = like.shape
    slice_outputs = max(1, _SLICE_VALUES // inputs)
    for packed, exponents, decoded in zip(blocks.read(), scales.read(), result, strict=True):
        for start in range(0, outputs, slice_outputs):
            part = slice(start, start + slice_outputs)
            unpacked = pairs.index_select(0, packed[part].flatten().int()).view(-1, _MX_BLOCK_VALUES)
            unpacked *= _as_factors(exponents[part]).view(-1, 1)
            decoded[:, part] = unpacked.view(-1, inputs).T
    return result
