"""A job on many real hosts, each a network namespace, and what its ranks can count there.

with many_hosts.job(fn, hosts=64) as (network, ranks):
    results = values(ranks)
"""

import contextlib
import pathlib

import netns
import pytest
from meetings import Meeting
from sockets_of import tcp_connections

PATIENCE = 240
_NEIGHBOURS = pathlib.Path("/proc/sys/net/ipv4/neigh/default/gc_thresh3")


@contextlib.contextmanager
def job(fn, hosts, ranks_per_host=1, **options):
    """Starts `fn(world)`, which may be a generator as for `Processes`. `options` go to `init`.

    Adjacent ranks share a host.
    """
    if _NEIGHBOURS.exists() and int(_NEIGHBOURS.read_text()) < hosts**2:
        pytest.skip(f"all namespaces share one ARP table: raise {_NEIGHBOURS} to {hosts**2}")
    with netns.Network(hosts) as network, Meeting("node0", 29500) as meeting:
        places = [host for host in network.hosts for _ in range(ranks_per_host)]
        options = {"timeout": PATIENCE} | options
        yield network, meeting.ranks(len(places), fn, hosts=places, **options)


def step(ranks):
    """Lets ranks that stand at a `yield` go on, and returns what each gives next."""
    for rank in ranks:
        rank.resume()
    return values(ranks)


def values(ranks):
    return [rank.value(PATIENCE) for rank in ranks]


def linked_hosts(pid="self"):
    """The numbers of the hosts to which a process has a TCP connection, for data or control."""
    return {int(far[0].rpartition(".")[2]) - 1 for _, far in tcp_connections(pid)}
