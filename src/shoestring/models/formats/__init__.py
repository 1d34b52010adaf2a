"""Checkpoints made of torch files: `split`, with one tensor a file, and `layers`, with one block a file."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shoestring.errors import UserError
from shoestring.models.deferring import LazyTensor
from shoestring.models.formats.files import Files, LazyFile
from shoestring.models.layout import block_modules, find_blocks
from shoestring.models.matching import is_stored_buffer
from shoestring.models.naming import to_checkpoint_keys

Format = Literal["split", "layers"]
_INDEX, _EMBEDDINGS, _HEAD = "m.pt", "pytorch_embs.pt", "pytorch_lm_head.pt"
_OLD_GPTJ_NAMES = {"attn.attention.": "attn.", "mlp.c_fc.": "mlp.fc_in.", "mlp.c_proj.": "mlp.fc_out."}
_ENTERS = re.compile(r"wte|wpe|embed(?!_out)|project_in")


def format_of(files: Files) -> Format | None:
    return "split" if files.has(_INDEX) else "layers" if files.has(_EMBEDDINGS) else None


def read(files: Files, blank: PreTrainedModel) -> dict[str, LazyTensor]:
    """The tensors under the names that the family of `blank`, a model with no values, is published in."""
    known = to_checkpoint_keys(blank, blank.state_dict()).keys()
    if format_of(files) == "split":
        # Only the base name counts: the rest is a path on the machine that wrote it.
        index = {key: PureWindowsPath(str(path)).name for key, path in files.load_dict(_INDEX).items()}
        tensors = {key: LazyTensor(partial(LazyFile(files, name).take, None)) for key, name in index.items()}
    else:
        blocks, tensors = find_blocks(blank) or "", {}
        prefixes = {f"pytorch_{index}.pt": f"{blocks}.{index}." for index in range(len(block_modules(blank, blocks)))}
        if files.has(extra := f"pytorch_{len(prefixes)}.pt"):
            raise UserError(f"{files.path} holds {extra}, and its config has only {len(prefixes)} blocks.")
        for name, prefix in (prefixes | dict.fromkeys((_EMBEDDINGS, _HEAD), _parent(blocks))).items():
            file = LazyFile(files, name)
            for key in files.load_dict(name, "meta"):
                tensors[key if key in known else prefix + key] = LazyTensor(partial(file.take, key))
    for old, new in _OLD_GPTJ_NAMES.items() if blank.config.model_type == "gptj" else ():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return {key: tensor for key, tensor in tensors.items() if key in known or not is_stored_buffer(key)}


def write(folder: Path, form: Format, blank: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    """`tensors` have the names that `read` gives."""
    # A copy, because torch saves all of the memory that a tensor is a view of.
    if form == "split":
        index = {key: f"b{number}.pt" for number, key in enumerate(tensors)}
        for key, name in index.items():
            _save(tensors[key].clone(), folder / name)
        _save(index, folder / _INDEX)
        (folder / "summary.json").write_text(json.dumps(index, indent=2))
        return
    blocks = find_blocks(blank) or ""
    contents: dict[str, dict[str, Tensor]] = {_EMBEDDINGS: {}, _HEAD: {}}
    contents |= {f"pytorch_{index}.pt": {} for index in range(len(block_modules(blank, blocks)))}
    for key, tensor in tensors.items():
        if inner := re.fullmatch(rf"{re.escape(blocks)}\.(\d+)\.(.+)", key):
            contents[f"pytorch_{inner[1]}.pt"][inner[2]] = tensor
        else:
            contents[_EMBEDDINGS if _ENTERS.search(key) else _HEAD][key.removeprefix(_parent(blocks))] = tensor
    for name, content in contents.items():
        _save({key: tensor.clone() for key, tensor in content.items()}, folder / name)


def _save(content: object, path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch reports a full disk as a RuntimeError with no cause
        torch.save(content, file)


def _parent(blocks: str) -> str:
    return blocks[: blocks.rfind(".") + 1]
