"""What each adapter is compiled against. None of this imports a framework but to compile."""

from __future__ import annotations

import importlib.util
import re
import runpy
import sys
from pathlib import Path

from coterie._errors import CoterieError


class Adapter:
    package: str
    folder: str  # Of its sources, in native/.
    title: str
    oldest: tuple[int, ...]

    @property
    def module(self) -> str:
        return f"coterie_{self.folder}"

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def root(self) -> Path:
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:
            raise CoterieError(f"{self.title} needs {self.package}: pip install {self.package}")
        return Path(spec.origin).parent

    def release(self) -> str:
        """The framework's version. One that is too old raises."""
        version = str(runpy.run_path(str(self.root() / "version.py"))["__version__"])
        if tuple(map(int, re.findall(r"\d+", version)[: len(self.oldest)])) < self.oldest:
            least = ".".join(map(str, self.oldest))
            raise CoterieError(
                f"{self.title} needs {self.package} {least} or later, and this is {version}: "
                f"pip install '{self.package}>={least}'"
            )
        return version

    def identity(self) -> bytes:
        """What tells builds of one release apart."""
        return (self.root() / "version.py").read_bytes()

    def flags(self) -> list[str]:
        raise NotImplementedError


class _Torch(Adapter):
    package = folder = "torch"
    title = "Coterie's backend for torch"
    oldest = (2, 8)

    def identity(self) -> bytes:
        return super().identity() + b"%d" % (self.root() / "lib/libtorch_cpu.so").stat().st_size

    def flags(self) -> list[str]:
        import torch

        headers = self.root() / "include"
        return [
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            "-DUSE_DISTRIBUTED",
            f"-isystem{headers}",
            f"-isystem{headers / 'torch/csrc/api/include'}",
            f"-idirafter{sys.prefix}/include",  # conda's torch has pybind11 and fmt there.
            f"-L{self.root() / 'lib'}",
            *(f"-l{name}" for name in ("c10", "shm", "torch_cpu", "torch_python")),
        ]


class _Xla(Adapter):
    package, folder = "jaxlib", "xla"
    title = "Coterie's handler for jaxlib"
    oldest = (0, 10)

    def flags(self) -> list[str]:
        return ["-O2", f"-isystem{self.root() / 'include'}"]


TORCH, XLA = _Torch(), _Xla()
ADAPTERS: list[Adapter] = [TORCH, XLA]
