"""What still happens when a script ends: its exit handlers, its callbacks and its sends."""

import pytest
from jobs import COTERIE_RUN


@pytest.mark.parametrize("when", ["before the import", "after init"])
def test_an_exit_handler_can_communicate(jobs, when):
    script = jobs.folder / "main.py"
    register = "atexit.register(finish)"
    script.write_text(f"""
import atexit, pathlib
def finish():
    total = world.all_reduce(world.all_reduce(1, async_op=True).wait())
    pathlib.Path(f"total{{world.rank}}").write_text(str(total))
{register * (when == "before the import")}
import coterie
world = coterie.init()
{register * (when == "after init")}
""")
    jobs.run(*COTERIE_RUN, 2, script)
    assert [(jobs.folder / f"total{rank}").read_text() for rank in (0, 1)] == ["4", "4"]


def test_an_exit_handler_of_a_spawned_rank_can_communicate(jobs):
    program = jobs.program("""
        import atexit
        coterie.spawn(lambda world: atexit.register(lambda: say(world.all_reduce(1))) and None, 2)
    """)
    jobs.run(*program.command)
    assert program.said() == [[2], [2]]


SLOW_CALLBACKS = """
def main(world):
    def save(work):
        time.sleep(0.2)
        say("due", world.all_reduce(work.wait()))

    work = world.all_reduce(1, async_op=True)
    work.add_done_callback(save)
    work.wait()
"""


@pytest.mark.parametrize("start", ["script", "spawn", "fork"])
def test_callbacks_that_are_due_run_before_the_end(jobs, start):
    starts = {
        "script": "main(coterie.init())",
        "spawn": "coterie.spawn(main, 2)",
        "fork": "import multiprocessing\n"
        "child = multiprocessing.get_context('fork').Process(target=lambda: main(coterie.init()))\n"
        "child.start(), child.join()",
    }
    program = jobs.program(SLOW_CALLBACKS + starts[start])
    jobs.run(*([*COTERIE_RUN, 2, program.path] if start == "script" else program.command))
    assert program.said() == ([["due", 1]] if start == "fork" else [["due", 4]] * 2)


def test_a_call_that_finishes_during_the_exit_gets_its_callback(jobs):
    program = jobs.program("""
        world = coterie.init()
        time.sleep(0.1 * world.rank)
        world.all_reduce(1, async_op=True).add_done_callback(lambda work: say(work.wait()))
    """)
    jobs.run(*COTERIE_RUN, 2, program.path)
    assert program.said() == [[2], [2]]


def test_a_callback_that_never_ends_and_a_send_that_never_left_are_reported(jobs):
    program = jobs.program("""
        import logging, threading
        import numpy as np
        logging.getLogger("coterie").addFilter(lambda record: say(record.getMessage()[:40]))
        world = coterie.init(timeout=5)
        if world.rank == 0:
            world.send(np.ones(100_000), 1, async_op=True)
            world.close()
            pathlib.Path("closed").touch()
        else:
            await_file("closed")
            work = world.recv(1, timeout=0, async_op=True)
            work.add_done_callback(lambda _: threading.Event().wait())
            time.sleep(0.1)
    """)
    jobs.run(*COTERIE_RUN, 2, program.path)
    assert program.said() == [
        ["a callback of a Work is still running af"],
        ["a send that nobody waited for was not de"],
    ]
