"""JSON and CSV as a stream of numbered records.

`datasets` guesses one type for each column, which fails on mixed columns, reads the word `null`
as a missing value and names no line in its errors. These readers do none of that.
"""

import csv
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice, tee
from pathlib import Path
from typing import Any

from relora.data.files.paths import warn_once
from relora.data.files.splits import is_test_name
from relora.util.errors import UserError
from relora.util.textfile import stream_text

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
TOO_LARGE = f"a record has over {MAX_RECORD_CHARACTERS:,} characters. Split it into several."
TOO_DEEP = f"a record is nested over {MAX_NESTING} levels deep. Flatten it."
_NOT_SPACE = re.compile(r"\S")
_LINES_ABOVE_HEADER = 20
_IsRecord = Callable[[tuple[str, ...]], bool]  # whether fields of these names can be trained on
_Numbered = tuple[int | str, Any]


class _TooLarge(UserError):
    pass


def json_records(path: Path, pieces: Iterator[str], is_record: _IsRecord) -> Iterator[_Numbered]:
    """Yield the items of a JSON array, or the values of a JSON Lines file, with line numbers.

    Exports often wrap their records in an object, as in {"version": 1, "data": [...]}.
    """
    scanner = _JsonScanner(path, pieces)
    while start := scanner.peek():
        if start == "[":
            yield from scanner.items()
            continue
        try:
            line, value = scanner.value()
        except _TooLarge as error:
            if start != "{":
                raise
            yield from _stream_wrapper(scanner, is_record, error)
            continue
        lists = []
        if isinstance(value, dict) and not is_record(tuple(value)):
            lists = [items for items in value.values() if _starts_with_record(items, is_record)]
        if len(lists) == 1:
            yield from ((f"{line}, item {n}", item) for n, item in enumerate(lists[0], 1))
        else:
            yield line, value


def _stream_wrapper(
    scanner: "_JsonScanner", is_record: _IsRecord, too_large: UserError
) -> Iterator[_Numbered]:
    """Yield the records of the one list inside an object that is too large to decode at once."""
    has_records = False
    for _ in scanner.members("{", "}"):
        line, key = scanner.value()
        if not scanner.take(":"):
            raise UserError(f"{scanner.path}, line {line}: a key lacks its colon. Fix it.")
        if scanner.peek() != "[":
            scanner.value()
            continue
        items = scanner.items()
        first = list(islice(items, 1))
        if not _starts_with_record([value for _, value in first], is_record):
            deque(items, maxlen=0)  # reads to the end of the list
            continue
        # A run may stop reading before a second list, so it must not begin with test data.
        if has_records or is_test_name(str(key)):
            raise UserError(
                f"{scanner.path}, line {line}: {key} seems to be one of several splits. "
                "Save each list of records in a file of its own, as an array."
            )
        has_records = True
        yield from chain(first, items)
    if not has_records:
        raise too_large


def _starts_with_record(items: Any, is_record: _IsRecord) -> bool:
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and is_record(tuple(first))


class _JsonScanner:
    """Decodes a value at a time, so that an array need not fit in memory."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self.path = path
        self._pieces = pieces
        self._text = ""
        self._position = 0
        self._line = 1
        self._decode = json.JSONDecoder().raw_decode

    def peek(self) -> str:
        while not (match := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        if found:
            self._position += 1
        return found

    def members(self, opening: str, closing: str) -> Iterator[int]:
        """Yield before each member of an array or an object, so that the caller can read it."""
        self.take(opening)
        for number in count(1):
            if self.take(closing):
                return
            yield number
            if not self.take(",") and self.peek() != closing:
                raise UserError(
                    f"{self.path}, line {self._line}: the JSON lacks a comma or its closing "
                    "bracket. Fix it, or fetch the file again if it was cut short."
                )

    def items(self) -> Iterator[_Numbered]:
        for number in self.members("[", "]"):
            line, value = self.value()
            yield f"{line}, item {number}", value

    def value(self) -> tuple[int, Any]:
        self.peek()
        if len(self._text) - self._position < 64:  # half a number would decode without an error
            self._read_more()
        line = self._line
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except RecursionError:
                raise UserError(f"{self.path}, line {line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # An error at the very end of the text read so far may only mean that there is more.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16
                if unfinished and len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                    raise _TooLarge(f"{self.path}, line {line}: {TOO_LARGE}") from None
                at = line + self._text.count("\n", self._position, error.pos)
                if unfinished and self._read_more():
                    continue
                raise UserError(
                    f"{self.path}, line {line}: the record that starts here is not valid JSON "
                    f"({error.msg.removesuffix(' at')}, line {at}). Fix or remove it."
                ) from None
            except ValueError as error:
                raise UserError(f"{self.path}, line {line}: {error}") from None
            if end - self._position > MAX_RECORD_CHARACTERS:
                raise _TooLarge(f"{self.path}, line {line}: {TOO_LARGE}")
            self._advance(end)
            return line, value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        parts = [self._text[self._position :]]
        size = 0
        for piece in self._pieces:
            parts.append(piece)
            size += len(piece)
            # Doubling keeps the repeated attempts at one long record linear in its size.
            if size > max(len(parts[0]), 2**16):
                break
        self._text = "".join(parts)
        self._position = 0
        return size > 0


def read_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    line = ""
    number = 1
    for piece in pieces:
        line += piece
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        if line.endswith("\n"):
            yield line
            line = ""
            number += 1
    if line:
        yield line


def table_records(path: Path, encoding: str, is_header: _IsRecord) -> Iterator[_Numbered]:
    """The rows of a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = read_lines(path, stream_text(path, encoding))
    head = list(islice(lines, _LINES_ABOVE_HEADER + 1))
    if not "".join(head).strip():
        return
    above, delimiter = _find_header(head, is_header)
    if _are_rows(head[:above], head[above], delimiter):
        raise UserError(
            f"{path}: the header seems to be on line {above + 1}, below rows of the table. "
            "Move it to the top, or remove the lines above it."
        )
    if "".join(head[:above]).strip():
        warn_once(f"{path}: the header is on line {above + 1}; the lines above it are not read.")
    is_raw = delimiter == "\t" and _has_bare_quotes(path, encoding, head[above].count("\t"))
    reader = csv.reader(
        chain(head[above:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in head[above],
        strict=True,
    )
    line = above + 1
    try:
        header = next(reader)
        line = above + reader.line_num + 1
        # Pad a repeated name with spaces, so that it is an error only if that column is needed.
        names = []
        seen = Counter[str]()
        for name in header:
            names.append(name + " " * seen[name])
            seen[name] += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line}: {len(cells)} fields, but the header has {len(header)}. "
                    f"Put double quotes around text that contains {delimiter!r}."
                )
            if cells != header and "".join(cells).strip():
                yield line, dict(zip(names, cells, strict=False))
            line = above + reader.line_num + 1
    except csv.Error as error:
        cause = f"broken quoting ({error}). Close each quote, and double those inside a field."
        raise UserError(
            f"{path}, line {line}: {TOO_LARGE if 'limit' in str(error) else cause}"
        ) from None


def _find_header(head: list[str], is_header: _IsRecord) -> tuple[int, str]:
    """How many lines are above the header, and the delimiter."""
    candidates = []
    for above, line in enumerate(head):
        # NUL never occurs in text, so a table of one column keeps its commas.
        for delimiter in "\0,;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            # Prefer the first line with several usable column names. If there is none, take the
            # first line with any names, so that the error about the columns can list them.
            rank = (is_header(tuple(names)), len(names) > 1, bool(names), -above, len(names))
            candidates.append((rank, above, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _are_rows(lines: list[str], header: str, delimiter: str) -> bool:
    """Whether these lines look like table rows. A title or a note does not fill the columns."""
    width = len(next(csv.reader([header], delimiter=delimiter)))
    rows = [cells for cells in csv.reader(lines, delimiter=delimiter) if any(cells)]
    return bool(rows) and all(
        len(cells) == width and len(list(filter(None, cells))) > 1 and not cells[0].startswith("#")
        for cells in rows
    )


def _has_bare_quotes(path: Path, encoding: str, tabs: int) -> bool:
    """Whether a TSV file's quotes are plain text. Spreadsheets quote fields; most tools do not."""
    to_parse, to_inspect = tee(read_lines(path, stream_text(path, encoding)))
    reader = csv.reader(to_parse, delimiter="\t", strict=True)
    done = 0
    fused_at = 0
    try:
        for _ in reader:
            lines = list(islice(to_inspect, reader.line_num - done))
            if len(lines) > 1:
                filled = [line for line in lines if line.strip()]
                if not all(line.count("\t") == tabs and line[0] != "\t" for line in filled):
                    return False  # a field of several lines, as a spreadsheet writes it
                fused_at = fused_at or done + 1
            done = reader.line_num
    except csv.Error:
        return True
    if fused_at:
        warn_once(
            f"{path}, line {fused_at}: a quote seems to open a field, but each line is a whole "
            "record, so quotes are read as text. For fields of several lines, save it as CSV."
        )
    return bool(fused_at)
