"""The ways a payload crosses shared memory: in its slot, in a pair buffer, and in the ring."""

import time

import numpy as np
import oracle
import pytest
from harness import MIXED, SHM
from oracle import reduced, same, sample


def test_every_length_that_fits_a_slot_and_a_few_more():
    def body(world):
        for length in range(130):
            xs = [sample("uint8", (length,), length, rank) for rank in range(2)]
            same(world.all_gather(xs[world.rank]), np.concatenate(xs), length)
            same(world.all_reduce(xs[world.rank], "bxor"), xs[0] ^ xs[1], length)

    SHM.run(body, 2)


def test_long_copies_between_any_places_in_a_page():
    def body(world):
        page, length = 4096, 3 * 4096 + 77
        memory = np.zeros(6 * page, np.uint8)
        x = sample("uint8", (length,), 0, 0)
        for offset in range(1, page, 37):
            memory[:] = 0
            out = memory[offset : offset + length]
            out[:] = x if world.rank == offset % 2 else 0
            world.broadcast(out, root=offset % 2, out=out)
            same(out, x, offset)
            assert not memory[:offset].any() and not memory[offset + length :].any()

    SHM.run(body, 2)


@pytest.mark.parametrize(("layout", "size"), [(SHM, 2), (SHM, 3), (MIXED, 6)], ids=["2", "3", "6"])
def test_pair_buffers_piled_up_at_either_end_of_a_pair(layout, size):
    """A broadcast leaves the root no pair buffers. A late rank makes the others run ahead."""

    def body(world):
        hosts, rng = oracle.hosts(world), np.random.default_rng(0)
        for number in range(40):
            length = int(rng.choice([100, 3000, 40_000, 500_000]))
            dtype = str(rng.choice(["float16", "float32"]))
            root, late = rng.integers(size, size=2).tolist()
            xs = [sample(dtype, (length,), number, rank) for rank in range(size)]
            x = xs[world.rank]
            for _ in range(rng.integers(3)):
                same(world.broadcast(x, root=root), xs[root], number)
            if world.rank == late:
                time.sleep(0.002)
            same(world.all_reduce(x, out=x.copy()), total := reduced(xs, "sum", hosts), number)
            same(world.all_reduce(x, out=x), total, number)

    layout.run(body, size)
