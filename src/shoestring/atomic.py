"""Writing files and folders so that a crash leaves the old one or the new one, never half of either."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from shoestring.errors import UserError

PARTIAL = ".partial"
DISCARDED = ".discarded"
_REPLACED = ".replaced"
_LOCK = ".shoestring-lock"
# These names hold a model's weights and its step, so an older one has no place beside a newer model.
_SUPERSEDED = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(checkpoint|shoestring)\.json")


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then takes the target's place. On any failure it is removed.

    Whatever the user has put in the target, or changed there, is moved over to the new folder.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    recover_from_kills(target.parent)
    try:
        lock = FileLock(_beside(target, _LOCK)).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing {target}.") from None
    partial = _beside(target, PARTIAL)
    try:
        _settle(target)
        partial.mkdir()
        yield partial
        _sync_tree(partial)
        # A folder cannot be renamed onto another, so the old one is renamed first, and stays whole until the end.
        if os.path.lexists(target):
            target.rename(_beside(target, _REPLACED))
        partial.rename(target)
        sync(target.parent)
    finally:
        with lock:
            _settle(target)
        _beside(target, _LOCK).unlink(missing_ok=True)


def recover_from_kills(parent: Path) -> None:
    """Finishes or undoes each `new_folder` in `parent` whose process has died, which its free lock shows."""
    for lock_file in parent.glob(f".*{_LOCK}"):
        target = parent / lock_file.name[1:].removesuffix(_LOCK)
        # The folder may be shared, and another user's leftovers are not ours to touch.
        with suppress(Timeout, PermissionError):
            with FileLock(lock_file).acquire(blocking=False):
                _settle(target)
            lock_file.unlink(missing_ok=True)


def _settle(target: Path) -> None:
    """Leaves one whole folder under the target's name, the old or the new, and nothing hidden beside it."""
    replaced = _beside(target, _REPLACED)
    if os.path.lexists(replaced) and not os.path.lexists(target):
        replaced.rename(target)
    elif replaced.is_symlink():
        replaced.unlink()
    elif replaced.exists():
        _move_users_files(replaced, target)
        shutil.rmtree(replaced)
    shutil.rmtree(_beside(target, PARTIAL), ignore_errors=True)


def _move_users_files(old: Path, new: Path) -> None:
    """A file that the new folder has in another form is kept under the ending `.previous`."""
    for path in sorted(old.iterdir()):
        namesake = new / path.name
        if _SUPERSEDED.fullmatch(path.name):
            continue
        if not os.path.lexists(namesake):
            path.rename(namesake)
        elif path.is_dir() and namesake.is_dir() and not path.is_symlink():
            _move_users_files(path, namesake)
        elif not (path.is_file() and filecmp.cmp(path, namesake, shallow=False)):
            path.rename(unused_name(new / f"{path.name}.previous"))


def unused_name(path: Path) -> Path:
    """The path itself or, if something has that name, the first free one with a number after it."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each))


def _beside(target: Path, ending: str) -> Path:
    return target.with_name(f".{target.name}{ending}")


def _sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        # The safetensors library makes its files private, whatever the umask. Some disks have no permissions.
        if path.suffix == ".safetensors":
            with suppress(OSError):
                path.chmod(folder.stat().st_mode & 0o666)
        sync(path)


def discard(folder: Path) -> None:
    """Renames it first, so that a crash cannot leave part of it under its own name."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        hidden = folder.with_name(f".{folder.name}{DISCARDED}")
        shutil.rmtree(hidden, ignore_errors=True)
        shutil.rmtree(folder.rename(hidden))


def write_text(target: Path, text: str) -> None:
    partial = target.with_name(f".{target.name}{PARTIAL}")
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    """The path itself or the folder that it would be made under, whose disk it shares."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def sync(path: Path) -> None:
    is_folder = path.is_dir()
    # Windows cannot open a folder, and many network and shared disks cannot sync one.
    with suppress(OSError if is_folder else PermissionError):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
