"""Small images, videos and recordings, made in memory."""

import io
import wave

import numpy as np
import pytest

av = pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")

CODECS = {
    "mp4": "libx264",
    "webm": "libvpx",
    "avi": "mpeg4",
    "mpeg": "mpeg1video",
    "mpegts": "mpeg2video",
    "flv": "flv",
}


def picture(width, height, format="JPEG", orientation=None, colour="green"):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (width, height), colour).save(file, format, **{"exif": exif} if orientation else {})
    return file.getvalue()


def movie(frames, format="mp4", rotation=0):
    """A video of 64 by 48 pixels at 25 frames a second, which is blue at the top and black below."""
    file, pixels = io.BytesIO(), np.zeros((48, 64, 3), np.uint8)
    pixels[:24, :, 2] = 255
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(CODECS[format], 25)
        stream.width, stream.height = 64, 48
        if rotation:
            stream.set_display_rotation(rotation)
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


def rising_tone():
    """One second that grows from silence to full scale."""
    file = io.BytesIO()
    with wave.open(file, "wb") as opened:
        opened.setparams((1, 2, 8000, 0, "NONE", ""))
        opened.writeframes((np.sin(np.arange(8000)) * np.linspace(0, 32_000, 8000)).astype("<i2").tobytes())
    return file.getvalue()


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
