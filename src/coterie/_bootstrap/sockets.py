"""Addresses and listening sockets."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import os
import re
import secrets
import socket
import struct

BACKLOG = 4096
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR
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
    if ":" in host and ipaddress.ip_address(host).is_link_local:
        raise ValueError(f"address is {text!r}, which is link-local; use another of that host's")
    return "localhost" if host.lower().rstrip(".") in _LOOPBACK_NAMES else host, int(port)


def resolve(host: str) -> list[str]:
    """A host's IP addresses. Neither a numeric one nor "localhost" needs a name server."""
    if host == "localhost":
        return ["127.0.0.1"]
    if is_numeric(host):
        return [host]
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def local_address(sock: socket.socket) -> str:
    """The IP address of this end of a connection. For a Unix socket it is the loopback's."""
    if sock.family == socket.AF_UNIX:
        return "127.0.0.1"
    address: str = sock.getsockname()[0]
    return address.removeprefix("::ffff:") if "." in address else address


def stays_here(sock: socket.socket) -> bool:
    """Whether both ends of a connection are on this machine."""
    if is_loopback(local_address(sock)):
        return True
    try:
        return bool(sock.getsockname()[0] == sock.getpeername()[0])
    except OSError:  # It has been reset, which the next read will report.
        return True


def interface_addresses(name: str) -> list[str]:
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


def chosen_address() -> str | None:
    """The address of the interface that COTERIE_INTERFACE names, if it is set."""
    if not (name := os.environ.get("COTERIE_INTERFACE", "").strip()):
        return None
    if addresses := interface_addresses(name):
        return addresses[0]
    usable = ", ".join(each for _, each in socket.if_nameindex() if interface_addresses(each))
    raise ValueError(
        f"COTERIE_INTERFACE is {name!r}, but no interface of that name has an address on "
        f"{socket.gethostname()}. Use one of: {usable}"
    )


def keep_watch(sock: socket.socket) -> None:
    """Make a TCP connection fail after 10 s without a sign of the other host's kernel."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 10_000)


def listen_tcp(address: str | None, port: int) -> socket.socket:
    """A listener on one address, or with None on all."""
    if address is None and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    address = address or "0.0.0.0"
    return socket.create_server((address, port), family=family_of(address), backlog=BACKLOG)


def listen_unix(name: str | None = None) -> tuple[socket.socket, str]:
    """A listener on an abstract socket, which leaves no file behind, and its name."""
    name = name or f"coterie-{os.geteuid()}-rank-{secrets.token_hex(16)}"
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=BACKLOG), name


def is_same_user(sock: socket.socket) -> bool:
    """False for a Unix socket whose other end belongs to another user."""
    if sock.family != socket.AF_UNIX:
        return True
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def reaches(name: str) -> bool:
    """Whether an abstract socket is on this host and this user's."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        outcome = probe.connect_ex(f"\0{name}")
        # No one accepts these probes yet, so those of a host's many ranks can fill the queue.
        if outcome == errno.EAGAIN:
            return name.startswith(f"coterie-{os.geteuid()}-")
        return outcome == 0 and is_same_user(probe)
