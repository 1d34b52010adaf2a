"""A source's tokens on disk, memory-mapped, under a name that covers everything that they depend on."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock
from numpy.typing import NDArray

from shoestring.config.data import DataConfig
from shoestring.data.cache_folder import digest, entry, lease, publish
from shoestring.data.chat import Template
from shoestring.data.encoding import RECORD, encoded
from shoestring.data.reading import RecordReader
from shoestring.data.records import ReadStats
from shoestring.data.sources import File, file_digest
from shoestring.errors import UserError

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
