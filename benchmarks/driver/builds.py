"""Other installations of Coterie: an interpreter that has one, or a git revision to build."""

import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from driver.install import BENCHMARKS, ISOLATED, PEERS, UnavailableError, run
from driver.report import progress


@dataclass(frozen=True)
class Interpreter:
    python: str

    def install(self) -> None:
        run(self.python, "-c", "import coterie")


@dataclass(frozen=True)
class Revision:
    """A release build in an environment of its own, which borrows every other package from ours.

    So both builds run on the same NumPy, torch and Ray.
    """

    commit: str

    @property
    def home(self) -> Path:
        return PEERS / f"coterie-{self.commit[:7]}"

    @property
    def python(self) -> str:
        return str(self.home / "bin" / "python")

    def install(self) -> None:
        stamp = self.home / "built-for"
        if not stamp.exists() or stamp.read_text() != sys.version:
            self._build()
            stamp.write_text(sys.version)
        found = run(self.python, "-c", "import coterie; print(coterie.__file__)").strip()
        if not Path(found).resolve().is_relative_to(self.home.resolve()):
            raise UnavailableError(f"{found} hides the build in {self.home}: check PYTHONPATH")

    def _build(self) -> None:
        if ISOLATED in os.environ:
            raise UnavailableError(f"{self.commit[:7]} could not be built")
        progress(f"building Coterie at {self.commit[:7]}")
        with tempfile.TemporaryDirectory(prefix="compare-") as folder:
            archive, source = Path(folder, "source.tar"), Path(folder, "source")
            run("git", "-C", BENCHMARKS.parent, "archive", "--output", archive, self.commit)
            shutil.unpack_archive(archive, source)
            run(sys.executable, "-m", "venv", "--clear", self.home)
            (packages,) = self.home.glob("lib/python*/site-packages")
            ours = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
            (packages / "borrowed.pth").write_text("\n".join(ours) + "\n")
            run(self.python, "-m", "pip", "install", source)


Build = Interpreter | Revision


def find_build(name: str) -> Build:
    """Take `name` as the path of an interpreter if there is such a file, else as a git revision."""
    if Path(name).is_file():
        # Not resolved: a virtual environment's interpreter is a link to one outside it.
        return Interpreter(os.path.abspath(name))
    verify = ["rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"]
    return Revision(run("git", "-C", BENCHMARKS, *verify).strip())
