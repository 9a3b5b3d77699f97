"""What is wrong with a folder, gathered so that the user hears all of it at once."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contreg_d2.errors import UserError

_EXAMPLES = 3
_PROBLEMS_A_FILE = 10


class Malformed(Exception):
    """Part of a label file cannot be used. `Findings.reading` adds the file's name."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Findings:
    """Problems stop the work. Notes say what was repaired, left out or looks wrong."""

    def __init__(self) -> None:
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._notes: dict[str, list[str]] = defaultdict(list)

    def problem(self, file: str, cause: str, line: int | None = None) -> None:
        self._problems[file].append(f"{file}:{line}: {cause}" if line else f"{file}: {cause}")

    @contextmanager
    def reading(self, file: str, line: int | None = None, part: str = "") -> Iterator[None]:
        """Record a `Malformed` raised in the block as a problem of `file`, and go on after the block."""
        try:
            yield
        except Malformed as error:
            self.problem(file, f"{part}: {error}" if part else str(error), error.line or line)

    def note(self, kind: str, example: str | None = None) -> None:
        """Count one more case of `kind`. Without an example, `kind` is a remark that stands alone."""
        self._notes[kind].extend([] if example is None else [example])

    def notes(self) -> list[str]:
        lines = []
        for kind, cases in self._notes.items():
            examples = list(dict.fromkeys(cases))
            shown = ", ".join(examples[:_EXAMPLES]) + (", ..." if len(examples) > _EXAMPLES else "")
            lines.append(f"{kind}: {len(cases):,} ({shown})" if cases else kind)
        return lines

    def raise_problems(self, root: Path) -> None:
        if not self._problems:
            return
        count = len(self._problems)
        lines = [f"{count:,} {'file' if count == 1 else 'files'} in {root} cannot be used:"]
        for file, problems in sorted(self._problems.items()):
            lines += problems[:_PROBLEMS_A_FILE]
            if len(problems) > _PROBLEMS_A_FILE:
                lines.append(f"{file}: and {len(problems) - _PROBLEMS_A_FILE:,} more problems")
        raise UserError("\n  ".join(lines))
