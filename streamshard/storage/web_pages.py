"""A web page that a proxy, a login portal or a server under maintenance sends, with status 200, in place of a file."""

from __future__ import annotations

import re

PAGE_HEAD_BYTES = 1024
_START = rb"(\xef\xbb\xbf)?\s*"
_ANY_TAG = re.compile(_START + rb"<[!?a-z]", re.I)
_HTML_TAG = re.compile(_START + rb"(<[?!][^>]*>\s*)*<(!doctype\s+html|html|head|body|title|error>\s*<code)[\s>]", re.I)
_DATASET_FILE = re.compile(r"/(manifest\.pb|shard-[0-9a-f]{32}\.\w+)$")
_TEXT_TYPE = re.compile(r"text/|application/([\w.-]+\+)?(json|xml)", re.I)
_NOTICE = re.compile(_START + rb"(?!version https://git-lfs)[ -~]{4}[^\0-\x08\x0e-\x1f]*")
_SUFFIX = re.compile(r"\.([a-z][a-z0-9]*)$")
_PAGE_SUFFIXES = frozenset({"htm", "html", "shtml", "xhtml", "asp", "aspx", "jsp", "php"})


class WebPage(Exception):
    """Backends do not know this exception, so it reaches the retry policy, which takes it for an outage."""

    def __init__(self) -> None:
        super().__init__("the server sent a web page in place of the file")


def is_html(content_type: str | None) -> bool:
    return (content_type or "").lower().startswith(("text/html", "application/xhtml"))


def check_not_a_page(path: str, content_type: str | None, head: bytes) -> None:
    """Raises `WebPage` if a body that starts with `head` is one, unless `path` may well name a page or a folder.

    A dataset's files are binary, so in their place any text is such a page, be it JSON, XML or a bare sentence.
    """
    path = path.partition("?")[0]
    if _DATASET_FILE.search(path) and _TEXT_TYPE.match(content_type or "") and _NOTICE.fullmatch(head):
        raise WebPage
    if (content_type or "").startswith("text/plain"):
        return
    if (_ANY_TAG if is_html(content_type) else _HTML_TAG).match(head, 0, PAGE_HEAD_BYTES):
        suffix = _SUFFIX.search(path.lower())
        if suffix and suffix[1] not in _PAGE_SUFFIXES:
            raise WebPage
