"""Compiles an adapter."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

from coterie._adapters.frameworks import Adapter
from coterie._errors import CoterieError
from coterie._system import processes, settings

SOURCES = Path(__file__).with_name("native")

_FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
_MOST_LINES_SHOWN = 15
_ELSEWHERE = (
    "Or run `coterie build` on a machine that can, with the same home or COTERIE_CACHE_DIR."
)


def sources(adapter: Adapter) -> list[Path]:
    """All of Coterie's that go into it."""
    return sorted([*(SOURCES / adapter.folder).iterdir(), *SOURCES.glob("*/interface.h")])


def find(adapter: Adapter) -> list[str]:
    """The command of a compiler. Raises with what to install, if something is missing."""
    chosen = shlex.split(settings.get("CXX"))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    command = next((each for each in candidates if shutil.which(each[0])), None)
    if command is None:
        lack = f"CXX is {chosen[0]!r}, which was not found" if chosen else "there is none here"
        raise CoterieError(
            f"{adapter.title} is compiled at first use, with a C++ compiler, and {lack}. Install "
            "one: apt install g++, dnf install gcc-c++, or conda install cxx-compiler. "
            + _ELSEWHERE
        )
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        version = sysconfig.get_python_version()
        raise CoterieError(
            f"{adapter.title} is compiled at first use, and Python's headers are missing. Install "
            f"them: apt install python{version}-dev, or dnf install python{version}-devel. "
            + _ELSEWHERE
        )
    return command


def compile_to(adapter: Adapter, library: Path) -> None:
    """All files are compiled as one, since most of the time goes to the framework's headers."""
    whole = library.with_suffix(".cpp")
    files = [each.name for each in sources(adapter) if each.suffix == ".cpp"]
    whole.write_text("".join(f'#include "{adapter.folder}/{name}"\n' for name in files))
    headers = [f"-iquote{SOURCES}", f"-isystem{sysconfig.get_path('include')}"]
    command = [*find(adapter), *_FLAGS, *headers, str(whole), "-o", str(library), *adapter.flags()]
    # Its temporary files then go with the library's folder.
    environment = os.environ | {"TMPDIR": str(library.parent)}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, errors="replace", **streams) as compiler:  # type: ignore[call-overload]
        try:
            output = compiler.communicate()[0]
        except BaseException:
            _kill(compiler.pid)
            raise
    if compiler.returncode:
        lines = output.splitlines()
        shown = [line for line in lines if "error" in line] or lines
        raise CoterieError(
            f"{adapter.title} did not compile against {adapter.package} {adapter.release()}:\n  "
            + "\n  ".join(shown[:_MOST_LINES_SHOWN] or [f"exit status {compiler.returncode}"])
            + f"\nThe compiler was {shlex.join(find(adapter))}. It needs 2 GB of memory and C++20: "
            "install GCC 11, Clang 14 or later (apt install g++), and name it in CXX."
        )


def _kill(pid: int) -> None:
    """A compiler's driver leaves its children running."""
    for each in [pid, *processes.descendants(pid)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)
