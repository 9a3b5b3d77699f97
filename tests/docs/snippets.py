"""Runs a page's ```sh and ```python blocks in order, in the working folder: `python snippets.py PAGE`.

Blocks that need a cluster, a download or the reader's own data are fenced as ```bash or ```py instead.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from contreg_d2.commands import main


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


def run_page(page):
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["contreg"]:  # in this process, which spares importing PyTorch each time
                assert main(words[1:]) == 0, line
            elif words:
                path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
                subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": path})


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
