"""Which sockets a process has, as the kernel tells it."""

import contextlib
import ipaddress
import os
import pathlib
import struct

_CONNECTED, _LISTENING = "01", "0A"
_ACCEPTS_CONNECTIONS = 0x10000
_STREAM = "0001"


def descriptors(pid="self"):
    """What each open descriptor refers to."""
    targets = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return sorted(targets)


def tcp_listeners(pid="self"):
    """The (address, port) of each."""
    return [near for state, near, _ in _tcp(pid) if state == _LISTENING]


def tcp_connections(pid="self"):
    """The near and the far (address, port) of each."""
    return [(near, far) for state, near, far in _tcp(pid) if state == _CONNECTED]


def unix_listeners(pid="self"):
    """Their addresses, for those in the abstract namespace that take streams."""
    rows = _rows(pid, "unix", 6)
    accepting = [
        row[7] for row in rows if int(row[3], 16) & _ACCEPTS_CONNECTIONS and row[4] == _STREAM
    ]
    return ["\0" + name[1:] for name in accepting if name.startswith("@")]


def _tcp(pid):
    rows = _rows(pid, "tcp", 9) + _rows(pid, "tcp6", 9)
    # The table is not a snapshot, and can repeat a row.
    return sorted({(row[3], _endpoint(row[1]), _endpoint(row[2])) for row in rows})


def _rows(pid, table, inode):
    own, path = set(descriptors(pid)), pathlib.Path(f"/proc/{pid}/net/{table}")
    lines = path.read_text(errors="replace").splitlines()[1:] if path.exists() else []
    return [row for row in map(str.split, lines) if f"socket:[{row[inode]}]" in own]


def _endpoint(text):
    digits, port = text.split(":")
    words = [int(digits[i : i + 8], 16) for i in range(0, len(digits), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))), int(port, 16)
