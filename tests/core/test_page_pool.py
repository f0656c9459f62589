"""A page is free, cached or held, and never two of those."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from pdray.core.cache.page_pool import PagePool


@pytest.mark.parametrize("seed", range(20))
def test_pool_agrees_with_a_plain_model_under_random_use(seed):
    random = Random(seed)
    pool = PagePool(size := random.randint(1, 40))
    holdings, indexed, names = [], {}, (str(number).encode() for number in count())

    for _ in range(500):
        held = Counter(page for pages in holdings for page in pages)
        assert (pool.num_in_use, pool.num_available) == (len(held), size - len(held))
        [move] = random.choices(["allocate", "release", "index", "share", "clear"], [8, 10, 8, 4, 1])
        if move == "allocate":
            num_free = size - len(held.keys() | indexed.keys())
            pages = pool.allocate(wanted := random.randint(0, pool.num_available))
            assert len(set(pages)) == wanted and set(pages) <= set(range(size)) - held.keys()
            evicted = [page for page, name in indexed.items() if not pool.match([name])]
            assert sorted(evicted) == sorted(indexed.keys() & pages) and len(evicted) == max(0, wanted - num_free)
            indexed = {page: name for page, name in indexed.items() if page not in evicted}
            holdings.append(pages)
        elif move == "release" and holdings:
            pool.release(holdings.pop(random.randrange(len(holdings))))
        elif move == "index" and (unnamed := sorted(held.keys() - indexed.keys())):
            page = random.choice(unnamed)
            indexed[page] = next(names)
            pool.index(indexed[page], page)
        elif move == "share" and indexed:
            page = random.choice(list(indexed))
            assert pool.match([indexed[page]]) == [page]
            pool.retain([page])
            holdings.append([page])
        elif move == "clear":
            pool.clear_index()
            assert not any(pool.match([name]) for name in indexed.values())
            indexed = {}

    for pages in holdings:
        pool.release(pages)
    pool.clear_index()
    assert pool.allocate(size) == list(range(size)), "freed pages join up into one run again"


def test_allocation_prefers_one_run_to_scattered_pages():
    pool = PagePool(16)
    pool.allocate(16)
    pool.release([0, 2, 4, 8, 9, 10, 14])
    assert pool.allocate(3) == [8, 9, 10]


def test_eviction_shortens_a_prefix_from_its_end():
    pool, names = PagePool(3), [b"a", b"b", b"c"]
    pages = pool.allocate(3)
    for name, page in zip(names, pages, strict=True):
        pool.index(name, page)
    pool.release(pages)
    pool.allocate(1)
    assert pool.match(names) == pages[:2]


def test_prompts_still_get_long_runs_when_every_page_has_been_reused_many_times():
    random, pool, names = Random(0), PagePool(4096), (str(number).encode() for number in count())
    live, prompts = [], []
    for _ in range(1500):
        while len(live) < 24:
            prompts.append(pool.allocate(random.randint(16, 128)))
            live.append(list(prompts[-1]))
        for pages in list(live):
            pages += pool.allocate(1, after=pages[-1])
            if random.random() < 0.04:
                live.remove(pages)
                for page in pages[:-1]:
                    pool.index(next(names), page)
                pool.release(pages)

    num_runs = sum(page + 1 not in pages for pages in prompts[-100:] for page in pages)
    assert sum(map(len, prompts[-100:])) / num_runs > 10
    assert pool.num_cached >= 2 / 3 * pool.num_available
