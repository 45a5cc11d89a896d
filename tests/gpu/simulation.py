"""coterie._cuda.interface over host memory, as unforgiving as CUDA allows.

- Device addresses lie in pages that can't be read or written, so using one on the host is a crash.
- Nothing in a stream runs until an event behind it has been asked about twice, and then only what
  that event needs. Work that isn't ordered by an event therefore runs too late.
- Allocating and freeing spoil the memory, in the order of the owner's stream, as a caching
  allocator's other users would.
- NCCL's calls enter their stream only once `is_ready` has said so, and travel in files.
- An abort ends NCCL's work with wrong values, which it also passes to the other ranks.
- Each thread starts on GPU 0, and selecting a GPU opens a context there.
"""

import bisect
import collections
import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import pickle
import secrets
import threading
import time

import numpy as np

from coterie._arrays import dtypes
from coterie._cuda import devices
from coterie._cuda.interface import UnavailableError
from coterie._errors import CoterieError

SPOILED = 0xA5
lock = threading.RLock()
faults = []
opened = set()  # The GPUs on which this process has a context.
unfinished = set()  # The copies and NCCL's work that are in some stream.


def require(condition, words):
    if not condition:
        faults.append(words)
        raise AssertionError(words)


class _Contexts(threading.local):
    def __init__(self):
        self.stack = [0]


def current_gpu():
    return _contexts.stack[-1]


def select_gpu(ordinal):
    """As cudaSetDevice."""
    opened.add(ordinal)
    _contexts.stack[-1] = ordinal


class Memory:
    def __init__(self):
        self._pages = mmap.mmap(-1, 1 << 34, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0)
        self._next = np.frombuffer(self._pages, np.uint8).ctypes.data + 512
        self._starts, self._blocks = [], {}
        self.pinned = 0

    def allocate(self, size):
        with lock:
            address, self._next = self._next, self._next + (size // 512 + 2) * 512
            return address, self._add(address, np.full(size, SPOILED, np.uint8))

    def pin(self, size):
        with lock:
            self.pinned += size
            data = np.full(size, SPOILED, np.uint8)
            return self._add(data.ctypes.data, data).ctypes.data

    def _add(self, address, data):
        bisect.insort(self._starts, address)
        self._blocks[address] = data
        return data

    def free(self, address):
        self._blocks[address].fill(SPOILED)
        self._blocks[address] = ()

    def at(self, address, size):
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        block = self._blocks[start]
        require(0 <= address - start <= len(block) - size, "memory that is freed, or is none")
        return block[address - start : address - start + size]


class Stream:
    """Its work is functions, which return False if they can't run yet."""

    def __init__(self):
        self.work, self.added, self.finished = collections.deque(), 0, 0
        self.freed = collections.deque()  # The garbage collector adds to this, at any time.
        self.capturing = False
        with lock:
            self.handle = next(_handles)
            streams[self.handle] = self

    def add(self, function):
        with lock:
            while self.freed:
                self.work.append(functools.partial(memory.free, self.freed.popleft()))
                self.added += 1
            self.work.append(function)
            self.added += 1

    def add_transfer(self, function):
        def transfer():
            if function() is False:
                return False
            unfinished.remove(transfer)

        unfinished.add(transfer)
        self.add(transfer)

    def reach(self, position):
        with lock:
            while self.finished < position:
                if self.work[0]() is False:
                    return False
                self.work.popleft()
                self.finished += 1
            return True

    def synchronize(self):
        position, deadline = self.added, time.monotonic() + 30
        while not self.reach(position):
            require(time.monotonic() < deadline, "a stream hangs")
            time.sleep(0.0005)


class Event:
    def __init__(self, stream):
        self.stream, self.position, self._asked = stream, stream.added, False

    def done(self):
        asked, self._asked = self._asked, True
        return self.stream.finished >= self.position or (asked and self.reach())

    def reach(self):
        return self.stream.reach(self.position)


class Gpu:
    name = "a simulated GPU"

    def __init__(self, ordinal):
        self.uuid, self._ordinal = f"{ordinal + 1:032x}", ordinal

    @contextlib.contextmanager
    def current(self):
        opened.add(self._ordinal)
        _contexts.stack.append(self._ordinal)
        try:
            yield
        finally:
            _contexts.stack.pop()

    def new_stream(self):
        opened.add(self._ordinal)
        return Stream().handle

    def drop_stream(self, stream):
        del streams[stream]

    def is_capturing(self, stream):
        return streams[stream].capturing

    def record(self, stream):
        return Event(streams[stream])

    def wait(self, stream, event):
        streams[stream].add(event.reach)

    def copy(self, target, source, size, stream):
        require(size > 0, "a copy of nothing")
        require(abs(target - source) >= size, "a copy that overlaps itself")
        streams[stream].add_transfer(
            lambda: np.copyto(memory.at(target, size), memory.at(source, size))
        )

    def pin(self, size):
        return memory.pin(size)

    def read_dlpack(self, value, stream):
        return value.__dlpack__(stream=stream)


_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.fmin, "max": np.fmax}
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"


class Communicator:
    def __init__(self, nccl, gpu, size, rank, unique_id):
        self._nccl, self._size, self._rank = nccl, size, rank
        self._prefix = os.path.join(nccl.folder, unique_id.decode())
        self._numbers = collections.defaultdict(itertools.count)
        self._launched, self._asked = None, False
        self._unposted = []
        self.aborted = self.connected = False
        self._post(f"hello.{rank}", gpu.uuid)

    def is_ready(self):
        require(not self.aborted, "a communicator is used after its abort")
        if self._nccl.error:
            raise CoterieError(f"NCCL failed: {self._nccl.error}")
        if not self.connected:
            gpus = self._collect([f"hello.{rank}" for rank in range(self._size)])
            require(gpus is None or len(set(gpus)) == self._size, "ranks of NCCL share a GPU")
            self.connected = gpus is not None
            return self.connected
        if self._launched is not None:
            if not self._asked:
                self._asked = True
                return False
            (stream, kernel), self._launched = self._launched, None
            stream.add_transfer(kernel)
        return True

    def launch(self, operations, stream):
        require(self.connected and not self.aborted and not self._launched, "NCCL is not ready")
        for each in operations:
            require(each.dtype in _DTYPES.split() and each.op in _UFUNCS, f"NCCL lacks {each}")
        parts = [self._plan(each) for each in operations]
        posts = [post for post, _, _ in parts]
        self._unposted.append(posts)

        def kernel():
            if self.aborted:
                return True
            while posts:
                posts.pop()()
            arrived = [self._collect(names) for _, names, _ in parts]
            if None in arrived:
                return False
            self._nccl.before_end()
            for (_, _, deliver), values in zip(parts, arrived, strict=True):
                deliver(values)

        self._launched, self._asked = (streams[stream], kernel), False
        self.launched_at = time.monotonic()

    def _plan(self, operation):
        """What posts this rank's part, the names of those that it needs, and what uses them."""
        name, source, target, count, dtype_name, op, other = operation
        dtype, rank = dtypes.named(dtype_name), self._rank
        size = count * dtype.itemsize
        if name in ("send", "recv"):
            pair = (rank, other) if name == "send" else (other, rank)
            label = f"{pair}.{next(self._numbers[name, other])}"
            own, names, signature = label, [label] * (name == "recv"), size
        else:
            label = next(self._numbers[None])
            own, names = f"{label}.{rank}", [f"{label}.{r}" for r in range(self._size)]
            signature = name, count, dtype_name, op, other
        reads = size * (self._size if name == "reduce_scatter" else 1)
        writes = size * (self._size if name == "all_gather" else 1)
        reads *= name != "recv" and (name != "broadcast" or rank == other)
        writes *= name != "send" and (name != "reduce" or rank == other)
        if reads and writes and source < target + writes and target < source + reads:
            offset = {"all_gather": rank * size, "reduce_scatter": -rank * size}.get(name, 0)
            require(source == target + offset, f"{name} overlaps, but isn't in place")

        def post():
            if name != "recv":
                data = np.full(reads, SPOILED, np.uint8)
                if reads and not self.aborted:
                    data = memory.at(source, reads)
                self._post(own, (signature, data if reads else None))

        def deliver(values):
            require(all(theirs == signature for theirs, _ in values), "NCCL's calls differ")
            blocks = [block for _, block in values if block is not None]
            if not writes:
                return
            if "reduce" in name:
                # From the last rank, which is not Coterie's order.
                total = _UFUNCS[op].reduce([b.view(dtype) for b in blocks[::-1]], dtype=dtype)
                total = (total / self._size).astype(dtype) if op == "avg" else total
                start = rank * size if name == "reduce_scatter" else 0
                blocks = [total.view(np.uint8)[start : start + size]]
            memory.at(target, writes)[:] = np.concatenate(blocks)

        return post, names, deliver

    def _post(self, name, value):
        with open(f"{self._prefix}.{name}.part", "wb") as file:
            pickle.dump(value, file)
        os.rename(file.name, f"{self._prefix}.{name}")

    def _collect(self, names):
        paths = [f"{self._prefix}.{name}" for name in names]
        if not all(map(os.path.exists, paths)):
            return None
        values = []
        for path in paths:
            with open(path, "rb") as file:
                values.append(pickle.load(file))
        return values

    def finalize(self):
        require(not self.aborted, "a communicator is used after its abort")

    def abort(self):
        require(not self.aborted, "a communicator is aborted twice")
        with lock:
            self.aborted_at, self.aborted = time.monotonic(), True
            for post in itertools.chain(*self._unposted):
                post()
        self._nccl.after_abort()


class Nccl:
    version = 22800

    def __init__(self, folder):
        self.folder, self.error, self.missing, self.communicators = folder, None, False, []

    def before_end(self):
        pass

    def after_abort(self):
        pass

    def unique_id(self):
        return secrets.token_hex(8).encode()

    def connect(self, gpu, size, rank, unique_id):
        self.communicators.append(Communicator(self, gpu, size, rank, unique_id))
        return self.communicators[-1]


class Driver:
    def __init__(self, folder, ordinal):
        self.own, self.library = ordinal, Nccl(folder)

    def count(self):
        return 8

    def gpu(self, ordinal):
        return Gpu(ordinal)

    def ordinal_of(self, address):
        memory.at(address, 0)
        return self.own

    def nccl(self):
        if self.library.missing:
            raise UnavailableError("it was taken away")
        return self.library


def install(folder, ordinal):
    driver = Driver(str(folder), ordinal)
    devices.driver = lambda: driver
    return driver


def crashes_if_read(address):
    if (child := os.fork()) == 0:
        os.close(2)
        ctypes.string_at(address, 1)
        os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


_contexts = _Contexts()
_handles = itertools.count(16)
streams = {}
memory = Memory()
