"""The layout of the checkpoints that H3's authors published: one file of tensors, and no config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from shoestring.contrib.legacy_checkpoints import load_torch_file
from shoestring.errors import UserError
from shoestring.models.h3.model import SIZES, H3Config, sized

HUB_OWNER = "danfu09/"
_FILES = ("model.pt", "model-3attn.pt")  # the second is H3-2.7B's
_RENAMED = {
    r"^backbone\.(embeddings\.)?": "",
    r"ssm_k_kernel\.kernel\.": "shift.",
    r"ssm_k_D$": "shift.skip",
    r"kernel\.kernel\.": "diagonal.",
    r"mixer\.D$": "mixer.diagonal.skip",
}


def file_of(name: str) -> str | None:
    """The checkpoint, if `name` is one or holds one: a local path, or its name in a Hub repository."""
    path = Path(name)
    if path.is_file():
        return name if path.suffix.lower() in (".pt", ".pth", ".ckpt") else None
    if path.is_dir():
        described = (path / "config.json").is_file() and b"model_type" in (path / "config.json").read_bytes()
        return next((str(path / file) for file in _FILES if (path / file).is_file() and not described), None)
    size = name.lower().removeprefix(f"{HUB_OWNER}h3-")
    return _FILES[size == "2.7b"] if size in SIZES and size != name.lower() else None


def read(path: Path) -> dict[str, Tensor]:
    """The tensors under the model's own names, mapped and not yet in RAM."""
    content = load_torch_file(path, path, mmap=True)
    return _own_names(content if isinstance(content, Mapping) else {})


def _own_names(content: Mapping[str, Any]) -> dict[str, Tensor]:
    if isinstance(wrapped := content.get("state_dict"), Mapping):  # by Lightning
        content = {name.removeprefix("model."): value for name, value in wrapped.items() if name.startswith("model.")}
    tensors = {}
    for name, tensor in content.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, str(name))
        if isinstance(tensor, Tensor):
            tensors[name] = tensor.flatten() if re.search(r"\.(shift|diagonal)\.", name) else tensor
    if "ln_0.weight" not in tensors:
        return tensors
    # Older files name each norm after the part before it.
    inner = [f"layers.{index}.norm{place}" for index in range(_depth(tensors)) for place in (1, 2)]
    following = dict(zip(["ln_0", *inner], [*inner, "ln_f"], strict=True))
    parts = ((*name.rpartition("."), tensor) for name, tensor in tensors.items())
    return {following.get(module, module) + dot + leaf: tensor for module, dot, leaf, tensor in parts}


def config_of(tensors: Mapping[str, Tensor], name: str) -> H3Config:
    if "word_embeddings.weight" not in tensors or not any(".diagonal." in key for key in tensors):
        raise UserError(f"{name} is not an H3 checkpoint. For another model, name the folder with its config.json.")
    (vocabulary, width), depth = tensors["word_embeddings.weight"].shape, _depth(tensors)
    attention = tuple(index for index in range(depth) if f"layers.{index}.mixer.Wqkv.weight" in tensors)
    heads = next((size[2] for size in SIZES.values() if size == (width, depth, size[2], attention)), None)
    if attention and not heads:
        raise UserError(
            f"{name} is not of a published size, and does not record its attention heads. If it uses no rotary "
            f"positions, add: --architecture h3:width={width},layers={depth},heads=N,attention="
            + "+".join(map(str, attention))
        )
    config = sized(width, depth, heads or 1, attention)
    config.vocab_size = vocabulary
    return config


def _depth(tensors: Mapping[str, Tensor]) -> int:
    return sum(name.endswith(".mlp.fc1.weight") for name in tensors)
