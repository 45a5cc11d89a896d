"""The part of a Group that is about who is in it, and how it begins and ends.

Each further part derives from the last: Recovery, OneSided, OnGpus, and then Group itself.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from coterie import _delivery, _ending, _failures, _journal, _native
from coterie._arrays import checks
from coterie._bootstrap.directory import Directory
from coterie._errors import ClosedError, CoterieError, DeadlineError
from coterie._failures import Finding, Found
from coterie._log import logger
from coterie._plans.planner import Planner
from coterie._system.signals import is_interruption
from coterie._wire import digest, valid_text

_LONGEST_REFUSAL = 300
_MOST_TAGS_LISTED = 8


class Membership(_native.Group):
    def __init__(
        self,
        origin: _native.Origin,
        directory: Directory,
        ranks: Sequence[int],
        identity: int,
        name: str,
        timeout: float,
    ) -> None:
        self._directory = directory
        self._ranks = tuple(ranks)
        self._identity = identity
        self._name = name
        self._timeout = timeout
        self._planner = Planner.of(directory.topology(ranks), self._ranks.index(directory.rank))
        self._children: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
        super().__init__(origin, identity, self._ranks, self._planner, timeout)
        _journal.enrol(self, directory, self._ranks, identity, name)
        _ending.enrol(self)

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return self._planner.rank

    @property
    def size(self) -> int:
        return self._planner.size

    @property
    def local_rank(self) -> int:
        """This process's number among the group's ranks on its host."""
        return self._planner.topology.host_of(self.rank).index(self.rank)

    @property
    def local_size(self) -> int:
        return len(self._planner.topology.host_of(self.rank))

    @property
    def lost(self) -> list[int]:
        """The ranks known to have died or failed, or to have left while a call needed them."""
        return self._lost()

    def subgroup(self, ranks: Sequence[int]) -> Self:
        """A group of `ranks`, numbered in that order. Only they call this, and it doesn't wait."""
        members = checks.ranks(ranks, "ranks", self.size)
        if self.rank not in members:
            raise ValueError(f"only members call subgroup, and rank {self.rank} is not in {ranks}")
        return self._child(members, self._next_label(f"subgroup{members}"))

    def mesh(self, **axes: int) -> dict[str, Self]:
        """This rank's group along each axis of a grid, in which the last axis varies fastest.

        One axis may be -1, and takes what is left. Every rank calls this, and it doesn't wait.
        """
        sizes = _mesh_sizes(axes, self.size)
        label = self._next_label(f"mesh{sizes}")
        groups, stride = {}, self.size
        for axis, length in sizes.items():
            stride //= length
            first = self.rank - self.rank // stride % length * stride
            members = tuple(range(first, first + length * stride, stride))
            groups[axis] = self._child(members, f"{label}{axis}", f"{self._name}.{axis}")
        return groups

    def stats(self) -> dict[str, Any]:
        calls, peers = self._statistics()
        return {
            "calls": {
                name: {"calls": count, "bytes": size, "wait_time": waited}
                for name, (count, size, waited) in zip(_native.CALLS, calls, strict=False)
                if count
            },
            "peers": {
                rank: {
                    "transport": self._directory.transport_to(self._ranks[rank]),
                    "bytes_sent": sent,
                    "bytes_received": received,
                    "wait_time": waited,
                }
                for rank, (sent, received, waited) in enumerate(peers)
                if rank != self.rank
            },
        }

    def abort(self, reason: object = "no reason was given") -> None:
        """Make every pending and later call of the group raise ClosedError, on all ranks."""
        self._abort(_ending.printable(str(reason)))

    def close(self) -> None:
        self._close("")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._close(_ending.last_words(error))

    def __repr__(self) -> str:
        state = ", closed" if self._is_closed() else ""
        return f"<coterie.Group {self._name!r}: rank {self.rank} of {self.size}{state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to one process and can't be pickled or copied")

    def _close(self, error: str, /) -> None:
        found, timeout, is_failing, goes_on = left = self._leave(error)
        if found and not (is_failing or goes_on):
            raise _delivery.error(found, timeout, self._ranks)
        _delivery.report(left)

    def _break_if_interrupted(self, call: str, error: BaseException) -> bool:
        """For a collective that is partly Python code. Making it again would be out of step."""
        if interrupted := is_interruption(error):
            self._break_off(f"{call}(...)")
        return interrupted

    def _refuse_for(self, call: str, error: BaseException) -> None:
        """Use up a refused call's place in the order, or this rank's next would be taken for it."""
        if not self._break_if_interrupted(call, error) and not self._is_closed():
            reason = valid_text(str(error)[:_LONGEST_REFUSAL])
            self._refuse(f"{call}(...), refused with {type(error).__name__}: {reason}")

    def _next_label(self, way: str) -> str:
        """Tells apart the groups that were made in the same way, alike on all their members."""
        return f"{way}#{next(self._children[way])}"

    def _child(self, members: Sequence[int], label: str, name: str | None = None) -> Self:
        if name is None:
            shown = members if len(members) <= 8 else [*members[:3], "...", members[-1]]
            name = f"{self._name}[{', '.join(map(str, shown))}]"
        identity = digest(f"{self._identity}/{label}/{members}")
        ranks = [self._ranks[member] for member in members]
        return type(self)(self._origin(), self._directory, ranks, identity, name, self._timeout)

    def _blames(self, found: Found) -> list[_failures.Blame]:
        members = self._directory.members
        return [
            _failures.Blame(
                self._ranks.index(rank), cause, text, members[rank].host, members[rank].pid, rank
            )
            for rank, cause, text in found
        ]

    def _explain(self, finding: Finding) -> CoterieError:
        return _failures.explain(finding, self._blames(finding.found), self._name, self.rank)

    # The core calls the rest.

    def _error(self, *fields: Any) -> CoterieError:
        finding = Finding(*fields)
        error = self._explain(finding)
        if isinstance(error, DeadlineError) and finding.during.startswith(("recv", "probe")):
            error.args = (f"{error}{self._list_waiting()}",)
        return error

    def _list_waiting(self) -> str:
        waiting = self._waiting(_MOST_TAGS_LISTED + 1)
        words = [f"tag {tag} from rank {rank}" for rank, tag in waiting[:_MOST_TAGS_LISTED]]
        more = ", and more" * (len(waiting) > len(words))
        return f"\nThese messages wait to be received: {', '.join(words)}{more}." if words else ""

    def _closed_error(self, forked: bool) -> ClosedError:
        return _failures.closed(self._name, forked)

    def _left_out_error(self) -> ClosedError:
        return ClosedError(
            f"the other ranks have gone on without rank {self.rank} of group {self._name!r}, which "
            "was frozen, cut off or late. This process has no more part in it, and should exit.",
            "left out",
        )

    def _busy_error(self) -> CoterieError:
        return CoterieError(
            f"another thread is in a blocking collective of group {self._name!r}, so their order "
            "could differ between ranks. Give each thread its own group, made with subgroup."
        )

    def _warn(self, during: str, waited: float, found: Found) -> None:
        words = _failures.hold_ups(self._blames(found))
        where = f"rank {self.rank} of group {self._name!r}"
        logger().warning("%s has waited %.0f s in %s: %s", where, waited, during, words)


def _mesh_sizes(axes: dict[str, int], size: int) -> dict[str, int]:
    sizes = {axis: checks.integer(length, axis) for axis, length in axes.items()}
    free = [axis for axis, length in sizes.items() if length == -1]
    if len(free) == 1 and (rest := -math.prod(sizes.values())) > 0:
        sizes[free[0]] = size // rest
    if not sizes or min(sizes.values()) < 1 or math.prod(sizes.values()) != size:
        raise ValueError(f"a mesh of {axes} doesn't have the group's {size} ranks")
    return sizes
