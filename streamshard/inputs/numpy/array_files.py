"""Folders of .npy files: each file is a sample, labelled by the subfolder that it is in."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.summary import Summary
from streamshard.format.values import from_samples
from streamshard.inputs import bad_records, declared, folder
from streamshard.inputs.files import File, OpenFile, read_up_to
from streamshard.inputs.files.leftovers import leave_out
from streamshard.inputs.interface import BadRow, Chunk, Contents, FolderFormat, Item, LazyChunk, Listing, Slice, decode
from streamshard.inputs.numpy import arrays as npy_arrays
from streamshard.inputs.options import Options

_FIELD = "data"


def split(listing: Listing, slice_bytes: int, options: Options) -> Contents:
    """Cuts the folder into slices. Where some files are named .npy, the others are left out."""
    arrays = {path: file for path, file in listing.items() if file.suffix == ".npy"} or listing
    if strays := [file.name for path, file in listing.items() if path not in arrays]:
        leave_out(strays, ".npy files", "Name it .npy, or leave it out with a glob such as 'folder/**/*.npy'.")
    return folder.split(arrays, slice_bytes, options)


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice of a folder, with a sample for each .npy file."""
    for item in folder.read(slice, options):
        yield LazyChunk(functools.partial(_with_arrays, item, options)) if options.wants(_FIELD) else item


def _with_arrays(files: Item, options: Options, earlier: Summary) -> Iterator[BadRow | Chunk]:
    """Reads a chunk of files, and puts each one's array in place of its bytes."""
    for item in decode(files, earlier):
        if isinstance(item, BadRow):
            yield item
        else:
            yield from _parsed(item, options, earlier)


def _parsed(chunk: Chunk, options: Options, earlier: Summary) -> Iterator[BadRow | Chunk]:
    """Parses each .npy file in a chunk, and yields the bad rows and then the chunk with their arrays."""
    files: Any = chunk.table
    samples = files.to_pylist()
    name_of = chunk.file_of or str

    def table_of(start: int, stop: int) -> Any:
        arrays = [{**sample, _FIELD: _array(sample[_FIELD])} for sample in samples[start:stop]]
        return from_samples(declared.on_values(arrays, options.types))

    builder = bad_records.TableBuilder(earlier, options.types)
    for row, error in builder.add(len(samples), table_of):
        yield BadRow(error.at(name_of(row), None, advice=bad_records.advice(error)), {"path": name_of(row)})
    yield replace(chunk, table=builder.table(), file_of=lambda row: name_of(builder.kept[row]))


def _array(stored: bytes) -> NDArray[Any]:
    """The array in the bytes of one .npy file."""
    file = File("", "", len(stored))
    stream = OpenFile(file, io.BytesIO(stored))
    header = npy_arrays.read_header(stream, file, _FIELD, whole=True)
    data = read_up_to(stream, header.row_bytes + 1)
    if len(data) != header.row_bytes:
        short = f"is cut short, with {len(data):,} of its {header.row_bytes:,} bytes. Fetch or write the file again."
        raise header.refusal(short) if len(data) < header.row_bytes else header.too_long()
    array = np.frombuffer(data, header.dtype).reshape(header.shape[1:], order="F" if header.by_column else "C")
    return np.asarray(array, header.dtype.newbyteorder("="), order="C")


FORMAT = FolderFormat("arrays", lambda listing: False, split, read)
