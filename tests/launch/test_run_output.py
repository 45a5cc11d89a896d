import fcntl
import os
import pty
import signal
import subprocess
import termios

from launch.watching import read_lines, read_until

from coterie._launch.sinks import Sink


def test_lines_stay_whole(run):
    source = """
        digit = os.environ["RANK"]
        for length in [0, 1, 100, 5000, 3_000_000] + [70] * 200:
            sys.stdout.write(digit * (length // 2))
            os.sched_yield()
            print(digit * (length - length // 2))
        print("to stderr", file=sys.stderr)
    """
    job = run(source, 3)
    lines = job.stdout.splitlines()
    assert len(lines) == 3 * 205
    for rank in "012":
        expected = [f"[{rank}] {rank * n}" for n in [0, 1, 100, 5000, 3_000_000] + [70] * 200]
        assert [line for line in lines if line[1] == rank] == expected
    assert sorted(job.stderr.splitlines()) == [f"[{rank}] to stderr" for rank in range(3)]


def test_odd_bytes_progress_bars_and_a_last_line_without_newline(run):
    job = run(r"os.write(1, b'\xff\x00\x0c\r\n10%\r20%\r\nend')", 1, text=False)
    assert job.stdout == b"[0] \xff\x00\x0c\r\n[0] 10%\r[0] 20%\r\n[0] end\n"


def test_a_progress_bar_shows_before_its_line_ends(launch):
    launcher = launch(r"print('10%\r20%', end=''); time.sleep(100)", 1)
    assert read_until(launcher.stdout.fileno(), b"\r") == b"[0] 10%\r"


def test_another_rank_never_continues_an_unfinished_line():
    written = []
    sink = Sink(written.append)
    for writer, data in [
        ("a", b"10%\r"),
        ("b", b"hi\n"),
        ("a", b"20"),
        ("a", b"%\r"),
        ("a", b"\n"),
    ]:
        sink.write(writer, writer.encode() + b": ", data)
    assert b"".join(written) == b"a: 10%\r\nb: hi\na: 20%\r\n"


def test_streams_into_one_file_keep_their_order(run):
    source = "for i in range(200): print(i, file=[sys.stdout, sys.stderr][i % 2])"
    job = run(source, 1, stderr=subprocess.STDOUT)
    assert job.stdout.splitlines() == [f"[0] {i}" for i in range(200)]


def test_a_non_blocking_stdout_loses_nothing(run):
    job = run("print('x' * 2_000_000)", 1, preexec_fn=lambda: os.set_blocking(1, False))
    assert job.stdout == f"[0] {'x' * 2_000_000}\n"


def test_a_reader_that_leaves_ends_the_job(launch):
    launcher = launch("while True: print('more')")
    read_lines(launcher, 1)
    launcher.stdout.close()
    assert launcher.wait(30) != 0
    err = launcher.stderr.read()
    assert "BrokenPipeError" in err
    assert all(line.startswith(("[", "coterie: ")) for line in err.splitlines())


def test_a_reader_that_stalls_does_not_block_a_stop(launch):
    source = """
        print("x" * 1_000_000)
        print("y", end="")
        time.sleep(100)
    """
    launcher = launch(source, 1, ["--grace", "0.2"])
    read_until(launcher.stdout.fileno(), b"x")
    launcher.terminate()
    assert launcher.wait(30) == 128 + signal.SIGTERM


def test_a_prompt_and_its_answer_on_a_terminal(launch):
    ours, theirs = pty.openpty()
    source = """
        if os.environ["RANK"] == "0":
            print("hello", input("name? "))
        time.sleep(100)
    """
    launcher = launch(
        source,
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
    )
    try:
        assert read_until(ours, b"? ") == b"[0] name? "
        os.write(ours, b"Ada\n")
        read_until(ours, b"hello Ada")
        os.write(ours, b"\x03")
        assert b"[0] KeyboardInterrupt" in read_until(ours, b"coterie: stopped by SIGINT")
        assert launcher.wait(30) == 130
    finally:
        os.close(ours)
        os.close(theirs)
