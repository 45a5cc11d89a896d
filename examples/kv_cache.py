"""Move a paged KV cache from a prefill rank to a decode rank.

    coterie run -n 2 examples/kv_cache.py

Rank 0 computes each prompt's keys and values into whatever pages it has free. Rank 1 reserves
pages of its own, and rank 0 writes each layer straight into them while it computes the next.
Rank 1 makes no call for any of that: one notification tells it that the request is there.
"""

import numpy as np

import coterie

PREFILL, DECODE = 0, 1
LAYERS, PAGES, TOKENS_PER_PAGE, WIDTH = 4, 256, 16, 64
PAGE = TOKENS_PER_PAGE * 2 * WIDTH  # A page holds keys and values.
PROMPTS = [700, 33, 1500, 16, 980]  # Their lengths in tokens.


def keys_and_values(request, layer):
    """Stands in for a layer of the model."""
    rng = np.random.default_rng([request, layer])
    return rng.standard_normal((PROMPTS[request], 2, WIDTH), np.float32)


def attend(query, tokens):
    weights = np.exp(tokens[:, 0] @ query / np.sqrt(WIDTH))
    return weights @ tokens[:, 1] / weights.sum()


def take_pages(free, request):
    return np.array([free.pop() for _ in range(0, PROMPTS[request], TOKENS_PER_PAGE)])


def prefill(world, window, cache, free):
    for request, length in enumerate(PROMPTS):
        own, theirs = take_pages(free, request), world.recv(DECODE, tag=request)
        page, slot = np.divmod(np.arange(length), TOKENS_PER_PAGE)
        for layer in range(LAYERS):
            cache[layer, own[page], slot] = keys_and_values(request, layer)
            first = layer * PAGES
            batch = window.batch(DECODE)
            batch.put_blocks(cache, (first + own) * PAGE, (first + theirs) * PAGE, PAGE)
            if layer == LAYERS - 1:
                batch.notify(request)
            sent = batch.submit()
        sent.wait()  # Batches to one rank finish in order, so all these pages are free again.
        free.extend(own)
    print(f"prefill wrote {window.stats()['posted'] - len(PROMPTS)} pages")


def decode(world, window, cache, free):
    tables = [take_pages(free, request) for request in range(len(PROMPTS))]
    for request, table in enumerate(tables):
        world.send(table, PREFILL, tag=request)
    query, right = np.ones(WIDTH, np.float32), 0
    for request, table in enumerate(tables):
        window.wait_notify(PREFILL, request)
        tokens = cache[:, table].reshape(LAYERS, -1, 2, WIDTH)[:, : PROMPTS[request]]
        right += all(
            np.allclose(
                attend(query, tokens[layer]), attend(query, keys_and_values(request, layer))
            )
            for layer in range(LAYERS)
        )
    print(f"decode matched a single process on {right} of {len(PROMPTS)} requests")


def main():
    world = coterie.init()
    if world.size != 2:
        raise SystemExit("this example needs two ranks: coterie run -n 2 examples/kv_cache.py")
    cache = world.zeros((LAYERS, PAGES, TOKENS_PER_PAGE, 2, WIDTH), np.float32)
    free = list(np.random.default_rng(world.rank).permutation(PAGES))
    with world.window(cache) as window:
        (prefill if world.rank == PREFILL else decode)(world, window, cache, free)


if __name__ == "__main__":
    main()
