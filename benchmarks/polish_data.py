"""The data of the Polish study: prose from manual pages, and excerpts of an English text."""

import gzip
import json
import re
from pathlib import Path

_TRANSLATORS = ".SH TŁUMACZENIE"  # the same closing section on every page
_MARKUP = re.compile(r"\\(f\(..|f.|s[-+]?\d|&)?")  # roff's fonts, sizes and escapes
_SHORTEST_PROSE = 51  # characters; shorter lines are mostly option names
_ENGLISH_EXCERPTS = 32


def read_pages(folder: Path) -> list[str]:
    """Return each page's prose. A line that pages share, such as a licence, is kept only once."""
    pages, seen = [], set()
    for path in sorted(folder.rglob("man[1-9]/*.gz")):
        if path.is_symlink():
            continue
        source = gzip.decompress(path.read_bytes()).decode().partition(_TRANSLATORS)[0]
        prose = []
        for line in source.splitlines():
            if len(line) >= _SHORTEST_PROSE and not line.startswith(".") and line not in seen:
                seen.add(line)
                prose.append(_MARKUP.sub("", line))
        if prose:
            pages.append(" ".join(prose))
    return pages


def _middle(text: str, length: int) -> str:
    start = max(0, (len(text) - length) // 2)
    return text[start : start + length]


def write_splits(pages: list[str], english: str, folder: Path) -> None:
    """Hold out whole pages: a tenth to choose the learning rates on, and a tenth to report.

    Only the middle of a held-out page is scored, so that a few long pages do not decide the loss.
    """
    stride = max(1, len(english) // _ENGLISH_EXCERPTS)
    parts = (english[start : start + stride] for start in range(0, len(english), stride))
    splits = {
        "train": [page for number, page in enumerate(pages) if number % 5],
        "polish": [_middle(page, 1000) for page in pages[0::10]],
        "tuning": [_middle(page, 350) for page in pages[5::10]],
        "english": [_middle(part, 700) for part in parts][:_ENGLISH_EXCERPTS],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in splits.items():
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{name}.jsonl").write_text("".join(lines), "utf-8")
