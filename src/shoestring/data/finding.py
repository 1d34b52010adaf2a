"""From a source's name, whatever its kind, to its files."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from shoestring.config.data import DataConfig
from shoestring.data import hub, ipfs, remote
from shoestring.data.chat import BUILT_IN
from shoestring.data.files import format_of
from shoestring.data.listing import LINK, SkippedPaths, Tree, tallies
from shoestring.data.sources import WILDCARD, DataSource, NothingToRead, folder_source, glob_source, local_file
from shoestring.errors import UserError

# Names are taken for a shell's expansion of a glob from this many on, or from fewer if they are short documents,
# which are too small to have a part held out one by one.
_MANY_NAMES, _MANY_NOTES = 33, 10
_NOTE_BYTES = 2**16


def find_sources(names: Sequence[str], settings: DataConfig, join_many: bool = True) -> list[DataSource]:
    """One source for each name, but a single one for the many names that a shell makes of `notes/*`."""
    if not names:
        raise UserError("Name the data: a file, a folder, a glob, a URL or a Hub dataset.")
    seen = set()
    for name in names:
        if absolute_name(name) in seen:
            raise UserError(f"{name} is named twice. To draw more from a source, use --weights.")
        seen.add(absolute_name(name))
    if not join_many:
        return [_find(name, settings) for name in names]
    sources = []
    for drive, run in groupby(names, key=_drive):
        if drive is None:
            sources += [_find(name, settings) for name in run]
        else:
            with _reading("the data"):
                sources += _local_sources(list(run), settings)
    return sources


def _drive(name: str) -> str | None:
    """None unless the name is a local path. Paths on different drives of Windows have no folder in common."""
    path = _local_path(name)
    return path.drive if os.path.lexists(path) else None


def _local_sources(names: list[str], settings: DataConfig) -> list[DataSource]:
    """In `notes/* faq.csv` the notes are joined and the table stays a source of its own."""
    depth = len(_common_folder(names).parts)
    groups: list[list[str]] = []
    for _, run in groupby(names, key=lambda name: _local_path(name).parts[depth : depth + 1]):
        group = list(run)
        groups += [group] if _are_many(group) else [[name] for name in group]
    if len(groups) >= _MANY_NAMES or _are_many([group[0] for group in groups if len(group) == 1]):
        groups = [names]
    if len(groups) == len(names):
        return _each_source(names, settings)
    return [source for group in groups for source in _joined_sources(group, settings)]


def _are_many(names: Sequence[str]) -> bool:
    if len(names) >= _MANY_NAMES:
        return True
    documents = [_local_path(name) for name in names if format_of(name) in (None, "text")]
    return sum(path.is_file() and path.stat().st_size < _NOTE_BYTES for path in documents) >= _MANY_NOTES


def _each_source(names: Sequence[str], settings: DataConfig) -> list[DataSource]:
    """A few names in one folder may be a shell's expansion too, so what that folder would leave out is left out."""
    if len(names) == 1 or len({_local_path(name).parent for name in names}) > 1:
        return [_find(name, settings) for name in names]
    sources, left_out = _admitted(names, settings)
    _add(sources[0].left_out, left_out)
    return sources


def _joined_sources(names: Sequence[str], settings: DataConfig) -> list[DataSource]:
    """The names as one source, followed by any datasets among them, whose splits keep them apart."""
    if len(names) == 1:
        return [_find(names[0], settings)]
    sources, left_out = _admitted(names, settings)
    members = [source for source in sources if len(source.splits) == 1]
    datasets = [source for source in sources if len(source.splits) > 1]
    if not members:
        _add(datasets[0].left_out, left_out)
        return datasets
    files = [file for member in members for file in member.splits["train"]]
    for member in members:
        _add(left_out, member.left_out, prefix=f"{member.name.rstrip('/')}/")
    name = f"{members[0].name} and {len(members) - 1:,} more"
    return [DataSource(name, {"train": files}, left_out, members=members), *datasets]


def _admitted(names: Sequence[str], settings: DataConfig) -> tuple[list[DataSource], SkippedPaths]:
    """The sources of the names that are data, and the others by reason."""
    root = _common_folder(names)
    tree = Tree.local(root)
    sources = []
    for name in names:
        path = _local_path(name)
        parts = path.relative_to(root).parts
        inner = "/".join(parts)
        if not path.exists():
            tree.leave_out(inner, LINK)
        elif tree.admits(inner, asked_for=[part for part in parts if part.startswith(".")]):
            try:
                sources.append(_find(name, settings))
            except NothingToRead:
                if len(names) < _MANY_NOTES:
                    raise
                tree.leave_out(inner, "skipped, as a folder with nothing to read")
    if not sources:
        reasons = "; ".join(tallies(tree.left_out))
        raise UserError(f"None of the {len(names):,} names is data: {reasons}. To read one anyway, name it alone.")
    return sources, tree.left_out


def _add(left_out: SkippedPaths, more: SkippedPaths, prefix: str = "") -> None:
    for reason, paths in more.items():
        left_out.setdefault(reason, []).extend(prefix + path for path in paths)


def _local_path(name: str) -> Path:
    """Links are not resolved, so that a name keeps its place among the others."""
    return Path(os.path.abspath(Path(name).expanduser()))  # noqa: PTH100


def _common_folder(names: Sequence[str]) -> Path:
    parents = [_local_path(name).parent for name in names]
    return Path(os.path.commonpath(parents))


def _find(name: str, settings: DataConfig) -> DataSource:
    path = Path(name).expanduser()
    with _reading(name):
        if name.startswith("ipfs://"):
            return ipfs.ipfs_source(name, settings)
        if "://" in name:
            return remote.url_source(name)
        if path.is_file():
            return DataSource(name, {"train": [local_file(name, path)]})
        if hub.is_dataset(name):
            return hub.dataset_source(name)
        if path.is_dir():
            return folder_source(name, path)
        if source := glob_source(name):
            return source
    if path.exists():
        raise UserError(f"{name} is not a file or a folder. Save it as a file first: data is read more than once.")
    raise UserError(f"Cannot find {name}: no such file or folder, and no file matches it. A Hub dataset is OWNER/NAME.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None


def absolute(settings: DataConfig, sources: Sequence[str]) -> dict[str, Any]:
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
    return str(glob.escape(str(Path.cwd())) / path) if WILDCARD.search(name) else name
