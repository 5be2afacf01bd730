"""Iterables and map-style datasets as inputs."""

import collections
import random
import types

import numpy as np
import pyarrow as pa
import pytest
import torch

import streamshard as ss
from tests.specified import shards_of


class Indexed:
    def __init__(self, count, sample):
        self.count, self.sample = count, sample

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        return self.sample(position)


def test_a_dataset_that_augments_gives_the_same_samples_for_any_worker_count(tmp_path):
    noisy = Indexed(1000, lambda position: {"a": np.random.rand(), "b": random.random()})
    for workers in (0, 2):
        ss.convert(noisy, tmp_path / f"{workers}", workers=workers)
    samples = list(ss.open(tmp_path / "2"))
    assert samples == list(ss.open(tmp_path / "0"))
    assert len({one["a"] for one in samples}) == 1000


def test_workers_do_not_move_each_other_in_a_file_that_was_open(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(1000))
    with open(tmp_path / "raw", "rb", buffering=0) as file:
        file.seek(7)
        found = Indexed(600, lambda position: {"before": file.tell(), "after": file.seek(position + 10)})
        ss.convert(found, tmp_path / "out", workers=2)
    stored = ss.open(tmp_path / "out")
    # Both workers start where the first 32 samples, read beforehand, left the file.
    assert stored[0]["before"] == stored[256]["before"] == 41


@pytest.mark.parametrize("kind", [types.SimpleNamespace, collections.namedtuple("Unpicklable", "x")])
def test_a_generator_may_fill_any_object_again(tmp_path, kind):
    def samples():
        sample = kind(x=torch.zeros(2))
        for number in range(300):
            sample.x[:] = number
            yield sample

    ss.convert(samples(), tmp_path / "out", lambda one: {"x": one.x}, workers=0)
    assert [one["x"][0] for one in ss.open(tmp_path / "out")] == list(range(300))


def test_large_objects_are_held_a_few_at_a_time(tmp_path):
    held, most = [], 0

    def made(position):
        held.append(position)
        return types.SimpleNamespace(pixels=bytes(1 << 20))

    def used(sample):
        nonlocal most
        most = max(most, len(held))
        held.clear()
        return {"a": 1}

    ss.convert(Indexed(100, made), tmp_path / "out", used, workers=0)
    assert 0 < most <= 8


def test_a_source_converts_to_its_samples_and_its_lost_shard_is_no_record_to_skip(tmp_path):
    samples = [{"id": number, "text": "x" * (number % 5)} for number in range(600)]
    ss.convert(samples, tmp_path / "a", index="id", workers=0)
    source = ss.open(tmp_path / "a")
    ss.convert(source.where("id", ">=", 50), tmp_path / "b", workers=2)
    assert list(ss.open(tmp_path / "b")) == samples[50:]
    (tmp_path / "a" / shards_of(tmp_path / "a")[1].name).unlink()
    with pytest.raises((ss.StorageError, ss.CorruptDataError)):
        ss.convert(ss.open(tmp_path / "a"), tmp_path / "c", workers=0, on_error="skip")


def test_what_cannot_be_samples_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(ss.StreamshardError, match="workers=0"):
        ss.convert((lambda: 1 for _ in range(600)), tmp_path / "out", lambda one: {"a": one()}, workers=2)
    with pytest.raises(ss.StreamshardError, match="write_table"):
        ss.convert(pa.table({"a": [1]}), tmp_path / "out", lambda column: {"a": len(column)})
