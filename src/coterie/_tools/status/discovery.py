"""Finds this user's ranks on this host. They register nowhere, so nothing is left when they die."""

from __future__ import annotations

from coterie._bootstrap import sockets
from coterie._system import network, processes


def local_ranks() -> dict[str, int]:
    """The name of each one's socket, and its pid.

    Anyone can take a name, so one counts only if a process of this user holds the socket.
    """
    listeners = network.abstract_listeners()
    names = {link: name for link, name in listeners.items() if sockets.is_like_a_ranks(name)}
    return {
        names[link]: pid
        for pid in (processes.of_this_user() if names else [])
        for link in processes.open_files(pid)
        if link in names
    }
