"""Users' names in documents that cannot hold every character."""

import re

_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with U+FFFD in place of each character that XML, HTML or UTF-8 forbids."""
    return _UNPRINTABLE.sub("\ufffd", text)
