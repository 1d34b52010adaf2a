"""Opening a file by its name's ending, and reading its records."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal

from shoestring.config.data import DataSettings
from shoestring.data.jsons import json_lines, json_values
from shoestring.data.records import Account, BadRecord, Numbered, TextFile
from shoestring.data.tables import table_rows

Format = Literal["text", "table", "json", "jsonl", "parquet", "arrow"]
_ENDINGS: dict[Format, str] = {
    "text": ".txt .text .md .markdown .mdx .rst .org .adoc .tex .raw",
    "table": ".csv .tsv .tab",
    "json": ".json",
    "jsonl": ".jsonl .ndjson",
    "parquet": ".parquet",
    "arrow": ".arrow",
}
_COMPRESSED = (".gz", ".zst", ".zstd")
_BLOCK_CHARS = 2**20
_INSIDE_A_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # in UTF-8, or in UTF-16
_CODECS = {"utf-8-variants": "utf-8", "sloppy-windows-1252": "cp1252"}  # ftfy's own would pass over broken bytes
_NO_WESTERN_WORD = re.compile("[À-ÿ]{5}")
_GARBLED = (
    "this is not text in UTF-8, UTF-16 or cp1252. Name its --encoding, such as cp1251 or gbk. "
    "If it should be UTF-8, --encoding utf-8 finds the broken line."
)


class Unreadable(Exception):
    """The file's container is damaged."""


def format_of(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    ending = path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix
    return next((kind for kind, endings in _ENDINGS.items() if ending in endings.split()), None)


def read_file(raw: BinaryIO, name: str, settings: DataSettings, account: Account) -> Numbered:
    """Each record with its line: a TextFile, a value as JSON would give it, or a BadRecord."""
    kind = format_of(name) or "text"
    if kind in ("parquet", "arrow"):
        rows = _arrow_rows(raw, kind)
        yield from enumerate(map(_without_filler, rows), 1)
        return
    try:
        encoding = _encoding(_head(_unpacked(raw, name)), settings)
    except BadRecord as error:
        yield 0, error
        return
    if encoding != "utf-8":
        account.describe(encoding)
    text = io.TextIOWrapper(_unpacked(raw, name), "utf-8-sig" if encoding == "utf-8" else encoding, "surrogateescape")
    match kind:
        case "text":
            yield 0, TextFile(iter(lambda: text.read(_BLOCK_CHARS), ""))
        case "table":
            yield from table_rows(text, settings.columns, account)
        case "json":
            yield from json_values(text, settings.columns, account)
        case "jsonl":
            yield from json_lines(text, settings.columns, account)


def _head(stream: BinaryIO) -> bytes:
    """The first MiB, and the rest of its last character."""
    head = stream.read(2**20)
    while _INSIDE_A_CHARACTER.match(more := stream.read(2)) and len(head) < 2**20 + 2**12:
        head += more
    return head


def _encoding(head: bytes, settings: DataSettings) -> str:
    """Refuses a file that would be learned as gibberish."""
    import ftfy

    named = settings.encoding
    sample, encoding = (head.decode(named, "ignore"), named) if named else ftfy.guess_bytes(head)
    if sample[:4096].count("\0") > 4:
        raise BadRecord("this is not a text file. Unpack it, save it as UTF-8 text or CSV, or name its --encoding.")
    if not named and not encoding.startswith("utf") and (ftfy.is_bad(sample) or _NO_WESTERN_WORD.search(sample)):
        raise BadRecord(_GARBLED)
    return codecs.lookup(_CODECS.get(encoding, encoding)).name


def _unpacked(raw: BinaryIO, name: str) -> Any:
    raw.seek(0)
    match Path(name).suffix.lower():
        case ".gz":
            return gzip.GzipFile(fileobj=raw)
        case ".zst" | ".zstd":
            return io.BufferedReader(_Zstd(raw))
    return raw


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a whole one."""

    def __init__(self, raw: BinaryIO) -> None:
        self.parts, self.held = self._parts(raw), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.held = self.held or memoryview(next(filter(None, self.parts), b""))
        count = min(len(buffer), len(self.held))
        buffer[:count], self.held = self.held[:count], self.held[count:]
        return count

    @staticmethod
    def _parts(raw: BinaryIO) -> Iterator[bytes]:
        import zstandard

        unpacker = zstandard.ZstdDecompressor(max_window_size=2**31)
        while packed := raw.read(2**12):
            frame = unpacker.decompressobj()
            while not frame.eof:
                if not packed:
                    raise Unreadable("it ends early")
                try:
                    yield frame.decompress(packed)
                except zstandard.ZstdError as error:
                    raise Unreadable(str(error)) from None
                packed = b"" if frame.eof else raw.read(2**12)
            raw.seek(-len(frame.unused_data), io.SEEK_CUR)


DAMAGE = (Unreadable, OSError, EOFError, zlib.error, UnicodeError)


def _arrow_rows(raw: BinaryIO, kind: Format) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "parquet":
            batches = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False).iter_batches(256)
        elif raw.read(6) == b"ARROW1":
            file = pyarrow.ipc.open_file(raw)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            raw.seek(0)
            batches = pyarrow.ipc.open_stream(raw)
        for batch in batches:
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise Unreadable(str(error)) from None


def _without_filler(value: Any, depth: int = 0) -> Any:
    """Arrow gives every object of a column the keys of all the others, as null. Rows and turns may keep them."""
    if isinstance(value, dict):
        return {key: _without_filler(item, depth + 1) for key, item in value.items() if depth < 2 or item is not None}
    return [_without_filler(item, depth) for item in value] if isinstance(value, list) else value
