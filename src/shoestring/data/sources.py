"""From a source's name to its files, in a fixed order."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shoestring.config.data import DataSettings
from shoestring.data.files import format_of
from shoestring.errors import UserError

Split = Literal["train", "eval", "test"]
SPLIT_OF: dict[str, Split] = {"train": "train", "test": "test"}
SPLIT_OF |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "eval")
_SPLIT_FILE = re.compile(rf"(?:^|(?<=/))({'|'.join(SPLIT_OF)})(?:[-_]\d[^/]*)?\.[^/]*$", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(rf"(?:^|(?<=/))({'|'.join(SPLIT_OF)})/", re.IGNORECASE)
_ABOUT_DATA = re.compile(r"(?:^|/)(readme|licen[cs]e|metadata|dataset_infos?)\.(md|txt|rst|json)$", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    name: str  # as messages give it; its ending says how to read it
    digest: str  # of the content
    fetch: Callable[[], Path]  # a remote file is only downloaded once it is read
    is_remote: bool = False


@dataclass(frozen=True)
class Source:
    name: str
    splits: dict[Split, list[File]]  # always has "train"
    notes: list[str] = field(default_factory=list)


def find_source(name: str, settings: DataSettings) -> Source:
    from shoestring.data import hub, ipfs, remote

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
        if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
            paths = [
                file for match in matches for file in (filter(_is_known, _walk(match)) if match.is_dir() else [match])
            ]
            return Source(name, {"train": [local_file(str(file), file) for file in dict.fromkeys(paths)]})
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None
    if path.exists():
        raise UserError(f"{name} is not a file or a folder. Save it as a file first: data is read more than once.")
    raise UserError(f"Cannot find {name}: no such file or folder, and no file matches it. A Hub dataset is OWNER/NAME.")


def local_file(name: str, path: Path) -> File:
    return File(name, file_digest(path), lambda: path)


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def folder_source(name: str, folder: Path) -> Source:
    def file(inner: str) -> File:
        return local_file(f"{name.rstrip('/')}/{inner}", folder / inner)

    lists = folder / "splits" / "default"
    if (lists / "train_tasks.txt").is_file() and (folder / "tasks").is_dir():  # Natural Instructions
        splits: tuple[Split, ...] = ("train", "test")
        tasks = {
            split: path.read_text("utf-8-sig").split()
            for split in splits
            if (path := lists / f"{split}_tasks.txt").exists()
        }
        return Source(name, {split: [file(f"tasks/{task}.json") for task in tasks[split]] for split in tasks})
    return listed_source(name, [path.relative_to(folder).as_posix() for path in _walk(folder)], file)


def listed_source(name: str, inners: Sequence[str], file: Callable[[str], File]) -> Source:
    """A folder's files of known formats. Tables and folders named train, validation and test are its splits."""
    visible = sorted(inner for inner in inners if not any(part.startswith(".") for part in inner.split("/")))
    known, other = ([inner for inner in visible if bool(format_of(inner)) is wanted] for wanted in (True, False))
    if not known:
        hint = (
            f" To read other files as text, use a glob such as '{name.rstrip('/')}/**/*{Path(other[0]).suffix}'."
            if other
            else ""
        )
        raise UserError(f"{name} holds no text, Markdown, CSV, JSON or Parquet files.{hint}")
    named = _splits(known)
    splits: dict[Split, list[File]] = {"train": []}
    for inner, split in named.items():
        splits.setdefault(split, []).append(file(inner))
    skipped = {"of other kinds or links": other, "not in the dataset's splits": [i for i in known if i not in named]}
    return Source(
        name, splits, [f"{len(left):,} skipped, {why} (first: {left[0]})" for why, left in skipped.items() if left]
    )


def _splits(inners: Sequence[str]) -> dict[str, Split]:
    """The split of each file to be read. What lies beside a dataset's splits describes or repeats them."""
    data = [inner for inner in inners if not _ABOUT_DATA.search(inner)]
    tables = {inner for inner in data if format_of(inner) != "text"}
    found = {
        inner: match
        for inner in data
        if (match := (inner in tables and _SPLIT_FILE.search(inner)) or _SPLIT_FOLDER.search(inner))
    }
    named = {inner: SPLIT_OF[match[1].lower()] for inner, match in found.items()}
    # Notes may have a folder called "train" or "dev", so without tables nothing else may be there.
    is_all_split = len(named) == len(data) and "test" in named.values()
    trained = [inner for inner in named if named[inner] == "train" and (inner in tables or is_all_split)]
    if not trained:
        return dict.fromkeys(inners, "train")
    roots = tuple({inner[: found[inner].start()] for inner in trained})
    named = {inner: split for inner, split in named.items() if inner in tables or inner.startswith(roots)}
    has_held_out = set(named.values()) != {"train"}
    rest = {inner for inner in data if inner not in named and not (has_held_out and inner.startswith(roots))}
    rest |= {inner for inner in inners if rest and not inner.startswith(roots)}  # the README of notes around it
    return {inner: named.get(inner, "train") for inner in inners if inner in named or inner in rest}


def absolute(settings: DataSettings, sources: Sequence[str]) -> dict[str, Any]:
    """The settings that name files, with local paths made absolute."""
    from shoestring.data.chat import BUILT_IN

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


def _is_known(path: Path) -> bool:
    return format_of(path.name) is not None


def _walk(folder: Path) -> Iterator[Path]:
    """Files, and the links to folders that are not followed, without anything hidden and without run folders."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        is_run = entry.is_dir() and all(Path(entry, name).exists() for name in ("config.yaml", "metrics.jsonl"))
        if entry.name.startswith(".") or is_run:
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(Path(entry))
        elif entry.is_file() or not _is_known(Path(entry)):
            yield Path(entry)
