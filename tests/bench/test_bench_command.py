"""`coterie bench` as users run it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from coterie._tools.cli import app

QUICK = ("-e", "32", "--seconds", "0.0001")

ONE_WRONG_VALUE = """
import coterie
from coterie._tools.cli import main

class Faulty:
    def __init__(self, world): self.world = world
    def __getattr__(self, name): return getattr(self.world, name)
    def __enter__(self): return self
    def __exit__(self, *_): self.world.close()
    def all_gather(self, x, out):
        self.world.all_gather(x, out=out)
        out[-1] += self.rank

world = Faulty(coterie.init())
coterie.init = lambda transport: world
main()
"""


@pytest.fixture
def coterie(tmp_path):
    def run(*args):
        command = [sys.executable, "-m", "coterie", *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    return run


def refusal(*args):
    """Return the usage error, without the frame and line breaks that Typer puts around it."""
    result = CliRunner().invoke(app, ["bench", *args])
    assert result.exit_code == 2, result.output
    assert "all_reduce 8 B" not in result.output
    return " ".join(result.output.replace("\N{BOX DRAWINGS LIGHT VERTICAL}", " ").split())


def test_the_table_goes_to_stdout_and_progress_to_stderr(coterie):
    done = coterie("bench", *QUICK, "-d", "int16", "-o", "max")
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ["#", "size", "count", "type", "op", "time", "algbw", "busbw", "#wrong"] in lines
    rows = [[*line[:4], line[-1]] for line in lines if line[0] != "#"]
    assert rows == [[str(size), str(size // 2), "int16", "max", "0"] for size in (8, 16, 32)]
    assert "all_reduce on 2 ranks" in done.stdout
    assert "3/3 all_reduce 32 B" in done.stderr


def test_json_and_plot(coterie, tmp_path):
    pytest.importorskip("matplotlib")
    options = ("-n", "3", "--shared", "--transport", "tcp", "--json", "--plot", "out.png")
    done = coterie("bench", "all_gather", *QUICK, *options)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [(row["size"], row["count"]) for row in report.pop("rows")] == [(12, 1), (24, 2)]
    assert report == {
        "collective": "all_gather",
        "ranks": 3,
        "transport": "tcp",
        "shared": True,
        "dtype": "float32",
        "op": None,
        "wrong": 0,
    }
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_launchers_world_is_used_and_reported_once(coterie):
    done = coterie("run", "-n", "3", "-m", "coterie", "bench", "barrier", *QUICK)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("barrier on") == done.stdout.count("barrier on 3 ranks") == 1


def test_ranks_that_contradict_the_launcher_are_refused(coterie):
    done = coterie("run", "-n", "2", "-m", "coterie", "bench", "-n", "3", *QUICK)
    assert done.returncode != 0
    assert "-n is 3" in done.stderr


def test_one_wrong_value_on_one_rank_is_counted_and_fails_the_command(coterie, tmp_path):
    (tmp_path / "faulty.py").write_text(ONE_WRONG_VALUE)
    options = (*QUICK, "--json", "--output", "report.json")
    done = coterie("run", "-n", "2", "faulty.py", "bench", "all_gather", *options)
    assert done.returncode == 1, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["wrong"] for row in report["rows"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-b", "lots"], "'lots' is not a size"),
        (["-b", "2K", "-e", "1K"], "2 KiB is above the largest size, 1 KiB"),
        (["-d", "float7"], "'float7' is not one of"),
        (["-d", "int32", "-o", "avg"], "avg"),
        (["--seconds", "nan"], "must be above 0"),
        (["--plot", "out.txt"], "must end in"),
        (["--plot", "missing/out.png"], "can't write missing/out.png"),
    ],
)
def test_bad_options_are_refused_before_measuring(monkeypatch, tmp_path, args, message):
    if "missing/out.png" in args:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*args)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_matplotlib_is_reported_before_measuring(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("--plot", str(tmp_path / "out.png"))
