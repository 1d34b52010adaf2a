"""Checkpoints made of torch files: `split`, with one tensor a file, and `layers`, with one block a file.

Torch files in a folder or a tar, read when they are needed and with no code run.
"""

import json
import pickle
import re
import shutil
import tarfile
import weakref
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from tempfile import mkdtemp
from threading import Lock
from typing import IO, Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from shoestring.errors import UserError
from shoestring.modeling.lazy_load import LazyTensor, is_stored_buffer, to_checkpoint_keys
from shoestring.modeling.structure import block_modules, find_blocks

ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
MAX_MEMBERS = 100_000
_DESCRIPTION_ENDINGS = (".json", ".txt", ".model", ".jinja")  # of configs and tokenizers


def load_torch_file(file: Path | IO[bytes], name: object, device: str = "cpu", mmap: bool = False) -> Any:
    try:
        return torch.load(file, map_location=device, weights_only=True, mmap=mmap and zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise UserError(f"{name} holds more than tensors, and loading it would run code; or it is damaged.") from error
    except Exception as error:  # bytes that are no pickle can fail in any way
        raise UserError(f"{name} is damaged: {str(error).partition('. ')[0] or 'it is cut short'}.") from error


class Files:
    """`folder` holds the config and the tokenizer. A plain tar's weights are read where they lie in it."""

    def __init__(self, path: Path) -> None:
        self.path = self.folder = path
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
            return load_torch_file(archive.extractfile(self._members[name]) or Path(), self.path / name, device)

    def load_dict(self, name: str, device: str = "cpu") -> dict[str, Any]:
        if not isinstance(content := self.load(name, device), Mapping):
            raise UserError(f"{self.path / name} should hold a dict by tensor name, and does not.")
        return {str(key): value for key, value in content.items()}

    def _open_archive(self) -> None:
        room_bytes, seen = shutil.disk_usage(self.folder).free, set()
        with self.path.open("rb") as stream, tarfile.open(fileobj=stream) as archive:
            for count, member in enumerate(archive, 1):
                if count > MAX_MEMBERS:
                    raise UserError(f"{self.path} is over the limit of {MAX_MEMBERS:,} files.")
                if member.name.startswith("/"):  # the filter would only strip the slash
                    raise tarfile.AbsolutePathError(member)
                tarfile.data_filter(member, str(self.folder))
                name = PurePosixPath(member.name).name
                if not member.isfile() or name.startswith(".") or not name.endswith((".pt", *_DESCRIPTION_ENDINGS)):
                    continue
                if name in seen:
                    raise UserError(f"{self.path} holds {name} twice. Unpack it, and name the model's folder.")
                seen.add(name)
                if name.endswith(".pt") and archive.fileobj is stream:  # a compressed one cannot be read out of order
                    self._members[name] = member
                elif (room_bytes := room_bytes - member.size) > 0:
                    archive.extract(member.replace(name=name), self.folder, filter="data")
                else:
                    raise UserError(f"{self.folder.parent} has no room for {self.path}. Unpack it, or set TMPDIR.")


class LazyFile:
    """Read when its first tensor is wanted. It lets go of each one that it hands over."""

    def __init__(self, files: Files, name: str) -> None:
        files.require(name)
        self._files, self._name, self._lock = files, name, Lock()
        self._held: dict[str | None, Any] = {}

    def take(self, key: str | None) -> Tensor:
        """With no key, the file is one bare tensor."""
        with self._lock:  # transformers loads in threads
            if key not in self._held:
                content = self._files.load(self._name)
                self._held = dict(content) if key else {None: content}
            tensor = self._held.pop(key)
        if not isinstance(tensor, Tensor):
            raise UserError(f"{self._files.path / self._name} holds a {type(tensor).__name__} where a tensor belongs.")
        return tensor.detach()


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
