"""The cache folder, and the tokens of each source in it.

An entry is named by a hash of everything that it depends on, so it is never stale. It is built under a lock, in a
folder beside it that is renamed once complete, and is removed when nobody has used it for long. Tokens are
memory-mapped, so the data may be larger than RAM and all the workers of a machine share one copy.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray

from shoestring.config.settings import DataConfig
from shoestring.data.chat_template import Template
from shoestring.data.records import ReadStats
from shoestring.data.sources import File, file_digest
from shoestring.data.tokenize import RECORD, RecordReader, encoded
from shoestring.errors import ShoestringError, UserError

Kind = Literal["tokens", "copies", "downloads", "ipfs", "python"]

LIMIT_BYTES = 10 * 2**30  # Each kind of entry has this limit of its own.
_DAY_SECONDS = 86400
_OLDEST_SECONDS = 30 * _DAY_SECONDS
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.partial|\.lock)?")
_READING_LIBRARIES = ("tokenizers", "transformers", "jinja2", "chardet", "ftfy")
_READING_SETTINGS = {
    "assistant",
    "clean_text",
    "columns",
    "encoding",
    "max_examples",
    "score",
    "skip_bad",
    "special_tokens",
}


@dataclass(frozen=True)
class TokenCache:
    """The tokenized records of one source, memory-mapped."""

    key: str  # This is the name of its entry.
    files: Sequence[File]
    tokens: NDArray[np.uint32]  # Of shape (tokens,), with IGNORED_BIT set on those that are not scored.
    tokens_digest: str
    records: NDArray[Any]  # Of shape (records,) and dtype RECORD, in the order of their tokens.
    stats: ReadStats
    bos: list[int]
    lease: BaseFileLock  # The entry is not evicted while this is referred to.

    def place(self, record_number: int) -> str:
        """Names the file and the line that a record came from."""
        record = self.records[record_number]
        return self.files[record["file"]].place(record["line"])


def load_token_cache(files: Sequence[File], template: Template, settings: DataConfig) -> TokenCache:
    """Returns the tokens of the files, which are read and tokenized first unless the cache has them."""
    encoder = template.encoder
    key = digest(
        [(file.digest, Path(file.name).suffixes[-3:]) for file in files],
        [encoder.definition, encoder.bos, encoder.eos, template.dated_source, template.tokenizer.special_tokens_map],
        template.max_tokens,
        settings.model_dump(include=_READING_SETTINGS),
        _code_digest(Path(__file__).parents[1]),
        [version(library) for library in _READING_LIBRARIES],
    )
    with entry("tokens", key) as (folder, partial):
        if not _is_complete(folder):
            _write(RecordReader(files, template, settings), partial)
            publish(partial, folder)
        manifest = json.loads((folder / "manifest.json").read_text())
        return TokenCache(
            key=key,
            files=files,
            tokens=_memory_map(folder / "tokens", np.uint32),
            tokens_digest=manifest["tokens_digest"],
            records=_memory_map(folder / "records", RECORD),
            stats=ReadStats(**manifest["stats"]),
            bos=encoder.bos,
            lease=_take_lease(folder),
        )


def cache_folder(kind: Kind) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shoestring")
    return Path(os.environ.get("SHOESTRING_CACHE") or default).expanduser() / kind


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def entry(kind: Kind, key: str) -> Iterator[tuple[Path, Path]]:
    """Locks an entry, and yields its path and an empty folder to build it in. Only this user can enter either."""
    root = cache_folder(kind)
    path = root / key
    partial = root / f"{key}.partial"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        with _lock(path):
            shutil.rmtree(partial, ignore_errors=True)  # A process that was killed may have left it.
            partial.mkdir(0o700)
            try:
                yield path, partial
                if path.exists():
                    os.utime(path)  # Eviction takes the time of modification for that of the last use.
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        reason = error.strerror or error
        raise ShoestringError(f"Cannot write the cache in {root}: {reason}. Set SHOESTRING_CACHE to move it.") from None


def publish(partial: Path, folder: Path) -> None:
    """Makes a folder that was built inside `entry` the entry itself."""
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def evict() -> None:
    """Removes old entries that can be made again. Data from IPFS or from Python may be the last copy, so it stays."""
    _evict(cache_folder("tokens"), spared_seconds=0)
    _evict(cache_folder("copies"), spared_seconds=0)
    _evict(cache_folder("downloads"), spared_seconds=_DAY_SECONDS)  # Another process may have yet to read it.


def _evict(root: Path, spared_seconds: float) -> None:
    """Removes the least recently used entries beyond the limit, but none that was used within `spared_seconds`."""
    last_uses = {}
    for path in root.glob("*"):
        with suppress(OSError):
            if _ENTRY_NAME.fullmatch(path.name):
                last_uses[path] = path.stat().st_mtime

    newer_bytes = 0
    for path in sorted(last_uses, key=last_uses.__getitem__, reverse=True):
        idle_seconds = time.time() - last_uses[path]
        is_old = idle_seconds >= _OLDEST_SECONDS
        is_over_limit = newer_bytes >= LIMIT_BYTES and idle_seconds >= spared_seconds
        with suppress(OSError):  # Another process is building the entry, or has removed it.
            if is_old or is_over_limit:
                _remove_unless_used(path, last_uses[path])
            else:
                newer_bytes += sum(file.stat().st_size for file in (path, *path.glob("*")))


def _remove_unless_used(path: Path, last_use: float) -> None:
    with _lock(path).acquire(timeout=0):
        if path.is_file():
            if path.stat().st_mtime == last_use:
                path.unlink()
            return
        _clear_ended_leases(path)
        if not any(path.glob("*.lease")):
            shutil.rmtree(path)


def _take_lease(folder: Path) -> BaseFileLock:
    """Keeps an entry from eviction for as long as the result is referred to. The caller must be inside `entry`."""
    _clear_ended_leases(folder)
    lease = FileLock(folder / f"{uuid4().hex}.lease", thread_local=False)
    lease.acquire()
    return lease


def _clear_ended_leases(folder: Path) -> None:
    for path in list(folder.glob("*.lease")):
        with suppress(Timeout):  # A lease that cannot be locked is still held.
            FileLock(path).acquire(timeout=0).lock.release()
            path.unlink(missing_ok=True)


def _lock(path: Path) -> BaseFileLock:
    """A lock's file can never be removed safely, so the entries share 256 of them."""
    return FileLock(path.with_name(f"{path.name[:2]}.lock"))


@cache
def _code_digest(package: Path) -> str:
    """Hashes the whole package, so that it does not matter which of its modules take part in reading."""
    return digest([file_digest(path) for path in sorted(package.rglob("*.py"))])


def _write(reader: RecordReader, folder: Path) -> None:
    tokens_hash = hashlib.sha256()
    with (folder / "tokens").open("wb") as tokens_file, (folder / "records").open("wb") as records_file:
        for tokens, records in encoded(reader):
            tokens_file.write(tokens.tobytes())
            tokens_hash.update(tokens.astype("<u4", copy=False).data)
            records_file.write(records.tobytes())
        for stream in (tokens_file, records_file):
            stream.flush()
            os.fsync(stream.fileno())

    # The entry's name holds each file's hash from before it was read.
    for file in reader.files:
        if not file.is_remote and file_digest(file.fetch()) != file.digest:
            raise UserError(f"{file.name} changed while it was being read. Run this again once it is complete.")

    manifest = {"stats": asdict(reader.stats), "bytes": _file_sizes(folder), "tokens_digest": tokens_hash.hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def _is_complete(folder: Path) -> bool:
    try:
        return json.loads((folder / "manifest.json").read_text())["bytes"] == _file_sizes(folder)
    except (OSError, ValueError):
        return False


def _file_sizes(folder: Path) -> list[int]:
    return [(folder / name).stat().st_size for name in ("tokens", "records")]


def _memory_map(path: Path, dtype: Any) -> NDArray[Any]:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))
