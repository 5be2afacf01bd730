import numpy as np
import torch

import streamshard as ss
from tests.cli.running import run
from tests.datasets import long_tailed, write_samples, write_tokens
from tests.specified import blocks_of, shards_of


def verify(url):
    return run("verify", url)


def test_verify_names_each_damaged_block_with_its_samples(tmp_path):
    write_tokens(tmp_path, long_tailed(1200, longest=200), block_size=2000, shard_size=30_000)
    assert (verify(tmp_path).exit_code, "is whole: 1,200 samples" in verify(tmp_path).stdout) == (0, True)
    first, second, third, *_ = shards_of(tmp_path)
    data, expected = bytearray((tmp_path / first.name).read_bytes()), []
    blocks = blocks_of(tmp_path, first.name)
    for block in (blocks[0], blocks[3]):
        data[block.offset + 50] ^= 1
        expected.append(f"{first.name} at byte {block.offset}, samples {block.ids[0]} to {block.ids[-1]}")
    (tmp_path / first.name).write_bytes(data)
    (tmp_path / second.name).unlink()
    lost = blocks_of(tmp_path, second.name)
    expected.append(f"{second.name} at byte 0, samples {lost[0].ids[0]} to {lost[-1].ids[-1]}")
    with (tmp_path / third.name).open("ab") as file:
        file.write(b"\0")
    expected.append(f"{third.name} at byte {third.size}")
    result = verify(tmp_path)
    assert result.exit_code == 1
    assert [line.split(": ")[0] for line in result.stdout.splitlines()] == [f"{tmp_path}/{one}" for one in expected]
    assert "3 of" in result.stderr


def test_verify_passes_every_kind_of_value_after_widening_and_merging(tmp_path):
    first = [
        {"a": 1, "b": float("nan"), "seconds": 1.1, "list": [], "array": [1, 2], "nested": [{"x": None}], "big": 1},
        {"a": 300, "b": 2, "seconds": 0, "list": None, "half": torch.ones(2, 0, dtype=torch.bfloat16)},
    ]
    second = [
        {"a": 0.5, "b": 1, "seconds": 2, "list": [[1, 2]], "array": np.ones((2, 3), np.int8), "big": 10**30},
        {"a": 1, "b": 1, "seconds": 3, "nested": [{"x": np.ones(2, np.complex64)}], "scalar": np.array(3.0)},
    ]
    options = {"length": "seconds", "length_scale": 1000, "block_size": 1}
    urls = [write_samples(tmp_path / "a", first, index=["a", "b"], **options)]
    urls += [write_samples(tmp_path / "b", second, index=["b", "a"], **options)]
    ss.merge(urls, tmp_path / "both")
    for url in (*urls, tmp_path / "both"):
        assert verify(url).exit_code == 0, verify(url).output
