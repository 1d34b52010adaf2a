"""Opens a file as what it is: unpacks it, decodes it, and hands it to the reader of its format."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal

from shoestring.config.settings import DataConfig
from shoestring.data.jsons import json_lines, json_values, starts_with_records
from shoestring.data.records import BadRecord, LeftOut, Numbered, ReadStats, TextFile
from shoestring.data.tables import table_rows

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Format = Literal["text", "table", "json", "jsonl", "parquet", "arrow"]
_ENDINGS: dict[Format, str] = {
    "text": ".txt .text .md .markdown .mdx .rst .org .adoc .tex .raw",
    "table": ".csv .tsv .tab",
    "json": ".json",
    "jsonl": ".jsonl .ndjson",
    "parquet": ".parquet",
    "arrow": ".arrow",
}
_FORMATS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_COMPRESSED = (".gz", ".zst", ".zstd")
_BLOCK_CHARS = 2**20
_SAMPLE_BYTES = 2**20
# chardet's statistics use this many bytes. Showing it more would only let one stray byte rule out UTF-8.
_EVIDENCE_BYTES = 2**14
# A URL or a formula can look like UTF-7 or HZ. ISO-8859-15 is rare, and would turn the ½ of cp1252 into œ.
_NOT_DETECTED = ("utf-7", "hz", "iso8859-15")
_ISO_2022 = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
_SEVEN_BIT_ENCODINGS = ("ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", *_ISO_2022)
# Logs, DOS files and text from PDFs hold these, which chardet counts as binary. ISO-2022's escapes are not matched.
_TEXT_CONTROL = re.compile(rb"[\a\x08\v\f\x1a\x7f]|\x1b(?![$(])")
# The middle of a long run of ASCII is cut in fours of bytes, which keeps UTF-16 and UTF-32 aligned.
_LONG_ASCII = re.compile(rb"(?<![\t\n\r -~])([\t\n\r -~]{128})(?:[\t\n\r -~]{4})+([\t\n\r -~]{128})")
# These files are made of ordinary characters, but those are not the text that a reader of the file sees.
_NOT_THEIR_TEXT = {
    b"%PDF-": "this is a PDF file. Save it as text first.",
    b"%!PS": "this is a PostScript file. Save it as text first.",
    b"{\\rtf": "this is an RTF file. Save it as plain text first.",
    b"version https://git-lfs.": "this is a Git LFS pointer, not the file itself. Fetch that with: git lfs pull.",
    b"/annex/objects/": "this is a git-annex pointer, not the file itself. Fetch that with: git annex get.",
}
_WEB_PAGE = (b"<!doctype html", b"<html")
_PRIVATE_KEY = re.compile(rb"\s*-----BEGIN [A-Z ]*PRIVATE KEY")


class Unreadable(Exception):
    """The file's container is damaged."""


DAMAGE = (Unreadable, OSError, EOFError, zlib.error, zstd.ZstdError, UnicodeError)


def format_of(name: str) -> Format | None:
    """Returns the format that a file's name promises."""
    path = PurePosixPath(name.lower())
    if path.suffix in _COMPRESSED:
        path = path.with_suffix("")
    if path.suffix == ".txt":
        # Notepad and browsers add this ending to the real one, as in chats.jsonl.txt.
        inner = _FORMATS.get(path.with_suffix("").suffix)
        return inner if inner in ("table", "json", "jsonl") else "text"
    return _FORMATS.get(path.suffix)


def read_file(raw: BinaryIO, name: str, settings: DataConfig, stats: ReadStats) -> Numbered:
    """Yields each record with its line: a TextFile, a value as JSON would give it, a LeftOut or a BadRecord."""
    kind = format_of(name) or "text"
    head = _unpacked(raw, name).read(_SAMPLE_BYTES)
    reason = _why_not_data(head, kind)
    if reason:
        yield 0, BadRecord(reason)
        return
    if _PRIVATE_KEY.match(head):
        yield 0, LeftOut("skipped, as a private key")
        return
    if kind in ("parquet", "arrow"):
        raw.seek(0)
        for number, row in enumerate(_arrow_rows(raw, kind), 1):
            yield number, without_filler(row)
        return

    sample = head
    if settings.encoding and head.isascii():
        # Only other bytes than ASCII can show that a file is UTF-8, and so is not what --encoding is for.
        sample = _first_block_beyond_ascii(_unpacked(raw, name)) or head
    encoding = _encoding(sample, settings.encoding, stats)
    if encoding is None:
        yield 0, BadRecord("this is not a text file. Unpack it, save it as UTF-8 text or CSV, or add --encoding utf-8.")
        return
    if kind == "text" and starts_with_records(head.decode(encoding, "replace"), settings.columns):
        stats.describe("read as JSON")
        kind = "json"

    text = io.TextIOWrapper(_unpacked(raw, name), encoding, "surrogateescape")
    match kind:
        case "text":
            yield 0, TextFile(iter(lambda: text.read(_BLOCK_CHARS), ""))
        case "table":
            yield from table_rows(text, settings.columns, stats)
        case "json":
            yield from json_values(text, settings.columns, stats)
        case "jsonl":
            yield from json_lines(text, settings.columns, stats)


def _why_not_data(head: bytes, kind: Format) -> str | None:
    """Says what a file is, where its first bytes show that it does not hold what its name promises."""
    start = head[:256].removeprefix(codecs.BOM_UTF8).lstrip()
    for signature, reason in _NOT_THEIR_TEXT.items():
        if start.startswith(signature):
            return reason
    if kind != "text" and start.lower().startswith(_WEB_PAGE):
        return "this is a web page, not the data itself. Download the raw file."
    return None


def _encoding(sample: bytes, named: str | None, stats: ReadStats) -> str | None:
    """Returns the codec to read a file with, or None for a binary file. `named` is for files that are not Unicode."""
    import chardet

    # Only the bytes beyond ASCII tell encodings apart, so chardet is shown those with the words around them.
    evidence = _LONG_ASCII.sub(rb"\1\2", _TEXT_CONTROL.sub(b" ", sample))
    is_seven_bit = evidence[:_EVIDENCE_BYTES].isascii()
    detected = chardet.detect(
        evidence,
        max_bytes=_EVIDENCE_BYTES,
        include_encodings=_SEVEN_BIT_ENCODINGS if is_seven_bit else None,
        exclude_encodings=_NOT_DETECTED,
        # The rest of the file may need a superset of what the sample needs. That of ASCII is UTF-8 here, not cp1252.
        prefer_superset=not is_seven_bit,
        no_match_encoding="utf-8" if is_seven_bit else "cp1252",
    )
    encoding = codecs.lookup(detected["encoding"]).name if detected["encoding"] else ""
    named = codecs.lookup(named).name if named else ""
    # A code page would decode a binary file too, but UTF-8 and UTF-16 check their bytes.
    if not encoding and not named.startswith("utf"):
        return None
    if named and not encoding.startswith("utf"):
        if encoding != "ascii":
            stats.use("encoding")
        encoding = named
    if encoding in ("ascii", "utf-8", "utf-8-sig"):
        return "utf-8-sig"
    stats.describe(encoding)
    return encoding


def _first_block_beyond_ascii(stream: BinaryIO) -> bytes:
    for block in iter(lambda: stream.read(_SAMPLE_BYTES), b""):
        if not block.isascii():
            return block
    return b""


def _unpacked(raw: BinaryIO, name: str) -> Any:
    """Returns the file's bytes from their start. Both unpackers join frames, and raise where a file was cut short."""
    raw.seek(0)
    match PurePosixPath(name).suffix.lower():
        case ".gz":
            return gzip.GzipFile(fileobj=raw)
        case ".zst" | ".zstd":
            # Large dumps are packed with --long=31, which is beyond the default limit.
            return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    return raw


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


def without_filler(value: Any, depth: int = 0) -> Any:
    """Removes the null keys that Arrow gives every object of a column, since a tool call would be learned with them.

    A row is at depth 0 and a turn at depth 1. Those keep theirs, because a null content is not a missing one.
    """
    if isinstance(value, dict):
        return {key: without_filler(item, depth + 1) for key, item in value.items() if depth < 2 or item is not None}
    if isinstance(value, list):
        return [without_filler(item, depth) for item in value]
    return value
