"""Python values, a different one in each call."""

from typing import Any

from ranks.everyday.case import Case


def _report(step: int, rank: int) -> dict[str, object]:
    return {"step": step, "rank": rank, "loss": 1 / step, "phase": "train"}


class AllReduceFloat(Case):
    def with_coterie(self, world: Any) -> Any:
        offset = self.rank / 4
        for step in self.steps:
            total = world.all_reduce(step + offset)
        return total

    def with_mpi(self, comm: Any) -> Any:
        offset = self.rank / 4
        for step in self.steps:
            total = comm.allreduce(step + offset)
        return total

    def expected(self) -> Any:
        return 2 * self.steps[-1] + 1 / 4


class Reports(Case):
    def reset(self, calls: int) -> None:
        super().reset(calls)
        self.reports = [_report(step, self.rank) for step in self.steps]


class BroadcastObject(Reports):
    """The root moves on with every call, or it would run ahead of the other rank."""

    def with_coterie(self, world: Any) -> Any:
        for step, report in enumerate(self.reports, self.steps[0]):
            root = step % 2
            shared = world.broadcast_object(report if root == self.rank else None, root=root)
        return shared

    def with_mpi(self, comm: Any) -> Any:
        for step, report in enumerate(self.reports, self.steps[0]):
            root = step % 2
            shared = comm.bcast(report if root == self.rank else None, root=root)
        return shared

    def expected(self) -> Any:
        return _report(self.steps[-1], self.steps[-1] % 2)


class AllGatherObject(Reports):
    def with_coterie(self, world: Any) -> Any:
        for report in self.reports:
            gathered = world.all_gather_object(report)
        return gathered

    def with_mpi(self, comm: Any) -> Any:
        for report in self.reports:
            gathered = comm.allgather(report)
        return gathered

    def expected(self) -> Any:
        return [_report(self.steps[-1], rank) for rank in range(2)]


class ObjectPingPong(Reports):
    def with_coterie(self, world: Any) -> Any:
        if self.rank == 0:
            for report in self.reports:
                world.send_object(report, 1)
                received = world.recv_object(1)
        else:
            for report in self.reports:
                received = world.recv_object(0)
                world.send_object(report, 0)
        return received

    def with_mpi(self, comm: Any) -> Any:
        if self.rank == 0:
            for report in self.reports:
                comm.send(report, 1)
                received = comm.recv(source=1)
        else:
            for report in self.reports:
                received = comm.recv(source=0)
                comm.send(report, 0)
        return received

    def expected(self) -> Any:
        return _report(self.steps[-1], self.peer)
