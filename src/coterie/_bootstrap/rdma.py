"""Which RDMA port a rank uses, and with whom."""

from __future__ import annotations

import ipaddress
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from coterie._native import verbs
from coterie._system import files, settings

DEVICES = Path("/sys/class/infiniband")
NUMA_NODES = Path("/sys/devices/system/node")
NOT_BUILT = (
    "this build of Coterie has no RDMA transport; "
    "install libibverbs' headers (libibverbs-dev or rdma-core-devel), then Coterie again"
)
_LEAST_RING = 32 << 10
_RINGS_IN_ALL = 16 << 20
# A table has hundreds of entries, and those in use lie close together.
_LONGEST_GAP = 8

# The CPUs that each rank of a host may run on, in the order of the ranks and up to this one.
Affinities = Sequence[Sequence[int]]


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

    def distances(self) -> dict[int, int]:
        """The NUMA distance from the adapter to each CPU, or none if its node is unknown."""
        own = _read(self.folder.parents[1] / "device" / "numa_node")
        row = _read(NUMA_NODES / f"node{own}" / "distance").split()
        nodes = sorted(NUMA_NODES.glob("node[0-9]*"), key=lambda node: int(node.name[4:]))
        return {
            int(cpu.name[3:]): int(distance)
            for node, distance in zip(nodes, row, strict=False)
            for cpu in node.glob("cpu[0-9]*")
        }


def ports(devices: Path | None = None) -> list[Port]:
    return [
        Port(folder, *(_read(folder / name) for name in ("link_layer", "state", "rate")))
        for folder in sorted((devices or DEVICES).glob("*/ports/*"))
    ]


def choices(
    found: list[Port], own_address: str, interface: str, affinities: Affinities
) -> list[tuple[Port, Gid]]:
    """Each usable port with its best address, in the order in which this rank tries them.

    The best are those of `interface`, or else the fastest. A host's ranks spread over them,
    starting at the one with `own_address`.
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

    def merit(port: Port, gid: Gid) -> tuple[bool, float, bool]:
        named = bool(interface) and (gid.interface == interface or port.serves(interface))
        configured = port.link == "InfiniBand" or not gid.address.is_link_local
        return named, float(port.rate.partition(" ")[0] or 0), configured

    def kind(port: Port, gid: Gid) -> tuple[object, ...]:
        """Ports that differ in any of the last three can't talk to each other."""
        return merit(port, gid), port.link, gid.routable, gid.address.version

    best = [(port, max(gids, key=merit_of_gid)) for port in active if (gids := list(port.gids()))]
    if not best:
        raise UnusableError(f"{active[0]} has no address in this network namespace")
    best.sort(key=lambda each: (merit(*each), is_own(each[1])), reverse=True)
    taken = _spread([each[0] for each in best if kind(*each) == kind(*best[0])], affinities)
    return sorted(best, key=lambda each: each[0] != taken)


def _spread(equals: list[Port], affinities: Affinities) -> Port:
    """Each rank in turn takes the least used of the ports nearest to it. Gives the last rank's."""
    distances = {port: port.distances() for port in equals}
    users, taken = dict.fromkeys(equals, 0), equals[0]
    for cpus in affinities:
        costs = {
            port: (min(distances[port].get(cpu, math.inf) for cpu in cpus), users[port])
            for port in equals
        }
        taken = min(costs, key=costs.__getitem__)
        users[taken] += 1
    return taken


def open_fabric(
    peers: int, own_address: str = "", affinities: Affinities = (), timeout: float = 0
) -> tuple[verbs.Fabric, str]:
    """The best port that passes a probe, with buffers for `peers` ranks, and its name."""
    found = ports()
    if found and not verbs.BUILT:
        raise UnusableError(NOT_BUILT)
    failures = []
    for port, gid in choices(found, own_address, settings.get("COTERIE_INTERFACE"), affinities):
        device, number = port.folder.parents[1].name, int(port.folder.name)
        try:
            fabric = verbs.open(device, number, gid.number, ring_size(peers), timeout)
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
