"""A source's tokens on disk, memory-mapped, under a name that covers everything that they depend on.

The cache's folder: entries that are built under a lock, and removed once nobody has used them for long.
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
LIMIT_BYTES = 10 * 2**30  # of each kind
_DAY_SECONDS = 86400
_OLDEST_SECONDS = 30 * _DAY_SECONDS
_ENTRY = re.compile(r"[0-9a-f]{64}(\.partial|\.lock)?")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def entry(kind: Kind, key: str) -> Iterator[tuple[Path, Path]]:
    """Under a lock: where the entry belongs, and an empty folder to build it in. Only this user can enter either."""
    root = cache_folder(kind)
    partial = root / f"{key}.partial"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        with _lock(root / key):
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir(0o700)
            try:
                yield root / key, partial
                if (root / key).exists():
                    os.utime(root / key)  # its last use
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        reason = error.strerror or error
        raise ShoestringError(f"Cannot write the cache in {root}: {reason}. Set SHOESTRING_CACHE to move it.") from None


def publish(partial: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def lease(folder: Path) -> BaseFileLock:
    """Keeps an entry from eviction for as long as the result is referred to. Take it inside `entry`."""
    _is_leased(folder)
    lock = FileLock(folder / f"{uuid4().hex}.lease", thread_local=False)
    lock.acquire()
    return lock


def evict() -> None:
    """Only what can be made again. A copy from IPFS may be the last one, so it stays."""
    _evict(cache_folder("tokens"), spared_seconds=0)
    _evict(cache_folder("copies"), spared_seconds=0)
    _evict(cache_folder("downloads"), spared_seconds=_DAY_SECONDS)  # another process may have yet to read it


def _evict(root: Path, spared_seconds: float) -> None:
    last_uses, newer_bytes = {}, 0
    for path in root.glob("*"):
        with suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                last_uses[path] = path.stat().st_mtime
    for path, last_use in sorted(last_uses.items(), key=lambda item: -item[1]):
        idle_seconds = time.time() - last_use
        with suppress(OSError):  # another process is building it, or has removed it
            if idle_seconds >= _OLDEST_SECONDS or (newer_bytes >= LIMIT_BYTES and idle_seconds >= spared_seconds):
                with _lock(path).acquire(timeout=0):
                    if path.is_file() and path.stat().st_mtime == last_use:
                        path.unlink()
                    elif not _is_leased(path):
                        shutil.rmtree(path)
            else:
                newer_bytes += sum(file.stat().st_size for file in (path, *path.glob("*")))


def _is_leased(folder: Path) -> bool:
    """Also clears away the leases that have ended."""
    for path in list(folder.glob("*.lease")):
        with suppress(Timeout):
            FileLock(path).acquire(timeout=0).lock.release()
            path.unlink(missing_ok=True)
    return any(folder.glob("*.lease"))


def _lock(path: Path) -> BaseFileLock:
    """A lock's file can never be removed safely, so the entries share 256 of them."""
    return FileLock(path.with_name(f"{path.name[:2]}.lock"))


def cache_folder(kind: Kind) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("SHOESTRING_CACHE") or Path(home, "shoestring")).expanduser() / kind


_READING_SETTINGS = {"columns", "score", "special_tokens", "clean_text", "skip_bad", "encoding", "max_examples"}
_READING_SETTINGS |= {"assistant"}


@dataclass(frozen=True)
class TokenCache:
    key: str  # the name of its entry in the cache
    files: Sequence[File]
    tokens: NDArray[np.uint32]
    tokens_digest: str  # of the tokens with their masks, computed once when the entry is written
    records: NDArray[Any]  # of dtype RECORD, in the order of their tokens
    stats: ReadStats
    bos: list[int]
    lease: BaseFileLock


def load_token_cache(files: Sequence[File], template: Template, settings: DataConfig) -> TokenCache:
    encoder = template.encoder
    key = digest(
        [(file.digest, Path(file.name).suffixes[-3:]) for file in files],
        [encoder.definition, encoder.bos, encoder.eos, template.dated_source, template.tokenizer.special_tokens_map],
        template.max_tokens,
        settings.model_dump(include=_READING_SETTINGS),
        _code_digest(Path(__file__).parents[1]),
        [version(library) for library in ("tokenizers", "transformers", "jinja2", "chardet", "ftfy")],
    )
    with entry("tokens", key) as (folder, partial):
        if not _is_whole(folder):
            _write(RecordReader(files, template, settings), partial)
            publish(partial, folder)
        facts = json.loads((folder / "facts.json").read_text())
        stats = ReadStats(**facts["account"])
        tokens, records = _mapped(folder / "tokens", np.uint32), _mapped(folder / "records", RECORD)
        return TokenCache(key, files, tokens, facts["tokens_digest"], records, stats, encoder.bos, lease(folder))


@cache
def _code_digest(package: Path) -> str:
    """Covers the whole package, so that it does not matter which of its modules take part in reading."""
    return digest([file_digest(path) for path in sorted(package.rglob("*.py"))])


def _write(reading: RecordReader, folder: Path) -> None:
    tokens_hash = hashlib.sha256()
    with (folder / "tokens").open("wb") as tokens_file, (folder / "records").open("wb") as records_file:
        for tokens, records in encoded(reading):
            tokens_file.write(tokens.tobytes())
            tokens_hash.update(tokens.astype("<u4", copy=False).data)
            records_file.write(records.tobytes())
        for stream in (tokens_file, records_file):
            stream.flush()
            os.fsync(stream.fileno())
    for file in reading.files:
        if not file.is_remote and file_digest(file.fetch()) != file.digest:
            raise UserError(f"{file.name} changed while it was being read. Run this again once it is complete.")
    facts = {"account": asdict(reading.stats), "bytes": _sizes(folder), "tokens_digest": tokens_hash.hexdigest()}
    (folder / "facts.json").write_text(json.dumps(facts))


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / "facts.json").read_text())["bytes"] == _sizes(folder)
    except (OSError, ValueError):
        return False


def _sizes(folder: Path) -> list[int]:
    return [(folder / name).stat().st_size for name in ("tokens", "records")]


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
