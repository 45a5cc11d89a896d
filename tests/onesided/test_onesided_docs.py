import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]


def lines_of(script, ranks):
    command = [sys.executable, "-m", "coterie", "run", "-n", str(ranks), script]
    output = subprocess.check_output(command, text=True, timeout=100)
    return sorted(line.partition("] ")[2] for line in output.splitlines())


@pytest.mark.parametrize(("page", "ranks"), [("fetch", 3), ("windows", 2)])
def test_the_manual_prints_what_it_says(page, ranks, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    (tmp_path / "page.py").write_text(code)
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised
    assert lines_of(tmp_path / "page.py", ranks) == sorted(promised)


def test_the_kv_cache_arrives_whole():
    assert lines_of(ROOT / "examples/kv_cache.py", 2) == [
        "decode matched a single process on 5 of 5 requests",
        "prefill wrote 816 pages",
    ]
