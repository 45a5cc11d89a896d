"""Routes, refusals and failures, on the simulation, where they can be brought about."""

import logging.handlers
import sys
import threading

import numpy as np
import pytest
from faulting import die, twin
from gpu import simulated_arrays, simulation
from gpu.machines import (
    CALLS,
    NCCL,
    STAGED,
    Machine,
    Simulated,
    both_routes,
    everywhere,
    same,
    values,
)
from gpu.simulated_arrays import ByDlpack, ByInterface
from harness import MIXED, SHM, TRUSTED
from polling import eventually

import coterie
from coterie._calls import rounds
from coterie._cuda import devices, is_device
from coterie._gpu import doctor, routes
from coterie._native import health


def is_strict(world, kit):
    x = kit.put(np.ones(4))
    assert simulation.crashes_if_read(x.layout().address)
    with kit.other_stream():
        assert (x.get().view("u1") == simulation.SPOILED).all()  # No event orders this stream.
    same(kit, x, np.ones(4))


def test_the_simulation_catches_what_it_is_meant_to(tmp_path):
    STAGED.run(tmp_path, is_strict, 1)


def lacks_nccl(world, kit, how, reason):
    if world.rank == 1:
        setattr(kit.driver.library, *how)
    for _ in range(2):
        same(kit, world.all_reduce(kit.put([1, 2])), [3, 6])
    found = world.stats()["gpu"]
    assert found == {"route": "staged", "reason": reason, "calls": {"nccl": 0, "staged": 2}}
    eventually(lambda: all(each.aborted for each in kit.driver.library.communicators))
    return doctor.route(world)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        (("missing", True), "NCCL is missing on rank 1"),
        (("version", 22900), "the ranks have different releases of NCCL"),
        (("error", "no room"), "NCCL did not start on rank 1: NCCL failed: no room"),
    ],
)
def test_all_ranks_stage_if_one_cannot_use_nccl(how, reason, tmp_path):
    said = NCCL.run(tmp_path, lacks_nccl, 3, how, reason)[0]
    assert said.startswith("NCCL, if" if "start" in reason else f"staged, since {reason}")


def shares_in_part(world, kit):
    assert "gpu" not in world.stats()
    pair = world.split(world.rank // 2)
    for group in (world, pair):
        same(kit, group.all_reduce(kit.put([1])), [group.size])
    assert world.stats()["gpu"]["reason"] == "ranks 0 and 2 share a GPU"
    assert pair.stats()["gpu"]["route"] == "nccl"
    pair.close()
    assert [each.aborted for each in kit.driver.library.communicators] == [True]
    assert doctor.on_this_host().endswith("7: a simulated GPU\nNCCL 2.28.0")


def test_each_group_has_its_own_route(tmp_path):
    Machine(Simulated, 2).run(tmp_path, shares_in_part, 4)


def keeps_nccl_within_hosts(world, kit):
    records = logging.handlers.BufferingHandler(100)
    logging.getLogger("coterie").addHandler(records)
    host = world.split(world._planner.topology.host_number(world.rank))
    for group in (world, host):
        same(kit, group.all_reduce(kit.put([1])), [group.size])
    same(kit, world.subgroup([0, 1, 2]).all_reduce(kit.put([1])), [3])
    warnings = ["COTERIE_TRUST_NETWORK=1" in each.getMessage() for each in records.buffer]
    return world.stats()["gpu"]["route"], host.stats()["gpu"]["route"], warnings


def test_nccl_crosses_only_a_network_that_is_trusted(tmp_path):
    found = Machine(Simulated, 8, MIXED).run(tmp_path, keeps_nccl_within_hosts, 3)
    assert found == [("staged", "nccl", [True])] + [("staged", "nccl", [])] * 2
    (tmp_path / "again").mkdir()
    found = Machine(Simulated, 8, TRUSTED).run(tmp_path / "again", keeps_nccl_within_hosts, 3)
    assert found == [("nccl", "nccl", [])] * 3


def counts_rounds(world, kit):
    x, made, real = kit.put(np.ones((100, 6))), [], rounds.Turn
    for name in ("all_reduce", "message"):
        CALLS[name](world, x)

    class Turn:
        def __init__(self, *arguments):
            self._turn = real(*arguments)

        def __getattr__(self, name):
            made.extend([name] * (name in ("run", "start")))
            return getattr(self._turn, name)

    # However busy this machine is, no call then takes long enough for a roll call.
    rounds.Turn, routes.ABORT_DELAY, health.call_roll = Turn, 60, None
    counts = {}
    for name, call in CALLS.items():
        made.clear()
        call(world, x)
        counts[name] = len(made)
    return counts


def test_a_call_on_nccl_has_one_round_on_the_host(tmp_path):
    assert NCCL.run(tmp_path, counts_rounds, 2) == [dict.fromkeys(CALLS, 1)] * 2


def mismatches(world, kit):
    x, first = values(0, 4), world.rank == 0
    here = kit.put(x)
    cases = [
        lambda g: g.all_reduce(here if first else kit.put(x[:2])),
        lambda g: g.all_reduce(here, "sum" if first else "prod", async_op=True).wait(),
        lambda g: g.all_reduce(here if first else x),
        lambda g: g.all_gather(here) if first else g.all_reduce(here),
        lambda g: g.all_gather(here if first else x),
        lambda g: g.exchange({1: here} if first else {0: here}, [1] if first else []),
        lambda g: g.broadcast(here if first else None),
    ]
    for case in cases if world.size > 1 else ():
        with twin(world) as group, pytest.raises(coterie.MismatchError) as caught:
            case(group)
        assert "on a GPU" in caught.value.calls[0]
    assert world.size == 1 or "as x or out" in str(caught.value)


@everywhere
def test_calls_that_differ_are_a_mismatch(machine, tmp_path):
    machine.run(tmp_path, mismatches, 2)


def refusals(world, kit):
    x = kit.put(values(0, 4))
    elsewhere = kit.put(values(0, 4))
    elsewhere.ordinal = 7
    for error, words, call in [
        (TypeError, "out is not on a GPU", lambda: world.all_reduce(x, out=np.ones(4, "f4"))),
        (TypeError, "x is not on a GPU", lambda: world.all_reduce(np.ones(4, "f4"), out=x)),
        (TypeError, r"xs\[1\] is not on", lambda: world.all_reduce_many([x, np.ones(1)])),
        (TypeError, "on one GPU", lambda: world.all_reduce(x, out=elsewhere)),
        (TypeError, "not defined for float32", lambda: world.all_reduce(x, "band")),
        (TypeError, "out has dtype int64", lambda: world.all_gather(x, out=kit.put([1]))),
        (ValueError, r"out is float32\[2\]", lambda: world.all_reduce(x, out=x[:2])),
        (ValueError, r"result is float32\[8\]", lambda: world.all_gather(x, out=x)),
        (ValueError, "what arrived is", lambda: world.shift(x, periodic=True, out=x[:2])),
        (ValueError, "root is 5", lambda: world.broadcast(x, root=5)),
        (TypeError, "an out=", lambda: world.all_reduce(ByInterface(x))),
        (ValueError, "read-only", lambda: world.scan(ByInterface(x), out=ByInterface(x, True))),
    ]:
        with pytest.raises(error, match=words):
            call()
    with kit.other_stream(), pytest.raises(ValueError, match="CUDA graph"):
        simulated_arrays.current().capturing = True
        world.all_reduce(x)

    # The group is still usable, also for an array that has one protocol and nothing else.
    with kit.other_stream():
        total, given = kit.put(np.zeros(900)), kit.put(np.ones(900))
        out = ByInterface(total)
        assert world.all_reduce(ByInterface(given), out=out) is out
    same(kit, total, np.full(900, 2.0))


@both_routes
def test_bad_arguments_leave_the_group_usable(machine, tmp_path):
    machine.run(tmp_path, refusals, 2)


def overlaps(world, kit):
    x, gate = kit.put(np.ones(600)), threading.Event()
    same(kit, world.all_reduce(x), np.full(600, 2.0))
    kit.stall(gate.is_set)
    works = [world.all_gather(x, async_op=True), world.all_reduce(x, async_op=True)]
    world.barrier()
    assert len(simulation.unfinished) == 2 and not any(work.done() for work in works)
    gate.set()
    same(kit, works[0].wait(), np.ones(1200))
    same(kit, works[1].wait(), np.full(600, 2.0))


def test_calls_in_the_background_are_launched_without_waiting_for_the_gpu(tmp_path):
    NCCL.run(tmp_path, overlaps, 2)


def pins_little(world, kit):
    x = kit.put(np.ones(20_000))
    for _ in range(3):
        same(kit, world.all_reduce(x), np.full(20_000, 2.0))
        eventually(lambda: len(devices.device(0)._spare[4096]) == 6)
    assert simulation.memory.pinned == 6 * 4096


def test_staging_pins_a_few_chunks_and_uses_them_again(tmp_path):
    STAGED.run(tmp_path, pins_little, 2)


def stuck_stream(world, kit, in_background):
    x = kit.put(np.ones(600))
    world.all_reduce(x)
    kit.get(x)
    if world.rank == 1:
        kit.stall(lambda: False)
    with pytest.raises(coterie.DeadlineError, match=r"all_reduce\(float64") as caught:
        outcome = world.all_reduce(x, timeout=1 if world.rank == 1 else 5, async_op=in_background)
        if in_background:
            outcome.wait()
    assert caught.value.ranks == [1]
    eventually(lambda: all(each.aborted for each in kit.driver.library.communicators))


@pytest.mark.parametrize(
    ("machine", "in_background"), [(NCCL, False), (NCCL, True), (STAGED, False)]
)
def test_a_deadline_names_the_rank_whose_gpu_is_behind(machine, in_background, tmp_path):
    machine.run(tmp_path, stuck_stream, 2, in_background)


def loses_a_peer(world, kit):
    x = kit.put(np.ones(600))
    same(kit, world.all_reduce(x), np.full(600, 3.0))
    world.barrier()
    if world.rank == 2:
        kit.stall(die)  # Once its work has been launched.
    with pytest.raises(coterie.PeerLostError) as caught:
        world.all_reduce(x, out=x)
    kit.get(x)  # The abort frees the stream.
    return caught.value.ranks


def test_a_lost_peer_aborts_the_work_on_the_gpu(tmp_path):
    outcomes = NCCL.outcomes(tmp_path, loses_a_peer, 3)
    assert [each.value or each.trace for each in outcomes[:2]] == [[2], [2]]


def survives(world, kit):
    x = kit.put(np.ones(600))
    same(kit, world.all_reduce(x), np.full(600, 3.0))
    world.barrier()
    if world.rank == 2:
        die()
    with pytest.raises(coterie.PeerLostError):
        world.all_reduce(x)
    with world.shrink() as rest:
        same(kit, rest.all_reduce(x), np.full(600, 2.0))
        return rest.stats()["gpu"]["route"] == kit.route


@both_routes
def test_the_survivors_go_on(machine, tmp_path):
    outcomes = machine.outcomes(tmp_path, survives, 3)
    assert [each.value or each.trace for each in outcomes[:2]] == [True, True]


def fails_in_nccl(world, kit):
    x = kit.put(np.ones(600))
    kit.get(world.all_reduce(x))
    world.barrier()
    if world.rank == 1:
        kit.driver.library.error = "a cable fell out"
    with pytest.raises(coterie.CoterieError, match="a cable fell out"):
        world.all_reduce(x)
    eventually(lambda: kit.driver.library.communicators[0].aborted)


def test_an_error_of_nccl_reaches_all_ranks(tmp_path):
    NCCL.run(tmp_path, fails_in_nccl, 2)


def gives_up_a_message(world, kit):
    x = kit.put(np.ones(600))
    if world.rank == 2:
        with pytest.raises(coterie.DeadlineError) as caught:
            world.send(x, 1, timeout=0.05)
        assert caught.value.ranks == [1]
    world.barrier()
    if world.rank == 2:
        world.send(x * 2, 1)
    elif world.rank == 1:
        with pytest.raises(coterie.PeerLostError, match="broke off") as caught:
            world.recv(2, out=x)
        assert caught.value.ranks == [2]
        with pytest.raises(coterie.DeadlineError):
            world.recv(0, out=x, timeout=0.05)
        world.probe(2)
        same(kit, world.recv(2, out=x, timeout=0.001), np.full(600, 2.0))
    world.barrier()


@both_routes
def test_a_send_that_times_out_breaks_nothing_else(machine, tmp_path):
    machine.run(tmp_path, gives_up_a_message, 3)


def has_no_cuda(world, folder):
    if world.rank == 0:
        kit = Simulated(folder, 0)
        for length in (4, 20_000):
            world.send(kit.put(np.arange(length)), 1)
        return
    sys.modules["cuda"] = sys.modules["cuda.bindings"] = None
    for length in (4, 20_000):
        np.testing.assert_array_equal(world.recv(0), np.arange(length), strict=True)
    alone, x = world.subgroup([1]), ByDlpack.empty((4,), "f4")
    for call in (alone.all_reduce, alone.all_gather, lambda x: alone.publish("x", x)):
        for array in (x, ByInterface(x)):
            with pytest.raises(TypeError, match=r"on a GPU.*pip install '\.\[cuda\]'"):
                call(array)
    x.__dlpack_device__ = lambda: (10, 0)  # ROCm
    assert not is_device(x)
    with pytest.raises(TypeError, match=r"NVIDIA.*\.\[cuda\]"):
        alone.all_reduce(x)


def test_without_the_extra_errors_say_what_to_install(tmp_path):
    SHM.run(has_no_cuda, 2, tmp_path)
