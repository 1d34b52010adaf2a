"""A source's files in a fixed order, and how those of a folder or a glob are listed.

Hidden entries, and the folders of runs, models and tools, are never data. Whatever is left out is counted by reason.
"""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from posixpath import basename, join

from shoestring.config.file import RECORD_KEY
from shoestring.data.readers import format_of
from shoestring.data.records import tally
from shoestring.data.splits import SPLIT_NAMES, Split, named_splits
from shoestring.errors import UserError

SkippedPaths = dict[str, list[str]]  # Each reason has the paths that it applies to.

# These are the reasons for leaving an entry out, as the summary gives them.
HIDDEN = "skipped, hidden"
TOOLS = "skipped, as a tool's folder"
RUN = "skipped, as a run's output"
MODEL = "skipped, as a model's files"
LINK = "skipped, as a broken link or a link to a folder"
SPECIAL = "skipped, as neither a file nor a folder"
OTHER_KIND = "skipped, of other kinds"
BESIDE_SPLITS = "skipped, beside the data itself"

WILDCARD = re.compile(r"[*?[]")
_ESCAPED_WILDCARD = re.compile(r"\[([*?[])\]")  # In a[[]1], the wildcard stands for itself.
_TOOL_FOLDER = re.compile(
    r"node_modules|bower_components|__pycache__|__MACOSX|(site|dist)-packages|.*\.(egg|dist)-info|\$RECYCLE\.BIN"
)
_TOOL_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}  # A folder that holds one is an environment or a cache.
_RUN_FILES = {"config.yaml", "metrics.jsonl", "report.html", "trace.json"}
_RUN_ENTRIES = _RUN_FILES | {"checkpoints", "model", "replicas", "paths", "tensorboard", "wandb"}
_MODEL_CONFIGS = {"config.json", "adapter_config.json", "Modelfile"}
_MODEL_FILE = re.compile(r".*\.(safetensors|gguf)|pytorch_model.*\.(bin|pt)|tokenizer_config\.json")
_MODEL_ENTRY = re.compile(
    r"(.*config|.*\.index|tokenizer|vocab|added_tokens|special_tokens_map|chat_template|shoestring|checkpoint)\.json"
    r"|merges\.txt|vocab\.txt|README\.md|Modelfile|optimizer|.*\.(safetensors|gguf|bin|pt|model|jinja)"
)


@dataclass(frozen=True)
class File:
    """One file of a source, local or remote."""

    name: str  # Its ending says how to read it.
    digest: str  # This is a hash of its content.
    fetch: Callable[[], Path]  # A remote file is downloaded only once it is read.
    is_remote: bool = False
    rows_of: str | None = None  # For data given in Python, this is what to call it, such as "the DataFrame".

    def place(self, line: int) -> str:
        """Names a line of the file for a message. Line 0 is the whole file, and rows count from 0 as in Python."""
        if self.rows_of:
            return f"{self.rows_of}, row {line - 1}" if line else self.rows_of
        return f"{self.name}:{line}" if line else self.name


@dataclass(frozen=True)
class DataSource:
    """The files that one name stands for, by split."""

    name: str
    splits: dict[Split, list[File]]  # This always has "train", except in a member.
    left_out: SkippedPaths = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    split_notes: list[str] = field(default_factory=list)  # These are shown only if the source is trained on.
    members: list["DataSource"] = field(default_factory=list)  # Where many names were joined, each has one here.
    label: str | None = None  # Messages use this in place of a name that means nothing to the user.


class NothingToRead(UserError):
    """A folder or a glob has no file that is data."""


class Tree:
    """Decides which entries below one folder, local or remote, may be data, and counts the others.

    Paths are relative to the folder and use "/", and "" is the folder itself. `list_names` returns the names inside a
    path, or nothing for a file.
    """

    def __init__(self, list_names: Callable[[str], Collection[str]], local_root: Path | None = None) -> None:
        self._list_names = cache(list_names)
        self._local_root = local_root
        self._folder_reason = cache(self._find_folder_reason)
        self._left_out: dict[str, dict[str, None]] = defaultdict(dict)  # The inner dicts serve as ordered sets.

    @classmethod
    def local(cls, root: Path) -> "Tree":
        def list_names(path: str) -> Collection[str]:
            folder = root / path
            return {child.name for child in folder.iterdir()} if folder.is_dir() else ()

        return cls(list_names, root)

    @classmethod
    def of_files(cls, paths: Iterable[str]) -> "Tree":
        names_by_folder = defaultdict(set)
        for path in paths:
            folder = ""
            for name in path.split("/"):
                names_by_folder[folder].add(name)
                folder = join(folder, name)
        return cls(lambda path: names_by_folder.get(path, ()))

    @property
    def left_out(self) -> SkippedPaths:
        return {reason: list(paths) for reason, paths in self._left_out.items() if paths}

    def admits(self, path: str, asked_for: Collection[str] = ()) -> bool:
        """Tells whether the entry may be data. If not, counts it, or else the folder above it that rules it out.

        `asked_for` has the names of hidden entries and of tools' folders that the user spelled out.
        """
        ancestor = ""
        for name in path.split("/"):
            ancestor = join(ancestor, name)
            reason = self._reason_to_skip(ancestor, is_asked_for=name in asked_for)
            if reason:
                self.leave_out(ancestor, reason)
                return False
        return True

    def walk(self, folder: str = "", asked_for: Collection[str] = ()) -> Iterator[str]:
        """Yields the admitted files below a folder of a local tree, by name. Links to folders are not followed."""
        assert self._local_root is not None
        for entry in sorted(os.scandir(self._local_root / folder), key=lambda entry: entry.name):
            path = join(folder, entry.name)
            if entry.is_symlink() and not os.path.isfile(entry):  # noqa: PTH113
                self.leave_out(path, LINK)
            elif not self.admits(path, asked_for):
                continue
            elif entry.is_dir():
                yield from self.walk(path, asked_for)
            elif entry.is_file():
                yield path
            else:
                self.leave_out(path, SPECIAL)

    def leave_out(self, path: str, reason: str) -> None:
        self._left_out[reason][path] = None

    def take_back(self, paths: Iterable[str]) -> None:
        """Files of unknown kinds are read after all where a glob matches both them and their folder."""
        for path in paths:
            self._left_out[OTHER_KIND].pop(path, None)

    def _reason_to_skip(self, path: str, is_asked_for: bool) -> str | None:
        name = basename(path)
        # The named folder may itself hold a run, as with `--out notes`, or a model. The rest of it is data.
        if name == path:
            root_reason = self._folder_reason("")
            if root_reason == RUN and name in _RUN_ENTRIES:
                return RUN
            if root_reason == MODEL and _MODEL_ENTRY.fullmatch(name):
                return MODEL
        if name.startswith(".") and not is_asked_for:
            return HIDDEN
        reason = self._folder_reason(path)
        return None if reason == TOOLS and is_asked_for else reason

    def _find_folder_reason(self, path: str) -> str | None:
        """Returns why a folder is not data, or None for any other folder and for a file."""
        if _TOOL_FOLDER.fullmatch(basename(path)):
            return TOOLS
        names = self._list_names(path)
        if not names:
            return None
        if not _TOOL_MARKS.isdisjoint(names):
            return TOOLS
        if self._is_run(path, names):
            return RUN
        if not _MODEL_CONFIGS.isdisjoint(names) and any(map(_MODEL_FILE.fullmatch, names)):
            return MODEL
        return None

    def _is_run(self, path: str, names: Collection[str]) -> bool:
        # On the other machines of a run, its folder has only these.
        for folder, prefix in (("paths", "machine-"), ("replicas", "worker-")):
            if folder in names and any(name.startswith(prefix) for name in self._list_names(join(path, folder))):
                return True
        if "config.yaml" not in names:
            return False
        if "metrics.jsonl" in names:
            return True
        # A run that was killed early has written nothing but its settings.
        if self._local_root is None:
            return False
        config = self._local_root / path / "config.yaml"
        return config.is_file() and f"\n{RECORD_KEY}:".encode() in config.read_bytes()


def local_file(name: str, path: Path) -> File:
    return File(name, file_digest(path), lambda: path)


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def tallies(left_out: SkippedPaths) -> list[str]:
    return [tally(len(paths), reason, paths[0]) for reason, paths in left_out.items()]


def folder_source(name: str, folder: Path) -> DataSource:
    def make_file(path: str) -> File:
        return local_file(f"{name.rstrip('/')}/{path}", folder / path)

    # Natural Instructions lists the tasks of each split in a text file.
    task_lists = folder / "splits" / "default"
    if (task_lists / "train_tasks.txt").is_file() and (folder / "tasks").is_dir():
        splits: dict[Split, list[File]] = {}
        split: Split
        for split in ("train", "test"):
            task_list = task_lists / f"{split}_tasks.txt"
            if task_list.exists():
                splits[split] = [make_file(f"tasks/{task}.json") for task in task_list.read_text("utf-8-sig").split()]
        return DataSource(name, splits)

    tree = Tree.local(folder)
    return listed_source(name, list(tree.walk()), tree, make_file)


def listed_source(name: str, paths: Sequence[str], tree: Tree, make_file: Callable[[str], File]) -> DataSource:
    """Returns the source of a folder whose tree admits `paths`: its files of known formats, split by their names."""
    known = _of_known_formats(sorted(paths), tree)
    if not known:
        raise _nothing_to_read(name, tree)
    split_of = named_splits(known)
    splits: dict[Split, list[File]] = {"train": []}
    for path in known:
        if path in split_of:
            splits.setdefault(split_of[path], []).append(make_file(path))
        else:
            tree.leave_out(path, BESIDE_SPLITS)
    return DataSource(name, splits, tree.left_out, split_notes=describe_named_splits(split_of))


def describe_named_splits(split_of: dict[str, Split]) -> list[str]:
    notes = []
    for split in ("eval", "test"):
        paths = [path for path in split_of if split_of[path] == split]
        if paths:
            notes.append(tally(len(paths), f"not trained on, as the {SPLIT_NAMES[split]} split", paths[0]))
    return notes


def glob_source(name: str) -> DataSource | None:
    """Returns every file that matches, whatever its ending, and those of known formats in the folders that match."""
    pattern = Path(name).expanduser()
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    if not matches:
        return None
    root = fixed_folder(name)
    tree = Tree.local(root)
    paths = []
    for match in matches:
        parts = match.relative_to(root).parts
        path = "/".join(parts)
        # Only a pattern that asks for hidden entries matches them.
        asked_for = [part for part in parts if part.startswith(".") or part in pattern.parts]
        if path and not tree.admits(path, asked_for):
            continue
        if match.is_dir():
            paths += _of_known_formats(list(tree.walk(path, asked_for)), tree)
        elif match.exists():
            paths.append(path)
        else:
            tree.leave_out(path, LINK)
    files = [local_file(str(root / path), root / path) for path in dict.fromkeys(paths)]
    tree.take_back(paths)
    if not files:
        raise _nothing_to_read(name, tree)
    return DataSource(name, {"train": files}, tree.left_out)


def fixed_folder(name: str) -> Path:
    """Returns the folder before a glob's first wildcard. A name that exists is no glob, and is returned itself."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    folder = Path()
    for part in path.parts[:-1]:
        if WILDCARD.search(_ESCAPED_WILDCARD.sub("", part)):
            break
        folder /= _ESCAPED_WILDCARD.sub(r"\1", part)
    return folder


def _of_known_formats(paths: Sequence[str], tree: Tree) -> list[str]:
    known = []
    for path in paths:
        if format_of(path):
            known.append(path)
        else:
            tree.leave_out(path, OTHER_KIND)
    return known


def _nothing_to_read(name: str, tree: Tree) -> NothingToRead:
    left_out = f": {'; '.join(tallies(tree.left_out))}" if tree.left_out else ""
    if os.path.lexists(name) or not WILDCARD.search(name):
        return NothingToRead(
            f"{name} holds no text, Markdown, CSV, JSON or Parquet files{left_out}. "
            "Save PDF and Word files as text first. "
            f"For text with other endings, use a glob such as '{name.rstrip('/')}/**/*.py'."
        )
    return NothingToRead(f"{name} matches no data{left_out}. To read a file that was skipped, name it.")
