"""Videos give the frames that a player would show."""

import socket
import struct
from fractions import Fraction

import numpy as np
import pytest
import torch

import streamshard as ss
from streamshard.decode import Video
from tests.datasets import assert_resumes_at_every_step, write_samples
from tests.decode.pictures import picture, stored
from tests.raw_media import video_file

BITS = 7


def numbered(count):
    """Frames that show their number in binary, as black and white stripes."""
    stripes = (np.arange(count)[:, None] >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return list(np.broadcast_to(stripes.repeat(16, 1)[:, None, :, None], (count, 32, 16 * BITS, 3)).copy())


def decoded(folder, files, decoder, **options):
    dataset = ss.Dataset(
        stored(folder, files), batch_size=len(files), shuffle=False, decode={"data": decoder}, **options
    )
    return next(iter(dataset))


def numbers(folder, files, frames, **options):
    batch = decoded(folder, files, Video(frames, (32, 16 * BITS), **options))
    found = ((batch["data"][:, :, 0, 16, 8::16] > 127) * 2 ** torch.arange(BITS)).sum(-1)
    return [own[:length] for own, length in zip(found.tolist(), batch["data_lengths"], strict=True)]


def x264(parameters):
    return {"options": {"x264-params": f"scenecut=0:b-adapt=0:{parameters}"}}


KINDS = {
    "b-frames": x264("keyint=12:bframes=3"),
    "open groups": x264("keyint=12:bframes=3:open-gop=1"),
    "one key frame": x264("keyint=200:bframes=5"),
    "fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}, **x264("keyint=12:bframes=2")},
    "hevc": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none:pools=none"}},
    "matroska": {"container": "matroska", **x264("keyint=12:bframes=3:open-gop=1")},
    "webm": {"container": "webm", "codec": "libvpx-vp9", "options": {"g": "12", "deadline": "realtime"}},
    "avi": {"container": "avi", "codec": "mpeg4"},
    "avi with b-frames": {"container": "avi", **x264("keyint=12:bframes=3")},
    "transport stream": {"container": "mpegts", **x264("keyint=12:bframes=3")},
    "program stream": {"container": "mpeg", "codec": "mpeg2video", "options": {"bf": "2"}},
}


@pytest.mark.parametrize("kind", KINDS)
def test_clips_have_the_frames_of_their_times(tmp_path, kind):
    file = video_file(numbered(61), **KINDS[kind])
    assert numbers(tmp_path / "span", [file], 7) == [list(range(0, 61, 10))]
    assert numbers(tmp_path / "all", [file], 64, fps=25) == [list(range(61))]
    clips = numbers(tmp_path / "random", [file] * 40, 3, fps=25 / 13)
    assert all(clip == [clip[0], clip[0] + 13, clip[0] + 26] for clip in clips)
    assert len({clip[0] for clip in clips}) > 15


@pytest.mark.parametrize(
    ("frames", "options", "expected"),
    [
        (4, {"fps": 25, "start": "center"}, [8, 9, 10, 11]),
        (4, {"fps": 50, "start": 0.2}, [5, 5, 6, 6]),
        (4, {"fps": 12.5, "start": 0.64}, [16, 18]),
        (4, {"fps": 25, "start": 5}, []),
        (3, {"start": 0.6}, [15, 17, 19]),
        (1, {}, [9]),
        (30, {}, list(range(20))),
    ],
)
def test_a_clip_starts_where_it_is_asked_to(tmp_path, frames, options, expected):
    assert numbers(tmp_path, [video_file(numbered(20))], frames, **options) == [expected]


def test_variable_rates_and_edit_lists_are_followed(tmp_path):
    varying = video_file(numbered(8), times=[0, 20, 40, 60, 300, 320, 500, 540])
    edited = video_file(numbered(30), times=list(range(-200, 1000, 40)))  # Frames before 0 are hidden.
    assert numbers(tmp_path, [varying, edited], 5, fps=8, start=0) == [[0, 3, 3, 5, 6], [5, 8, 11, 14, 17]]


def test_a_short_video_is_padded_with_zeros(tmp_path):
    batch = decoded(tmp_path, [video_file([np.full((32, 32, 3), 200, np.uint8)] * 3)], Video(5, 8, fps=25))
    assert (batch["data"].shape, batch["data"].dtype) == ((1, 5, 3, 8, 8), torch.uint8)
    assert batch["data_lengths"].tolist() == [3]
    assert batch["data"][0, :3].min() > 190
    assert not batch["data"][0, 3:].any()


def setting(**values):
    return lambda stream: [setattr(stream.codec_context, name, value) for name, value in values.items()]


@pytest.mark.parametrize(
    "values", [{}, {"color_range": 2}, {"colorspace": 1}, {"colorspace": 1, "color_range": 2, "pix_fmt": "yuv420p10le"}]
)
def test_colours_follow_the_range_and_matrix_of_the_file(tmp_path, values):
    colour = [230, 40, 20]
    file = video_file([np.full((32, 32, 3), colour, np.uint8)], prepare=setting(**values))
    assert decoded(tmp_path, [file], Video(1, 8))["data"][0, 0, :, 4, 4].tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(("turns", "mirrored"), [(1, False), (2, False), (3, False), (0, True), (1, True)])
def test_a_video_is_turned_as_its_metadata_says(tmp_path, turns, mirrored):
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:16, :16] = 255
    file = video_file([frame], prepare=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored))
    shown = np.rot90(frame, turns)[:, :: -1 if mirrored else 1]
    pixels = decoded(tmp_path, [file], Video(1, shown.shape[:2]))["data"][0, 0].permute(1, 2, 0)
    assert np.abs(pixels.numpy().astype(int) - shown).mean() < 3


def test_wide_pixels_are_made_square(tmp_path):
    frame = np.zeros((32, 32, 3), np.uint8)
    frame[:, 8:24] = 255
    file = video_file([frame], prepare=setting(sample_aspect_ratio=Fraction(2)))
    assert decoded(tmp_path, [file], Video(1, 32))["data"].float().mean() > 240


def test_a_clip_has_one_crop_and_repeats_after_a_resume(tmp_path):
    file = video_file([np.asarray(picture(64, 48))] * 6, options={"qp": "0"})
    url, decode = stored(tmp_path, [file] * 6), {"data": Video(3, 16, fps=25, crop="random", flip=True)}
    clips = next(iter(ss.Dataset(url, batch_size=6, decode=decode)))["data"]
    assert torch.equal(clips[:, 0], clips[:, 2])
    assert len(clips.unique(dim=0)) == 6
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, batch_size=2, decode=decode)))


@pytest.mark.parametrize(("length", "budget"), [("duration_ms", 1600), ("frames", 16)])
def test_a_budget_counts_each_video_as_its_clip(tmp_path, length, budget):
    file = video_file(numbered(2))
    url = write_samples(tmp_path, ({"data": file, length: size} for size in [2, 90_000] * 6), length=length)
    dataset = ss.Dataset(url, max_tokens=budget, decode={"data": Video(4, 8, fps=10)})
    assert [len(batch["data"]) for batch in dataset] == [4, 4, 4]


@pytest.mark.parametrize("decoder", [Video(2, 8), ss.decode.Audio(8000)])
def test_a_playlist_opens_no_other_file_or_address(tmp_path, monkeypatch, decoder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(video_file(numbered(5), "mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        places = [tmp_path / "other.ts", f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"]
        for number, text in enumerate(["ffconcat version 1.0\nfile other.ts\n", *map(playlist.format, places)]):
            with pytest.raises(ss.InputError, match="no sound or video in a known format"):
                decoded(tmp_path / str(number), [text.encode()], decoder)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("container_says_so", [True, False])
def test_huge_frames_are_refused_from_their_headers(tmp_path, container_says_so):
    file = bytearray(video_file(numbered(1), "avi", "libvpx"))
    if container_says_so:
        struct.pack_into("<II", file, file.index(b"strf") + 12, 16_000, 16_000)
    struct.pack_into("<HH", file, file.index(b"\x9d\x01\x2a") + 3, 16_000, 16_000)
    with pytest.raises(ss.InputError, match="limit of 80,000,000"):
        decoded(tmp_path, [bytes(file)], Video(1, 8))


@pytest.mark.filterwarnings("ignore:Skipped")
def test_damaged_videos_are_named_or_skipped(tmp_path):
    whole = video_file(numbered(30), muxing={"movflags": "frag_keyframe+empty_moov+skip_trailer"})
    files = [whole, whole[:-5], whole[:200], b"text"]
    with pytest.raises(ss.InputError, match=r"sample 1.*cut short"):
        decoded(tmp_path / "stop", files, Video(2, 8))
    assert decoded(tmp_path / "skip", files, Video(2, 8), on_error="skip")["number"].tolist() == [0]


@pytest.mark.parametrize("wrong", [{"frames": 0}, {"fps": 0}, {"fps": "8"}, {"start": "end"}, {"start": -1}])
def test_wrong_arguments_are_refused(wrong):
    with pytest.raises(ss.SettingsError, match=next(iter(wrong))):
        Video(**{"frames": 4, "size": 8, **wrong})
