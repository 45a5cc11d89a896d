"""The engine of `spawn` that runs each rank in a Ray actor, on a placement group."""

from __future__ import annotations

import contextlib
import io
import math
import numbers
import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from coterie import _world
from coterie._bootstrap.launcher_socket import ErrorReport
from coterie._bootstrap.rank_info import TcpAddress
from coterie._errors import CoterieError, DeadlineError, PeerLostError, RankError
from coterie._launch import actors, blame, outcome
from coterie._launch.job import GRACE_SECONDS
from coterie._launch.modules import fall_back_on, module_files
from coterie._launch.options import START_SECONDS, RestartBudget
from coterie._launch.ray_job import ActorJob
from coterie._launch.ray_watchdog import ActorWatchdog
from coterie._launch.restarts import RestartPolicy
from coterie._launch.task import LoadedTask, Task, dump_error
from coterie._launch.watchdog import WARN_AFTER
from coterie._recovery import notify
from coterie._runtime.ending import close_groups
from coterie._system.log import logger
from coterie._system.waiting import wait_until

_PLACEMENT_SECONDS = 2.0  # At least, since Ray takes a moment even when all is free.


def run(
    task: Task, size: int, resources: Mapping[str, float] | None, budget: RestartBudget | None
) -> list[Any]:
    """Run `task` on `size` new actors with `resources` each, and return their results."""
    bundle = _bundle(resources)
    ray = actors.import_ray()
    task.dump(pickled := io.BytesIO())
    if not ray.is_initialized():
        ray.init()
    timeout = _world.chosen_timeout(task.options.get("timeout"))
    patience = max(timeout, START_SECONDS)
    _check_room(ray, bundle, size)
    with _placement(ray, bundle, size, max(timeout, _PLACEMENT_SECONDS)) as group:
        ranks = [_start_actor(ray, bundle, group, rank) for rank in range(size)]
        work = ray.put(pickled.getvalue()), ray.put(module_files())
        watchdog = ActorWatchdog(timeout)
        for rank in ranks:
            watchdog.add(rank)

        def look(awaited: list[int], others_have_finished: bool = False) -> None:
            # While one rank runs, its own deadlines deal with the others.
            subjects = {ranks[number]: number for number in awaited}
            if frozen := watchdog.look(subjects, others_have_finished, only_if_all=True):
                number = subjects[frozen[0]]
                what = f"rank {number} was frozen for {timeout:g} s (as by SIGSTOP) and was killed"
                raise RankError(what, number)

        try:
            reports = actors.gather([rank.load.remote(*work) for rank in ranks], patience, look)
            for rank, report in enumerate(reports):
                if report is not None:
                    raise outcome.raised(rank, f"rank {rank}", report, loaded=False)
            invitation = actors.assign_ranks(
                ranks, patience, budget.min_ranks if budget else None, look
            )
            if budget is not None:
                actors.gather([rank.enter.remote() for rank in ranks], patience, look)
        except PeerLostError as error:
            raise RankError(str(error), error.ranks[0]) from error.__cause__

        def replace(number: int) -> Any:
            actor = _start_actor(ray, bundle, group, number)
            watchdog.add(actor)
            actor.load.remote(*work)
            return actor

        if budget is None:
            endings = {n: rank.run.remote() for n, rank in enumerate(ranks)}
            results = _follow(ray, endings, lambda awaited: look(awaited, len(awaited) < size))
        else:
            results = _follow(
                ray, _run_elastic(ActorJob(replace, invitation, watchdog), ranks, budget)
            )
    return [outcome.result(rank, io.BytesIO(results.pop(rank))) for rank in sorted(results)]


def _run_elastic(job: ActorJob, founders: list[Any], budget: RestartBudget) -> dict[int, Any]:
    """Supervise an elastic job. Returns the calls that hold its results, or its failures."""
    for number, actor in enumerate(founders):
        job.adopt(number, actor)
    policy = RestartPolicy(job, budget, job.start, lambda rank: rank.done, logger().warning)
    if (fatal := policy.follow(GRACE_SECONDS)) is None:
        return {rank.number: rank.ending for rank in job.ranks.values() if rank.done}
    if fatal.frozen_for is not None:
        raise RankError(f"rank {fatal.number} {fatal.fate}", fatal.number)
    # The latest come first, since the job may have got over the others.
    suspects = [r for r in reversed(job.history) if r is fatal or (r.in_world and not r.left_out)]
    endings: dict[int, Any] = {}
    for rank in sorted(suspects, key=lambda rank: rank is not fatal):
        endings.setdefault(rank.number, rank.ending)
    return endings


def _bundle(resources: object) -> dict[str, float]:
    if resources is None:
        resources = {}
    if not isinstance(resources, Mapping):
        raise TypeError(f"resources must be a dict such as {{'GPU': 1}}, not {resources!r}")
    for name, amount in resources.items():
        if not isinstance(name, str) or not isinstance(amount, numbers.Real):
            raise TypeError(f"resources must map names to numbers, not {name!r} to {amount!r}")
        if not 0 <= float(amount) < math.inf:
            raise ValueError(f"resources[{name!r}] must be 0 or more, not {amount}")
    wanted = {name: float(amount) for name, amount in {"CPU": 1, **resources}.items() if amount}
    if not wanted:
        raise ValueError("resources asks for nothing, which Ray can't place. Try {'CPU': 0.01}.")
    return wanted


def _check_room(ray: Any, bundle: dict[str, float], size: int) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(
        min(int(node.get(name, 0) / amount + 1e-9) for name, amount in bundle.items())
        for node in nodes
    )
    if room < size:
        totals = {name: sum(node.get(name, 0) for node in nodes) for name in bundle}
        raise CoterieError(
            f"the Ray cluster has room for {room} of {size} ranks with {_words(bundle)} each: its "
            f"nodes have {_words(totals)} in all. Ask for less in resources=, or add nodes."
        )


@contextlib.contextmanager
def _placement(ray: Any, bundle: dict[str, float], size: int, timeout: float) -> Iterator[Any]:
    """Removing the group kills its actors too."""
    group = ray.util.placement_group([bundle] * size, strategy="PACK")

    def is_placed() -> bool:
        return bool(ray.util.placement_group_table(group)["state"] == "CREATED")

    began = time.monotonic()
    try:
        if WARN_AFTER < timeout < math.inf and not wait_until(
            is_placed, time.sleep, began + WARN_AFTER
        ):
            logger().warning("spawn has waited %.0f s for Ray to place its ranks", WARN_AFTER)
        if not wait_until(is_placed, time.sleep, began + timeout):
            free = ray.available_resources()
            raise DeadlineError(
                f"Ray did not place {size} ranks with {_words(bundle)} each within {timeout:g} s: "
                f"other work leaves {_words({name: free.get(name, 0) for name in bundle})}. "
                "Ask for less in resources=, or pass a longer timeout.",
                range(size),
            )
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _start_actor(ray: Any, bundle: dict[str, float], group: Any, rank: int) -> Any:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    custom = dict(bundle)
    options = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
    if "memory" in custom:
        options["memory"] = int(custom.pop("memory"))
    place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
    return ray.remote(Rank).options(**options, resources=custom, scheduling_strategy=place).remote()


def _follow(
    ray: Any, pending: dict[int, Any], meanwhile: actors.Meanwhile | None = None
) -> dict[int, bytes]:
    """Each rank's pickled result, or else the RankError of the one that the others followed."""
    results: dict[int, bytes] = {}
    failures: dict[int, ErrorReport | Exception] = {}  # In the order of arrival: clocks differ.

    def hear(rank: int) -> None:
        try:
            ending = ray.get(pending.pop(rank))
        except ray.exceptions.RayError as error:
            ending = error
        (results if isinstance(ending, bytes) else failures)[rank] = ending

    def precedence(rank: int) -> tuple[bool, bool]:
        failure = failures[rank]
        if isinstance(failure, ErrorReport):
            return failure.disturbed, bool(failure.lost)
        return False, False

    for rank in actors.arrivals(pending, math.inf, meanwhile):
        hear(rank)
        if failures:
            break
    else:
        return results
    # A rank that lost a peer is often heard before that peer.
    patience = blame.SURVIVOR_SECONDS
    if precedence(next(iter(failures)))[1]:
        patience += blame.SUSPECT_SECONDS
    for rank in actors.arrivals(pending, patience):
        hear(rank)
        if rank in failures and precedence(rank) == (False, False):
            break
    rank = min(failures, key=precedence)
    if isinstance(failure := failures[rank], ErrorReport):
        raise outcome.raised(rank, f"rank {rank}", failure, loaded=True)
    error = RankError(f"rank {rank} died before its function returned: {failure}", rank)
    if pending or len(failures) > 1:
        error.add_note(outcome.MIN_RANKS_ADVICE)
    raise error from failure


def _words(amounts: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in amounts.items())


class Rank:
    """The actor. Ray shows this name before what it prints."""

    _call: LoadedTask
    _failure: ErrorReport | None = None

    def load(self, pickled: bytes, files: dict[str, str]) -> ErrorReport | None:
        fall_back_on(files)
        try:
            self._call = LoadedTask(io.BytesIO(pickled))
        except BaseException as error:
            self._failure = ErrorReport.of(error, dump_error(error, None))
        return self._failure

    def introduce(self) -> tuple[str, int, TcpAddress | None]:
        return socket.gethostname(), os.getpid(), actors.own_address()

    def enter(self) -> bool:
        """Whether it is in the world. If not, `run` says why."""
        try:
            if self._failure is None:
                _world.init(**self._call.options)
        except Exception as error:
            self._failure = ErrorReport.of(error, dump_error(error, self._call))
        return self._failure is None

    def membership(self) -> tuple[ErrorReport | None, dict[Any, Any]]:
        return self._failure, notify.membership

    def run(self) -> bytes | ErrorReport:
        if self._failure is not None:
            return self._failure
        call = self._call
        try:
            world = _world.init(**call.options)
            call.dump_result(call.fn(world, *call.args), result := io.BytesIO())
            close_groups(None)
            return result.getvalue()
        except BaseException as error:
            close_groups(error)
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next  # The user's frames only.
            self._failure = ErrorReport.of(error, dump_error(error, call))
            return self._failure
        finally:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
