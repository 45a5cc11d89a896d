"""The rank that `coterie run` names is the cause, not the first to exit."""

import re

import pytest

SOURCE = """
    import atexit
    if os.environ["RANK"] == "2":
        atexit.register(time.sleep, {linger})  # Runs after Coterie has closed its groups.
    import coterie
    world = coterie.init()
    world.barrier()
    if world.rank == 2:
        {fault}
    try:
        world.barrier()
    except coterie.PeerLostError as error:
        if world.rank == 0:
            raise RuntimeError("training failed") from error
        raise
"""


@pytest.mark.parametrize(
    ("fault", "linger", "status", "words"),
    [
        ("raise KeyError('boom')", 0.3, 1, "exited with status 1: KeyError: 'boom'"),
        ("raise KeyError('boom')", 100, 1, "failed: KeyError: 'boom'"),
        ("sys.exit(9)", 1.5, 9, "exited with status 9"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 0, 137, "was killed by SIGKILL"),
        ("sys.exit(0)", 0, 1, "exited with status 0 while rank . still needed it"),
    ],
)
def test_the_culprit_is_named(run, fault, linger, status, words):
    job = run(SOURCE.format(fault=fault, linger=linger), 3)
    assert re.search(rf"^coterie: rank 2 \(pid \d+\) {words}", job.stderr, re.MULTILINE), job.stderr
    assert job.returncode == status


def test_a_rank_that_never_joins(run):
    source = """
        if os.environ["RANK"] == "0":
            import coterie
            coterie.init()
    """
    job = run(source)
    assert re.search(r"coterie: rank 1 \(pid \d+\) exited with status 0 while rank 0", job.stderr)
    assert job.returncode == 1


def test_a_job_that_works(run):
    job = run("import coterie; print(coterie.init().all_reduce(1))", 3)
    assert sorted(job.stdout.splitlines()) == ["[0] 3", "[1] 3", "[2] 3"]
    assert (job.returncode, job.stderr) == (0, "")
