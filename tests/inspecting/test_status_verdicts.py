"""One job goes through scenes in which it is stuck. It is asked by pid, so no other job is."""

import json
import re
import socket
import subprocess

import numpy as np
import pytest
from jobs import COTERIE_RUN, PYTHON
from manual import ROOT, blocks_of
from polling import until
from sockets_of import descriptors, tcp_listeners, unix_listeners

from coterie._bootstrap.secure_socket import SecureSocket
from coterie._native import tls
from coterie._tools.status import main as status_main

PAGE = (ROOT / "docs/inspecting.md").read_text()

SCENES = """
import contextlib, ctypes, threading
import numpy as np

world = coterie.init()
rank = world.rank
say(rank, os.getpid())

@contextlib.contextmanager
def scene(name):
    "The test ends it by making a file."
    world.barrier()
    a, b = (world.mesh(**{axis: -1})[axis] for axis in "ab")
    director = threading.Thread(target=lambda: (await_file(name), a.abort(), b.abort()))
    director.start()
    with contextlib.suppress(coterie.ClosedError, coterie.MismatchError):
        yield a, b
    director.join()

with scene("healthy") as (a, b):
    standing = a.recv(async_op=True)
    window = a.window(np.zeros(1))
    notice = window.wait_notify(0, async_op=True)
    wordy = world.mesh(**{"x" * 1_000_000: -1})  # So that no socket takes an answer at once.
    for _ in range(300):
        b.all_reduce(np.ones(2), async_op=True).wait()
        b.barrier()
del wordy
with scene("cycle") as (a, b):
    (a if rank else b).barrier()
with scene("crossed") as (a, b):
    a.recv(0) if rank == 1 else a.barrier()
with scene("unsent") as (a, b):
    backwards = a.subgroup([2, 1, 0])
    if rank == 2:
        backwards.send(1.0, 2, tag=6)
    if rank == 0:
        a.recv(2, tag=5)
with scene("anyone") as (a, b):
    a.recv() if rank == 0 else a.recv(0) if rank == 1 else None
with scene("unreceived") as (a, b):
    a.send(np.ones(1 << 16), 1, async_op=True).wait() if rank == 0 else None
with scene("mismatch") as (a, b):
    a.all_reduce(np.ones(4, "int32" if rank == 2 else "float32"))
with scene("unmade") as (a, b):
    if rank == 2:
        pair = world.subgroup([2, 0])
        works = [pair.barrier(async_op=True) for _ in range(1000)]
        pair.all_gather(1, async_op=True)
        await_file("unmade")
        pair.abort()
with scene("fetch") as (a, b):
    a.fetch([(1, "never")]) if rank == 0 else None
with scene("agree") as (a, b):
    a.agree(True) if rank == 0 else None

assert world.all_reduce(rank) == 3
for _ in range(29):
    world.barrier()
if rank == 2:
    ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
world.all_reduce(np.ones(4, "float32"), timeout=600)
"""


class Stage:
    def __init__(self, jobs, program, size=3, **env):
        self.folder = jobs.folder
        jobs.start(*COTERIE_RUN, size, program.path, env=env)
        until(lambda: len(program.said()), size)
        self.pids = [pid for _, pid in program.said()]

    def look(self):
        options = {"timeout": 30, "patience": 0.2, "recent": 0, "as_json": True}
        return json.loads(status_main.report(str(self.pids[0]), **options))

    def expect(self, *findings):
        until(lambda: [tuple(each.values()) for each in self.look()["verdict"]], list(findings))
        return self.look()["ranks"]

    def end(self, scene):
        (self.folder / scene).touch()


def pester(pid):
    """Junk, half handshakes and inquirers that never read, at the rank's own listeners."""
    noise = np.random.default_rng(0)
    ranks = [name for name in unix_listeners(pid) if "-rank-" in name]
    assert ranks
    for address in [*ranks, *tcp_listeners(pid)]:
        family = socket.AF_UNIX if address in ranks else socket.AF_INET
        for junk in (b"", b"GET /", noise.bytes(5000), b"\x16\x03\x01\x00\x40" + noise.bytes(32)):
            with socket.socket(family) as sock:
                sock.connect(address)
                sock.sendall(junk)
    for is_finished in False, True:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(ranks[0])
            secure = SecureSocket(sock, bytes(32), tls.STATUS_IDENTITY)
            while not secure.shake_hands() and is_finished:
                sock.recv(1, socket.MSG_PEEK)
            sock.shutdown(socket.SHUT_RD)


def test_verdicts(jobs):
    stage = Stage(jobs, jobs.program(SCENES), COTERIE_TRANSPORT="tcp")

    # A receive that is merely posted is no trouble, and stays in sight as the rings turn over.
    latest = lambda rank: [(c["name"], c["number"]) for c in rank["recent"][-2:]]  # noqa: E731
    until(
        lambda: [*map(latest, stage.look()["ranks"])], [[("all_reduce", 599), ("barrier", 600)]] * 3
    )
    ranks = stage.expect(("healthy", [], "the job is healthy: no rank has been held up for 0.2 s"))
    assert [rank["pid"] for rank in ranks] == stage.pids
    call, notice = ranks[1]["calls"]
    assert "wait_notify" in notice["name"] and not notice["blocking"]
    assert (call["name"], call["blocking"], call["waits_for"]) == ("recv", False, [0, 2])
    before = len(descriptors(stage.pids[0]))
    pester(stage.pids[0])
    until(lambda: len(descriptors(stage.pids[0])) <= before, True)
    stage.end("healthy")

    text = (
        "ranks 0 and 1 wait for each other: rank 0 waits in call 1 (barrier) of group 'world.b' "
        "for rank 1; rank 1 waits in call 1 (barrier) of group 'world.a' for rank 0"
    )
    ranks = stage.expect(("cycle", [0, 1], text))
    assert [rank["calls"][0]["waits_for"] for rank in ranks] == [[1, 2], [0], [0]]
    assert 0.2 <= ranks[0]["calls"][0]["seconds"] < 60
    stage.end("cycle")

    text = (
        "ranks 0 and 1 wait for each other: rank 0 waits in call 1 (barrier) of group 'world.a' "
        "for rank 1; rank 1 waits in recv(src=0, tag=0) of group 'world.a' for rank 0"
    )
    stage.expect(("cycle", [0, 1], text))
    stage.end("crossed")

    text = (
        "rank 0 waits in recv(src=2, tag=5) of group 'world.a', but rank 2 has sent no such "
        "message; its latest to that rank is send(float64[], dst=2, tag=6) of group "
        "'world.a[2, 1, 0]'"
    )
    stage.expect(("unsent", [2], text))
    stage.end("unsent")

    # Rank 2 is free to send, so this is no cycle.
    until(
        lambda: [(f["kind"], f["ranks"]) for f in stage.look()["verdict"]],
        [("unsent", [1, 2]), ("unsent", [0])],
    )
    stage.end("anyone")

    text = (
        "rank 0 waits in send(float64[65536], dst=1, tag=0) of group 'world.a', but rank 1 is not "
        "receiving it"
    )
    ranks = stage.expect(("unreceived", [1], text))
    assert [call["blocking"] for call in ranks[0]["calls"]] == [True]
    stage.end("unreceived")

    text = (
        "call 1 of group 'world.a' differs between ranks: ranks 0 and 1: "
        "all_reduce(float32[4], op=sum); rank 2: all_reduce(int32[4], op=sum)"
    )
    ranks = stage.expect(("mismatch", [0, 1, 2], text))
    until(lambda: {rank["recent"][-1]["outcome"] for rank in stage.look()["ranks"]}, {"failed"})
    stage.end("mismatch")

    stage.expect(("absent", [0], "rank 0 has not entered call 1 (barrier) of group 'world[2, 0]'"))
    stage.end("unmade")

    for scene in ("fetch", "agree"):
        until(lambda: [call["name"] for call in stage.look()["ranks"][0]["calls"]], [scene])
        stage.end(scene)

    stage.expect(("absent", [2], "rank 2 has not entered call 41 (all_reduce)"))


def test_the_page(jobs):
    (source,) = blocks_of("docs/inspecting.md")
    stage = Stage(jobs, jobs.program(f"say(coterie.init().rank, os.getpid())\n{source}"))
    verdict = "rank 2 has not entered call 41 (all_reduce)"
    stage.expect(("absent", [2], verdict))
    command = [PYTHON, "-m", "coterie", "status", str(stage.pids[1]), "--timeout=30"]
    printed = subprocess.check_output([*command, "--stuck-after=0.2", "--recent=1"], text=True)

    def rows(text):
        return re.findall(r"^(\d) +\S+ +\d+ +(.*?)(?: +[\d.]+ s +(rank \d))?$", text, re.M)

    assert len(rows(printed)) == 3
    assert rows(printed) == rows(PAGE)
    assert printed.count("done: world #40 all_reduce(float32[1024], op=sum)") == 3
    assert printed.endswith(f"\n{verdict}\n")
    assert f"\n{verdict}\n" in PAGE


@pytest.mark.parametrize("wanted", ["0", "host:none"])
def test_no_such_job(wanted):
    done = subprocess.run(
        [PYTHON, "-m", "coterie", "status", wanted], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(rf"coterie status: .*'{wanted}'.*\n", done.stderr)
