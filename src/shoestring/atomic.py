"""Writing files and folders so that a crash leaves the old one or the new one, never half of either."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL, DISCARDED = ".partial", ".discarded"


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then takes the target's place. On any failure it is removed."""
    partial = target.with_name(f".{target.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in (*partial.rglob("*"), partial):
            if path.suffix == ".safetensors":  # that library makes its files private, whatever the umask
                with suppress(OSError):  # a disk without permissions
                    path.chmod(partial.stat().st_mode & 0o666)
            sync(path)
        discard(target)
        partial.rename(target)
        sync(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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
