"""JSON and CSV as a stream of numbered records.

`datasets` guesses one type for each column, which fails on mixed columns, reads the word `null`
as a missing value and names no line in its errors. These readers do none of that.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from relora.data.paths import warn_once
from relora.errors import UserError
from relora.textfile import stream_text

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
TOO_LARGE = f"a record has over {MAX_RECORD_CHARACTERS:,} characters. Split it into several."
TOO_DEEP = f"a record is nested over {MAX_NESTING} levels deep. Flatten it."
_NOT_SPACE = re.compile(r"\S")
_LINES_ABOVE_HEADER = 20


def read_json(path: Path, pieces: Iterator[str]) -> Iterator[tuple[int | str, Any]]:
    """The items of an array, or one value after another as in JSON Lines, with their line."""
    scanner = _JsonScanner(path, pieces)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
            continue
        for item in count(1):
            if scanner.take("]"):
                break
            line, value = scanner.value()
            yield f"{line}, item {item}", value
            if not scanner.take(",") and scanner.peek() != "]":
                raise UserError(
                    f"{path}, line {scanner.line}: the JSON array lacks a comma or its closing "
                    "bracket. Mend it, or fetch the file again if it was cut short."
                )


class _JsonScanner:
    """Decodes a value at a time, so that an array need not fit in memory."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._position, self.line = "", 0, 1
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
        self._position += found
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except RecursionError:
                raise UserError(f"{self._path}, line {line}: {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # An error at the very end of the text read so far may only mean that there is more.
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16
                if unfinished and len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                    raise UserError(f"{self._path}, line {line}: {TOO_LARGE}") from None
                at = line + self._text.count("\n", self._position, error.pos)
                if unfinished and self._read_more():
                    continue
                raise UserError(
                    f"{self._path}, line {line}: the record that starts here is not valid JSON "
                    f"({error.msg.removesuffix(' at')}, line {at}). Mend or remove it."
                ) from None
            except ValueError as error:
                raise UserError(f"{self._path}, line {line}: {error}") from None
            if end - self._position > MAX_RECORD_CHARACTERS:
                raise UserError(f"{self._path}, line {line}: {TOO_LARGE}")
            self._advance(end)
            return line, value

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        parts, size = [self._text[self._position :]], 0
        for piece in self._pieces:
            parts.append(piece)
            size += len(piece)
            # Doubling keeps the repeated attempts at one long record linear in its size.
            if size > max(len(parts[0]), 2**16):
                break
        self._text, self._position = "".join(parts), 0
        return size > 0


def read_lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    line, number = "", 1
    for piece in pieces:
        line += piece
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        if line.endswith("\n"):
            yield line
            line, number = "", number + 1
    if line:
        yield line


def read_table(
    path: Path,
    pieces: Iterator[str],
    is_header: Callable[[tuple[str, ...]], bool],
    encoding: str | None = None,
) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows of a CSV or TSV file. `is_header` says whether names are enough to train from."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = read_lines(path, pieces)
    head = list(islice(lines, _LINES_ABOVE_HEADER + 1))
    if not "".join(head).strip():
        return
    above, delimiter = _find_header(head, is_header)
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
        # A repeated name gains spaces, so that it is refused only if that column is needed.
        names = [name + " " * header[:i].count(name) for i, name in enumerate(header)]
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


def _find_header(head: list[str], is_header: Callable[[tuple[str, ...]], bool]) -> tuple[int, str]:
    """How many lines are above the header, and the delimiter."""
    candidates = []
    for above, line in enumerate(head):
        # NUL never occurs in text, so a table of one column keeps its commas.
        for delimiter in "\0,;\t|":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            # The first line of several usable names wins. Failing that, the first of any names
            # does, so that the error about the columns lists them.
            rank = (is_header(tuple(names)), len(names) > 1, bool(names), -above, len(names))
            candidates.append((rank, above, delimiter))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _has_bare_quotes(path: Path, encoding: str | None, tabs: int) -> bool:
    """Spreadsheets quote the fields of a TSV file; most programs write quotes as plain text."""
    lines: list[str] = []  # those of the record at hand
    pieces = stream_text(path, encoding=encoding, tell=len)
    kept = (lines.append(line) or line for line in read_lines(path, pieces))  # type: ignore[func-returns-value]
    reader, fused_at = csv.reader(kept, delimiter="\t", strict=True), 0
    try:
        for _ in reader:
            if len(lines) > 1:
                filled = [line for line in lines if line.strip()]
                if not all(line.count("\t") == tabs and line[0] != "\t" for line in filled):
                    return False  # a field of several lines, as a spreadsheet writes it
                fused_at = fused_at or reader.line_num - len(lines) + 1
            lines.clear()
    except csv.Error:
        return True
    if fused_at:
        warn_once(
            f"{path}, line {fused_at}: a quote seems to open a field, but each line is a whole "
            "record, so quotes are read as text. For fields of several lines, save it as CSV."
        )
    return bool(fused_at)
