"""What a backend's exception means, and how to tell the user."""

from __future__ import annotations

import enum
import errno
import re

from streamshard.errors import CorruptDataError, ExistsError, NotFoundError, StorageError, StreamshardError
from streamshard.storage.refusals import BUSY, refusal_in


class Failure(enum.Enum):
    PASSING = enum.auto()
    LIMITED = enum.auto()
    CHECKSUM = enum.auto()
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
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"), Failure.EXPIRED),
    **dict.fromkeys(("InvalidToken", "AuthorizationHeaderMalformed"), Failure.DENIED),
    **dict.fromkeys(("SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"), Failure.LIMITED),
    **dict.fromkeys(("RequestTimeout", "IncompleteBody"), Failure.PASSING),
    **dict.fromkeys(("InternalError", "OperationAborted", "ConditionalRequestConflict"), Failure.PASSING),
}
# How S3-compatible stores refuse the checksums that botocore sends by default, some in a trailer after the body.
_ABOUT_CHECKSUMS = re.compile(r"checksum|crc32|sha-?256|digest|aws-chunked|trailer|streaming-", re.I)
_REFUSED_UPLOADS = {"NotImplemented", "MissingContentLength", "SignatureDoesNotMatch"}
# gcsfs and pyarrow give no status, only words.
_ABOUT_ACCESS = re.compile(r"^forbidden\b|^unauthori[sz]ed\b|(access|permission)[ _]?denied", re.I)
_STATUSES = {
    **dict.fromkeys((401, 403, 407), Failure.DENIED),
    **dict.fromkeys((404, 410), Failure.MISSING),
    **dict.fromkeys(BUSY, Failure.PASSING),
    429: Failure.LIMITED,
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
    "WebPage": Failure.PASSING,
    **dict.fromkeys(("BotoCoreError", "InvalidURL", "IsADirectoryError", "NotADirectoryError"), Failure.REFUSED),
    **dict.fromkeys(("ValueError", "TypeError", "LookupError", "AttributeError", "BadZipFile"), Failure.REFUSED),
    **dict.fromkeys(("NotImplementedError", "AssertionError", "TarError"), Failure.REFUSED),
    **dict.fromkeys(("OfflineModeIsEnabled", "error_perm", "UnsupportedOperation"), Failure.REFUSED),
    **dict.fromkeys(("AuthenticationException", "ClientAuthenticationError", "NonRetryableError"), Failure.DENIED),
    **dict.fromkeys(("DefaultCredentialsError", "LocalTokenNotFoundError"), Failure.DENIED),
}
# How a file system in memory, in an archive or on an FTP server finds that a file is missing.
_MEANS_MISSING = {"KeyError", "StopIteration", "error_perm"}
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.EFBIG}
_PASSING_ON_MOUNTS = {errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN}
_WHERE_KEYS_GO = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or pass storage_options"
_EXTRAS = {"s3": "s3", "s3a": "s3", "http": "s3", "https": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}
_ACCESS = {
    "s3": "the credentials, the region and the bucket's policy",
    "hf": "the repository's name. For a private or gated one, set HF_TOKEN to a token that may read it",
}
LIMIT_ADVICE = (
    "The server's rate limit is used up. Give ss.open a cache_dir so that each block is fetched only once, "
    "or download the files and read the copy"
)


def classify(error: BaseException, local: bool) -> Failure:
    """Which kind of failure a backend's exception is. `local` says that it came from a disk or a mount."""
    # The server's own answer counts first: fsspec reports some refusals and outages as a missing file.
    if refusal := refusal_in(error):
        upload = refusal.operation in ("PutObject", "UploadPart") and refusal.code in _REFUSED_UPLOADS
        named = refusal.code and refusal.status in (400, 501) and _ABOUT_CHECKSUMS.search(f"{refusal.code} {error}")
        if upload or named:
            return Failure.CHECKSUM
        return _S3_CODES.get(refusal.code) or _STATUSES.get(refusal.status, Failure.REFUSED)
    if "CERTIFICATE_VERIFY_FAILED" in f"{error} {error.__cause__}":
        return Failure.REFUSED
    cause = error.__cause__
    if isinstance(error, FileNotFoundError | ValueError) and cause and type(cause).__name__ not in _MEANS_MISSING:
        return classify(cause, local)
    known = next((_CLASSES[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in _CLASSES), None)
    if not known and _ABOUT_ACCESS.search(str(error)):
        return Failure.DENIED
    number = getattr(error, "errno", None)
    passing = number in _PASSING_ON_MOUNTS if local else number not in _LASTING
    return known or (Failure.PASSING if passing else Failure.REFUSED)


def describe(error: BaseException) -> str:
    """The error in a few words. They may hold secrets, so they are scrubbed before anyone sees them."""
    if refusal := refusal_in(error):
        # The Hub gives its reason in a header, and gcsfs in the error's `message`.
        reason = refusal.headers.get("x-error-message") or getattr(error, "message", "")
        words = f"{refusal.code}: {error}" if refusal.code else str(reason)
        limit = refusal.limit and f"the limit is {refusal.limit}"
        wait = f"asked to wait {refusal.wait:.0f} s" if refusal.wait else ""
        return ", ".join(filter(None, (f"HTTP {refusal.status}", words.rstrip("."), limit, wait)))
    error = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    words = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return f"the proxy failed: {words}" if "ProxyConnection" in f"{type(error)} {type(error.__cause__)}" else words


def explain(failure: Failure, url: str, detail: str) -> StreamshardError:
    """The error that the user gets for this kind of failure at `url`, with advice on what to do."""
    extra = _EXTRAS.get(url.partition("://")[0], "")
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
            advice = f"pip install 'streamshard[{extra}]'" if extra else "Install the fsspec backend for it"
        case Failure.NO_CREDENTIALS:
            advice = f'There are no credentials. {_WHERE_KEYS_GO}; for a public bucket, {{"anon": true}}'
        case Failure.EXPIRED:
            advice = "The credentials seem to have expired. Give them through a profile or a role, which can be renewed"
        case Failure.DENIED:
            allowed = _ACCESS.get(url.partition("://")[0].rstrip("a"), "your credentials and permissions")
            advice = f"Access is denied. Check {allowed}"
        case Failure.CHECKSUM:
            advice = (
                "The store seems to refuse the checksums that botocore sends by default. Set "
                "AWS_REQUEST_CHECKSUM_CALCULATION=when_required and AWS_RESPONSE_CHECKSUM_VALIDATION=when_required"
            )
        case Failure.LIMITED:
            advice = f"{LIMIT_ADVICE}. To wait longer, raise retry_deadline (STREAMSHARD_RETRY_DEADLINE)"
        case Failure.PASSING:
            advice = "Check the endpoint and the network, or raise retry_deadline (STREAMSHARD_RETRY_DEADLINE)"
        case Failure.REFUSED:
            advice = "Check the address, and that the storage allows this"
    return StorageError(f"{url}: {detail}. {advice}.")
