"""Which RDMA port a rank uses, and with whom."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from coterie._native import verbs
from coterie._system import files, settings

DEVICES = Path("/sys/class/infiniband")
NOT_BUILT = (
    "this build of Coterie has no RDMA transport; "
    "install libibverbs' headers (libibverbs-dev or rdma-core-devel), then Coterie again"
)
_LEAST_RING = 32 << 10
_RINGS_IN_ALL = 16 << 20
# A table has hundreds of entries, and those in use lie close together.
_LONGEST_GAP = 8


class UnusableError(Exception):
    """Says why this rank has no RDMA."""


class Gid(NamedTuple):
    """One of a port's addresses."""

    number: int
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    routable: bool
    interface: str


class Port(NamedTuple):
    folder: Path
    link: str
    state: str
    rate: str

    def __str__(self) -> str:
        return f"{self.folder.parents[1].name} port {self.folder.name}"

    def gids(self) -> Iterator[Gid]:
        last = None
        for number in range(256):
            if not (text := _read(self.folder / f"gids/{number}")):
                return
            address = ipaddress.IPv6Address(text)
            if int(address) & (2**64 - 1):
                last = number
                routable = _read(self.folder / f"gid_attrs/types/{number}") == "RoCE v2"
                interface = _read(self.folder / f"gid_attrs/ndevs/{number}")
                yield Gid(number, address.ipv4_mapped or address, routable, interface)
            elif last is not None and number > last + _LONGEST_GAP:
                return

    def serves(self, interface: str) -> bool:
        """Whether that is an interface of the same adapter, as IP over InfiniBand is."""
        return (self.folder.parents[1] / "device" / "net" / interface).exists()


def ports(devices: Path | None = None) -> list[Port]:
    return [
        Port(folder, *(_read(folder / name) for name in ("link_layer", "state", "rate")))
        for folder in sorted((devices or DEVICES).glob("*/ports/*"))
    ]


def choices(found: list[Port], own_address: str, interface: str) -> list[tuple[Port, Gid]]:
    """Each usable port with its best address, the best port first.

    That is the one of `interface`, or else the fastest, or else the one with `own_address`.
    """
    if not found:
        raise UnusableError(f"there is no RDMA device ({DEVICES} lists none)")
    if not (active := [port for port in found if port.state == "ACTIVE"]):
        states = ", ".join(f"{port} is {port.state}" for port in found)
        raise UnusableError(f"no RDMA port is up: {states}")

    def is_own(gid: Gid) -> bool:
        return str(gid.address) == own_address

    def merit_of_gid(gid: Gid) -> tuple[bool, ...]:
        return gid.routable, is_own(gid), not gid.address.is_link_local, gid.address.version == 4

    def merit(choice: tuple[Port, Gid]) -> tuple[bool, float, bool]:
        port, gid = choice
        named = bool(interface) and (gid.interface == interface or port.serves(interface))
        return named, float(port.rate.partition(" ")[0] or 0), is_own(gid)

    best = [(port, max(gids, key=merit_of_gid)) for port in active if (gids := list(port.gids()))]
    if not best:
        raise UnusableError(f"{active[0]} has no address in this network namespace")
    return sorted(best, key=merit, reverse=True)


def open_fabric(peers: int, own_address: str = "") -> tuple[verbs.Fabric, str]:
    """The best port that passes a probe, with buffers for `peers` ranks, and its name."""
    found = ports()
    if found and not verbs.BUILT:
        raise UnusableError(NOT_BUILT)
    failures = []
    for port, gid in choices(found, own_address, settings.get("COTERIE_INTERFACE")):
        device, number = port.folder.parents[1].name, int(port.folder.name)
        try:
            fabric = verbs.open(device, number, gid.number, ring_size(peers))
        except (verbs.Error, OSError) as error:
            failures.append(f"on {port}, {error}")
        else:
            return fabric, f"{port}, GID {gid.number} ({gid.address})"
    raise UnusableError(failures[0])


def ring_size(peers: int) -> int:
    """Each connection pins two rings. A limit is shared out to leave room for several groups."""
    total = int(min(_RINGS_IN_ALL, files.size_limits()["locked memory"] / 16))
    share = min(max(total // max(peers, 1), _LEAST_RING), verbs.LARGEST_RING)
    return 1 << share.bit_length() - 1


def _read(path: Path) -> str:
    try:
        return path.read_text().strip().rpartition(": ")[2]  # A state reads "4: ACTIVE".
    except OSError:
        return ""
