import math

import numpy as np
import pytest
from harness import reserved_port
from meetings import checked_init, total, values
from sockets_of import descriptors

import coterie
from coterie._bootstrap import sockets

BAD_ADDRESSES = [
    *["", "localhost", "localhost:", ":80", "localhost:0", "localhost:65536", "localhost:http"],
    *["localhost:-1", "tcp://localhost:80", "::1", "[]:80", "[::1:80", "a b:80", "a..b:80"],
    *["a\0:80", "x" * 64 + ":80", "[fe80::1%lo]:80"],
]


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"rank": None}, ValueError, "all of rank, size and address"),
        ({"size": None}, ValueError, "all of rank, size and address"),
        ({"address": None}, ValueError, "all of rank, size and address"),
        ({"rank": 2}, ValueError, "rank is 2"),
        ({"rank": -1}, ValueError, "rank is -1"),
        ({"rank": "0"}, TypeError, "rank must be an integer"),
        ({"rank": True}, TypeError, "rank must be an integer"),
        ({"rank": np.arange(2)}, TypeError, "rank must be an integer"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"size": 0}, ValueError, "size must be"),
        ({"size": 10**12}, ValueError, "size must be"),
        ({"address": ("localhost", 80)}, TypeError, "address must be a string"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": math.nan}, ValueError, "timeout"),
        ({"timeout": "5"}, TypeError, "timeout"),
        ({"transport": "udp"}, ValueError, "use one of auto, shm, tcp"),
        ({"token": 1234}, TypeError, "token must be a string"),
        ({"token": 1234, "size": 1}, TypeError, "token must be a string"),
        ({"token": " \n"}, coterie.AuthError, "token is empty"),
    ],
)
def test_a_bad_argument_is_refused(job, changes, kind, words):
    with pytest.raises(kind, match=words):
        coterie.init(**job.options(0, 2, timeout=1) | changes)


@pytest.mark.parametrize("address", BAD_ADDRESSES)
def test_a_bad_address_is_refused(address):
    with pytest.raises(ValueError, match="address"):
        coterie.init(rank=0, size=1, address=address)


@pytest.mark.parametrize(
    ("address", "host"),
    [
        (" node-1.cluster.:80\n", "node-1.cluster."),
        ("my_service:80", "my_service"),
        ("[::1]:80", "::1"),
        ("::1:80", "::1"),
        ("LocalHost.localdomain:80", "localhost"),
    ],
)
def test_spellings_of_an_address(address, host):
    assert sockets.parse_address(address) == (host, 80)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("COTERIE_TIMEOUT", "10s"),
        ("COTERIE_TIMEOUT", "-1"),
        ("COTERIE_TIMEOUT", "nan"),
        ("COTERIE_TRANSPORT", "gloo"),
        ("COTERIE_INTERFACE", "nowhere0"),
        ("COTERIE_LOG", "loud"),
    ],
)
def test_a_bad_setting_is_named_with_its_value(job, name, value):
    error = job.rank(0, 2, timeout=None, env={name: value}).error(ValueError)
    assert name in str(error) and repr(value) in str(error)


def test_settings_apply_unless_an_argument_overrules_them(job):
    def look(world):
        return world.stats()["peers"][1 - world.rank]["transport"], world._timeout

    env = {"COTERIE_TRANSPORT": " TCP ", "COTERIE_TIMEOUT": "inf", "COTERIE_TOKEN": job.token}
    by_setting = job.ranks(2, look, env=env, timeout=None, token=None)
    assert values(by_setting) == [("tcp", math.inf)] * 2
    by_argument = [
        job.rank(r, 2, look, env=env | {"COTERIE_TOKEN": r}, transport="shm") for r in (0, 1)
    ]
    assert values(by_argument) == [("shm", 30)] * 2
    empty = dict.fromkeys([*env, "COTERIE_INTERFACE", "COTERIE_LOG"], "")
    assert values(job.ranks(2, look, env=empty, timeout=None)) == [("shm", 600)] * 2


def test_without_a_launcher_the_world_has_one_rank_and_no_socket(job, tmp_path):
    def alone():
        before = set(descriptors())
        world = coterie.world()
        assert coterie.init() is world
        assert not [each for each in set(descriptors()) - before if each.startswith("socket")]
        return world.rank, world.size, total(world)

    assert job.start(alone, env={"HOME": tmp_path}).value() == (0, 1, 1)
    assert not list(tmp_path.iterdir())


def launcher(job, rank):
    variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.port}
    return variables | {"COTERIE_TOKEN": job.token}


def test_a_bare_init_gives_the_same_world_until_it_is_closed(job):
    def repeat():
        first = coterie.init(timeout=20)
        assert coterie.init() is coterie.init(timeout=20) is coterie.world() is first
        for change in ({"timeout": 5}, {"transport": "tcp"}):
            with pytest.raises(ValueError, match="exists already"):
                coterie.init(**change)
        first.close()
        with pytest.raises(coterie.ClosedError):
            coterie.world().barrier()
        second = coterie.init(transport="tcp")
        assert second is coterie.world() is not first
        return total(second)

    assert values([job.start(repeat, env=launcher(job, rank)) for rank in (0, 1)]) == [3, 3]


def test_threads_that_ask_for_the_world_at_once_get_one(job):
    def race():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(4) as pool:
            (world,) = set(pool.map(lambda _: coterie.world(), range(4)))
        return total(world)

    assert values([job.start(race, env=launcher(job, rank)) for rank in (0, 1)]) == [3, 3]


def test_a_bare_init_can_be_tried_again(job):
    def retry():
        with pytest.raises(coterie.DeadlineError):
            checked_init(timeout=0.05)
        yield
        return total(coterie.init())

    first = job.start(retry, env=launcher(job, 0))
    first.value()
    first.resume()
    assert values([first, job.rank(1, 2)]) == [3, 3]


def test_several_worlds_live_in_one_process_and_end_separately(job):
    def several(options, other_address):
        main = coterie.init()
        flipped = coterie.init(**options | {"rank": 1 - main.rank, "address": other_address})
        third = coterie.init(**options | {"transport": "tcp"})
        assert coterie.world() is main
        works = [w.all_gather(main.rank, async_op=True) for w in (main, flipped, third)]
        orders = [list(work.wait()) for work in works]
        main.barrier()
        flipped.abort("enough")
        main.close()
        return orders, total(third)

    with reserved_port() as port:
        other = f"localhost:{port}"
        ranks = [job.start(several, job.options(r, 2), other, env=launcher(job, r)) for r in (0, 1)]
        assert values(ranks) == [([[0, 1], [1, 0], [0, 1]], 3)] * 2


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_one_address_serves_world_after_world_with_any_rank_0(job, transport):
    def again(options):
        coterie.init(rank=0, size=1).close()  # The memory behind Group.empty stays, for all worlds.
        before = descriptors()
        for turn in range(7):
            with coterie.init(**options | {"rank": (options["rank"] + turn) % 3}) as world:
                assert world.all_reduce(turn) == 3 * turn
        return len(descriptors()) - len(before)

    ranks = [job.start(again, job.options(r, 3, transport=transport)) for r in range(3)]
    assert values(ranks) == [0, 0, 0]


def test_ranks_can_be_threads_of_one_process_with_a_default_socket_timeout(job):
    def threads(options):
        import socket
        from concurrent.futures import ThreadPoolExecutor

        def rank(each):
            with coterie.init(**each) as world:
                return total(world)

        socket.setdefaulttimeout(0.01)
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(rank, options))

    options = [job.options(np.int64(rank), np.int32(3)) for rank in range(3)]
    assert job.start(threads, options).value() == [6, 6, 6]
