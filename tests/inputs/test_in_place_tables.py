"""Token files, Parquet and Arrow that stay in place give the samples of a full conversion."""

import gzip
import os
import re
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli.running import failure, output, report
from tests.datasets import assert_resumes_at_every_step, flip_bit, plain
from tests.full import slow
from tests.inputs.test_token_files import BARE, ENDED, datatrove, llm_c, megatron, npy, packed
from tests.storage.remote import counters

GOLDEN = Path(__file__).parents[1] / "golden/version-3/in-place"


def table(rows=60, size=1500, first=0):
    draws = np.random.default_rng(first)
    ids = range(first, first + rows)
    return pa.table(
        {
            "id": ids,
            "image": [None if n % 17 == 3 else {"bytes": draws.bytes(size), "path": f"{n}.jpg"} for n in ids],
            "text": pa.array([f"{n} é " * 300 for n in ids], pa.large_string()),
            "tokens": [list(range(n, n + 200 + n % 7)) for n in ids],
            "kind": pa.array([f"kind {n % 3}" for n in ids]).dictionary_encode(),
        }
    )


def parquet(folder, rows=None, name="a", group=8):
    pq.write_table(rows or table(), folder / f"{name}.parquet", row_group_size=group)
    return folder / f"{name}.parquet"


def arrow(folder, rows=None, name="a", group=8, new=pa.ipc.new_file, compression=None):
    rows = rows or table()
    with new(folder / f"{name}.arrow", rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(rows, group)
    return folder / f"{name}.arrow"


def stream(folder, **options):
    return arrow(folder, new=pa.ipc.new_stream, **options)


def joined_streams(folder):
    first = stream(folder).read_bytes()
    path = stream(folder, rows=table(first=100).drop_columns("text"))
    path.write_bytes(first + path.read_bytes())


def huggingface(folder):
    stream(folder)
    (folder / "state.json").write_text('{"_data_files": [{"filename": "a.arrow"}]}')
    (folder / "dataset_info.json").write_text("{}")


def documents(folder, **options):
    return megatron(folder, documents=[list(range(n, n + 200 + n % 7)) for n in range(60)], **options)


def flat(folder):
    (folder / "a.bin").write_bytes(packed(ENDED))


def with_loss(folder):
    datatrove(folder)
    (folder / "a.ds.loss").write_bytes(bytes(n % 3 for n in range(sum(map(len, ENDED)))))


INPUTS = {
    "megatron": (megatron, {}),
    "two types": (lambda folder: (megatron(folder), megatron(folder, "b", [[70_000, 1], [2]], "<i4")), {}),
    "only empty documents": (lambda folder: megatron(folder, documents=[[], [], [1]]), {"block_size": 1}),
    "flat": (flat, BARE),
    "llm.c": (llm_c, {}),
    "big-endian npy": (npy, {"format": "tokens", "split_on": 50256}),
    "datatrove": (with_loss, {}),
    "parquet": (parquet, {}),
    "parquet of many blocks": (lambda folder: parquet(folder, table(300, 20_000), group=7), {}),
    "parquet that lacks a column": (
        lambda folder: (parquet(folder), parquet(folder, table(first=60).drop_columns("image"), "b")),
        {},
    ),
    "parquet with fields left out": (parquet, {"drop": "image"}),
    "arrow": (arrow, {}),
    "arrow with compressed buffers": (lambda folder: arrow(folder, compression="lz4"), {}),
    "arrow stream": (stream, {}),
    "joined streams": (joined_streams, {}),
    "huggingface": (huggingface, {}),
}
KINDS = pytest.mark.parametrize("make", [documents, parquet, arrow])


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


def samples(url, **options):
    source = ss.open(url, **options)
    return plain(source.take(np.arange(len(source))))


def both(raw, *transform, **options):
    """The dataset in place, and a full conversion."""
    for name, in_place in ("place", True), ("full", False):
        ss.convert(raw, raw.parent / name, *transform, in_place=in_place, workers=1, **options)
    return raw.parent / "place", raw.parent / "full"


@pytest.mark.parametrize("name", INPUTS)
def test_the_samples_are_those_of_a_full_conversion(raw, name):
    make, options = INPUTS[name]
    make(raw)
    place, full = both(raw, **options)
    assert report("info", place)["in_place"]["bytes"]
    assert ss.open(place).schema == ss.open(full).schema
    assert samples(place) == samples(full)
    assert ss.open(place).lengths.tolist() == ss.open(full).lengths.tolist()
    output("verify", place)


def test_an_append_may_be_of_another_kind(raw):
    inputs = [parquet(raw), arrow(raw, name="b"), documents(raw, name="c"), parquet(raw, name="d")]
    ss.convert(inputs[0], raw.parent / "place", in_place=True, apart="tokens", workers=1)
    for path in inputs[1:]:
        ss.convert(path, raw.parent / "place", in_place=True, append=True, workers=1)
    ss.convert(inputs, raw.parent / "full", workers=1)
    assert samples(raw.parent / "place") == samples(raw.parent / "full")


@KINDS
def test_a_limit_may_end_inside_a_row_group(raw, make):
    make(raw)
    place, full = both(raw, limit=11)
    assert len(samples(place)) == 11
    assert samples(place) == samples(full)


def some_twice(sample):
    return [sample] * (sample["tokens"][0] % 3)


@KINDS
def test_a_transform_may_drop_and_repeat_samples(raw, make):
    make(raw)
    place, full = both(raw, some_twice)
    assert samples(place) == samples(full)


@KINDS
@pytest.mark.parametrize("tokens", [None, [1, 2]])
def test_a_transform_may_not_change_what_stays(raw, make, tokens):
    make(raw)
    with pytest.raises(ss.SettingsError, match="cannot stay in place"):
        both(raw, lambda sample: {**sample, "tokens": tokens}, apart="tokens")


@KINDS
def test_views_packing_appends_and_added_fields_work(raw, make):
    make(raw)
    both(raw, length="tokens")
    more = make(raw, name="b")
    found = []
    for name, in_place in ("place", True), ("full", False):
        url = raw.parent / name
        ss.convert(more, url, append=True, in_place=in_place, workers=1)
        ss.add_fields(url, {"score": np.arange(120)}, index="score")
        view = ss.open(url).where("score", ">", 30).select("tokens").truncate(150)
        found.append(plain(list(ss.Dataset(ss.mix([view, view]), batch_size=4, pack=256, shuffle=False))))
    assert found[0]
    assert found[0] == found[1]


@slow
@KINDS
def test_a_run_resumes_at_every_step(raw, make):
    make(raw)
    place, _ = both(raw)
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(ss.open(place).select("tokens"), batch_size=16)))


@slow
@KINDS
def test_reader_processes_give_the_same_batches(raw, make, request):
    make(raw)
    place, _ = both(raw)
    dataset = ss.Dataset(ss.open(place).select("tokens"), batch_size=8)
    expected = plain(list(ss.Loader(dataset)))
    request.getfixturevalue("readers")
    assert plain(list(ss.Loader(ss.Dataset(ss.open(place).select("tokens"), batch_size=8)))) == expected


@slow
@KINDS
def test_the_files_may_be_on_s3(raw, make, s3, tmp_path):
    make(raw)
    _, full = both(raw)
    for path in raw.iterdir():
        with fsspec.open(f"{s3.url}/raw/{path.name}", "wb", **s3.options) as file:
            file.write(path.read_bytes())
    ss.convert(f"{s3.url}/raw", f"{s3.url}/place", in_place=True, workers=1, storage_options=s3.options)
    for _ in range(2):
        assert samples(f"{s3.url}/place", storage_options=s3.options, cache_dir=tmp_path / "cache") == samples(full)


@KINDS
@pytest.mark.parametrize("harm", [lambda path: flip_bit(path, 5000), lambda path: os.truncate(path, 3000), Path.unlink])
def test_a_harmed_input_is_named(raw, make, harm):
    path = make(raw)
    place, _ = both(raw)
    harm(path)
    with pytest.raises(ss.StreamshardError, match=path.name):
        samples(place)


@pytest.mark.parametrize("make", [parquet, arrow])
def test_a_selected_column_is_read_beside_others_that_stay(raw, make):
    make(raw)
    make(raw, table(first=60).drop_columns("image"), "b")
    datasets = [ss.open(url).select("image") for url in both(raw, length="text")]
    place, full = (plain(list(ss.Dataset(one, max_tokens=20_000, shuffle=False))) for one in datasets)
    assert place
    assert place == full


def test_only_the_selected_columns_of_parquet_are_fetched(raw):
    path = parquet(raw, table(size=20_000), group=30)
    place, full = both(raw)
    texts = ss.open(place).select("text")
    assert plain(texts.take(range(60))) == plain(ss.open(full).select("text").take(range(60)))
    assert counters(texts)["bytes_fetched"] < path.stat().st_size / 10


def test_a_changed_footer_is_noticed(raw):
    path = parquet(raw)
    place, _ = both(raw)
    flip_bit(path, -30)
    with pytest.raises(ss.CorruptDataError, match=path.name):
        samples(place)


def short_rows(count):
    """Rows that are sorted by their 100 labels."""
    ids = np.arange(count)
    return pa.table({"id": ids, "label": ids * 100 // count, "text": pa.array(ids).cast(pa.string())})


@pytest.mark.parametrize("make", [parquet, arrow])
def test_row_groups_of_many_short_rows_are_shuffled_well_and_read_once(raw, make):
    path = make(raw, short_rows(100_000), group=5000)
    ss.convert(raw, raw.parent / "place", in_place=True, workers=1)
    source = ss.open(raw.parent / "place")
    batches = list(ss.Dataset(source, batch_size=500))
    ids = np.concatenate([batch["id"] for batch in batches])
    assert np.array_equal(np.sort(ids), np.arange(100_000))
    assert [text for batch in batches for text in batch["text"]] == list(map(str, ids.tolist()))
    assert min(len(np.unique(batch["label"])) for batch in batches) > 90
    stored = sum(file.stat().st_size for file in (raw.parent / "place").glob("*.zst"))
    assert stored < counters(source)["bytes_fetched"] <= path.stat().st_size + stored
    output("verify", raw.parent / "place")


@pytest.mark.parametrize("make", [parquet, arrow])
def test_huge_row_groups_are_refused_with_the_buffer_that_they_would_take(raw, make):
    make(raw, pa.table({"text": pa.repeat("a", 1_100_000)}), group=1_100_000)
    message = " ".join(failure("convert", raw, "-o", raw.parent / "out", "--in-place").split())
    assert re.search(r"1,100,000 rows.* a buffer of \d GiB.* without --in-place", message)


@pytest.mark.parametrize("make", [documents, parquet, stream])
def test_compressed_files_are_refused(raw, make):
    path = make(raw)
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    with pytest.raises(ss.SettingsError, match=r"compressed.*without --in-place"):
        both(raw)


@pytest.mark.parametrize("as_recipe", [False, True])
def test_a_buffer_that_holds_too_few_row_groups_is_refused_with_one_that_will_do(raw, as_recipe):
    parquet(raw, table(80, 100_000), group=20)
    place, _ = both(raw)
    source = ss.open(place).select("id")
    if as_recipe:
        source = ss.Recipe({"all": source}, [ss.Phase(steps=10, weights={"all": 1})])
    with pytest.raises(ss.SettingsError, match="too few") as refusal:
        list(ss.Dataset(source, batch_size=8, buffer_size="3MiB"))
    enough = re.search(r'buffer_size="(\w+)"', str(refusal.value))[1]
    assert len(list(ss.Dataset(source, batch_size=8, buffer_size=enough))) == 10
    assert len(list(ss.Dataset(place, batch_size=8, buffer_size="3MiB", shuffle=False))) == 10


@pytest.mark.parametrize("tiny_files", [0, 30])
def test_row_groups_of_many_short_rows_need_a_larger_buffer_too(raw, tiny_files):
    parquet(raw, short_rows(80_000), group=20_000)
    for number in range(tiny_files):
        parquet(raw, short_rows(2), f"tiny-{number}")
    ss.convert(raw, raw.parent / "place", in_place=True, workers=1)
    with pytest.raises(ss.SettingsError, match=r'too few.*buffer_size="9MiB"'):
        list(ss.Dataset(raw.parent / "place", batch_size=1000, buffer_size="4MiB"))


@pytest.mark.parametrize("kind", ["tokens", "parquet", "arrow"])
def test_a_stored_dataset_of_each_kind_still_opens(kind):
    found = samples(GOLDEN / kind / "dataset")
    assert [sample["tokens"] for sample in found] == [list(range(n, 2 * n + 1)) for n in range(6)]
