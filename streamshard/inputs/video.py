"""Opening media with PyAV, which may read the given bytes and nothing else, and measuring a video."""

from __future__ import annotations

import io
import math
from typing import Any

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.images import MOST_PIXELS

_NO_FRAMES = "it has no frames of video"
# FFmpeg also knows playlists and scripts, such as HLS and concat, which name other files and URLs for it to open.
_VIDEO_FORMATS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,yuv4mpegpipe"
_AUDIO_FORMATS = "wav,w64,flac,mp3,aac,aiff,au,caf,nistsphere,amr,wv"
_RESTRICTIONS = {"format_whitelist": f"{_VIDEO_FORMATS},{_AUDIO_FORMATS}", "protocol_whitelist": "none"}


def shown_size(file: bytes) -> tuple[int, int]:
    """A video's width and height once it is upright. PyAV tells the rotation only of a decoded frame."""
    frame = first_frame(file)
    is_sideways = round(frame.rotation / 90) % 2
    return (frame.height, frame.width) if is_sideways else (frame.width, frame.height)


def first_frame(file: bytes) -> Any:
    """Decodes a video's first frame with PyAV."""
    with open_container(file) as container:
        stream = _stream_of(container)
        if stream.codec_context.width * stream.codec_context.height > MOST_PIXELS:
            raise InputError(f"its frames have more pixels than the limit of {MOST_PIXELS:,}")
        stream.codec_context.thread_count = 1
        for frame in container.decode(stream):
            return frame
    raise InputError(_NO_FRAMES)


def frame_count(file: bytes) -> int:
    """How many frames a video has, counted without decoding them."""
    return _timing(file)[0]


def duration_ms(file: bytes) -> int:
    """A video's length in milliseconds, rounded up."""
    return _timing(file)[1]


def _timing(file: bytes) -> tuple[int, int]:
    """The number of frames and their milliseconds, rounded up, from the packets, which are not decoded.

    The figures in a header are often missing or estimated, and count frames that an edit has cut off.
    """
    with open_container(file) as container:
        stream = _stream_of(container)
        tick = stream.time_base
        packets = [(one.pts, one.duration or 0) for one in container.demux(stream) if one.size and not one.is_discard]
    if not packets:
        raise InputError(_NO_FRAMES)
    ticks = sum(duration for _, duration in packets)
    if timed := sorted(packet for packet in packets if packet[0] is not None):
        last_start, last_duration = timed[-1]
        span = last_start - timed[0][0]
        usual_duration = span // max(1, len(timed) - 1)
        until_end = span + (last_duration or usual_duration)
        ticks = until_end if len(timed) == len(packets) else max(ticks, until_end)
    return len(packets), math.ceil(1000 * ticks * tick)


def _stream_of(container: Any) -> Any:
    """A container's first video stream. Refuses one that has none, or whose codec is unknown."""
    if not container.streams.video:
        raise InputError(_NO_FRAMES)
    stream = container.streams.video[0]
    if stream.codec_context is None:
        raise InputError("its codec is unknown")
    return stream


def open_container(file: bytes | memoryview) -> Any:
    """PyAV's container of a file, for a `with` statement. Raises `InputError` unless it is in an ordinary format."""
    try:
        import av
    except ImportError as error:
        raise SettingsError(f"Reading this file needs PyAV ({error}): pip install 'streamshard[video]'") from error
    try:
        return av.open(io.BytesIO(file), "r", container_options=dict(_RESTRICTIONS), metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError):
        reason = f"it is damaged, or no video or audio in a known format, and starts with {bytes(file[:12])!r}"
        raise InputError(reason) from None
