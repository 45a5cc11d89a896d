"""The reaper: the parent of a job's processes, which kills them all when the launcher goes.

It runs as `python -I -S reaper_main.py LAUNCHER_PID`, so it has only the standard library.
Its standard input is a socket to the launcher; `reaper.py` is the other end.

A launcher can't clean up after its own SIGKILL, and killing a process group would miss those who
left it. The reaper is a subreaper, so every descendant whose parent dies becomes its child:
it kills children until it has none.
"""

import contextlib
import ctypes
import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LENGTH_BYTES = 8  # Frames are those of coterie._system.wire.
_MAX_FDS = 64
# A terminal sends these to a whole process group; the others mean one process.
_GROUP_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGCONT)

_libc = ctypes.CDLL(None)


def main(launcher: int) -> None:
    link = socket.socket(fileno=0)
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # Batch systems signal every process of a job, and this one must be the last to go.
    # A child inherits the mask, so a signal sent while it starts waits until it is ready.
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A fork of the launcher can hold the socket open, so its death needs a signal of its own.
    # That comes also when only the thread that started us ends, so it is no more than a wake-up.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCHLD)

    running: set[int] = set()
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while os.getppid() == launcher:
                readable = select.select([link.fileno(), wake], [], [])[0]
                if wake in readable:
                    os.read(wake, 4096)
                    _reap(link, running)
                if link.fileno() in readable:
                    _serve(link, running)
    finally:
        for pid in running:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        _kill_descendants()


def _serve(link: socket.socket, running: set[int]) -> None:
    header, fds, _, _ = socket.recv_fds(link, _LENGTH_BYTES, _MAX_FDS)
    header += _read(link, _LENGTH_BYTES - len(header))
    match marshal.loads(_read(link, int.from_bytes(header, "little"))):
        case ("start", argv, env, cpus):
            reaper = os.getpid()
            try:
                pid = os.fork()
            except OSError as error:
                _send(link, "refused", error.errno)
            else:
                if pid == 0:
                    _become(argv, env, cpus, fds, reaper)
                with contextlib.suppress(OSError):  # As shells do: either side may be first.
                    os.setpgid(pid, pid)
                running.add(pid)
                _send(link, "started", pid)
        case ("signal", pids, number):
            # Only we reap these, so their numbers can't have gone to other processes.
            for pid in running.intersection(pids):
                with contextlib.suppress(OSError):
                    (os.killpg if number in _GROUP_SIGNALS else os.kill)(pid, number)
    for fd in fds:
        os.close(fd)


def _become(
    argv: list[bytes], env: dict[bytes, bytes], cpus: list[int], fds: list[int], reaper: int
) -> None:
    """Turn a fresh fork into `argv`, with `fds` as its descriptors 0, 1, 2..."""
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != reaper:
            return
        spares = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(fds)) for fd in fds]
        for fd in fds:
            os.close(fd)
        for target, spare in enumerate(spares):
            os.dup2(spare, target)
        if cpus:
            os.sched_setaffinity(0, cpus)
        # A shell starts background jobs with these ignored, but the launcher passes them on.
        for number in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execve(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, f"coterie: could not start {os.fsdecode(argv[0])!r}: {error}\n".encode())
    finally:
        os._exit(127)


def _reap(link: socket.socket, running: set[int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = reaped
            if pid in running:
                running.remove(pid)
                _send(link, "exited", pid, os.waitstatus_to_exitcode(status), time.monotonic())


def _kill_descendants() -> None:
    while _has_child(os.P_ALL, 0):
        killed = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if _has_child(os.P_PID, pid):
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
                    killed.append(pid)
        if not killed:  # What is left runs as another user.
            return
        for pid in killed:
            os.waitpid(pid, 0)


def _has_child(kind: int, pid: int) -> bool:
    try:
        os.waitid(kind, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _read(link: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (piece := link.recv(count - len(data))):
            raise EOFError
        data += piece
    return data


def _send(link: socket.socket, *message: str | float | None) -> None:
    payload = marshal.dumps(message)
    link.sendall(len(payload).to_bytes(_LENGTH_BYTES, "little") + payload)


if __name__ == "__main__":
    main(int(sys.argv[1]))
