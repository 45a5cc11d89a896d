"""`coterie run --trace`."""

import collections
import json
import re
import signal
import subprocess

import pytest
from jobs import COTERIE_RUN
from polling import until

from coterie._tools.trace.recording import CAPACITY


def trace(jobs, source, size, *options, path="trace.json"):
    command = [*COTERIE_RUN, str(size), "--trace", path, *options, jobs.program(source).path]
    return subprocess.run(command, capture_output=True, text=True, env=jobs.env, cwd=jobs.folder)


def tracks(jobs):
    """Each process's events, once they have been checked against the format's rules."""
    events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {e["tid"]: e["pid"] for e in events if e["name"] == "thread_name"}
    found = {name: [] for name in names.values()}
    stacks, begun = collections.defaultdict(list), {}
    for event in events:
        assert threads[event["tid"]] == event["pid"]
        if event["ph"] == "X":
            start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
            assert start >= 0 and length >= 0
            stack = stacks[event["tid"]]
            while stack and stack[-1] <= start:
                stack.pop()
            assert not stack or start + length <= stack[-1], "a thread's slices must nest"
            stack.append(start + length)
        elif event["ph"] == "b":
            assert begun.setdefault(event["id"], event) is event
        elif event["ph"] == "e":
            first = begun.pop(event["id"])
            assert (first["name"], first["cat"]) == (event["name"], event["cat"])
            assert first["ts"] <= event["ts"]
        if event["ph"] in "Xbi":
            found[names[event["pid"]]].append(event)
    assert not begun
    return found


def test_every_kind_of_call_and_the_straggler(jobs):
    source = """
        import numpy as np, threading
        world = coterie.init()
        backwards = world.subgroup([2, 1, 0])
        for _ in range(3):
            time.sleep(0.4 * (world.rank == 2))
            backwards.all_reduce(np.ones(4))
        for work in [world.barrier(async_op=True), world.all_gather(1, async_op=True)]:
            work.wait()
        world.recv(tag=9, async_op=True).cancel()
        thread = threading.Thread(target=world.send, args=(1, (world.rank + 1) % 3))
        thread.start(), world.recv(), thread.join()
        world.agree(True)
        if os.fork() == 0:
            coterie.init(rank=0, size=1).scan(1)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    done = trace(jobs, source, 3)
    assert done.returncode == 0, done.stderr
    found = tracks(jobs)
    assert list(found) == ["rank 0", "rank 1", "rank 2"]
    for events in found.values():
        calls = [(e["name"], e["ph"]) for e in events if not e["name"].startswith("wait for")]
        assert sorted(calls) == sorted(
            [
                *[(name, "X") for name in ("init", "send", "recv", "agree", *["all_reduce"] * 3)],
                *[(name, "b") for name in ("barrier", "all_gather", "recv")],
                ("exited with status 0", "i"),
            ]
        )
        assert [e["args"].get("outcome") for e in events if e["ph"] == "b"][-1] == "cancelled"
        assert len({e["tid"] for e in events}) == 2
    first, _, last = (events[2] for events in found.values())
    assert first["args"] == {
        "call": "all_reduce(float64[4], op=sum)",
        "group": "world[2, 1, 0]",
        "number": 2,
    }
    assert first["ts"] < last["ts"] <= first["ts"] + first["dur"]

    counts = dict(re.findall(r"^coterie: (\w+) +(\d+) ", done.stderr, re.M))
    assert counts == {
        "all_reduce": "9",
        "barrier": "3",
        "all_gather": "3",
        "send": "3",
        "recv": "6",
        "other": "3",
    }
    assert "the others waited most for rank 2: " in done.stderr


def test_ranks_that_are_killed_and_restarted(jobs):
    source = """
        world = coterie.init()
        if world.rank == 0 and not world.joined:
            try:
                world.barrier()
            except coterie.PeerLostError:
                world = world.shrink().grow(min_size=2)
        elif not world.joined:
            world.recv(0, async_op=True)
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        world.scan(1)
        os.kill(os.getpid(), signal.SIGKILL) if world.joined else time.sleep(600)
    """
    done = trace(jobs, source, 2, "--max-restarts=1")
    assert done.returncode == 137, done.stderr
    found = tracks(jobs)
    story = {
        name: [(e["name"], e["args"].get("outcome")) for e in events]
        for name, events in found.items()
    }
    assert list(story) == ["rank 0", "rank 1", "rank 1 (restart 1)"]
    killed = ("was killed by SIGKILL", None)
    assert story["rank 1"] == [("init", None), ("recv", "unfinished"), killed]
    assert story["rank 0"][1:3] == [("barrier", "failed"), ("shrink", None)]
    assert story["rank 1 (restart 1)"][-2:] == [("scan", None), killed]
    assert "the others waited most for rank 1: " in done.stderr


def test_calls_in_rounds_and_one_sided_ones_in_an_interrupted_job(jobs):
    program = jobs.program("""
        import numpy as np
        world = coterie.init(transport="tcp")
        world.gather_rows(np.ones((2, 3)), [0, 3])
        world.publish("name", np.ones(2))
        world.fetch([(1 - world.rank, "name")], async_op=True).wait()
        world.barrier()
        work = world.scan(1, async_op=True) if world.rank else None
        say(world.rank)
        time.sleep(600)
    """)
    launcher = jobs.start(*COTERIE_RUN, 2, "--trace", "trace.json", program.path)
    until(program.said, [[0], [1]])
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(60) == 128 + signal.SIGTERM
    calls = [(e["name"], e["ph"]) for e in tracks(jobs)["rank 1"] if e["name"] != "wait for fetch"]
    assert calls == [
        *[("init", "X"), ("gather_rows", "X"), ("fetch", "b"), ("barrier", "X"), ("scan", "b")],
        ("was killed by SIGTERM", "i"),
    ]


@pytest.mark.slow
def test_a_long_job_keeps_its_latest_calls_and_counts_all(jobs):
    calls = CAPACITY + 1000
    done = trace(jobs, f"world = coterie.init()\nfor _ in range({calls}): world.barrier()", 1)
    numbers = [event["args"]["number"] for event in tracks(jobs)["rank 0"][:-1]]
    assert numbers == list(range(1001, calls + 1))
    assert re.search(rf"barrier +{calls} ", done.stderr)
    assert "last 131,072 calls" in done.stderr


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("trace.json", 0, "no rank made a call"),
        ("missing/trace.json", 2, "can't write it"),
        ("main.py", 2, "would overwrite"),
        ("/dev/full", 1, "could not write /dev/full"),
    ],
)
def test_where_it_is_written(jobs, path, status, words):
    done = trace(jobs, "print('ran')", 1, path=path)
    assert (done.returncode, "ran" in done.stdout) == (status, status != 2)
    assert words in done.stderr
