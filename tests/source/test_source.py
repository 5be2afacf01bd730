import pickle
import subprocess
import sys

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import bytes_read_by, long_tailed, plain, tokens_of, write_samples, write_tokens
from tests.full import slow
from tests.specified import blocks_of

LENGTHS = long_tailed(300)


@pytest.fixture
def folder(tmp_path):
    write_tokens(tmp_path, LENGTHS, block_size=2000, shard_size=20_000)
    return tmp_path


def test_random_access_and_iteration_agree_with_what_was_written(folder):
    source = pickle.loads(pickle.dumps(ss.open(folder)))
    assert len(source) == 300
    assert source.lengths.tolist() == LENGTHS.tolist()
    assert [sample["tokens"].tolist() for sample in source] == [
        tokens_of(*pair).tolist() for pair in enumerate(LENGTHS)
    ]
    assert [source[i]["id"] for i in (299, 0, -1, np.int64(150), 151)] == [299, 0, 299, 150, 151]
    with pytest.raises(IndexError, match="300"):
        source[300]


def test_one_sample_costs_one_block(folder):
    source = ss.open(f"counted://{folder}")
    assert 0 < bytes_read_by(lambda: source[100]) <= max(block.size for block in blocks_of(folder))


def test_select_reaches_into_dicts_and_lists_and_knows_dotted_names(tmp_path):
    source = ss.open(write_samples(tmp_path, [{"a.b": 1, "a": {"b": 2, "c": 3}, "turns": [{"text": "x", "n": 1}]}]))
    assert source.select("a.b", "a.c", "turns.text")[0] == {"a.b": 1, "a.c": 3, "turns.text": ["x"]}
    assert source.select("turns", "a").select("a.c").schema.names == ["a.c"]
    with pytest.raises(ss.SettingsError, match="no field 'turns'"):
        source.select("a").select("turns")


def damaged_versions(data):
    for position in np.random.default_rng(0).integers(0, 8 * len(data), 150):
        flipped = bytearray(data)
        flipped[position // 8] ^= 1 << position % 8
        yield flipped
    yield from (data[:size] for size in range(0, len(data), len(data) // 20))


@slow
@pytest.mark.parametrize("pattern", ["shard-*", "manifest.pb"])
def test_damage_gives_the_right_batches_or_an_error_that_names_the_file(folder, pattern):
    def read(batches):
        for batch in ss.Dataset(folder, max_tokens=2000, shuffle=False, buffer_size=80_000):
            batches.append(plain(batch))
        return batches

    reference, errors = read([]), 0
    path = max(folder.glob(pattern))
    for version in damaged_versions(path.read_bytes()):
        path.write_bytes(version)
        batches = []
        try:
            assert read(batches) == reference
        except ss.CorruptDataError as error:
            assert path.name in error.shard
            assert batches == reference[: len(batches)]
            errors += 1
    assert errors > 120


def test_a_shard_in_another_shards_place_is_refused(tmp_path):
    write_samples(tmp_path, [{"x": np.full(9, i, np.uint8)} for i in (1, 2)], block_size=1, shard_size=1)
    first, second = tmp_path.glob("shard-*")
    first.write_bytes(second.read_bytes())
    with pytest.raises(ss.CorruptDataError, match=first.name):
        list(ss.open(tmp_path))


@pytest.mark.parametrize("stock", [False, True])
def test_errors_keep_their_type_with_workers(folder, stock):
    from torch.utils.data import DataLoader

    max(folder.glob("shard-*")).write_bytes(b"")
    dataset = ss.Dataset(folder, batch_size=8, transform=dict)
    with pytest.raises(ss.CorruptDataError, match="truncated"):
        list(DataLoader(dataset, batch_size=None, num_workers=1) if stock else ss.Loader(dataset, num_workers=1))


@slow
def test_reading_and_writing_do_not_import_torch(folder):
    code = f"import sys, streamshard as ss; ss.open({str(folder)!r})[0]; ss.Writer; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@slow
def test_batching_never_makes_arrow_import_pandas(folder, tmp_path):
    with ss.Writer(tmp_path / "odd") as writer:
        for number in range(40):
            lists = {"maybe": [1, 2] if number % 2 else None, "inner": {"small": np.int8(number)}}
            writer.write({"image": np.ones((2, 3), np.uint8), "text": "a", **lists})
    script = f"""
import sys
from streamshard import Dataset

class Spy:
    def find_spec(self, name, *_):
        assert name != "pandas"

sys.meta_path.insert(0, Spy())
assert len(list(Dataset({str(folder)!r}, batch_size=8, bucket=True, rank=0, world_size=2))) > 1
assert len(list(Dataset({str(tmp_path / "odd")!r}, batch_size=8))) == 5
"""
    subprocess.run([sys.executable, "-c", script], check=True)
