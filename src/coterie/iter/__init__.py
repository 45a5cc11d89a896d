"""Parallel iterators, on local processes or Ray actors: a replacement for `ray.util.iter`.

from coterie.iter import from_range

squares = from_range(8, num_shards=4).for_each(lambda x: x * x)
print(sum(squares.gather_async()))
"""

from coterie.iter._constructors import from_actors, from_items, from_iterators, from_range
from coterie.iter._custom import ParallelIteratorWorker
from coterie.iter._errors import ShardError
from coterie.iter._local import LocalIterator
from coterie.iter._parallel import ParallelIterator

__all__ = [
    "LocalIterator",
    "ParallelIterator",
    "ParallelIteratorWorker",
    "ShardError",
    "from_actors",
    "from_items",
    "from_iterators",
    "from_range",
]
