"""What a stream holds in memory, and when it loads the next part."""

import gc

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from tests.internals.reading import loads_by_step


def loads_of(folder, sample_bytes, block_size, samples):
    """A stream that yields each step's load, as a weak reference, with its count of steps."""
    with ss.Writer(folder, block_size=block_size) as writer:
        writer.write_table(pa.table({"id": np.arange(samples), "data": [bytes(sample_bytes)] * samples}))
    return loads_by_step(ss.Dataset(folder, batch_size=4, buffer_size=sample_bytes * samples // 3))


def test_a_load_is_freed_with_its_last_step(tmp_path):
    stream, left, freed = loads_of(tmp_path, 100, 1000, 600), {}, 0
    for load, count in stream:
        left[id(load)] = left.get(id(load), count) - 1
        if not left[id(load)]:
            del left[id(load)]
            gc.collect(0)
            assert load() is None
            freed += 1
    stream.close()
    assert freed >= 3


@pytest.mark.parametrize(("to_a_block", "whole"), [(8, True), (2, False)])
def test_large_samples_start_with_one_batch_and_go_on_by_pools_if_they_share_blocks(tmp_path, to_a_block, whole):
    size = 200_000
    stream = loads_of(tmp_path, size, size * to_a_block // 4, 600)  # Large samples get blocks of up to 4 times that.
    counts = [count for _, count in stream]
    stream.close()
    assert counts[0] == 1
    assert (counts[-1] * 4 * size > 16 << 20) == whole
