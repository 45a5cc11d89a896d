"""One run of the command: this host's findings, and under a launcher the others' and the links'."""

from __future__ import annotations

import coterie
from coterie._bootstrap import environment, sockets
from coterie._bootstrap.rank_info import RankInfo
from coterie._errors import name_ranks
from coterie._gpu import doctor as gpus
from coterie._tools.doctor import host, links

_INDENT = 15


def run() -> bool:
    """Print the report, and return whether all is well. What stops a job is raised."""
    findings = host.examine()
    try:
        info = environment.find_rank_info()
    except Exception:
        _show(findings | {"launcher": "not understood"})
        raise
    # Before init, which may be the very thing that hangs.
    if info is None or info.rank == 0:
        _show(findings | {"launcher": _launcher(info)})
    sockets.chosen_address()
    with coterie.init() as world:
        if world.size == 1:
            return True
        _show_others(world, findings)
        route, found = gpus.route(world), links.measure(world)
        if world.rank == 0:
            if route is not None:
                print(flush=True)
                _show({"GPU route": route})
            print(f"\n{links.table(found)}", flush=True)
        # A launcher stops every rank once one has failed, so none may leave before the report.
        world.barrier()
    return not any(link.wrong for link in found)


def _launcher(info: RankInfo | None) -> str:
    if info is None:
        return "none. To test links, run this under one: coterie run -n 2 -m coterie doctor"
    if info.size == 1:
        return f"{info.launcher}, with one rank and so no links to test"
    return f"{info.launcher}, with {info.size} ranks that meet at {info.address}"


def _show_others(world: coterie.Group, own: dict[str, str]) -> None:
    """For each host, its ranks and whatever differs from rank 0's."""
    if (everyone := world.gather_object(own)) is None:
        return
    directory = world._directory
    for first in sorted(set(directory.hosts)):
        ranks = name_ranks(rank for rank, each in enumerate(directory.hosts) if each == first)
        where = f"{ranks} on {directory.members[first].host}"
        if directory.endpoints:
            where += f", reached at {directory.endpoints[first][0]}"
        print(f"\n{where}", flush=True)
        _show({topic: text for topic, text in everyone[first].items() if text != own[topic]})


def _show(findings: dict[str, str]) -> None:
    for topic, text in findings.items():
        print(topic.ljust(_INDENT) + text.replace("\n", "\n" + " " * _INDENT), flush=True)
