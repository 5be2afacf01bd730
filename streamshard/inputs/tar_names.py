"""Noticing that the names in a tar do not group its files into the samples that were meant."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Mapping, Sequence

from streamshard.errors import InputError

_NOTES = frozenset({"cls", "json", "txt"})
_MANY = 10
Sample = tuple[str, list[str]]  # A key and its fields.


def check(tars: Mapping[str, Sequence[tuple[bytes, bytes]]]) -> None:
    """Refuses names that group badly. Each tar has the key and the field of some of its files, in order."""
    grouped = {
        name: [
            (key.decode(errors="replace"), [field.decode(errors="replace").lower() for _, field in files])
            for key, files in itertools.groupby(names, operator.itemgetter(0))
        ]
        for name, names in tars.items()
    }
    for trouble in (_merged, _parted):
        for name, samples in grouped.items():
            if reason := trouble(samples):
                raise InputError(f"{reason} If the samples are meant to be so, pass --format webdataset.", file=name)


def _merged(samples: Sequence[Sample]) -> str | None:
    """Files of one kind that differ after the first dot by a number, or by a word that no other sample has."""
    uses = collections.Counter(field for _, fields in samples for field in fields)
    for key, fields in samples:
        # A plain `7.json` beside `7.0.jpg` and `7.1.jpg` shows that they do belong together.
        if not all("." in field for field in fields):
            continue
        kind = fields[0].rpartition(".")[2]
        alike = [field for field in fields if field.endswith(f".{kind}")]
        numbered = all(field[0].isdigit() for field in alike)
        unique = all(uses[field] == 1 for field in alike) and (len(samples) > 1 or len(alike) > 2)
        if len(alike) > 1 and (numbered or unique):
            first, second = (f"{key}.{field}" for field in alike[:2])
            better = f"{key}_{alike[0].replace('.', '_', alike[0].count('.') - 1)}"
            return (
                f'{first} and {second} are fields of one sample, "{key}", since a key ends at the first dot. If each '
                f"is meant as a sample, rename the files, as in {better}, and write the tar again."
            )
    return None


def _parted(samples: Sequence[Sample]) -> str | None:
    """A key that comes back with other fields, or many notes without data beside much data without notes."""
    advice = (
        "Only neighbours make a sample, so write the tar again with --sort=name, with a sample's files in one folder."
    )
    seen: dict[str, list[str]] = {}
    for key, fields in samples:
        if key in seen and set(fields).isdisjoint(seen[key]):
            return f"{key}.{seen[key][0]} and {key}.{fields[0]} lie apart, and so are two samples. {advice}"
        seen[key] = fields
    kinds = collections.Counter(frozenset(field in _NOTES for field in fields) for _, fields in samples)
    notes, data, both = (kinds[frozenset(kind)] for kind in ([True], [False], [True, False]))
    if min(notes, data) >= max(both, _MANY):
        return f"its labels or captions are samples of their own, apart from the files that they describe. {advice}"
    return None
