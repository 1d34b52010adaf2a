"""From a source's name, whatever its kind, to its files.

Hub datasets and local folders in their layout. `datasets` only lists the files: its readers would rewrite cells.

Files behind fsspec URLs, copied into the cache and then read like local ones.
"""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from shoestring.config.settings import DataConfig
from shoestring.contrib import ipfs
from shoestring.data import in_memory
from shoestring.data.cache import digest, entry
from shoestring.data.chat_template import BUILT_IN
from shoestring.data.readers import format_of
from shoestring.data.schemas import listing
from shoestring.data.sources import (
    LINK,
    WILDCARD,
    DataSource,
    File,
    NothingToRead,
    SkippedPaths,
    Tree,
    folder_source,
    glob_source,
    listed_source,
    local_file,
    tallies,
)
from shoestring.data.splits import SPLIT_OF, Split
from shoestring.errors import ShoestringError, UserError, import_extra

_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_WEB = ("http://", "https://")
_SILENCE_SECONDS = 120


def url_source(name: str) -> DataSource:
    with _reaching(name):
        system, path = _open(name)
        if name.startswith(_WEB):  # a web page is not a folder, and "?" starts a query
            return DataSource(name, {"train": [remote_file(re.split(r"[?#]", name)[0], name)]})
        scheme = name.partition("://")[0]

        def file(found: str) -> File:
            return remote_file(f"{scheme}://{found}", name, (system, found))

        if WILDCARD.search(path):
            if not (matches := sorted(filter(system.isfile, system.glob(path)))):
                raise FileNotFoundError
            root = WILDCARD.split(path)[0].rpartition("/")[0]
            matched = {found.removeprefix(root).lstrip("/"): found for found in matches}
            tree = Tree(lambda inner: () if inner in matched else _names_in(system, posixpath.join(root, inner)))
            files = [file(found) for inner, found in matched.items() if tree.admits(inner, path.split("/"))]
            return DataSource(name, {"train": files}, tree.left_out)
        if not system.isdir(path):
            return DataSource(name, {"train": [file(path)]})
        inners = {found.removeprefix(path).lstrip("/"): found for found in system.find(path)}
        tree = Tree.of_files(inners)
        return listed_source(name, list(filter(tree.admits, inners)), tree, lambda inner: file(inners[inner]))


def _names_in(system: Any, folder: str) -> set[str]:
    return {posixpath.basename(found.rstrip("/")) for found in system.ls(folder.rstrip("/"), detail=False)}


def remote_file(name: str, url: str, opened: tuple[Any, str] | None = None) -> File:
    with _reaching(name):
        system, path = opened or _open(url)
        facts = system.info(path)
    if blob := facts.get("blob_id"):  # the Hub gives a content hash, so the download can wait until it is needed
        return File(name, blob, partial(_download, name, system, path, digest(blob), True), is_remote=True)
    version = [facts[key] for key in _VERSION_KEYS if facts.get(key)]
    return local_file(name, _download(name, system, path, digest(url, path, version, facts.get("size")), bool(version)))


def _download(name: str, system: Any, path: str, key: str, is_versioned: bool) -> Path:
    """Fetched again unless the server vouches that it is the version in the cache."""
    with entry("downloads", key) as (copy, building):
        if not (is_versioned and copy.exists()):
            with _reaching(name):
                system.get_file(path, str(building / "file"))
            (building / "file").replace(copy)
    return copy


def _open(url: str) -> tuple[Any, str]:
    import aiohttp
    import fsspec

    # Left alone, aiohttp ignores $HTTPS_PROXY and ends any download after five minutes.
    patience = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    web = {"client_kwargs": {"timeout": patience, "trust_env": True}}
    return fsspec.url_to_fs(url, **(web if url.startswith(_WEB) else {}))


@contextmanager
def _reaching(name: str) -> Iterator[None]:
    try:
        yield
    except ShoestringError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"Cannot find {name}{f': {error.__cause__}' if error.__cause__ else ''}.") from None
    except Exception as error:  # each kind of file system has failures of its own
        raise UserError(f"Cannot fetch {name}: {error}") from None


_CARD_WITH_CONFIGS = re.compile(rb"\A(?:\xef\xbb\xbf)?---\r?\n(?:(?!---).*\n)*?configs:")


def is_dataset(name: str) -> bool:
    """Whether `name` is NAME[:CONFIG[:SPLIT]]. What looks like a mistyped path is never sent to the Hub."""
    base = _parts(name)[0]
    folder = Path(base).expanduser()
    if folder.is_dir():
        card = folder / "README.md"
        return base != name or bool(_saved(folder) or (card.is_file() and _CARD_WITH_CONFIGS.match(card.read_bytes())))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base)) and not format_of(base) and not folder.parent.exists()


def dataset_source(name: str) -> DataSource:
    base, config, split = _parts(name)
    folder = Path(base).expanduser()
    listed = _saved(folder) or _listed(str(folder.absolute()) if folder.is_dir() else base, config)

    def files(own_split: str) -> list[File]:
        return [
            remote_file(f"{name}/{url.rpartition('/')[2]}", url) if "://" in url else local_file(url, Path(url))
            for url in listed[own_split]
        ]

    trained = split or (next(iter(listed)) if len(listed) == 1 else "train")
    if trained not in listed:
        raise UserError(f"{base} has no split {trained}. Write {base}:{config}:SPLIT, with: {listing([*listed], 20)}.")
    splits: dict[Split, list[File]] = {"train": files(trained)}
    if not split:
        splits |= {SPLIT_OF[own]: files(own) for own in listed if own != trained and own in SPLIT_OF}
    return DataSource(name, splits, split_notes=[f"its split {trained}, of: {listing([*listed], 10)}"])


def _parts(name: str) -> tuple[str, str, str]:
    base, config, split = (*name.split(":", 2), "", "")[:3]
    return (name, "", "") if Path(name).expanduser().exists() else (base, config, split)


def _saved(folder: Path) -> dict[str, list[str]]:
    """The files of each split, in a folder that `save_to_disk` wrote."""
    if (folder / "dataset_dict.json").is_file():
        inner = {split: folder / split for split in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]}
    else:
        inner = {"train": folder} if (folder / "state.json").is_file() and any(folder.glob("data-*.arrow")) else {}
    return {split: sorted(map(str, path.glob("data-*.arrow"))) for split, path in inner.items()}


def _listed(base: str, config: str) -> dict[str, list[str]]:
    datasets = import_extra("datasets")
    try:
        builder = datasets.load_dataset_builder(base, config or None)
    except Exception as error:  # the library has no common base for its failures
        reason = " ".join(str(error).partition("Example of usage")[0].split())[:400].rstrip(".")
        found = "Cannot load" if Path(base).is_dir() else f"There is no file or folder {base}, and cannot load"
        raise UserError(f"{found} the dataset {base}: {reason}. A config is named as {base}:CONFIG.") from None
    return {str(split): list(urls) for split, urls in builder.config.data_files.items()}


# Names are taken for a shell's expansion of a glob from this many on, or from fewer if they are short documents,
# which are too small to have a part held out one by one.
_MANY_NAMES, _MANY_NOTES = 33, 10
_NOTE_BYTES = 2**16


def find_sources(
    names: Sequence[str], settings: DataConfig, join_many: bool = True, role: Split = "train"
) -> list[DataSource]:
    """One source for each name, but a single one for the many names that a shell makes of `notes/*`."""
    if not names:
        raise UserError("Name the data: a file, a folder, a glob, a URL or a Hub dataset.")
    seen = set()
    for name in names:
        if absolute_name(name) in seen:
            raise UserError(f"{name} is named twice. To draw more from a source, use --weights.")
        seen.add(absolute_name(name))

    def find(name: str) -> DataSource:
        if name.startswith(in_memory.SCHEME):
            return in_memory.saved_source(name, in_memory.label_of(name, names, role))
        return _find(name, settings)

    if not join_many:
        return [find(name) for name in names]
    sources = []
    for drive, run in groupby(names, key=_drive):
        if drive is None:
            sources += [find(name) for name in run]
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
            return url_source(name)
        if path.is_file():
            return DataSource(name, {"train": [local_file(name, path)]})
        if is_dataset(name):
            return dataset_source(name)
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


def is_on_this_machine(name: str) -> bool:
    """Tells whether a name that a run has recorded can be read without fetching anything."""
    return Path(name).is_absolute() or name.startswith(in_memory.SCHEME)


def absolute_name(name: str) -> str:
    path = Path(name).expanduser()
    if "://" in name:
        return name
    if path.exists() or Path(name.partition(":")[0]).expanduser().is_dir():
        return str(path.absolute())
    return str(glob.escape(str(Path.cwd())) / path) if WILDCARD.search(name) else name
