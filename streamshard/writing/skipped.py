"""The records that `--on-error skip` leaves out, saved as JSON Lines with their reasons."""

from __future__ import annotations

import base64
import json
import re
from typing import Any

from streamshard.errors import InputError
from streamshard.storage.redaction import without_secrets
from streamshard.writing.claims import FOLDER

REPORT = re.compile(r"skipped(-\d+)?\.jsonl")
_EXCERPT = re.compile(r"(?<!\w)'(?:[^'\\]|\\.)*'")


def name_of(task: str, segment: int) -> str:
    """The name of the file in which a segment's skipped records wait until the conversion ends."""
    return f"{FOLDER}/{task}-{segment}.jsonl"


def report_name(first_sample: int) -> str:
    """The name of the file of skipped records. Each append has its own."""
    return f"skipped-{first_sample}.jsonl" if first_sample else "skipped.jsonl"


def entry(error: InputError, record: object) -> bytes:
    """The line that reports a skipped `record`, which is its bytes in the file or the values read from them.

    Its URLs lose their secrets, since the report lies beside the dataset and is shared with it.
    """
    reason = without_secrets(error.reason)
    spelt = record.decode("latin-1") if isinstance(record, bytes) else ""
    if without_secrets(spelt) != spelt:
        reason = _EXCERPT.sub("'***'", reason)  # An excerpt may begin in the middle of a secret.
    line: dict[str, Any] = {
        "file": error.file or None,
        "line": error.line,
        "field": error.field,
        "reason": reason,
    }
    if not isinstance(record, bytes):
        try:
            return without_secrets(json.dumps({**line, "sample": record}, default=_spell)).encode() + b"\n"
        except (TypeError, ValueError, RecursionError):
            record = ascii(record).encode()
    record = without_secrets(record.decode("latin-1")).encode("latin-1")
    try:
        line["record"] = record.decode()
    except UnicodeDecodeError:
        line["record_base64"] = _spell(record)
    return json.dumps(line).encode() + b"\n"


def _spell(value: Any) -> Any:
    """A form that JSON can hold for any value: base64 for bytes, a list for an array, and otherwise text."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
