"""What a backend's exception means, and how to tell the user."""

from __future__ import annotations

import enum
import errno
from collections.abc import Iterator

from streamshard.errors import CorruptDataError, ExistsError, NotFoundError, StorageError, StreamshardError


class Failure(enum.Enum):
    PASSING = enum.auto()
    EXPIRED = enum.auto()
    DENIED = enum.auto()
    NO_CREDENTIALS = enum.auto()
    NO_BACKEND = enum.auto()
    NO_BUCKET = enum.auto()
    MISSING = enum.auto()
    EXISTS = enum.auto()
    TRUNCATED = enum.auto()
    REFUSED = enum.auto()


class NoBucketError(NotFoundError):
    """Not even the bucket is there."""


_S3_CODES = {
    "NoSuchBucket": Failure.NO_BUCKET,
    # The answer to HEAD has no body, so there an expired token is a bare 400.
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "400"), Failure.EXPIRED),
    **dict.fromkeys(("InvalidToken", "AuthorizationHeaderMalformed"), Failure.DENIED),
    **dict.fromkeys(("SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"), Failure.PASSING),
    **dict.fromkeys(("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"), Failure.PASSING),
    **dict.fromkeys(("InternalError", "OperationAborted", "ConditionalRequestConflict"), Failure.PASSING),
}
_STATUSES = {
    **dict.fromkeys((401, 403, 407), Failure.DENIED),
    **dict.fromkeys((404, 410), Failure.MISSING),
    **dict.fromkeys((408, 425, 429, *range(500, 600)), Failure.PASSING),
    **dict.fromkeys((501, 505, 507), Failure.REFUSED),
    412: Failure.EXISTS,
    416: Failure.TRUNCATED,
}
# By name, since the backends are optional. An exception counts as its nearest class in this table.
_CLASSES = {
    "FileNotFoundError": Failure.MISSING,
    "FileExistsError": Failure.EXISTS,
    "PermissionError": Failure.DENIED,
    "ImportError": Failure.NO_BACKEND,
    **dict.fromkeys(("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"), Failure.NO_CREDENTIALS),
    **dict.fromkeys(("HTTPClientError", "ConnectionError", "IncompleteReadError", "EOFError"), Failure.PASSING),
    **dict.fromkeys(("FlexibleChecksumError", "CredentialRetrievalError", "TimeoutError"), Failure.PASSING),
    **dict.fromkeys(("BotoCoreError", "InvalidURL", "IsADirectoryError", "NotADirectoryError"), Failure.REFUSED),
    **dict.fromkeys(("ValueError", "TypeError", "LookupError", "AttributeError", "BadZipFile"), Failure.REFUSED),
    **dict.fromkeys(("NotImplementedError", "AssertionError", "TarError"), Failure.REFUSED),
}
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.EFBIG}
_PASSING_ON_MOUNTS = {errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN}
_WHERE_KEYS_GO = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or pass storage_options"


def classify(error: BaseException, local: bool) -> Failure:
    # The server's own answer counts first: fsspec reports some refusals and outages as a missing file.
    for cause in _causes(error):
        status, code = _answer(cause)
        if status:
            return _S3_CODES.get(code) or _STATUSES.get(status, Failure.REFUSED)
    if "CERTIFICATE_VERIFY_FAILED" in f"{error} {error.__cause__}":
        return Failure.REFUSED
    # A file system in memory or in an archive finds a file missing through a KeyError.
    if isinstance(error, FileNotFoundError | ValueError) and error.__cause__ and type(error.__cause__) is not KeyError:
        return classify(error.__cause__, local)
    known = next((_CLASSES[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in _CLASSES), None)
    number = getattr(error, "errno", None)
    passing = number in _PASSING_ON_MOUNTS if local else number not in _LASTING
    return known or (Failure.PASSING if passing else Failure.REFUSED)


def describe(error: BaseException) -> str:
    """May hold secrets."""
    for cause in _causes(error):
        status, code = _answer(cause)
        if status:
            return f"HTTP {status}, {code}: {error}" if code else f"HTTP {status}"
    error = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    return str(error).rstrip(".") or type(error).__name__


def explain(failure: Failure, url: str, detail: str) -> StreamshardError:
    s3 = url.startswith("s3")
    match failure:
        case Failure.MISSING:
            return NotFoundError(f"{url} does not exist. Check the URL.")
        case Failure.NO_BUCKET:
            return NoBucketError(f"The bucket of {url} does not exist. Check its name and the endpoint.")
        case Failure.EXISTS:
            return ExistsError(f"{url} already exists.")
        case Failure.TRUNCATED:
            return CorruptDataError("the file is truncated", shard=url)
        case Failure.NO_BACKEND:
            advice = "pip install 'streamshard[s3]'" if s3 else "Install the fsspec backend for it"
        case Failure.NO_CREDENTIALS:
            advice = f'There are no credentials. {_WHERE_KEYS_GO}; for a public bucket, {{"anon": true}}'
        case Failure.EXPIRED:
            advice = "The credentials seem to have expired. Give them through a profile or a role, which can be renewed"
        case Failure.DENIED:
            allowed = (
                "the credentials, the region and the bucket's policy" if s3 else "your credentials and permissions"
            )
            advice = f"Access is denied. Check {allowed}"
        case Failure.PASSING:
            advice = "Check the endpoint and the network, or raise retry_deadline (STREAMSHARD_RETRY_DEADLINE)"
        case Failure.REFUSED:
            advice = "Check the address, and that the storage allows this"
    return StorageError(f"{url}: {detail}. {advice}.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status, if it is a refusal, and S3's code."""
    response, code = getattr(error, "response", None), ""
    if isinstance(response, dict):
        status, code = response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
    else:
        names = ("status", "status_code", "code")
        status = next((getattr(one, name) for one in (error, response) for name in names if hasattr(one, name)), 0)
    # aiohttp calls an answer that it cannot parse a 400.
    garbled = type(error).__module__ == "aiohttp.http_exceptions" or "aiohttp.http_" in type(error.__cause__).__module__
    return (status if isinstance(status, int) and 300 <= status < 600 and not garbled else 0), str(code or "")
