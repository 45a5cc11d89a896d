"""`--device cuda`: the same cases on torch's tensors, beside torch's own backends."""

from __future__ import annotations

import contextlib
import datetime
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from coterie._arrays import tensors
from coterie._tools.bench.cases import PIECES, Case
from coterie._tools.bench.options import BenchOptions
from coterie._tools.bench.values import Array, Values

if TYPE_CHECKING:
    from coterie import Group

_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "avg": "AVG"}
_COMPARED = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")


def choose(world: Group, options: BenchOptions) -> Any:
    """A host's ranks take its GPUs in turn."""
    if options.device == "cuda":
        torch.cuda.set_device(world.local_rank % torch.cuda.device_count())
    return torch.empty(0, device=options.device).device


class DeviceCase(Case):
    x: Any
    out: Any

    def __init__(self, world: Group, options: BenchOptions, values: Values, count: int) -> None:
        super().__init__(world, options, values, count)
        self._device = choose(world, options)
        self._right = self._moved(self.expected)
        self.x, self.out = self._moved(self.x), self._moved(self.out)
        self.pieces = list(self.x.tensor_split(PIECES)), list(self.out.tensor_split(PIECES))
        self.run = self._awaited(self.run)

    def _moved(self, array: Array) -> Any:
        return tensors.wrap(array, array.dtype.name).to(self._device)

    def _awaited(self, loop: Callable[[Sequence[int]], None]) -> Callable[[Sequence[int]], None]:
        def run(roots: Sequence[int]) -> None:
            loop(roots)
            self._synchronize()

        return run

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def spoil(self) -> None:
        self.out.copy_(self._right == 0)
        self._synchronize()

    def count_wrong(self) -> int:
        return int((self.out != self._right).sum())


class PeerCase(DeviceCase):
    """A process group of torch's makes the calls. Those that work in place are timed so."""

    def __init__(
        self, world: Group, options: BenchOptions, values: Values, count: int, peer: Any
    ) -> None:
        super().__init__(world, options, values, count)
        x, out = self.x, self.out
        op = getattr(dist.ReduceOp, _OPS[options.op if options.collective.reduces else "sum"])
        self._in_place = options.collective in ("all_reduce", "broadcast")
        calls: dict[str, Callable[[int], object]] = {
            "all_reduce": lambda _: dist.all_reduce(out, op, peer),
            "broadcast": lambda root: dist.broadcast(out, root, peer),
            "all_gather": lambda _: dist.all_gather_into_tensor(out, x, peer),
            "reduce_scatter": lambda _: dist.reduce_scatter_tensor(out, x, op, peer),
            "all_to_all": lambda _: dist.all_to_all_single(out, x, group=peer),
        }
        self._call = calls[options.collective]
        self.run = self._awaited(self._loop)

    def _loop(self, roots: Sequence[int]) -> None:
        call = self._call
        for root in roots:
            call(root)

    def count_wrong(self) -> int:
        if self._in_place:
            self.out.copy_(self.x)
            self.run([self.world.size - 1])
        return super().count_wrong()

    def works(self) -> bool:
        """Each backend lacks some calls, ops and dtypes."""
        try:
            self.run([0])
        except (RuntimeError, TypeError, ValueError):
            return False
        return True


@contextlib.contextmanager
def peers(world: Group, options: BenchOptions) -> Iterator[dict[str, Any]]:
    """torch's process groups by backend, of those that can run this."""
    device = choose(world, options)
    if options.collective not in _COMPARED or (
        options.collective.reduces and options.op not in _OPS
    ):
        yield {}
        return
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    own = str(torch.cuda.get_device_properties(device).uuid) if has_nccl else None
    gpus = world.all_gather_object(own)
    limit = datetime.timedelta(seconds=min(world._timeout, 600))
    with tempfile.TemporaryDirectory() as folder:
        store = _store(world, folder, limit)
        dist.init_process_group(
            "gloo", store=store, rank=world.rank, world_size=world.size, timeout=limit
        )
        try:
            groups = {"gloo": dist.group.WORLD}
            if None not in gpus and len(set(gpus)) == world.size:
                groups["nccl"] = dist.new_group(backend="nccl", timeout=limit)
            yield groups
            world.barrier()
        finally:
            dist.destroy_process_group()
        world.barrier()  # Rank 0's folder may hold the store.


def _store(world: Group, folder: str, limit: datetime.timedelta) -> Any:
    if world.local_size == world.size:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return dist.FileStore(world.broadcast_object(os.path.join(folder, "store")), world.size)
    host = world._directory.endpoints[0][0]
    if world.rank != 0:
        return dist.TCPStore(host, world.broadcast_object(), timeout=limit)
    store = dist.TCPStore(host, 0, is_master=True, timeout=limit, wait_for_workers=False)
    world.broadcast_object(store.port)
    return store
