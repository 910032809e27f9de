"""The rows of a CSV or TSV file, whatever its separator and whatever lies above its header."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from statistics import median_low
from typing import Any

from swarm.corpus.readers import file as files
from swarm.corpus.readers.columns import plain_name
from swarm.corpus.readers.file import DataFile, malformed, too_long
from swarm.corpus.readers.text import read_chunks

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # for a single column, whose commas a spreadsheet may leave unquoted
_HEAD_LINES, _HEAD_CHARACTERS = 200, 1 << 20
_TITLE_ROWS = 20


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """Its cells, without the empty ones at the end."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


@dataclass(frozen=True)
class _Guess:
    separator: str
    header: _Row
    is_named: bool  # it has a column name that we were looking for
    agreement: float  # the share of rows below that are as wide


class Table:
    def __init__(self, file: DataFile, known_names: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * files.MAX_RECORD_CHARACTERS))
        self._file = file
        guess = _guess_layout(
            _read_head(file), known_names, "\t" + _SEPARATORS if file.suffix != ".csv" else _SEPARATORS
        )
        self._separator, self._header = guess.separator, guess.header
        self.header_line = guess.header.line

    def records(self) -> Iterator[tuple[str, Any]]:
        header, width = self._header.cells, self._header.extent
        names = _distinct([cell.strip() for cell in header[:width]])
        is_spaced = width > 1 and all(cell.startswith(" ") for cell in header[1:width])
        for row in self._rows(is_spaced):
            if row.cells == header or not any(map(str.strip, row.cells)):  # joined files repeat the header
                continue
            if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
                raise malformed(
                    self._file.at(row.line),
                    f"the row has {len(row.cells)} cell(s), but the header on line {self.header_line} has {width}. "
                    f"A cell that holds {self._separator!r} or a line break needs double quotes around it",
                )
            yield self._file.at(row.line), dict(zip(names, row.cells, strict=False))

    def _rows(self, is_spaced: bool) -> Iterator[_Row]:
        lines = _Lines(self._file)
        for _ in islice(lines, self.header_line - 1):
            lines.start_row()
        reader = csv.reader(lines, delimiter=self._separator, strict=True, skipinitialspace=is_spaced)
        while True:
            line = lines.start_row()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if self._separator != "\t":
                    raise malformed(self._file.at(line), f"a quote is misplaced or never closed ({error})") from None
                # Many TSV files quote nothing, so their quotes are text.
                cells = lines.keep_first().removesuffix("\n").split("\t")
            if cells is None:
                return
            if line != self.header_line:
                yield _Row(line, cells)


class _Lines:
    """Feeds the csv module, keeping count of lines and of the size of the row that it is reading."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._chunks = file, read_chunks(file)
        self._waiting: deque[str] = deque()
        self._unfinished = ""
        self._row: list[str] = []
        self._row_line, self._row_size = 1, 0

    def start_row(self) -> int:
        self._row_line += len(self._row)
        self._row, self._row_size = [], 0
        return self._row_line

    def keep_first(self) -> str:
        """Makes the row one line long."""
        self._waiting.extendleft(reversed(self._row[1:]))
        del self._row[1:]
        return self._row[0]

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not self._waiting:
            self._read_more()
        line = self._waiting.popleft()
        self._row.append(line)
        self._count(len(line))
        return line

    def _read_more(self) -> None:
        parts, self._unfinished = [self._unfinished], ""
        size = 0
        for chunk in self._chunks:
            parts.append(chunk)
            if "\n" in chunk:
                *lines, self._unfinished = "".join(parts).split("\n")
                self._waiting.extend(line + "\n" for line in lines)
                return
            if (size := size + len(chunk)) > files.MAX_RECORD_CHARACTERS:
                self._count(size)
        if not any(parts):
            raise StopIteration
        self._waiting.append("".join(parts))

    def _count(self, characters: int) -> None:
        self._row_size += characters
        if self._row_size > files.MAX_RECORD_CHARACTERS:
            raise too_long(self._file.at(self._row_line))


def _read_head(file: DataFile) -> list[str]:
    head, size, lines = [], 0, _Lines(file)
    for line in islice(lines, _HEAD_LINES):
        lines.start_row()
        head.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    return head


def _guess_layout(head: list[str], known_names: Collection[str], separators: str) -> _Guess:
    if head and (declared := re.fullmatch(r"sep=([^\n\"])\s*", head[0], re.IGNORECASE)):  # Excel's first line
        head, separators = ["\n", *head[1:]], declared[1]
    guesses = [guess for separator in separators if (guess := _find_header(head, separator, known_names))]
    lone = _find_header(head, _NO_SEPARATOR, known_names) or _Guess(_NO_SEPARATOR, _Row(1, []), False, 1.0)
    tables = [guess for guess in guesses if len(guess.header.cells) > 1 and _beats_a_single_column(guess, lone)]
    best = max(tables, key=lambda guess: (guess.is_named, guess.agreement, -guess.header.line), default=lone)
    return lone if lone.is_named and not (best.is_named and best.header.line <= lone.header.line) else best


def _beats_a_single_column(guess: _Guess, lone: _Guess) -> bool:
    """Under a header with no separator in it, two sentences with commas are not yet a table."""
    if guess.is_named or guess.header.line <= lone.header.line:
        return True
    looks_like_prose = any(cell.startswith(" ") or len(cell.split()) > 4 for cell in guess.header.cells)
    return guess.agreement > 0.9 and not looks_like_prose


def _find_header(head: list[str], separator: str, known_names: Collection[str]) -> _Guess | None:
    rows = _parse(head, separator)
    if not rows:
        return None
    usual = median_low(row.extent for row in rows[len(rows) // 2 :])
    # A title is narrower than the table under it.
    first = next(place for place, row in enumerate(rows) if row.extent >= usual or _heads_the_rest(rows, place))
    named = [place for place in range(min(len(rows), _TITLE_ROWS)) if _names_columns(rows, place, known_names)]
    if named and (named[0] <= first + 1 or _follows_a_gap(rows, named[0])):
        first = named[0]
    elif after_a_gap := [
        place for place in range(first + 1, min(first + 4, len(rows))) if _is_second_start(rows, place)
    ]:
        first = after_a_gap[0] if not _is_bare(rows[first]) else first
    header, below = rows[first], rows[first + 1 :]
    agreeing = sum(row.extent <= header.extent <= len(row.cells) for row in below)
    return _Guess(separator, header, first in named, agreeing / len(below) if below else 1.0)


def _parse(head: list[str], separator: str) -> list[_Row]:
    rows, line, reader = [], 1, csv.reader(head, delimiter=separator)
    with suppress(csv.Error):
        for cells in reader:
            rows.append(_Row(line, cells))
            line = reader.line_num + 1
    return [row for row in rows if row.extent]


def _heads_the_rest(rows: list[_Row], place: int) -> bool:
    """Names directly above a row as wide: a header, even if later rows have stray separators."""
    row = rows[place]
    return (
        row.extent > 1
        and _is_bare(row)
        and not _follows_a_gap(rows, place + 1)
        and rows[place + 1].extent >= row.extent
    )


def _names_columns(rows: list[_Row], place: int, known_names: Collection[str]) -> bool:
    """A known name that comes again and again, or beside a number, is a value."""
    cells = rows[place].cells
    if any(cell.strip().isdigit() for cell in cells) and place:
        return False
    others = Counter(plain_name(cell) for row in rows if row.cells != cells for cell in row.cells if len(cell) < 40)
    return any(plain_name(cell) in known_names and (not place or not others[plain_name(cell)]) for cell in cells)


def _follows_a_gap(rows: list[_Row], place: int) -> bool:
    above = rows[place - 1]
    return rows[place].line > above.line + 1 + sum(cell.count("\n") for cell in above.cells)


def _is_second_start(rows: list[_Row], place: int) -> bool:
    return _follows_a_gap(rows, place) and _is_bare(rows[place])


def _is_bare(row: _Row) -> bool:
    """Whether each cell is one short word."""
    return all(re.fullmatch(r"\s*([^\W\d][\w.-]{0,30})?\s*", cell) for cell in row.cells)


def _distinct(names: list[str]) -> list[str]:
    return [name if name not in names[:place] else f"{name} ({place + 1})" for place, name in enumerate(names)]
