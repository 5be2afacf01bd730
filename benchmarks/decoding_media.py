"""The media section: sound and video, beside the same libraries called for each sample in a stock DataLoader."""

import io
import random
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians

RATE, FRAMES, SIDE, FPS, VIDEO_FPS = 16_000, 16, 224, 7.5, 30
# For each workload: its title, its samples and its batch size.
WORKLOADS = {
    "flac": ("FLAC, 44.1 kHz mono, to 16 kHz", 640, 16),
    "mp3": ("MP3, 48 kHz mono, to 16 kHz", 640, 16),
    "mp4": (f"H.264 of 456 by 256, to {FRAMES} frames of {SIDE} at {FPS} a second", 96, 4),
}
_DIFFERENT = 8  # Files of each workload. The others are copies, which cost as much to decode.


def media_table(workers: int, rounds: int, files: Files) -> str:
    rows = []
    for kind, (title, _, _) in WORKLOADS.items():
        raw = files.written(f"media-{kind}", "files", partial(_write_files, kind))
        shards = files.written(f"media-{kind}", "streamshard", partial(_write_shards, raw))
        results = medians([shards, raw], rounds, partial(_measure, kind, workers, shards))
        own, stock = results[shards]["rate"], results[raw]["rate"]
        rows.append([title, f"{own:,.1f}", f"{stock:,.1f}", f"{own / stock:.2f}"])
    caption = f"Recordings or clips a second, with {workers} workers, after their first batches. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(['files', 'streamshard', 'stock DataLoader', 'over it'], rows)}"


def _measure(kind: str, workers: int, shards: Path, folder: Path) -> Figures:
    warm_page_cache(folder)
    return fresh.call(time_media, kind, folder, workers, folder == shards)


def _write_files(kind: str, folder: Path) -> None:
    folder.mkdir()
    encoded = [_video(seed) if kind == "mp4" else _sound(kind, seed) for seed in range(_DIFFERENT)]
    for number in range(WORKLOADS[kind][1]):
        (folder / f"{number}.{kind}").write_bytes(encoded[number % _DIFFERENT])


def _sound(kind: str, seed: int) -> bytes:
    """From 4 to 11 seconds of a wavering tone in noise."""
    import soundfile

    rate = 44_100 if kind == "flac" else 48_000
    times = np.arange((4 + seed) * rate) / rate
    noise = np.random.default_rng(seed).normal(0, 0.01, len(times))
    wave = 0.3 * np.sin(1200 * times + 40 * np.sin(5 * times)) * np.sin(3 * times) + noise
    soundfile.write(file := io.BytesIO(), wave, rate, format=kind)
    return file.getvalue()


def _video(seed: int) -> bytes:
    """Six seconds of a pan over a texture, with B-frames, and a key frame every two seconds."""
    import av

    noise = np.random.default_rng(seed).integers(0, 256, (64, 128, 3), np.uint8)
    scene = av.VideoFrame.from_ndarray(noise, "rgb24").to_ndarray(width=1024, height=512)
    with av.open(file := io.BytesIO(), "w", format="mp4") as output:
        stream = output.add_stream("libx264", VIDEO_FPS, options={"g": "60", "preset": "veryfast"})
        stream.height, stream.width = 256, 456
        for at in range(6 * VIDEO_FPS):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(scene[at : at + 256, 2 * at : 2 * at + 456], "rgb24")))
        output.mux(stream.encode(None))
    return file.getvalue()


def _write_shards(raw: Path, folder: Path) -> None:
    import streamshard as ss

    with ss.Writer(folder) as writer:
        for path in sorted(raw.iterdir()):
            writer.write({"data": path.read_bytes(), "id": int(path.stem)})


class StockFiles:
    """A map-style dataset of the files, which the libraries open by their paths."""

    def __init__(self, kind: str, folder: str) -> None:
        self.kind, self.folder = kind, folder

    def __len__(self) -> int:
        return WORKLOADS[self.kind][1]

    def __getitem__(self, number: int) -> tuple[int, Any]:
        import torch

        read = _stock_clip if self.kind == "mp4" else _stock_wave
        return number, torch.from_numpy(read(f"{self.folder}/{number}.{self.kind}"))


def _stock_wave(path: str) -> np.ndarray:
    import soundfile
    import soxr

    wave, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(wave, rate, RATE)


def _stock_clip(path: str) -> np.ndarray:
    """Seeks to the key frame before a random start, and scales only the frames that it keeps."""
    import av

    with av.open(path) as container:
        stream, step, frames = container.streams.video[0], round(VIDEO_FPS / FPS), []
        stream.thread_count, scaler = 1, av.video.reformatter.VideoReformatter()
        ticks = round(1 / (stream.average_rate * stream.time_base))
        start = random.randrange(stream.frames - (FRAMES - 1) * step) * ticks
        width = stream.width * SIDE // stream.height
        left = (width - SIDE) // 2
        container.seek(start, stream=stream)
        for frame in container.decode(stream):
            if frame.pts >= start + len(frames) * step * ticks:
                frames.append(
                    scaler.reformat(frame, width, SIDE, "rgb24", threads=1).to_ndarray()[:, left : left + SIDE]
                )
            if len(frames) == FRAMES:
                break
    return np.stack(frames).transpose(0, 3, 1, 2)


def _padded(samples: list[tuple[int, Any]]) -> dict[str, Any]:
    import torch

    ids, values = zip(*samples, strict=True)
    data = torch.nn.utils.rnn.pad_sequence(values, batch_first=True) if values[0].ndim == 1 else None
    data = torch.utils.data.default_collate(values) if data is None else data
    return {"id": torch.tensor(ids), "data": data, "data_lengths": torch.tensor(list(map(len, values)))}


def _batches(kind: str, folder: str, workers: int, is_ours: bool) -> Iterator[dict[str, Any]]:
    from torch.utils.data import DataLoader

    import streamshard as ss

    size = WORKLOADS[kind][2]
    if not is_ours:
        return iter(DataLoader(StockFiles(kind, folder), size, True, num_workers=workers, collate_fn=_padded))
    decoder = ss.decode.Video(FRAMES, SIDE, FPS) if kind == "mp4" else ss.decode.Audio(RATE)
    return iter(ss.Loader(ss.Dataset(folder, batch_size=size, decode={"data": decoder}), num_workers=workers))


def time_media(kind: str, folder: str, workers: int, is_ours: bool) -> Figures:
    ids, lengths, arrivals = [], [], []
    for batch in _batches(kind, folder, workers, is_ours):
        ids += batch["id"].tolist()
        lengths += batch["data_lengths"].tolist()
        arrivals.append((time.perf_counter(), len(ids)))
    expected = [FRAMES if kind == "mp4" else (4 + number % _DIFFERENT) * RATE for number in ids]
    if sorted(ids) != list(range(WORKLOADS[kind][1])) or lengths != expected:
        sys.exit("The epoch did not deliver every file once, at its full length.")
    (started, early), (ended, count) = arrivals[max(workers - 1, 0)], arrivals[-1]
    return {"rate": (count - early) / (ended - started)}
