"""`python -m coterie.mpi ARGUMENTS` is `python ARGUMENTS`, in which `mpi4py` is coterie.mpi."""

import os
import subprocess
import sys


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python -m coterie.mpi (script.py | -m module | -c code) [argument ...]")
    if sys.flags.ignore_environment:
        sys.exit("coterie.mpi stands in for mpi4py through PYTHONPATH, which -E and -I ignore")
    shim = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_shim")
    path = os.pathsep.join(filter(None, [shim, os.environ.get("PYTHONPATH")]))
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if "-u" in sys.orig_argv[: -len(sys.argv)]:
        options.append("-u")
    # A new interpreter in the same process: the launcher knows it, and the script is its true main.
    command = [sys.executable, *options, *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    main()
