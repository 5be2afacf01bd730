"""A server's refusal, found in whichever exception a backend has wrapped it in."""

from __future__ import annotations

import email.utils
import re
import time
from collections.abc import Mapping
from typing import Any

BUSY = {408, 425, 429, *range(500, 600)} - {501, 505, 507}  # The statuses that may pass.


class Refusal(Exception):
    """An HTTP status that is no success. Backends do not know this exception, so they neither retry nor hide it."""

    def __init__(self, status: int, headers: Mapping[str, str], code: str = "", operation: str = "") -> None:
        super().__init__()
        self.status = status
        self.code = code  # This and the operation are S3's.
        self.operation = operation
        self.headers = {name.lower(): value for name, value in headers.items()}

    @property
    def wait(self) -> float:
        """The seconds that a busy server asks us to wait, by Retry-After or by a RateLimit header that is used up."""
        if self.status not in BUSY:
            return 0
        after = self.headers.get("retry-after", "").strip()
        waits = re.findall(r"\br=0\s*;\s*t=(\d+)", self.headers.get("ratelimit", ""))
        if re.fullmatch(r"\d+(\.\d+)?", after):
            waits.append(after)
        elif then := _moment(after):
            waits.append(then - (_moment(self.headers.get("date", "")) or time.time()))  # By the server's own clock.
        return max([0, *map(float, waits)])

    @property
    def limit(self) -> str:
        """The rate limit in words, where the server states it as the Hugging Face Hub does."""
        stated = re.search(r"\bq=(\d+).*?\bw=(\d+)", self.headers.get("ratelimit-policy", ""))
        return f"{stated[1]} requests in {stated[2]} s" if stated and self.status == 429 else ""


def refusal_in(error: BaseException | None) -> Refusal | None:
    """The server's answer that caused the error, if one did."""
    while error is not None:
        if isinstance(error, Refusal):
            return error
        response: Any = getattr(error, "response", None)
        if isinstance(response, dict):
            about = response.get("ResponseMetadata", {})
            code = str(response.get("Error", {}).get("Code") or "")
            status = about.get("HTTPStatusCode")
            headers = about.get("HTTPHeaders")
        else:
            status = _first(int, (error, response), "status", "status_code", "code")
            code = ""
            headers = _first(Mapping, (error, response), "headers")
        # aiohttp calls an answer that it cannot parse a 400.
        garbled = any("aiohttp.http_" in type(one).__module__ for one in (error, error.__cause__))
        if isinstance(status, int) and 300 <= status < 600 and not garbled:
            return Refusal(int(status), headers or {}, code, getattr(error, "operation_name", ""))
        error = error.__cause__
    return None


def _first(kind: type, holders: tuple[object, ...], *names: str) -> Any:
    """The first attribute of these `names`, on any of the `holders`, that is of this `kind`, or None."""
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if isinstance(value, kind)), None)


def _moment(date: str) -> float:
    """An HTTP date in seconds since 1970, or 0 if it is none."""
    try:
        return email.utils.parsedate_to_datetime(date).timestamp()
    except (ValueError, OverflowError):
        return 0
