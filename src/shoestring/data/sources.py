"""A source's files, in a fixed order, and how those of a folder or a glob are listed."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from shoestring.data.files import format_of
from shoestring.data.listing import LINK, OTHER_KIND, SkippedPaths, Tree, tallies
from shoestring.data.records import tally
from shoestring.data.splits import SPLIT_NAMES, Split, named_splits
from shoestring.errors import UserError

WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])\]")  # as in a[[]1], where the wildcard stands for itself


@dataclass(frozen=True)
class File:
    name: str  # as messages give it; its ending says how to read it
    digest: str  # of the content
    fetch: Callable[[], Path]  # a remote file is only downloaded once it is read
    is_remote: bool = False


@dataclass(frozen=True)
class DataSource:
    name: str
    splits: dict[Split, list[File]]  # always has "train"
    left_out: SkippedPaths = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    split_notes: list[str] = field(default_factory=list)  # which of its splits are trained on, if it is trained on
    members: list["DataSource"] = field(default_factory=list)  # one for each name, if many names were joined into it


def local_file(name: str, path: Path) -> File:
    return File(name, file_digest(path), lambda: path)


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def glob_source(name: str) -> DataSource | None:
    """Every file that matches, whatever its ending, and the files of known formats in the folders that match."""
    pattern = Path(name).expanduser()
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    if not matches:
        return None
    root = fixed_folder(name)
    tree = Tree.local(root)
    inners = []
    for match in matches:
        parts = match.relative_to(root).parts
        inner = "/".join(parts)
        # Only a pattern that asks for hidden entries matches them.
        asked_for = [part for part in parts if part.startswith(".") or part in pattern.parts]
        if inner and not tree.admits(inner, asked_for):
            continue
        if match.is_dir():
            inners += _known(list(tree.walk(inner, asked_for)), tree)
        elif match.exists():
            inners.append(inner)
        else:
            tree.leave_out(inner, LINK)
    files = [local_file(str(root / inner), root / inner) for inner in dict.fromkeys(inners)]
    tree.take_back(inners)
    if not files:
        raise _nothing_to_read(name, tree)
    return DataSource(name, {"train": files}, tree.left_out)


def fixed_folder(name: str) -> Path:
    """The folder before a glob's first wildcard. A name that is no glob is its own."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    folders = takewhile(lambda folder: not WILDCARD.search(_ESCAPED.sub("", folder)), path.parts[:-1])
    return Path(*(_ESCAPED.sub(r"\1", folder) for folder in folders))


def folder_source(name: str, folder: Path) -> DataSource:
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
        return DataSource(name, {split: [file(f"tasks/{task}.json") for task in tasks[split]] for split in tasks})
    tree = Tree.local(folder)
    return listed_source(name, list(tree.walk()), tree, file)


def listed_source(name: str, inners: Sequence[str], tree: Tree, file: Callable[[str], File]) -> DataSource:
    """Of the files that a folder's tree admits, those of known formats, in the splits that their names give."""
    known = _known(sorted(inners), tree)
    if not known:
        raise _nothing_to_read(name, tree)
    named = named_splits(known)
    splits: dict[Split, list[File]] = {"train": []}
    for inner in known:
        if inner in named:
            splits.setdefault(named[inner], []).append(file(inner))
        else:
            tree.leave_out(inner, "skipped, beside the data itself")
    split_notes = []
    for split in ("eval", "test"):
        if held := [inner for inner in named if named[inner] == split]:
            split_notes.append(tally(len(held), f"not trained on, as the {SPLIT_NAMES[split]} split", held[0]))
    return DataSource(name, splits, tree.left_out, split_notes=split_notes)


def _known(inners: Sequence[str], tree: Tree) -> list[str]:
    known = []
    for inner in inners:
        if format_of(inner):
            known.append(inner)
        else:
            tree.leave_out(inner, OTHER_KIND)
    return known


class NothingToRead(UserError):
    """A folder or a glob has no file that is data."""


def _nothing_to_read(name: str, tree: Tree) -> NothingToRead:
    left_out = f": {'; '.join(tallies(tree.left_out))}" if tree.left_out else ""
    if os.path.lexists(name) or not WILDCARD.search(name):
        return NothingToRead(
            f"{name} holds no text, Markdown, CSV, JSON or Parquet files{left_out}. "
            "Save PDF and Word files as text first. "
            f"For text with other endings, use a glob such as '{name.rstrip('/')}/**/*.py'."
        )
    return NothingToRead(f"{name} matches no data{left_out}. To read a file that was skipped, name it.")
