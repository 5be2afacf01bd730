import gzip
import itertools
import json
import struct

import fsspec
import numpy as np
import pytest

import streamshard as ss
from tests.cli.running import run
from tests.full import slow
from tests.inputs.converting import converted, refusals, samples, shard_count
from tests.internals.inputs import shrink

END = 50256
TEXTS = [[35615, 2, 3], [], [4], list(range(10, 40)), [65535, 5], [6, 7, 8], [9, 9]]  # 35615 spells gzip's mark.
ENDED = [[*text, END] for text in TEXTS]
BEGUN = [[END, *text] for text in TEXTS]
BARE = {"format": "tokens", "dtype": "uint16", "split_on": END}


def packed(documents, dtype="<u2"):
    return np.array(list(itertools.chain(*documents)), dtype).tobytes()


def megatron(folder, name="a", documents=TEXTS, dtype="<u2", modes=False):
    """Each document is stored as sequences of up to four tokens."""
    sequences = [[len(one[start : start + 4]) for start in range(0, len(one), 4)] for one in documents]
    lengths = np.array(list(itertools.chain(*sequences)), "<i4")
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, sequences)])
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(firsts))
    arrays = lengths.tobytes() + offsets.astype("<i8").tobytes() + firsts.astype("<i8").tobytes()
    (folder / f"{name}.idx").write_bytes(header + arrays + bytes(len(lengths) * modes))
    return saved(folder / f"{name}.bin", packed(documents, dtype))


def datatrove(folder, name="a", dtype="<u2"):
    saved(folder / f"{name}.ds.index", np.cumsum([len(one) for one in ENDED], dtype="<u8").tobytes())
    saved(folder / f"{name}.ds.metadata", b"gpt2|%d\n48\n48.0 T" % np.dtype(dtype).itemsize)
    return saved(folder / f"{name}.ds", packed(ENDED, dtype))


def llm_c(folder, documents=BEGUN, mark=(20240520, 1), dtype="<u2"):
    header = struct.pack("<3i", *mark, sum(map(len, documents))).ljust(1024, b"\0")
    return saved(folder / "a.bin", header + packed(documents, dtype))


def npy(folder):
    np.save(folder / "a.npy", np.frombuffer(packed(ENDED, ">i4"), ">i4"))
    return folder / "a.npy"


def saved(path, data):
    path.write_bytes(data)
    return path


def changed(path, start, stop, new=b""):
    data = bytearray(path.read_bytes())
    data[start:stop] = new
    path.write_bytes(data)


def documents(inputs, folder, **options):
    return [sample["tokens"].tolist() for sample in converted(inputs, folder, **options)]


@pytest.fixture
def raw(tmp_path):
    (tmp_path / "raw").mkdir()
    return tmp_path / "raw"


UNENDED, UNBEGUN, LLAMA = [*ENDED, [1, 2]], [[1, 2], *BEGUN], [[128000, 70000, 1], [128000, 2]]
KINDS = {
    "megatron": (megatron, {}, TEXTS),
    "megatron with modes": (lambda raw: megatron(raw, dtype="<i4", modes=True), {}, TEXTS),
    "datatrove": (datatrove, {}, ENDED),
    "datatrove u32": (lambda raw: datatrove(raw, dtype="<u4"), {}, ENDED),
    "llm.c": (lambda raw: llm_c(raw, UNBEGUN), {}, UNBEGUN),
    "llm.c u32": (lambda raw: llm_c(raw, LLAMA, (20240801, 7), "<u4"), {}, LLAMA),
    "nanoGPT": (lambda raw: saved(raw / "a.bin", packed(UNENDED)), BARE, UNENDED),
    "gzip": (lambda raw: saved(raw / "a.bin.gz", gzip.compress(packed(ENDED))), BARE, ENDED),
    "npy": (npy, {"format": "tokens", "split_on": END}, ENDED),
}


@pytest.mark.parametrize(("write", "options", "expected"), KINDS.values(), ids=KINDS)
def test_each_document_is_a_sample_wherever_parts_and_chunks_end(tmp_path, raw, monkeypatch, write, options, expected):
    path = write(raw)
    source = converted(raw, tmp_path, **options)
    assert [sample["tokens"].tolist() for sample in source] == expected
    assert source[0]["tokens"].dtype == np.int64
    shrink(monkeypatch, token_index_entries=3, token_look_ahead=1)
    for slice_bytes, chunk_bytes in [(1, 1), (9, 100), (25, 6), (10**6, 10)]:
        found = samples(raw, slice_bytes=slice_bytes, chunk_bytes=chunk_bytes, **options)
        assert [sample["tokens"] for sample in found] == expected
        if slice_bytes <= path.stat().st_size and path.suffix != ".gz":
            assert shard_count(raw, slice_bytes=slice_bytes, **options) > 1


def test_a_real_megatron_pair_converts(tmp_path, shared_data):
    found = documents(shared_data / "formats/megatron", tmp_path)
    assert len(found) == 100
    assert packed(found, "<i4") == (shared_data / "formats/megatron/ag_news_targets.bin").read_bytes()


@pytest.mark.parametrize("format", [None, "megatron"])
def test_a_pair_is_read_once_however_it_is_named(tmp_path, raw, format):
    megatron(raw)
    for names in (["a.idx"], ["a.bin"], ["a*"], ["a.idx", "a.bin"], ["*.bin", "*.idx"]):
        assert documents([raw / name for name in names], tmp_path, format=format) == TEXTS


def test_partners_are_found_on_other_storage(tmp_path, raw):
    megatron(raw), datatrove(raw)
    memory = fsspec.filesystem("memory")
    memory.put(str(raw), "/token-files", recursive=True)
    assert documents(["memory://token-files/a.idx", "memory://token-files/a.ds"], tmp_path) == TEXTS + ENDED
    memory.rm("/token-files", recursive=True)


@slow
def test_workers_share_a_file_on_s3(tmp_path, raw, s3):
    ids = np.random.default_rng(0).integers(0, 1000, 9_000_000).astype("<u2")
    url = f"{s3.url}/train.bin"
    with fsspec.open(url, "wb", **s3.options) as file:
        file.write(ids.tobytes())
    source = converted(url, tmp_path, **BARE | {"split_on": 0}, workers=2, storage_options=s3.options)
    found = [sample["tokens"] for sample in source]
    np.testing.assert_array_equal(np.concatenate(found), ids)
    np.testing.assert_array_equal(np.cumsum([len(one) for one in found])[:-1], np.flatnonzero(ids[:-1] == 0) + 1)


def test_datatroves_loss_becomes_the_mask_and_its_totals_are_no_data(tmp_path, raw):
    datatrove(raw)
    saved(raw / "a.ds.loss", bytes(id % 2 for id in itertools.chain(*ENDED)))
    saved(raw / "all.ds.metadata", b"gpt2|2\n48")
    masks = [sample["loss_mask"] for sample in converted(raw, tmp_path)]
    assert [mask.tolist() for mask in masks] == [[bool(id % 2) for id in one] for one in ENDED]
    assert masks[0].dtype == bool


def test_the_command_leaves_out_a_script_among_token_files(tmp_path, raw):
    saved(raw / "train.bin", packed(ENDED)), saved(raw / "prepare.py", b"import os\n")
    flags = f"--format tokens --dtype uint16 --split-on {END} --workers 0".split()
    with pytest.warns(UserWarning, match="prepare.py"):
        assert run("convert", raw, "-o", tmp_path / "out", *flags).exit_code == 0
    assert [sample["tokens"].tolist() for sample in ss.open(tmp_path / "out")] == ENDED


def test_a_file_that_may_hold_tokens_is_not_left_out(tmp_path, raw):
    saved(raw / "a.bin", packed(ENDED)), saved(raw / "b.tok", packed(ENDED))
    with pytest.raises(ss.InputError, match=r"b\.tok: it may hold samples"):
        converted(raw, tmp_path, **BARE)
    assert len(converted([raw / "*.bin", raw / "*.tok"], tmp_path, **BARE)) == 2 * len(ENDED)


def test_an_id_that_does_not_occur_is_refused_and_a_file_can_be_one_document(tmp_path, raw):
    path = saved(raw / "a.bin", packed(ENDED))
    with pytest.raises(ss.SettingsError, match=r"none of its tokens is 1\. .*--text-by file"):
        converted(path, tmp_path, **BARE | {"split_on": 1})
    (sample,) = converted(path, tmp_path, format="tokens", dtype="uint16", text_by="file")
    assert sample["tokens"].tolist() == list(itertools.chain(*ENDED))


@pytest.mark.parametrize(
    ("written", "given", "vocabulary"),
    [
        ("uint32", "uint16", 50_000),
        ("uint32", "uint16", 256_000),
        ("uint64", "uint16", 128_000),
        ("uint64", "uint32", 128_000),
        ("uint16", "uint8", 200),
        ("uint16", "uint32", 50_000),
        ("uint32", "uint64", 50_000),
        ("uint16", "int16", 50_000),
    ],
)
def test_a_wrong_type_of_id_is_refused_with_the_right_one(tmp_path, raw, written, given, vocabulary):
    ids = np.random.default_rng(0).integers(3, vocabulary, (4, 20))
    ids[:, -1] = 2
    path = saved(raw / "a.bin", ids.astype(written).tobytes())
    with pytest.raises(ss.SettingsError, match=f"Pass --dtype {written}"):
        converted(path, tmp_path, format="tokens", dtype=given, split_on=2, on_error="skip")
    source = converted(path, tmp_path, format="tokens", dtype=written, split_on=2)
    assert [sample["tokens"].tolist() for sample in source] == ids.tolist()


def but(documents, *numbers):
    return [one for number, one in enumerate(documents, 1) if number not in numbers]


FAULTS = {
    "cut .bin": (megatron, "a.bin", (-5, None), r"a.bin: .*documents 6 to 7 are cut", TEXTS[:5]),
    "long .bin": (megatron, "a.bin", (0, 0, b"ab"), "a.bin: .*do not belong together", []),
    "cut .idx": (megatron, "a.idx", (-8, None), "a.idx: it is cut short", []),
    "empty .idx": (megatron, "a.idx", (0, None), "a.idx: it is cut short", []),
    "wrong length": (megatron, "a.idx", (38, 39, b"\2"), "a.idx document 3: the index disagrees", but(TEXTS, 3)),
    "no .idx": (megatron, "a.idx", None, "a.bin: it has no index.*a.idx", []),
    "no .bin": (megatron, "a.bin", None, "a.idx: its tokens are missing.*a.bin", []),
    "cut .ds": (datatrove, "a.ds", (-1, None), "a.ds: .*documents 7 to 7", ENDED[:6]),
    "cut .ds.index": (datatrove, "a.ds.index", (-3, None), "a.ds.index: it is cut short", []),
    "end out of order": (datatrove, "a.ds.index", (24, 25, b"\x2c"), "index document 4: ", but(ENDED, 4, 5, 6)),
    "no .ds.index": (datatrove, "a.ds.index", None, "a.ds: it has no index.*a.ds.index", []),
    "cut llm.c": (llm_c, "a.bin", (-2, None), "a.bin: its last document is cut short at byte 1,118", BEGUN[:6]),
}


@pytest.mark.parametrize(("write", "name", "change", "message", "kept"), FAULTS.values(), ids=FAULTS)
def test_a_fault_names_its_place_and_can_be_skipped(tmp_path, raw, write, name, change, message, kept):
    write(raw)
    changed(raw / name, *change) if change else (raw / name).unlink()
    good = megatron(tmp_path, "good", [[1]])
    with pytest.raises(ss.InputError, match=message):
        converted([raw, good], tmp_path)
    done = ss.convert([raw, good], tmp_path / "out", on_error="skip", workers=0)
    assert [sample["tokens"].tolist() for sample in ss.open(tmp_path / "out")] == [*kept, [1]]
    reports = [json.loads(line) for line in (tmp_path / "out/skipped.jsonl").read_text().splitlines()]
    assert len(reports) == done.skipped and reports[0]["file"].startswith(str(raw / "a."))


@pytest.mark.parametrize(
    ("kind", "place"), [("megatron", "document 4"), ("nanoGPT", "byte 14"), ("llm.c", "byte 1042")]
)
def test_a_document_past_the_limit_is_a_bad_record(tmp_path, raw, monkeypatch, kind, place):
    shrink(monkeypatch, document_tokens=10)
    write, options, expected = KINDS[kind]
    with pytest.raises(ss.InputError, match=f"a.bin {place}: the document has more than 10 tokens"):
        converted(write(raw), tmp_path, **options)
    assert documents(raw, tmp_path, **options, on_error="skip") == [one for one in expected if len(one) <= 10]


@slow
@pytest.mark.parametrize(("write", "name"), [(megatron, "a.idx"), (datatrove, "a.ds.index")])
def test_a_damaged_index_gives_no_other_error(tmp_path, raw, write, name):
    data = write(raw)
    assert refusals(raw / name, lambda path: converted(data, tmp_path), 100) > 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": None}, "says the type of its tokens"),
        ({"split_on": None}, "says where its documents end"),
        ({"split_on": 128000}, "too large for the uint16"),
        ({"dtype": "float32"}, "--dtype takes"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tmp_path, raw, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        converted(saved(raw / "a.bin", packed(ENDED)), tmp_path, **BARE | options)


def test_a_dtype_that_contradicts_the_header_is_refused(tmp_path, raw):
    with pytest.raises(ss.SettingsError, match="holds uint16, not uint32"):
        converted(llm_c(raw), tmp_path, dtype="uint32")


@pytest.mark.parametrize("in_place", [False, True])
def test_megabytes_of_remote_tokens_keep_their_values_and_statistics(served, tmp_path, in_place):
    ids = np.random.default_rng(0).integers(1, 50_000, (25, 100_000), np.uint16)
    ids[:, -1] = 0
    ids.tofile(served.folder / "a.bin")
    ss.convert(f"{served.url}/a.bin", tmp_path, format="tokens", dtype="uint16", split_on=0, in_place=in_place)
    source = ss.open(tmp_path)
    found = np.stack([sample["tokens"] for sample in source])
    assert found.dtype == np.int64
    assert np.array_equal(found, ids)
    assert source.stats["tokens"].mean == pytest.approx(ids.mean())
