"""Ranges that adjoin share a request, within bounds on memory."""

import os
import time

import streamshard as ss
from tests.datasets import CountingFileSystem, write_samples

MIB = 1 << 20


def test_a_long_run_takes_few_requests_and_bounded_memory(tmp_path, monkeypatch):
    sample = {"data": os.urandom(MIB - 4096)}  # Its block is just under 1 MiB.
    source = ss.open(f"counted://{write_samples(tmp_path, [sample] * 96)}")
    cat_file, in_flight, sizes, totals = CountingFileSystem.cat_file, [], [], []

    def slowly(files, path, start, end, **_):
        sizes.append(round((end - start) / MIB))
        in_flight.append(end - start)
        totals.append(sum(in_flight))
        time.sleep(0.01)
        in_flight.remove(end - start)
        return cat_file(files, path, start, end)

    monkeypatch.setattr(CountingFileSystem, "cat_file", slowly)
    for blocks, requests in [(96, [16] * 6), (16, [4] * 4), (15, [3, 4, 4, 4])]:
        sizes.clear()
        assert source.take(range(blocks)) == [sample] * blocks
        assert sorted(sizes) == requests
    assert max(totals) <= 64 * MIB
