"""coterie.jax. The folder's name leaves that of jax to the library."""

import importlib.util
import pathlib
import re
import signal
import time

import pytest
from checking import run_checks
from harness import MIXED
from jobs import COTERIE_RUN, PYTHON
from manual import ROOT, blocks_of, output_of_job
from polling import eventually

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")
HERE = pathlib.Path(__file__).parent


def test_calls_and_faults():
    run_checks(MIXED, 3, [HERE / "calls.py", HERE / "faults.py"])


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_derivatives():
    run_checks(MIXED, 3, [HERE / "derivatives.py"], limit=280)


@pytest.mark.slow
def test_the_example():
    output = output_of_job(2, ROOT / "examples/jax_training.py")
    assert float(re.search(r"serial run's weights: (\S+)", output)[1]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("number", "library"), [(0, "jax"), (1, "numba")])
def test_the_manual(tmp_path, number, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    (tmp_path / "page.py").write_text(blocks_of("docs/jax.md")[number] + "print('finished')")
    assert output_of_job(2, tmp_path / "page.py").count("finished") == 2


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 300], ids=["on the main thread", "on XLA's"])
def test_ctrl_c_ends_a_script_that_waits_in_jit(jobs, length):
    source = f"""
        import jax, jax.numpy as jnp, coterie.jax as cj
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = coterie.init()
        step = jax.jit(lambda x: cj.recv(world, x[0, 0], 0) + (x @ x).sum())
        step = step.lower(x := jnp.ones(({length}, {length}))).compile()
        try:
            say("waits")
            float(step(x))
        except KeyboardInterrupt:
            say("was interrupted")
            raise
    """
    program = jobs.program(source)
    process = jobs.start(PYTHON, program.path)
    eventually(program.said, 60)
    time.sleep(0.3)  # Any earlier, and it must work all the same.
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == -signal.SIGINT
    assert program.said() == [["waits"], ["was interrupted"]]


@pytest.mark.slow
def test_a_script_that_ends_with_a_send_delivers_it(jobs):
    source = """
        import jax, jax.numpy as jnp, coterie.jax as cj
        world = coterie.init()
        x = jnp.ones((700, 700))
        if world.rank:
            jax.jit(lambda x: cj.send(world, x @ x @ x, 0))(x)
        else:
            say(float(cj.recv(world, x, 1)[0, 0]))
    """
    program = jobs.program(source)
    jobs.run(*COTERIE_RUN, 2, program.path)
    assert program.said() == [[490000]]
