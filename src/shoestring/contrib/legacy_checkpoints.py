"""Reads and writes checkpoints made of torch files, in a folder or a tar. No code in them is run.

A `split` checkpoint has one tensor a file, and an index. A `layers` checkpoint has one block a file, and one each for
the embeddings and the head. A file is read only when one of its tensors is needed.
"""

import json
import re
import shutil
import tarfile
import weakref
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import mkdtemp
from threading import Lock
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shoestring.errors import UserError
from shoestring.modeling.hub import loading
from shoestring.modeling.lazy_load import LazyTensor, is_stored_buffer, load_torch_file, to_checkpoint_keys
from shoestring.modeling.structure import block_modules, find_blocks

Format = Literal["split", "layers"]

MAX_MEMBERS = 100_000
_ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_DESCRIPTION_ENDINGS = (".json", ".txt", ".model", ".jinja")  # These are the endings of configs and tokenizers.
_INDEX = "m.pt"
_EMBEDDINGS = "pytorch_embs.pt"
_HEAD = "pytorch_lm_head.pt"
_OLD_GPTJ_NAMES = {"attn.attention.": "attn.", "mlp.c_fc.": "mlp.fc_in.", "mlp.c_proj.": "mlp.fc_out."}
_EMBEDDING_NAME = re.compile(r"wte|wpe|embed(?!_out)|project_in")


class Files:
    """A checkpoint's files. `folder` holds its config and tokenizer. A plain tar's weights are read in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path
        self._members: dict[str, tarfile.TarInfo] = {}
        if path.is_file():
            self.folder = Path(mkdtemp(prefix="shoestring-"))
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
            try:
                self._open_archive()
            except tarfile.FilterError as error:
                raise UserError(f"{path} is refused: {error.tarinfo.name} leads outside its folder.") from None
            except (tarfile.TarError, EOFError) as error:
                raise UserError(f"{path} is not a whole tar archive: {str(error).splitlines()[0]}") from None

    def has(self, name: str) -> bool:
        return name in self._members or (self.folder / name).is_file()

    def require(self, name: str) -> None:
        if not self.has(name):
            raise UserError(f"{self.path} is not whole: it has no {name}.")

    def load(self, name: str, device: str = "cpu") -> Any:
        self.require(name)
        if name not in self._members:
            return load_torch_file(self.folder / name, self.path / name, device)
        with tarfile.open(self.path, "r:") as archive:
            file = archive.extractfile(self._members[name])
            assert file is not None, "only regular files are kept as members"
            return load_torch_file(file, self.path / name, device)

    def load_dict(self, name: str, device: str = "cpu") -> dict[str, Any]:
        content = self.load(name, device)
        if not isinstance(content, Mapping):
            raise UserError(f"{self.path / name} should hold a dict by tensor name, and does not.")
        return {str(key): value for key, value in content.items()}

    def _open_archive(self) -> None:
        """Lists the weights that can be read in place, and unpacks the other files that matter into `folder`."""
        free_bytes = shutil.disk_usage(self.folder).free
        seen = set()
        with self.path.open("rb") as stream, tarfile.open(fileobj=stream) as archive:
            for count, member in enumerate(archive, 1):
                if count > MAX_MEMBERS:
                    raise UserError(f"{self.path} is over the limit of {MAX_MEMBERS:,} files.")
                if member.name.startswith("/"):  # The filter would only strip the slash.
                    raise tarfile.AbsolutePathError(member)
                tarfile.data_filter(member, str(self.folder))
                name = PurePosixPath(member.name).name
                if not member.isfile() or name.startswith(".") or not name.endswith((".pt", *_DESCRIPTION_ENDINGS)):
                    continue
                if name in seen:
                    raise UserError(f"{self.path} holds {name} twice. Unpack it, and name the model's folder.")
                seen.add(name)
                is_compressed = archive.fileobj is not stream  # It can then only be read in order.
                if name.endswith(".pt") and not is_compressed:
                    self._members[name] = member
                    continue
                free_bytes -= member.size
                if free_bytes <= 0:
                    raise UserError(f"{self.folder.parent} has no room for {self.path}. Unpack it, or set TMPDIR.")
                archive.extract(member.replace(name=name), self.folder, filter="data")


def open_checkpoint(path: Path) -> Files | None:
    """Returns the files of a `split` or `layers` checkpoint, or None if `path` is something else."""
    is_archive = path.is_file() and path.name.lower().endswith(_ARCHIVE_ENDINGS)
    is_other_folder = path.is_dir() and not any(path.glob("model*.safetensors"))
    if not is_archive and not is_other_folder:
        return None
    with loading("model", str(path)):
        files = Files(path)
    if files.has(_INDEX) or files.has(_EMBEDDINGS):
        return files
    if is_archive:
        raise UserError(f"{path} holds no split or layers checkpoint. Unpack it, and name the model's folder.")
    return None


def read(files: Files, meta: PreTrainedModel) -> dict[str, LazyTensor]:
    """Returns the tensors under the names that the family of `meta`, a model with no values, is published in."""
    known = to_checkpoint_keys(meta, meta.state_dict()).keys()
    tensors = _read_split(files) if files.has(_INDEX) else _read_layers(files, meta, known)
    if meta.config.model_type == "gptj":
        for old, new in _OLD_GPTJ_NAMES.items():
            tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    return {key: tensor for key, tensor in tensors.items() if key in known or not is_stored_buffer(key)}


def write(folder: Path, form: Format, meta: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    """Writes tensors that have the names which `read` gives.

    Each is cloned first, because torch saves all of the memory that a tensor is a view of.
    """
    if form == "split":
        _write_split(folder, tensors)
    else:
        _write_layers(folder, meta, tensors)


class _LazyFile:
    """A file that is read when its first tensor is wanted. It lets go of each tensor that it hands over."""

    def __init__(self, files: Files, name: str) -> None:
        files.require(name)
        self._files = files
        self._name = name
        self._lock = Lock()  # transformers loads in threads.
        self._held: dict[str | None, Any] = {}

    def take(self, key: str | None) -> Tensor:
        """With no key, the file is one bare tensor."""
        with self._lock:
            if key not in self._held:
                content = self._files.load(self._name)
                self._held = dict(content) if key else {None: content}
            tensor = self._held.pop(key)
        if not isinstance(tensor, Tensor):
            raise UserError(f"{self._files.path / self._name} holds a {type(tensor).__name__} where a tensor belongs.")
        return tensor.detach()


def _read_split(files: Files) -> dict[str, LazyTensor]:
    tensors = {}
    for key, path in files.load_dict(_INDEX).items():
        # Only the base name counts. The rest is a path on the machine that wrote it.
        file = _LazyFile(files, PureWindowsPath(str(path)).name)
        tensors[key] = LazyTensor(partial(file.take, None))
    return tensors


def _read_layers(files: Files, meta: PreTrainedModel, known: Collection[str]) -> dict[str, LazyTensor]:
    """A key in a file is the tensor's whole name, or the part after its block or after the blocks' parent module."""
    blocks_path = find_blocks(meta) or ""
    num_blocks = len(block_modules(meta, blocks_path))
    extra = _block_file(num_blocks)
    if files.has(extra) and files.load_dict(extra, "meta"):
        raise UserError(f"{files.path} holds {extra}, and its config has only {num_blocks} blocks.")
    prefixes = {_block_file(index): f"{blocks_path}.{index}." for index in range(num_blocks)}
    prefixes[_EMBEDDINGS] = prefixes[_HEAD] = _parent_prefix(blocks_path)

    tensors = {}
    for name, prefix in prefixes.items():
        file = _LazyFile(files, name)
        for key in files.load_dict(name, "meta"):
            whole_name = key if key in known else prefix + key
            tensors[whole_name] = LazyTensor(partial(file.take, key))
    return tensors


def _write_split(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    index = {key: f"b{number}.pt" for number, key in enumerate(tensors)}
    for key, name in index.items():
        _save(tensors[key].clone(), folder / name)
    _save(index, folder / _INDEX)
    (folder / "summary.json").write_text(json.dumps(index, indent=2))


def _write_layers(folder: Path, meta: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    blocks_path = find_blocks(meta) or ""
    contents: dict[str, dict[str, Tensor]] = {_EMBEDDINGS: {}, _HEAD: {}}
    for index in range(len(block_modules(meta, blocks_path))):
        contents[_block_file(index)] = {}
    for key, tensor in tensors.items():
        in_block = re.fullmatch(rf"{re.escape(blocks_path)}\.(\d+)\.(.+)", key)
        if in_block:
            contents[_block_file(int(in_block[1]))][in_block[2]] = tensor
        else:
            name = _EMBEDDINGS if _EMBEDDING_NAME.search(key) else _HEAD
            contents[name][key.removeprefix(_parent_prefix(blocks_path))] = tensor
    for name, content in contents.items():
        _save({key: tensor.clone() for key, tensor in content.items()}, folder / name)


def _save(content: object, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, torch reports a full disk as a RuntimeError with no cause.
        torch.save(content, file)


def _block_file(index: int) -> str:
    return f"pytorch_{index}.pt"


def _parent_prefix(path: str) -> str:
    """Returns "transformer." for "transformer.h"."""
    return path[: path.rfind(".") + 1]
