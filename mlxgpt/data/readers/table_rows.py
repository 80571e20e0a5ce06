"""Streams rows from CSV and TSV, finding the separator and the header by the column names."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

from mlxgpt.data.omissions import Omissions
from mlxgpt.data.readers.json_rows import Row
from mlxgpt.data.shapes import explain_columns, find_shape, named_columns, plain_name
from mlxgpt.data.source import Source
from mlxgpt.data_settings import DataSettings
from mlxgpt.errors import InputError
from mlxgpt.limits import MAX_DATA_ROW_CHARACTERS

_HEADER_SEARCH_LINES = 30
_HEADER_CHARACTERS = 1 << 16
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.I)  # A hint to Excel.
_FENCE = re.compile(r"```\w*\s*")
_TOO_LONG = f"a row is longer than {MAX_DATA_ROW_CHARACTERS:,} characters, which is the limit"


@dataclass(frozen=True)
class _Layout:
    separator: str
    columns: tuple[str, ...]
    lines_before_data: int


def read_table_rows(source: Source, options: DataSettings, omissions: Omissions) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DATA_ROW_CHARACTERS))
    with source.open_text(options.encoding) as stream:
        lines = _bounded_lines(stream, source)
        head = list(islice(lines, _HEADER_SEARCH_LINES))
        if not any(line.strip() for line in head):
            head += islice(filter(str.strip, lines), 1)
            if not "".join(head).strip():
                return
        layout = _find_layout(head, source, options)
        skipped = layout.lines_before_data
        for number, line in enumerate(head[: max(skipped - 1, 0)], 1):
            if not _is_decoration(line):
                omissions.add("lines above the header", source.at(number))
        body = chain(head[skipped:], lines)
        for number, cells in _records(body, layout.separator, source, skipped + 1):
            if any(cells) and not (len(cells) == 1 and _FENCE.fullmatch(cells[0])):
                if tuple(cells[: len(layout.columns)]) == layout.columns and skipped:
                    omissions.add("repeats of the header", source.at(number))
                else:
                    yield source.at(number), _name_cells(cells, layout, source, number)


def has_table_header(line: str, options: DataSettings) -> bool:
    """Whether a text file is a table, as Excel's "Unicode Text" and "Tab delimited Text" are."""
    columns = tuple(_split(line, "\t"))
    shape = find_shape(columns, options) if len(columns) > 1 else None
    return shape is not None and (shape.text is None or options.text_column is not None)


def _bounded_lines(stream: IO[str], source: Source) -> Iterator[str]:
    for number, line in enumerate(
        iter(lambda: stream.readline(MAX_DATA_ROW_CHARACTERS + 1), ""), 1
    ):
        if len(line) > MAX_DATA_ROW_CHARACTERS:
            raise InputError(f"{source.at(number)}: {_TOO_LONG}")
        yield line


def _find_layout(head: list[str], source: Source, options: DataSettings) -> _Layout:
    hint = _SEPARATOR_LINE.fullmatch(head[0])
    separators = ",;\t|" if source.suffix == ".csv" else "\t,;|"
    if hint and hint[1] not in '" ':
        separators = hint[1]
    named = named_columns(options)
    numbered = bool(named) and all(name.isdecimal() for name in named)
    first = next((index for index, line in enumerate(head) if not _is_decoration(line)), 0)
    if not numbered and (layout := _find_header(head, separators, source, options)):
        return layout

    separator = _likeliest_separator(head[first:], separators)
    cells = tuple(_split(head[first], separator))
    if not numbered:
        raise InputError(
            f"{source.at(first + 1)}: {explain_columns(cells, options)}. "
            "If the file has no header, number the columns, as in --prompt-column 1"
        )
    width = max(map(len, _first_rows(head[first:], separator, 1)), default=1)
    if not all(1 <= int(name) <= width for name in named):
        raise InputError(f"{source.at(first + 1)}: the columns are numbered 1 to {width}")
    is_header = find_shape(cells, DataSettings()) is not None
    return _Layout(separator, tuple(map(str, range(1, width + 1))), first + is_header)


def _find_header(
    head: list[str], separators: str, source: Source, options: DataSettings
) -> _Layout | None:
    found = []
    for number, line in enumerate(head, 1):
        for separator in separators:
            columns = tuple(_split(line, separator))
            while columns and not columns[-1]:
                columns = columns[:-1]
            if shape := find_shape(columns, options):
                found.append((shape, _Layout(separator, columns, number)))
    if not found:
        return None
    shape, layout = found[0]
    if shape.text is not None and len(layout.columns) == 1:
        layout = _lone_column(head, layout)
    names = [plain_name(column) for column in layout.columns]
    for column in filter(None, vars(shape).values()):
        if names.count(plain_name(column)) > 1:
            place = source.at(layout.lines_before_data)
            raise InputError(f"{place}: two columns are named {column!r}; rename one")
    return layout


def _lone_column(head: list[str], layout: _Layout) -> _Layout:
    """With one column, a spreadsheet set to semicolons leaves commas unquoted, and vice versa."""
    header = head[layout.lines_before_data - 1]
    separator = layout.separator if layout.separator in header else "\x1f"
    return _Layout(separator, layout.columns, layout.lines_before_data)


def _likeliest_separator(lines: list[str], separators: str) -> str:
    """The one that gives the most rows the same number of cells, above one."""

    def agreement(separator: str) -> int:
        widths = [len(row) for row in _first_rows(lines, separator, len(lines))]
        return widths.count(widths[0]) if widths and widths[0] > 1 else 0

    return max(separators, key=agreement)


def _first_rows(lines: list[str], separator: str, count: int) -> list[list[str]]:
    return list(islice(csv.reader(lines, delimiter=separator, skipinitialspace=True), count))


def _split(line: str, separator: str) -> list[str]:
    rows = _first_rows([line[:_HEADER_CHARACTERS]], separator, 1)
    return [cell.strip() for cell in rows[0]]


def _is_decoration(line: str) -> bool:
    return not line.strip(',;|" \t\n') or bool(
        _SEPARATOR_LINE.fullmatch(line) or _FENCE.fullmatch(line)
    )


def _records(
    lines: Iterable[str], separator: str, source: Source, number: int
) -> Iterator[tuple[int, list[str]]]:
    """Each record's cells, with the line on which it starts."""
    feed = _LineFeed(lines)
    # Strict, or a stray quote would swallow the rows that follow it.
    reader = csv.reader(feed, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except OverflowError:
            raise InputError(f"{source.at(number)}: {_TOO_LONG}; is a quote left open?") from None
        except csv.Error:
            if separator != "\t":
                raise InputError(
                    f"{source.at(number)}: a quoted value is not closed, or holds a lone quote; "
                    'write a quote inside quotes as ""'
                ) from None
            # Many programs write TSV with no quoting at all, so the quote is part of the text.
            cells = feed.keep_first_line().rstrip("\n").split("\t")
        # Space around a one-line cell is a slip; in a longer one it may be indentation.
        yield number, [cell if "\n" in cell else cell.strip() for cell in cells]
        number += feed.end_record()


class _LineFeed:
    """Hands lines to the csv module, and remembers those of the current record."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)
        self._returned: deque[str] = deque()
        self._record: list[str] = []
        self._length = 0

    def __iter__(self) -> "_LineFeed":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self._record.append(line)
        self._length += len(line)
        if self._length > MAX_DATA_ROW_CHARACTERS:
            raise OverflowError
        return line

    def keep_first_line(self) -> str:
        self._returned.extendleft(reversed(self._record[1:]))
        del self._record[1:]
        return self._record[0]

    def end_record(self) -> int:
        lines = len(self._record)
        self._record.clear()
        self._length = 0
        return lines


def _name_cells(cells: list[str], layout: _Layout, source: Source, line: int) -> dict[str, object]:
    width = len(layout.columns)
    if len(cells) > width and any(cells[width:]):
        raise InputError(
            f"{source.at(line)}: {len(cells)} values for {width} columns; "
            f"put quotes around a value that holds {layout.separator!r}"
        )
    missing = [None] * (width - len(cells))
    return dict(zip(layout.columns, [*cells, *missing], strict=False))
