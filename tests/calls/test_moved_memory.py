"""Arrays and tensors that are given other memory while a call or a window uses them."""

import importlib.util
import mmap
import threading
import weakref

import numpy as np
import pytest
from harness import SHM
from polling import eventually

import coterie

LENGTH = 100_000  # Too long to be sent before it is received.

REBINDINGS = {
    "data": lambda t: setattr(t, "data", t.new_full(t.shape, 3)),
    "set_": lambda t: t.set_(t.new_full(t.shape, 3)),
}
MOVES = {
    "resize_": lambda t: t.resize_(2 * len(t)),
    "storage": lambda t: t.untyped_storage().resize_(2 * t.untyped_storage().nbytes()),
    "share_memory_": lambda t: t.share_memory_(),
}
WAYS = REBINDINGS | MOVES | {"freed": lambda t: t.untyped_storage().resize_(0)}


def move(torch, how, tensor):
    """Returns a check of tensors that would take the old memory, were it freed."""
    WAYS[how](tensor)
    others = [torch.full((LENGTH,), -1.0) for _ in range(4)]
    return lambda: all(bool((each == -1).all()) for each in others)


def values(tensor):
    return tensor[:LENGTH].unique().tolist()


def inputs_are_read_as_they_were(world, torch):
    for how in WAYS:
        x = torch.full((LENGTH,), 7.0)
        if world.rank == 0:
            win = world.window(np.zeros(0, "f4"))
            handle = world.publish(how, x, copy=False)
            works = [world.send(x, 1, async_op=True), world.send(x[:], 1, async_op=True)]
            works.append(world.all_reduce(x, async_op=True))
            untouched = move(torch, how, x)
            world.send_object(None, 1, tag=1)
            assert [values(works[2].wait()), works[0].wait(), works[1].wait()] == [[14], None, None]
            handle.wait()
            assert untouched()
        else:
            win = world.window(np.zeros(0, "f4"))
            world.recv_object(0, tag=1)
            got = [world.recv(0), world.recv(0), *world.fetch([(0, how)]), world.all_reduce(x) / 2]
            assert list(map(values, got)) == [[7]] * 4, how
        win.close()


def results_follow_a_storage_and_spare_a_new_one(world, torch):
    calls = [
        lambda out, **k: world.all_reduce(torch.full((LENGTH,), 3.5), out=out, **k),
        lambda out, **k: world.broadcast(torch.full((LENGTH,), 7.0), root=1, out=out, **k),
    ]
    for how in WAYS:
        for call, step in [(calls[0], 1), (calls[1], 1), (calls[0], 2)]:
            out = torch.zeros(step * LENGTH)[::step].detach()
            if world.rank == 1:
                world.recv(0)
                call(None)
                continue
            work = call(out, async_op=True)
            untouched = move(torch, "storage" if (how, step) == ("resize_", 2) else how, out)
            world.send(0, 1)
            result = work.wait()
            assert values(result) == [7] and untouched(), how
            assert (result is out) == (how in MOVES), how
            assert how not in REBINDINGS or values(out) == [3]


def another_thread_may_move_the_tensor_of_a_blocking_call(world, torch):
    for _ in range(2):  # The second call is remembered.
        x = torch.full((LENGTH,), 3.5)
        if world.rank == 0:
            calls = world.stats()["calls"]["all_reduce"]

            def share(x=x, calls=calls):
                eventually(lambda: world.stats()["calls"]["all_reduce"] != calls)
                x.share_memory_()
                world.send(0, 1)

            threading.Thread(target=share).start()
        else:
            world.recv(0)
        assert world.all_reduce(x, out=x) is x
        assert values(x) == [7]


def a_window_keeps_its_memory_and_tells_its_owner(world, torch):
    calls = [
        lambda win: win.put(1, 0),
        lambda win: win.get(torch.empty(1), 1),
        lambda win: win.wait_notify(0),
        lambda win: win.batch(0),
        lambda win: win.fetch_add(1, 0),
        lambda win: win.close(),
    ]
    cases = [(how, call, False) for how, call in zip(WAYS, calls, strict=True)]
    for how, call, as_array in [*cases, ("share_memory_", calls[0], True)]:
        t = torch.full((LENGTH,), 7.0)
        win = world.window(t.numpy() if as_array else t)
        untouched = move(torch, how, t) if world.rank == 1 else lambda: True
        world.barrier()
        if world.rank == 0:
            assert values(win.get(torch.empty(LENGTH), 1)) == [7]
            win.put(torch.full((LENGTH,), 5.0), 1)
        world.barrier()
        assert untouched()
        if world.rank == 1:
            for each in (call, calls[0]):
                with pytest.raises(coterie.ClosedError, match=r"rank 1 .* other memory"):
                    each(win)
        world.barrier()
        with pytest.raises(coterie.ClosedError):
            win.put(1, 1)
        win.close()


def a_batch_is_refused_once_its_tensor_has_moved(world, torch):
    with world.window(torch.zeros(4)) as win:
        for how in WAYS:
            for verb in ("put", "get"):
                t, batch = torch.zeros(4), win.batch(1 - world.rank)
                getattr(batch, verb)(t)
                batch.submit().wait()
                WAYS[how](t)
                with pytest.raises(ValueError, match="make a new batch"):
                    batch.submit()
        world.barrier()


def tensors_are_left_as_they_were(world, torch):
    own, shared = torch.ones(4), torch.ones(4).share_memory_()
    address = shared.data_ptr()
    with world.window(own), world.window(shared) as win:
        assert not own.is_shared() and shared.is_shared()
        assert shared.share_memory_().data_ptr() == address
        win.stats()
    handle = world.publish("own", own, readers="any", copy=False)
    lazy = own._lazy_clone()
    handle.withdraw()
    world.all_reduce(lazy, out=lazy)
    assert (own.resize_(1000)[0], lazy[0]) == (1, 2)

    array = np.ones(4, "f4")
    t, memory = torch.from_numpy(array), weakref.ref(array)
    del array
    work = world.recv(world.rank, out=t, async_op=True)
    t.share_memory_()
    assert memory() is not None
    world.send(torch.zeros(4), world.rank)
    assert work.wait() is t and not t.any()
    eventually(lambda: memory() is None)

    for _ in range(2):
        short = torch.ones(4)
        short.untyped_storage().resize_(8)
        with pytest.raises(ValueError, match="beyond its storage"):
            world.all_reduce(short)
        world.all_reduce(torch.ones(4))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_tensors():
    def job(world):
        import torch

        inputs_are_read_as_they_were(world, torch)
        results_follow_a_storage_and_spare_a_new_one(world, torch)
        another_thread_may_move_the_tensor_of_a_blocking_call(world, torch)
        a_window_keeps_its_memory_and_tells_its_owner(world, torch)
        a_batch_is_refused_once_its_tensor_has_moved(world, torch)
        tensors_are_left_as_they_were(world, torch)

    SHM.run(job, 2, timeout=80)


def owners():
    """Arrays, each with what would free its memory."""
    own, base, raw, data = (
        np.zeros(LENGTH),
        np.zeros(LENGTH),
        bytearray(8 * LENGTH),
        bytearray(8 * LENGTH),
    )
    mapped = mmap.mmap(-1, 8 * LENGTH)
    return [
        (own, lambda: own.resize(2 * LENGTH, refcheck=False)),
        (memoryview(base[:]), lambda: base.resize(2 * LENGTH, refcheck=False)),
        (raw, raw.clear),
        (np.ndarray(LENGTH, float, data), data.clear),
        (np.ndarray(LENGTH, float, mapped), mapped.close),
    ]


def check_uses(start):
    """`start(array)` begins to use it, and returns what ends that."""
    for array, free in owners():
        end = start(array)
        with pytest.raises((ValueError, BufferError), match=r"resize|re-size|close"):
            free()
        end()
        free()


def test_arrays_and_buffers_cannot_be_freed_under_one_sided_calls():
    def job(world):
        check_uses(lambda array: world.window(array).close)
        check_uses(lambda array: world.publish("x", array, readers="any", copy=False).withdraw)

    SHM.run(job, 1)


def test_arrays_and_buffers_cannot_be_freed_under_a_groups_calls():
    def job(world):
        def receive(array):
            work = world.recv(world.rank, out=array, async_op=True)
            return lambda: (world.send(np.array(array), world.rank), work.wait())

        def reduce(array):
            calls = world.stats()["calls"].get("all_reduce")
            (thread := threading.Thread(target=world.all_reduce, args=(array,))).start()
            eventually(lambda: world.stats()["calls"].get("all_reduce") != calls)
            return lambda: (world.send(0, 1), thread.join())

        if world.rank == 0:
            check_uses(receive)
            check_uses(reduce)
        else:
            for array, _ in owners():
                world.recv(0)
                world.all_reduce(array)

    SHM.run(job, 2)
