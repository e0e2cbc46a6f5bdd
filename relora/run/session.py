"""Where the first release had a run's beginning and end."""

from relora.compat import finish, open_run

__all__ = ["finish", "open_run"]
