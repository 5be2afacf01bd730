"""fsspec's chained URLs, such as `zip://train::s3://bucket/a.zip` and `simplecache::s3://bucket/train`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_CACHE = re.compile(r"(simplecache|filecache|blockcache|cached)(://)?::")
_CACHE_OPTIONS = re.compile(r"cache_(storage|storage_mode|check|mapper)|check_files|expiry_time|same_names")
WEB = ("http://", "https://")
TEMPORARY = "TMP"  # fsspec's name for a cache folder that is not kept.


def split_query(url: str) -> tuple[str, str]:
    """A web address without its query, and the query with its "?". In any other URL, that is a plain character."""
    place = url.partition("?")[0] if url.startswith(WEB) else url
    return place, url[len(place) :]


def links(url: str) -> list[str]:
    """The URLs that are chained, outermost first. The colons of an IPv6 address or of a query chain nothing."""
    place, query = split_query(url)
    *outer, last = re.split(r"::(?![0-9a-fA-F:.]*\])", place)
    return [*outer, last + query]


def protocol_of(link: str) -> str:
    """What comes before "://" in one URL of a chain, or "" if it has no such part."""
    return link.partition("://")[0] if "://" in link else ""


def without_cache(url: str, options: Mapping[str, Any]) -> tuple[str, Mapping[str, Any], Any]:
    """The URL and the options behind a leading fsspec cache, and that cache's folder, or None where there is none.

    fsspec's caches would serve an outdated manifest, and a shard that another thread or process is still downloading.
    """
    if not (cache := _CACHE.match(url)):
        return url, options, None
    url = url[cache.end() :]
    given = dict(options)
    given |= given.pop(cache[1], {})
    if len(links(url)) == 1:
        given |= given.pop(protocol_of(url) or "file", {})
    folder = given.get("cache_storage", TEMPORARY)
    url, options, _ = without_cache(url, {name: given[name] for name in given if not _CACHE_OPTIONS.fullmatch(name)})
    return url, options, folder[-1] if isinstance(folder, list) else folder
