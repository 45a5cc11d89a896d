"""Compiling an adapter at first use. Most tests use a small one of their own."""

import os
import signal
import stat
import textwrap

import pytest
from jobs import COTERIE_RUN, PYTHON
from polling import eventually

from coterie import _adapters
from coterie._system import processes

MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "coterie_toy", "a toy", -1};
PyMODINIT_FUNC PyInit_coterie_toy() { return PyModule_Create(&definition); }
"""
FRAMEWORK = """
import pathlib
from coterie import _adapters

class Toy(_adapters.Adapter):
    package, folder, title, oldest = "toy_framework", "toy", "the toy", (2, 8)

    def flags(self):
        return []

_adapters.compiler.SOURCES = pathlib.Path(__file__).parent
def load():
    return _adapters.load(Toy()).__doc__
"""
LOAD = [PYTHON, "-c", "import toy_framework; assert toy_framework.load() == 'a toy'"]


@pytest.fixture
def jobs(jobs):
    """Its compiler leaves a line for each run, and waits while the file `hold` is there."""
    package = jobs.folder / "toy_framework"
    (package / "toy").mkdir(parents=True)
    (package / "toy/module.cpp").write_text(MODULE)
    (package / "__init__.py").write_text(FRAMEWORK)
    (package / "version.py").write_text("__version__ = '2.13.0'")
    script = """\
        #!/bin/sh
        sh -c 'echo $$ >> runs; while [ -e hold ]; do sleep 0.02; done'
        exec c++ "$@"
    """
    (compiler := jobs.folder / "compiler").write_text(textwrap.dedent(script))
    compiler.chmod(0o755)
    (jobs.folder / "runs").touch()
    jobs.env |= {"CXX": str(compiler), "COTERIE_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    return jobs


def runs(jobs):
    return list(map(int, (jobs.folder / "runs").read_text().split()))


def cache(jobs):
    return jobs.folder / ".cache/coterie"


def failure(jobs, *command, **env):
    process = jobs.start(*command, env=env)
    assert process.wait(60) == 1
    return jobs._logs[process].read_text()


def test_processes_that_start_together_compile_once_and_say_so(jobs):
    (jobs.folder / "hold").touch()
    previous = os.umask(0)
    try:
        started = [jobs.start(*LOAD) for _ in range(4)]
    finally:
        os.umask(previous)

    def said():
        return "".join(log.read_text() for log in jobs._logs.values())

    eventually(lambda: said().count("waiting for another process to compile the toy") == 3, 40)
    (jobs.folder / "hold").unlink()
    jobs.finish(*started)
    jobs.run(*LOAD, env={"CXX": "none-needed-now"})
    assert len(runs(jobs)) == said().count("compiling the toy 2.13.0 into") == 1
    for path in (cache(jobs).parent, cache(jobs), *cache(jobs).iterdir()):
        assert not path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def test_another_release_or_other_sources_are_compiled_anew(jobs):
    jobs.run(*LOAD)
    (jobs.folder / "toy_framework/version.py").write_text("__version__ = '2.14.1+cpu'")
    jobs.run(*LOAD)
    (jobs.folder / "toy_framework/toy/module.cpp").write_text(MODULE + "// changed")
    jobs.run(*LOAD)
    assert len(runs(jobs)) == len(list(cache(jobs).glob("*.so"))) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_is_cut_short_leaves_the_way_clear(jobs, number):
    (jobs.folder / "hold").touch()
    first = jobs.start(*LOAD)
    eventually(lambda: runs(jobs), 40)
    second = jobs.start(*LOAD)
    first.send_signal(number) if number == signal.SIGINT else os.killpg(first.pid, number)
    first.wait(20)
    eventually(lambda: not processes.command_line(runs(jobs)[0]))
    (jobs.folder / "hold").unlink()
    jobs.finish(second)
    assert len(list(cache(jobs).glob("building-*"))) == (number == signal.SIGKILL)


def test_what_is_missing_or_wrong_is_named(jobs):
    assert "'absent', which was not found. Install one: apt" in failure(jobs, *LOAD, CXX="absent")
    assert "there is none here. Install one" in failure(jobs, *LOAD, CXX="", PATH="/nowhere")
    assert "can't be kept in /proc/none" in failure(jobs, *LOAD, COTERIE_CACHE_DIR="/proc/none")
    (jobs.folder / "toy_framework/toy/module.cpp").write_text("#error so it is")
    assert "#error so it is" in failure(jobs, *LOAD)
    assert not list(cache(jobs).glob("*.so"))
    (jobs.folder / "toy_framework/version.py").write_text("__version__ = '2.7.1'")
    assert "needs toy_framework 2.8 or later, and this is 2.7.1" in failure(jobs, *LOAD)


def test_nothing_is_loaded_that_others_can_write(jobs):
    jobs.run(*LOAD)
    (library,) = cache(jobs).glob("*.so")
    for path, mode in ((library, 0o664), (cache(jobs), 0o775), (cache(jobs).parent, 0o777)):
        before = path.stat().st_mode
        path.chmod(mode)
        assert f"other users can write to {path}," in failure(jobs, *LOAD)
        path.chmod(before)
    library.write_bytes(b"damaged")
    assert f"Delete {library} to have it built again" in failure(jobs, *LOAD)
    if os.geteuid() == 0:
        os.chown(library, 12345, -1)
        assert "belongs to another user" in failure(jobs, *LOAD)


@pytest.mark.skipif(not _adapters.TORCH.is_installed(), reason="needs torch")
def test_the_commands_and_a_rank_that_cannot_compile(jobs):
    built = {"COTERIE_CACHE_DIR": os.environ["COTERIE_CACHE_DIR"]}
    library = _adapters.cache.ensure(_adapters.TORCH)
    for command, env in (("build", built), ("doctor", built), ("doctor", {})):
        jobs.run(PYTHON, "-m", "coterie", command, env=env)
    made, found, lacking = (log.read_text() for log in jobs._logs.values())
    assert str(library) in made and str(library) in found and "not yet built for torch" in lacking
    assert "Install one" in failure(jobs, PYTHON, "-m", "coterie", "build", CXX="absent")

    source = """
        if os.environ["RANK"] == "1":
            os.environ.update(CXX="absent", COTERIE_CACHE_DIR="empty")
        import torch.distributed as dist
        try:
            dist.init_process_group("coterie")
        except dist.DistBackendError as error:
            say(os.environ["RANK"], "Install one" in str(error), type(error).__name__)
    """
    program = jobs.program(source)
    jobs.run(*COTERIE_RUN, 2, program.path, env=built)
    assert program.said() == [["0", True, "PeerLostError"], ["1", True, "CoterieError"]]
