"""Folders of .npy files: each file is a sample, labelled by the subfolder that it is in."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.values import from_samples
from streamshard.inputs import bad_records, declared, folder
from streamshard.inputs.files import File, OpenFile, read_up_to
from streamshard.inputs.files.leftovers import leave_out
from streamshard.inputs.interface import Chunk, Contents, FolderFormat, Listing, Options, Part, Request
from streamshard.inputs.numpy import arrays as npy_arrays

_FIELD = "data"


def split(listing: Listing, part_bytes: int, options: Options) -> Contents:
    """Cuts the folder into parts. Where some files are named .npy, the others are left out."""
    arrays = {path: file for path, file in listing.items() if file.suffix == ".npy"} or listing
    if strays := [file.name for path, file in listing.items() if path not in arrays]:
        leave_out(strays, ".npy files", "Name it .npy, or leave it out with a glob such as 'folder/**/*.npy'.")
    return folder.split(arrays, part_bytes, options)


def read(part: Part, request: Request) -> Iterator[Chunk]:
    for chunk in folder.read(part, request):
        yield _decoded(chunk, request) if request.wants(_FIELD) else chunk


def _decoded(chunk: Chunk, request: Request) -> Chunk:
    """The chunk, with each file's array in place of its bytes."""
    files: Any = chunk.table
    samples, name_of = files.to_pylist(), chunk.file_of or str

    def decode(start: int, stop: int) -> Any:
        arrays = [{**sample, _FIELD: _array(sample[_FIELD])} for sample in samples[start:stop]]
        return from_samples(declared.on_values(arrays, request.options.types))

    def reject(row: int, error: InputError) -> None:
        request.reject(error.at(name_of(row), None, advice=bad_records.advice(error)), {"path": name_of(row)})

    table, kept = bad_records.decoded_table(len(samples), decode, request, reject)
    return replace(chunk, table=table, file_of=lambda row: name_of(kept[row]))


def _array(stored: bytes) -> NDArray[Any]:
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
