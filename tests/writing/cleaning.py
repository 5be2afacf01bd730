"""Running `streamshard clean`, and reading its report."""

import json
import re
from typing import NamedTuple

from tests.cli.running import output


class Cleaned(NamedTuple):
    removed: set[str]
    spared: int  # Files.


def clean(url, *flags, storage_options=None):
    said = output("clean", url, *flags, "--storage-options", json.dumps(storage_options or {}))
    names = re.split("Removed|Would remove", said)[0]
    spared = re.search(r"Spared (\d+) ", said)
    return Cleaned(set(names.split()), int(spared[1]) if spared else 0)
