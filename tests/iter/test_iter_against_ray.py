"""The same programs on ray.util.iter and on coterie.iter."""

import functools
import itertools
import random

import pytest

import coterie.iter

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def theirs(ray):
    from ray.util import iter

    return iter


@functools.cache
def actors(ray, base):
    """Actors that take a new source for each program, since starting one is slow."""

    @ray.remote
    class Reusable(base):
        def __init__(self):
            pass

        def load(self, source, repeat):
            base.__init__(self, source, repeat)

    return [Reusable.remote() for _ in range(3)]


def on_actors(ray, module, sources, repeat):
    chosen = actors(ray, module.ParallelIteratorWorker)[: len(sources)]
    ray.get([a.load.remote(source, repeat) for a, source in zip(chosen, sources, strict=True)])
    return module.from_actors(chosen, name="source")


class Numbering:
    def __init__(self):
        self.calls = 0

    def __call__(self, item):
        self.calls += 1
        return self.calls, item


def random_stage(rng, it, shuffle):
    size, seed = rng.randint(1, 4), rng.randrange(100)
    stages = [
        lambda: it.for_each(lambda item: [item, size]),
        lambda: it.for_each(Numbering()),
        lambda: it.transform(lambda items: (a for a, _ in itertools.pairwise(items))),
        lambda: it.transform(lambda items: (x for n, x in enumerate(items) if n % 3 != 1)),
        lambda: it.for_each(Numbering()).filter(lambda pair: pair[0] % (size + 1)),
        lambda: it.batch(size),
        lambda: it.batch(size).flatten(),
        lambda: it.combine(lambda item: [item] * size),
        lambda: shuffle(size, seed),
    ]
    return rng.choice(stages)()


def program(seed, make):
    """What a random program sees. `make(sources, repeat)` is its constructor."""
    rng = random.Random(seed)
    repeat = rng.random() < 0.3
    sources, continues = [], repeat
    for shard in range(rng.randint(1, 3)):
        items = list(range(100 * shard, 100 * shard + rng.randint(repeat, 9)))
        kinds = [items, lambda items=items: items, lambda items=items: (x for x in items)]
        sources.append(rng.choice(kinds))
        continues |= sources[-1] is kinds[2]
    it = make(sources, repeat)
    for _ in range(rng.randint(0, 3)):
        # Only the first shard has the seed that Ray gives to all.
        most = 4 if it.num_shards() == 1 else 1
        it = random_stage(rng, it, lambda n, s, it=it, most=most: it.local_shuffle(min(n, most), s))
    if rng.random() < 0.25:
        it = it.select_shards(rng.sample(range(len(sources)), rng.randint(1, len(sources))))
    seen = [repr(it), it.num_shards()]
    # Ray loses items of a generator between readings, so only the first can be compared.
    for _ in range(1 if continues else 3):
        seen += [] if continues else it.take(rng.randint(1, 5))
        items = rng.choice([it.gather_sync, it.batch_across_shards])()
        for _ in range(rng.randint(0, 2)):
            items = random_stage(rng, items, items.shuffle)
        seen += [repr(items), items.take(rng.randint(1, 3)), items.take(rng.randint(1, 3))]
    if not continues:
        last = it.get_shard(rng.randrange(it.num_shards()))
        seen += [repr(last), list(last), list(last)]
        seen += [repr(it.gather_async()), sorted(map(repr, it.gather_async()))]
    return seen


def test_random_pipelines(engine, ray, theirs):
    def ours(seed, sources, repeat):
        if engine.name == "ray" and seed > 1:
            return on_actors(ray, coterie.iter, sources, repeat)
        return engine.from_iterators(sources, repeat, name="source")

    for seed in range(15):
        expected = program(seed, functools.partial(on_actors, ray, theirs))
        assert program(seed, functools.partial(ours, seed)) == expected, f"seed {seed}"


def local_program(seed, module, shared):
    rng = random.Random(seed)
    random.seed(seed)  # Fractional weights draw from this.

    def tree(depth):
        if not depth or rng.random() < 0.2:
            items = range(start := rng.randrange(1000), start + rng.randrange(12))
            it = module.LocalIterator(lambda _: items, shared(), name="leaf")
        else:
            first, *rest = (tree(depth - 1) for _ in range(rng.randint(2, 3)))
            weights = [rng.choice([0.5, 1, 2, 2.5]) for _ in range(len(rest) + 1)]
            options = rng.choice([{"deterministic": True}, {"round_robin_weights": weights}])
            it = first.union(*rest, **options)
        return random_stage(rng, it, it.shuffle) if rng.random() < 0.5 else it

    it = tree(2)
    if rng.random() < 0.5:
        copies = [c.batch(rng.randint(1, 3)) for c in it.duplicate(rng.randint(2, 3))]
        it = copies[0].union(*copies[1:], deterministic=rng.random() < 0.5)
    return repr(it), it.take(3), list(it)


def test_random_unions_and_copies(theirs):
    for seed in range(300):
        expected = local_program(seed, theirs, theirs.SharedMetrics)
        assert local_program(seed, coterie.iter, lambda: None) == expected, f"seed {seed}"


def constructors(module):
    items = module.from_items(["a", "b", "c"], 2)
    both = items.union(module.from_range(3, 1, repeat=True).for_each(lambda x: -x))
    parts = module.from_iterators([range(5)]).repartition(2)
    seen = [repr(both), both.num_shards(), both.take(8)]
    return [*seen, repr(parts), [list(shard) for shard in parts.shards()]]


_expected = functools.cache(constructors)


def test_constructors_union_and_repartition(engine, theirs):
    assert constructors(engine) == _expected(theirs)


def test_a_worker_read_by_hand(theirs):
    def by_hand(module):
        worker = module.ParallelIteratorWorker(range(9), False)
        worker.par_iter_init([lambda it: it.for_each(lambda x: x * 2)])
        seen = [worker.par_iter_next(), worker.par_iter_next_batch(0), worker.par_iter_slice(2, 1)]
        seen += [worker.par_iter_slice_batch(2, 0, 0), worker.par_iter_next_batch(200)]
        with pytest.raises(StopIteration):
            worker.par_iter_next()
        return seen

    assert by_hand(coterie.iter) == by_hand(theirs)
