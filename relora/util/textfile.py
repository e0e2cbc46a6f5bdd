"""Reading a text file, with any line ending and perhaps compressed. No encoding is guessed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from relora.util.errors import UserError

_PIECE_CHARACTERS = 2**16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark is the start of this one
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _open_zstd(file: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def read_text(path: Path) -> str:
    return "".join(stream_text(path))


def stream_text(
    path: Path, progress: Callable[[int], object] = int, encoding: str | None = None
) -> Iterator[str]:
    """Yield the lines of a file, very long ones in pieces, with every line ending as `\\n`.

    `encoding` is for a file that is not Unicode. `progress` is told of the bytes that are read.
    """
    if not encoding or _is_unicode(path):
        encoding = "utf-8"
    line, reported = 1, 0
    try:
        with path.open("rb") as file:
            decompress = DECOMPRESSORS.get(path.suffix.strip().lower())
            stream = io.BufferedReader(decompress(file)) if decompress else file
            mark = next(filter(stream.peek(4).startswith, _BYTE_ORDER_MARKS), b"")
            encoding = _BYTE_ORDER_MARKS.get(mark, encoding)
            text = io.TextIOWrapper(stream, encoding, "surrogateescape")
            while piece := text.readline(_PIECE_CHARACTERS):
                if _NOT_TEXT.search(piece):
                    raise UnicodeError
                yield piece.lstrip("\ufeff")  # joined files have a mark on any line
                line += piece.endswith("\n")
                if line % 64 == 0 and file.seekable():
                    progress(file.tell() - reported)
                    reported = file.tell()
        progress(path.stat().st_size - reported)
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {line} is not text in {encoding}. Save the file as UTF-8 with no NUL "
            "bytes, or name a dataset's encoding with --encoding, such as cp1252, gbk or utf-16-le."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{path}, line {line} cannot be read: {error}. "
            "Check that the file is whole, readable and what its ending says."
        ) from error


def _is_unicode(path: Path) -> bool:
    """Pure ASCII does not count: some encodings, such as ISO-2022-JP, use no other bytes."""
    try:
        return False in {piece.isascii() for piece in stream_text(path)}
    except UserError:
        return False
