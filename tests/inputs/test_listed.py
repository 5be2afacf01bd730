"""Tables of paths: the files that rows name, the clips cut from them, and the paths that are refused."""

import gzip
import io
import json
import os
import tracemalloc
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
import soundfile
from PIL import Image

import streamshard as ss
from tests.cli.running import fingerprint_of, run
from tests.full import slow
from tests.inputs.converting import converted
from tests.internals.inputs import where_a_row_leads
from tests.stand_ins import SIGNATURE

RATE = 16_000
CUT = {"file": "path", "offset": "offset", "duration": "duration"}


def table(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def files(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"{number}.bin").write_bytes(b"file %d" % number)
    return [{"path": f"{number}.bin", "number": number} for number in range(count)]


def record(path, seconds, subtype=None, channels=1):
    sound = np.random.default_rng(0).uniform(-0.3, 0.3, (int(seconds * RATE), channels))
    soundfile.write(path, sound, RATE, subtype)
    return soundfile.read(path)[0]


def heard(sample):
    return soundfile.read(io.BytesIO(sample["data"]))[0]


def test_recordings_get_what_a_folder_gives_them(tmp_path, shared_data):
    folder = shared_data / "formats/folder/spoken-digits"
    wanted = list(converted(folder, tmp_path))
    (tmp_path / "t.tsv").write_text("path\tsentence\n" + "".join(f"{one['path']}\ta digit\n" for one in wanted))
    flags = ["-o", tmp_path / "out", "--file", "path", "--root", folder, "--workers", 0]
    assert run("convert", tmp_path / "t.tsv", *flags).exit_code == 0
    assert list(ss.open(tmp_path / "out")) == [{**one, "sentence": "a digit"} for one in wanted]


@pytest.mark.parametrize("transform", [None, lambda sample: {**sample, "data": sample["data"][:]}])
@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.csv", "t.parquet"])
def test_any_table_keeps_its_order_across_tasks(tmp_path, name, transform):
    rows = files(tmp_path, 70)
    table(tmp_path / "t.jsonl", rows)
    (tmp_path / "t.json").write_text(json.dumps(rows, indent=1))
    (tmp_path / "t.csv").write_text("path,number\n" + "".join(f".\\{n}.bin,{n}\n" for n in range(70)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet", row_group_size=25)
    found = converted(tmp_path / name, tmp_path, file="path", drop="path", sample_transform=transform)
    assert list(found) == [{"number": n, "data": b"file %d" % n} for n in range(70)]


def test_several_files_are_named_after_their_fields(tmp_path):
    record(tmp_path / "a.wav", 1)
    files(tmp_path, 1)
    path = table(tmp_path / "t.jsonl", [{"speech": "a.wav", "image": "0.bin", "from": 0.75}])
    (sample,) = converted(path, tmp_path, file=["speech", "image"], offset="from", drop=["speech", "image", "from"])
    assert list(sample) == ["speech_data", "speech_duration_ms", "image_data"]
    assert (sample["speech_duration_ms"], sample["image_data"]) == (250, b"file 0")


@pytest.mark.parametrize(
    ("name", "subtype", "error"),
    [
        *[("a.wav", subtype, 0) for subtype in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")],
        *[("a.flac", "PCM_16", 0), ("a.flac", "PCM_24", 0), ("a.sph.nist", "PCM_16", 0)],
        *[pytest.param(*case, marks=slow) for case in [("a.ogg", "VORBIS", 0), ("a.mp3", None, 1e-6)]],
        pytest.param("a.ogg", "OPUS", 1e-6, marks=slow),
    ],
)
def test_a_clip_has_the_very_samples_of_its_recording(tmp_path, name, subtype, error):
    whole = record(tmp_path / name, 6, subtype, channels=2)
    times = [(4.0625, 0.5), (0, 0.29), (2.57, 1.13), (5.5, None), (None, 0.1), (5.9, 0.104), (5.5, 1), (5, 0)]
    path = table(tmp_path / "t.jsonl", [{"path": name, "offset": at, "duration": length} for at, length in times])
    for sample, (at, length) in zip(converted(path, tmp_path, **CUT), times, strict=True):
        wanted = whole[round((at or 0) * RATE) :][: round(length * RATE) if length else None]
        np.testing.assert_allclose(heard(sample), wanted, rtol=0, atol=error)
        assert sample["duration_ms"] == -(-1000 * len(wanted) // RATE)
        if subtype == "FLOAT":
            assert sample["data"].partition(b"PEAK")[2][8:12] == bytes(4), "the time of writing is stored"


def test_damage_in_a_recording_costs_only_the_clips_that_it_touches(tmp_path):
    whole = record(tmp_path / "a.flac", 6)
    content = (tmp_path / "a.flac").read_bytes()
    (tmp_path / "a.flac").write_bytes(content[: len(content) // 2])
    path = table(tmp_path / "t.jsonl", [{"path": "a.flac", "offset": at, "duration": 1} for at in (5, 2.5, 1)])
    (sample,) = converted(path, tmp_path, on_error="skip", **CUT)
    assert np.array_equal(heard(sample), whole[RATE : 2 * RATE])


@pytest.mark.parametrize("times", [{"offset": 0, "duration": 0}, {"duration": 1.07}, {"duration": 0.995}, {}])
def test_a_clip_that_is_a_whole_mp3_stays_an_mp3(tmp_path, times):
    record(tmp_path / "a.mp3", 1)
    path = table(tmp_path / "t.jsonl", [{"path": "a.mp3", "duration": None, **times}])
    assert converted(path, tmp_path, **CUT)[0]["data"] == (tmp_path / "a.mp3").read_bytes()


@pytest.mark.parametrize("options", [{}, {"keep": ["data", "duration_ms"]}, {"duration": "duration"}])
def test_a_manifest_of_nemo_gives_its_clips_without_flags(tmp_path, options):
    record(tmp_path / "a.wav", 3)
    times = [{"duration": 0.5}, {"offset": 0.5, "duration": 1.0}, {"offset": 1.0, "duration": 0}]
    path = table(tmp_path / "t.jsonl", [{"audio_filepath": "a.wav", **one} for one in times])
    assert converted(path, tmp_path, file="audio_filepath", **options).lengths.tolist() == [500, 1000, 2000]


@pytest.mark.parametrize(
    ("times", "options"),
    [
        ({"offset": 1, "duration": 1}, {}),
        ({"offset": 1}, {}),
        ({"start": 16000, "stop": 32000, "duration": 3}, {}),
        ({"begin_ms": 0, "end_ms": 2000}, {}),
        ({"audio_start_sec": 1, "duration": 1}, {}),
        ({"duration": 1}, {"drop": "duration"}),
        ({"start": 1, "end": 2}, {"sample_transform": dict}),
        ({"start": 1, "duration": 1}, {"duration": "duration"}),
        ({"start": 0.5, "duration": 1}, {"offset": "start"}),
    ],
)
def test_a_row_about_a_part_of_its_recording_is_refused_until_a_flag_decides(tmp_path, times, options):
    record(tmp_path / "a.wav", 3)
    path = table(tmp_path / "t.jsonl", [{"path": "a.wav", **times}])
    with pytest.raises(ss.SettingsError, match=r"line 1: .*only a part.*--offset none"):
        converted(path, tmp_path, file="path", on_error="skip", **options)
    assert converted(path, tmp_path, file="path", offset="none").lengths.tolist() == [3000]


def test_times_in_samples_that_span_the_whole_file_need_no_flag(tmp_path):
    record(tmp_path / "a.wav", 3)
    path = table(tmp_path / "t.jsonl", [{"path": "a.wav", "start": at, "stop": at + 48000} for at in (0, 900)])
    assert converted(path, tmp_path, file="path").lengths.tolist() == [3000] * 2


def test_files_that_were_cut_beforehand_are_stored_whole(tmp_path):
    record(tmp_path / "a.wav", 3)
    path = table(tmp_path / "t.jsonl", [{"path": "a.wav", "start": at, "duration": 2.98} for at in (0, 0.2, 70)])
    assert converted(path, tmp_path, file="path").lengths.tolist() == [3000] * 3


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("field", ["images", "turns.image"])
def test_a_list_of_paths_gives_a_list_of_files(tmp_path, field, transform):
    files(tmp_path, 2)
    lists = [["1.bin", "0.bin"], [], ["1.bin"]]
    path = table(tmp_path / "t.jsonl", [{"images": one, "turns": [{"image": name} for name in one]} for one in lists])
    found = converted(path, tmp_path, file=field, sample_transform=transform)
    assert [one["data"] for one in found] == [[b"file 1", b"file 0"], [], [b"file 1"]]


@pytest.mark.parametrize("field", ["recording.sources.source", "recording.sources.0.source"])
def test_a_dotted_name_reaches_the_recording_of_a_lhotse_cut(tmp_path, field):
    whole = record(tmp_path / "a.wav", 2)
    cut = {"start": 1.0, "duration": 1.07, "recording": {"sources": [{"type": "file", "source": "a.wav"}]}}
    options = {"file": field, "offset": "start", "duration": "duration", "keep": ["data", "duration_ms"]}
    (sample,) = converted(table(tmp_path / "t.jsonl", [cut]), tmp_path, **options)
    (clip,) = [sample["data"]] if "0" in field else sample["data"]
    assert np.array_equal(heard({"data": clip}), whole[RATE:]) and sample["duration_ms"] == 1000


def test_a_suffix_completes_each_name(tmp_path):
    record(tmp_path / "12.wav", 1)
    (tmp_path / "t.csv").write_text("id,text\n12,twelve\n")
    with pytest.raises(ss.InputError, match="--suffix"):
        converted(tmp_path / "t.csv", tmp_path, file="id", type={"id": "string"})
    (sample,) = converted(tmp_path / "t.csv", tmp_path, file="id", suffix=".wav")
    assert (sample["id"], sample["duration_ms"]) == ("12", 1000)


@pytest.mark.parametrize("transform", [None, dict])
def test_a_field_of_the_table_is_kept_when_the_file_takes_its_name(tmp_path, transform):
    files(tmp_path, 1)
    path = table(tmp_path / "t.jsonl", [{"data": "0.bin"}])
    found = converted(path, tmp_path, file="data", sample_transform=transform)
    assert list(found) == [{"table_data": "0.bin", "data": b"file 0"}]


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_a_hugging_face_record_with_only_a_path_gets_its_file_or_is_refused(tmp_path, name, transform):
    record(tmp_path / "a.wav", 1)
    content = (tmp_path / "a.wav").read_bytes()
    rows = [{"audio": {"bytes": None, "path": "a.wav"}}, {"audio": None}]
    table(tmp_path / "t.jsonl", rows)
    embedded = [{"audio": {"bytes": content, "path": "elsewhere.wav"}}] * (name == "t.parquet")
    pq.write_table(pa.Table.from_pylist(rows + embedded), tmp_path / "t.parquet")
    with pytest.raises(ss.InputError, match=r"1: .*Pass --file audio"):
        converted(tmp_path / name, tmp_path, sample_transform=transform)
    found = converted(tmp_path / name, tmp_path, file="audio", sample_transform=transform)
    assert [one["audio"] and one["audio"]["bytes"] for one in found] == [content, None] + [content] * len(embedded)
    assert found.lengths[0] == 1000


def test_outside_the_folder_of_the_table_only_media_is_stored(tmp_path, served):
    (folder := tmp_path / "set").mkdir()
    for place in (tmp_path, served.folder):
        (place / "key.png").write_bytes(b"a private key")
    (folder / "link.png").symlink_to(tmp_path / "key.png")
    (folder / "up").symlink_to(tmp_path)
    keys = ["../key.png", "link.png", "up/key.png", str(tmp_path / "key.png"), f"{served.url}/key.png"]
    media = [f"../a.{suffix}" for suffix in ("jpg", "png", "webp", "gif", "bmp", "tiff", "ppm", "mp3", "flac", "ogg")]
    for name in media[:7]:
        Image.new("RGB", (2, 2)).save(folder / name)
    for name in media[7:]:
        record(folder / name, 0.1)
    (folder / "notes.txt").write_text("notes")
    path = table(folder / "t.jsonl", [{"path": name} for name in [*keys, *media, "notes.txt"]])
    with pytest.raises(ss.InputError, match=r"outside the table's folder.*--root"):
        converted(path, tmp_path, file="path")
    assert [one["path"] for one in converted(path, tmp_path, file="path", on_error="skip")] == [*media, "notes.txt"]
    linked = table(folder / "linked.jsonl", [{"image": {"bytes": None, "path": "../key.png"}}])
    with pytest.raises(ss.InputError, match="outside the table's folder"):
        converted(linked, tmp_path, file="image")


def test_a_remote_table_has_a_folder_too(tmp_path, served):
    (served.folder / "key").write_bytes(b"a private key")
    rows = files(served.folder / "set", 1)
    keys = ["../key", f"{served.url}/key", f"{served.url}/set/../key"]
    table(served.folder / "set/t.jsonl", rows + [{"path": key} for key in keys])
    found = converted(f"{served.url}/set/t.jsonl", tmp_path, file="path", on_error="skip")
    assert [one["data"] for one in found] == [b"file 0"]


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("has_root", [False, True])
def test_a_signed_url_is_fetched_whole_and_stored_without_its_secret(tmp_path, served, has_root, transform):
    record(served.folder / "signed.wav", 1)
    url, plain = f"{served.url}/signed.wav?{SIGNATURE}", f"{served.url}/a.wav?version=2"
    record(served.folder / "a.wav", 1)
    gone = served.url.replace("://", "://me:hunter2@") + "/gone.wav?X-Amz-Signature=hunter2"
    path = table(tmp_path / "t.jsonl", [{"url": url}, {"url": plain}, {"url": gone}])
    path.write_text(path.read_text() + '{"url": "https:\\/\\/a.test\\/a?n=1\\u0026token=hunter2"\n')
    path.write_text(path.read_text() + '{"url": "https://a.test/a?Signature=0123456789abcdef0123456789hunter2"\n')
    options = {"root": served.url} if has_root else {}
    ss.convert(path, tmp_path / "out", transform, file="url", on_error="skip", workers=0, **options)
    assert [one["url"] for one in ss.open(tmp_path / "out")] == [f"{served.url}/signed.wav?sig=***", plain]
    report = (tmp_path / "out/skipped.jsonl").read_text()
    assert len(report.splitlines()) == 3 and "hunter2" not in report


BAD = [
    ({"path": "gone.wav"}, "is missing"),
    ({"path": None}, "is empty"),
    ({"path": "."}, "not a regular file"),
    ({"path": "noise.wav"}, "has no duration"),
    ({"path": "noise.wav", "offset": 0.1}, "is damaged"),
    ({"path": "a.wav", "offset": 0.5, "duration": 1.1}, "ends at 1 s, so it has no clip from 0.5 s to 1.6 s"),
    ({"path": "a.wav", "offset": 1e300}, "has no clip"),
    ({"path": "a.wav", "offset": -1.0}, "not a number of seconds"),
    ({"path": "a.wav", "duration": 1e-9}, "clip that is empty"),
    ({"path": "C:\\clips\\a.wav"}, "Windows drive"),
    ({"path": "a\0.wav"}, "is no path"),
    ({"path": "a" * 300}, "is no path"),
    ({"path": "../secret.wav"}, "leads out of --root"),
    ({"path": "..\\clips2\\..\\secret.wav"}, "leads out of --root"),
    ({"path": "link.wav"}, "leads out of --root"),
    ({"path": "{tmp}/secret.wav"}, "leads out of --root"),
    ({"path": "file://{tmp}/secret.wav"}, "leads out of --root"),
    ({"path": "memory://secret.wav"}, "leads out of --root"),
]


@pytest.mark.parametrize("transform", [None, dict])
def test_a_bad_row_is_named_and_can_be_skipped(tmp_path, transform):
    (root := tmp_path / "clips").mkdir()
    record(root / "a.wav", 1)
    record(tmp_path / "secret.wav", 1)
    (root / "noise.wav").write_bytes(b"not sound")
    (root / "pointer.png").write_text("version https://git-lfs.github.com/spec/v1\n")
    (root / "link.wav").symlink_to(tmp_path / "secret.wav")
    good = {"path": str(root / "a.wav"), "offset": 0.0, "duration": 0.5}
    bad = [row | {"path": row["path"] and row["path"].format(tmp=tmp_path)} for row, _ in BAD]
    path = table(tmp_path / "t.jsonl", [good] * 40 + bad)
    options = {**CUT, "root": root, "workers": 0, "sample_transform": transform}
    with pytest.raises(ss.InputError, match=r"t.jsonl line 41: \"path\" \('gone.wav'\) is missing"):
        ss.convert(path, tmp_path / "out", **options)
    path.write_text(path.read_text() + "{broken\n")
    done = ss.convert(path, tmp_path / "out", on_error="skip", **options)
    skipped = [json.loads(line) for line in (tmp_path / "out/skipped.jsonl").read_text().splitlines()]
    reasons = {one["line"]: one["reason"] for one in skipped}
    assert (done.samples, done.skipped, len(reasons)) == (40, len(BAD) + 1, len(BAD) + 1)
    for line, (_, cause) in enumerate(BAD, 41):
        assert cause in reasons[line]


def test_mending_a_row_keeps_finished_work_unless_its_files_changed(tmp_path):
    rows = files(tmp_path, 100)
    path = table(tmp_path / "t.jsonl", [*rows[:99], {"path": "a longer, misspelt name", "number": 99}])
    with pytest.raises(ss.InputError, match="line 100"):
        ss.convert(path, tmp_path / "out", file="path", workers=0)
    (tmp_path / "40.bin").write_bytes(b"new")
    assert ss.convert(table(path, rows), tmp_path / "out", file="path", workers=0).reused == 64
    assert [one["data"] for one in ss.open(tmp_path / "out")] == [(tmp_path / row["path"]).read_bytes() for row in rows]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file": "name"}, 'No row has the field "name". Give --file one of: path, number'),
        ({"file": "path", "offset": "start"}, "Give --offset one of"),
        ({"root": "."}, "Add --file FIELD"),
        ({"file": "path", "root": "nowhere"}, "is not a folder"),
        ({"file": "path", "root": "https://"}, "names no server"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        converted(table(tmp_path / "t.jsonl", files(tmp_path, 1)), tmp_path, **options)


@pytest.mark.parametrize(
    ("root", "path", "url", "has_options"),
    [
        (None, "../../../a b#.wav", "https://ours.test/a%20b%23.wav?key=1", True),
        (None, "https://ours.test/a.wav", "https://ours.test/a.wav", True),
        (None, "https://ours.test.theirs.test/a.wav", "https://ours.test.theirs.test/a.wav", False),
        (None, "https://ours.test@theirs.test/a.wav", "https://ours.test@theirs.test/a.wav", False),
        (None, "http://ours.test/a.wav", "http://ours.test/a.wav", False),
        (None, "s3://bucket/a.wav", "s3://bucket/a.wav", False),
        (None, "sftp://theirs.test/a.wav", None, False),
        (None, "zip://a.wav::https://theirs.test/a.zip", None, False),
        (None, "file://a b::https://theirs.test/a.zip", None, False),
        (None, "/data/a.wav", None, False),
        (None, "file:///data/a.wav", None, False),
        ("https://ours.test/set", "%2e%2e/a.wav", "https://ours.test/set/%252e%252e/a.wav", True),
        ("https://ours.test/set", "https://ours.test/set/%2e%2e/a.wav", None, False),
        ("s3://bucket/set/", "s3://bucket/set/x/a.wav", "s3://bucket/set/x/a.wav", True),
        ("s3://bucket/set", "s3://bucket/set2/a.wav", None, False),
        ("s3://bucket/set", "x/../../a.wav", None, False),
        ("s3://bucket/set", "a::b.wav", None, False),
    ],
)
def test_a_row_chooses_no_host_for_the_storage_options(root, path, url, has_options):
    table_url, options = "https://ours.test/set/t.csv?key=1", {"secret": 1}
    if url is None:
        with pytest.raises(ss.InputError):
            where_a_row_leads(table_url, root, path, options)
    else:
        assert where_a_row_leads(table_url, root, path, options) == (url, options if has_options else {})


def test_the_root_may_be_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("clips/0.bin", b"zipped")
    path = table(tmp_path / "t.jsonl", [{"path": "0.bin"}])
    assert converted(path, tmp_path, file="path", root=f"zip://clips::{tmp_path}/a.zip")[0]["data"] == b"zipped"


@slow
def test_files_in_a_bucket_are_fetched_side_by_side(tmp_path, s3, proxied, proxy):
    rows = files(tmp_path / "in", 12)
    table(tmp_path / "in/t.jsonl", [*rows, {"path": "gone.bin"}])
    s3fs.S3FileSystem(**s3.options).put(f"{tmp_path}/in/", f"{s3.url}/", recursive=True)
    proxy.set(delay=0.1)
    found = converted(f"{s3.url}/t.jsonl", tmp_path, file="path", storage_options=proxied.options, on_error="skip")
    assert [one["data"] for one in found] == [b"file %d" % n for n in range(12)]
    assert proxy.counts()["most_at_once"] > 4


@slow
@pytest.mark.parametrize("name", ["a long #1.wav", "long.flac"])
def test_a_clip_costs_a_small_part_of_its_recording_and_an_outage_is_no_bad_row(tmp_path, served, monkeypatch, name):
    whole = record(served.folder / name, 300)
    path = table(tmp_path / "t.jsonl", [{"path": name, "offset": 200, "duration": 1}])
    (sample,) = converted(path, tmp_path, root=served.url, **CUT)
    assert np.array_equal(heard(sample), whole[200 * RATE : 201 * RATE])
    assert served.proxy.counts()["bytes"] < (served.folder / name).stat().st_size / 4
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "0.3")
    for match in ("", r"bytes=\d{7}-"):
        served.proxy.set(kinds=["reset"], match=match)
        with pytest.raises(ss.StorageError):
            converted(path, tmp_path, root=served.url, on_error="skip", **CUT)


@slow
def test_a_small_table_is_spread_over_the_workers(tmp_path):
    path = table(tmp_path / "t.jsonl", files(tmp_path, 300))
    found = converted(path, tmp_path, file="path", workers=2, sample_transform=lambda one: {"pid": os.getpid()})
    assert len({one["pid"] for one in found}) == 2
    for count in (0, 2):
        ss.convert(path, tmp_path / f"{count}", file="path", workers=count)
    assert fingerprint_of(tmp_path / "0") == fingerprint_of(tmp_path / "2")


@slow
@pytest.mark.parametrize("name", ["t.jsonl", "t.csv.gz"])
def test_a_table_of_several_chunks_gives_each_row_once(tmp_path, name):
    rows = [row | {"text": "word " * 20_000} for row in files(tmp_path, 200)]
    rows[190]["path"] = "gone.bin"
    table(tmp_path / "t.jsonl", rows)
    lines = ["path,number,text", *(",".join(map(str, row.values())) for row in rows)]
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1))
    ss.convert(tmp_path / name, tmp_path / "out", file="path", drop="text", on_error="skip", workers=0)
    assert [one["data"] for one in ss.open(tmp_path / "out")] == [b"file %d" % n for n in range(200) if n != 190]
    assert json.loads((tmp_path / "out/skipped.jsonl").read_text())["line"] == 191 + ("csv" in name)


@slow
def test_memory_does_not_grow_with_the_files(tmp_path):
    for number in range(30):
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.truncate(8 << 20)
    path = table(tmp_path / "t.jsonl", [{"path": f"{number}.bin"} for number in range(30)])
    tracemalloc.start()
    try:
        found = converted(path, tmp_path, file="path", sample_transform=lambda one: {"size": len(one["data"])})
        assert tracemalloc.get_traced_memory()[1] < 80 << 20
    finally:
        tracemalloc.stop()
    assert [one["size"] for one in found] == [8 << 20] * 30


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_a_signed_url_in_another_column_loses_its_secret(tmp_path, name, transform):
    record(tmp_path / "a.wav", 1)
    kept = ["https://a.test/page?key=7", "See https://a.test/a?sig=1 for more.", None]
    rows = [{"path": "a.wav", "source": url} for url in ["https://a.test/a?v=2&X-Amz-Signature=hunter2", *kept]]
    table(tmp_path / "t.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    found = converted(tmp_path / name, tmp_path, file="path", sample_transform=transform)
    assert [one["source"] for one in found] == ["https://a.test/a?v=2&X-Amz-Signature=***", *kept]
