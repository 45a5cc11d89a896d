"""Network namespaces: one that keeps the whole run on loopback, and a pair joined by a link.

None has a name. Each lasts as long as a process in it, so nothing is left behind.
"""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from driver.install import ISOLATED, UnavailableError, run
from driver.job import Job

INTERFACE = "wire"


def isolate() -> None:
    """Start this program again where only loopback exists: mpiexec listens on every interface."""
    command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    run(*command, "true")
    os.execvpe("unshare", [*command, sys.executable, *sys.argv], {**os.environ, ISOLATED: "1"})


@dataclass(frozen=True)
class Host:
    pid: int
    address: str

    @property
    def enter(self) -> list[str]:
        """A prefix that runs a command on this host."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def bytes_sent(self) -> int:
        """Return the bytes that have left through the link, headers included."""
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == INTERFACE:
                return int(counters.split()[8])
        raise LookupError(f"{self.address} has no interface {INTERFACE}")


@contextlib.contextmanager
def _host(address: str) -> Iterator[Host]:
    run("unshare", "--net", "true")
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        # Until it prints, the process may still be in our namespace.
        if not holder.stdout.readline():
            raise UnavailableError("can't make a network namespace")
        yield Host(holder.pid, address)


@contextlib.contextmanager
def two_hosts(rate: str | None) -> Iterator[tuple[Host, Host]]:
    """Join two new namespaces by a veth pair that tbf limits to `rate` each way, if given."""
    with _host("10.0.0.1") as near, _host("10.0.0.2") as far:
        veth = f"ip link add name {INTERFACE} type veth peer name {INTERFACE} netns {far.pid}"
        run(*near.enter, *veth.split())
        for host in (near, far):
            limit = f"tc qdisc add dev {INTERFACE} root tbf rate {rate} burst 256kb latency 50ms"
            for command in (
                "ip link set dev lo up",
                f"ip address add {host.address}/24 dev {INTERFACE}",
                f"ip link set dev {INTERFACE} up",
                *([limit] if rate else []),
            ):
                run(*host.enter, *command.split())
        yield near, far


def launch_across(job: Job, hosts: Sequence[Host], port: int, python: str, trusted: bool) -> None:
    """Start a job's ranks, in equal blocks on each host."""
    env = {
        "WORLD_SIZE": str(job.size),
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": str(port),
        "COTERIE_TOKEN": secrets.token_hex(16),
        "COTERIE_TRANSPORT": "auto",
        "COTERIE_TRUST_NETWORK": f"{trusted:d}",
    }
    for rank in range(job.size):
        host = hosts[rank * len(hosts) // job.size]
        job.launch([*host.enter, python], {"RANK": str(rank), **env})
