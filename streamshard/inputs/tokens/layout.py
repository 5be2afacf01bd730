"""What a file of tokens holds, found from its header, its partners or else the flags."""

from __future__ import annotations

import bisect
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.files import File, head, read_up_to
from streamshard.inputs.numpy import arrays as npy_arrays
from streamshard.inputs.options import Options
from streamshard.inputs.tokens import partners
from streamshard.inputs.tokens.indexes import AGAIN, DatatroveIndex, Index, MegatronIndex, values

# By llm.c's mark and version: the type, and the token that GPT-2 or Llama 3 puts before a document.
LLM_C = {struct.pack("<2i", 20240520, 1): ("<u2", 50256), struct.pack("<2i", 20240801, 7): ("<u4", 128000)}
_LLM_C_HEADER_BYTES = 1024
_CHECKED_BYTES = 64 << 10
_LARGEST_VOCABULARY = 1 << 20
_BARE = "--format tokens --dtype uint16 --split-on ID, with your type and end token"


@dataclass(frozen=True)
class Flat:
    """`tokens` ids that begin `offset` bytes into a file, and whose documents are told apart by the id `split_on`."""

    dtype: str
    tokens: int
    offset: int
    split_on: int | None  # None where the file is one document
    leads: bool  # whether that id begins a document, as in llm.c, and does not end it
    cut: str  # the reason to give, if the file is cut short


@dataclass(frozen=True)
class Indexed:
    """`tokens` ids, which hold the first `documents` of an index whole. `loss` has a byte for each."""

    dtype: str
    tokens: int
    index: Index
    documents: int
    loss: File | None
    cut: str


def of(file: File, options: Options, megatron: bool) -> Flat | Indexed:
    """Finds out how a file holds its tokens. Raises `InputError` where no document of it can be trusted."""
    ending = partners.ending(file)
    if partners.is_partner(file):
        missing = partners.name_beside(file, ".bin" if ending == ".idx" else ".ds")
        raise InputError(f"its tokens are missing. Put {missing} beside it.", file=file.name)
    with partners.content(file) as raw:
        size = raw.seek(0, 2)
        index = (
            partners.beside(file, {".bin": ".idx", ".ds": ".ds.index"}[ending]) if ending in (".bin", ".ds") else None
        )
        if index and (megatron or ending == ".ds" or partners.is_megatron_index(index)):
            return _indexed(file, size, index, options)
        if megatron:
            missing = partners.name_beside(file, ".idx") if ending == ".bin" else "its .idx"
            reason = (
                f"it has no index. For Megatron, put {missing} beside the .bin. For bare tokens, pass {_BARE}. For "
                "anything else, pass --format or leave the file out."
            )
            raise InputError(reason, file=file.name)
        if ending == ".ds" and (options.split_on is None or partners.beside(file, ".ds.loss")):
            reason = f"it has no index. Put {partners.name_beside(file, '.ds.index')} beside it."
            raise InputError(reason, file=file.name)
        raw.seek(0)
        return _flat(file, raw, size, options)


def _flat(file: File, raw: Any, size: int, options: Options) -> Flat:
    """The layout of a token file without an index, from its header if it has one, and from the flags."""
    start, split_on = read_up_to(raw, 12), options.split_on
    own = _datatrove_dtype(file)
    offset = 0
    promised = None
    leads = start[:8] in LLM_C
    if leads:
        own, usual = LLM_C[start[:8]]
        offset, promised = _LLM_C_HEADER_BYTES, int.from_bytes(start[8:], "little")
        split_on = usual if split_on is None else split_on
    elif start[:4] in {mark[:4] for mark in LLM_C}:
        raise InputError(f"its llm.c header is cut short or has an unknown version. {AGAIN}", file=file.name)
    elif start.startswith(npy_arrays.MARK):
        raw.seek(0)
        header = npy_arrays.read_header(raw, file, "tokens")
        if len(header.shape) != 1 or header.dtype.kind not in "iu":
            found = f"holds {header.dtype} in the shape {header.shape}, not integers on one axis."
            raise header.refusal(f"{found} Pass --format npy to make a sample of each row.")
        own = header.dtype.str
        offset = header.offset
        promised = header.rows
    dtype = _dtype_to_read(file, own, options)
    if options.text_by == "paragraph" or (options.text_by == "file" and options.split_on is not None):
        raise SettingsError("A file of tokens takes either --split-on ID or --text-by file. Leave out the other.")
    if options.text_by == "file":
        split_on = None
    if dtype is None or (split_on is None and options.text_by != "file"):
        what = "the type of its tokens" if dtype is None else "where its documents end"
        raise SettingsError(f"Nothing in {file.name} says {what}. Pass {_BARE}.")
    if not own:
        _check_type(file, values(raw, file, "u1", 0, min(size, _CHECKED_BYTES)).tobytes(), np.dtype(dtype))
    if split_on is not None and split_on > np.iinfo(dtype).max:
        raise SettingsError(f"--split-on {split_on} is too large for the {np.dtype(dtype).name} of {file.name}.")
    width = np.dtype(dtype).itemsize
    needed = size + -size % width if promised is None else offset + promised * width
    if size > needed:
        raise InputError(f"it goes on after byte {needed:,}, where its header says it ends. {AGAIN}", file=file.name)
    advice = f"inside a token. Check --dtype. {AGAIN}" if promised is None else f"of {needed:,}. {AGAIN}"
    cut = f"its last document is cut short at byte {size:,} {advice}" if size < needed else ""
    return Flat(dtype, max(size - offset, 0) // width, offset, split_on, leads, cut)


def _check_type(file: File, start: bytes, dtype: np.dtype[Any]) -> None:
    """Refuses a --dtype in which the first bytes of a bare file cannot be ids."""
    ids = np.frombuffer(start, dtype, len(start) // dtype.itemsize)
    if len(ids) < 2:
        return
    wider = [width for width in (8, 4, 2) if width > dtype.itemsize and _are_wider(ids, width // dtype.itemsize)]
    if wider:
        problem, better = "ids alternate with zeros or tiny numbers", f"uint{8 * wider[0]}"
    elif np.median(np.abs(ids.astype(float))) >= _LARGEST_VOCABULARY:
        problem, better = "most ids are larger than any vocabulary", f"uint{4 * dtype.itemsize}"
    elif ids.min() < -100:  # -100 marks what is not learned.
        problem, better = "some ids are negative", f"uint{8 * dtype.itemsize}"
    else:
        return
    raise SettingsError(
        f"Read as {dtype.name}, {file.name} begins {ids[:6].tolist()}: {problem}. Pass --dtype {better}. If these are "
        "its ids, save them as an .npy file, which records their type."
    )


def _are_wider(ids: NDArray[Any], pieces: int) -> bool:
    """Whether every so many ids in a row are one wider id, whose upper pieces are zero or nearly so."""
    wide = ids[: len(ids) - len(ids) % pieces].reshape(-1, pieces).view(f"<u{ids.itemsize}")
    if len(wide) < 2 or not wide[:, 0].any() or wide[:, 2:].any():
        return False
    lower, upper = wide[:, 0].max(), wide[:, 1].max()
    # Only a vocabulary beyond 65,536 reaches into the second piece, and its first pieces are then large too.
    return bool(
        not upper or (ids.itemsize == 2 and upper < _LARGEST_VOCABULARY >> 16 and lower > 1024 and len(wide) > 2)
    )


def _indexed(file: File, size: int, index_file: File, options: Options) -> Indexed:
    """The layout of a token file that has an index, checked against the file's size."""
    with partners.content(index_file) as raw:
        index = (DatatroveIndex if partners.ending(file) == ".ds" else MegatronIndex).of(raw, index_file)

        def edge(document: int) -> int:
            return int(index.edges(raw, document, document)[0][0])

        promised = edge(index.documents)
        own = index.dtype if isinstance(index, MegatronIndex) else _datatrove_dtype(file)
        dtype = _dtype_to_read(file, own, options) or ("<u4" if size == 4 * promised else "<u2")
        width = np.dtype(dtype).itemsize
        sizes = f"it has {size:,} bytes, but {index_file.name} describes {promised * width:,}"
        if size > promised * width or edge(0):
            span = f"{sizes}, from token {edge(0):,} on" if edge(0) else sizes
            raise InputError(f"{span}, so they do not belong together. {AGAIN}", file=file.name)
        documents, cut = index.documents, ""
        if size < promised * width:
            documents = bisect.bisect_right(range(index.documents), size // width, key=edge) - 1
            cut = f"{sizes}, so documents {documents + 1:,} to {index.documents:,} are cut short or missing. {AGAIN}"
    if loss := partners.beside(file, ".ds.loss") if isinstance(index, DatatroveIndex) else None:
        with partners.content(loss) as raw:
            if (count := raw.seek(0, 2)) != promised:
                reason = f"it has {count:,} bytes, but {index_file.name} describes {promised:,} tokens. {AGAIN}"
                raise InputError(reason, file=loss.name)
    return Indexed(dtype, size // width, index, documents, loss, cut)


def _datatrove_dtype(file: File) -> str | None:
    """The type that a .ds.metadata gives, as the bytes of a token at the end of its first line."""
    notes = partners.beside(file, ".ds.metadata") if partners.ending(file) == ".ds" else None
    found = re.match(rb".*\|([24])\r?(\n|$)", head(notes)) if notes else None
    return f"<u{found[1].decode()}" if found else None


def _dtype_to_read(file: File, own: str | None, options: Options) -> str | None:
    """The ids' type: the file's `own`, or else that of `--dtype`. Refuses the two if they differ."""
    if own and options.dtype and np.dtype(own).name != options.dtype:
        raise SettingsError(f"{file.name} holds {np.dtype(own).name}, not {options.dtype}. Leave out --dtype.")
    return own or (options.dtype and np.dtype(options.dtype).newbyteorder("<").str)
