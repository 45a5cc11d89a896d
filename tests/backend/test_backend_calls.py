"""Every call of torch.distributed, against what one process computes from all ranks' inputs."""

import datetime
import functools
import gc
import itertools
import logging.handlers
import os
import pathlib
import re
import signal

import pytest
from harness import reserved_port
from torch_scenarios import TIMEOUT, Scenarios, premul_sum, single

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed import ReduceOp  # noqa: E402

import coterie.torch  # noqa: E402

SIZE = 3
scenario = Scenarios(SIZE)


def sample(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that every dtype reduces them exactly."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def samples(*shape, dtype=torch.float32):
    return [sample(rank, *shape, dtype=dtype) for rank in range(SIZE)]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def transposed(x):
    return x.T.contiguous().T


def waited(call, *args, **options):
    work = call(*args, **options, async_op=True)
    work.wait()
    assert work.is_completed() if isinstance(work, dist.Work) else work.done()


def through_future(call, *args, **options):
    work = call(*args, **options, async_op=True)
    (work.get_future() if isinstance(work, dist.Work) else work).wait()


def dropped(call, *args, **options):
    call(*args, **options, async_op=True)
    dist.barrier()


def behind_a_future(call, *args, **options):
    dist.barrier(async_op=True).get_future()
    waited(call, *args, **options)


def blocking(call, *args, **options):
    assert call(*args, **options) is None


WAYS = [blocking, waited, through_future, dropped, behind_a_future]
LAYOUTS = [torch.clone, transposed]


@scenario
def every_reduce_op(world, folder):
    def reducer(function):
        return lambda xs: functools.reduce(function, xs)

    def mean(xs):
        return torch.div(
            sum(xs), SIZE, rounding_mode=None if xs[0].is_floating_point() else "trunc"
        )

    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    reals, bits = [*floats, *integers, torch.bool], [*integers, torch.bool]
    cases = [
        (ReduceOp.SUM, reducer(torch.add), [*reals, torch.complex64]),
        (ReduceOp.PRODUCT, reducer(torch.mul), reals),
        (ReduceOp.MIN, reducer(torch.minimum), reals),
        (ReduceOp.MAX, reducer(torch.maximum), reals),
        (ReduceOp.AVG, mean, [*floats, torch.int64]),
        (ReduceOp.BAND, reducer(torch.bitwise_and), bits),
        (ReduceOp.BOR, reducer(torch.bitwise_or), bits),
        (ReduceOp.BXOR, reducer(torch.bitwise_xor), bits),
        (premul_sum(0.5), lambda xs: sum(xs) / 2, floats),
        (premul_sum(torch.tensor([2.0])), lambda xs: sum(xs) * 2, floats),
    ]
    rank = world.rank
    for op, reduce, dtypes in cases:
        for dtype, way, layout in itertools.product(dtypes, WAYS[:2], LAYOUTS):
            xs = samples(SIZE * 2, 5, dtype=dtype)
            total = reduce(xs)
            way(dist.all_reduce, x := layout(xs[rank]), op)
            same(x, total)
            way(dist.all_reduce_coalesced, pair := [layout(xs[rank]), xs[rank][0].clone()], op)
            same(pair, [total, total[0]])
            way(dist.reduce, x := layout(xs[rank]), 1, op)
            same(x, total if rank == 1 else xs[rank])
            way(single("reduce_scatter"), out := layout(xs[0][:2]), xs[rank], op)
            same(out, total.chunk(SIZE)[rank])
            same(xs[rank], sample(rank, SIZE * 2, 5, dtype=dtype))


@scenario
def every_collective_in_every_way(world, folder):
    rank = world.rank
    for way, layout, width in itertools.product(WAYS, LAYOUTS, (0, 4, 30_000)):
        xs = samples(SIZE, width)

        def blank(rows, layout=layout, width=width):
            return layout(torch.full((rows, width), 9.0))

        way(dist.all_reduce, x := layout(xs[rank]))
        same(x, sum(xs))
        way(dist.broadcast, x := layout(xs[rank]), 2)
        same(x, xs[2])
        way(single("all_gather"), out := blank(SIZE * SIZE), layout(xs[rank]))
        same(out, torch.cat(xs))
        way(dist.all_to_all_single, out := blank(SIZE), layout(xs[rank]))
        same(out, torch.stack([x[rank] for x in xs]))
        outs = [[blank(SIZE), blank(1)] for _ in xs]
        way(dist.all_gather_coalesced, outs, [xs[rank], xs[rank][:1]])
        same(outs, [[x, x[:1]] for x in xs])

        # Rank r has r rows, and sends (r + to) % 3 of its own to each.
        uneven = [x[:r] for r, x in enumerate(xs)]
        way(dist.all_gather, outs := [blank(r) for r in range(SIZE)], layout(uneven[rank]))
        same(outs, uneven)
        outs = [blank(r) for r in range(SIZE)] if rank == 1 else None
        way(dist.gather, layout(uneven[rank]), outs, 1)
        same(outs, uneven if rank == 1 else None)
        way(dist.scatter, out := blank(rank), uneven if rank == 2 else None, 2)
        same(out, uneven[rank])
        way(dist.reduce_scatter, out := blank(rank), [xs[rank][:r] for r in range(SIZE)])
        same(out, sum(xs)[:rank])
        rows = [[(by + to) % SIZE for to in range(SIZE)] for by in range(SIZE)]
        mine, expected = rows[rank], [x.split(rows[by])[rank] for by, x in enumerate(xs)]
        way(dist.all_to_all, outs := [blank(n) for n in mine], list(xs[rank].split(mine)))
        same(outs, expected)
        way(dist.all_to_all_single, out := blank(SIZE), layout(xs[rank]), mine, mine)
        same(out, torch.cat(expected))


@scenario
def messages(world, folder):
    rank, after, before = world.rank, (world.rank + 1) % SIZE, (world.rank - 1) % SIZE
    for layout, width in itertools.product(LAYOUTS, (3, 100_000)):
        xs, out = samples(2, width), layout(torch.zeros(2, width))
        ops = [dist.P2POp(dist.isend, layout(xs[rank]), after), dist.P2POp(dist.irecv, out, before)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        same(out, xs[before])

    # An open receive holds up neither a later tag, nor a collective, nor its future.
    late = dist.irecv(first := torch.zeros(1), before, tag=1)
    future = late.get_future()
    dist.send(torch.tensor(rank + 0.5), after, tag=2)
    assert dist.recv(second := torch.zeros(1), tag=2) == before
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    assert not late.is_completed()
    with pytest.raises(coterie.DeadlineError):
        late.wait(datetime.timedelta(milliseconds=10))
    dist.barrier()
    dist.send(torch.tensor([7.0]), after, tag=1)
    assert (future.wait()[0] is first, first.item(), second.item()) == (True, 7, before + 0.5)


@scenario
def objects(world, folder):
    rank, values = world.rank, [{"rank": r, "text": "x" * 1000 * r} for r in range(SIZE)]
    dist.all_gather_object(got := [None] * SIZE, values[rank])
    assert got == values
    dist.gather_object(values[rank], got := [None] * SIZE if rank == 1 else None, dst=1)
    assert got == (values if rank == 1 else None)
    dist.broadcast_object_list(got := list(values) if rank == 2 else [None] * SIZE, src=2)
    assert got == values
    dist.scatter_object_list(got := [None], values if rank == 0 else None)
    assert got == [values[rank]]
    if rank == 0:
        dist.send_object_list(values, 2)
    elif rank == 2:
        assert dist.recv_object_list(got := [None] * SIZE, 0) == 0
        assert got == values


@scenario
def sparse_tensors(world, folder):
    for way, dims, dtype in itertools.product(WAYS, (1, 2, 3), (torch.float32, torch.int64)):
        xs = [x * (x > 1) * r for r, x in enumerate(samples(6, 4, 2, dtype=dtype))]
        x = xs[world.rank].to_sparse(dims)
        twice = torch.sparse_coo_tensor(
            x.indices().repeat(1, 2), torch.cat([x.values()] * 2), x.shape, check_invariants=True
        )
        way(dist.all_reduce, twice)
        assert twice.sparse_dim() == dims
        same(twice.to_dense(), 2 * sum(xs))
    dist.all_reduce(x := torch.eye(3)[world.rank].mul(3).to_sparse(), ReduceOp.AVG)
    same(x.to_dense(), torch.ones(3))


@scenario
def tensors_of_every_standing(world, folder):
    for way in WAYS:
        with torch.inference_mode():
            way(dist.all_gather, outs := [torch.zeros(()) for _ in range(SIZE)], torch.ones(()))
            way(dist.all_reduce, x := transposed(torch.ones(2, 2)))
        same([*outs, x], [*torch.ones(SIZE), torch.full((2, 2), 3.0)])

        # As under Gloo, autograd neither objects nor notices.
        weight = torch.nn.Parameter(torch.ones(2))
        loss = (weight * weight).sum()
        way(dist.all_reduce, weight)
        loss.backward()
        same(weight.grad, torch.full((2,), 6.0))

    whole = torch.zeros(SIZE, 2)
    single("all_gather")(whole, whole[world.rank].add_(world.rank))
    same(whole[:, 1], torch.arange(3.0))
    dist.broadcast(x := torch.ones(()) if world.rank == 0 else torch.zeros(1, 1), 0)
    assert x.item() == 1


@scenario
def short_forms_and_coalescing(world, folder):
    group, xs = dist.group.WORLD, samples(SIZE)
    x = xs[world.rank].clone()
    assert group.allreduce(x).result()[0] is x
    same(x, sum(xs))
    group.allreduce([x := xs[world.rank].clone()], op=ReduceOp.MAX).wait()
    same(x, torch.stack(xs).amax(0))
    group.broadcast(x := xs[world.rank].clone(), 1).wait()
    same(x, xs[1])
    group.barrier().wait()
    with dist._coalescing_manager(async_ops=True) as manager:
        single("reduce_scatter")(first := torch.zeros(1), xs[world.rank])
        single("reduce_scatter")(second := torch.zeros(1), -xs[world.rank])
    manager.wait()
    same([first[0], -second[0]], [sum(xs)[world.rank]] * 2)


@scenario
def new_groups(world, folder):
    def threads():
        names = pathlib.Path("/proc/self/task").glob("*/comm")
        return sum(name.read_text() == "coterie\n" for name in names if name.exists())

    rank, before = world.rank, threads()
    everyone = coterie.torch.group_of()
    assert (everyone.rank, everyone.size, dist.get_backend()) == (rank, SIZE, "coterie")
    for ranks in ([0, 2], [0, 2], [1], [0, 1, 2]):
        group = dist.new_group(ranks, group_desc="some")
        if rank not in ranks:
            with pytest.raises(ValueError, match="not a member"):
                coterie.torch.group_of(group)
            continue
        dist.broadcast(x := torch.tensor(rank), ranks[-1], group)
        assert (x.item(), dist.get_backend(group), group.group_desc) == (
            ranks[-1],
            "coterie",
            "some",
        )
        behind = coterie.torch.group_of(group)
        assert behind.ranks == behind.all_gather_object(rank) == ranks
    assert threads() == before  # No new world.

    dist.destroy_process_group(group)
    with pytest.raises(coterie.ClosedError):
        behind.barrier()
    gloo = dist.new_group(backend="gloo")
    dist.monitored_barrier(gloo)
    with pytest.raises(ValueError, match='"gloo"'):
        coterie.torch.group_of(gloo)


@scenario
def every_way_to_meet(world, folder):
    def meet(backend, *args, **options):
        dist.destroy_process_group()
        world.barrier()
        dist.init_process_group(backend, *args, timeout=TIMEOUT, **options)
        dist.all_reduce(x := torch.tensor(world.rank))
        assert x.item() == 3

    place = {"rank": world.rank, "world_size": SIZE}
    with reserved_port() as one, reserved_port() as other:
        one, other = world.broadcast_object((one, other))
        meet("coterie", f"tcp://127.0.0.1:{one}", **place)
        with pytest.MonkeyPatch.context() as patch:
            variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": other, "RANK": world.rank}
            for name, value in {
                **variables,
                "WORLD_SIZE": SIZE,
                "COTERIE_TRANSPORT": "tcp",
            }.items():
                patch.setenv(name, str(value))
            meet("cpu:coterie")
        peers = coterie.torch.group_of().stats()["peers"].values()
        assert {peer["transport"] for peer in peers} == {"tcp"}

    store = dist.FileStore(os.fspath(folder / "kept"), -1)
    for _ in range(3):  # As after a restart, the store has the last world's keys.
        meet("coterie", store=store, **place)

    meet("gloo", f"file://{folder}/gloo", **place)
    pair = dist.new_group([1, 2], backend="coterie")
    if world.rank:
        dist.all_reduce(x := torch.tensor(world.rank), ReduceOp.PRODUCT, pair)
        assert x.item() == 2
    dist.barrier()


@scenario
def bad_arguments_leave_the_group_usable(world, folder):
    x, three, even = torch.ones(2), torch.ones(3), [1, 1, 1]
    (freed := torch.ones(2)).untyped_storage().resize_(0)
    cases = [
        (ValueError, "freed or made shorter", dist.all_reduce, freed),
        (ValueError, "freed or made shorter", dist.all_gather, [x, x, freed], x),
        (TypeError, "'band' is not defined for float32", dist.all_reduce, x, ReduceOp.BAND),
        (TypeError, "floating-point", dist.all_reduce, x.int(), premul_sum(2.0)),
        (ValueError, "can't be reduced with", dist.all_reduce, x.to_sparse(), ReduceOp.MAX),
        (ValueError, "has 2 tensors", dist.all_gather, [x, x], x),
        (ValueError, "rank 2 sent a block of length 2", dist.all_gather, [x, x, three], x),
        (ValueError, "need 6", single("all_gather"), three, x),
        (ValueError, "need 6", single("reduce_scatter"), x, three),
        (ValueError, "2 rows evenly", dist.all_to_all_single, x, x),
        (ValueError, "add up to 2", dist.all_to_all_single, three, x, even, even),
        (ValueError, "room for 2", dist.all_to_all_single, three.clone(), three, [2, 1, 0], even),
    ]
    for way, (kind, words, call, *arguments) in itertools.product(
        (blocking, waited, behind_a_future), cases
    ):
        with pytest.raises(kind, match=re.escape(words)) as caught:
            way(call, *arguments)
        assert isinstance(caught.value, dist.DistBackendError)
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == SIZE


@scenario
def an_error_that_nobody_asks_for_is_logged_once(world, folder):
    def with_unread_future(call, *args):
        call(*args, async_op=True).get_future()
        dist.barrier()

    for way in (dropped, with_unread_future):
        handler = logging.handlers.BufferingHandler(10)
        logging.getLogger("coterie").addHandler(handler)
        way(dist.all_gather, [torch.ones(2)] * SIZE, torch.ones(1))
        gc.collect()
        assert [
            "rank 0 sent a block of length 1" in each.getMessage() for each in handler.buffer
        ] == [True]


@scenario
def options_count(world, folder):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = ReduceOp.MAX, False
    work = group.allreduce([x := torch.tensor(world.rank)], options)
    assert x.item() == work.get_future().value()[0].item() == SIZE - 1
    options.timeout = datetime.timedelta(milliseconds=50)
    if world.rank == 0:
        with pytest.raises(coterie.DeadlineError, match=r"0\.05 s"):
            group.allreduce([x], options)
    world.barrier()


@scenario
def blocks_of_a_list_may_lie_anywhere(world, folder):
    """In their own input too, which the call must read before it writes there."""
    rank = world.rank
    for width in (3, 100_000):
        xs = samples(SIZE, width)
        rows = list(xs[rank].clone())
        dist.all_gather(rows, rows[rank])
        same(rows, [x[r] for r, x in enumerate(xs)])
        rows = list(xs[rank].clone())
        dist.all_gather(rows, rows[0])
        same(rows, [x[0] for x in xs])
        rows = list(xs[rank].clone())
        dist.reduce_scatter(rows[0], rows)
        same(rows[0], sum(xs)[rank])
        rows = list(xs[rank].clone())
        dist.scatter(rows[2], rows if rank == 0 else None)
        same(rows[2], xs[0][rank])
        rows = list(xs[rank].clone())
        dist.all_to_all(rows[::-1], rows)
        same(rows[::-1], [x[rank] for x in xs])


@scenario
def lengths_that_differ_but_add_up_are_an_error(world, folder):
    length = [2, 1, 3][world.rank]
    with pytest.raises(ValueError, match="sent a block of length"):
        single("all_gather")(torch.zeros(SIZE * length), torch.ones(length))
    with pytest.raises(ValueError, match="sent a block of length"):
        dist.all_to_all_single(torch.zeros(SIZE * length), torch.ones(SIZE * length))


@scenario
def every_call_under_autocast(world, folder):
    for mode, dtype in itertools.permutations([torch.float16, torch.bfloat16]):
        xs = samples(SIZE, 4, dtype=dtype)
        rows = [transposed(row.view(2, 2)) for row in xs[world.rank]]
        with torch.autocast("cpu", mode):
            dist.reduce_scatter(total := rows[0].clone(), rows, premul_sum(2.0))
            dist.scatter(mine := rows[0].clone(), rows if world.rank == 0 else None)
            dist.all_reduce(sparse := xs[world.rank].to_sparse())
        same([total.flatten(), mine.flatten()], [2 * sum(xs)[world.rank], xs[0][world.rank]])
        same(sparse.to_dense(), sum(xs))


@scenario
def a_future_is_complete_once_its_work_is(world, folder):
    for number in range(100):
        work = dist.all_reduce(torch.ones(2), async_op=True)
        early = work.get_future() if number % 2 else None
        while number % 4 < 2 and not work.is_completed():
            pass
        if number % 4 >= 2:
            work.wait()
        assert (early or work.get_future()).value()[0].tolist() == [SIZE] * 2


@scenario
def the_steps_for_a_gpu_give_the_same_on_the_cpu(world, folder):
    """They are what native/torch hands to Python for CUDA tensors."""
    from coterie.torch._backend.transfer import Step, Transfer

    rank, xs = world.rank, samples(SIZE, 2)
    x, twos = xs[rank], [2] * SIZE
    empty = Step("", "sum", 0, 0, None, None, [], [], [], [])

    def outcome(blocks, kind, length, listed=False, **fields):
        out = torch.zeros(length)
        where = {"outs": list(out.chunk(SIZE))} if listed else {"out": out}
        transfer = Transfer(world, [empty._replace(kind=kind, **(where | fields))])
        transfer.start(60, blocks)
        assert transfer.wait(float("inf")) and transfer.is_done()
        transfer.finish()
        return out

    for run in (functools.partial(outcome, blocks) for blocks in (False, True)):
        whole, mine, total = torch.cat(xs).flatten(), torch.cat([e[rank] for e in xs]), sum(xs)
        at_root = {"out": None} if rank else {}
        same(run("all_reduce", 6, x=x), total.flatten())
        same(run("all_reduce_many", 6, True, xs=list(x)), total.flatten())
        same(run("reduce", 6, x=x, **at_root), total.flatten() * (rank == 0) + 0)
        same(run("reduce_scatter", 2, x=x), total[rank])
        same(run("reduce_scatter", 2, xs=list(x)), total[rank])
        same(run("broadcast", 6, x=x, peer=1), xs[1].flatten())
        same(run("scatter", 2, xs=list(x) if rank == 0 else []), xs[0][rank])
        same(run("all_gather", 18, x=x, out_counts=[6] * SIZE), whole)
        same(run("all_gather", 18, True, x=x), whole)
        same(run("gather", 18, rank == 0, x=x, **at_root), whole * (rank == 0) + 0)
        same(run("all_to_all", 6, x=x, counts=twos, out_counts=twos), mine)
        same(run("all_to_all", 6, True, xs=list(x)), mine)
        run("send", 0, x=x, out=None, peer=(rank + 1) % SIZE, tag=5)
        same(run("recv", 6, peer=-1, tag=5), xs[rank - 1].flatten())
        with pytest.raises(ValueError, match="rank 0 sent a block of length 2"):
            run("all_to_all", 6, x=x, counts=twos, out_counts=[1, 2, 3])


@scenario
def callbacks_keep_one_order_with_later_calls(world, folder):
    """All calls look alike, so only their results can show that they were matched rightly."""

    def reduce(value):
        return dist.all_reduce(torch.tensor([value]), async_op=True).get_future()

    def again(future):
        value = future.value()[0]
        dist.all_gather(copies := [value.clone() for _ in range(SIZE)], value, async_op=True).wait()
        return reduce(max(copies).item()).wait()

    futures = [reduce(float(number)).then(again).then(again) for number in range(100)]
    assert [each.wait()[0].item() for each in futures] == [n * SIZE**3 for n in range(100)]


@scenario
def a_forked_child_does_not_wait_for_its_parent_s_calls(world, folder):
    if world.rank:
        world.barrier()
    works = [dist.barrier(async_op=True)]
    works[0].get_future()
    works.append(dist.barrier(async_op=True))  # It queues behind the future.
    if world.rank == 0:
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                for call in (works[0].wait, works[1].wait, dist.barrier):
                    with pytest.raises(coterie.ClosedError, match="forked child"):
                        call()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitpid(child, 0)[1]
        world.barrier()
        assert status == 0
    works[1].wait()


def test_calls(tmp_path):
    scenario.run(tmp_path)
