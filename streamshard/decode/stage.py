"""Decoding the fields of a batch, and what becomes of a sample that cannot be decoded."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamshard.batching.columns import Batch
from streamshard.batching.fields import IGNORED, is_labels
from streamshard.batching.jagged import jagged_rows, not_arrays
from streamshard.batching.keys import ID_KEYS, LENGTHS, OFFSETS, without_ids
from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.batching.options import Padding
from streamshard.decode.decoder import DRAWS, Column, Decoder
from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import offsets_of
from streamshard.format.values import without_torch
from streamshard.loading.skipping import StepReport, sample_name
from streamshard.order.hashing import hashes, key_of

Failures = dict[int, str]  # Why each row of a batch could not be decoded.


@dataclass(frozen=True)
class Decoding:
    """Decodes batches that carry their samples' ids, for the sake of errors. Only the `ids` keys stay in them.

    Attributes:
        decoders: The decoder of each field.
        names: The sources, in the order of `_source`.
        skips: Whether a sample that fails leaves its batch, and raises no error.
        threads: How many files are decoded at once.
    """

    decoders: Mapping[str, Decoder]
    group_by: str | None
    pad: Padding
    multiple: int
    names: Sequence[str | None]
    ids: tuple[str, ...]
    skips: bool
    threads: int = 1

    def __call__(self, batch: Batch, key: int, report: StepReport) -> Batch:
        """The batch with arrays in place of its files. `key` decides the random crops."""
        decoded, failures = self.decode(batch, key)
        self.account_for(failures, batch, report)
        batch = {**batch, **decoded}
        if self.skips:
            batch.setdefault("_filler", np.zeros(len(batch["_id"]), bool))
            batch = _without_rows(batch, failures, self.pad) if failures else batch
        return without_ids(batch, but=self.ids)

    def of_samples(
        self, step: LoadedSteps, samples: Sequence[Any], key: int, report: StepReport
    ) -> tuple[LoadedSteps, list[Any]]:
        """The step and its samples, each decoded by itself, without those that have failed."""
        decoded = []
        failures: Failures = {}
        for place, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise SettingsError(f"With decode, sample_transform must return a dict, not {type(sample).__name__}.")
            alone = {name: [value] for name, value in {"_source": step.marks["_source"][place], **sample}.items()}
            arrays, failed = self.decode(alone, key_of(key, place))
            decoded.append({**sample, **{name: array[0] for name, array in arrays.items()}})
            failures |= {place: failed[0]} if failed else {}
        self.account_for(failures, step.marks, report)
        if not failures:
            return step, decoded
        kept = _without_rows({**step.marks, "places": np.arange(len(decoded))}, failures, self.pad)
        places = kept.pop("places")
        return replace(step.only(np.isin(np.arange(len(decoded)), places)), marks=kept), [decoded[n] for n in places]

    def decode(self, batch: Mapping[str, Any], key: int) -> tuple[Batch, Failures]:
        """The keys that decoding makes, in which a row that has failed is padding."""
        decoded: Batch = {}
        failures: Failures = {}
        for name, decoder in self.decoders.items():
            if not isinstance(values := batch.get(name), list):
                found = "no such field" if values is None else "no bytes in it"
                raise SettingsError(f'decode names "{name}", but after sample_transform the samples have {found}.')
            draws = hashes(key_of(key, "decode", name), np.arange(len(values) * DRAWS)) >> np.uint64(11)
            group = None if decoder.groups is None else self._group_of(batch, decoder.groups)
            jagged = name in self.pad.jagged
            column = Column(
                values, draws.reshape(-1, DRAWS) / 2**53, self.threads, group, self.pad[name], self.multiple, jagged
            )
            has_lists = any(isinstance(value, list) for value in values)
            wants_lists = jagged and decoder.takes_lists
            arrays = _decode_lists(name, decoder, column) if has_lists or wants_lists else decoder(column)
            decoded |= {name + suffix: array for suffix, array in arrays.items()}
            for row, error in column.failures.items():
                reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                failures.setdefault(row, f'"{name}" cannot be decoded: {reason.rstrip("."):.300}')
        return decoded, failures

    def account_for(self, failures: Failures, marks: Mapping[str, Any], report: StepReport) -> None:
        """Raises for the first failure, or notes them all in the report. `marks` has the rows' ids."""
        ids, sources = (np.asarray(marks[name]) for name in ID_KEYS)
        names = {row: sample_name(int(ids[row]), int(sources[row]), self.names) for row in sorted(failures)}
        if failures and not self.skips:
            row = min(failures)
            raise InputError(f'In {names[row]}, {failures[row]}. To leave such samples out, pass on_error="skip".')
        if self.skips:
            lost = {names[row]: failures[row] for row in names if ids[row] >= 0}
            report.add(tried=int((ids >= 0).sum()), failed=len(lost), skipped=len(lost), reasons=lost)

    def with_threads(self, threads: int) -> Decoding:
        return replace(self, threads=threads)

    def _group_of(self, batch: Mapping[str, Any], known: Sequence[Any]) -> Any:
        """The batch's value of `group_by`. A source is given by its name, unless its number is among the `known`."""
        assert self.group_by is not None
        if self.group_by not in batch:
            raise SettingsError(
                f'The size to decode to depends on "{self.group_by}", so sample_transform must keep it.'
            )
        group = batch[self.group_by][0]
        group = group.item() if hasattr(group, "item") else group
        return self.names[group] if self.group_by == "_source" and group not in known else group


def _decode_lists(name: str, decoder: Decoder, column: Column) -> dict[str, Any]:
    """Decodes several files for each sample, all with one crop, end to end or along a new axis padded with zeros."""
    if not decoder.takes_lists:
        raise SettingsError(f'"{name}" has a list of files for each sample, and only Image decodes those.')
    if column.jagged and not all(files is None or isinstance(files, list) for files in column.values):
        raise not_arrays(name)
    counts = np.array([len(files or ()) for files in column.values])
    owners = np.repeat(np.arange(len(counts)), counts)
    files = list(itertools.chain.from_iterable(filter(None, column.values)))
    flat = replace(column, values=files, draws=column.draws[owners], failures={})
    decoded = decoder(flat)[""]
    column.failures.update({int(owners[row]): error for row, error in flat.failures.items()})
    if column.jagged:
        return {"": decoded, OFFSETS: offsets_of(counts)}
    shape = (len(counts), int(counts.max()), *decoded.shape[1:])
    if (counts == counts.max()).all():
        return {"": decoded.reshape(shape), LENGTHS: counts}
    padded = np.zeros(shape, decoded.dtype) if isinstance(decoded, np.ndarray) else decoded.new_zeros(shape)
    padded[np.nonzero(np.arange(shape[1]) < counts[:, None])] = decoded
    return {"": padded, LENGTHS: counts}


def _rows_of(values: Any, rows: list[int]) -> Any:
    return [values[row] for row in rows] if isinstance(values, list) else values[rows]


def _without_rows(batch: Batch, failures: Failures, pad: Padding) -> Batch:
    """The batch without these rows. If none would be left, the first stays as filler, so the ranks stay in step."""
    kept = [row for row in range(len(batch["_id"])) if row not in failures]
    rows = kept or [0]
    jagged = pad.jagged
    joined = {key: one for name in jagged if name in batch for key, one in jagged_rows(batch, name, rows).items()}
    batch = {name: joined[name] if name in joined else _rows_of(one, rows) for name, one in batch.items()}
    if not kept:
        batch["_filler"][:] = True
        batch["_id"][:] = -1
        sequences = [name for name in batch if is_labels(name) and (name + LENGTHS in batch or name in jagged)]
        dtypes = {name: getattr(without_torch(batch[name]), "dtype", None) for name in sequences}
        for name in pad.with_labels(dtypes).labels:
            batch[name][:] = IGNORED
    return batch
