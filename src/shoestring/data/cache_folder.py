"""The cache's folder: entries that are built under a lock, and removed once nobody has used them for long."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout

from shoestring.errors import ShoestringError

Kind = Literal["tokens", "copies", "downloads", "ipfs"]
LIMIT_BYTES = 10 * 2**30  # of each kind
_DAY_SECONDS = 86400
_OLDEST_SECONDS = 30 * _DAY_SECONDS
_ENTRY = re.compile(r"[0-9a-f]{64}(\.partial|\.lock)?")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


@contextmanager
def entry(kind: Kind, key: str) -> Iterator[tuple[Path, Path]]:
    """Under a lock: where the entry belongs, and an empty folder to build it in. Only this user can enter either."""
    root = _root(kind)
    partial = root / f"{key}.partial"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        with _lock(root / key):
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir(0o700)
            try:
                yield root / key, partial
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
    _evict(_root("tokens"), spared_seconds=0)
    _evict(_root("copies"), spared_seconds=0)
    _evict(_root("downloads"), spared_seconds=_DAY_SECONDS)  # another process may have yet to read it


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


def _root(kind: Kind) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("SHOESTRING_CACHE") or Path(home, "shoestring")).expanduser() / kind
