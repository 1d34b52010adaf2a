"""Turns the name of a source into its files, whether it names a path, a glob, a URL, a Hub dataset or saved rows.

Remote files are copied into the cache, and then read like local ones. The `datasets` library only lists a dataset's
files, because its own readers would rewrite cells such as "007" and "NA".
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
from shoestring.contrib.ipfs import ipfs_source
from shoestring.data import in_memory
from shoestring.data.cache import digest, entry
from shoestring.data.chat_template import BUILT_IN
from shoestring.data.readers import format_of
from shoestring.data.schemas import listing
from shoestring.data.sources import (
    BESIDE_SPLITS,
    LINK,
    WILDCARD,
    DataSource,
    File,
    NothingToRead,
    SkippedPaths,
    Tree,
    describe_named_splits,
    folder_source,
    glob_source,
    listed_source,
    local_file,
    tallies,
)
from shoestring.data.splits import Split, dataset_splits, describe_dataset_splits, named_splits
from shoestring.errors import ShoestringError, UserError, import_extra

# Names are taken for a shell's expansion of a glob from this many on, or from fewer if they are short documents,
# which are too small to have a part held out one by one.
_MANY_NAMES = 33
_MANY_NOTES = 10
_NOTE_BYTES = 2**16

_WEB_SCHEMES = ("http://", "https://")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_SILENCE_SECONDS = 120
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CARD_WITH_CONFIGS = re.compile(rb"\A(?:\xef\xbb\xbf)?---\r?\n(?:(?!---).*\n)*?configs:")


def find_sources(
    names: Sequence[str], settings: DataConfig, join_many: bool = True, role: Split = "train"
) -> list[DataSource]:
    """Returns one source for each name, but a single one for the many names that a shell makes of `notes/*`."""
    if not names:
        raise UserError("Name the data: a file, a folder, a glob, a URL or a Hub dataset.")
    seen = set()
    for name in names:
        if absolute_name(name) in seen:
            raise UserError(f"{name} is named twice. To draw more from a source, use --weights.")
        seen.add(absolute_name(name))

    sources = []
    for drive, neighbours in groupby(names, key=_drive):
        if join_many and drive is not None:
            with _reading("the data"):
                sources += _local_sources(list(neighbours), settings)
            continue
        for name in neighbours:
            if name.startswith(in_memory.SCHEME):
                sources.append(in_memory.saved_source(name, in_memory.label_of(name, names, role)))
            else:
                sources.append(_find_source(name, settings))
    return sources


def absolute(settings: DataConfig, sources: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that name files, with local paths made absolute."""
    paths: dict[str, Any] = {}
    for key, names in (("data", sources), ("eval_data", settings.eval_data), ("test_data", settings.test_data)):
        if names:
            paths[key] = [absolute_name(name) for name in names]
    if settings.order:
        paths["order"] = absolute_name(settings.order)
    if settings.chat_template and settings.chat_template not in BUILT_IN:
        paths["chat_template"] = absolute_name(settings.chat_template)
    return paths


def absolute_name(name: str) -> str:
    """Returns a name that finds the same source from any working directory."""
    if "://" in name:
        return name
    path = Path(name).expanduser()
    dataset_folder = Path(name.partition(":")[0]).expanduser()
    if path.exists() or dataset_folder.is_dir():
        return str(path.absolute())
    if WILDCARD.search(name):
        return str(glob.escape(str(Path.cwd())) / path)
    return name


def is_on_this_machine(name: str) -> bool:
    """Tells whether a name that a run has recorded can be read without fetching anything."""
    return Path(name).is_absolute() or name.startswith(in_memory.SCHEME)


def _find_source(name: str, settings: DataConfig) -> DataSource:
    path = Path(name).expanduser()
    with _reading(name):
        if name.startswith("ipfs://"):
            return ipfs_source(name, settings)
        if "://" in name:
            return _url_source(name)
        if path.is_file():
            return DataSource(name, {"train": [local_file(name, path)]})
        if is_dataset(name):
            return dataset_source(name)
        if path.is_dir():
            return folder_source(name, path)
        source = glob_source(name)
    if source:
        return source
    if path.exists():
        raise UserError(f"{name} is not a file or a folder. Save it as a file first: data is read more than once.")
    hint = "A Hub dataset is OWNER/NAME."
    if " " in name and not format_of(name):
        hint += ' In Python, give the texts themselves as [{"text": ...}, ...].'
    raise UserError(f"Cannot find {name}: no such file or folder, and no file matches it. {hint}")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None


# Local names, which may be a shell's expansion of a glob.


def _local_sources(names: list[str], settings: DataConfig) -> list[DataSource]:
    """In `notes/* faq.csv` the notes are joined, and the table stays a source of its own."""
    depth = len(_common_folder(names).parts)
    groups: list[list[str]] = []
    for _, neighbours in groupby(names, key=lambda name: _local_path(name).parts[depth : depth + 1]):
        in_one_subfolder = list(neighbours)
        if _are_many(in_one_subfolder):
            groups.append(in_one_subfolder)
        else:
            groups += [[name] for name in in_one_subfolder]

    single_names = [group[0] for group in groups if len(group) == 1]
    if len(groups) >= _MANY_NAMES or _are_many(single_names):
        groups = [names]
    if len(groups) == len(names):
        return _separate_sources(names, settings)
    return [source for group in groups for source in _joined_sources(group, settings)]


def _are_many(names: Sequence[str]) -> bool:
    if len(names) >= _MANY_NAMES:
        return True
    documents = [_local_path(name) for name in names if format_of(name) in (None, "text")]
    notes = [path for path in documents if path.is_file() and path.stat().st_size < _NOTE_BYTES]
    return len(notes) >= _MANY_NOTES


def _separate_sources(names: Sequence[str], settings: DataConfig) -> list[DataSource]:
    """A few names in one folder may be a shell's expansion too, so what that folder would leave out is left out."""
    folders = {_local_path(name).parent for name in names}
    if len(names) == 1 or len(folders) > 1:
        return [_find_source(name, settings) for name in names]
    sources, left_out = _admitted_sources(names, settings)
    _add_skipped(sources[0].left_out, left_out)
    return sources


def _joined_sources(names: Sequence[str], settings: DataConfig) -> list[DataSource]:
    """Returns the names as one source, followed by any datasets among them, whose own splits keep them apart."""
    if len(names) == 1:
        return [_find_source(names[0], settings)]
    sources, left_out = _admitted_sources(names, settings)
    plain = [source for source in sources if len(source.splits) == 1]
    datasets = [source for source in sources if len(source.splits) > 1]
    if not plain:
        _add_skipped(datasets[0].left_out, left_out)
        return datasets
    return [_join(plain, _common_folder(names), left_out), *datasets]


def _join(sources: Sequence[DataSource], root: Path, left_out: SkippedPaths) -> DataSource:
    """Makes one source of many below `root`, with the splits that the names of their files would give in a folder."""
    all_files = [file for source in sources for file in source.splits["train"]]
    path_of = {file.name: Path(os.path.relpath(_local_path(file.name), root)).as_posix() for file in all_files}
    split_of = named_splits([path for path in path_of.values() if format_of(path)])

    splits: dict[Split, list[File]] = {"train": []}
    members = []
    for source in sources:
        _add_skipped(left_out, source.left_out, prefix=f"{source.name.rstrip('/')}/")
        member = DataSource(source.name, {})
        for file in source.splits["train"]:
            path = path_of[file.name]
            # Unlike a folder's, a file that was named is read whatever its ending.
            split = split_of.get(path) if format_of(path) else "train"
            if split is None:
                _add_skipped(left_out, {BESIDE_SPLITS: [path]})
            else:
                splits.setdefault(split, []).append(file)
                member.splits.setdefault(split, []).append(file)
        members.append(member)

    name = f"{sources[0].name} and {len(sources) - 1:,} more"
    return DataSource(name, splits, left_out, split_notes=describe_named_splits(split_of), members=members)


def _admitted_sources(names: Sequence[str], settings: DataConfig) -> tuple[list[DataSource], SkippedPaths]:
    """Returns the sources of the names that are data, and the other names by reason."""
    root = _common_folder(names)
    tree = Tree.local(root)
    sources = []
    for name in names:
        parts = _local_path(name).relative_to(root).parts
        path = "/".join(parts)
        if not _local_path(name).exists():
            tree.leave_out(path, LINK)
        elif tree.admits(path, asked_for=[part for part in parts if part.startswith(".")]):
            try:
                sources.append(_find_source(name, settings))
            except NothingToRead:
                if len(names) < _MANY_NOTES:
                    raise
                tree.leave_out(path, "skipped, as a folder with nothing to read")
    if not sources:
        reasons = "; ".join(tallies(tree.left_out))
        raise UserError(f"None of the {len(names):,} names is data: {reasons}. To read one anyway, name it alone.")
    return sources, tree.left_out


def _add_skipped(left_out: SkippedPaths, more: SkippedPaths, prefix: str = "") -> None:
    for reason, paths in more.items():
        left_out.setdefault(reason, []).extend(prefix + path for path in paths)


def _drive(name: str) -> str | None:
    """Returns None unless the name is a local path. Paths on different drives of Windows have no folder in common."""
    path = _local_path(name)
    return path.drive if os.path.lexists(path) else None


def _local_path(name: str) -> Path:
    """Links are not resolved, so that a name keeps its place among the others."""
    return Path(os.path.abspath(Path(name).expanduser()))  # noqa: PTH100


def _common_folder(names: Sequence[str]) -> Path:
    parents = [_local_path(name).parent for name in names]
    return Path(os.path.commonpath(parents))


# Hub datasets, and local folders in their layout.


def is_dataset(name: str) -> bool:
    """Tells whether `name` is NAME[:CONFIG[:SPLIT]]. What looks like a mistyped path is never sent to the Hub."""
    base, _, _ = _parse_dataset_name(name)
    folder = Path(base).expanduser()
    if not folder.is_dir():
        looks_like_path = format_of(base) is not None or folder.parent.exists()
        return bool(_HUB_ID.fullmatch(base)) and not looks_like_path
    if base != name or _saved_dataset_files(folder):
        return True
    card = folder / "README.md"
    return card.is_file() and bool(_CARD_WITH_CONFIGS.match(card.read_bytes()))


def dataset_source(name: str) -> DataSource:
    base, config, named_split = _parse_dataset_name(name)
    folder = Path(base).expanduser()
    urls_by_split = _saved_dataset_files(folder)
    if not urls_by_split:
        urls_by_split = _listed_dataset_files(str(folder.absolute()) if folder.is_dir() else base, config)

    own_names = list(urls_by_split)
    chosen: dict[Split, str] = {"train": named_split} if named_split else dataset_splits(own_names)
    trained = chosen.get("train", "train")
    if trained not in own_names:
        raise UserError(f"{base} has no split {trained}. Write {base}:{config}:SPLIT, with: {listing(own_names, 20)}.")

    def make_file(url: str) -> File:
        if "://" in url:
            return _remote_file(f"{name}/{posixpath.basename(url)}", url)
        return local_file(url, Path(url))

    splits = {split: [make_file(url) for url in urls_by_split[own_name]] for split, own_name in chosen.items()}
    return DataSource(name, splits, split_notes=[describe_dataset_splits(trained, own_names)])


def _parse_dataset_name(name: str) -> tuple[str, str, str]:
    """Returns the dataset, the config and the split, of which the last two may be empty."""
    if Path(name).expanduser().exists():
        return name, "", ""
    base, _, rest = name.partition(":")
    config, _, split = rest.partition(":")
    return base, config, split


def _saved_dataset_files(folder: Path) -> dict[str, list[str]]:
    """Returns the files of each split if `save_to_disk` wrote the folder, and otherwise nothing."""
    index = folder / "dataset_dict.json"
    if index.is_file():
        folders = {split: folder / split for split in json.loads(index.read_bytes())["splits"]}
    elif (folder / "state.json").is_file() and any(folder.glob("data-*.arrow")):
        folders = {"train": folder}
    else:
        return {}
    return {split: sorted(map(str, path.glob("data-*.arrow"))) for split, path in folders.items()}


def _listed_dataset_files(base: str, config: str) -> dict[str, list[str]]:
    datasets = import_extra("datasets")
    try:
        builder = datasets.load_dataset_builder(base, config or None)
    except Exception as error:  # The library has no common base for its failures.
        message = str(error).partition("Example of usage")[0]
        reason = " ".join(message.split())[:400].rstrip(".")
        opening = "Cannot load" if Path(base).is_dir() else f"There is no file or folder {base}, and cannot load"
        raise UserError(f"{opening} the dataset {base}: {reason}. A config is named as {base}:CONFIG.") from None
    return {str(split): list(urls) for split, urls in builder.config.data_files.items()}


# Files behind fsspec URLs.


def _url_source(url: str) -> DataSource:
    if url.startswith(_WEB_SCHEMES):  # A web page is not a folder, and "?" starts a query.
        name = re.split(r"[?#]", url)[0]
        return DataSource(url, {"train": [_remote_file(name, url)]})

    with _fetching(url):
        filesystem, path = _open(url)
        scheme = url.partition("://")[0]

        def make_file(remote_path: str) -> File:
            return _remote_file(f"{scheme}://{remote_path}", url, (filesystem, remote_path))

        if WILDCARD.search(path):
            remote_paths, left_out = _remote_glob(filesystem, path)
            return DataSource(url, {"train": [make_file(remote_path) for remote_path in remote_paths]}, left_out)
        if not filesystem.isdir(path):
            return DataSource(url, {"train": [make_file(path)]})

        full_paths = {found.removeprefix(path).lstrip("/"): found for found in filesystem.find(path)}
        tree = Tree.of_files(full_paths)
        admitted = [relative for relative in full_paths if tree.admits(relative)]
        return listed_source(url, admitted, tree, lambda relative: make_file(full_paths[relative]))


def _remote_glob(filesystem: Any, pattern: str) -> tuple[list[str], SkippedPaths]:
    """Returns the matching files that may be data, and the others by reason."""
    matches = sorted(filter(filesystem.isfile, filesystem.glob(pattern)))
    if not matches:
        raise FileNotFoundError
    root = WILDCARD.split(pattern)[0].rpartition("/")[0]
    full_paths = {found.removeprefix(root).lstrip("/"): found for found in matches}

    def list_names(relative: str) -> set[str]:
        if relative in full_paths:
            return set()
        folder = posixpath.join(root, relative).rstrip("/")
        return {posixpath.basename(found.rstrip("/")) for found in filesystem.ls(folder, detail=False)}

    tree = Tree(list_names)
    admitted = [found for relative, found in full_paths.items() if tree.admits(relative, pattern.split("/"))]
    return admitted, tree.left_out


def _remote_file(name: str, url: str, opened: tuple[Any, str] | None = None) -> File:
    with _fetching(name):
        filesystem, path = opened or _open(url)
        info = filesystem.info(path)

    # The Hub gives a hash of the content, so the download can wait until the file is read.
    blob_id = info.get("blob_id")
    if blob_id:
        fetch = partial(_download, name, filesystem, path, digest(blob_id), is_versioned=True)
        return File(name, blob_id, fetch, is_remote=True)

    version = [info[key] for key in _VERSION_KEYS if info.get(key)]
    key = digest(url, path, version, info.get("size"))
    return local_file(name, _download(name, filesystem, path, key, is_versioned=bool(version)))


def _download(name: str, filesystem: Any, path: str, key: str, is_versioned: bool) -> Path:
    """Returns a local copy of a file, which is fetched again unless the server vouches for the one in the cache.

    fsspec's own `filecache` cannot do this. It takes a web file to be unchanging, and workers that download into it
    at once would read each other's half-written copies.
    """
    with entry("downloads", key) as (copy, partial_folder):
        if not (is_versioned and copy.exists()):
            with _fetching(name):
                filesystem.get_file(path, str(partial_folder / "file"))
            (partial_folder / "file").replace(copy)
    return copy


def _open(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a URL, and the path within it."""
    import aiohttp
    import fsspec

    if not url.startswith(_WEB_SCHEMES):
        return fsspec.url_to_fs(url)
    # Left alone, aiohttp ignores $HTTPS_PROXY and ends any download after five minutes.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    return fsspec.url_to_fs(url, client_kwargs={"timeout": timeout, "trust_env": True})


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except ShoestringError:
        raise
    except FileNotFoundError as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise UserError(f"Cannot find {name}{cause}.") from None
    except Exception as error:  # Each kind of file system has failures of its own.
        raise UserError(f"Cannot fetch {name}: {error}") from None
