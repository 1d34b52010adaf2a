"""CSV and TSV files as people export them. Every cell stays the string that it is."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import median_high
from typing import TextIO

from shoestring.data.jsons import BrokenFile
from shoestring.data.records import MAX_RECORD_CHARS, TOO_LARGE, BadRecord, Numbered, ReadStats
from shoestring.data.schemas import PROMPT_OR_REPLY, LeftOut, RecordSchema, find_layout, no_layout

_HEADER_WITHIN_LINES = 50
_LONGEST_NAME_CHARS = 64
_FENCE = re.compile(r"\s*(```+|~~~+)[ \t]*[a-z]*\s*")
_COMMENT = re.compile(r"\s*(#+|//|--) ")


@dataclass(frozen=True)
class _Row:
    """One of a file's first rows as one separator would cut it, which may be the header."""

    cells: list[str]
    separator: str
    first_line: int
    last_line: int

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def end(self) -> int:
        """The number of columns up to its last cell with text."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def reach(self) -> int:
        """As `end`, but a lone cell counts as one column, wherever it stands."""
        return 1 if self.width == 1 else self.end


class _Table:
    """A header, and what follows from it for the rows below."""

    def __init__(self, header: _Row, wanted: tuple[str, ...]) -> None:
        layout = find_layout(tuple(header.cells), wanted)
        assert layout
        self.header = header
        self.layout = layout
        self.wanted = wanted
        self.end = header.end
        self.needed_cells = 1 + max(header.cells.index(column) for column in layout.columns)
        self.names = set(map(_as_name, header.cells)) - {""}
        self.needed_names = set(map(_as_name, layout.columns))

    def record(self, cells: list[str]) -> dict[str, str] | BadRecord:
        header = self.header
        if len(cells) == self.end == len(header.cells):
            return dict(zip(header.cells, cells, strict=True))
        # Text past the last named column comes of a separator in a cell that was not quoted.
        if len(cells) < self.needed_cells or any(map(str.strip, cells[self.end :])):
            return BadRecord(
                f"the row has {len(cells)} cells, but the header on line {header.first_line} has {header.width}. "
                f"Put double quotes around cells that hold {header.separator!r} or lines."
            )
        return dict(zip(header.cells, chain(cells, [""] * len(header.cells)), strict=False))

    def next_table(self, cells: list[str], line: int) -> "_Table | None":
        """The table that begins here, if this row is the header of another export that was joined to the file."""
        names = set(map(_as_name, cells)) - {""}
        # One word such as "text" is common in data, so it takes two names or the whole header.
        has_same_names = names == self.names or (len(self.needed_names) > 1 and names >= self.needed_names)
        if not has_same_names and (self.layout.is_named or sum(map(bool, map(PROMPT_OR_REPLY.fullmatch, names))) < 2):
            return None
        cells = [cell.lstrip("\ufeff") for cell in cells]
        layout = find_layout(tuple(cells), self.wanted)
        if has_same_names and layout:
            return _Table(replace(self.header, cells=cells, first_line=line), self.wanted)
        if not has_same_names and not _is_exchange(layout):
            return None
        raise BrokenFile(
            line,
            f"this row looks like the header of another table than that on line {self.header.first_line}. "
            "Save each table as a file of its own. If it is data, name the --columns.",
        )


def table_rows(text: TextIO, wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = iter(lambda: text.readline(MAX_RECORD_CHARS + 1), "")
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    candidates = _first_rows([line[: 2**16] for line in top])
    if not candidates:
        yield 0, ""
        return
    header = _header(candidates, wanted)
    if header is None:
        widest = min(candidates, key=lambda row: (_is_comment(row), row.width == 1, row.first_line, -row.width))
        yield widest.first_line, no_layout(widest.cells, wanted)
        return
    if header.separator != ",":
        stats.describe("separated by tabs" if header.separator == "\t" else f'separated by "{header.separator}"')
    if header.first_line > 1:
        stats.describe(f"header on line {header.first_line}")

    is_spaced = f"{header.separator} " in top[header.first_line - 1]  # Then the space belongs to the separator.
    rows = _rows(chain(top[header.last_line :], lines), header, is_spaced)
    if any(map(_FENCE.fullmatch, top[: header.first_line - 1])):
        rows = _inside_fences(rows)
    table = _Table(header, wanted)
    for line, cells in rows:
        if not isinstance(cells, list):
            yield line, cells
            continue
        longest = max(map(len, cells))
        if longest * len(cells) > MAX_RECORD_CHARS and sum(map(len, cells)) + len(cells) > MAX_RECORD_CHARS:
            yield line, BadRecord(TOO_LARGE)
        elif longest <= _LONGEST_NAME_CHARS and (following := table.next_table(cells, line)):
            table = following
        else:
            yield line, table.record(cells)


def _rows(lines: Iterator[str], header: _Row, is_spaced: bool) -> Numbered:
    """Yields the cells of each row that is not empty, or a BadRecord."""
    last_text = ""

    def remembered() -> Iterator[str]:
        nonlocal last_text
        for last_text in lines:  # noqa: UP028
            yield last_text

    reader = csv.reader(remembered(), delimiter=header.separator, strict=True, skipinitialspace=is_spaced)
    while True:
        line = header.last_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = header.last_line + reader.line_num
            if "limit" in str(error) and last_line == line:
                reason = TOO_LARGE
            else:
                reason = (
                    f"a cell opens with a double quote, but does not end with one by line {last_line}. "
                    'Put quotes around the whole cell, and write each " inside it twice.'
                )
            # After an open quote nothing says where the next row begins: skipping could lose rows, or invent them.
            if last_line > line or last_text.count('"') % 2:
                raise BrokenFile(line, reason) from None
            yield line, BadRecord(reason)
            continue
        if any(map(str.strip, cells)):
            yield line, cells


def _inside_fences(rows: Numbered) -> Numbered:
    """A table that was pasted from a chat ends with its Markdown fence, and may have remarks after it."""
    is_inside = True
    for line, cells in rows:
        if isinstance(cells, list) and len(cells) == 1 and _FENCE.fullmatch(cells[0]):
            is_inside = not is_inside
        else:
            yield line, cells if is_inside else LeftOut("skipped, outside the table's Markdown fence")


def _header(rows: list[_Row], wanted: tuple[str, ...]) -> _Row | None:
    """The row that names known columns and has only titles above it. It also settles the separator."""
    ranked = []
    settled = set()
    for row in rows:
        layout = find_layout(tuple(row.cells), wanted)
        if not layout or row.separator in settled:
            continue
        below = [other for other in rows if other.separator == row.separator and other.first_line > row.last_line]
        holds_json = any(cell.startswith("[") for other in below[:1] for cell in other.cells)
        # Data often holds one word such as "body" or "chat", but seldom a prompt's name beside a reply's.
        is_sure = _is_exchange(layout) or (layout.kind == "chat" and holds_json)

        above = [other for other in rows if other.first_line < row.first_line and not _is_comment(other)]
        above = [other for other in above if other.separator == row.separator or not is_sure]
        columns = min(row.reach, median_high([other.reach for other in below] or [1]))
        wide = [other for other in above if other.reach >= columns]  # A title is narrower than the table.
        is_one_line = len({other.first_line for other in wide}) == 1
        is_one_title = is_one_line and all(other.reach <= (2 if is_sure else 1) for other in wide)
        if not wide or (is_one_title and (is_sure or row.width == 1)) or (layout.is_named and is_sure):
            ranked.append(((not layout.is_named, not is_sure, -row.width, row.first_line), row))
            if is_sure and layout.is_named == bool(wanted) and below and not find_layout(tuple(below[0].cells), wanted):
                settled.add(row.separator)  # With data below it, this is no title of a later header.
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _first_rows(lines: list[str]) -> list[_Row]:
    """The rows that each separator would give, without a Markdown fence or the remarks that lead up to it."""
    skipped = 0
    for number, line in enumerate(lines, 1):
        if '"' in line:  # A fence after this may be within a quoted cell.
            break
        if _FENCE.fullmatch(line):
            skipped = number
            break

    rows = []
    for separator in ",;\t|":
        reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True)
        first_line = skipped + 1
        with suppress(csv.Error):
            for cells in reader:
                last_line = skipped + reader.line_num
                if any(map(str.strip, cells)):
                    rows.append(_Row(cells, separator, first_line, last_line))
                first_line = last_line + 1
    return rows


def _is_comment(row: _Row) -> bool:
    return bool(_COMMENT.match(row.cells[0]))


def _is_exchange(layout: RecordSchema | None) -> bool:
    return layout is not None and layout.kind in ("exchange", "preference")


def _as_name(cell: str) -> str:
    return cell.strip("\ufeff \t").casefold()
