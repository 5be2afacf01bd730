"""Recordings give their own samples, at one rate, within the budget."""

import io
import os

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch

import streamshard as ss
from streamshard.decode import Audio
from tests.datasets import plain, write_samples
from tests.decode.pictures import stored
from tests.raw_media import video_file

FORMATS = ["FLAC", "MP3", "OGG", "WAV"]


def chirp(frames, rate, channels=1):
    time = np.arange(frames)[:, None] / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 40 * time) * time * np.arange(1, channels + 1))).astype(np.float32)


def sound_file(wave, rate, kind="FLAC"):
    soundfile.write(file := io.BytesIO(), wave, rate, format=kind)
    return file.getvalue()


def by_ffmpeg(wave, rate, container, codec):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave.T.copy(), "flt", "mono")
        frame.rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def decoded(folder, files, decoder, **options):
    dataset = ss.Dataset(
        stored(folder, files), batch_size=len(files), shuffle=False, decode={"data": decoder}, **options
    )
    return next(iter(dataset))


@pytest.mark.parametrize("kind", FORMATS)
def test_recordings_are_mixed_resampled_and_padded(tmp_path, kind):
    files = [sound_file(chirp(rate // n, rate, n), rate, kind) for n, rate in ((1, 44_100), (2, 16_000), (2, 8000))]
    batch = decoded(tmp_path, files, Audio(16_000), pad={"data": -2}, pad_to_multiple_of=300)
    assert (batch["data"].shape, batch["data"].dtype) == ((3, 16_200), torch.float32)
    assert batch["data_lengths"].tolist() == [16_000, 8000, 8000]
    for file, row, length in zip(files, batch["data"], batch["data_lengths"], strict=True):
        wave, rate = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)
        np.testing.assert_allclose(row[:length], soxr.resample(wave.mean(1), rate, 16_000), atol=1e-5)
        assert (row[length:] == -2).all()


def test_channels_are_kept_and_mono_is_repeated(tmp_path):
    files = [sound_file(chirp(800, 8000, channels), 8000) for channels in (1, 2, 3)]
    assert decoded(tmp_path / "mono", files[:1], Audio(8000, mono=False))["data"].shape == (1, 2, 800)
    expected = np.stack([chirp(800, 8000).repeat(3, 1), chirp(800, 8000, 3) * [1, 1, 0], chirp(800, 8000, 3)])
    np.testing.assert_allclose(
        decoded(tmp_path / "all", files, Audio(8000, mono=False))["data"].mT, expected, atol=1e-4
    )


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("webm", "libopus")])
def test_what_libsndfile_cannot_open_has_its_true_start_and_length(tmp_path, container, codec):
    batch = decoded(tmp_path, [by_ffmpeg(chirp(24_000, 48_000), 48_000, container, codec)], Audio(16_000))
    assert batch["data_lengths"].tolist() == [8000]
    assert np.abs(batch["data"].numpy() - chirp(8000, 16_000).T).mean() < 0.02


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100])
def test_an_mp3_that_does_not_state_its_length_is_whole_and_within_its_duration(tmp_path, rate):
    (raw := tmp_path / "raw").mkdir()
    wave = np.concatenate([np.random.default_rng(0).normal(0, 0.2, rate), np.zeros(rate)])
    for name, file in enumerate(sound_file(one, rate, "MP3") for one in (wave, wave[::-1])):
        tag = b"ID3\x03\0\0\0\0\1\0" + bytes(128)
        (raw / f"{name}.mp3").write_bytes(tag + file[file.index(file[:2], 100) :])  # The first frame has the length.
    ss.convert(raw, tmp_path / "data", workers=0)
    batch = next(iter(ss.Dataset(tmp_path / "data", batch_size=2, decode={"data": Audio(1000)})))
    assert batch["data_lengths"].tolist() == pytest.approx(batch["duration_ms"].tolist(), abs=1)
    assert 2000 <= batch["data_lengths"].min() <= batch["data_lengths"].max() < 2250


def test_the_structs_of_hugging_face_are_decoded(tmp_path):
    wave = chirp(800, 8000)
    structs = [
        {"bytes": sound_file(wave, 8000), "path": "a.flac"},
        {"array": wave[:, 0].tolist(), "sampling_rate": 8000},
        {"array": wave.T.repeat(2, 0), "sampling_rate": 8000},
    ]
    for number, struct in enumerate(structs):
        batch = decoded(tmp_path / str(number), [struct] * 2, Audio(16_000))
        np.testing.assert_allclose(batch["data"][1], soxr.resample(wave[:, 0], 8000, 16_000), atol=1e-4)


@pytest.mark.parametrize("kind", [*FORMATS, "M4A"])
def test_a_stretch_is_a_random_part_of_the_whole(tmp_path, kind):
    long, short = (
        by_ffmpeg(wave, 8000, "ipod", "aac") if kind == "M4A" else sound_file(wave, 8000, kind)
        for wave in (chirp(48_000, 8000), chirp(1600, 8000))
    )
    whole = decoded(tmp_path / "whole", [long], Audio(8000))["data"][0].numpy()
    batch = decoded(tmp_path / "parts", [*[long] * 8, short], Audio(8000, seconds=0.5))
    assert batch["data_lengths"].tolist() == [4000] * 8 + [1600]
    windows, starts = np.lib.stride_tricks.sliding_window_view(whole, 4000), set()
    for row in batch["data"][:8].numpy():
        starts.add(start := np.abs(windows[:, ::100] - row[::100]).sum(1).argmin())
        np.testing.assert_allclose(row, windows[start], atol=1e-6)
    assert len(starts) == 8


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    for number in range(30):
        rate, kind = [8000, 22_050, 44_100][number % 3], [*FORMATS, "M4A"][number % 5]
        wave = chirp(rate // 2 if number > 11 else rng.integers(rate // 10, rate), rate)
        file = by_ffmpeg(wave, rate, "ipod", "aac") if kind == "M4A" else sound_file(wave, rate, kind)
        (folder / f"{number}.{kind.lower()}").write_bytes(file)
    ss.convert(folder, url := tmp_path_factory.mktemp("mixed"), workers=0)
    return url


@pytest.mark.parametrize(
    ("rate", "seconds", "multiple"),
    [(16_000, None, None), (11_025, None, None), (16_000, None, 3000), (22_050, 0.19, 7)],
)
def test_a_budget_bounds_the_decoded_batch(mixed, rate, seconds, multiple):
    decode = {"data": Audio(rate, seconds=seconds)}
    batches = list(ss.Dataset(mixed, max_tokens=2000, decode=decode, pad_to_multiple_of=multiple))
    assert sum(len(batch["data"]) for batch in batches) == 30
    assert 1600 * rate / 1000 < max(batch["data"].numel() for batch in batches) <= 2000 * rate / 1000


def long_recordings(folder, **options):
    file = sound_file(chirp(16_000, 8000), 8000)
    return write_samples(folder, ({"data": file, "tokens": [1] * 3, "duration_ms": 2000} for _ in range(20)), **options)


@pytest.mark.parametrize("in_recipe", [False, True])
@pytest.mark.parametrize(
    ("stored_as", "budget"),
    [
        ({"length": "duration_ms"}, 500),
        ({"length": ["tokens", "duration_ms"]}, {"duration_ms": 500, "tokens": 100}),
        ({"length": "tokens", "index": ["duration_ms"]}, {"duration_ms": 500}),
    ],
)
def test_a_long_recording_counts_as_its_stretch(tmp_path, stored_as, budget, in_recipe):
    url = long_recordings(tmp_path, **stored_as)

    def loader(seconds=0.1):
        source = ss.Recipe({"speech": url}, [ss.Phase(steps=4)]) if in_recipe else url
        decode = {"data": Audio(8000, seconds=seconds)}
        return ss.Loader(ss.Dataset(source, max_tokens=budget, decode=decode), num_workers=0)

    assert [batch["data"].shape for batch in loader()] == [(5, 800)] * 4
    first, resumed = loader(), loader()
    batches = list(first)
    resumed.load_state_dict(first.dataset.state_dict(step=1))
    assert plain(list(resumed)) == plain(batches[1:])
    with pytest.raises(ss.CursorMismatchError, match="another view"):
        loader(0.2).load_state_dict(loader().state_dict())


@pytest.mark.parametrize("view", [lambda source: source, lambda source: source.where("_length", ">", 0)])
def test_a_saved_plan_of_stretches_misleads_no_other_run(tmp_path, view):
    url = long_recordings(tmp_path, length="duration_ms", shard_size="16KB", block_size="8KB")

    def dataset(seconds):
        return ss.Dataset(view(ss.open(url)), max_tokens=4000, decode={"data": Audio(8000, seconds=seconds)})

    dataset(0.2).save_plan()
    assert [len(dataset(seconds)) for seconds in (None, 0.2, 1)] == [10, 1, 5]
    dataset(None).save_plan()
    assert [len(list(ss.Loader(dataset(seconds)))) for seconds in (None, 0.2, 1)] == [10, 1, 5]


def test_a_huge_recording_is_refused_from_its_header(tmp_path):
    flac = bytearray(sound_file(chirp(800, 8000), 8000))
    flac[22:26] = b"\xff" * 4  # The low bytes of its number of frames.
    for number, file in enumerate([bytes(flac), sound_file(chirp(100_000, 8000), 1, "WAV")]):
        with pytest.raises(ss.InputError, match="limit of 536,870,912"):
            decoded(tmp_path / str(number), [file], Audio(16_000))


@pytest.mark.filterwarnings("ignore:Skipped")
def test_damaged_recordings_are_named_or_skipped_and_leave_nothing_open(tmp_path):
    whole = sound_file(chirp(16_000, 8000), 8000)
    silent = video_file([np.zeros((16, 16, 3), np.uint8)])
    files = [whole, silent, whole[:-500], b"text", sound_file(chirp(0, 8000), 8000, "WAV")]
    samples = ({"data": file, "number": number} for number, file in enumerate(files * 20))
    url = write_samples(tmp_path, samples, length="number")
    settings = {"batch_size": 5, "shuffle": False, "decode": {"data": Audio(8000)}}
    with pytest.raises(ss.InputError, match=r"sample 1.*no sound track"):
        next(iter(ss.Dataset(url, **settings)))
    before = len(os.listdir("/dev/fd"))
    assert next(iter(ss.Dataset(url, on_error="skip", **settings)))["number"].tolist() == [0]
    assert len(os.listdir("/dev/fd")) <= before


@pytest.mark.parametrize("wrong", [{"rate": 0}, {"rate": 16.5}, {"mono": "no"}, {"seconds": 0}, {"seconds": "1"}])
def test_wrong_arguments_are_refused(wrong):
    with pytest.raises(ss.SettingsError, match=next(iter(wrong))):
        Audio(**{"rate": 8000, **wrong})
