"""Free pages, kept as runs because adjacent pages cross UCX as one copy."""


class FreeRuns:
    def __init__(self, num_pages: int) -> None:
        # Runs by the bit length of their size, each as start -> end.
        self._by_size: list[dict[int, int]] = [{} for _ in range(num_pages.bit_length() + 1)]
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._num_free = 0
        self._add(0, num_pages)

    def __len__(self) -> int:
        return self._num_free

    def take(self, count: int) -> list[int]:
        """Takes a small run that is long enough, or else the longest runs."""
        assert count <= self._num_free
        pages: list[int] = []
        while missing := count - len(pages):
            candidates = [next(reversed(runs.items())) for runs in self._by_size if runs]
            start, end = next((run for run in candidates if run[1] - run[0] >= missing), candidates[-1])
            self._remove(start, end)
            cut = min(end, start + missing)
            self._add(cut, end)
            pages += range(start, cut)
        return pages

    def give(self, page: int) -> None:
        start, end = self._start_of.get(page, page), self._end_of.get(page + 1, page + 1)
        self._remove(start, page)
        self._remove(page + 1, end)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        if start < end:
            self._by_size[(end - start).bit_length()][start] = self._end_of[start] = end
            self._start_of[end] = start
            self._num_free += end - start

    def _remove(self, start: int, end: int) -> None:
        if start < end:
            del self._by_size[(end - start).bit_length()][start], self._end_of[start], self._start_of[end]
            self._num_free -= end - start
