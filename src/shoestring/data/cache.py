"""A source's tokens on disk, memory-mapped, under a name that covers everything that they depend on."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from shoestring.config.data import DataSettings
from shoestring.data.chat import Template
from shoestring.data.encoding import RECORD, Reading
from shoestring.data.records import Account
from shoestring.data.sources import File, file_digest
from shoestring.errors import ShoestringError, UserError

_READING_SETTINGS = {"columns", "score", "special_tokens", "clean_text", "skip_bad", "encoding", "max_examples"}


@dataclass(frozen=True)
class Store:
    files: Sequence[File]
    tokens: NDArray[np.uint32]
    records: NDArray[Any]  # of dtype RECORD, in the order of their tokens
    account: Account
    bos: list[int]


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def load_store(files: Sequence[File], template: Template, settings: DataSettings) -> Store:
    encoder = template.encoder
    key = digest(
        [(file.digest, Path(file.name).suffixes[-2:]) for file in files],
        [encoder.definition, encoder.bos, encoder.eos, template.source, template.tokenizer.special_tokens_map],
        settings.model_dump(include=_READING_SETTINGS),
        [file_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))],
        [version(library) for library in ("tokenizers", "transformers")],
    )
    with entry("tokens", key) as (folder, partial):
        if not _is_whole(folder):
            _write(Reading(files, template, settings), partial)
            publish(partial, folder)
        account = Account(**json.loads((folder / "facts.json").read_text())["account"])
        tokens, records = _mapped(folder / "tokens", np.uint32), _mapped(folder / "records", RECORD)
    return Store(files, tokens, records, account, encoder.bos)


@contextmanager
def entry(kind: str, key: str) -> Iterator[tuple[Path, Path]]:
    """Under a lock: where the entry belongs, and an empty folder to build it in. Only this user can enter either."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("SHOESTRING_CACHE") or Path(home, "shoestring")).expanduser() / kind
    partial = root / f"{key}.partial"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        with FileLock(root / f"{key}.lock"):
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir(0o700)
            try:
                yield root / key, partial
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        reason = error.strerror or error
        raise ShoestringError(f"Cannot write the cache in {root}: {reason}. Set SHOESTRING_CACHE to move it.") from None


def publish(partial: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _write(reading: Reading, folder: Path) -> None:
    with (folder / "tokens").open("wb") as tokens_file, (folder / "records").open("wb") as records_file:
        for tokens, records in reading:
            tokens_file.write(tokens.tobytes())
            records_file.write(records.tobytes())
        for stream in (tokens_file, records_file):
            stream.flush()
            os.fsync(stream.fileno())
    for file in reading.files:
        if not file.is_remote and file_digest(file.fetch()) != file.digest:
            raise UserError(f"{file.name} changed while it was being read. Run this again once it is complete.")
    (folder / "facts.json").write_text(json.dumps({"account": asdict(reading.account), "bytes": _sizes(folder)}))


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / "facts.json").read_text())["bytes"] == _sizes(folder)
    except (OSError, ValueError):
        return False


def _sizes(folder: Path) -> list[int]:
    return [(folder / name).stat().st_size for name in ("tokens", "records")]


def _mapped(path: Path, dtype: Any) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
