"""Keeps the processes that a rank starts from joining the job as that rank.

They inherit its launcher's variables. Left alone, the data loaders of all ranks would form a second
world, or those of some ranks would wait for the rest until their timeout.
"""

from __future__ import annotations

import contextlib
import hashlib
import sys

from coterie._bootstrap import launcher_socket, sockets
from coterie._bootstrap.rank_info import RankInfo
from coterie._errors import CoterieError
from coterie._system import network, processes

tag = ""
"""A hash of this process's rank info. The names of its Unix sockets start with it."""


def refuse_if_importing() -> None:
    """Raise in a child of multiprocessing, while it repeats its parent's imports."""
    process = sys.modules.get("multiprocessing.process")
    # multiprocessing's own check for a missing main guard reads this too.
    if process is not None and getattr(process.current_process(), "_inheriting", False):
        raise CoterieError(
            "this process is a child of multiprocessing, such as a data loader's worker, and came "
            "to Coterie's start-up while it imported its parent's script again. It is not a rank. "
            'Move the call of init under `if __name__ == "__main__":`.'
        )


def claim(info: RankInfo) -> None:
    """Claim the launcher's rank for this process. Raises if an ancestor's open world has it."""
    global tag
    place = f"{info.rank} {info.size} {info.job} {info.address}"
    wanted = hashlib.blake2b(place.encode(errors="replace"), digest_size=5).hexdigest()
    # A launcher's own child needn't read the table of sockets, which grows with the host's ranks.
    if launcher_socket.current() is None and (holder := _ancestor_with(wanted)) is not None:
        raise CoterieError(
            f"this process was started by rank {info.rank} (pid {holder}) and has inherited its "
            "launcher's variables, but is not a rank. Pass it what it needs as arguments, or call "
            "init(rank=0, size=1) for a group of its own."
        )
    tag = wanted


def _ancestor_with(wanted: str) -> int | None:
    prefix = sockets.rank_prefix(wanted)
    with contextlib.suppress(OSError):  # A sandbox may hide /proc/net.
        listeners = network.abstract_listeners()
        if tagged := {link for link, name in listeners.items() if name.startswith(prefix)}:
            for process in processes.ancestors():
                if not tagged.isdisjoint(processes.open_files(process.pid)):
                    return process.pid
    return None
