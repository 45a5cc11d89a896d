"""A small transformer on a mesh of data and tensor parallelism, beside the same run in one process.

coterie run -n 4 examples/transformer.py

The forward pass and the loss are one compiled graph, collectives and all. `--eager` runs them as
they are, which spares the minute of compiling.
"""

import functools
import sys
from collections.abc import Callable

import torch
from torch.nn import functional

import coterie
import coterie.torch as ct
from coterie.train import LossScaler, ShardedOptimizer

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 31, 12, 32, 4, 2
BATCH, STEPS, MAX_NORM, OVERFLOW_AT = 16, 40, 1.0, 3
OPTIONS = {"lr": 0.01, "eps": 1e-6}
# The axis along which a weight is divided among the ranks of a tensor-parallel group.
SPLIT = {"qkv": 0, "mix": 0, "up": 1, "down": 0, "head": 1}

Weights = dict[str, torch.Tensor]
Step = Callable[[torch.Tensor], torch.Tensor]


def initial_weights() -> Weights:
    torch.manual_seed(0)
    shapes = {"tokens": (VOCABULARY, WIDTH), "places": (LENGTH, WIDTH), "head": (WIDTH, VOCABULARY)}
    for layer in range(LAYERS):
        shapes[f"{layer}.qkv"] = (HEADS, 3, WIDTH, WIDTH // HEADS)
        shapes[f"{layer}.mix"] = (HEADS, WIDTH // HEADS, WIDTH)
        shapes[f"{layer}.up"] = (WIDTH, 4 * WIDTH)
        shapes[f"{layer}.down"] = (4 * WIDTH, WIDTH)
    return {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}


def split_axis(name: str) -> int | None:
    return SPLIT.get(name.rpartition(".")[2])


def part_of(weights: Weights, tp: coterie.Group) -> Weights:
    parts = dict(weights)
    for name, weight in weights.items():
        if (axis := split_axis(name)) is not None:
            parts[name] = weight.tensor_split(tp.size, axis)[tp.rank].clone()
    return parts


def logits(weights: Weights, tokens: torch.Tensor, enter: Step, leave: Step) -> torch.Tensor:
    """`enter` and `leave` stand around the work that a tensor-parallel group divides."""
    x = weights["tokens"][tokens] + weights["places"]
    for layer in range(LAYERS):
        qkv, mix, up, down = (weights[f"{layer}.{name}"] for name in ("qkv", "mix", "up", "down"))
        q, k, v = torch.einsum("btw,hnwd->nbhtd", enter(functional.layer_norm(x, [WIDTH])), qkv)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + leave(torch.einsum("bhtd,hdw->btw", attended, mix))
        x = x + leave(functional.gelu(enter(functional.layer_norm(x, [WIDTH])) @ up) @ down)
    return enter(functional.layer_norm(x, [WIDTH])) @ weights["head"]


def batch(step: int) -> torch.Tensor:
    """Rows that count up by 1 or by 2, from anywhere."""
    random = torch.Generator().manual_seed(step)
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=random)
    strides = torch.randint(1, 3, (BATCH, 1), generator=random)
    return (starts + strides * torch.arange(LENGTH + 1)) % VOCABULARY


def train_on_mesh(mesh: dict[str, coterie.Group]) -> tuple[Weights, list[float], list[int]]:
    dp, tp = mesh["dp"], mesh["tp"]
    weights = {name: x.requires_grad_() for name, x in part_of(initial_weights(), tp).items()}
    divided = [weight for name, weight in weights.items() if split_axis(name) is not None]
    enter, leave = functools.partial(ct.copy_to, tp), functools.partial(ct.reduce_from, tp)
    scaler = LossScaler(mesh)
    optimizer = ShardedOptimizer(dp, weights, torch.optim.AdamW, scaler=scaler, **OPTIONS)

    @torch.compile(fullgraph=True, disable="--eager" in sys.argv)
    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        columns = logits(weights, rows[:, :-1], enter, leave)
        return ct.vocab_parallel_cross_entropy(tp, columns, rows[:, 1:])

    losses, skipped = [], []
    for step in range(STEPS):
        loss = loss_of(batch(step).chunk(dp.size)[dp.rank])
        scaler.scale(loss).backward()
        if step == OVERFLOW_AT and dp.rank == tp.rank == 0:
            weights["head"].grad[0, 0] = torch.inf  # As float16 would now and then.
        if not optimizer.step(max_norm=MAX_NORM, sharded={tp: divided}):
            skipped.append(step)
        optimizer.zero_grad()
        losses.append(dp.all_reduce(loss.item(), "avg"))
    return weights, losses, skipped


def train_serially() -> Weights:
    weights = {name: x.requires_grad_() for name, x in initial_weights().items()}
    optimizer = torch.optim.AdamW(weights.values(), **OPTIONS)
    for step in range(STEPS):
        if step != OVERFLOW_AT:
            rows = batch(step)
            scores = logits(weights, rows[:, :-1], lambda x: x, lambda x: x)
            functional.cross_entropy(scores.flatten(0, 1), rows[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return weights


def main(world: coterie.Group) -> bool:
    if world.size not in (2, 4, 8):
        sys.exit("start it on 2, 4 or 8 ranks: coterie run -n 4 examples/transformer.py")
    mesh = world.mesh(dp=-1, tp=2)
    weights, losses, skipped = train_on_mesh(mesh)
    serial = part_of(train_serially(), mesh["tp"])
    gap = world.all_reduce(max((weights[n] - serial[n]).abs().max().item() for n in serial), "max")
    if world.rank == 0:
        print(f"{STEPS} steps on a {mesh['dp'].size} x 2 mesh, skipping {skipped}")
        print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
        print(f"largest difference from the serial run's weights: {gap:.1e}")
    return bool(gap < 1e-3)


if __name__ == "__main__":
    with coterie.init() as world:
        right = main(world)
    sys.exit(0 if right else "the weights differ from the serial run's")
