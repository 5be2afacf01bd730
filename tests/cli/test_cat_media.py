import sys
from pathlib import Path

import numpy as np
import pytest

import streamshard as ss
from tests.cli.running import failure, lines, run
from tests.datasets import write_samples
from tests.media_files import Image, folder_of, movie, picture, rising_tone
from tests.specified import shards_of


def test_fields_are_shown_in_the_order_given_and_no_others_are_fetched(tmp_path):
    samples = [{"n": n, "meta": {"a": -n, "b": 0}, "x,y": 1, "big": b"x", "tokens": [104]} for n in range(3)]
    ss.convert(samples, tmp_path / "data", apart="big", workers=0)
    (shard,) = shards_of(tmp_path / "data")
    (tmp_path / "data" / shard.groups[0].name).unlink()
    (shown,) = lines("cat", tmp_path / "data", "--fields", "meta.a, n", "--fields", "x,y", "--ids", 2)
    assert list(shown.items()) == [("meta.a", -2), ("n", 2), ("x,y", 1)]
    assert lines("cat", tmp_path / "data", "--fields", "tokens", "--tokenizer", "bytes") == [{"tokens": "h"}] * 3
    assert 'no field "m" to show. The fields are: n,' in failure("cat", tmp_path / "data", "--fields", "m")


def test_saved_files_are_named_by_their_content_and_replace_nothing(tmp_path):
    png, clip, sound = picture(4, 3, "PNG"), movie(2, "webm"), rising_tone()
    sample = {"jpg": png, "../../up": [clip, clip], "audio": {"bytes": sound, "path": "../a"}, "data": b"?", "id": b"a"}
    data, out = write_samples(tmp_path / "data", [sample]), tmp_path / "out"
    out.mkdir()
    (out / "000000-jpg.png").symlink_to(tmp_path / "elsewhere")
    (shown,) = lines("cat", data, "--save", out)
    assert {file.name: file.read_bytes() for file in out.iterdir() if not file.is_symlink()} == {
        "000000-jpg-2.png": png,
        "000000-_up.webm": clip,
        "000000-_up-2.webm": clip,
        "000000-audio_bytes.wav": sound,
        "000000-data.bin": b"?",
    }
    assert (Path(shown["jpg"]).read_bytes(), shown["id"]) == (png, "YQ==")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "out"]


def test_a_sheet_shows_each_kind_of_file_upright_and_marks_a_damaged_one(tmp_path):
    files = {
        "cat/a.jpg": picture(40, 20, orientation=6),
        "cat/b.mp4": movie(3, rotation=90),
        "dog/c.wav": rising_tone(),
        "dog/d.jpg": picture(90, 90)[:-80],
    }
    ss.convert(folder_of(tmp_path / "raw", files), tmp_path / "data", workers=0)
    result = run("cat", tmp_path / "data", "--sheet", tmp_path / "s.png", "--fields", "data")
    assert (result.exit_code, result.stdout) == (0, "")
    assert '"data" of sample 3 cannot be decoded' in result.stderr
    sheet = np.array(Image.open(tmp_path / "s.png"))
    image, video, sound, damaged = (sheet[y : y + 180, x : x + 160] for y in (6, 192) for x in (6, 172))
    assert image[5, 80, 0] < 20 and image[80, 5, 0] > 200
    assert video[80, 40, 2] > 200 and video[80, 120, 2] < 40
    assert (sound[:160, 10, 0] < 50).sum() < 20 and (sound[:160, 150, 0] < 50).sum() > 130
    assert damaged[5, 5].tolist() == [0xB3, 0x26, 0x1E]
    assert (image[160:, 15:] < 128).any()  # The class's name follows the id.


def test_a_sheet_has_a_limit(tmp_path):
    data, sheet = write_samples(tmp_path / "data", [{"image": picture(2, 2), "n": 1}] * 257), tmp_path / "s.png"
    assert "holds 256 tiles" in failure("cat", data, "--sheet", sheet, "--limit", 257)
    assert ".png" in failure("cat", data, "--sheet", tmp_path / "s.txt")
    assert "none in: n" in failure("cat", data, "--sheet", sheet, "--fields", "n")
    assert not sheet.exists()
    assert "Drew 256 tiles" in run("cat", data, "--sheet", sheet).stderr


@pytest.mark.parametrize(("module", "extra"), [("av", "video"), ("PIL", "images")])
def test_a_sheet_names_the_extra_that_it_lacks(tmp_path, monkeypatch, module, extra):
    data = write_samples(tmp_path / "data", [{"data": movie(1)}])
    monkeypatch.setitem(sys.modules, module, None)
    assert f"streamshard[{extra}]" in failure("cat", data, "--sheet", tmp_path / "s.png")
