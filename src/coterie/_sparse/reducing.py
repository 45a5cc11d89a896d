"""all_reduce, reduce and reduce_scatter of SparseRows.

Every rank first merges its own entries. A reduction then takes one of three routes, which give the
same bits:

- Direct. Each rank sends all its entries to those who want the result, in one round. That moves
  ranks x rows, so it is for few entries, and for two ranks on a network, where nothing moves less.
- Partitioned. The ranks work out the union of their rows, and cut it into equal parts. Each
  reduces one part and passes it on, so none sends or receives more than twice the union.
- Dense. If most ranks have most of the union, they fill the gaps and reduce it as an array, which
  sends no more row numbers, reduces as it receives, and crosses the network once for each host.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from coterie._arrays import checks
from coterie._arrays.inputs import Input, Kind, NDArray, Spec
from coterie._calls import ops, prepared
from coterie._calls.prepared import Words
from coterie._calls.rounds import Call, Rounds
from coterie._native.sparse import Grouping, sum_packed
from coterie._plans.planner import Planner
from coterie._sparse import entries, transfers
from coterie._sparse.entries import ROW, WITHHELD, Entries, Merger
from coterie._sparse.layouts import Layout, layout_name
from coterie._sparse.rows import SparseRows, assemble, refuse_out, take_apart

# The bytes that a rank may send directly, to all others together. More rounds cost about as much.
MOST_DIRECT = 256 * 1024
# The share of the union that the ranks must have on average for it to be reduced as an array.
LEAST_DENSE = 0.8
# The bytes of a rank's part that one round reduces. What is merged and what arrives for it then
# stays in the cache, in memory that the allocator reuses. Fresh pages cost more than the sums.
STRETCH = 1024 * 1024
_LONGEST_KEPT_ROW = 64 * 1024


def all_reduce(planner: Planner, x: SparseRows, op: object, out: object) -> Call:
    return _call(planner, "all_reduce", "", x, op, out, None)


def reduce(planner: Planner, x: SparseRows, op: object, root: object, out: object) -> Call:
    top = checks.rank(root, "root", planner.size)
    return _call(planner, "reduce", f", root={top}", x, op, out, top)


def reduce_scatter(
    planner: Planner, x: SparseRows, op: object, counts: object, layout: object, out: object
) -> Call:
    name = layout_name(layout)
    if counts is not None:
        raise TypeError("SparseRows are cut by layout='block' or 'cyclic', and take no counts")
    shards = Layout(name == "cyclic", x.height, planner.size)
    return _call(planner, "reduce_scatter", f", layout={name}", x, op, out, shards)


def _call(
    planner: Planner,
    name: str,
    options: str,
    x: SparseRows,
    op: object,
    out: object,
    to: Layout | int | None,
) -> Call:
    refuse_out(out)
    table, kind, given = take_apart(x)
    how = _reduction(planner, name, options, ops.op_name(op), table)
    rounds = how.scatter(given, kind, to) if isinstance(to, Layout) else how.reduce(given, kind, to)
    return Call(how.words, given.nbytes, rounds)


class _Reduction:
    """All about a call that doesn't depend on its entries."""

    def __init__(self, planner: Planner, name: str, options: str, op: str, table: Spec) -> None:
        if op not in ("sum", "avg"):
            raise TypeError(
                f"op={op!r} is not defined for SparseRows, whose rows add up: use 'sum' or 'avg'"
            )
        self.planner, self.op, self.table = planner, op, table
        self.words = Words(name, f"{entries.in_words(table)}, op={op}{options}")
        self._kernel = ops.reduction(op, table.name, planner.size)  # No average of integers.
        self._sum = ops.reduction("sum", table.name, 1)
        self._leaves = entries.leaves(planner.topology.hosts)
        width = entries.row_size(table)
        self._zero = entries.zero(table) if width <= _LONGEST_KEPT_ROW else None
        is_always_direct = planner.size == 2 and not planner.topology.is_shared_memory
        self._cost = 0 if is_always_direct else (ROW.itemsize + width) * (planner.size - 1)

    def scatter(self, given: Entries, kind: Kind, layout: Layout) -> Rounds[SparseRows]:
        own = Merger(self.table, given._replace(rows=layout.places(given.rows)))
        bounds = itertools.pairwise(own.bounds(layout.starts))
        parts = yield from self._swap([own.part(start, stop) for start, stop in bounds])
        places, values = self._reduce(parts)
        rows = layout.rows(places, self.planner.rank)
        return assemble(self.table, kind, (rows, values))

    def reduce(self, given: Entries, kind: Kind, root: int | None) -> Rounds[SparseRows | None]:
        planner, grouping = self.planner, Grouping([given.rows])
        wanted = root is None or root == planner.rank
        # Packed entries go to those who want them. A rank that has too many tells all instead.
        if len(grouping) * self._cost > MOST_DIRECT:
            sent = [WITHHELD] * planner.size
        elif root is None:
            sent = [grouping.packed(self._sum, given.values)] * planner.size
        else:
            sent = [prepared.NOTHING] * planner.size
            sent[root] = grouping.packed(self._sum, given.values)
        blocks = yield prepared.to_each(planner, sent)
        blocks[planner.rank] = sent[planner.rank]
        if wanted:
            zero = entries.zero(self.table) if self._zero is None else self._zero
            if result := sum_packed(self._kernel, blocks, self._leaves, zero):
                return assemble(self.table, kind, result)
        elif not any(map(len, blocks)):
            return None

        own = Merger(self.table, given, grouping)
        union, total = yield from self._union(own.rows)
        if total >= LEAST_DENSE * planner.size * len(union):
            values = yield from self._densely(given, own.whole(), union, root)
        else:
            values = yield from self._in_parts(own, union, root)
        return assemble(self.table, kind, (union, values)) if wanted else None

    def _union(self, rows: NDArray) -> Rounds[tuple[NDArray, int]]:
        """All ranks' rows, and the sum of their numbers."""
        size = self.planner.size
        # Beside wide values, the row numbers of a few ranks weigh little.
        if (size - 2) * ROW.itemsize <= entries.row_size(self.table) // 8:
            lists = yield from transfers.swap_rows(self.planner, [rows] * size)
            return Grouping(lists).rows(), sum(map(len, lists))
        # Otherwise each rank first rids a share of them of repeats.
        lists = yield from transfers.swap_rows(self.planner, _deal(rows, size))
        share = np.append(Grouping(lists).rows(), sum(map(len, lists)))
        arrived = yield prepared.to_all(self.planner, share)
        shares = [data.view(ROW) for data in arrived]
        return Grouping([s[:-1] for s in shares]).rows(), sum(int(s[-1]) for s in shares)

    def _in_parts(self, own: Merger, union: NDArray, root: int | None) -> Rounds[NDArray]:
        """A round takes a stretch of every part, so all ranks work wherever their rows lie."""
        rank, size = self.planner.rank, self.planner.size
        rounds = len(union) * entries.row_size(self.table) // (size * STRETCH) + 1
        bounds = [len(union) * i // (size * rounds) for i in range(size * rounds + 1)]
        stretches = list(itertools.pairwise(own.bounds(union[bounds[:-1]])))
        start, stop = bounds[rank * rounds], bounds[(rank + 1) * rounds]
        wanted = root in (None, rank)
        values = entries.empty_values(self.table, len(union) if wanted else stop - start)
        part = values[start:stop] if wanted else values
        for i in range(rounds):
            sent = [own.part(*stretch) for stretch in stretches[i::rounds]]
            at = rank * rounds + i
            out = part[bounds[at] - start : bounds[at + 1] - start]
            self._reduce((yield from self._swap(sent)), out)
        yield prepared.to_all(self.planner, part, root, values if wanted else None)
        return values

    def _densely(
        self, given: Entries, own: Entries, union: NDArray, root: int | None
    ) -> Rounds[NDArray]:
        values = own.values
        if len(own.rows) < len(union):
            values = entries.empty_values(self.table, len(union))
            places = np.searchsorted(union, own.rows)
            gaps = np.ones(len(union), bool)
            gaps[places] = False
            values[places], values[gaps] = own.values, entries.zero(self.table)
        source = Input(values, self.table.shaped(*values.shape), Kind.NUMPY)
        is_input = np.may_share_memory(values, given.values)
        out = None if is_input or root not in (None, self.planner.rank) else source
        result: NDArray = yield prepared.reduction(self.planner, source, self.op, root, out)
        return result

    def _swap(self, parts: list[Entries]) -> Rounds[list[Entries]]:
        return transfers.swap_entries(self.planner, self.table, parts)

    def _reduce(self, parts: list[Entries], out: NDArray | None = None) -> Entries:
        return entries.reduce(self.table, self.op, self.planner.topology.hosts, parts, out)


_reduction = functools.lru_cache(maxsize=256)(_Reduction)


def _deal(rows: NDArray, count: int) -> list[NDArray]:
    """Rows in `count` lists, by a hash, so that no stride or cluster falls to one of them."""
    mixed = rows.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    # NumPy sorts 16-bit keys in linear time.
    owners = ((mixed >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)).astype(np.uint16)
    dealt = rows[np.argsort(owners, kind="stable")]
    bounds = [0, *itertools.accumulate(np.bincount(owners, minlength=count).tolist())]
    return [dealt[start:stop] for start, stop in itertools.pairwise(bounds)]
