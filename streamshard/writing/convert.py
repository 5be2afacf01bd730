"""Converting raw files to a dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format.values import from_samples, to_values
from streamshard.inputs.files import File, find
from streamshard.inputs.parts import PART_BYTES, Format, Request
from streamshard.inputs.registry import format_of
from streamshard.storage.store import Url
from streamshard.writing.shards import BLOCK_SIZE, SHARD_SIZE
from streamshard.writing.tokenize import FIELD, load_tokenizer
from streamshard.writing.writer import Writer

SampleTransform = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Conversion:
    """How far a conversion has come: the samples so far, and `bytes_read` of the `input_bytes` in its `files`."""

    samples: int
    files: int
    bytes_read: int
    input_bytes: int


def convert(
    inputs: Url | Iterable[Url],
    url: Url,
    sample_transform: SampleTransform | Sequence[SampleTransform] | None = None,
    *,
    length: str | None = None,
    length_scale: float | None = None,
    index: str | Sequence[str] = (),
    text: str | None = None,
    tokenizer: Url | None = None,
    eos: bool = False,
    eos_token: str | None = None,
    special_tokens: bool = False,
    keep: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    format: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    block_size: int | str = BLOCK_SIZE,
    shard_size: int | str = SHARD_SIZE,
    progress: Callable[[Conversion], None] | None = None,
) -> Conversion:
    """Converts files, folders, globs or URLs to a dataset at `url`, in input order.

    The keywords are the options of `streamshard convert`. Each sample goes through `sample_transform`, is tokenized,
    and is then cut down by `keep` and `drop`. `progress` is called after each chunk. On an error nothing is published.
    """
    if tokenizer is None and (text is not None or eos or eos_token is not None or special_tokens):
        raise SettingsError("--text, --eos and --special-tokens need a tokenizer. Add --tokenizer bytes|NAME|FILE.")
    transforms = [sample_transform] if callable(sample_transform) else list(sample_transform or ())
    text = "text" if text is None else text
    stored = _stored_fields(_names(keep), _names(drop), [*_names(length or ()), *_names(index)], tokenizer is not None)
    # The text is read even if it is not stored.
    needed = stored
    if tokenizer is not None:
        needed = Request(None if stored.keep is None else stored.keep | {text}, stored.drop - {text})
    files = _files(inputs, os.fspath(url), format, storage_options)
    tokens = None
    if tokenizer is not None:
        tokens = load_tokenizer(
            os.fspath(tokenizer),
            text,
            eos=eos,
            eos_token=eos_token,
            special_tokens=special_tokens,
            storage_options=storage_options,
        )
    total = sum(file.size for file, _ in files)
    samples = before = 0
    seen: dict[str, None] = {FIELD: None} if tokens else {}
    with Writer(
        url,
        length,
        index,
        "overwrite" if overwrite else "create",
        length_scale=length_scale,
        storage_options=storage_options,
        block_size=block_size,
        shard_size=shard_size,
        tokenizer=tokens.record if tokens else None,
    ) as writer:
        for file, its_format in files:
            for part in its_format.split(file, PART_BYTES):
                for chunk in its_format.read(part, Request() if transforms else needed):
                    try:
                        table = _transformed(chunk.table, transforms) if transforms else chunk.table
                        seen.update(dict.fromkeys(table.column_names if transforms else chunk.fields))
                        table = table.select([name for name in table.column_names if needed.wants(name)])
                        if tokens:
                            table = tokens.add_tokens(table)
                            table = table if stored.wants(text) else table.drop_columns(text)
                        writer.write_table(table, parsed=its_format.parsed)
                    except InputError as error:
                        raise chunk.locate(error) from error.__cause__
                    samples += table.num_rows
                    if progress:
                        progress(Conversion(samples, len(files), before + chunk.done, total))
                before += part.size
        if samples:
            _check_named_fields(_names(keep), _names(drop), list(seen))
    return Conversion(samples, len(files), total, total)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _stored_fields(keep: list[str], drop: list[str], indexed: list[str], tokenizing: bool) -> Request:
    """Which of the input's fields to store. Those that `length` and `index` name need no `keep`."""
    # A dotted name may be a field's own, or reach into a nested one.
    roots = {name.rsplit(".", cuts)[0] for name in indexed for cuts in range(name.count(".") + 1)}
    for name in drop:
        if name in {*keep, *roots} and not (tokenizing and name == FIELD):
            raise SettingsError(f"--drop {name} removes a field that --keep, --length or --index names. Leave one out.")
    kept = {*keep, *roots} - ({FIELD} if tokenizing else set())
    return Request(frozenset(kept) if keep else None, frozenset(drop))


def _check_named_fields(keep: list[str], drop: list[str], seen: list[str]) -> None:
    """A misspelt name would lose the field that was meant, or store one that was meant to go."""
    for option, names in (("--keep", keep), ("--drop", drop)):
        for name in names:
            if name not in seen:
                reason = f'No sample has the field "{name}". Give {option} one of: {", ".join(seen)}.'
                raise InputError(reason, field=name)


def _files(
    inputs: Url | Iterable[Url], output: str, format: str | None, storage_options: Mapping[str, Any] | None
) -> list[tuple[File, Format]]:
    files = []
    for name in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        if not isinstance(name, str | os.PathLike):
            raise SettingsError(f"An input is a path or a URL, not {type(name).__name__}. Writer takes samples.")
        found = [(file, format_of(file, format)) for file in find(os.fspath(name), storage_options, output)]
        # Notes that lie beside the data must not become samples.
        examples = {its_format.name: file.name for file, its_format in found}
        if len(examples) > 1:
            kinds = ", ".join(f"{example} is {kind}" for kind, example in examples.items())
            reason = f"it has files of several formats ({kinds}). Give each kind to convert a glob of its own."
            raise InputError(reason, file=os.fspath(name))
        files += found
    if not files:
        raise SettingsError("There are no inputs. Name at least one file, folder or glob.")
    return files


def _transformed(table: pa.Table, transforms: Sequence[SampleTransform]) -> pa.Table:
    samples = [sample for batch in table.to_batches() for sample in to_values(batch.to_struct_array())]
    for row, sample in enumerate(samples):
        for transform in transforms:
            try:
                sample = transform(sample)
            except Exception as error:
                raise InputError(f"sample_transform raised {error!r}.", row=row) from error
            if not isinstance(sample, Mapping):
                raise InputError(f"sample_transform returned {type(sample).__name__}. Make it return a dict.", row=row)
        samples[row] = sample
    return from_samples(samples)
