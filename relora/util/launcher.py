"""What `accelerate launch` was asked for, and the process itself, which passes on only some."""

import os
import re
import sys
from contextlib import suppress

import psutil

# As a command, or after `python -m`.
_PROGRAM = re.compile(r"(.*/)?accelerate(-launch)?|accelerate\.commands\.\w+")


def launcher_process() -> psutil.Process | None:
    """The `accelerate launch` that started this process, if one did."""
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if any(_PROGRAM.fullmatch(word) for word in parent.cmdline()[:4]):
            return parent
    return None


def launcher_flag(name: str) -> str | None:
    """The value of one of the launcher's own flags, which come before the script's."""
    if not (launcher := launcher_process()):
        return None
    own = " ".join(launcher.cmdline()).removesuffix(" ".join(sys.argv[1:]))
    given = re.search(rf"--{name.replace('_', '[-_]')}[ =](\S+)", own)
    return given[1] if given else None
