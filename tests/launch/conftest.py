import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Starts `python *args` with `source` as main.py in its directory, and kills it afterwards."""
    started = []

    def start(source, *args, **options):
        (tmp_path / "main.py").write_text(
            "import os, signal, sys, time\n" + textwrap.dedent(source)
        )
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": tmp_path, "text": True} | pipes | options
        started.append(subprocess.Popen([sys.executable, *args], **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def launch(python):
    """Starts `coterie run` on `source`."""

    def start(source, n=2, flags=(), args=("main.py",), **options):
        return python(source, "-m", "coterie", "run", "-n", str(n), *flags, *args, **options)

    return start


@pytest.fixture
def run(launch):
    """The same, to the end."""

    def finish(*args, input=None, **options):
        process = launch(*args, **options)
        out, err = process.communicate(input, timeout=60)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    return finish
