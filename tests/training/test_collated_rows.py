"""Under `pack`, `collate` gets a list of rows, each a list of whole samples."""

import io
import random

import pytest
from PIL import Image

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, write_samples, write_tokens


def write_graphs(folder, sizes, **fields):
    return write_samples(folder, [{"id": n, "nodes": size, **fields} for n, size in enumerate(sizes)], length="nodes")


def as_ids(rows):
    assert all(rows)
    return {"rows": [[sample["id"] for sample in row] for row in rows]}


def real_rows(batch):
    filler = batch["_filler"].tolist() if "_filler" in batch else [False] * len(batch["rows"])
    return [row for row, is_filler in zip(batch["rows"], filler, strict=True) if not is_filler]


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("seed", range(12))
def test_every_sample_comes_once_in_a_row_that_holds_it(tmp_path, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 20) for _ in range(draw.choice([3, 40, 90]))]
    url = write_graphs(tmp_path, sizes) if seed % 2 else write_tokens(tmp_path, sizes)
    lost = set(range(1, len(sizes), 3)) if seed % 3 == 0 else set()
    world, rows = draw.randint(1, 4), draw.randint(1, 3)
    options = {"pack": 20, "batch_size": rows, "collate": as_ids, "with_ids": True, "world_size": world}
    if lost:
        options |= {"on_error": "skip", "sample_transform": lambda one: None if one["id"] in lost else one}
    seen, steps = [], set()
    for rank in range(world):
        dataset = ss.Dataset(url, rank=rank, **options)
        batches = list(dataset)
        steps |= {len(dataset), len(batches)}
        for batch in batches:
            assert len(batch["_id"]) == len(batch["rows"]) <= rows
            assert [[id for id in row if id >= 0] for row in batch["_id"].tolist() if row[0] >= 0] == real_rows(batch)
            seen += real_rows(batch)
    assert len(steps) == 1
    assert sorted(id for row in seen for id in row) == sorted(set(range(len(sizes))) - lost)
    assert all(sum(sizes[id] for id in row) <= 20 for row in seen)
    assert len(seen) <= sum(sizes) / 20 * 1.3 + 1


def test_it_resumes(tmp_path):
    url = write_graphs(tmp_path, [1 + n % 7 for n in range(20)])
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, pack=12, batch_size=2, collate=as_ids)))


def test_its_samples_are_decoded(tmp_path):
    Image.new("RGB", (8, 8)).save(photo := io.BytesIO(), "JPEG")
    url = write_graphs(tmp_path, [2, 2, 4], data=photo.getvalue())
    (rows,) = ss.Dataset(url, pack=4, batch_size=2, collate=list, decode={"data": ss.decode.Image(4)}, shuffle=False)
    assert [[sample["data"].shape for sample in row] for row in rows] == [[(3, 4, 4)] * 2, [(3, 4, 4)]]


def test_a_recipe_gives_rows_of_whole_samples_in_each_phase(tmp_path):
    sizes = [1 + n % 7 for n in range(60)]
    sources = {"graphs": write_graphs(tmp_path, sizes)}

    def dataset(last):
        phases = [ss.Phase(weights={"graphs": 1}, steps=4, pack=width) for width in (16, last)]
        return ss.Dataset(ss.Recipe(sources, phases), batch_size=2, collate=as_ids)

    batches = list(dataset(8))
    ids = [id for batch in batches for row in batch["rows"] for id in row]
    assert len(batches) == 8 and len(ids) == len(set(ids))
    for step, batch in enumerate(batches):
        assert all(sum(sizes[id] for id in row) <= (16 if step < 4 else 8) for row in batch["rows"])
    with pytest.raises(ss.SettingsError, match="more than a row of pack=6"):
        dataset(6)


@pytest.mark.parametrize(("sizes", "message"), [([3, 9], "length 9, more than a row"), ([3, 0], "has length 0")])
def test_a_sample_that_no_row_holds_is_refused_until_it_is_left_out(tmp_path, sizes, message):
    source = ss.open(write_graphs(tmp_path, sizes))
    with pytest.raises(ss.SettingsError, match=message):
        ss.Dataset(source, pack=8, batch_size=1, collate=as_ids)
    view = source.where("_length", "<=", 8).where("_length", ">", 0)
    assert list(ss.Dataset(view, pack=8, batch_size=1, collate=as_ids)) == [{"rows": [[0]]}]


def test_data_without_a_length_is_refused(tmp_path):
    with pytest.raises(ss.SettingsError, match="stores none"):
        ss.Dataset(write_samples(tmp_path, [{"id": 0}]), pack=8, batch_size=1, collate=as_ids)
