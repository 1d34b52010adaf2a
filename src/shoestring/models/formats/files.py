"""Torch files in a folder or a tar, read when they are needed and with no code run."""

import pickle
import shutil
import tarfile
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp
from threading import Lock
from typing import IO, Any

import torch
from torch import Tensor

from shoestring.errors import UserError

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
