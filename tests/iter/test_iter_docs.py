import pathlib
import re
import subprocess
import sys


def test_the_manual_prints_what_it_says():
    text = (pathlib.Path(__file__).parents[2] / "docs/iterators.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == promised
