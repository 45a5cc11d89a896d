"""The public calls. Each takes any pytree of arrays, and checks its arguments when it is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from coterie import _native
from coterie._arrays import checks
from coterie._calls import ops
from coterie._group import Group
from coterie.jax import _derivatives, _runtime  # noqa: F401
from coterie.jax._primitive import Array, Call

Tree = Any
Timeout = float | None

_DTYPES = (*ops.DTYPES, "float8_e4m3fn", "float8_e5m2")


def all_reduce(group: Group, x: Tree, op: str = "sum", *, timeout: Timeout = None) -> Tree:
    """`group.all_reduce` of each array, all in one call."""
    with _checking(group, "all_reduce", timeout) as call:
        arrays, tree = _flatten(x)
        call = call._replace(op=_op(op, arrays))
    return tree.unflatten(call.of(*arrays) if arrays else [])


def reduce_scatter(
    group: Group,
    x: Tree,
    op: str = "sum",
    *,
    counts: Sequence[int] | None = None,
    timeout: Timeout = None,
) -> Tree:
    """`group.reduce_scatter` of each array."""

    def plan(call: Call, x: Array) -> tuple[Call, Array]:
        rows = checks.blocks("reduce_scatter", counts, group.size, x.shape)
        return call._replace(op=_op(op, [x]), counts=rows), x

    return _for_each(group, "reduce_scatter", timeout, x, plan)


def all_gather(
    group: Group,
    x: Tree,
    *,
    axis: int = 0,
    counts: Sequence[int] | None = None,
    timeout: Timeout = None,
) -> Tree:
    """`group.all_gather` of each array. Lengths are equal, unless `counts` gives them."""

    def plan(call: Call, x: Array) -> tuple[Call, Array]:
        x = jnp.atleast_1d(x)
        joined = checks.axis(axis, "axis", x.ndim)
        lengths = _lengths(group, counts, x.shape[joined], "counts")
        return call._replace(axis=joined, concat_axis=joined, out_counts=lengths), x

    return _for_each(group, "all_gather", timeout, x, plan)


def broadcast(group: Group, x: Tree, *, root: int = 0, timeout: Timeout = None) -> Tree:
    """The root's `x`. Every rank passes one of the same shapes and dtypes."""

    def plan(call: Call, x: Array) -> tuple[Call, Array]:
        return call._replace(peer=checks.rank(root, "root", group.size)), x

    return _for_each(group, "broadcast", timeout, x, plan)


def all_to_all(
    group: Group,
    x: Tree,
    *,
    counts: Sequence[int] | None = None,
    recv_counts: Sequence[int] | None = None,
    split_axis: int = 0,
    concat_axis: int = 0,
    timeout: Timeout = None,
) -> Tree:
    """`group.all_to_all` of each array. A list is a tree here, and not a block for each rank.

    All ranks' shapes and `counts` are equal, unless `recv_counts` gives the lengths that arrive.
    """

    def plan(call: Call, x: Array) -> tuple[Call, Array]:
        split, concat = checks.axes(x.shape, split_axis, concat_axis)
        sent = checks.counts(counts, group.size, x.shape[split])
        own = sent[group.rank] if split == concat else x.shape[concat]
        arriving = _lengths(group, recv_counts, own, "recv_counts")
        return call._replace(axis=split, concat_axis=concat, counts=sent, out_counts=arriving), x

    return _for_each(group, "all_to_all", timeout, x, plan)


def shift(
    group: Group, x: Tree, by: int = 1, *, periodic: bool = False, timeout: Timeout = None
) -> Tree:
    """The `x` of rank `rank - by`, or zeros if there is no such rank."""

    def plan(call: Call, x: Array) -> tuple[Call, Array]:
        step = checks.integer_of_64_bits(by, "by")
        return call._replace(by=step, periodic=checks.flag(periodic, "periodic")), x

    return _for_each(group, "shift", timeout, x, plan)


def scan(
    group: Group, x: Tree, op: str = "sum", *, exclusive: bool = False, timeout: Timeout = None
) -> Tree:
    """`group.scan` of each array. If `exclusive`, rank 0 gets the op's identity, as 0 for a sum."""

    def plan(call: Call, x: Array) -> tuple[Call, Array]:
        return call._replace(op=_op(op, [x]), exclusive=checks.flag(exclusive, "exclusive")), x

    result = _for_each(group, "scan", timeout, x, plan)
    is_empty = exclusive and group.rank == 0
    return jax.tree.map(lambda zeros: _identity(op, zeros), result) if is_empty else result


def send(group: Group, x: Tree, dst: int, *, tag: int = 0, timeout: Timeout = None) -> None:
    """`group.send` of each array, in the order of the tree's leaves."""
    call = _call(group, "send", timeout)
    call = call._replace(peer=checks.rank(dst, "dst", group.size), tag=checks.tag(tag))
    for each in _flatten(x)[0]:
        call.of(each)


def recv(group: Group, like: Tree, src: int, *, tag: int = 0, timeout: Timeout = None) -> Tree:
    """What `src` sends. `like` has its shapes and dtypes, in arrays or jax.ShapeDtypeStructs."""
    call = _call(group, "recv", timeout)
    call = call._replace(peer=checks.rank(src, "src", group.size), tag=checks.tag(tag))

    def as_array(leaf: Any) -> Array:
        return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    arrays, tree = _flatten(jax.tree.map(as_array, like))
    return tree.unflatten([call.of(each)[0] for each in arrays])


def barrier(group: Group, *, timeout: Timeout = None) -> None:
    """No later call of coterie.jax begins until every rank has come here."""
    with _checking(group, "barrier", timeout) as call:
        pass
    call.of()


def _for_each(
    group: Group,
    kind: str,
    timeout: Timeout,
    x: Tree,
    plan: Callable[[Call, Array], tuple[Call, Array]],
) -> Tree:
    """All arrays are checked before any call is made."""
    with _checking(group, kind, timeout) as common:
        arrays, tree = _flatten(x)
        planned = [plan(common, each) for each in arrays]
    return tree.unflatten([call.of(each)[0] for call, each in planned])


def _call(group: Group, kind: str, timeout: Timeout) -> Call:
    if not isinstance(group, Group):
        raise TypeError(f"the first argument must be a coterie.Group, not {type(group).__name__}")
    if timeout is not None:
        _native.check_timeout(timeout)
    return Call(group, kind, None if timeout is None else float(timeout))


@contextlib.contextmanager
def _checking(group: Group, kind: str, timeout: Timeout) -> Iterator[Call]:
    """Makes a collective whose arguments are refused use up its place, as those of Group do."""
    try:
        yield _call(group, kind, timeout)
    except (TypeError, ValueError) as error:
        if isinstance(group, Group):
            _runtime.finish_calls()
            group._refuse_for(f"coterie.jax.{kind}", error)
        raise


def _flatten(x: Tree) -> tuple[list[Array], Any]:
    if x is None:
        raise TypeError("x is None, but every rank must pass arrays, whose shapes the result has")
    leaves, tree = jax.tree.flatten(x)
    arrays = [jnp.asarray(leaf) for leaf in leaves]
    for each in arrays:
        if str(each.dtype) not in _DTYPES:
            raise TypeError(
                f"coterie.jax can't carry {each.dtype}. Convert it with astype, or for a random "
                "key with jax.random.key_data"
            )
    return arrays, tree


def _op(op: object, arrays: list[Array]) -> str:
    name = ops.op_name(op)
    for each in arrays:
        _native.check_op(name, str(each.dtype))
    return name


def _lengths(group: Group, given: object, own: int, name: str) -> tuple[int, ...]:
    if given is None:
        return (own,) * group.size
    lengths = checks.counts(given, group.size, None)
    if lengths[group.rank] != own:
        raise ValueError(f"{name} gives rank {group.rank} {lengths[group.rank]}, but it has {own}")
    return lengths


def _identity(op: str, zeros: Array) -> Array:
    is_flag = zeros.dtype == bool
    if op in ("prod", "all") or (op == "min" and is_flag):
        return jnp.ones_like(zeros)
    if op in ("min", "max") and not is_flag:
        if jnp.issubdtype(zeros.dtype, jnp.floating):
            return jnp.full_like(zeros, jnp.inf if op == "min" else -jnp.inf)
        limits = jnp.iinfo(zeros.dtype)
        return jnp.full_like(zeros, limits.max if op == "min" else limits.min)
    return ~zeros if op == "band" else zeros
