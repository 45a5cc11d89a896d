import netns
import pytest
from jobs import COTERIE_RUN, ONCE, TWICE, Mpi, census


def test_two_jobs_start_at_once_on_one_host_with_no_port(jobs, mpi):
    """Each job's rank 1 holds back until the other job's rank 0 is at its rendezvous address."""
    source = """
        info = find_rank_info()
        if info.rank == 0:
            with info.address.listen() as listener:
                assert listener.family == socket.AF_UNIX
                pathlib.Path(sys.argv[1]).touch()
                await_file(sys.argv[2])
        for _ in range(2):
            with coterie.init() as world:
                census(world)
                assert world.all_gather_object(sys.argv[1]) == [sys.argv[1]] * 2
        assert "mpi4py" not in sys.modules
    """
    program = jobs.program(source)
    jobs.finish(*[jobs.start(*mpi.on_one_host(2), *program.command, *n) for n in ("ab", "ba")])
    assert program.said() == census(mpi.name, 2, times=4)


def test_several_hosts_and_init_after_close(jobs, mpi, hosts):
    program = jobs.program(TWICE)
    slots = {hosts[0]: 2, hosts[1]: 1}
    jobs.run(*mpi.across(jobs.folder, slots), *program.command, host=hosts[0])
    assert program.said() == census(mpi.name, 2, 1, times=2)


def test_an_address_that_every_host_has_is_passed_over(jobs, mpi):
    """Docker's bridge is like that. Here it comes before the interface that works."""
    with netns.Network(2, interfaces=2) as network:
        for host in network.hosts:
            host.shell("ip address flush dev eth0; ip address add 172.17.0.1/16 dev eth0")
        near, far = network.hosts
        program = jobs.program(ONCE)
        command = mpi.across(jobs.folder, {near: 2, far: 1})
        if mpi.name == "mpich":
            command[1:1] = ["-iface", "eth1"]
        jobs.run(*command, *program.command, host=near)
    assert program.said() == census(mpi.name, 2, 1)


@pytest.mark.parametrize("first", ["coterie.init()", "from mpi4py import MPI"])
def test_mpi4py_works_beside_it(jobs, mpi, hosts, first):
    source = f"""
        {first}
        from mpi4py import MPI
        for _ in range(2):
            with coterie.init() as world:
                assert MPI.COMM_WORLD.allgather(world.rank) == [0, 1]
                census(world)
    """
    program = jobs.program(source)
    command = mpi.across(jobs.folder, dict.fromkeys(hosts, 1))
    jobs.run(*command, *program.command, host=hosts[0], env=mpi.mpi4py)
    assert program.said() == census(mpi.name, 1, 1, times=2)


def test_open_mpi_never_sees_a_ranks_helper_hang_up(jobs, hosts):
    """Its daemon may take that for the rank's death, and then MPI_Init hangs now and then."""
    source = """
        port = int(os.environ["PMIX_SERVER_URI2"].rpartition(":")[2])
        for _ in range(2):
            coterie.init().close()
            rows = [line.split() for line in open("/proc/net/tcp")][1:]
            say(sum(row[2].endswith(f":{port:04X}") and row[3] == "01" for row in rows))
    """
    program = jobs.program(source)
    command = Mpi("openmpi").across(jobs.folder, dict.fromkeys(hosts, 1))
    jobs.run(*command, *program.command, host=hosts[0])
    assert program.said() == [[1]] * 4


def test_waiting_for_rank_0_ends_at_the_deadline_or_at_ctrl_c(jobs, mpi, hosts):
    source = """
        import threading
        if find_rank_info().rank == 1:
            try:
                coterie.init(timeout=0.3)
            except coterie.DeadlineError as error:
                say("deadline", error.ranks)
            sent = []
            def interrupt():
                sent.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                threading.Timer(0.2, interrupt).start()
                coterie.init()
            except KeyboardInterrupt:
                say("interrupted", time.monotonic() - sent[0] < 1)
            pathlib.Path("go").touch()
        await_file("go")
        assert coterie.init().all_reduce(1) == 2
    """
    program = jobs.program(source)
    jobs.run(*mpi.across(jobs.folder, dict.fromkeys(hosts, 1)), *program.command, host=hosts[0])
    assert program.said() == [["deadline", [0]], ["interrupted", True]]


def test_coterie_run_under_mpiexec(jobs, mpi):
    program = jobs.program(ONCE)
    jobs.run(*mpi.on_one_host(2), *COTERIE_RUN, 2, program.path)
    assert program.said() == census("coterie", 2, times=2)


def test_mpiexec_under_coterie_run(jobs, mpi):
    inner = jobs.program(ONCE)
    command = [*map(str, mpi.on_one_host(2)), *inner.command]
    outer = jobs.program(f"subprocess.run({command}, check=True)", "outer")
    jobs.run(*COTERIE_RUN, 1, outer.path)
    assert inner.said() == census(mpi.name, 2)
