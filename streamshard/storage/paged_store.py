"""Reading small ranges by the page, so that later reads of their neighbours need no request."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from streamshard.storage.store import Store

_KEPT_BYTES = 32 << 20


class PagedStore(Store):
    """Reads the files of a `store`, which have these `sizes`, and keeps the pages that it used last."""

    def __init__(self, store: Store, sizes: Mapping[str, int], page_size: int) -> None:
        vars(self).update(vars(store))
        self._store = store
        self._sizes = sizes
        self._page_size = page_size
        self._page = functools.lru_cache(_KEPT_BYTES // page_size)(self._fetch_page)

    def read_range(self, name: str, start: int, end: int, again: bool = False) -> bytes | memoryview:
        """Reads a range from its kept page, or directly if it spans pages. `again` forgets all pages first."""
        if again:
            self._page.cache_clear()
        number, offset = divmod(start, self._page_size)
        if again or offset + end - start > self._page_size:
            return self._store.read_range(name, start, end, again)
        return self._page(name, number)[offset : offset + end - start]

    def _fetch_page(self, name: str, number: int) -> bytes:
        start = number * self._page_size
        return bytes(self._store.read_range(name, start, min(start + self._page_size, self._sizes[name])))
