"""vocab_parallel_cross_entropy against torch's loss of the joined logits."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import coterie
import coterie.torch as ct

WIDTHS = [(4, 4, 3), (9, 0, 2), (0, 0, 11)]


def serial(logits, target, weights=None, reduction="mean", sum_labels=True, **options):
    flat = logits.reshape(-1, logits.shape[-1])
    if weights is None and target.ndim < logits.ndim:
        loss = cross_entropy(flat, target.flatten(), reduction=reduction, **options)
        return loss.view(target.shape) if reduction == "none" else loss
    columns = target.reshape(len(flat), -1).T
    each = [cross_entropy(flat, column, reduction="none", **options) for column in columns]
    losses = torch.stack(each, 1).view(target.shape) * (1 if weights is None else weights)
    kept = target != options.get("ignore_index", -100)
    if sum_labels and target.ndim == logits.ndim:
        losses, kept = losses.sum(-1), kept.any(-1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction]


def compare(group, logits, target, widths=WIDTHS[0], weights=None, **options):
    """The reference works in float64 for float64 logits, and else in float32."""
    exact = torch.promote_types(logits.dtype, torch.float32)
    whole = logits.to(exact, copy=True).requires_grad_()
    part = logits.split(widths, -1)[group.rank].detach().requires_grad_()
    ours, theirs = (None if weights is None else weights.clone().requires_grad_() for _ in "ab")
    expected = serial(whole, target, theirs, **options)
    loss = ct.vocab_parallel_cross_entropy(group, part, target, weights=ours, **options)
    assert_close(loss, expected, equal_nan=True)
    scale = torch.randn_like(expected)
    expected.backward(scale)
    loss.backward(scale)
    wanted = whole.grad.split(widths, -1)[group.rank].to(logits.dtype)
    assert_close(part.grad, wanted, equal_nan=True)
    if weights is not None:
        assert_close(ours.grad, theirs.grad)
    return loss


def sample(*rows, labels=(), classes=11, dtype=torch.float64):
    torch.manual_seed(1)
    target = torch.randint(classes, (*rows, *labels))
    target[torch.rand(target.shape) < 0.3] = -100
    return (3 * torch.randn(*rows, classes)).to(dtype), target


def check_one_label_for_each_row(world):
    logits, target = sample(3, 5)
    for widths, smoothing, reduction in itertools.product(
        WIDTHS, [0.0, 0.1, 1.0], ["mean", "sum", "none"]
    ):
        compare(world, logits, target, widths, label_smoothing=smoothing, reduction=reduction)
    compare(world, logits, target.clamp(min=0), ignore_index=0)
    compare(world, logits[0, 0], torch.tensor(7))
    compare(world, logits[0, 0], torch.tensor(-100), reduction="sum")
    compare(world.subgroup([world.rank]), logits, target, [11])


def check_weighted_labels(world):
    logits, target = sample(2, 6, labels=[3])
    target[0, 0], target[0, 1] = -100, 5
    weights = 2 * torch.randn(2, 6, 3, dtype=torch.float64)
    weights[1, 0], weights[1, 1], target[1, 1] = 0, torch.tensor([1, -1, 0]), torch.arange(3)
    for widths, smoothing, reduction, summed in itertools.product(
        WIDTHS[:2], [0.0, 0.2], ["mean", "sum", "none"], [True, False]
    ):
        options = {"label_smoothing": smoothing, "reduction": reduction, "sum_labels": summed}
        compare(world, logits, target, widths, weights, **options)
    compare(world, logits, target)
    compare(world, logits, target[..., 0], weights=weights[..., 0], reduction="none")


def check_extreme_logits(world):
    logits, target = sample(6, dtype=torch.float32)
    target[:] = torch.tensor([9, 1, 2, 3, 10, 8])
    logits[0, :8] = -math.inf  # Whole shards.
    logits[1] += 1e7
    logits[2] *= 1e30
    logits[3, 3] = -math.inf  # The label's.
    logits[4] -= 1e7
    for smoothing in [0.0, 0.1]:
        loss = compare(world, logits, target, reduction="none", label_smoothing=smoothing)
        assert loss.isinf().tolist() == [bool(smoothing), False, False, True, False, False]
    logits[0], logits[1, 5], logits[2, 0] = -math.inf, math.inf, math.nan
    assert compare(world, logits, target, reduction="none")[:3].isnan().all()


def check_16_bit_logits_are_summed_in_float32(world):
    for dtype in [torch.float16, torch.bfloat16]:
        compare(world, *sample(4, 3, dtype=dtype), label_smoothing=0.1)
    flat = torch.full((1, 70_000), 60_000.0, dtype=torch.float16)
    loss = ct.vocab_parallel_cross_entropy(world, flat, torch.tensor([0]), label_smoothing=0.5)
    assert_close(loss, torch.tensor(math.log(210_000)))


def check_nothing_to_learn_from(world):
    logits, target = sample(4)
    assert compare(world, logits, torch.full_like(target, -100)).isnan()
    assert compare(world, logits, torch.full_like(target, -100), reduction="sum") == 0
    assert compare(world, logits[:0], target[:0], reduction="sum") == 0


def check_padding_may_hold_anything(world):
    logits = torch.tensor([[math.nan, 0], [-math.inf, 0]], requires_grad=True)
    target = torch.tensor([[-100, -100, -100], [1, 0, -100]])
    weights = torch.tensor([[1, 1, 1], [1, 0, math.nan]])
    for create_graph in [False, True]:
        loss = ct.vocab_parallel_cross_entropy(world, logits, target, weights=weights)
        assert_close(loss, torch.tensor(math.log(3)))
        (gradient,) = torch.autograd.grad(loss, logits, create_graph=create_graph)
        assert_close(gradient, torch.tensor([[0, 0], [0, 1 / 3 - (world.rank == 0)]]))


def check_an_empty_shard_that_needs_no_gradient(world):
    logits = torch.zeros(1, 2 * (world.rank != 1), requires_grad=world.rank != 1)
    ct.vocab_parallel_cross_entropy(world, logits, torch.tensor([2], dtype=torch.uint8)).backward()
    if world.rank != 1:
        assert logits.grad.tolist() == [[0.25 - world.rank // 2, 0.25]]


def check_second_derivatives_of_the_loss(world):
    logits, target = sample(5, labels=[2])
    weights = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    for widths in WIDTHS[:2]:
        whole = logits.clone().requires_grad_()
        part = logits.split(widths, -1)[world.rank].clone().requires_grad_()
        options = {"weights": weights, "label_smoothing": 0.1}
        expected = serial(whole, target, **options)
        loss = ct.vocab_parallel_cross_entropy(world, part, target, **options)
        (wanted,) = torch.autograd.grad(expected, whole, create_graph=True)
        (got,) = torch.autograd.grad(loss, part, create_graph=True)
        wanted = torch.autograd.grad(wanted.square().sum(), [whole, weights])
        got = torch.autograd.grad(ct.reduce_from(world, got.square().sum()), [part, weights])
        assert_close(got, (wanted[0].split(widths, -1)[world.rank], wanted[1]))


def check_large_logits_take_two_small_collectives(world):
    logits, target = sample(2, 9, classes=160_000, dtype=torch.float32)
    widths = [140_000, 19_000, 1000]
    compare(world, logits.double()[:, :-1], target[:, 1:], widths, label_smoothing=0.1)
    (name, used), *others = world.stats()["calls"].items()
    assert (name, used["calls"], others) == ("all_reduce", 2, [])
    assert used["bytes"] < 1000


def check_the_gradient_is_the_only_large_allocation(world):
    logits = torch.zeros(4, 65, 8192, dtype=torch.bfloat16)[:, 1:].requires_grad_()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        target = torch.zeros(4, 64, dtype=torch.int64)
        loss = ct.vocab_parallel_cross_entropy(world, logits, target, label_smoothing=0.1)
        torch.autograd.grad(loss, logits)
    sizes = [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]
    assert [size for size in sizes if size > logits.nbytes / 4] == [logits.nbytes]


def check_bad_labels_are_an_error_on_all_ranks(world):
    logits = torch.zeros(2, world.rank)
    for label in [3, -1]:
        with pytest.raises(ValueError, match=f"the label {label}, but .* have 3 classes"):
            ct.vocab_parallel_cross_entropy(world, logits, torch.tensor([0, label]))
    odd, target = world.rank == 2, torch.tensor([0, 1])
    for options in [
        {"target": target + 7 * odd},
        {"target": target, "weights": torch.ones(2) + odd},
        {"target": target, "label_smoothing": 0.1 * odd},
    ]:
        with pytest.raises(coterie.MismatchError, match="on rank 2 than on rank 0"):
            ct.vocab_parallel_cross_entropy(world, logits, **options)


def check_bad_arguments_of_the_loss(world):
    good = {"logits": torch.zeros(2, 1), "target": torch.tensor([0, 1])}
    for error, words, bad in [
        (TypeError, "logits must be floats", {"logits": torch.zeros(2, 1, dtype=torch.int32)}),
        (TypeError, "as integers", {"target": torch.zeros(2)}),
        (TypeError, "target must be a torch tensor", {"target": [0, 1]}),
        (ValueError, r"and target \[3\]", {"target": torch.tensor([0, 1, 2])}),
        (ValueError, "an entry for each label", {"weights": torch.ones(3)}),
        (ValueError, "from 0 to 1", {"label_smoothing": math.nan}),
        (ValueError, "reduction must be", {"reduction": "avg"}),
    ]:
        with pytest.raises(error, match=words):
            ct.vocab_parallel_cross_entropy(world, **good | bad)
    assert_close(ct.vocab_parallel_cross_entropy(world, **good), torch.tensor(math.log(3)))
