"""How long a recording is, from its header, and how a stretch of it is read."""

from __future__ import annotations

import io
import re
import struct
from typing import Any

from streamshard.errors import InputError, SettingsError

# PCM, float, A-law and mu-law. In other codecs a block holds many frames.
_PLAIN_CODECS = (1, 3, 6, 7)
_EXTENSIBLE = 0xFFFE
# A program that writes to a pipe cannot go back to fill in the size, and puts 2 GiB or more in its place.
_UNKNOWN_SIZE = 0x7FFF0000
UNKNOWN_FRAMES = 2**62
_WARM_UP_SECONDS = 2  # After a seek, a lossy decoder needs what came before to give the same samples.
# By the version in an MP3 frame's header: the samples in the frame, then its rates and its kbit/s by their codes.
_LOW_BITRATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MP3_VERSIONS = {
    0xE2: (576, (11_025, 12_000, 8000, 0), _LOW_BITRATES),
    0xF2: (576, (22_050, 24_000, 16_000, 0), _LOW_BITRATES),
    0xFA: (1152, (44_100, 48_000, 32_000, 0), (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)),
}
_MP3_HEADER = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].", re.DOTALL)
_LOSSY = ("MPEG", "VORBIS", "OPUS")


class NoDuration(InputError):
    """A recording whose length cannot be read. `cause` says why, without advice."""

    cause = ""


def duration_ms(content: bytes, name: str, instead: str = "pass --drop duration_ms") -> int:
    """A recording's length, rounded up so that a budget of milliseconds is never exceeded.

    `instead` is the advice for a user who would rather not install a decoder.
    """
    counted = None
    if content[:4] == b"RIFF" and content[8:12] == b"WAVE":
        counted = _of_wav(content)
    elif content[4:8] == b"ftyp":
        counted = _of_mp4(content)
    frames, rate = counted or _by_library(content, name, instead)
    return -(-1000 * frames // rate)


def is_lossy(sound: Any) -> bool:
    """Whether a `SoundFile` is in a lossy codec."""
    return bool(sound.subtype.startswith(_LOSSY))


def frames_of(sound: Any, content: bytes | memoryview) -> int:
    """The length of a `SoundFile`. If an MP3 does not state it, libsndfile guesses from the first bitrate."""
    if sound.subtype != "MPEG_LAYER_III":
        return int(sound.frames)
    at = frames = 0
    while content[at : at + 3] == b"ID3":
        at += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(content[at + 6 : at + 10])))
    while header := _MP3_HEADER.search(content, at):
        at, (_, version, codes) = header.start(), header.group()
        if not frames and re.search(b"Xing|Info", content[at : at + 42]):
            break
        samples, rates, bitrates = _MP3_VERSIONS[version & ~1]
        if rates[codes >> 2 & 3] == sound.samplerate and (bitrate := bitrates[codes >> 4]):
            at += samples * bitrate * 125 // sound.samplerate + (codes >> 1 & 1)
            frames += samples
        else:
            at += 1
    return frames or int(sound.frames)


def read_stretch(sound: Any, start: int, count: int, dtype: str) -> Any:
    """These frames of a `SoundFile`, as `[frames, channels]`, with the values that reading all of it would give."""
    early = min(start, _WARM_UP_SECONDS * sound.samplerate * is_lossy(sound))
    sound.seek(start - early)
    return sound.read(early + count, dtype, always_2d=True)[early:]


def _of_wav(content: bytes) -> tuple[int, int] | None:
    """The number of frames in a WAV file and their rate, or None if it is compressed."""
    at = 12
    rate = 0
    frame_bytes = 0
    while at + 8 <= len(content):
        kind, size = struct.unpack_from("<4sI", content, at)
        at += 8
        left = len(content) - at
        if kind == b"fmt " and 16 <= size <= left:
            codec, _, rate, _, frame_bytes = struct.unpack_from("<HHIIH", content, at)
            if codec == _EXTENSIBLE and size >= 26:
                (codec,) = struct.unpack_from("<H", content, at + 24)
            if codec not in _PLAIN_CODECS:
                return None
        elif kind == b"data" and rate and frame_bytes:
            if size >= _UNKNOWN_SIZE or (size == 0 and int.from_bytes(content[4:8], "little") <= at - 8):
                size = left
            if size > left:
                raise _unreadable(f"it is cut short, with {left:,} of its {size:,} bytes of sound")
            return size // frame_bytes, rate
        at += size + size % 2
    raise _unreadable("its WAV header is damaged or cut short")


def _of_mp4(content: bytes) -> tuple[int, int]:
    """The length of an MP4 file, such as .m4a, in ticks, and their rate. soundfile cannot open these."""
    header = _box(_box(memoryview(content), b"moov"), b"mvhd")
    layout = struct.Struct(">20xIQ" if bytes(header[:1]) == b"\x01" else ">12xII")
    if len(header) < layout.size:
        raise _unreadable("its MP4 header is damaged or cut short")
    rate, ticks = layout.unpack_from(header)
    if not rate or ticks in (0, 2**32 - 1, 2**64 - 1):
        raise _unreadable("its header does not give its length")
    return ticks, rate


def _box(boxes: memoryview, kind: bytes) -> memoryview:
    """The content of the first MP4 box of this kind, which is empty if there is none."""
    while len(boxes) >= 16:
        size, found, long_size = struct.unpack_from(">I4sQ", boxes)
        start, end = (16, long_size) if size == 1 else (8, size or len(boxes))
        if found == kind:
            return boxes[start:end]
        boxes = boxes[max(start, end) :]
    return boxes[:0]


def _by_library(content: bytes, name: str, instead: str) -> tuple[int, int]:
    """A recording's frames and their rate, from soundfile. `instead` is the advice if that is not installed."""
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise SettingsError(
            f"{name} is not plain WAV, so its duration needs soundfile ({error}). "
            f"pip install 'streamshard[audio]', or {instead}."
        ) from error
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            frames, rate = frames_of(sound, content), int(sound.samplerate)
    except RuntimeError as error:
        detail = getattr(error, "error_string", str(error)).rstrip(".")
        raise _unreadable(f"it is damaged, or in a codec that soundfile lacks ({detail})") from error
    if not 0 <= frames < UNKNOWN_FRAMES or rate <= 0:
        raise _unreadable("its header does not give its length")
    return frames, rate


def _unreadable(cause: str) -> NoDuration:
    """The error for a recording whose duration cannot be read for this cause."""
    advice = "Write it again as WAV or FLAC, or pass --drop duration_ms or --on-error skip."
    error = NoDuration(f"its duration cannot be read: {cause}. {advice}", field="duration_ms")
    error.cause = cause
    return error
