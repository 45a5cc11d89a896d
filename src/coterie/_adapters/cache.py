"""Where compiled adapters are kept, and how one process comes to build each."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import platform
import shutil
import stat
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from coterie._adapters import compiler
from coterie._adapters.frameworks import Adapter
from coterie._errors import CoterieError
from coterie._system import settings
from coterie._system.waiting import wait_until

LONGEST_BUILD = 300.0
"""After this many seconds, the process that holds the lock is taken to be frozen."""

_ABANDONED_AFTER = 24 * 3600
_CHOOSE = "Set COTERIE_CACHE_DIR to a folder of your own."


def folder() -> Path:
    usual = Path(settings.get("XDG_CACHE_HOME", "~/.cache"), "coterie")
    return Path(os.path.expanduser(settings.get("COTERIE_CACHE_DIR") or usual)).absolute()


def place(adapter: Adapter) -> Path:
    """Hosts that share a home may differ in any of these, and Coterie's part is its sources."""
    digest = hashlib.sha256(adapter.identity() + repr(platform.libc_ver()).encode())
    for source in compiler.sources(adapter):
        digest.update(source.read_bytes())
    name = f"{adapter.package}-{adapter.release()}-{digest.hexdigest()[:16]}"
    return folder() / f"{name}{sysconfig.get_config_var('EXT_SUFFIX')}"


def ensure(adapter: Adapter) -> Path:
    """The library. It is there whole or not at all, so it can be read without the lock."""
    library = place(adapter)
    try:
        if not library.exists():
            compiler.find(adapter)
            _make_folder(library.parent)
            _check_private(library.parent)
            with _lock(adapter, library):
                if not library.exists():
                    _build(adapter, library)
        _check_private(library.parent)
        _check_private(library)
    except OSError as error:
        raise CoterieError(
            f"{adapter.title} can't be kept in {library.parent}: {error}. {_CHOOSE}"
        ) from None
    return library


def describe(adapter: Adapter) -> str:
    """For `coterie doctor`."""
    if not adapter.is_installed():
        return f"{adapter.package} is not installed"
    try:
        library = place(adapter)
        release = f"{adapter.package} {adapter.release()}"
        if os.path.exists(library):
            return f"built for {release}: {ensure(adapter)}"
        command = compiler.find(adapter)[0]
    except CoterieError as error:
        return str(error)
    return (
        f"not yet built for {release}. {command} will do that at first use, or `coterie build` now"
    )


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(0o755, exist_ok=True)


def _check_private(path: Path) -> None:
    """Whoever can write to it can run code in this process. Root can anyway."""
    real = path.resolve()
    status = real.stat()
    if status.st_uid not in (0, os.geteuid()):
        raise CoterieError(
            f"{real} belongs to another user, so no code is loaded from it. {_CHOOSE}"
        )
    exposed = [real] if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) else []
    exposed += [
        each
        for each in real.parents
        if each.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH
    ]
    if exposed:
        raise CoterieError(
            f"other users can write to {exposed[0]}, so no code is loaded from there. "
            f"Run chmod go-w on it, or set COTERIE_CACHE_DIR to a folder of your own."
        )


@contextlib.contextmanager
def _lock(adapter: Adapter, library: Path) -> Iterator[None]:
    """It only saves work, and ends with its process. Without it, each would build its own."""
    descriptor = os.open(library.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)

    def may_go_on() -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return library.exists()
        except OSError:  # Some network file systems have no locks.
            pass
        return True

    try:
        if not may_go_on():
            _say(f"waiting for another process to compile {adapter.title}")
            wait_until(may_go_on, time.sleep, time.monotonic() + LONGEST_BUILD)
        yield
    finally:
        os.close(descriptor)


def _build(adapter: Adapter, library: Path) -> None:
    for leftover in library.parent.glob("building-*"):  # Of a process that was killed.
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(leftover)
    _say(
        f"compiling {adapter.title} {adapter.release()} into {library.parent}. "
        "That is done once, and takes under a minute."
    )
    with tempfile.TemporaryDirectory("", "building-", library.parent, True) as scratch:
        built = Path(scratch, library.name)
        compiler.compile_to(adapter, built)
        built.chmod(0o644)
        with built.open("rb") as file:
            os.fsync(file)
        built.replace(library)


def _say(words: str) -> None:
    print(f"coterie: {words}", file=sys.stderr, flush=True)
