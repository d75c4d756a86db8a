"""What nanopos tells the user: refusals and notices."""

import sys
from contextlib import suppress

from tqdm import tqdm


class UserError(Exception):
    """A user's mistake. The message names the cause and the way out; scripts print it and exit with status 2."""


DataError = UserError  # the name by which callers of `prepare` first caught it


class NotText(UserError):
    """A file that holds no text: skipped in a folder, refused when it is named alone."""

    def __init__(self, message: str, kind: str = "binary files") -> None:
        super().__init__(message)
        self.kind = kind  # what to call such files when they are skipped


def notice(message: str) -> None:
    """Print to stderr, above any progress bar."""
    with suppress(OSError):  # a closed terminal must not come between a run and its last checkpoint
        tqdm.write(message, file=sys.stderr)
