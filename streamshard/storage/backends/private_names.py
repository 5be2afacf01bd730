"""Every use of a private name of s3fs, gcsfs or botocore. tests/storage/test_private_names.py fails when one moves.

Neither file system has a public way to see each of its requests, and botocore has none to send a request again
or to show how it would.
"""

from __future__ import annotations

import functools
import ssl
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


async def secret_key(client: Any) -> str | None:
    """The key with which a botocore client signs now. It comes from the credentials that the client already has."""
    credentials = client._request_signer._credentials
    return (await credentials.get_frozen_credentials()).secret_key if credentials else None


def connects_directly(client: Any, url: str) -> bool:
    """Whether a botocore client reaches this URL with its usual HTTP library, and through no proxy."""
    from aiobotocore.httpsession import AIOHTTPSession  # type: ignore[import-untyped]

    session = client._endpoint.http_session
    return type(session) is AIOHTTPSession and not session._proxy_config.proxy_url_for(url)


def tls_context(client: Any) -> ssl.SSLContext | None:
    """What a client that has connected directly checks certificates with, and takes its own certificate from."""
    context = client._endpoint.http_session._sessions[None].connector._ssl
    return context if isinstance(context, ssl.SSLContext) else None
