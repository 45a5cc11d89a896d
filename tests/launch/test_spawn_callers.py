"""`spawn` from scripts, the REPL and a notebook, and what happens when those end."""

import os
import pty
import signal
import sys

from jupyter_client.manager import KernelManager
from launch.watching import BREED, alive, numbers, read_lines, read_until
from polling import eventually


def test_a_script_without_a_main_guard(python):
    source = """
        import dataclasses, socket, coterie
        socket.setdefaulttimeout(0.001)
        print("once")
        unit = "m"

        @dataclasses.dataclass
        class Length:
            value: int
            def words(self):
                return f"{self.value} {unit}"

        results = coterie.spawn(lambda world: Length(world.all_reduce(1)), 2)
        unit = "km"
        print(results == [Length(2)] * 2, results[0].words())
    """
    assert python(source, "main.py").communicate() == ("once\nTrue 2 km\n", "")


def test_a_module_that_spawns_when_imported_does_not_multiply(python):
    source = """
        import coterie
        def work(world): pass
        coterie.spawn(work, 1)
    """
    _, err = python(source, "-c", "import main").communicate()
    assert "would start ranks without end" in err


def test_the_repl(python):
    ours, theirs = pty.openpty()
    terminal = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    repl = python("", "-q", env=os.environ | {"PYTHON_BASIC_REPL": "1"}, **terminal)

    def enter(line):
        os.write(ours, line + b"\n")
        return read_until(ours, b">>> ")

    try:
        read_until(ours, b">>> ")
        enter(b"import coterie, time; k = 20")
        os.write(ours, b"coterie.spawn(lambda w: (print(k * 111), time.sleep(100)), 1)\n")
        read_until(ours, b"2220")
        repl.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in read_until(ours, b">>> ")
        assert b"[40, 40]" in enter(b"coterie.spawn(lambda w: w.all_reduce(k), 2)")
    finally:
        os.close(ours)
        os.close(theirs)


def test_a_notebook(tmp_path, monkeypatch):
    for name in ["IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"]:
        monkeypatch.setenv(name, str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()

    def cell(code):
        """What the cell shows."""
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=60)
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        cell("import coterie\ndef work(w):\n    print('hi', w.rank)\n    return w.all_reduce(k)")
        shown = cell("k = 4; print(coterie.spawn(work, 2))")
        assert sorted(shown.splitlines()) == ["[8, 8]", "hi 0", "hi 1"]
        cell("def fail(w):\n    return {}['absent']")
        shown = cell("try: coterie.spawn(fail, 1)\nexcept Exception as e: print(e.traceback)")
        assert "return {}['absent']" in shown
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_an_interrupt_leaves_nothing(python):
    source = """
import coterie
def work(world):
    if world.rank:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        breed()
        time.sleep(100)
    finally:
        print("tidied")
try:
    coterie.spawn(work, 2)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    time.sleep(100)
"""
    parent = python(BREED + source, "main.py")
    pids = numbers(read_lines(parent, 2))
    parent.send_signal(signal.SIGINT)
    assert read_lines(parent, 2) == "tidied\ninterrupted\n"
    assert len(pids) == 10 and not alive(pids)


def test_killing_the_parent_leaves_nothing_though_its_fork_lives(python):
    source = """
import coterie, threading
threading.Thread(target=coterie.spawn, args=(lambda _: (breed(), time.sleep(100)), 2)).start()
input()
if os.fork() == 0:
    os.write(1, b"forked\\n")
    os.read(0, 1)
    os._exit(0)
"""
    parent = python(BREED + source, "main.py")
    pids = numbers(read_lines(parent, 2))
    print(file=parent.stdin, flush=True)
    assert read_lines(parent, 1) == "forked\n"
    assert len(alive(pids)) == 10
    parent.kill()
    eventually(lambda: not alive(pids))
