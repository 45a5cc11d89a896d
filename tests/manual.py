"""The code in the manual and the examples, and running it as a reader would."""

import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]


def blocks_of(page):
    """The Python blocks of a page, given by its path from the root."""
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def code_of(page):
    return "\n".join(blocks_of(page))


def promised(code):
    """What the comments after its calls of `print` say that they print."""
    lines = re.findall(r"print\(.*\) +# (.*)", code)
    assert lines
    return lines


def output_of(*arguments, timeout=100):
    """What `python *arguments` prints. It must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def output_of_job(ranks, *arguments, timeout=100):
    return output_of("-m", "coterie", "run", "-n", ranks, *arguments, timeout=timeout)
