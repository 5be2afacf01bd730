"""Small sets of speech, images and videos, as raw files."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import soundfile
from PIL import Image

RATE = 8000
SHAPES = [(48, 30), (32, 32), (30, 48)]


def write_speech(folder):
    """Three recordings of 16 utterances, in which each letter is a tone, and a manifest in NeMo's style."""
    folder.mkdir()
    rng, rows = np.random.default_rng(0), []
    for name in ("0.wav", "1.flac", "2.wav"):
        tones, at = [], 0
        for _ in range(16):
            letters, each = rng.integers(0, 4, rng.integers(2, 12)), int(rng.choice([400, 1600]))
            tones += [0.5 * np.sin(np.arange(each) * (letter + 1) * 0.5) for letter in letters]
            text, count = "".join("abcd"[letter] for letter in letters), each * len(letters)
            rows.append({"audio_filepath": name, "offset": at / RATE, "duration": count / RATE, "text": text})
            at += count
        soundfile.write(folder / name, np.concatenate(tones), RATE)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def write_photos(folder):
    """48 JPEGs of three shapes, red for label 0 and blue for label 1, and a CSV file."""
    folder.mkdir()
    for number in range(48):
        colour = (40, number, 200) if number % 2 else (200, number, 40)
        Image.new("RGB", SHAPES[number % 3], colour).save(folder / f"{number}.jpg")
    (folder / "train.csv").write_text("path,label\n" + "".join(f"{n}.jpg,{n % 2}\n" for n in range(48)))
    return folder / "train.csv"


def video_file(pictures, container="mp4", codec="libx264", times=None, options=None, prepare=None, muxing=None):
    """RGB arrays as a video of 25 frames a second, or with these `times` in milliseconds."""
    file, tick = io.BytesIO(), Fraction(1, 1000) if times else Fraction(1, 25)
    with av.open(file, "w", format=container, options=muxing) as output:
        stream = output.add_stream(codec, 25, options=options)
        stream.height, stream.width = pictures[0].shape[:2]
        stream.codec_context.time_base, stream.codec_context.thread_count = tick, 1
        if prepare:
            prepare(stream)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            colours = {"dst_color_range": stream.color_range or 1, "dst_colorspace": 1 if stream.colorspace == 1 else 5}
            frame = frame.reformat(format=stream.pix_fmt, threads=1, **colours)
            frame.pts, frame.time_base = times[number] if times else number, tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def write_videos(folder):
    """32 short videos in a folder for each class, which get brighter or darker."""
    for number in range(32):
        kind, levels = ("dawn", "dusk")[number % 2], np.linspace(20, 230, 20 + number)
        pictures = [np.full((32, 48, 3), level, np.uint8) for level in (levels[::-1] if number % 2 else levels)]
        (folder / kind).mkdir(parents=True, exist_ok=True)
        (folder / kind / f"{number}.mp4").write_bytes(video_file(pictures))
    return folder
