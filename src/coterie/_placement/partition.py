"""Divides ranks among hosts of fixed sizes, so that the weight between hosts is small.

The best division is NP-hard to find. This grows several, host by host, and improves each by the
swaps of Kernighan and Lin. Every machine must reach the same one, so the arithmetic is in integers
and the effort is counted in steps, not seconds.
"""

from __future__ import annotations

import random

import numpy as np

from coterie._arrays.inputs import NDArray

_NEVER = -(2**62)  # Below any gain, even with all the weights added to it.
_MOST_STARTS = 24
_MOST_STEPS = 40_000  # Of growing or swapping; each takes some microseconds.
_ENTRIES_PER_STEP = 2000  # Of a matrix that is read whole.
_PARTNERS = 6  # A host swaps only with those that it talks to most.
_PATIENCE = 24  # Swaps that gain nothing, before a pair of hosts is given up.


def partition(weights: NDArray, given: NDArray) -> NDArray:
    """A host for each rank, as many on each as in `given`.

    `weights` is symmetric with a zero diagonal, and its sum is below 2**61.
    """
    sizes = np.bincount(given)
    if len(sizes) in (1, len(given)) or _cut(weights, given) == 0:
        return given
    search = _Search(weights, sizes)
    found = [given]
    for start in range(_MOST_STARTS):
        if search.steps < _MOST_STEPS // 2:
            found.append(search.grow(thrifty=start % 2 == 1, from_edge=start < 4 or start % 4 < 2))
    # The most promising come first, since the steps may run out.
    found.sort(key=lambda hosts: _cut(weights, hosts))
    return min(map(search.improve, found), key=lambda hosts: _cut(weights, hosts))


def _cut(weights: NDArray, hosts: NDArray) -> int:
    return int(weights.sum(where=hosts[:, None] != hosts))


class _Search:
    def __init__(self, weights: NDArray, sizes: NDArray) -> None:
        self.weights = weights
        self.sizes = sizes
        self.steps = 0
        self.random = random.Random(0).random  # The one method that Python keeps stable.

    def grow(self, thrifty: bool, from_edge: bool) -> NDArray:
        """Fills one host after another, each time with the rank that its members pull most.

        If `thrifty`, what a rank would still send elsewhere counts against it. A host's first rank
        is the one with least of that if `from_edge`, and else any.
        """
        weights, count = self.weights, len(self.weights)
        hosts = np.full(count, -1)
        loose = weights.sum(axis=1)  # Each rank's weight to those that have no host yet.
        luck = np.array([self.random() for _ in range(count)])
        for host in sorted(range(len(self.sizes)), key=lambda _: self.random()):
            pull = np.where(hosts < 0, 0, _NEVER)
            # Ties go to the neighbours of the oldest members, which keeps a mesh's blocks square.
            met = np.full(count, count)
            for turn in range(self.sizes[host]):
                if turn or from_edge:
                    score = pull - loose if thrifty else pull
                    best = np.flatnonzero(score == score.max())
                    rank = best[np.lexsort([luck[best], loose[best], met[best]])[0]]
                else:
                    rank = np.where(hosts < 0, luck, 1).argmin()
                hosts[rank] = host
                pull += weights[rank]
                pull[rank] = _NEVER
                loose -= weights[rank]
                met[(weights[rank] > 0) & (met > turn)] = turn
        self.steps += count
        return hosts

    def improve(self, hosts: NDArray) -> NDArray:
        hosts = hosts.copy()
        changed = set(range(len(self.sizes)))
        while changed and self.steps < _MOST_STEPS:
            pairs = [pair for pair in self._pairs(hosts) if not changed.isdisjoint(pair)]
            changed = set()
            for pair in pairs:
                if self.steps < _MOST_STEPS and self._swap(hosts, *pair):
                    changed.update(pair)
        return hosts

    def _pairs(self, hosts: NDArray) -> list[tuple[int, int]]:
        """The hosts between which swaps are worth trying, heaviest first."""
        order, firsts = np.argsort(hosts), np.cumsum(self.sizes) - self.sizes
        between = np.add.reduceat(np.add.reduceat(self.weights[order], firsts)[:, order], firsts, 1)
        np.fill_diagonal(between, 0)
        partners = np.argsort(-between, kind="stable")[:, :_PARTNERS].tolist()
        self.steps += len(hosts) ** 2 // _ENTRIES_PER_STEP
        pairs = {(min(a, b), max(a, b)) for a, own in enumerate(partners) for b in own}
        return sorted((pair for pair in pairs if between[pair]), key=lambda p: (-between[p], p))

    def _swap(self, hosts: NDArray, first: int, second: int) -> bool:
        """Swaps ranks of two hosts pair by pair, even at a loss, and keeps the best run."""
        ranks = np.flatnonzero((hosts == first) | (hosts == second))
        side = np.where(hosts[ranks] == first, 1, -1)
        # What moving one rank over adds to the gain of moving another.
        effect = 2 * self.weights[np.ix_(ranks, ranks)] * side[:, None] * side
        gain = -effect.sum(axis=1) // 2
        moved: list[int] = []
        total = best = kept = 0
        for _ in range(min(self.sizes[first], self.sizes[second])):
            one = gain.argmax()
            total += gain[one]
            gain += effect[one]
            gain[one] = _NEVER
            other = np.where(side == side[one], 2 * _NEVER, gain).argmax()
            total += gain[other]
            gain += effect[other]
            gain[other] = _NEVER
            moved += [int(one), int(other)]
            if total > best:
                best, kept = total, len(moved)
            elif len(moved) - kept >= 2 * _PATIENCE:
                break
        self.steps += 2 + len(moved) // 2 + len(ranks) ** 2 // _ENTRIES_PER_STEP
        crossing = ranks[moved[:kept]]
        hosts[crossing] = first + second - hosts[crossing]
        return kept > 0
