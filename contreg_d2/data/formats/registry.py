"""What a label format is, and the table of those that are known."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from contreg_d2.data.findings import Findings
from contreg_d2.data.formats.labels import Labels
from contreg_d2.data.formats.tree import Tree

Recognise = Callable[[Tree], list[str]]
Read = Callable[[Tree, list[str], Findings], Labels]


@dataclass(frozen=True)
class LabelFormat:
    """A registered format. `register_format` describes the fields."""

    recognise: Recognise
    read: Read
    title: str
    priority: int


FORMAT_REGISTRY: dict[str, LabelFormat] = {}


def register_format(
    name: str, recognise: Recognise, *, title: str = "", priority: int = 0
) -> Callable[[Read], Read]:
    """Decorates a function `read(tree, files, findings)` that returns a folder's `Labels`.

    Args:
        name: the value of DATASETS.FORMAT and `--format` that chooses it.
        recognise: a quick function of a `Tree` that lists its files of this format. They become `files`.
            If no format recognises anything, `read` is still called, with none, to report damaged files.
        title: what messages call the format; by default its name.
        priority: of the formats that a folder holds, `auto` takes the highest. A tie is an error.
    """

    def register(read: Read) -> Read:
        if name in (*FORMAT_REGISTRY, "auto") or not re.fullmatch(r"[A-Za-z]\w*", name):
            raise ValueError(f"a format needs a name of letters and digits that is not taken, not {name!r}")
        FORMAT_REGISTRY[name] = LabelFormat(recognise, read, title or name, priority)
        return read

    return register
