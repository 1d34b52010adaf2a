"""A source's files, in a fixed order, and how those of a folder or a glob are listed."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shoestring.data.files import format_of
from shoestring.data.records import tally
from shoestring.data.splits import Split, named_splits
from shoestring.errors import UserError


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


def local_file(name: str, path: Path) -> File:
    return File(name, file_digest(path), lambda: path)


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def glob_source(name: str) -> Source | None:
    matches = sorted(map(Path, glob.glob(str(Path(name).expanduser()), recursive=True)))  # noqa: PTH207
    paths = (path for match in matches for path in (filter(_is_known, _walk(match)) if match.is_dir() else [match]))
    return Source(name, {"train": [local_file(str(path), path) for path in dict.fromkeys(paths)]}) if matches else None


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
    """A folder's files of known formats, in the splits that their names give."""
    visible = sorted(inner for inner in inners if not any(part.startswith(".") for part in inner.split("/")))
    known = [inner for inner in visible if format_of(inner)]
    if not known:
        raise UserError(
            f"{name} holds no text, Markdown, CSV, JSON or Parquet files. Save PDF and Word files as text first. "
            f"For text with other endings, use a glob such as '{name.rstrip('/')}/**/*.py'."
        )
    named = named_splits(known)
    splits: dict[Split, list[File]] = {"train": []}
    for inner, split in named.items():
        splits.setdefault(split, []).append(file(inner))
    left_out = {
        "skipped, of other kinds or links": [inner for inner in visible if not format_of(inner)],
        "skipped, beside the data itself": [inner for inner in known if inner not in named],
        "not trained on, as the validation split": [inner for inner in named if named[inner] == "eval"],
        "not trained on, as the test split": [inner for inner in named if named[inner] == "test"],
    }
    return Source(name, splits, [tally(len(left), why, left[0]) for why, left in left_out.items() if left])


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
