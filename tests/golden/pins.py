"""Reading the values that each release gave, and reducing today's results to the same form."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

from tests.cli.running import main

FIRST, SECOND, THIRD = RELEASES = [Path(__file__).parent / f"version-{number}" for number in (1, 2, 3)]


def pinned(name, releases=RELEASES):
    """The pins of this name by case, from all these releases. A case belongs to only one of them."""
    paths = [path for release in releases if (path := release / f"{name}.json").exists()]
    pins = [pin for path in paths for pin in json.loads(path.read_text("utf-8")).items()]
    assert len(dict(pins)) == len(pins)
    return dict(pins)


def digest(value):
    """A short hash of nested values, in which a tensor counts with its dtype and shape. Keys may be in any order."""

    def spell(array):
        if isinstance(array, bytes):
            return ["bytes", hashlib.sha256(array).hexdigest()]
        assert isinstance(array, torch.Tensor | np.ndarray | np.generic), type(array)
        return [str(array.dtype), array.tolist(), *(array.shape if 0 in array.shape else ())]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=spell).encode()).hexdigest()[:16]


def command(*arguments):
    """What `streamshard` prints for these arguments. It must succeed."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def remove(folder, pattern):
    """Returns the contents of the removed files, by name."""
    files = {path.name: path.read_bytes() for path in folder.glob(pattern)}
    assert files
    for name in files:
        (folder / name).unlink()
    return files
