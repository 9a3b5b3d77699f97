"""Runs a page's ```sh and ```python blocks in order, in the working folder: `python snippets.py PAGE`.

Blocks that need a cluster, a download or the reader's own data are fenced as ```bash instead.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from contreg_d2.commands import main

END_OF_BLOCK = "\f"


def blocks(page, languages="sh|python"):
    return re.findall(rf"^```({languages})\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(code):
    return [words for line in code.replace("\\\n", " ").splitlines() if (words := shlex.split(line, True))]


def run_page(page):
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            for program, *arguments in commands(code):
                if program == "contreg":  # in this process, which spares importing PyTorch each time
                    assert main(arguments) == 0, arguments
                else:
                    assert program == "python"
                    subprocess.run([sys.executable, *arguments], check=True)
        print(end=END_OF_BLOCK, flush=True)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
