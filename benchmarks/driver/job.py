"""A contender's ranks, kept alive and idle between requests."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from driver.install import BENCHMARKS

PATIENCE = 120.0


class JobError(Exception):
    """A rank died or gave a wrong result."""


class TooSlowError(JobError):
    """A request passed its time limit."""


class Job:
    """Ranks that each hold a `worker` (`module:class`, then its arguments) and serve its methods.

    Start the processes with `launch`; the first request waits for all of them to connect.
    """

    def __init__(self, name: str, size: int, *worker: str) -> None:
        self.name, self.size = name, size
        self._folder = tempfile.TemporaryDirectory(prefix="compare-")
        self._log = Path(self._folder.name, "log")
        address = str(Path(self._folder.name, "driver"))
        self.arguments = ["-m", "ranks", address, *worker]
        self._listener = socket.create_server(address, family=socket.AF_UNIX, backlog=size)
        self._listener.settimeout(0.05)
        self._launched: list[subprocess.Popen[bytes]] = []
        self._ranks: list[socket.socket] = []
        self._pidfds: dict[int, int] = {}
        self._older_segments = set(Path("/dev/shm").glob("*"))

    def launch(
        self, python: Sequence[str], env: Mapping[str, str], fds: Sequence[int] = ()
    ) -> None:
        """Start ranks with a command that takes the arguments of `python`."""
        path = [str(BENCHMARKS), env.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                [*python, *self.arguments],
                env={**os.environ, **threads, **env, "PYTHONPATH": ":".join(filter(None, path))},
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=fds,
                start_new_session=True,
            )
        self._launched.append(process)

    def wait(self) -> None:
        """Wait for the end of ranks that were started with `arguments` of their own."""
        try:
            failed = any(process.wait(PATIENCE) for process in self._launched)
        except subprocess.TimeoutExpired:
            raise TooSlowError(f"{self.name} took over {PATIENCE:g} s") from None
        if failed:
            raise JobError(f"{self.name} failed:\n{self._log.read_text(errors='replace')[-4000:]}")

    def ask(self, method: str, limit: float = PATIENCE, **parameters: object) -> list[Any]:
        """Call a method on every rank and return the replies, in no particular order."""
        deadline = time.monotonic() + limit
        try:
            self._accept(deadline)
            for rank in self._ranks:
                rank.sendall(json.dumps([method, parameters]).encode() + b"\n")
            return [_reply(rank, deadline) for rank in self._ranks]
        except TimeoutError:
            self.close(grace=0)
            raise TooSlowError(f"{self.name} took over {limit:g} s") from None
        except ConnectionError:
            self._stop(grace=1)
            output = self._log.read_text(errors="replace")[-4000:]
            raise JobError(f"{self.name} failed in {method}:\n{output}") from None

    def _accept(self, deadline: float) -> None:
        while len(self._ranks) < self.size:
            if any(process.poll() is not None for process in self._launched):
                raise ConnectionError
            if time.monotonic() > deadline:
                raise TimeoutError
            with contextlib.suppress(TimeoutError):
                rank, _ = self._listener.accept()
                self._ranks.append(rank)
                credentials = rank.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid = struct.unpack("3i", credentials)[0]
                with contextlib.suppress(ProcessLookupError):
                    self._pidfds[pid] = os.pidfd_open(pid)

    def _stop(self, grace: float) -> None:
        """Hang up, then kill the ranks, and only then the launcher, which cleans up after them."""
        self._listener.close()
        while self._ranks:
            self._ranks.pop().close()
        self._wait(grace)
        while self._pidfds:
            pid, pidfd = self._pidfds.popitem()
            with contextlib.suppress(ProcessLookupError, FileNotFoundError, PermissionError):
                mapped = Path(f"/proc/{pid}/maps").read_text().split()
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                # MPICH removes its segments only when it ends in good order.
                for segment in set(Path("/dev/shm").glob("*")) - self._older_segments:
                    if str(segment) in mapped:
                        segment.unlink(missing_ok=True)
            os.close(pidfd)
        self._wait(3)
        for process in self._launched:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self._launched:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))

    def close(self, grace: float = 5) -> None:
        self._stop(grace)
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(grace=0 if kind else 5)


def _reply(rank: socket.socket, deadline: float) -> Any:
    line = b""
    while not line.endswith(b"\n"):
        rank.settimeout(max(deadline - time.monotonic(), 1e-3))
        if not (data := rank.recv(1 << 16)):
            raise ConnectionError
        line += data
    return json.loads(line)
