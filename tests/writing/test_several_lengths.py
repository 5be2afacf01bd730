import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli.running import failure, fingerprint_of, output
from tests.datasets import write_samples
from tests.format.forging import edit_manifest
from tests.format.test_specification import read_block
from tests.specified import manifest_of

SAMPLES = [
    {"id": n, "text": "é" * (n % 7 + 1), "units": [1] * (n % 5), "seconds": n / 2, "words": 2**33 + n, "lang": n % 2}
    for n in range(40)
]
LENGTHS = ["text", "units", "seconds", "words"]
STORED = {
    "_length": [n % 7 + 1 for n in range(40)],
    "units": [n % 5 for n in range(40)],
    "seconds": [500 * n for n in range(40)],
    "words": [2**33 + n for n in range(40)],
}


def stored(url):
    """Every length of every sample, as the index has it."""
    output("verify", url)
    manifest = manifest_of(Path(url))
    names = manifest.indexing.further_lengths
    lengths = {name: [] for name in names}
    for shard in manifest.shards:
        data = Path(url, shard.name).read_bytes()
        for name, one in zip(names, shard.columns[len(manifest.indexing.fields) :], strict=True):
            column = read_block(data[one.offset : one.offset + one.size], one.raw_size, one.checksum)
            lengths[name] += column["value"].to_pylist()
    return {"_length": ss.open(url).lengths.tolist(), **lengths}


def jsonl(path, samples):
    path.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples))
    return path


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    sizes = {"block_size": 300, "shard_size": 2000}
    return write_samples(
        tmp_path_factory.mktemp("several"), SAMPLES, length=LENGTHS, length_scale=1000, index="lang", **sizes
    )


def test_each_length_is_stored_and_only_floats_are_scaled(url, tmp_path):
    flags = [word for name in LENGTHS for word in ("--length", name)] + ["--length-scale", 1000, "--keep", "id"]
    output("convert", jsonl(tmp_path / "a.jsonl", SAMPLES), "-o", tmp_path / "out", "--workers", 0, *flags)
    assert stored(url) == stored(tmp_path / "out") == STORED


def test_a_further_length_can_be_filtered_by(url):
    assert [one["id"] for one in ss.open(url).where("units", "<=", 0).where("seconds", "<", 6000)] == [0, 5, 10]
    with pytest.raises(ss.SettingsError, match="which has: _length, units, seconds, words, lang"):
        len(ss.open(url).where("id", "<", 3))


def test_info_and_export_name_the_lengths(url, tmp_path):
    facts = json.loads(output("info", url, "--json"))
    assert (facts["length"], facts["further_lengths"]) == ("text", LENGTHS[1:])
    assert "units, seconds times 1000, words" in output("info", url) and "text times" not in output("info", url)
    output("export", url, "-o", tmp_path / "a.parquet")
    assert json.loads(pq.read_schema(tmp_path / "a.parquet").metadata[b"streamshard"])["further_lengths"] == LENGTHS[1:]


def test_only_a_further_length_changes_the_fingerprint(tmp_path):
    ways = ["text", ["text"], ["text", "text"], ["text", "units"], ["text", "words"]]
    urls = [write_samples(tmp_path / str(n), SAMPLES, length=length) for n, length in enumerate(ways)]
    assert len({(Path(url) / "manifest.pb").read_bytes() for url in urls[:3]}) == 1
    assert len({fingerprint_of(url) for url in urls}) == 3


def test_an_append_measures_as_the_dataset_does(tmp_path):
    write_samples(tmp_path, SAMPLES[:38], length=LENGTHS, length_scale=1000)
    write_samples(tmp_path, [SAMPLES[38] | {"seconds": 19}], mode="append")
    ss.convert(SAMPLES[39:], tmp_path, append=True, workers=0, length=["text", "words", "seconds", "units"])
    assert stored(tmp_path) == STORED
    with pytest.raises(ss.SettingsError, match=r"length=\['text', 'id'\]"):
        ss.Writer(tmp_path, ["text", "id"], mode="append")
    with pytest.raises(ss.InputError, match=r'"words" holds floats.*--type words=float64'):
        write_samples(tmp_path, [SAMPLES[0] | {"words": 0.5}], mode="append")


def test_a_merge_matches_the_columns_by_name(tmp_path):
    first = write_samples(tmp_path / "a", SAMPLES[:20], length=LENGTHS, length_scale=1000, index=["lang", "id"])
    turned = {"length": ["text", *LENGTHS[:0:-1]], "length_scale": 1000, "index": ["id", "lang"]}
    ss.merge([first, write_samples(tmp_path / "b", SAMPLES[20:], **turned)], tmp_path / "both")
    assert stored(tmp_path / "both") == STORED and len(ss.open(tmp_path / "both").where("lang", "==", 1)) == 20
    with pytest.raises(ss.SettingsError, match="with length='text'"):
        ss.merge([first, write_samples(tmp_path / "c", SAMPLES, length="text")], tmp_path / "refused")


def test_a_field_may_be_both_a_length_and_in_the_index(tmp_path):
    source = ss.open(write_samples(tmp_path, SAMPLES, length=["units", "text"], index="text"))
    assert len(source.where("text", "==", "éé")) == 6
    with pytest.raises(ss.SettingsError, match="A sample has 7 in 'text'"):
        ss.Dataset(source, max_tokens={"text": 6})


def test_a_restart_with_other_lengths_reuses_nothing(tmp_path):
    files = [jsonl(tmp_path / "a.jsonl", SAMPLES), jsonl(tmp_path / "b.jsonl", [{"text": "a", "words": 1}])]
    with pytest.raises(ss.InputError, match=r'b\.jsonl line 1: the length field "units" is missing'):
        ss.convert(files, tmp_path / "out", length=["text", "units"], workers=0)
    assert ss.convert(files, tmp_path / "out", length=["text", "words"], workers=0).reused == 0
    assert stored(tmp_path / "out")["words"] == [*STORED["words"], 1]


def test_verify_finds_a_length_that_is_not_the_samples(tmp_path):
    write_samples(tmp_path, SAMPLES, length=["text", "units", "words"])
    edit_manifest(tmp_path, lambda manifest: manifest.indexing.further_lengths.reverse())
    failure("verify", tmp_path)


def test_a_misspelt_length_is_named_even_with_a_scale(tmp_path):
    with pytest.raises(ss.InputError, match='the length field "secs" is missing'):
        ss.convert(SAMPLES, tmp_path, length=["text", "secs"], length_scale=1000, workers=0)


@pytest.mark.parametrize("length", [["text", "units"], ["id", "words"]])
def test_a_scale_needs_one_number_or_floats_to_multiply(tmp_path, length):
    with pytest.raises(ss.SettingsError, match="multiplies the lengths that hold floats"):
        ss.convert(SAMPLES, tmp_path, length=length, length_scale=10, workers=0)
    ss.convert(SAMPLES, tmp_path, length=["text", "id"], length_scale=10, workers=0)
    assert stored(tmp_path)["id"] == list(range(0, 400, 10))
