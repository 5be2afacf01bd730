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
_SHORTEST = 4  # Anything shorter would blot out parts of ordinary words.


def shown(url: str) -> str:
    """The URL without its user, its password and the values of its query."""
    return _QUERY.sub(r"\1***", _USER.sub("***@", url)) if "://" in url else url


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
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield from (value, value.rpartition(" ")[2])
