"""Reads CSV and TSV files as people export them. Every cell stays the string that it is.

The header may stand below titles or inside a Markdown fence, so it is searched for: the first lines are cut at each
possible separator, and the row that best names known columns settles both the header and the separator.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from statistics import median_high
from typing import TextIO

from shoestring.data.records import MAX_RECORD_CHARS, TOO_LARGE, BadRecord, BrokenFile, LeftOut, Numbered, ReadStats
from shoestring.data.schemas import COLUMN_NAME, RecordSchema, find_schema, no_schema

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARS = 2**16
_LONGEST_NAME_CHARS = 64
_FEWEST_SWALLOWED_ROWS = 3
_FENCE = re.compile(r"\s*(```+|~~~+)[ \t]*[a-z]*\s*")
_COMMENT = re.compile(r"\s*(#+|//|--) ")
_QUOTING_RULE = 'Put quotes around the whole cell, and write each " inside it twice.'


@dataclass(frozen=True)
class _Row:
    """One of a file's first rows as one separator would cut it, which may be the header."""

    cells: list[str]
    separator: str
    first_line: int
    last_line: int

    @property
    def filled_cells(self) -> int:
        return len([cell for cell in self.cells if cell.strip()])

    @property
    def last_filled_column(self) -> int:
        """The number, counted from 1, of the last cell that has text."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def width(self) -> int:
        """How many columns the row spans. A lone cell spans one, wherever it stands."""
        return 1 if self.filled_cells == 1 else self.last_filled_column

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT.match(self.cells[0]))


def table_rows(text: TextIO, wanted: tuple[str, ...], stats: ReadStats) -> Numbered:
    """Yields each row as a record under the header's names. `wanted` is --columns."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = iter(lambda: text.readline(MAX_RECORD_CHARS + 1), "")
    first_lines = list(islice(lines, _HEADER_WITHIN_LINES))
    candidates = _header_candidates([line[:_HEADER_WITHIN_CHARS] for line in first_lines])
    if not candidates:
        yield 0, ""
        return
    header = _find_header(candidates, wanted)
    if header is None:
        likeliest = min(
            candidates, key=lambda row: (row.is_comment, row.filled_cells == 1, row.first_line, -row.filled_cells)
        )
        yield likeliest.first_line, no_schema(likeliest.cells, wanted)
        return
    if header.separator != ",":
        stats.describe("separated by tabs" if header.separator == "\t" else f'separated by "{header.separator}"')
    if header.first_line > 1:
        stats.describe(f"header on line {header.first_line}")

    # Where the header has a space after its separators, that space is no part of the cells either.
    is_spaced = f"{header.separator} " in first_lines[header.first_line - 1]
    rows = _split_rows(chain(first_lines[header.last_line :], lines), header, is_spaced)
    if any(_FENCE.fullmatch(line) for line in first_lines[: header.first_line - 1]):
        rows = _inside_fences(rows)

    table = _Table(header, wanted)
    previous_cells: list[str] = []
    for line, cells in rows:
        if not isinstance(cells, list):
            yield line, cells
            continue
        cell_chars = list(map(len, cells))
        if sum(cell_chars) + len(cells) > MAX_RECORD_CHARS:
            yield line, BadRecord(TOO_LARGE)
            continue
        if max(cell_chars) <= _LONGEST_NAME_CHARS:
            next_table = table.next_table(cells, line, previous_cells)
            if next_table:
                is_reordered = next_table.names_in_order != table.names_in_order
                kind = "header with another order of columns" if is_reordered else "repeated header"
                yield line, LeftOut(f"skipped, as a {kind}")
                table = next_table
                continue
        if any("\n" in cell for cell in cells):
            table.check_no_rows_swallowed(cells, line, is_spaced, stats)
        previous_cells = cells
        yield line, table.record(cells)


class _Table:
    """A header, and what follows from it for the rows below."""

    def __init__(self, header: _Row, wanted: tuple[str, ...]) -> None:
        schema = find_schema(tuple(header.cells), wanted)
        assert schema
        self.names_in_order = [_as_name(cell) for cell in header.cells]
        self._header = header
        self._schema = schema
        self._wanted = wanted
        self._named_cells = header.last_filled_column
        self._needed_cells = 1 + max(header.cells.index(column) for column in schema.columns)
        self._names = set(self.names_in_order) - {""}
        self._needed_names = {_as_name(column) for column in schema.columns}

    def record(self, cells: list[str]) -> dict[str, str] | BadRecord:
        header = self._header
        if len(cells) == self._named_cells == len(header.cells):
            return dict(zip(header.cells, cells, strict=True))
        # Text past the last named column comes of a separator in a cell that was not quoted.
        has_extra_text = any(cell.strip() for cell in cells[self._named_cells :])
        if len(cells) < self._needed_cells or has_extra_text:
            return BadRecord(
                f"the row has {len(cells)} cells, but the header on line {header.first_line} has "
                f"{header.filled_cells}. Put double quotes around cells that hold {header.separator!r} or lines."
            )
        padded = cells + [""] * len(header.cells)
        return dict(zip(header.cells, padded, strict=False))

    def next_table(self, cells: list[str], line: int, previous_cells: list[str]) -> "_Table | None":
        """Returns the table that begins here, if this row is the header of another export joined to the file."""
        names_in_order = [_as_name(cell) for cell in cells]
        names = set(names_in_order) - {""}
        # One word such as "text" is common in data, so it takes two names or the whole header.
        has_needed_names = len(self._needed_names) > 1 and names >= self._needed_names
        has_same_names = names == self._names or has_needed_names
        if not has_same_names:
            known_names = [name for name in names if COLUMN_NAME.fullmatch(name)]
            if self._schema.is_named or len(known_names) < 2:
                return None

        cells = [cell.lstrip("\ufeff") for cell in cells]
        schema = find_schema(tuple(cells), self._wanted)
        if not has_same_names and not _has_prompt_and_reply(schema):
            return None
        if not has_same_names or not schema:
            raise BrokenFile(
                line,
                f"this row looks like the header of another table than that on line {self._header.first_line}. "
                "Save each table as a file of its own. If it is data, name the --columns.",
            )

        is_swapped = names_in_order != self.names_in_order and sorted(names_in_order) == sorted(self.names_in_order)
        follows_single_words = bool(previous_cells) and all(cell.strip().isalpha() for cell in previous_cells)
        if is_swapped and follows_single_words and not self._schema.is_named:
            raise BrokenFile(
                line,
                "this row may be data, or the header of a table whose columns are in another order. "
                "If it is a header, name the --columns. If it is data, remove it.",
            )
        return _Table(replace(self._header, cells=cells, first_line=line), self._wanted)

    def check_no_rows_swallowed(self, cells: list[str], line: int, is_spaced: bool, stats: ReadStats) -> None:
        """Refuses a cell whose quote was left open and then closed by chance, as by the inch mark of a later row."""
        if not any(self._holds_rows(cell, column, is_spaced) for column, cell in enumerate(cells)):
            return
        if self._schema.is_named:  # A cell may really hold a table, so there must be a way to read it.
            stats.describe(f"the row on line {line} has a cell that looks like more rows")
            return
        raise BrokenFile(
            line,
            f"a cell opens with a double quote, and takes in what look like the rows below it. {_QUOTING_RULE} "
            "If the cell does hold a table, name the --columns.",
        )

    def _holds_rows(self, cell: str, column: int, is_spaced: bool) -> bool:
        """Whether a cell is the rest of its own row, then whole rows, then the start of a row up to this column."""
        separator = self._header.separator
        row_separators = len(self._header.cells) - 1
        lines = [line for line in cell.split("\n") if line.strip()]
        if row_separators == 0 or len(lines) <= _FEWEST_SWALLOWED_ROWS:
            return False
        first, *middle, last = lines
        if first.count(separator) < row_separators - column or last.count(separator) != column:
            return False

        def is_row(line: str) -> bool:
            # Prose and verse have a space or a line's end after a comma.
            is_prose = ", " in line or (row_separators == 1 and line.endswith(","))
            if is_prose and separator == "," and not is_spaced:
                return False
            return line.count(separator) == row_separators

        if is_row(first) and is_row(last):  # This is a whole table, quoted as it should be.
            return False
        return len([line for line in middle if is_row(line)]) >= 0.9 * len(middle)


def _split_rows(lines: Iterator[str], header: _Row, is_spaced: bool) -> Numbered:
    """Yields the cells of each row below the header that is not empty, or a BadRecord."""
    latest_text = ""

    def remembered_lines() -> Iterator[str]:
        nonlocal latest_text
        for text in lines:
            latest_text = text
            yield text

    reader = csv.reader(remembered_lines(), delimiter=header.separator, strict=True, skipinitialspace=is_spaced)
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
                reason = f"a cell opens with a double quote, but does not end with one by line {last_line}. "
                reason += _QUOTING_RULE
            # After an open quote nothing says where the next row begins: skipping could lose rows, or invent them.
            is_quote_open = latest_text.count('"') % 2 == 1
            if last_line > line or is_quote_open:
                raise BrokenFile(line, reason) from None
            yield line, BadRecord(reason)
            continue
        if any(map(str.strip, cells)):
            yield line, cells


def _inside_fences(rows: Numbered) -> Numbered:
    """Leaves out the remarks after the Markdown fence that ends a table which was pasted from a chat."""
    is_inside = True
    for line, cells in rows:
        if isinstance(cells, list) and len(cells) == 1 and _FENCE.fullmatch(cells[0]):
            is_inside = not is_inside
        elif is_inside:
            yield line, cells
        else:
            yield line, LeftOut("skipped, outside the table's Markdown fence")


def _header_candidates(lines: list[str]) -> list[_Row]:
    """Returns the rows that each separator would give, without a Markdown fence or the remarks that lead up to it."""
    skipped_lines = 0
    for number, line in enumerate(lines, 1):
        if '"' in line:  # A fence after this may be within a quoted cell.
            break
        if _FENCE.fullmatch(line):
            skipped_lines = number
            break

    rows = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines[skipped_lines:], delimiter=separator, skipinitialspace=True)
        first_line = skipped_lines + 1
        with suppress(csv.Error):
            for cells in reader:
                last_line = skipped_lines + reader.line_num
                if any(map(str.strip, cells)):
                    rows.append(_Row(cells, separator, first_line, last_line))
                first_line = last_line + 1
    return rows


def _find_header(rows: list[_Row], wanted: tuple[str, ...]) -> _Row | None:
    """Returns the row that names known columns and has only titles above it."""
    ranked = []
    settled_separators = set()
    for row in rows:
        schema = find_schema(tuple(row.cells), wanted)
        if not schema or row.separator in settled_separators:
            continue
        below = [other for other in rows if other.separator == row.separator and other.first_line > row.last_line]
        next_cells = below[0].cells if below else []
        # Data often holds one word such as "body" or "chat", but seldom a prompt's name beside a reply's.
        is_chat_over_json = schema.kind == "chat" and any(cell.startswith("[") for cell in next_cells)
        is_sure = schema.has_prompt_and_reply or is_chat_over_json
        is_asked_for = schema.is_named and is_sure
        if not is_asked_for and not _has_only_titles_above(row, rows, below, is_sure):
            continue

        rank = (not schema.is_named, not is_sure, -row.filled_cells, row.first_line)
        ranked.append((rank, row))
        obeys_columns_flag = schema.is_named or not wanted
        has_data_below = bool(below) and not find_schema(tuple(next_cells), wanted)
        if is_sure and obeys_columns_flag and has_data_below:  # Then it is no title of a later header.
            settled_separators.add(row.separator)
    if not ranked:
        return None
    _, best = min(ranked, key=lambda entry: entry[0])
    return best


def _has_only_titles_above(row: _Row, rows: list[_Row], below: list[_Row], is_sure: bool) -> bool:
    """Whether the rows above are narrower than the table, but for one line that may be a title all the same."""
    above = [other for other in rows if other.first_line < row.first_line and not other.is_comment]
    if is_sure:
        above = [other for other in above if other.separator == row.separator]
    usual_width = median_high([other.width for other in below]) if below else 1
    table_width = min(row.width, usual_width)
    wide_rows = [other for other in above if other.width >= table_width]
    if not wide_rows:
        return True

    is_one_line = len({other.first_line for other in wide_rows}) == 1
    widest = max(other.width for other in wide_rows)
    if is_sure:
        return is_one_line and widest <= 2
    return is_one_line and widest == 1 and row.filled_cells == 1


def _has_prompt_and_reply(schema: RecordSchema | None) -> bool:
    return schema is not None and schema.has_prompt_and_reply


def _as_name(cell: str) -> str:
    return cell.strip("\ufeff \t").casefold()
