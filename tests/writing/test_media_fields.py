import io
import json
import sys
import tarfile

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli.running import failure, lines, output
from tests.datasets import write_samples
from tests.media_files import CODECS, folder_of, movie, picture, rising_tone

SIZE = ("--index", "width", "--index", "height")


def converted(raw, out, *options):
    output("convert", raw, "-o", out, "--workers", 0, *options)
    return lines("cat", out)


def turned_rings(format, orientation):
    """A picture of 40 by 30 pixels that any crop changes, with this EXIF orientation."""
    exif, file = PIL.Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    PIL.Image.radial_gradient("L").resize((40, 30)).convert("RGB").save(file, format, exif=exif)
    return file.getvalue()


def is_decoded_uncropped(source, size):
    """Whether cropping an image to this size gives what stretching it does, as it will if its shape is the same."""
    (cropped,), (stretched,) = (
        ss.Dataset(source, batch_size=1, decode={"data": ss.decode.Image(size, crop)}) for crop in ("center", None)
    )
    return cropped["data"].equal(stretched["data"])


def sizes(samples):
    return [(sample["width"], sample["height"]) for sample in samples]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_image_has_the_size_that_the_decoder_shows(tmp_path, format):
    files = {f"{turn}.jpg": turned_rings(format, turn) for turn in range(9)}
    found = sizes(converted(folder_of(tmp_path / "raw", files), tmp_path / "out", *SIZE))
    assert found == [(40, 30)] * 5 + [(30, 40)] * 4
    for number, (width, height) in enumerate(found):
        source = ss.open(tmp_path / "out").subset([number])
        assert is_decoded_uncropped(source, (height, width)) and not is_decoded_uncropped(source, (width, height))
    assert len(ss.open(tmp_path / "out").where("width", "<", 35)) == 4


def test_class_folders_of_videos_get_only_the_fields_that_are_named(tmp_path):
    files = {f"a/{format}.mp4": movie(10, format) for format in CODECS} | {"b/turned.mp4": movie(5, rotation=90)}
    raw = folder_of(tmp_path / "raw", files)
    assert list(converted(raw, tmp_path / "plain")[0]) == ["data", "path", "label"]
    samples = converted(raw, tmp_path / "out", *SIZE, "--index", "frames", "--length", "duration_ms")
    assert sizes(samples) == [(64, 48)] * 6 + [(48, 64)]
    assert [sample["frames"] for sample in samples] == [10] * 6 + [5]
    converted(raw, tmp_path / "out", "--append", *SIZE, "--index", "frames")
    assert ss.open(tmp_path / "out").lengths.tolist() == ([400] * 6 + [200]) * 2


def test_every_format_is_measured(tmp_path):
    raw = folder_of(tmp_path / "raw", {"a.jpg": picture(40, 30), "b.mp4": movie(2)})
    files = sorted(raw.iterdir())
    with tarfile.open(tmp_path / "t.tar", "w") as tar:
        for file in files:
            tar.add(file, file.name)
    (tmp_path / "t.csv").write_text("file,n\nraw/a.jpg,1\nraw/b.mp4,2\n")
    records = [{"image": {"bytes": file.read_bytes(), "path": file.name}} for file in files]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "t.parquet")
    expected = [(40, 30), (64, 48)]
    for name, options in {
        "t.tar": (),
        "t.csv": ("--file", "file"),
        "t.parquet": ("--keep", "image", "--keep", "width"),
    }.items():
        assert sizes(converted(tmp_path / name, tmp_path / f"{name}-out", *SIZE, *options)) == expected
    assert sizes(ss.open(write_samples(tmp_path / "written", records, index=["width", "height"]))) == expected
    output("add", write_samples(tmp_path / "added", records), *SIZE, "--workers", 0)
    assert sizes(lines("cat", tmp_path / "added")) == expected


def test_a_stored_value_wins_and_several_files_give_one_value(tmp_path):
    samples = [
        {"files": [b"damaged"], "width": 7, "height": 8},
        {"files": [picture(90, 2), picture(20, 30), picture(4, 4)], "mask": picture(10, 10)},
        {"files": [picture(20, 30)], "width": 5},
    ]
    ss.convert(samples, tmp_path / "a", index=["width", "height"], workers=0)
    assert sizes(ss.open(tmp_path / "a")) == [(7, 8), (20, 30), (5, 30)]
    samples = [{"clips": [movie(2), movie(3)]}, {"clips": [movie(50)], "audio": rising_tone()}]
    ss.convert(samples, tmp_path / "b", index="frames", length="duration_ms", workers=0)
    assert [(one["frames"], one["duration_ms"]) for one in ss.open(tmp_path / "b")] == [(5, 200), (50, 1000)]


@pytest.mark.parametrize("content", [b"<html>", b"", picture(9, 9)[:30], movie(3)[:200]], ids=range(4))
def test_an_unreadable_file_is_a_bad_record(tmp_path, content):
    raw = folder_of(tmp_path / "raw", {"a.jpg": picture(4, 3), "b.jpg": content, "c.jpg": picture(5, 3)})
    message = failure("convert", raw, "-o", tmp_path / "out", "--workers", 0, *SIZE)
    assert "b.jpg" in message and "Write it again" in message
    assert sizes(converted(raw, tmp_path / "out", *SIZE, "--on-error", "skip")) == [(4, 3), (5, 3)]
    assert json.loads((tmp_path / "out/skipped.jsonl").read_text())["file"].endswith("b.jpg")
    converted(raw, tmp_path / "plain")
    assert "sample 1" in failure("add", tmp_path / "plain", *SIZE, "--workers", 0)


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, playlist):
    raw = folder_of(tmp_path / "raw", {"a.ts": movie(10, "mpegts"), "list.mp4": playlist.encode()})
    monkeypatch.chdir(raw)
    assert "known format" in failure("convert", raw / "list.mp4", "-o", tmp_path / "out", *SIZE, "--workers", 0)


@pytest.mark.parametrize(("module", "name", "extra"), [("av", "a.mp4", "video"), ("PIL", "a.jpg", "images")])
def test_a_missing_library_is_named_and_skips_nothing(tmp_path, monkeypatch, module, name, extra):
    raw = folder_of(tmp_path / "raw", {name: movie(1) if module == "av" else picture(4, 3)})
    monkeypatch.setitem(sys.modules, module, None)
    message = failure("convert", raw, "-o", tmp_path / "out", "--workers", 0, *SIZE, "--on-error", "skip")
    assert f"streamshard[{extra}]" in message
