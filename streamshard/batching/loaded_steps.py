"""Some steps whose samples are in memory, ready to become batches of numpy arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.columns import Batch, Blobs, Dense, LargeArrays, Objects, Ragged, Samples, Unmade
from streamshard.batching.fields import IGNORED, TOKEN_FIELDS, batch_dtype
from streamshard.batching.gathers import Picks, gather, gather_matrices
from streamshard.batching.images import check_channels
from streamshard.batching.jagged import gather_jagged
from streamshard.batching.keys import OFFSETS
from streamshard.batching.options import BatchOptions, Padding
from streamshard.batching.packed import Rows
from streamshard.format.nested import Ints, round_up
from streamshard.format.timestamps import is_dated
from streamshard.order.packing import Pieces

_NUMPY = (np.ndarray, np.generic)


@dataclass(frozen=True, eq=False)
class LoadedSteps:
    """Some steps of one rank, with their samples in memory.

    Attributes:
        steps: The steps' numbers.
        samples: The samples that the steps use, as one column for each field.
        picks: Which of the samples each step has.
        marks: The keys that are no fields, such as `_id` and `_filler`, with a value for each pick.
        pieces: Under packing, the span of its sample that each pick takes, and the row that it goes into.
        options: How the batches are padded or packed.
        known_sequences: The label fields that have a label for each position, if the fields' shapes cannot tell.
    """

    steps: Ints
    samples: Samples
    picks: Picks
    marks: Mapping[str, NDArray[Any]]
    pieces: Pieces | None
    options: BatchOptions
    known_sequences: Collection[str] | None = None

    def batches(self, for_pickling: bool = False, files: Collection[str] = ()) -> Iterator[Any]:
        """Each step's batch, as a dict of numpy arrays and lists.

        With `for_pickling`, large bytes stay in their blocks, timestamps in their array, and the columns of a table
        in their matrix. The large bytes of the fields in `files` stay buffers, also once unpickled.
        """
        self._check_channels()
        pad = self.options.pad.for_fields(self.samples.fields)
        matrices = {} if self.options.packing else gather_matrices(self.samples, pad, self.picks)
        keys = self._keys(pad, set(itertools.chain.from_iterable(matrices)), for_pickling, files)
        # This is the hot loop: `map` and `zip` make each batch's dict without a Python frame.
        values = zip(*keys.values(), strict=True) if keys else itertools.repeat((), len(self.steps))
        batches = map(dict, map(zip, itertools.repeat(tuple(keys)), values))
        if not matrices:
            return batches
        finish = functools.partial(Unmade, _with_rows) if for_pickling else _with_rows
        return map(finish, batches, itertools.repeat(tuple(matrices)), zip(*matrices.values(), strict=True))

    def _keys(
        self, pad: Padding, in_matrices: Collection[str], for_pickling: bool, files: Collection[str]
    ) -> dict[str, Iterator[Any]]:
        """The keys of a batch in their order, each with its value in every step."""
        packing = self.options.packing
        keys: dict[str, Iterator[Any]] = {}
        packed = {}
        jagged = pad.jagged
        for field, column in zip(self.samples.fields, self.samples.columns, strict=True):
            if packing and field.name in packing.names:
                packed[field] = column
            elif field.name in jagged:
                keys |= gather_jagged(column, field, pad[field.name], self.picks)
            elif field.name in in_matrices:
                # These only hold the keys' places in the batch.
                for suffix in ("", *field.suffixes):
                    keys[field.name + suffix] = itertools.repeat(None, len(self.steps))
            elif field.name in files and isinstance(column, Blobs):
                keys[field.name] = map(column.buffers, self.picks.split(self.picks.rows))
            elif for_pickling and isinstance(column, Blobs):
                keys[field.name] = map(column.views, self.picks.split(self.picks.rows))
            elif for_pickling and not packing and type(column) is Objects and is_dated(field.type):
                keys[field.name] = map(column.unmade, self.picks.split(self.picks.rows))
            else:
                keys |= gather(column, field, pad[field.name], self.picks, self.options.multiple)
        keys |= {name: self.picks.split(values) for name, values in self.marks.items()}
        if packing:
            assert self.pieces
            rows = Rows(self.pieces, self.picks, packing)
            keys = rows.columns(packed, pad) | rows.finish(keys, replace(self.options, pad=pad))
        if "_filler" in keys:
            for name in self.sequence_labels(pad.labels):
                keys["_filler"], filler = itertools.tee(keys["_filler"])
                if name in jagged:
                    keys[name + OFFSETS], offsets = itertools.tee(keys[name + OFFSETS])
                    filler = map(np.repeat, filler, map(np.diff, offsets))
                keys[name] = map(_without_filler, keys[name], filler)
        return keys

    def sequence_labels(self, names: Collection[str]) -> list[str]:
        """Which of these label fields have a label for each position, rather than a class or a vector of classes."""
        if self.known_sequences is not None:
            return [name for name in self.known_sequences if name in names]
        fields = self.samples.fields
        if packing := self.options.packing:
            return [name for name in packing.names if name in names]
        token_shapes = [field.shape for field in fields if field.name in TOKEN_FIELDS and field.shape]
        return [field.name for field in fields if field.name in names and (field.ragged or field.shape in token_shapes)]

    def _check_channels(self) -> None:
        """Refuses a step whose images differ in their channels, unless `pad` names their field."""
        for number, field in enumerate(self.samples.fields):
            if field.mixed_channels and not self.options.pad.names(field.name):
                column = self.samples.columns[number]
                assert isinstance(column, Ragged)
                for rows in self.picks.split(self.picks.rows):
                    present = rows if column.valid is None else rows[column.valid[rows]]
                    check_channels(field.name, set(map(tuple, column.shapes[present].tolist())))

    def tokens(self, length_field: str | None) -> tuple[int, int]:
        """How many tokens its batches hold without and with padding, in the length field or the first padded one."""
        offsets = self.picks.offsets
        if self.pieces and self.options.packing:
            rows = int((self.pieces.rows[offsets[1:] - 1] + 1).sum())
            return int(self.pieces.lengths.sum()), rows * self.options.packing.width
        pairs = zip(self.samples.fields, self.samples.columns, strict=True)
        ragged = {field: column for field, column in pairs if isinstance(column, Ragged)}
        if not ragged:
            return 0, 0
        jagged = self.options.pad.jagged
        field = min(ragged, key=lambda one: (one.name != length_field, one.name in jagged))
        lengths = ragged[field].shapes[:, 0][self.picks.rows]
        if field.name in jagged:
            return int(lengths.sum()), int(lengths.sum())
        multiple = self.options.multiple if field.shape[0] is None else 1
        widths = round_up(np.maximum.reduceat(lengths, offsets[:-1]), multiple)
        return int(lengths.sum()), int(np.diff(offsets) @ widths)

    def dicts(self) -> list[dict[str, Any]]:
        """Each pick as a sample, with its marks."""
        dicts = self.samples.dicts(self.picks.rows)
        for name, values in self.marks.items():
            for sample, value in zip(dicts, values.tolist(), strict=True):
                sample[name] = value
        return dicts

    def lengths(self, name: str) -> list[int]:
        """How long an array field is in each pick."""
        column = self.samples.columns[[field.name for field in self.samples.fields].index(name)]
        assert isinstance(column, Dense | LargeArrays | Ragged)
        if not isinstance(column, Ragged):
            return [len(column.array[0])] * len(self.picks.rows)
        return list(column.shapes[self.picks.rows, 0].tolist())

    def only(self, kept: NDArray[np.bool_]) -> LoadedSteps:
        """A copy of this single step with only the picks for which `kept` is true."""
        picks = Picks(self.picks.rows[kept], np.array([0, kept.sum()]))
        marks = {name: values[kept] for name, values in self.marks.items()}
        return replace(self, picks=picks, marks=marks, pieces=self.pieces and self.pieces[kept])

    def single_steps(self) -> Iterator[LoadedSteps]:
        """Each step by itself. They all share these samples."""
        for number, span in enumerate(self.picks.slices):
            picks = Picks(self.picks.rows[span], np.array([0, span.stop - span.start]))
            marks = {name: values[span] for name, values in self.marks.items()}
            pieces = self.pieces and self.pieces[span]
            yield LoadedSteps(self.steps[number : number + 1], self.samples, picks, marks, pieces, self.options)

    def single_samples(self) -> Iterator[dict[str, Any]]:
        """Each step's sample, where a step has only one."""
        return map(self.as_single, self.samples.dicts_one_by_one(self.picks.rows), itertools.count())

    def as_single(self, sample: Mapping[str, Any], pick: int = 0) -> dict[str, Any]:
        """A step's only sample as it is delivered: with the marks, and with the types that a batch would have."""
        marks = {name: values.item(pick) for name, values in self.marks.items()}
        return with_batch_types({**sample, **marks}, self._parsed)

    @functools.cached_property
    def _parsed(self) -> set[str]:
        """The names of the fields whose floats came from text, and so are delivered as float32."""
        return {field.name for field in self.samples.fields if field.parsed}


def _with_rows(batch: Batch, keys: Sequence[Sequence[str]], matrices: Sequence[NDArray[Any]]) -> Batch:
    """The batch, with the rows of each matrix under its keys."""
    for names, matrix in zip(keys, matrices, strict=True):
        batch.update(zip(names, matrix, strict=True))
    return batch


def with_own_samples(steps: Sequence[LoadedSteps]) -> list[LoadedSteps]:
    """The same steps with only the samples that they pick, and so small enough to send to another process."""
    sharing: dict[Samples, list[LoadedSteps]] = {}
    for step in steps:
        sharing.setdefault(step.samples, []).append(step)
    smaller = {}
    for samples, sharers in sharing.items():
        rows, places = np.unique(np.concatenate([step.picks.rows for step in sharers]), return_inverse=True)
        own = samples.take(rows)
        ends = np.cumsum([len(step.picks.rows) for step in sharers]).tolist()
        for step, end in zip(sharers, ends, strict=True):
            picks = Picks(places[end - len(step.picks.rows) : end], step.picks.offsets)
            smaller[step] = replace(step, samples=own, picks=picks)
    return [smaller[step] for step in steps]


def with_batch_types(given: Mapping[str, Any], parsed: Collection[str]) -> dict[str, Any]:
    """A sample with its numbers in the types of a batch. `parsed` are the fields whose floats came from text."""
    sample = dict(given)
    for name, value in sample.items():
        if isinstance(value, _NUMPY) and value.dtype.kind in "biufc":
            dtype = batch_dtype(value.dtype, name in parsed, 0)
            if isinstance(value, np.ndarray):
                sample[name] = np.array(value, dtype)
            elif dtype != value.dtype:
                sample[name] = value.astype(dtype)
        elif name in parsed and isinstance(value, float):
            sample[name] = np.float32(value)
    return sample


def _without_filler(labels: NDArray[Any], filler: NDArray[np.bool_]) -> NDArray[Any]:
    """A batch's labels, with those of its filler rows ignored."""
    labels = labels.astype(batch_dtype(labels.dtype, False, IGNORED))
    labels[filler] = IGNORED
    return labels
