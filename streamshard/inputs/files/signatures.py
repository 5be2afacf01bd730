"""Files that are recognised only to be refused with advice: pointers, pickles, and formats that have no reader."""

from __future__ import annotations

import re

from streamshard.errors import InputError

START_BYTES = 256
_AS_CSV = "Save each sheet as CSV in UTF-8, and convert that."
_FROM_PYTHON = "and give its samples to streamshard.convert in Python."
_POINTERS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n": (
        "it is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
    ),
    rb"[./]*(git)?/annex/objects/\S+--\S+\s*\Z": (
        "it is a git-annex pointer, not the file itself. Run `git annex get` in its repository."
    ),
}
_UNSUPPORTED = {
    rb"\x89HDF\r\n\x1a\n|MATLAB 7\.3 MAT-file": f"it is an HDF5 file. Read it with h5py, {_FROM_PYTHON}",
    rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/)": (
        f"it is an Excel workbook (xlsx) or another Office file. {_AS_CSV}"
    ),
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": f"it is an Excel workbook (xls) or another Office file. {_AS_CSV}",
    rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": f"it is an OpenDocument file, such as ods. {_AS_CSV}",
    rb"SQLite format 3\0": f"it is an SQLite database. Read it with sqlite3, {_FROM_PYTHON}",
    rb"Obj\x01.*avro\.(schema|codec)": f"it is an Avro file. Read it with fastavro, {_FROM_PYTHON}",
    rb"ORC[\0-\x1f].{0,16}\0": "it is an ORC file. Read it with pyarrow.orc, and write it as Parquet.",
}
# Pickles are recognised only to be refused, since loading one runs whatever code it holds.
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".joblib", ".dill")
PICKLE_ADVICE = (
    "A pickle can run any code, so none is ever loaded. If you trust this one, load it in Python and give its samples "
    "to streamshard.convert."
)

# torch.save writes a zip whose first member is the pickle.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]{0,255}data\.pkl", re.DOTALL)


def refuse_pointer(content: bytes, file: str | None = None) -> None:
    """Raises `InputError` for the few lines that version control leaves in place of a large file."""
    _refuse(_POINTERS, content, file)


def refuse_unsupported(start: bytes, file: str) -> None:
    """Raises `InputError` for a pointer, and for a file in a well-known format that has no reader here."""
    _refuse(_POINTERS | _UNSUPPORTED, start, file)


def _refuse(reasons: dict[bytes, str], start: bytes, file: str | None) -> None:
    """Raises the reason for the first signature that matches the file's first bytes, if any does."""
    for signature, reason in reasons.items():
        if re.match(signature, start, re.DOTALL):
            raise InputError(reason, file=file)


def is_pickle(start: bytes) -> bool:
    return _PICKLE_START.match(start) is not None


def pickle_refusal(file: str) -> InputError:
    """The error for a pickled file, which is never loaded."""
    return InputError(f"it is pickled. {PICKLE_ADVICE}", file=file)
