"""Signals, failures, and that nothing is left behind."""

import os
import re
import signal

import pytest
from faulting import state_of
from launch.watching import BREED, alive, numbers, read_lines
from polling import eventually

STUBBORN = """
    for name in ["SIGINT", "SIGTERM"]:
        signal.signal(signal.Signals[name], lambda number, _: print("no"))
    print("ready")
    time.sleep(100)
"""


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"])
def test_signals_reach_each_rank_once(launch, stop):
    source = f"""
        numbers = [signal.SIGUSR1, signal.SIGUSR2, signal.{stop}]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready")
        for _ in numbers:
            print(signal.sigwait(numbers).name)
        print(signal.sigpending())
    """
    launcher = launch(source, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    read_lines(launcher, 2)
    for name in ["SIGUSR1", "SIGUSR2"]:
        launcher.send_signal(signal.Signals[name])
        assert sorted(read_lines(launcher, 2).splitlines()) == [f"[0] {name}", f"[1] {name}"]
    launcher.send_signal(signal.Signals[stop])
    out, err = launcher.communicate()
    assert sorted(out.splitlines()) == [f"[{r}] {word}" for r in "01" for word in (stop, "set()")]
    assert (launcher.returncode, err) == (0, "")


def test_nohup_is_respected(launch):
    source = "print('ready'); print(input())"
    launcher = launch(source, 1, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    read_lines(launcher, 1)
    launcher.send_signal(signal.SIGHUP)
    assert launcher.communicate("still here\n") == ("[0] still here\n", "")


def test_ranks_that_ignore_a_stop_are_killed(launch):
    launcher = launch(STUBBORN, 2, ["--grace", "0.2"])
    read_lines(launcher, 2)
    launcher.terminate()
    assert launcher.communicate()[1].splitlines() == [
        "coterie: stopped by SIGTERM",
        "coterie: killed ranks 0 and 1, which did not stop when asked",
    ]
    assert launcher.returncode == 143


def test_a_second_interrupt_ends_the_grace(launch):
    launcher = launch(STUBBORN, 1, ["--grace", "inf"])
    for _ in range(2):
        read_lines(launcher, 1)
        launcher.send_signal(signal.SIGINT)
    assert launcher.wait(30) == 130


def test_suspending_the_launcher_suspends_the_ranks(launch):
    launcher = launch("print(os.getpid()); time.sleep(100)")
    pids = [launcher.pid, *numbers(read_lines(launcher, 2))]
    launcher.send_signal(signal.SIGTSTP)
    eventually(lambda: all(state_of(pid) == "T" for pid in pids))
    launcher.send_signal(signal.SIGCONT)
    eventually(lambda: all(state_of(pid) == "S" for pid in pids))


def test_a_failure_is_named_and_the_rest_are_stopped(run):
    source = """
        if os.environ["RANK"] == "1":
            sys.exit(7)
        time.sleep(100)
    """
    job = run(source, 3)
    assert job.returncode == 7
    assert re.fullmatch(
        r"coterie: rank 1 \(pid \d+\) exited with status 7\ncoterie: stopped ranks 0 and 2\n",
        job.stderr,
    )


def test_descendants_end_with_a_job_that_succeeds(run):
    job = run(BREED + "breed()")
    assert job.returncode == 0
    assert len(numbers(job.stdout)) == 10
    assert not alive(numbers(job.stdout))


def test_descendants_end_when_the_launcher_is_killed(launch):
    launcher = launch(BREED + "breed(); time.sleep(100)")
    pids = numbers(read_lines(launcher, 2))
    assert len(alive(pids)) == 10
    os.kill(pids[1], signal.SIGSTOP)
    launcher.kill()
    eventually(lambda: not alive(pids))


def test_the_reaper_outlasts_a_signal_to_every_process(launch):
    launcher = launch("print(os.getppid()); print(input())", 1)
    os.kill(*numbers(read_lines(launcher, 1)), signal.SIGTERM)
    assert launcher.communicate("still here\n") == ("[0] still here\n", "")


def test_ranks_end_when_the_reaper_is_killed(launch):
    source = """
        import subprocess
        print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
        time.sleep(100)
    """
    launcher = launch(source)
    pids = numbers(read_lines(launcher, 2))
    os.kill(pids[0], signal.SIGKILL)
    assert launcher.wait(30) == 137
    eventually(lambda: not alive(pids))
