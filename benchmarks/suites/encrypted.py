"""all_reduce between two hosts on an unshaped link: what encryption costs."""

import contextlib
import statistics
from collections.abc import Sequence

from driver.contenders import CONTENDERS
from driver.install import PEERS, UnavailableError, run
from driver.job import PATIENCE, Job
from driver.network import INTERFACE, Host, launch_across, two_hosts
from driver.report import Result, Verdict, figure, size_label, times
from driver.rounds import Pace, interleave, speedup
from driver.settings import Settings

SIZES = (8, 64 << 10, 16 << 20)
SHARE_OF_BOUND = 0.7
ENCRYPTED, TRUSTED, MPI = "Coterie", "Coterie, network trusted", "Open MPI, plain TCP"


def _cipher_speed() -> float:
    """Bytes in a second, on one core, in records of TLS's size."""
    options = "speed -mr -elapsed -seconds 1 -bytes 16384 -evp aes-128-gcm"
    for line in run("openssl", *options.split()).splitlines():
        if line.startswith("+F:"):
            return float(line.rpartition(":")[2])
    raise UnavailableError("`openssl speed` gave no figure")


def _launch_open_mpi(job: Job, hosts: Sequence[Host]) -> None:
    """The launcher is on the first host, and the second rank moves to the other."""
    programs = PEERS / "openmpi" / "bin"
    options = "--bind-to none --mca pml ob1 --mca btl tcp,self -n 2 --mca btl_tcp_if_include"
    move = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] || set -- {" ".join(hosts[1].enter)} "$@"; exec "$@"'
    command = [*hosts[0].enter, f"{programs}/mpiexec", *options.split(), INTERFACE]
    env = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env |= {"PMIX_MCA_ptl_base_if_include": INTERFACE, "PMIX_MCA_ptl_base_remote_connections": "1"}
    job.launch([*command, "sh", "-c", move, "sh", f"{programs}/python"], env)


def measure(settings: Settings) -> Result:
    settings.need_coterie()
    result = Result("all_reduce of float32 in place between two hosts, unshaped")
    rows = {}
    with two_hosts(None) as hosts, contextlib.ExitStack() as stack:

        def job_of(name: str, contender: str) -> Job:
            library = CONTENDERS[contender].library
            return stack.enter_context(Job(name, 2, "ranks.timer:Timer", library))

        jobs = {name: job_of(name, "coterie") for name in (ENCRYPTED, TRUSTED)}
        for port, (name, job) in enumerate(jobs.items(), 29500):
            launch_across(job, hosts, port, CONTENDERS["coterie"].python, name == TRUSTED)
        if settings.available(["openmpi"], result.notes):
            jobs[MPI] = job_of(MPI, "openmpi")
            _launch_open_mpi(jobs[MPI], hosts)
        for nbytes in sorted(settings.sizes or SIZES):
            for job in jobs.values():
                job.ask("prepare", collective="all_reduce", nbytes=nbytes)
            paces = {name: Pace(job, settings.seconds, PATIENCE) for name, job in jobs.items()}
            rows[nbytes] = interleave(paces, settings.rounds)
    cipher = _cipher_speed()

    result.data = {"seconds": rows, "cipher_bytes_per_second": cipher}
    result.table = [["\N{MICRO SIGN}s per call", *map(size_label, rows)]]
    for name in jobs:
        medians = (statistics.median(row[name]) for row in rows.values())
        result.table.append([name, *(figure(each * 1e6) for each in medians)])
    # Each rank encrypts as many bytes as the array has, and decrypts as many.
    least, most = min(rows), max(rows)
    bounds = [plain + 2 * most / cipher for plain in rows[most][TRUSTED]]
    share = speedup(rows[most][ENCRYPTED], bounds)
    result.notes.append(f"AES-128-GCM runs at {figure(cipher / 1e9)} GB/s on one core.")
    result.verdicts = [
        Verdict(
            f"{SHARE_OF_BOUND:.0%} of what the cipher and TCP together allow",
            f"{share:.0%} at {size_label(most)}",
            "met" if share >= SHARE_OF_BOUND else "missed",
        )
    ]
    if MPI in jobs:
        ratio = speedup(rows[least][ENCRYPTED], rows[least][MPI])
        outcome = "met" if ratio >= 1 else "missed"
        measured = f"{times(ratio)} at {size_label(least)}"
        result.verdicts.append(Verdict("no slower than Open MPI's plain TCP", measured, outcome))
    return result
