"""Addresses and listening sockets."""

from __future__ import annotations

import errno
import ipaddress
import os
import re
import socket
from collections.abc import Iterator

from coterie._system import network, settings

BACKLOG = 4096
_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_LOOPBACK_NAMES = ("localhost", "localhost.localdomain")


def parse_address(text: object) -> tuple[str, int]:
    """The two halves of "host:port" or "[ipv6]:port"."""
    if not isinstance(text, str):
        raise TypeError(f'address must be a string like "host:port", not {text!r}')
    host, _, port = text.strip().rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    known = is_numeric(host) or _NAME.fullmatch(host)
    if not known or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(
            f'address must be "host:port" or "[ipv6]:port", with a port from 1 to 65535, '
            f"not {text!r}"
        )
    host = _unmapped(host)
    if ":" in host and ipaddress.ip_address(host).is_link_local:
        raise ValueError(f"address is {text!r}, which is link-local; use another of that host's")
    return "localhost" if host.lower().rstrip(".") in _LOOPBACK_NAMES else host, int(port)


def resolve(host: str) -> list[str]:
    """A host's IP addresses. Neither a numeric one nor "localhost" needs a name server."""
    if host == "localhost":
        return ["127.0.0.1"]
    if is_numeric(host):
        return [_unmapped(host)]
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(_unmapped(str(entry[4][0])) for entry in found))


def _unmapped(host: str) -> str:
    """The IPv4 address in one such as "::ffff:10.0.0.1", at which an IPv6 socket can't listen."""
    return str(ipaddress.IPv6Address(host).ipv4_mapped or host) if ":" in host else host


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(_unmapped(address)).is_loopback


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def local_address(sock: socket.socket) -> str:
    """The IP address of this end of a connection. For a Unix socket it is the loopback's."""
    if sock.family == socket.AF_UNIX:
        return "127.0.0.1"
    return _unmapped(sock.getsockname()[0])


def stays_here(sock: socket.socket) -> bool:
    """Whether both ends of a connection are on this machine."""
    if is_loopback(local_address(sock)):
        return True
    try:
        return bool(sock.getsockname()[0] == sock.getpeername()[0])
    except OSError:  # It has been reset, which the next read will report.
        return True


def chosen_address() -> str | None:
    """The address of the interface that COTERIE_INTERFACE names, if it is set."""
    if not (name := settings.get("COTERIE_INTERFACE")):
        return None
    if addresses := network.addresses_of(name):
        return addresses[0]
    usable = ", ".join(network.interfaces())
    raise ValueError(
        f"COTERIE_INTERFACE is {name!r}, but no interface of that name has an address on "
        f"{socket.gethostname()}. Use one of: {usable}"
    )


def listen_tcp(address: str | None, port: int) -> socket.socket:
    """A listener on one address, or with None on all."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    address = address or "0.0.0.0"
    return socket.create_server((address, port), family=family_of(address), backlog=BACKLOG)


def listen_unix(name: str | None = None, *, tag: str = "") -> tuple[socket.socket, str]:
    """A listener on an abstract socket, which leaves no file behind, and its name.

    A name that is made up here starts with the hexadecimal digits of `tag`, and the rest is random.
    """
    name = name or rank_prefix(tag) + os.urandom(16).hex()[len(tag) :]
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=BACKLOG), name


def local_sockets(name: str) -> Iterator[socket.socket]:
    """Those at which the ranks of its host wake a rank, and pass it their segments."""
    for suffix, kind in ("wake", socket.SOCK_DGRAM), ("segments", socket.SOCK_SEQPACKET):
        sock = socket.socket(socket.AF_UNIX, kind)
        try:
            sock.bind(f"\0{name}-{suffix}")
            if kind == socket.SOCK_SEQPACKET:
                sock.listen(BACKLOG)
        except BaseException:
            sock.close()
            raise
        yield sock


def rank_prefix(tag: str = "") -> str:
    return f"coterie-{os.geteuid()}-rank-{tag}"


def is_like_a_ranks(name: str) -> bool:
    """Whether `listen_unix` may have made up this name for this user."""
    return bool(re.fullmatch(f"{rank_prefix()}[0-9a-f]{{32}}", name))


def reaches(name: str) -> bool:
    """Whether an abstract socket is on this host and this user's."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        outcome = probe.connect_ex(f"\0{name}")
        # No one accepts these probes yet, so those of a host's many ranks can fill the queue.
        if outcome == errno.EAGAIN:
            return name.startswith(f"coterie-{os.geteuid()}-")
        return outcome == 0 and network.is_same_user(probe)
