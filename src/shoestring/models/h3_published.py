"""H3 as its authors published it: the named sizes, and checkpoints that are one file of tensors with no config."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from shoestring.errors import UserError
from shoestring.modeling.lazy_load import load_torch_file
from shoestring.models.h3 import H3Config


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    attention_layers: Sequence[int]

    def config(self) -> H3Config:
        return H3Config(
            hidden_size=self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            attention_layers=list(self.attention_layers),
        )


TOKENIZER = "openai-community/gpt2"
HUB_OWNER = "danfu09/"
SIZES = {
    "125m": Size(768, 12, 12, (6,)),
    "355m": Size(1024, 24, 16, (8, 16)),
    "1.3b": Size(2048, 24, 16, (8, 16)),
    "2.7b": Size(2560, 32, 20, (8, 16, 24)),
}

_CUSTOM_SIZE = r"h3:width=([1-9]\d{0,4}),layers=([1-9]\d{0,2}),heads=([1-9]\d{0,2})(?:,attention=(\d+(?:\+\d+)*)?)?"
_USUAL_FILE = "model.pt"
_LARGEST_MODEL_FILE = "model-3attn.pt"
# These patterns turn the published tensor names into the model's own.
_RENAMED = {
    r"^backbone\.(embeddings\.)?": "",
    r"ssm_k_kernel\.kernel\.": "shift.",
    r"ssm_k_D$": "shift.skip",
    r"kernel\.kernel\.": "diagonal.",
    r"mixer\.D$": "mixer.diagonal.skip",
}


def config_named(name: str) -> H3Config | None:
    """Returns the config that a name such as h3-125m stands for, or None if the name is not of that form."""
    name = name.lower().replace(" ", "")
    if not re.fullmatch(r"h3(-[\d.]+[mb]|:.*)?", name):
        return None
    if name[3:] in SIZES:
        return SIZES[name[3:]].config()
    match = re.fullmatch(_CUSTOM_SIZE, name)
    if not match:
        known = ", ".join(f"h3-{size}" for size in SIZES)
        raise UserError(f"{name} is not a size of H3. Name {known}, or h3:width=256,layers=6,heads=4,attention=1+4.")
    width, layers, heads, attention = match.groups(default="")
    attention_layers = [int(index) for index in re.findall(r"\d+", attention)]
    return Size(int(width), int(layers), int(heads), attention_layers).config()


def file_of(name: str) -> str | None:
    """Returns the checkpoint that `name` is or holds, as a local path or as a file's name in a Hub repository."""
    path = Path(name)
    if path.is_file():
        return name if path.suffix.lower() in (".pt", ".pth", ".ckpt") else None
    if path.is_dir():
        config = path / "config.json"
        if config.is_file() and b"model_type" in config.read_bytes():
            return None
        files = (path / _USUAL_FILE, path / _LARGEST_MODEL_FILE)
        return next((str(file) for file in files if file.is_file()), None)
    for size in SIZES:
        if name.lower() == f"{HUB_OWNER}h3-{size}":
            return _LARGEST_MODEL_FILE if size == "2.7b" else _USUAL_FILE
    return None


def read(path: Path) -> dict[str, Tensor]:
    """Returns a checkpoint's tensors under the model's own names. They are mapped, and not yet in RAM."""
    content = load_torch_file(path, path, mmap=True)
    if not isinstance(content, Mapping):
        return {}
    wrapped = content.get("state_dict")
    if isinstance(wrapped, Mapping):  # PyTorch Lightning saved it.
        content = {name.removeprefix("model."): value for name, value in wrapped.items() if name.startswith("model.")}
    tensors = _with_own_names(content)
    return _with_norms_moved(tensors) if "ln_0.weight" in tensors else tensors


def config_of(tensors: Mapping[str, Tensor], name: str) -> H3Config:
    """Works out a config from the shapes of a checkpoint's tensors. Only the number of heads cannot be seen there."""
    if "word_embeddings.weight" not in tensors or not any(".diagonal." in key for key in tensors):
        raise UserError(f"{name} is not an H3 checkpoint. For another model, name the folder with its config.json.")
    vocabulary, width = tensors["word_embeddings.weight"].shape
    layers = _count_layers(tensors)
    attention_layers = tuple(index for index in range(layers) if f"layers.{index}.mixer.Wqkv.weight" in tensors)
    published_heads = {(size.width, size.layers, size.attention_layers): size.heads for size in SIZES.values()}
    heads = published_heads.get((width, layers, attention_layers))
    if attention_layers and heads is None:
        attention = "+".join(map(str, attention_layers))
        raise UserError(
            f"{name} is not of a published size, and does not record its attention heads. If it uses no rotary "
            f"positions, add: --architecture h3:width={width},layers={layers},heads=N,attention={attention}"
        )
    config = Size(width, layers, heads or 1, attention_layers).config()
    config.vocab_size = vocabulary
    return config


def _with_own_names(content: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in content.items():
        if not isinstance(tensor, Tensor):
            continue
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, str(name))
        is_state_space = ".shift." in name or ".diagonal." in name
        tensors[name] = tensor.flatten() if is_state_space else tensor
    return tensors


def _with_norms_moved(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Older files name each norm after the part before it, so each takes the name of the next."""
    in_layers = [f"layers.{index}.norm{number}" for index in range(_count_layers(tensors)) for number in (1, 2)]
    next_name = dict(zip(["ln_0", *in_layers], [*in_layers, "ln_f"], strict=True))
    moved = {}
    for name, tensor in tensors.items():
        module, dot, leaf = name.rpartition(".")
        moved[next_name.get(module, module) + dot + leaf] = tensor
    return moved


def _count_layers(tensors: Mapping[str, Tensor]) -> int:
    return sum(name.endswith(".mlp.fc1.weight") for name in tensors)
