"""Keeping keys, tokens, passwords and signatures out of what people see."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)([^/\s]+)@")
_QUERY = re.compile(r"([?&][^=&?/\s]+=)((?:(?!::)[^&\s'\"])+)")
_SIGNED = re.compile(r"\b(?:AKIA|ASIA)[A-Z0-9]{12,}|(?<=Credential=)\S+|(?<=Signature=)\S+|(?<=Bearer )\S+")
_SECRET_NAME = re.compile(r"key|secret|token|pass|auth|credential|sig|cookie|header|param|connection_string", re.I)
_LOGIN = re.compile(r"(?:(?<=://)|(?<=:\\/\\/))[^/\s\"'\\?#]+(?=@[\w\[])")
# A parameter of a query, also as JSON and HTML spell it.
_PARAMETER = re.compile(r"((?:[?&]|\\u0026)(?:amp;)?([\w.-]{1,64})=)((?:(?!::)[^&\s\"',\\]|\\/|\\u00(?!26))+)")
_SECRET_PARAMETER = re.compile(
    r"signature|token|secret|credential|passw|hmac|accessid|authoriz|(access|api|auth)key"
    r"|(^|[_.-])(sig|sign|key|auth|policy|jwt|sas|pwd|session|sessionid|hdnts|hdnea)($|[_.-])",
    re.I,
)
# These are secret only with a value as long as a hash.
_DIGEST_PARAMETERS = frozenset({"s", "st", "h", "oh", "hash", "md5", "code", "verify", "rlkey"})
_SHORTEST_DIGEST = 16
# A text that is one URL with a login or a signature, and nothing else. Arrow reads this pattern too.
SIGNED_URL = r"(?i)^\w+://([^/\s:@]+:[^/\s@]+@|\S*[?&]([\w-]*signature|sig)=)\S+$"
_SHORTEST = 4  # Anything shorter would blot out parts of ordinary words.


def shown(url: str) -> str:
    """The URL without its user, its password and the values of its query."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", url)) if "://" in url else url


def without_secrets(text: str) -> str:
    """The text with `***` for the logins, signatures and tokens of its URLs. Other parameters stay."""

    def blotted(found: re.Match[str]) -> str:
        """A query's parameter with `***` for its value if it looks secret, and otherwise as it is."""
        start, name, value = found.groups()
        is_digest = name.lower() in _DIGEST_PARAMETERS and len(value) >= _SHORTEST_DIGEST
        return f"{start}***" if is_digest or _SECRET_PARAMETER.search(name) else found[0]

    return _PARAMETER.sub(blotted, _LOGIN.sub("***", text))


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Replaces the secrets of the URL, the options and the environment in a backend's or a server's message."""
    in_url = [part for user in _USER.findall(url) for part in user.split(":")] + [v for _, v in _QUERY.findall(url)]
    environment = {name: value for name, value in os.environ.items() if name.startswith(("AWS_", "AZURE_", "HF_"))}
    secrets = {*in_url, *map(unquote, in_url), *_secrets(options), *_secrets(environment)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _SIGNED.sub("***", shown(text))


def _secrets(value: Any, secret: bool = False) -> Iterator[str]:
    """Every string in nested options that lies under a key with a secret's name, and its last word."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])
