"""What `coterie run` accepts, and what its ranks start with."""

import json
import os
import re

import pytest

from coterie._system.cores import usable_cores

THREADS = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]


def environments(run, n, **given):
    env = {name: value for name, value in os.environ.items() if name not in THREADS} | given
    job = run("import json; print(json.dumps(dict(os.environ)))", n, env=env)
    return [json.loads(line[4:]) for line in sorted(job.stdout.splitlines())]


def test_environment(run):
    envs = environments(run, 2, RANK="7", COTERIE_TOKEN="old", MKL_NUM_THREADS="5")
    for rank, env in enumerate(envs):
        assert env["RANK"] == env["LOCAL_RANK"] == str(rank)
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "2"
        assert env["MASTER_ADDR"] == "127.0.0.1"
        assert [env[name] for name in THREADS] == [str(max(1, usable_cores() // 2))] * 2 + ["5"]
    assert envs[0]["MASTER_PORT"] == envs[1]["MASTER_PORT"]
    assert envs[0]["COTERIE_TOKEN"] == envs[1]["COTERIE_TOKEN"] != "old"

    [other] = environments(run, 1, OMP_NUM_THREADS="3")
    assert [other.get(name) for name in THREADS] == ["3", None, None]
    assert other["COTERIE_TOKEN"] != envs[0]["COTERIE_TOKEN"]


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"]])
def test_arguments_pass_untouched(run, target):
    args = ["-n", "9", "--help", "--", "-m", "two words", "", "--bind", *["x" * 1000] * 400]
    job = run("print(__name__, sys.argv[1:])", 1, args=[*target, *args])
    assert (job.returncode, job.stdout, job.stderr) == (0, f"[0] __main__ {args}\n", "")


@pytest.mark.parametrize(
    ("n", "script", "words"), [(2, "no.py", "no.py"), (0, "main.py", "--ranks")]
)
def test_bad_usage_starts_nothing(run, n, script, words):
    job = run("print('started')", n, args=[script])
    assert (job.returncode, job.stdout) == (2, "")
    assert words in job.stderr


def test_version(python, tmp_path):
    (tmp_path / "coterie-9.8.dist-info").mkdir()
    (tmp_path / "coterie-9.8.dist-info/METADATA").write_text("Name: coterie\nVersion: 9.8\n")
    out, _ = python("", "-m", "coterie", "--version").communicate()
    assert out == "coterie 9.8\n"


def test_stdin_goes_to_rank_0(run):
    job = run("print(repr(sys.stdin.read()))", input="hello")
    assert sorted(job.stdout.splitlines()) == ["[0] 'hello'", "[1] ''"]


def test_closed_standard_streams(run):
    source = "print('lost'); print(repr(sys.stdin.read()), file=sys.stderr)"
    job = run(source, 1, preexec_fn=lambda: (os.close(0), os.close(1)))
    assert (job.returncode, job.stderr) == (0, "[0] ''\n")


def test_running_out_of_descriptors_is_explained(python):
    source = """
        import resource
        from coterie._launch.script import run_script
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        sys.exit(run_script(["-c", "import time; time.sleep(100)"], 50))
    """
    launcher = python(source, "main.py")
    assert re.fullmatch("coterie: could not run 50 ranks: .*open files.*\n", launcher.stderr.read())
    assert launcher.wait() == 1


def test_only_the_rank_itself_has_the_launcher_socket(run):
    source = """
        import select
        if os.environ["RANK"] == "1":
            sys.exit()
        PROBE = "from coterie._bootstrap import launcher_socket as s; print('child', s.current())"
        os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-c", PROBE])
        from coterie._bootstrap import launcher_socket
        link = launcher_socket.current()
        if os.fork() == 0:
            print("fork", launcher_socket.current(), link.fileno(), link.departed())
            os._exit(0)
        os.wait()
        select.select([link], [], [])
        print(link.departed())
    """
    assert run(source).stdout.splitlines() == [
        "[0] child None",
        "[0] fork None -1 {}",
        "[0] {1: 'exited with status 0'}",
    ]
