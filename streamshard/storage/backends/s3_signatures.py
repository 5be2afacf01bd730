"""A request that botocore has signed, made to serve other ranges of its file and the other files of its folder.

botocore spends milliseconds on building, signing and parsing a request. A signature need not cover the range, and for
a file's neighbour only the path and the signature differ. So all that the options decide is still botocore's work.
"""

from __future__ import annotations

import hashlib
import hmac
import math
import re
import time
from typing import Any
from urllib.parse import urlsplit

PLAIN_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)  # It is the same in a key and in a URL.
_FRESH_SECONDS = 240  # S3 accepts a signature for 15 minutes.
_GRACE_SECONDS = 30
_KEPT = 256
_VERSION_4 = re.compile(r"(AWS4-HMAC-SHA256) Credential=[^/]+/([^,]+), SignedHeaders=([^,]+), Signature=(\w+)")


class SignedRequest:
    """A GET with no range. Its `neighbours` say whether it serves the other plainly named files of its folder too."""

    def __init__(self, request: Any, name: str, secret: str | None, made: float) -> None:
        """`request` is botocore's, for the file `name`. Without the `secret` key, a signed one serves only that."""
        self.request, self._name, self._expires = request, name, made + _FRESH_SECONDS
        self._renewing = False
        self._url = url = urlsplit(request.url)
        given = {
            key.lower(): value if isinstance(value, str) else value.decode() for key, value in request.headers.items()
        }
        given.pop("range", None)
        host = url.netloc.rpartition("@")[2].lower().removesuffix(":443" if url.scheme == "https" else ":80")
        self._headers = {"host": host, **given, "accept-encoding": "identity"}
        self._authorization = self._headers.pop("authorization", "")
        self._lines = "".join(f"{key}: {value}\r\n" for key, value in self._headers.items())
        self._heads: dict[str, bytes] = {}
        self._target = url.path + (f"?{url.query}" if url.query else "")
        self.neighbours = bool(PLAIN_NAME.fullmatch(name)) and not url.query and url.path.endswith(f"/{name}")
        if self.neighbours and self._authorization:
            self.neighbours = secret is not None and self._learn_to_sign(secret)

    @property
    def fresh(self) -> bool:
        return time.monotonic() < self._expires

    def serves(self) -> bool:
        """Whether to send it. The first caller to find it old must have it made anew, and the others go on meanwhile.

        Otherwise every range under way would go to botocore at once, and hold up the training loop.
        """
        if self.fresh:
            return True
        renewing, self._renewing = self._renewing, True
        return renewing and time.monotonic() < self._expires + _GRACE_SECONDS

    def expire(self) -> None:
        self._expires = -math.inf

    def url_and_headers(self, name: str) -> tuple[str, dict[str, str]]:
        target, authorization = self._for(name)
        headers = self._headers | ({"authorization": authorization} if authorization else {})
        return f"{self._url.scheme}://{self._url.netloc}{target}", headers

    def head(self, name: str) -> bytes:
        """The request as it is sent, without the empty line that ends it."""
        if not (head := self._heads.get(name)):
            target, authorization = self._for(name)
            last = f"authorization: {authorization}\r\n" if authorization else ""
            head = f"GET {target} HTTP/1.1\r\n{self._lines}{last}".encode()
            if len(self._heads) < _KEPT:
                self._heads[name] = head
        return head

    def _for(self, name: str) -> tuple[str, str]:
        if name == self._name:
            return self._target, self._authorization
        path = self._target.removesuffix(self._name) + name
        return path, self._authorization and f"{self._authorization.rpartition('=')[0]}={self._signature(path)}"

    def _learn_to_sign(self, secret: str) -> bool:
        """Whether Signature Version 4 with this key gives the very signature that botocore gave."""
        if not (parts := _VERSION_4.fullmatch(self._authorization)):
            return False
        algorithm, scope, signed, signature = parts.groups()
        self._key = f"AWS4{secret}".encode()
        for part in scope.split("/"):
            self._key = hmac.digest(self._key, part.encode(), "sha256")
        lines = "".join(f"{key}:{' '.join(self._headers.get(key, '').split())}\n" for key in signed.split(";"))
        self._after_path = f"\n\n{lines}\n{signed}\n{self._headers.get('x-amz-content-sha256')}"
        self._before_digest = f"{algorithm}\n{self._headers.get('x-amz-date')}\n{scope}\n"
        return self._signature(self._target) == signature

    def _signature(self, path: str) -> str:
        digest = hashlib.sha256(f"GET\n{path}{self._after_path}".encode()).hexdigest()
        # Unlike `hmac.digest`, this keeps the GIL.
        return hmac.new(self._key, f"{self._before_digest}{digest}".encode(), "sha256").hexdigest()
