"""`coterie status` on hosts of their own, where a list of jobs has only the test's."""

import json
import os
import signal
import subprocess

import netns
import pytest
from jobs import COTERIE_RUN, PYTHON
from polling import until
from sockets_of import unix_listeners

STUCK = """
world = coterie.init()
say(world.rank, os.getpid())
if world.rank != 2:
    try:
        world.barrier(timeout=600)
    except coterie.PeerLostError:
        pass
time.sleep(600)
"""
# The other user may be unable to read this interpreter's files, so all is loaded first.
AS_NOBODY = """
import concurrent.futures.thread, encodings.idna, os, socket, sys
from coterie._tools.status import main
os.setresgid(65534, 65534, 65534), os.setresuid(65534, 65534, 65534)
for wanted in (None, sys.argv[1]):
    print(main.report(wanted, timeout=30, patience=0, recent=0, as_json=False).splitlines()[-1])
with socket.socket(socket.AF_UNIX) as sock:
    sock.connect("\\0" + sys.argv[2])
    print(sock.recv(100))
"""
ABSENT = "rank 2 has not entered call 1 (barrier)"


def status(jobs, host, *arguments, **env):
    command = [*host.prefix, PYTHON, "-m", "coterie", "status", "--stuck-after=0", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=jobs.env | env, timeout=60)


def look(jobs, host, *arguments, **env):
    done = status(jobs, host, "--json", *(arguments or ["--timeout=30"]), **env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def states(seen):
    return [rank["state"] for rank in seen["ranks"]]


def start(jobs, hosts):
    program = jobs.program(STUCK)
    env = {"WORLD_SIZE": 4, "MASTER_ADDR": "node0", "MASTER_PORT": 29500, "COTERIE_TOKEN": "right"}
    ranks = [
        jobs.start(*program.command, host=hosts[rank // 2], env=env | {"RANK": rank})
        for rank in range(4)
    ]
    until(lambda: len(program.said()), 4)
    until(lambda: look(jobs, hosts[0])["verdict"][0]["text"], ABSENT)
    return ranks


def test_across_hosts_for_the_user_or_the_token(jobs):
    with netns.Network(3) as network:
        near, far, outside = network.hosts
        ranks = start(jobs, network.hosts)
        seen = look(jobs, far)
        assert [job["pids"] for job in seen["jobs"]] == [[ranks[2].pid, ranks[3].pid]]
        assert [rank["host"] for rank in seen["ranks"]] == ["node0", "node0", "node1", "node1"]
        assert [len(rank["calls"]) for rank in seen["ranks"]] == [1, 1, 0, 1]

        address = seen["ranks"][1]["address"]
        assert address.startswith(f"{near.ipv4()}:")
        wrong = status(jobs, outside, address, "--timeout=30", COTERIE_TOKEN="wrong")
        assert (wrong.returncode, wrong.stdout) == (1, "")
        assert "refused the token" in wrong.stderr
        right = status(jobs, outside, address, "--timeout=30", COTERIE_TOKEN="right")
        assert right.stdout.endswith(f"\n{ABSENT}\n")

        if os.geteuid() == 0:
            (name,) = unix_listeners(ranks[0].pid)
            command = [*near.prefix, PYTHON, "-c", AS_NOBODY, address, name[1:]]
            env = jobs.env | {"COTERIE_TOKEN": "right"}
            printed = subprocess.check_output(command, text=True, env=env, timeout=60)
            assert printed.splitlines() == [
                "This user has no Coterie job on this host.",
                ABSENT,
                "b''",
            ]


@pytest.mark.slow
def test_frozen_dead_and_cut_off(jobs):
    with netns.Network(2) as network:
        near, far = network.hosts
        ranks = start(jobs, network.hosts)
        files = set(jobs.folder.rglob("*"))

        def hurried(*job):
            return look(jobs, near, *job, "--timeout=1")

        for rank in ranks[1:3]:
            rank.send_signal(signal.SIGSTOP)
        until(
            lambda: states(hurried(str(ranks[1].pid))), ["running", "frozen", "frozen", "running"]
        )
        texts = [finding["text"] for finding in look(jobs, near, "--timeout=3")["verdict"]]
        assert texts[:2] == [
            f"rank 1 (pid {ranks[1].pid} on node0) is frozen: a signal or a debugger has "
            "stopped it",
            f"rank 2 (pid {ranks[2].pid} on node1) does not answer: it is frozen, or cut off from "
            "this host",
        ]
        ranks[1].send_signal(signal.SIGCONT)
        ranks[2].kill()
        until(lambda: states(hurried()), ["running", "running", "dead", "running"])
        far.cut()
        until(lambda: states(hurried())[3] in ("frozen", "unreachable"), True)

        for rank in ranks:
            rank.kill(), rank.wait()
        assert look(jobs, near)["jobs"] == []
        assert set(jobs.folder.rglob("*")) == files


@pytest.mark.slow
def test_several_jobs_and_a_wholly_frozen_one(jobs):
    with netns.Network(1) as network:
        (host,) = network.hosts
        programs = [jobs.program(STUCK.replace("!= 2", "!= 1"), name) for name in ("one", "two")]
        for program in programs:
            jobs.start(*COTERIE_RUN, 2, program.path, host=host)
        until(lambda: [len(program.said()) for program in programs], [2, 2])
        pids = {program.path: [pid for _, pid in program.said()] for program in programs}
        seen = look(jobs, host)
        assert {job["command"]: job["pids"] for job in seen["jobs"]} == pids
        assert seen["job"] is None
        chosen = seen["jobs"][1]
        shown = look(jobs, host, chosen["job"], "--timeout=30")
        assert [rank["pid"] for rank in shown["ranks"]] == chosen["pids"]

        for pid in chosen["pids"]:
            os.kill(pid, signal.SIGSTOP)
        until(
            lambda: sorted(look(jobs, host, "--timeout=1")["silent_pids"]), sorted(chosen["pids"])
        )
        for pid in chosen["pids"]:
            os.kill(pid, signal.SIGCONT)
