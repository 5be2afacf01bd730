"""Pickles are recognised only to be refused, since loading one runs whatever code it holds."""

from __future__ import annotations

import re

from streamshard.errors import InputError
from streamshard.inputs.files import File

SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".joblib", ".dill")
ADVICE = (
    "A pickle can run any code, so none is ever loaded. If you trust this one, load it in Python and give its samples "
    "to streamshard.convert."
)

# torch.save writes a zip whose first member is the pickle.
_START = re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]{0,255}data\.pkl", re.DOTALL)


def recognises(start: bytes) -> bool:
    return _START.match(start) is not None


def refusal(file: File) -> InputError:
    return InputError(f"it is pickled. {ADVICE}", file=file.name)
