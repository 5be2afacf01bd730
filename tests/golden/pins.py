"""Reading the values that the release gave, and reducing today's results to the same form."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

from streamshard.cli import main

FOLDER = Path(__file__).parent / "version-1"


def pinned(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def digest(value):
    """A short hash of nested values, in which a tensor counts with its dtype and the order of keys does not count."""

    def spell(array):
        assert isinstance(array, torch.Tensor | np.ndarray | np.generic), type(array)
        return [str(array.dtype), array.tolist()]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=spell).encode()).hexdigest()[:16]


def command(*arguments):
    """What `streamshard` prints for these arguments. It must succeed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
