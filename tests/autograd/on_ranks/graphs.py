"""Ranks whose graphs differ, and the rest of autograd's ways."""

import gc
import weakref

import pytest
import torch
from manual import code_of

import coterie
import coterie.torch as ct


def check_ranks_whose_input_needs_no_gradient_still_contribute(world):
    for call, expected in [
        (lambda x: ct.all_reduce(world, x), [6, 6, 6]),
        (lambda x: ct.all_reduce(world, x, "prod"), [6, 6, 6]),
        (lambda x: ct.all_reduce(world, x, "max"), [2, 2, 2]),
        (lambda x: ct.all_gather(world, x), [6, 6, 6]),
        (lambda x: ct.reduce_scatter(world, x), [1, 2, 3]),
        (lambda x: ct.all_to_all(world, x), [1, 2, 3]),
        (lambda x: ct.copy_to(world, x), [6, 6, 6]),
        (lambda x: ct.reduce_from(world, x), [2, 2, 2]),
        (lambda x: ct.broadcast(world, x if world.rank == 1 else None, root=1), [6, 6, 6]),
    ]:
        x = torch.ones(3, requires_grad=world.rank == 1)
        (call(x).sum() * (world.rank + 1)).backward()
        assert x.grad.tolist() == expected if world.rank == 1 else x.grad is None


def check_no_graph_is_made_where_none_is_needed(world):
    x = torch.ones(3, requires_grad=True)
    assert not ct.all_reduce(world, x.detach()).requires_grad
    assert not ct.all_reduce(world, x, "any").requires_grad
    assert ct.all_reduce(world, torch.tensor(1 << world.rank), coterie.ReduceOp.BOR) == 7
    before = world.stats()["calls"]["all_reduce"]["calls"]
    for mode in [torch.no_grad, torch.inference_mode]:
        with mode():
            assert not ct.all_reduce(world, x).requires_grad
    assert world.stats()["calls"]["all_reduce"]["calls"] == before + 2


def check_a_pipeline_whose_first_stage_only_sends(world):
    w = torch.tensor(world.rank + 2.0, requires_grad=True)
    value, loss = w, 0
    for stage in range(2):
        sent = {stage + 1: value} if world.rank == stage else {}
        sources = [stage] if world.rank == stage + 1 else []
        arrived, handle = ct.exchange(world, sent, sources, return_handle=True)
        value = arrived[stage] * w if arrived else value
        loss = loss + handle
    (loss + value if world.rank == 2 else loss).backward()
    assert w.grad == [12, 8, 6][world.rank]


def check_a_skipped_backward_pass_never_meets_the_next_call(world):
    for next_call in [
        lambda group: group.all_reduce(torch.ones(2, dtype=torch.int64), "max"),
        lambda group: group.all_reduce(torch.ones(2)),
        lambda group: ct.all_reduce(group, torch.ones(2, requires_grad=True)),
    ]:
        group = world.subgroup(range(3))
        x = torch.ones(2, requires_grad=True)
        y = ct.all_reduce(group, x)
        with pytest.raises(coterie.MismatchError, match="the backward pass of") as caught:
            next_call(group) if world.rank == 1 else y.sum().backward()
        assert x.grad is None
        assert world.rank == 1 or "y.flatten()[:0].sum()" in caught.value.__notes__[0]


def check_backward_passes_of_different_calls_never_meet(world):
    x = torch.ones(2, requires_grad=True)
    first, second = ct.all_reduce(world, x), ct.all_reduce(world, 2 * x)
    used, unused = (first, second) if world.rank == 2 else (second, first)
    with pytest.raises(coterie.MismatchError, match=r"rank 2: .* differentiable call 1"):
        used.sum().backward(retain_graph=True)
    (used.sum() + unused.flatten()[:0].sum()).backward()
    assert x.grad.tolist() == [5, 5]


def check_a_rank_that_never_runs_backward_is_named(world):
    group = world.subgroup(range(3))
    y = ct.all_reduce(group, torch.ones(2, requires_grad=True))
    if world.rank == 1:
        group.close()
    else:
        with pytest.raises(coterie.PeerLostError) as caught:
            y.sum().backward()
        assert caught.value.ranks == [1]
    world.barrier()


def check_the_timeout_covers_the_backward_pass(world):
    pair = world.split(world.rank % 2)
    y = ct.reduce_scatter(pair, torch.ones(2, requires_grad=True), timeout=3)
    if world.rank == 0:
        with pytest.raises(coterie.DeadlineError, match=" 3 s") as caught:
            y.sum().backward()
        assert caught.value.ranks == [1]
    world.barrier()


def check_ranks_in_different_grad_modes_are_told(world):
    with (
        pytest.raises(coterie.MismatchError, match="grad mode on"),
        torch.set_grad_enabled(world.rank != 1),
    ):
        ct.all_reduce(world, torch.ones(2, requires_grad=True))


def check_bad_arguments(world):
    x = torch.ones(3, requires_grad=True)
    for error, words, call in [
        (TypeError, "must be a coterie.Group", lambda: ct.all_reduce(x, world)),
        (TypeError, "x must be a torch tensor", lambda: ct.all_reduce(world, [1.0])),
        (TypeError, r"x\[1\] must be", lambda: ct.all_to_all(world, [x, None, x])),
        (TypeError, "xs must map", lambda: ct.exchange(world, [x], [])),
        (ValueError, "unknown op", lambda: ct.reduce_scatter(world, x, "mean")),
        (ValueError, "axis=1", lambda: ct.all_gather(world, x, axis=1)),
        (ValueError, "root is 3", lambda: ct.broadcast(world, x, root=3)),
        (ValueError, "add up to 4", lambda: ct.reduce_scatter(world, x, counts=[1, 1, 2])),
    ]:
        with pytest.raises(error, match=words):
            call()
    ct.all_reduce(world, x).sum().backward()
    assert x.grad.tolist() == [3, 3, 3]

    with torch.no_grad():
        if world.rank == 0:
            with pytest.raises(TypeError):
                ct.all_reduce(world, None)
        with pytest.raises(coterie.MismatchError, match="refused"):
            ct.all_reduce(world, x)


def check_results_can_be_changed_in_place(world):
    for dtype in [torch.float32, torch.float16, torch.bfloat16]:
        x = torch.ones(3, 2, dtype=dtype, requires_grad=True)
        for call in [ct.all_reduce, ct.reduce_from, ct.all_gather, ct.all_to_all, ct.broadcast]:
            call(world, x.T.contiguous().T).mul_(2).sum().backward()
        ct.all_to_all(world, list(x))[0].mul_(2).sum().backward()
        assert x.tolist() == [[1, 1]] * 3
        assert x.grad.tolist() == [[16 + 8 * (world.rank == 0)] * 2] * 3


def check_gradients_that_are_sparse_or_have_no_memory(world):
    x = torch.ones(1, 2, requires_grad=True)
    table = ct.all_gather(world, x)
    torch.nn.functional.embedding(torch.tensor([0, 2]), table, sparse=True).sum().backward()
    ct.all_reduce(world, x).sgn().sum().backward()
    assert x.grad.tolist() == [[[3, 3]], [[0, 0]], [[3, 3]]][world.rank]


def check_the_graph_keeps_no_tensor_alive(world):
    gc.disable()
    try:
        for call in [ct.all_reduce, ct.all_gather, ct.reduce_scatter, ct.all_to_all, ct.broadcast]:
            x = torch.ones(3, requires_grad=True) * 2
            y = call(world, x)
            loss, references = y.sum(), [weakref.ref(x), weakref.ref(y)]
            del x, y
            assert [each() for each in references] == [None, None]
            loss.backward()
    finally:
        gc.enable()


def check_the_manual(world):
    code = code_of("docs/parallel-layers.md")
    assert "assert" in code
    exec(code.replace("coterie.init()", "given"), {"given": world})
