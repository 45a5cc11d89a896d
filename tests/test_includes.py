"""tools/check-includes, which `make lint` runs on the core."""

import subprocess
import sys

from manual import ROOT


def test_each_kind_of_fault_is_named(tmp_path):
    files = {
        "os/up.hpp": '#include "engine/a.hpp"',
        "engine/a.hpp": '#include "engine/b.hpp"\n#include <Python.h>',
        "engine/b.hpp": '#include "engine/a.hpp"\n#include <vector>',
        "python/fine.cpp": '#include <Python.h>\n#include "os/up.hpp"',
        "misc/stray.cpp": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    command = [sys.executable, ROOT / "tools/check-includes", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    python, stray, upward, circle = done.stderr.splitlines()
    assert done.returncode == 1
    assert python.startswith("engine/a.hpp includes Python.h")
    assert stray == "misc/stray.cpp is in no layer"
    assert upward.startswith("os/up.hpp includes engine/a.hpp")
    assert "engine/a.hpp" in circle and "engine/b.hpp" in circle
