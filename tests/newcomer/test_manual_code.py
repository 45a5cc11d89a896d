"""The code on the manual's general pages. A feature's page is run by that feature's tests."""

import os

import numpy as np
import pytest
from harness import SHM, reserved_port
from manual import ROOT, blocks_of, code_of, output_of_job, promised
from ray_cluster import cluster_of

import coterie


def run(code, **names):
    """The names that some code leaves."""
    names["__name__"] = "__main__"
    exec(code, names)
    return names


COLLECTIVES = """
assert total.tolist() == [6] * 4 and x.tolist() == mean.tolist() == [3] * 4
assert lowest == [0, 0.5, 1]
assert len(rows) == 6 and config == {"lr": 0.1}
assert above is None if world.rank == 0 else (above == world.rank - 1).all()
assert below is None if world.rank == 3 else (below == world.rank + 1).all()
assert columns.shape == (40, 2)
assert ids.tolist() == [0, 0, 1, 0, 1, 2] and list(counts) == [0, 1, 2, 3]
assert (gradient == 1).all()
assert members.tolist() == list(mesh["dp"].ranks) == [world.rank % 2, world.rank % 2 + 2]
"""
MESSAGES = """
assert world.rank != 1 or (x.shape, state, src) == ((2, 3), {"step": 7}, 0)
assert (gradient == 4).all()
"""


def test_collectives_messages_and_coming_from(tmp_path):
    sending, _, overlapping = blocks_of("docs/messages.md")
    code = [*blocks_of("docs/collectives.md"), COLLECTIVES, sending, overlapping, MESSAGES]
    code += [*blocks_of("docs/coming-from.md"), "print('finished')"]
    (tmp_path / "manual.py").write_text("\n".join(code))
    assert output_of_job(4, tmp_path / "manual.py").count("finished") == 4


WORKERS = """
import os, sys
import coterie
world = coterie.init()
if world.rank:
    world.send_object("done", 0) if world.rank < 3 else os._exit(1)
    sys.exit()
"""


def test_the_coordinator_outlives_a_worker(tmp_path):
    assert "`coterie run -n 4 --min-ranks 1`" in (ROOT / "docs/messages.md").read_text()
    code = [WORKERS, blocks_of("docs/messages.md")[1], "print(sorted(results.items()))"]
    (tmp_path / "farm.py").write_text("\n".join(code))
    printed = output_of_job(4, "--min-ranks", 1, tmp_path / "farm.py")
    assert "[(1, 'done'), (2, 'done')]" in printed


def test_the_living_go_on():
    (code,) = blocks_of("docs/errors.md")

    def rank(world):
        if world.rank == 1:
            os._exit(1)
        return run(code, world=world, coterie=coterie, x=np.ones(1))["total"].item()

    assert [outcome.value for outcome in SHM.outcomes(rank, 3)] == [2, None, 2]


def test_both_ways_to_init():
    (code,) = blocks_of("docs/network.md")
    assert 'rank=1, size=4, address="node0:29500"' in code

    def rank(world, port):
        os.environ["COTERIE_TOKEN"] = "the manual's"
        here = code.replace("rank=1", f"rank={world.rank}")
        with run(here.replace("node0:29500", f"127.0.0.1:{port}"), coterie=coterie)[
            "world"
        ] as made:
            return coterie.world().size, made.all_reduce(1)

    with reserved_port() as port:
        assert SHM.run(rank, 4, port) == [(1, 4)] * 4


def test_spawn_prints_what_it_says(capsys):
    code, _ = blocks_of("docs/launching.md")
    run(code)
    assert capsys.readouterr().out.splitlines() == promised(code)


@pytest.mark.slow
def test_ray_prints_what_it_says():
    code = code_of("docs/clusters.md")
    printed = []
    with cluster_of({"first": 4}):
        run(code, print=lambda value: printed.append(str(value)))
    assert printed == promised(code)
