"""The error that commands show as a plain message."""


class UserError(Exception):
    """Something that the user can put right: a bad file, key or value. The message says how."""
