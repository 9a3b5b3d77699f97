"""What is wrong with a folder, gathered so that the user hears all of it at once."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contreg_d2.errors import UserError

_EXAMPLES = 3
_PROBLEMS_A_FILE = 10
_LINES_A_CAUSE = 10  # past this, a cause is given once, followed by its files


class Malformed(Exception):
    """Part of a label file cannot be used. `Findings.reading` adds the file's name."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Findings:
    """What reading a folder turned up: problems, which stop the work, and notes, which do not."""

    def __init__(self) -> None:
        self._problems: dict[str, list[tuple[int, str]]] = defaultdict(list)  # file -> line or 0, cause
        self._notes: dict[str, list[str]] = defaultdict(list)

    def problem(self, file: str, cause: str, line: int | None = None) -> None:
        """Record why `file` cannot be used. `raise_problems` reports it."""
        self._problems[file].append((line or 0, cause))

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
        """A line for each kind of note, with its count and a few examples."""
        lines = []
        for kind, cases in self._notes.items():
            examples = list(dict.fromkeys(cases))
            shown = ", ".join(examples[:_EXAMPLES]) + (", ..." if len(examples) > _EXAMPLES else "")
            lines.append(f"{kind}: {len(cases):,} ({shown})" if cases else kind)
        return lines

    def raise_problems(self, root: Path) -> None:
        """Raise one `UserError` with all problems in the folder `root`, if there are any."""
        if not self._problems:
            return
        count = len(self._problems)
        lines = [f"{count:,} {'file' if count == 1 else 'files'} in {root} cannot be used:"]
        shown = [
            (f"{file}:{line}" if line else file, cause)
            for file, problems in sorted(self._problems.items())
            for line, cause in sorted(problems, key=lambda problem: problem[0])[:_PROBLEMS_A_FILE]
        ]
        places = defaultdict(list)
        for place, cause in shown:
            places[cause].append(place)
        common = {cause: where for cause, where in places.items() if len(where) > _LINES_A_CAUSE}
        lines += [f"{cause}, {len(where):,} times: {', '.join(where)}" for cause, where in common.items()]
        lines += [f"{place}: {cause}" for place, cause in shown if cause not in common]
        for file, problems in sorted(self._problems.items()):
            if len(problems) > _PROBLEMS_A_FILE:
                lines.append(f"{file}: and {len(problems) - _PROBLEMS_A_FILE:,} more problems")
        raise UserError("\n  ".join(lines))
