"""Reading a text file, with any line ending and perhaps compressed. No encoding is guessed."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem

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


def read_text(path: Path) -> str:
    return "".join(stream_text(path))


def stream_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the lines of a file, very long ones in pieces, with every line ending as `\\n`.

    A byte-order mark overrules `encoding`.
    """
    line = 1
    try:
        with _open(path, "rb") as file:
            mark = next(filter(file.read(4).startswith, _BYTE_ORDER_MARKS), b"")
        encoding = _BYTE_ORDER_MARKS.get(mark, encoding)
        with _open(path, "rt", encoding) as file:
            while piece := file.readline(_PIECE_CHARACTERS):
                if _NOT_TEXT.search(piece):
                    raise UnicodeError
                yield piece.lstrip("\ufeff")  # concatenated files may have a BOM on any line
                line += piece.count("\n")
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {line} is not text in {encoding}. Save the file as UTF-8 with no NUL "
            "bytes, or name a dataset's encoding with --encoding, such as cp1252, gbk or utf-16-le."
        ) from error
    except Exception as error:  # the decompressors' errors share no base class
        raise UserError(
            f"{path}, line {line} cannot be read: {error}. "
            "Check that the file is complete, readable and what its ending says."
        ) from error


def _open(path: Path, mode: str, encoding: str | None = None) -> OpenFile:
    # What `fsspec.open` returns, except that a file's name is never taken for a URL.
    return OpenFile(LocalFileSystem(), str(path), mode, "infer", encoding, "surrogateescape")
