"""Classes and functions that travel are the receiver's own where it has them, else copies."""

import dataclasses
import pickle
import random
import subprocess
import sys
from random import gauss

import numpy as np
import pytest
from harness import SHM
from jobs import COTERIE_RUN, PYTHON, TORCHRUN, Jobs, Mpi
from numpy.random import rand

import coterie
from coterie import _pickling

SHARED = """
import collections, dataclasses, enum, functools, threading, typing
import numpy as np

world = coterie.init()
rank, lock, table = world.rank, threading.Lock(), np.zeros(1 << 20)

class Phase(enum.Flag):
    READ = 1
    WRITE = 2

@dataclasses.dataclass(frozen=True, slots=True)
class Outer:
    class Inner(typing.NamedTuple):
        x: int
    inner: Inner

class Refusal(Exception):
    pass

class Holder:
    mine = rank
    def where(self):
        with lock:
            return rank, world.rank
    def lookup(self):
        return table

def logged(f):
    return functools.wraps(f)(lambda: f())

@logged
def whose():
    return world.rank

def local():
    class Kind(enum.Enum):
        A = 1
    @dataclasses.dataclass
    class Row:
        kind: Kind = Kind.A
        def same(self):
            return Row(self.kind)
    return Row

Pair, Row = collections.namedtuple("Pair", "a b"), local()
methods = dict(vars(Holder))
values = [Phase.READ | Phase.WRITE, Outer(Outer.Inner(1)), Pair(1, 2), Row()]
values += [Refusal, Holder, whose]
assert world.all_gather_object(values) == [values] * 2
assert world.broadcast_object(values, root=1) == values
assert world.scatter_object([values] * 2) == values
world.send_object([Holder(), lambda: (rank, whose())], 1 - rank)
holder, closure = world.recv_object()
assert holder.where() == (rank, rank) and holder.mine == rank and holder.lookup() is table
assert closure() == (1 - rank, rank)
assert methods.items() <= vars(Holder).items()

class Reader:
    def lookup(self):
        return table

assert len(coterie._pickling.dumps(Reader())) < 1000
say(rank)
"""


@pytest.mark.parametrize("launcher", ["coterie", "torchrun", "mpiexec"])
def test_a_scripts_definitions_arrive_as_the_receivers_own(tmp_path, launcher):
    with Jobs(tmp_path) as jobs:
        program = jobs.program(SHARED)
        if launcher == "coterie":
            command = [*COTERIE_RUN, 2]
        elif launcher == "torchrun":
            command = [*TORCHRUN, "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
        else:
            command = [*Mpi("mpich").on_one_host(2), PYTHON]
        jobs.run(*command, program.path)
        assert program.said() == [[0], [1]]


def test_what_only_the_sender_defined_arrives_as_a_copy_and_returns_as_itself(run):
    done = run("""
        import pickle, threading, coterie, numpy as np
        world = coterie.init()

        class Base:
            def rank(self):
                return world.rank

        def scaled(k):
            class Scaled:
                def __call__(self):
                    return k
            return Scaled

        Mine = scaled(world.rank)
        if world.rank == 0:
            log, table, lock = [], np.arange(1e5), threading.Lock()
            class Only(Base):
                def note(self):
                    log.append(table[-1])
                    return Child()
            class Child(Only):
                pass
            def notes():
                return log
            def clash():
                return "sender"
            def locked():
                return lock
            note = Only.note
            world.send_object((Child(), notes, clash, Mine()), 1)
            world.send_object(Only(), 1)
            world.send_object(locked, 1)
            assert world.recv_object() == (Child, notes, clash, Mine)
            assert Only.note is note and log == []
        else:
            def clash():
                return "receiver"
            child, notes, theirs, instance = world.recv_object()
            assert isinstance(child, Base) and child.rank() == 1
            assert type(child.note()) is type(child) and notes() == [99999]
            assert (theirs(), instance(), Mine()()) == ("sender", 0, 1)
            assert isinstance(child, type(world.recv_object()))
            try:
                world.recv_object()
            except pickle.UnpicklingError as error:
                print(error)
            world.send_object((type(child), notes, theirs, type(instance)), 0)
    """)
    assert done.returncode == 0, done.stderr
    assert "has no locked like the sender's" in done.stdout and "_thread.lock" in done.stdout


def test_a_callers_definitions_keep_their_identity_among_ranks_and_back(python):
    source = """
        import enum, functools, coterie

        class Order(enum.Enum):
            STOP = 1

        class Refusal(Exception):
            def __init__(self, code, why):
                super().__init__(f"{code}: {why}")

        class Probe:
            def seen(self):
                return seen

        def helper():
            return seen

        @functools.cache
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        def job(world, shared):
            global seen
            assert world.broadcast_object(factorial)(4) == 24
            assert shared is seen
            seen = world
            order, probe, function = world.broadcast_object((Order.STOP, Probe(), helper))
            assert order is Order.STOP and probe.seen() is world and function is helper
            return order, probe, function

        def refuse(world):
            raise Refusal(7, "no")

        seen = []
        for order, probe, function in coterie.spawn(job, 2, args=(seen,)):
            seen = object()
            assert order is Order.STOP and probe.seen() is seen and function is helper
        try:
            coterie.spawn(refuse, 1)
        except coterie.RankError as error:
            print(type(error.__cause__) is Refusal, error.__cause__)
    """
    assert python(source, "main.py").communicate(timeout=60) == ("True 7: no\n", "")


def test_imported_random_functions_draw_from_the_receivers_generator():
    def draws(world, *functions):
        functions += world.broadcast_object(functions)
        np.random.seed(world.rank)
        random.seed(world.rank)
        return [function() for function in functions]

    def expected(rank):
        numpys, pythons = np.random.RandomState(rank), random.Random(rank)
        return [f() for _ in range(2) for f in (numpys.rand, pythons.gauss, pythons.random)]

    functions = (lambda: rand()), (lambda: gauss()), random.random
    assert coterie.spawn(draws, 2, args=functions) == [expected(0), expected(1)]


def test_a_generator_of_ones_own_is_copied():
    own = random.Random(1)
    assert _pickling.loads(_pickling.dumps(own.random))() == own.random()


def test_loading_that_was_cut_short_can_be_repeated():
    def job(world):
        if world.rank == 0:

            class Interrupt:
                def __reduce__(self):
                    return eval, ("__import__('sys').interrupt()",)

            @dataclasses.dataclass
            class Late:
                x: int
                trap = Interrupt()

            return world.broadcast_object(_pickling.dumps(Late(3))) and None
        pickled = world.broadcast_object()
        sys.interrupt = iter(()).__next__
        with pytest.raises(StopIteration):
            _pickling.loads(pickled)
        sys.interrupt = int
        return _pickling.loads(pickled) == _pickling.loads(pickled), _pickling.loads(pickled).trap

    assert SHM.run(job, 2)[1] == (True, 0)


def test_plain_data_is_the_standard_picklers():
    value = {"a": [1, 2.5, None], "b": (b"x", {3}), "c": np.arange(3)}
    assert _pickling.dumps(value) == pickle.dumps(value, 5)
    code = "import sys; from coterie._pickling import dumps; dumps([{1: 'a'}]); print(*sys.modules)"
    assert b"cloudpickle" not in subprocess.check_output([sys.executable, "-c", code])
