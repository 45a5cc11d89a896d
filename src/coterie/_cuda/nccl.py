"""The calls into NCCL, as `interface.py` describes them.

They use nccl4py's bindings, which take addresses. Communicators are of NCCL's non-blocking kind,
the only one that can be aborted while it connects.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from nccl.bindings import nccl

from coterie._cuda import interface
from coterie._errors import CoterieError

# Before it, a launch in progress kept its state in the calling thread, which launches for others.
_OLDEST = 22703


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except nccl.NCCLError as error:
        raise CoterieError(f"NCCL failed: {error}") from None


class Communicator:
    def __init__(self, gpu: interface.Gpu, size: int, rank: int, unique_id: bytes) -> None:
        self._gpu = gpu
        # NCCL's own thread connects after this returns, so both must last.
        self._id, self._config = bytearray(unique_id), nccl.Config()
        self._config.blocking = 0
        with gpu.current(), _translated():
            self._comm = nccl.comm_init_rank_scalable(size, rank, 1, self._id, self._config.ptr)

    def is_ready(self) -> bool:
        with _translated():
            state = nccl.comm_get_async_error(self._comm)
        if state not in (nccl.Result.Success, nccl.Result.InProgress):
            raise CoterieError(f"NCCL failed: {nccl.get_error_string(state)}")
        return bool(state == nccl.Result.Success)

    def launch(self, operations: Sequence[interface.Operation], stream: int) -> None:
        with self._gpu.current(), _translated():
            nccl.group_start()
            try:
                for operation in operations:
                    self._add(operation, stream)
            finally:
                nccl.group_end()

    def _add(self, operation: interface.Operation, stream: int) -> None:
        name, source, target, count, dtype_name, op_name, rank = operation
        dtype, op = nccl.DataType[dtype_name.capitalize()], nccl.RedOp[op_name.capitalize()]
        match name:
            case "all_reduce":
                nccl.all_reduce(source, target, count, dtype, op, self._comm, stream)
            case "reduce":
                nccl.reduce(source, target, count, dtype, op, rank, self._comm, stream)
            case "reduce_scatter":
                nccl.reduce_scatter(source, target, count, dtype, op, self._comm, stream)
            case "all_gather":
                nccl.all_gather(source, target, count, dtype, self._comm, stream)
            case "broadcast":
                nccl.broadcast(source, target, count, dtype, rank, self._comm, stream)
            case "send":
                nccl.send(source, count, dtype, rank, self._comm, stream)
            case "recv":
                nccl.recv(target, count, dtype, rank, self._comm, stream)
            case _:
                raise ValueError(f"NCCL has no {name}")

    def finalize(self) -> None:
        with self._gpu.current(), _translated():
            nccl.comm_finalize(self._comm)

    def abort(self) -> None:
        with self._gpu.current(), _translated():
            nccl.comm_abort(self._comm)


class Nccl:
    def __init__(self) -> None:
        try:
            self.version = int(nccl.get_version())
        except (RuntimeError, nccl.NCCLError):
            raise interface.UnavailableError(
                "libnccl.so.2 wasn't found: pip install nvidia-nccl-cu13, or -cu12 for CUDA 12"
            ) from None
        if self.version < _OLDEST:
            raise interface.UnavailableError("NCCL is older than 2.27.3")

    def unique_id(self) -> bytes:
        with _translated():
            return bytes(nccl.get_unique_id())

    def connect(self, gpu: interface.Gpu, size: int, rank: int, unique_id: bytes) -> Communicator:
        return Communicator(gpu, size, rank, unique_id)
