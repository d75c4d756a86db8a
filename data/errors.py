"""What the data layer tells the user."""

import sys


class DataError(Exception):
    """A user's mistake. The message names the cause and the way out; scripts print it and exit with status 2."""


class NotText(DataError):
    """A file that holds no text: skipped in a folder, refused when it is named alone."""


def notice(message: str) -> None:
    print(message, file=sys.stderr)
