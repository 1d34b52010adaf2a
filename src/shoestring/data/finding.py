"""From a source's name, whatever its kind, to its files."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoestring.config.data import DataSettings
from shoestring.data import hub, ipfs, remote
from shoestring.data.chat import BUILT_IN
from shoestring.data.sources import Source, folder_source, glob_source, local_file
from shoestring.errors import UserError


def find_sources(names: Sequence[str], settings: DataSettings) -> list[Source]:
    if not names:
        raise UserError("Name the data: a file, a folder, a glob, a URL or a Hub dataset.")
    seen = set()
    for name in names:
        if absolute_name(name) in seen:
            raise UserError(f"{name} is named twice. To draw more from a source, use --weights.")
        seen.add(absolute_name(name))
    return [_find(name, settings) for name in names]


def _find(name: str, settings: DataSettings) -> Source:
    path = Path(name).expanduser()
    try:
        if name.startswith("ipfs://"):
            return ipfs.ipfs_source(name, settings)
        if "://" in name:
            return remote.url_source(name)
        if path.is_file():
            return Source(name, {"train": [local_file(name, path)]})
        if hub.is_dataset(name):
            return hub.dataset_source(name)
        if path.is_dir():
            return folder_source(name, path)
        if source := glob_source(name):
            return source
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None
    if path.exists():
        raise UserError(f"{name} is not a file or a folder. Save it as a file first: data is read more than once.")
    raise UserError(f"Cannot find {name}: no such file or folder, and no file matches it. A Hub dataset is OWNER/NAME.")


def absolute(settings: DataSettings, sources: Sequence[str]) -> dict[str, Any]:
    """The settings that name files, with local paths made absolute."""
    groups = {"data": sources, "eval_data": settings.eval_data, "test_data": settings.test_data}
    files = {
        "order": settings.order,
        "chat_template": None if settings.chat_template in BUILT_IN else settings.chat_template,
    }
    paths: dict[str, Any] = {key: [absolute_name(name) for name in names] for key, names in groups.items() if names}
    return paths | {key: absolute_name(name) for key, name in files.items() if name}


def absolute_name(name: str) -> str:
    path = Path(name).expanduser()
    if "://" in name:
        return name
    if path.exists() or Path(name.partition(":")[0]).expanduser().is_dir():
        return str(path.absolute())
    return str(glob.escape(str(Path.cwd())) / path) if re.search(r"[*?[]", name) else name
