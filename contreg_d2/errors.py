"""The error that commands show as a plain message."""

import sys
from collections.abc import Callable
from io import TextIOWrapper


class UserError(Exception):
    """Something that the user can put right: a bad file, key or value. The message says how."""


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, and show any error that the user can put right as one line."""
    if isinstance(sys.stdout, TextIOWrapper):  # a Windows code page lacks most letters that a name may have
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command() or 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
