"""Reading text however it was saved: any usual encoding, line ending or compression."""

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

from relora.errors import UserError, warn

_PIECE_CHARACTERS = 2**16
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UNICODE = (
    "{} is not Unicode, and is read as Windows-1252. If its letters come out wrong, "
    "save it as UTF-8, or name a dataset's encoding with --encoding."
)
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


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
    path: Path,
    progress: Callable[[int], object] = int,
    encoding: str | None = None,
    tell: Callable[[str], object] = warn,
) -> Iterator[str]:
    """Yield the lines of a file, very long ones in pieces, with every line ending as `\\n`.

    `progress` is told how many more bytes of the file have been read, and `tell` any warning.
    """
    line, reported = 1, 0
    is_utf8 = None  # not known while every line is ASCII
    try:
        with path.open("rb") as file:
            decompress = DECOMPRESSORS.get(path.suffix.strip().lower())
            stream = io.BufferedReader(decompress(file)) if decompress else file
            chosen = encoding or _unicode_encoding(stream.peek(4096))
            with io.TextIOWrapper(stream, chosen, "surrogateescape") as text:
                for count, piece in enumerate(iter(lambda: text.readline(_PIECE_CHARACTERS), "")):
                    if "\0" in piece:
                        raise UserError(
                            f"{path}, line {line} holds a NUL byte. Remove it, or if the file "
                            "is not plain text, save it as UTF-8 text."
                        )
                    if not piece.isascii():
                        if is_utf8 is None and not encoding and chosen == "utf_8":
                            is_utf8 = not _UNDECODED.search(piece)
                            if not is_utf8:
                                tell(_NOT_UNICODE.format(path.name))
                        if is_utf8 is False:
                            piece = piece.encode(chosen, "surrogateescape").decode("cp1252")
                        elif _UNDECODED.search(piece):
                            raise UnicodeError
                        piece = piece.lstrip("\ufeff")  # which joined files have on any line
                    if piece:
                        yield piece
                    line += piece.endswith("\n")
                    if count % 64 == 63 and file.seekable():
                        progress(file.tell() - reported)
                        reported = file.tell()
        progress(path.stat().st_size - reported)
    except UnicodeError as error:
        known = "UTF-8, as the lines before are" if is_utf8 else "Unicode or Windows-1252"
        raise UserError(
            f"{path}, line {line} is not text in {encoding or known}. "
            "Save the file as UTF-8 text, or name a dataset's encoding with --encoding."
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{path}, line {line} cannot be read: {error}. "
            "Check that the file is whole, readable and what its ending says."
        ) from error


def _unicode_encoding(head: bytes) -> str:
    if b"\0" not in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf_8"
    from charset_normalizer import from_bytes

    # A cut may fall between the two halves of an emoji.
    cuts = (from_bytes(part, cp_isolation=_UNICODE).best() for part in (head, head[:-2]))
    return next((match.encoding for match in cuts if match is not None), "utf_8")
