import json

import pytest
import torch

import streamshard as ss

TIMES = [1700000000.5, 1700000010.5, 1700000020.5]


def converted(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    ss.convert(folder / "in.jsonl", folder / "out", workers=0)
    return ss.open(folder / "out")


def whole(source, **options):
    return next(iter(ss.Dataset(source, batch_size=len(source), shuffle=False, **options)))


@pytest.mark.parametrize("sample_transform", [None, dict])
@pytest.mark.parametrize("values", [TIMES, [0.5, 16777217, 1.0], [0.5, -16777217, 1.0], [1e-60, 2e-60, 0.5]])
def test_floats_from_text_stay_apart_where_float32_would_lose_whole_units(tmp_path, values, sample_transform):
    large, small = [f"large{n}" for n in range(5)], [f"small{n}" for n in range(5)]
    rows = [dict.fromkeys(large, one) | dict.fromkeys(small, 0.5) | {"list": [0.5, one]} for one in values]
    source = converted(tmp_path, rows)
    batch = whole(source, sample_transform=sample_transform)
    assert [batch[name].tolist() for name in large] == [values] * 5
    assert batch["list"][:, 1].tolist() == values
    assert {batch[name].dtype for name in small} == {torch.float32}
    assert [float(one["large0"]) for one in ss.Dataset(source, shuffle=False)] == values


def test_one_source_of_a_mix_decides_for_all(tmp_path):
    small, large = converted(tmp_path / "a", [{"x": 0.1}]), converted(tmp_path / "b", [{"x": one} for one in TIMES])
    assert sorted(whole(ss.mix([small, large]))["x"].tolist()) == [0.1, *TIMES]


def test_close_times_are_normalized_apart(tmp_path):
    source = converted(tmp_path, [{"x": one} for one in TIMES])
    batch = whole(source, transform=ss.transforms.normalize(source.stats, "x"))
    assert batch["x"].tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5], abs=1e-6)
