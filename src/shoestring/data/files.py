"""Opening a file by its name's ending, and reading its records."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal

from shoestring.config.data import DataSettings
from shoestring.data.jsons import json_lines, json_values
from shoestring.data.records import Account, BadRecord, TextFile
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


class Unreadable(Exception):
    """The file's container is damaged."""


def format_of(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    ending = path.with_suffix("").suffix if path.suffix in _COMPRESSED else path.suffix
    return next((kind for kind, endings in _ENDINGS.items() if ending in endings.split()), None)


def read_file(raw: BinaryIO, name: str, settings: DataSettings, account: Account) -> Iterator[tuple[int, Any]]:
    """Each record with its line: a TextFile, a value as JSON would give it, or a BadRecord."""
    kind = format_of(name) or "text"
    if kind in ("parquet", "arrow"):
        yield from enumerate(_arrow_rows(raw, kind), 1)
        return
    head = _head(_unpacked(raw, name))
    encoding = codecs.lookup(settings.encoding or _encoding(head)).name
    if head[:4096].decode(encoding, "ignore").count("\0") > 4:
        yield 0, BadRecord("this is not a text file. Export it as UTF-8 text or CSV, or name its --encoding.")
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
    head = stream.read(2**20)
    while b"\x80" <= (more := stream.read(2)) < b"\xc0" and len(head) < 2**20 + 256:  # end on a whole character
        head += more
    return head


def _encoding(head: bytes) -> str:
    from charset_normalizer import from_bytes

    # Left to choose, the library takes a few UTF-8 notes for cp1252. Neither ASCII nor text with any UTF-8 is that.
    legacy = ["cp1252"] if head.decode(errors="ignore").isascii() and not head.isascii() else []
    match = from_bytes(head, threshold=0.4, cp_isolation=["utf_8", "utf_16", "utf_32", *legacy]).best()
    return match.encoding if match else "utf_8"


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
        else:
            batches = pyarrow.ipc.open_stream(raw)
        for batch in batches:
            yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise Unreadable(str(error)) from None
