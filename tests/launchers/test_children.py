"""The processes that a rank starts don't become ranks."""

import pytest
from harness import reserved_port
from jobs import COTERIE_RUN, PYTHON, TORCHRUN, Mpi

REIMPORTING = """
import multiprocessing

def attempt():
    try:
        return coterie.init().size
    except coterie.CoterieError as error:
        return str(error)

at_import = attempt()

def child(queue):
    queue.put([at_import, attempt()])

if __name__ == "__main__":
    world = coterie.world()
    for method in ["spawn", "forkserver", "fork"]:
        context = multiprocessing.get_context(method)
        queue = context.SimpleQueue()
        process = context.Process(target=child, args=(queue,))
        process.start()
        first, second = queue.get()
        process.join()
        if method == "fork":
            assert "fork of a rank" in second, second
        else:
            assert 'under `if __name__ == "__main__":`' in first, first
            assert f"started by rank {world.rank} (pid {os.getpid()})" in second, second
    say(world.all_reduce(1))
"""


@pytest.mark.parametrize(
    "launcher",
    [
        "coterie",
        "plain",
        *[pytest.param(each, marks=pytest.mark.slow) for each in ("torchrun", "openmpi", "mpich")],
    ],
)
def test_a_child_of_multiprocessing_is_refused(jobs, launcher):
    program = jobs.program(REIMPORTING)
    if launcher == "plain":
        with reserved_port() as port:
            env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            jobs.finish(*[jobs.start(*program.command, env=env | {"RANK": r}) for r in (0, 1)])
    elif launcher == "coterie":
        jobs.run(*COTERIE_RUN, 2, program.path)
    elif launcher == "torchrun":
        options = ["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
        jobs.run(*TORCHRUN, *options, program.path)
    else:
        jobs.run(*Mpi(launcher).on_one_host(2), PYTHON, program.path)
    assert program.said() == [[2], [2]]


def test_a_program_that_a_rank_runs_may_have_its_rank_only_once_it_is_free(jobs):
    inner = """
        try:
            say(coterie.init().all_reduce(1))
        except coterie.CoterieError as error:
            say(0 if "is not a rank" in str(error) else str(error))
    """
    program = jobs.program(inner)
    outer = f"""
        with coterie.init() as world:
            subprocess.run({program.command}, check=True)
            world.barrier()
        subprocess.run({program.command}, check=True)
    """
    jobs.run(*COTERIE_RUN, 2, jobs.program(outer, "outer").path)
    assert program.said() == [[0], [0], [2], [2]]


def test_workers_that_number_themselves_are_ranks(jobs):
    source = """
        import enum, multiprocessing

        class Order(enum.Enum):
            STOP = 1

        def worker(rank):
            os.environ["RANK"] = str(rank)
            say(coterie.init().broadcast_object(Order.STOP) is Order.STOP)

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            for rank in range(2):
                context.Process(target=worker, args=(rank,)).start()
    """
    program = jobs.program(source)
    with reserved_port() as port:
        env = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        jobs.run(*program.command, env=env)
    assert program.said() == [[True], [True]]
