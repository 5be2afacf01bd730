"""The dataset in place that several files of tests begin with."""

import pytest

import streamshard as ss
from tests.converting.raw_files import SMALL, write_tars


@pytest.fixture
def tars(tmp_path):
    """A dataset in place at `index`, beside its tars in `raw`, and its samples."""
    raw = write_tars(tmp_path / "raw")
    ss.convert(raw, tmp_path / "index", in_place=True, type="cls=int64", index="cls", **SMALL)
    return list(ss.open(tmp_path / "index"))
