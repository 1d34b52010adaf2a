"""A source's files, in a fixed order, and how those of a folder or a glob are listed.

Which entries of a folder are never data: hidden ones, and the folders of runs, models and tools.
"""

import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from pathlib import Path
from posixpath import join

from shoestring.config.file import RECORD_KEY
from shoestring.data.readers import format_of
from shoestring.data.records import tally
from shoestring.data.splits import SPLIT_NAMES, Split, named_splits
from shoestring.errors import UserError

HIDDEN = "skipped, hidden"
TOOLS = "skipped, as a tool's folder"
RUN = "skipped, as a run's output"
MODEL = "skipped, as a model's files"
LINK = "skipped, as a broken link or a link to a folder"
SPECIAL = "skipped, as neither a file nor a folder"
OTHER_KIND = "skipped, of other kinds"

_TOOL_FOLDER = re.compile(
    r"node_modules|bower_components|__pycache__|__MACOSX|(site|dist)-packages|.*\.(egg|dist)-info|\$RECYCLE\.BIN"
)
_TOOL_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}  # a folder that holds one is an environment or a cache
_RUN_ENTRIES = {"config.yaml", "metrics.jsonl", "report.html", "trace.json"}
_RUN_ENTRIES |= {"checkpoints", "model", "replicas", "paths", "tensorboard", "wandb"}
_MODEL_CONFIGS = {"config.json", "adapter_config.json", "Modelfile"}
_MODEL_FILE = re.compile(r".*\.(safetensors|gguf)|pytorch_model.*\.(bin|pt)|tokenizer_config\.json")
_MODEL_ENTRY = re.compile(
    r"(.*config|.*\.index|tokenizer|vocab|added_tokens|special_tokens_map|chat_template|shoestring|checkpoint)\.json"
    r"|merges\.txt|vocab\.txt|README\.md|Modelfile|optimizer|.*\.(safetensors|gguf|bin|pt|model|jinja)"
)


SkippedPaths = dict[str, list[str]]  # for each reason, the paths that it applies to


def tallies(left_out: SkippedPaths) -> list[str]:
    return [tally(len(paths), reason, paths[0]) for reason, paths in left_out.items()]


class Tree:
    """The entries below one folder, local or remote. Paths are relative to it with "/", and "" is the folder itself."""

    def __init__(self, names_in: Callable[[str], Collection[str]], local_root: Path | None = None) -> None:
        self._names_in = cache(names_in)
        self._local_root = local_root
        self._kind_of = cache(self._find_kind)
        self._left_out: dict[str, dict[str, None]] = defaultdict(dict)  # for each reason, its paths in order

    @classmethod
    def local(cls, root: Path) -> "Tree":
        def names_in(inner: str) -> Collection[str]:
            return {path.name for path in (root / inner).iterdir()} if (root / inner).is_dir() else ()

        return cls(names_in, root)

    @classmethod
    def of_files(cls, inners: Iterable[str]) -> "Tree":
        names = defaultdict(set)
        for inner in inners:
            folder = ""
            for part in inner.split("/"):
                names[folder].add(part)
                folder = join(folder, part)
        return cls(lambda inner: names.get(inner, ()))

    def admits(self, inner: str, asked_for: Collection[str] = ()) -> bool:
        """Whether the entry may be data. If not, it is counted, or else the folder above it that rules it out.

        `asked_for` has the names of hidden entries and tools' folders that the user spelled out.
        """
        path = ""
        for part in inner.split("/"):
            own_reason = None if path else self._root_owns(part)
            path = join(path, part)
            if own_reason:
                reason: str | None = own_reason
            elif part.startswith(".") and part not in asked_for:
                reason = HIDDEN
            else:
                reason = self._kind_of(path)
            if reason and not (reason == TOOLS and part in asked_for):
                self.leave_out(path, reason)
                return False
        return True

    def walk(self, folder: str = "", asked_for: Collection[str] = ()) -> Iterator[str]:
        """The admitted files below a folder of a local tree, by name. Links to folders are not followed."""
        assert self._local_root is not None
        for entry in sorted(os.scandir(self._local_root / folder), key=lambda entry: entry.name):
            inner = join(folder, entry.name)
            if entry.is_symlink() and not os.path.isfile(entry):  # noqa: PTH113
                self.leave_out(inner, LINK)
            elif not self.admits(inner, asked_for):
                continue
            elif entry.is_dir():
                yield from self.walk(inner, asked_for)
            elif entry.is_file():
                yield inner
            else:
                self.leave_out(inner, SPECIAL)

    def leave_out(self, inner: str, reason: str) -> None:
        self._left_out[reason][inner] = None

    def take_back(self, inners: Iterable[str]) -> None:
        """Files of unknown kinds are read after all where a glob matches both them and their folder."""
        for inner in inners:
            self._left_out[OTHER_KIND].pop(inner, None)

    @property
    def left_out(self) -> SkippedPaths:
        return {reason: list(paths) for reason, paths in self._left_out.items() if paths}

    def _root_owns(self, name: str) -> str | None:
        """The named folder may itself hold a run, as with `--out notes`, or a model. The rest of it is data."""
        kind = self._kind_of("")
        if (kind == RUN and name in _RUN_ENTRIES) or (kind == MODEL and _MODEL_ENTRY.fullmatch(name)):
            return kind
        return None

    def _find_kind(self, inner: str) -> str | None:
        """Why a folder is not data. None for any other folder, and for a file."""
        if _TOOL_FOLDER.fullmatch(inner.rpartition("/")[2]):
            return TOOLS
        names = self._names_in(inner)
        if not names:
            return None
        if not _TOOL_MARKS.isdisjoint(names):
            return TOOLS
        if self._is_run(inner, names):
            return RUN
        if not _MODEL_CONFIGS.isdisjoint(names) and any(map(_MODEL_FILE.fullmatch, names)):
            return MODEL
        return None

    def _is_run(self, inner: str, names: Collection[str]) -> bool:
        # On the other machines of a run, its folder has only these.
        for folder, prefix in (("paths", "machine-"), ("replicas", "worker-")):
            if folder in names and any(name.startswith(prefix) for name in self._names_in(join(inner, folder))):
                return True
        if "config.yaml" not in names:
            return False
        if "metrics.jsonl" in names:
            return True
        # A run that was killed early has written nothing but its settings.
        if self._local_root is None or not (config := self._local_root / inner / "config.yaml").is_file():
            return False
        return f"\n{RECORD_KEY}:".encode() in config.read_bytes()


WILDCARD = re.compile(r"[*?[]")
_ESCAPED = re.compile(r"\[([*?[])\]")  # as in a[[]1], where the wildcard stands for itself


@dataclass(frozen=True)
class File:
    name: str  # as messages give it; its ending says how to read it
    digest: str  # of the content
    fetch: Callable[[], Path]  # a remote file is only downloaded once it is read
    is_remote: bool = False
    rows_of: str | None = None  # For data given in Python, this is what to call it, such as "the DataFrame".

    def place(self, line: int) -> str:
        """Names a line of the file for a message. Line 0 is the whole file, and rows count from 0 as in Python."""
        if self.rows_of:
            return f"{self.rows_of}, row {line - 1}" if line else self.rows_of
        return f"{self.name}:{line}" if line else self.name


@dataclass(frozen=True)
class DataSource:
    name: str
    splits: dict[Split, list[File]]  # always has "train"
    left_out: SkippedPaths = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    split_notes: list[str] = field(default_factory=list)  # which of its splits are trained on, if it is trained on
    members: list["DataSource"] = field(default_factory=list)  # one for each name, if many names were joined into it
    label: str | None = None  # Messages use this in place of a name that means nothing to the user.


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
