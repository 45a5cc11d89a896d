"""What the kernel knows of interfaces and sockets."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR
_LISTENS = 0x10000


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that has any."""
    return {name: found for _, name in socket.if_nameindex() if (found := addresses_of(name))}


def addresses_of(name: str) -> list[str]:
    """An interface's main IPv4 address, then its IPv6 ones that are not link-local."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        request = struct.pack("40s", os.fsencode(name))
        found.append(socket.inet_ntoa(fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, request)[20:24]))
    if os.path.exists("/proc/net/if_inet6"):
        with open("/proc/net/if_inet6") as table:
            for digits, *_, interface in map(str.split, table):
                address = ipaddress.IPv6Address(int(digits, 16))
                if interface == name and not address.is_link_local:
                    found.append(str(address))
    return found


def abstract_listeners() -> dict[str, str]:
    """The name of each abstract Unix socket that listens, by what its descriptors link to."""
    with open("/proc/net/unix", errors="replace") as table:
        rows = [row for row in map(str.split, table) if len(row) == 8]
    return {
        f"socket:[{inode}]": name[1:]
        for _, _, _, flags, _, _, inode, name in rows
        if name.startswith("@") and flags == f"{_LISTENS:08X}"
    }


def is_same_user(sock: socket.socket) -> bool:
    """False for a Unix socket whose other end belongs to another user."""
    if sock.family != socket.AF_UNIX:
        return True
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def keep_watch(sock: socket.socket) -> None:
    """Make a TCP connection fail after 10 s without a sign of the other host's kernel."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 10_000)
