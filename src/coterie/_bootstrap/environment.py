"""Reads this process's rank, size and rendezvous address from its launcher's environment.

Variables are inherited, so when launchers nest, all of them show. The innermost is the one whose
variables appear last on the way down the process tree.
"""

from __future__ import annotations

from collections.abc import Sequence

from coterie._bootstrap import launcher_socket
from coterie._bootstrap.launchers import Launcher, own
from coterie._bootstrap.rank_info import RankInfo
from coterie._errors import CoterieError
from coterie._system import processes, settings

# What launchers that Coterie can't use, or a part of one that it can, say about a job's tasks.
_SIZES = (
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_SIZE",
    "FLUX_JOB_SIZE",
    "PALS_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
)
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK")


def find_rank_info() -> RankInfo | None:
    """None if no launcher started this process. It only reads: nothing is opened or waited for."""
    if launcher_socket.current() is not None:
        return own.LAUNCHER.rank_info()
    from coterie._bootstrap.launchers import mpich, openmpi, plain, slurm, torchrun

    # In the order that decides where the process tree can't, as in a container.
    modules = own, torchrun, openmpi, mpich, slurm
    found = [module.LAUNCHER for module in modules if module.LAUNCHER.shows()]
    if plain.LAUNCHER.shows():
        if found == [slurm.LAUNCHER] and slurm.is_one_task():
            found = []  # srun only placed this process; the variables say what it is part of.
        found.append(plain.LAUNCHER)
    elif found and plain.contradicts(_innermost(found).rank_info):
        found.append(plain.LAUNCHER)  # Too few variables to meet by: an error, if they are newer.
    if found:
        return _innermost(found).rank_info()
    if settings.get("RANK") or settings.get("WORLD_SIZE", "1") != "1":
        return plain.rank_info()
    _refuse_unknown_launchers(plain.ADVICE)
    return None


def _innermost(launchers: list[Launcher]) -> Launcher:
    for process in processes.ancestors():
        if len(launchers) == 1:
            break
        # A daemon gives its tasks the whole environment of whoever asked for them, stale or not.
        for launcher in launchers:
            if process.name in launcher.daemons:
                return launcher
        if (inherited := processes.environment(process.pid)) is None:
            break
        if new := [each for each in launchers if not _agree(each.marks, inherited)]:
            return new[0]
    return launchers[0]


def _agree(names: Sequence[str], inherited: dict[str, str]) -> bool:
    return all(settings.get(name) == inherited.get(name, "").strip() for name in names)


def _refuse_unknown_launchers(advice: str) -> None:
    sizes, ranks = list(filter(settings.get, _SIZES)), filter(settings.get, _RANKS)
    # Without a size, rank 0 can't know that it is alone.
    signs = [name for name in sizes if settings.get(name) != "1"] or [
        name for name in ranks if settings.get(name) != "0" or not sizes
    ]
    # A batch script has SLURM_PROCID=0 and its allocation's number of tasks, and is alone.
    if settings.get("SLURM_PROCID", "0") != "0":
        signs.append("SLURM_PROCID")
    if signs:
        raise CoterieError(
            f"{signs[0]}={settings.get(signs[0])} says that this process is one task of a job, but "
            f"Coterie can't find the others under this launcher. {advice} To run alone, "
            "call init(rank=0, size=1)."
        )
