"""A script that counts steps ends in the middle of an iteration."""

import subprocess
import sys

import pytest

from tests.datasets import write_samples
from tests.full import slow
from tests.processes import ROOT

SCRIPT = """
import sys
import streamshard as ss

def unchanged(batch):
    return batch

dataset = ss.Dataset(sys.argv[1], batch_size=2, shuffle=False, transform=unchanged)
batches = iter(ss.Loader(dataset, {options}))
print(next(batches)["number"].tolist())
"""


@slow
@pytest.mark.parametrize("options", ["num_workers=1", "num_workers=1, persistent_workers=True", "collate_fn=unchanged"])
def test_an_iteration_that_is_open_at_exit_prints_nothing(tmp_path, options):
    url = write_samples(tmp_path / "data", ({"number": number} for number in range(100)))
    command = [sys.executable, "-c", SCRIPT.format(options=options), url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[0, 1]\n", "")
