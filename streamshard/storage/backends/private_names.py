"""Every use of a private name of s3fs, gcsfs or botocore. tests/storage/test_private_names.py fails when one moves.

Neither file system has a public way to see each of its requests, and botocore has none to send a request again.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

import fsspec.asyn

Wrapper = Callable[..., Awaitable[Any]]  # Takes the library's own coroutine function, and then its arguments.


def wrap_gcs_calls(files: Any, wrapper: Wrapper) -> None:
    files._call = functools.partial(wrapper, files._call)


def wrap_s3_calls(files: Any, wrapper: Wrapper) -> None:
    files._call_s3 = functools.partial(wrapper, files._call_s3)
    files.call_s3 = functools.partial(fsspec.asyn.sync, files.loop, files._call_s3)


def call_s3(files: Any, method: str, **options: Any) -> Any:
    """s3fs's `call_s3` as a coroutine."""
    return files._call_s3(method, **options)


def send_signed(client: Any, request: Any) -> Any:
    """A coroutine that sends a signed request through the connections of a botocore client."""
    return client._endpoint.http_session.send(request)
