"""Where the first release had `Run`."""

from relora.compat import Run

__all__ = ["Run"]
