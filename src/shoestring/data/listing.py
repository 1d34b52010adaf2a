"""Which entries of a folder are never data: hidden ones, and the folders of runs, models and tools."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from posixpath import join

from shoestring.config.file import RECORD_KEY
from shoestring.data.records import tally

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
