"""Converting through the public interface, and damaging files to see how that ends."""

import contextlib
import random
import tempfile
from pathlib import Path

import numpy as np

import streamshard as ss


def converted(inputs, folder, **options):
    """The dataset that the inputs become."""
    url = Path(tempfile.mkdtemp(dir=folder)) / "dataset"
    ss.convert(inputs, url, **{"workers": 0, **options})
    return ss.open(url)


def plain(value):
    """With lists for arrays, to compare with another reader's values."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple | ss.Source) else value


def damaged(data, count, alphabet=bytes(range(256))):
    """Copies with a few bytes changed, removed or added, or cut short."""
    chance = random.Random(len(data))
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            place, byte = chance.randrange(len(copy) + 1), bytes([chance.choice(alphabet)])
            width, new = chance.choices([(1, byte), (1, b""), (0, byte), (len(copy), b"")], [12, 1, 1, 1])[0]
            copy[place : place + width] = new
        yield bytes(copy)


def refusals(path, read, count, **damage):
    """How many damaged copies of the file `read` refuses. Any error but `InputError` is let through."""
    survived = 0
    for data in damaged(path.read_bytes(), count, **damage):
        path.write_bytes(data)
        with contextlib.suppress(ss.InputError):
            read(path)
            survived += 1
    return count - survived
