"""CSV and TSV files as people export them. Every cell stays the string that it is."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from statistics import median_high
from typing import TextIO

from shoestring.data.layouts import find_layout, no_layout
from shoestring.data.records import MAX_RECORD_CHARS, TOO_LARGE, Account, BadRecord, Numbered

_HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    first_line: int
    last_line: int

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def reach(self) -> int:
        """The columns up to its last cell with text. A lone cell counts as one, wherever it stands."""
        return 1 if self.width == 1 else max(index for index, name in enumerate(self.names, 1) if name.strip())


def table_rows(text: TextIO, wanted: tuple[str, ...], account: Account) -> Numbered:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = iter(lambda: text.readline(MAX_RECORD_CHARS + 1), "")
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if not (candidates := list(_first_rows([line[: 2**16] for line in top]))):
        yield 0, ""
        return
    header = _header(candidates, wanted)
    if header is None:
        widest = min(candidates, key=lambda row: (row.width == 1, row.first_line, -row.width))
        yield widest.first_line, no_layout(widest.names, wanted)
        return
    if header.separator != ",":
        account.describe("separated by tabs" if header.separator == "\t" else f'separated by "{header.separator}"')
    if header.first_line > 1:
        account.describe(f"header on line {header.first_line}")
    layout = find_layout(tuple(header.names), wanted)
    assert layout
    needed = 1 + max(header.names.index(column) for column in layout.columns)
    spaced = f"{header.separator} " in top[header.first_line - 1]  # then the space belongs to the separator
    rest = chain(top[header.last_line :], lines)
    reader = csv.reader(rest, delimiter=header.separator, strict=True, skipinitialspace=spaced)
    while True:
        line = header.last_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, BadRecord(TOO_LARGE if "limit" in str(error) else _quoting(header.last_line + reader.line_num))
            continue
        if not any(map(str.strip, cells)) or [cells[0].lstrip("\ufeff"), *cells[1:]] == header.names:
            continue  # an empty row, or the header again where exports were joined
        if sum(map(len, cells)) + len(cells) > MAX_RECORD_CHARS:
            yield line, BadRecord(TOO_LARGE)
        elif len(cells) < needed or _spills(cells, header.names):
            reason = f"the row has {len(cells)} cells, but the header on line {header.first_line} has {header.width}."
            yield line, BadRecord(f"{reason} Put double quotes around cells that hold {header.separator!r} or lines.")
        else:
            yield line, dict(zip(header.names, chain(cells, [""] * len(header.names)), strict=False))


def _header(rows: list[_Header], wanted: tuple[str, ...]) -> _Header | None:
    """The row that names known columns and has only titles above it. It also settles the separator."""
    ranked = []
    for row in rows:
        if not (layout := find_layout(tuple(row.names), wanted)):
            continue
        below = [other for other in rows if other.separator == row.separator and other.first_line > row.last_line]
        holds_json = any(cell.startswith("[") for other in below[:1] for cell in other.names)
        # Data often holds one word such as "body" or "chat", but seldom a prompt's name beside a reply's.
        is_sure = layout.kind == "pair" or (layout.kind == "chat" and holds_json)
        above = [other for other in rows if other.first_line < row.first_line]
        above = [other for other in above if other.separator == row.separator or not is_sure]
        columns = min(row.reach, median_high([other.reach for other in below] or [1]))
        wide = [other for other in above if other.reach >= columns]  # a title is narrower than the table
        is_one_title = len({other.first_line for other in wide}) == 1 and all(
            other.reach <= (2 if is_sure else 1) for other in wide
        )
        if not wide or (is_one_title and (is_sure or row.width == 1)) or (layout.chosen and is_sure):
            ranked.append(((not layout.chosen, not is_sure, -row.width, row.first_line), row))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _first_rows(lines: list[str]) -> Iterator[_Header]:
    for separator in ",;\t|":
        reader, first_line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
        with suppress(csv.Error):
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield _Header(cells, separator, first_line, reader.line_num)
                first_line = reader.line_num + 1


def _spills(cells: list[str], names: list[str]) -> bool:
    """Whether there is text past the last named column, as when a separator in a cell was not quoted."""
    named = max(index for index, name in enumerate(names) if name.strip())
    return any(map(str.strip, cells[named + 1 :]))


def _quoting(last_line: int) -> str:
    return (
        f"a cell opens with a double quote, but does not end with one by line {last_line}. "
        'Put quotes around the whole cell, and write each " inside it twice.'
    )
